"""spark-submit jobs/advance.py -c CONFIG"""

import sys

from crm_spark.cli import main

main(["advance", *sys.argv[1:]])
