"""The `run` step: validate, train and gate, on one reading of the log."""

from pyspark.sql import DataFrame, SparkSession

from crm_spark.config import ConfigSource
from crm_spark.results import RunResult

from .gating import gate_job
from .job import Progress, open_job
from .training import train_job, trainable
from .validation import checked


def run(
    config: ConfigSource,
    spark: SparkSession | DataFrame | None = None,
    data: DataFrame | None = None,
    *,
    on_progress: Progress | None = None,
) -> RunResult:
    with open_job(trainable(config), spark, data, on_progress) as job:
        profile = checked(job)
        trained = train_job(job, profile)
        result = RunResult(**dict(trained) | dict(gate_job(job, trained.model_uri, profile)))
        job.output.write_result("run", result)
        return result
