"""spark-submit jobs/evaluate.py -c CONFIG"""

import sys

from crm_spark.cli import main

main(["evaluate", *sys.argv[1:]])
