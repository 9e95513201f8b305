"""spark-submit jobs/validate.py -c CONFIG"""

import sys

from crm_spark.cli import main

main(["validate", *sys.argv[1:]])
