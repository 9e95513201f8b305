"""spark-submit jobs/gate.py -c CONFIG"""

import sys

from crm_spark.cli import main

main(["gate", *sys.argv[1:]])
