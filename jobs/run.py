"""spark-submit jobs/run.py -c CONFIG"""

import sys

from crm_spark.cli import main

main(["run", *sys.argv[1:]])
