"""spark-submit jobs/score.py -c CONFIG"""

import sys

from crm_spark.cli import main

main(["score", *sys.argv[1:]])
