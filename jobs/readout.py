"""spark-submit jobs/readout.py -c CONFIG"""

import sys

from crm_spark.cli import main

main(["readout", *sys.argv[1:]])
