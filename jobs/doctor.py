"""spark-submit jobs/doctor.py -c CONFIG"""

import sys

from crm_spark.cli import main

main(["doctor", *sys.argv[1:]])
