"""A Databricks task that takes the night's step on the last 28 whole days. NOT RUN by this project.

It calls the function, since Databricks counts even a successful `sys.exit` as a failure.
"""

import sys
from datetime import datetime, timedelta, timezone

from pyspark.sql import SparkSession

import crm_spark

today = datetime.now(timezone.utc).date()
window = {"logs": {"since": str(today - timedelta(days=28)), "until": str(today)}}
result = crm_spark.advance(crm_spark.load_config(sys.argv[1], window), SparkSession.builder.getOrCreate())
print(result.message)
