"""spark-submit jobs/register.py -c CONFIG --policy NAME"""

import sys

from crm_spark.cli import main

main(["register", *sys.argv[1:]])
