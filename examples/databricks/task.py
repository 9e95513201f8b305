"""A Databricks task that takes the night's step on the whole days so far. NOT RUN by this project.

It calls the function, since Databricks counts even a successful `sys.exit` as a failure.
"""

import sys
from datetime import datetime, timezone

from pyspark.sql import SparkSession

import crm_spark

window = {"logs": {"until": str(datetime.now(timezone.utc).date())}}
result = crm_spark.advance(crm_spark.load_config(sys.argv[1], window), SparkSession.builder.getOrCreate())
print(result.message)
if not result.is_healthy:
    raise RuntimeError(" ".join(str(finding) for finding in result.findings if not finding.passed))
