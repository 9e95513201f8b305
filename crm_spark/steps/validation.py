"""The `validate` step."""

from collections.abc import Sequence

from pyspark.sql import DataFrame, SparkSession

from crm_spark.config import Config, ConfigSource, load_config
from crm_spark.errors import InvalidDataError
from crm_spark.logs.validation import Profile, validate_log
from crm_spark.results import ValidateResult

from .job import Job, Progress, open_job, refusal


def validate(
    config: ConfigSource,
    spark: SparkSession | DataFrame | None = None,
    data: DataFrame | None = None,
    *,
    on_progress: Progress | None = None,
) -> ValidateResult:
    """Check the log. Bad data is reported in the result; the other steps raise `InvalidDataError` on it."""
    try:
        with open_job(load_config(config), spark, data, on_progress) as job:
            return job.report_validation(_result(checked(job, fingerprint=False)))
    except InvalidDataError as error:
        return refusal(error)


def segment_columns(config: Config) -> list[tuple[str, ...]]:
    return list(dict.fromkeys([*config.evaluate.segments, *((one.column,) for one in config.gate.protected)]))


def checked(job: Job, more_features: Sequence[str] = (), fingerprint: bool = True) -> Profile:
    log = job.log
    job.stage("Validating")
    features = list(dict.fromkeys([*job.config.logs.features, *more_features]))
    profile = validate_log(log, features, segments=segment_columns(job.config), fingerprint=fingerprint).or_raise()
    job.output.write_result("validate", _result(profile))
    return profile


def _result(profile: Profile) -> ValidateResult:
    aside = profile.quarantined
    return ValidateResult(
        rows=profile.rows + aside, invalid_rows=aside, quarantined_rows=aside, findings=profile.findings
    )
