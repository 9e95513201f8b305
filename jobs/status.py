"""spark-submit jobs/status.py -c CONFIG"""

import sys

from crm_spark.cli import main

main(["status", *sys.argv[1:]])
