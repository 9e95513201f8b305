"""`advance`: take the next step in training, judging, testing and promoting, by what the registry and logs show."""

from crm_spark.config import Config, ConfigSource, load_config
from crm_spark.errors import ConfigError
from crm_spark.results import AdvanceResult
from crm_spark.stages.job import Data, Job, Progress, Spark, open_job
from crm_spark.stages.mature_days import record_feedback_totals
from crm_spark.tracking.registry import CHALLENGER, CHAMPION, version_uri, version_with_alias
from crm_spark.tracking.trials import TrialRecord

from .online_test import follow_online_test
from .trial import Trials


def advance(
    config: ConfigSource, spark: Spark = None, data: Data = None, *, on_progress: Progress | None = None
) -> AdvanceResult:
    """Take one step towards a better champion, and return what was done.

    A step trains and freezes a candidate, judges it on the whole days since, reads the challenger's online
    test, or promotes the challenger. Call it once a day. Calling it again on the same rows is harmless. It needs
    `logs.time`.
    """
    config = load_config(config)
    if not config.logs.time:
        raise ConfigError("`advance` tells new rows from old by their time. Set logs.time to that column.")
    with open_job(config, spark, data, on_progress, exclusive=True) as job:
        result = _take_step(job, config)
        if job.has_read_log:
            record_feedback_totals(job)
        champion = version_with_alias(job.store, CHAMPION)
        result = result.model_copy(update={"champion_uri": version_uri(champion) if champion else None})
        job.output.write_result("advance", result)
        return result


def _take_step(job: Job, config: Config) -> AdvanceResult:
    """Follow the challenger's online test if there is a challenger, or else continue a trial or begin one."""
    record = TrialRecord.read(job.store)
    open_record = record if record and not record.is_closed else None
    trials = Trials(job, config)
    challenger = version_with_alias(job.store, CHALLENGER)
    champion = version_with_alias(job.store, CHAMPION)
    if challenger and not (champion and champion.version == challenger.version):
        if open_record and open_record.run_id == challenger.run_id:
            if not open_record.is_published and open_record.decision(job.store).is_current:
                return trials.publish_look(open_record)
            open_record.save_with(job.store, is_closed=True)
        return follow_online_test(job, config, challenger, version_uri(champion) if champion else None)
    if open_record:
        return trials.resume(open_record)
    return trials.begin(record)
