"""A challenger's online test: read it, and then promote the challenger, withdraw it, or wait."""

from dataclasses import replace

from mlflow.entities.model_registry import ModelVersion
from pyspark.sql import functions as F

from crm_spark.config import Config
from crm_spark.config.serving import Online
from crm_spark.config.stages import Reading
from crm_spark.errors import InvalidDataError, MissingPathError
from crm_spark.estimation.trials import DAY_SECONDS
from crm_spark.policy.arms import CHALLENGER_ARM
from crm_spark.results import AdvanceResult
from crm_spark.stages.job import Job
from crm_spark.tracking.decisions import latest_decision
from crm_spark.tracking.moves import move_alias
from crm_spark.tracking.readouts import VERDICT_TAG, tags_against
from crm_spark.tracking.registry import CHALLENGER, version_uri
from crm_spark.tracking.trials import mark_retired

from ..promote import promote
from ..readout import for_the_test, read_test


def follow_test(job: Job, config: Config, challenger: ModelVersion, champion_uri: str | None) -> AdvanceResult:
    uri, decision = version_uri(challenger), latest_decision(job.store, challenger)
    result = AdvanceResult(action="waiting", model_uri=uri, message="", verdict="go" if config.online else "promote")

    def withdrawn(why: str) -> AdvanceResult:
        mark_retired(job.store, uri, why)
        move_alias(job.store, CHALLENGER, challenger, None, why)
        return result.model_copy(
            update={"action": "retired", "verdict": "stop", "message": f"{uri} was withdrawn. {why}"}
        )

    if decision is not None and decision.lineage.champion_uri != champion_uri:
        return withdrawn("The champion has changed since it passed the gate.")
    if config.online and tags_against(challenger, champion_uri).get(VERDICT_TAG) != "go":
        of_test = for_the_test(config.model_copy(update={"logs": config.logs.model_copy(update={"since": None})}))
        data = None if {"path", "table"} & set(config.online.logs) else job.data
        test = replace(job, reading=of_test.narrowed(Reading), data=data)
        if (days := _narrow_to_the_test(test, config.online, uri)) is None:
            message = f"{uri} is the challenger, and its online test has no rows in {test.source} yet."
            return result.model_copy(update={"verdict": "wait", "message": message})
        readout = read_test(test, of_test)
        result = result.model_copy(update={"rows": readout.rows, "verdict": readout.verdict, "readout": readout})
        if readout.verdict == "stop":
            return withdrawn(readout.message)
        if readout.verdict == "wait" and days >= config.advance.test_days:
            return withdrawn(f"Its online test showed no lift in {config.advance.test_days} days.")
        if readout.verdict == "wait":
            return result.model_copy(update={"action": "testing", "message": f"{uri} is under test. {readout.message}"})
    if not config.advance.promote:
        message = f"{uri} is ready. Run `crm-spark promote`, or set advance.promote: true."
        return result.model_copy(update={"action": "ready", "message": message})
    return result.model_copy(update={"action": "promoted", "message": promote(config).message})


def _narrow_to_the_test(job: Job, settings: Online, uri: str) -> float | None:
    """One log may hold every test so far. Returns the days that this one has run for, or None if it has no rows."""
    try:
        log = job.log
    except MissingPathError:
        return None
    except InvalidDataError as error:
        if all(finding.check == "empty" for finding in error.findings):
            return None
        raise
    if not log.table.find(settings.arm):
        return None
    arm, seconds = log.table.column(settings.arm).cast("string"), F.col("time")
    is_ours = log.table.column(settings.model).cast("string") == uri if settings.model else F.lit(True)
    ours, others = (F.when((arm == CHALLENGER_ARM) & one, seconds) for one in (is_ours, ~is_ours))
    first, last, earlier = log.frame.agg(F.min(ours), F.max(ours), F.max(others)).collect()[0]
    if first is None or (earlier is not None and last <= earlier):
        return None
    is_later = F.lit(True) if earlier is None else seconds > earlier
    job.log = log.only("outside_window", arm.isNotNull() & F.coalesce((seconds >= first) & is_later, F.lit(True)))
    return float(last // DAY_SECONDS - first // DAY_SECONDS + 1)
