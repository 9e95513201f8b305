from crm_spark.cli import main

main()
