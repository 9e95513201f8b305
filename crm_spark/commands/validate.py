"""The `validate` command: check the log, and report every flaw in it."""

import crm_spark.tracking.runs  # noqa: F401 - needed only at the end, but the command line imports it as Spark starts
from crm_spark.config import ConfigSource, load_config
from crm_spark.errors import InvalidDataError
from crm_spark.logs.late_feedback import late_feedback_findings
from crm_spark.results import ValidateResult
from crm_spark.stages.arms import measure_arms
from crm_spark.stages.job import Data, Progress, Spark, failed_validation_result, open_job
from crm_spark.stages.logged_costs import require_known_actions


def validate(
    config: ConfigSource, spark: Spark = None, data: Data = None, *, on_progress: Progress | None = None
) -> ValidateResult:
    """Check the log, and give each action's mean feedback.

    Bad data is reported in the result; the other steps raise `InvalidDataError` on it.
    """
    config = load_config(config)
    try:
        with open_job(config, spark, data, on_progress) as job:
            profile = job.run_validation(fingerprint=False)
            require_known_actions(job.log)
            findings = (*profile.findings, *late_feedback_findings(job.log))
            arms = measure_arms(job, profile, config.gate)
            result = profile.result().model_copy(update={"findings": findings, **dict(arms)})
            job.require_unchanged()
            return job.report_validation(result)
    except InvalidDataError as error:
        return failed_validation_result(error)
