"""spark-submit jobs/train.py -c CONFIG"""

import sys

from crm_spark.cli import main

main(["train", *sys.argv[1:]])
