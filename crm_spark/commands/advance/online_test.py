"""A challenger's online test: read it, and then promote the challenger, withdraw it, or wait."""

import math
from dataclasses import replace

from mlflow.entities.model_registry import ModelVersion
from pyspark.sql import functions as F

from crm_spark.config import Config
from crm_spark.config.serving import Online
from crm_spark.config.stages import ReadSettings
from crm_spark.errors import ConfigError, InvalidDataError, MissingPathError
from crm_spark.estimation.days import DAY_SECONDS, WEEK_DAYS
from crm_spark.estimation.decision import Decision
from crm_spark.policy.serving.arms import CHALLENGER_ARM
from crm_spark.results import AdvanceResult, ReadoutResult
from crm_spark.stages.job import Job
from crm_spark.tracking.aliases import move_alias
from crm_spark.tracking.decisions import latest_decision
from crm_spark.tracking.loop import uris_under_test
from crm_spark.tracking.readouts import ONLINE_VERDICT_TAG, readout_tags_against
from crm_spark.tracking.registry import CHALLENGER, version_uri
from crm_spark.tracking.trials import mark_retired

from ..promote import promote
from ..readout import online_test_config, read_online_test
from .night import Night
from .trial import EARLIER_RULES


def follow_online_test(night: Night, challenger: ModelVersion) -> AdvanceResult:
    """Read the challenger's online test, if the config has one, and then promote it, withdraw it, or wait."""
    job = night.job
    config = night.config
    champion_uri = night.champion.uri if night.champion else None
    uri = version_uri(challenger)
    decision = latest_decision(job.store, challenger)
    result = AdvanceResult(action="waiting", model_uri=uri, message="", verdict="go" if config.online else "promote")

    def withdraw(why: str) -> AdvanceResult:
        mark_retired(job.store, uri, why)
        move_alias(job.store, CHALLENGER, challenger, None, why)
        return result.model_copy(
            update={"action": "retired", "verdict": "stop", "message": f"{uri} was withdrawn. {why}"}
        )

    if decision is not None and not decision.is_current:
        return withdraw(EARLIER_RULES)
    if decision is not None and decision.lineage.champion_uri != champion_uri:
        return withdraw("The champion has changed since it passed the gate.")
    if config.online and readout_tags_against(challenger, champion_uri).get(ONLINE_VERDICT_TAG) != "go":
        passed_at = _time_of_passing(decision, config)
        readout = _read_if_begun(night, config.online, challenger, passed_at)
        if readout:
            result = result.model_copy(update={"rows": readout.rows, "verdict": readout.verdict, "readout": readout})
        if readout and readout.verdict == "stop":
            return withdraw(readout.message)
        if not readout or readout.verdict == "wait":
            news = readout.message if readout else "Its log has no rows of this test."
            if why := _why_out_of_time(night, readout, passed_at):
                return withdraw(why)
            action = "testing" if readout else "waiting"
            message = f"{uri} is under test. {news}"
            return result.model_copy(update={"action": action, "message": message, "verdict": "wait"})
    if not config.advance.promote:
        message = f"{uri} is ready. Run `crm-spark promote`, or set advance.promote: true."
        return result.model_copy(update={"action": "ready", "message": message})
    return result.model_copy(update={"action": "promoted", "message": promote(config).message})


def _why_out_of_time(night: Night, readout: ReadoutResult | None, passed_at: float | None) -> str | None:
    """Return why a test that has no verdict must end, or None while it has time."""
    config = night.config
    allowed = config.advance.test_days
    if config.gate.across_days:  # only the end of a week can bring a go
        allowed = math.ceil(allowed / WEEK_DAYS) * WEEK_DAYS
    days = (readout.days or 0) if readout else 0
    if days >= allowed:
        return f"Its online test showed no lift in {allowed} days."
    # By the main log's clock too, so that a test which logs nothing cannot hold up the next candidate.
    if passed_at and (night.health.days.until - passed_at) / DAY_SECONDS - days >= allowed:
        return f"Its online test has missed {allowed} days since it passed the gate."
    return None


def _time_of_passing(decision: Decision | None, config: Config) -> float | None:
    """Return when the challenger passed its trial, in seconds by the log's clock, or None if it had no trial."""
    trial = decision.evidence.trial if decision else None
    if trial is None:
        return None
    # Its last look read only the rows that were mature by then.
    maturity = config.logs.maturity.seconds if config.logs.maturity else 0.0
    look = trial.looks[-1]
    return look.until + look.days_waiting * DAY_SECONDS + maturity


def _read_if_begun(
    night: Night, online: Online, challenger: ModelVersion, passed_at: float | None
) -> ReadoutResult | None:
    """Return the readout of the test's whole days, or None if the test has no rows."""
    job = night.job
    config = night.config
    if not (online.model or passed_at or "since" in online.logs or "where" in online.logs):
        raise ConfigError("With no online.model, set online.logs.since, so that no earlier test's rows are read.")
    logs = config.logs.model_copy(update={"since": None})
    test_config = online_test_config(config.model_copy(update={"logs": logs}))
    has_own_source = "path" in online.logs or "table" in online.logs
    test_job = replace(job, reading=test_config.narrowed_to(ReadSettings), data=None if has_own_source else job.data)
    if not _narrow_to_the_test(test_job, online, uris_under_test(job.store, challenger), passed_at):
        return None
    if not has_own_source:
        test_job.log = night.health.healthy_rows(test_job.log)
    return read_online_test(test_job, test_config)


def _narrow_to_the_test(job: Job, settings: Online, uris: list[str], passed_at: float | None) -> bool:
    """Narrow `job.log` to the test of the challenger with these URIs, and return whether that has any rows.

    One log may hold every test so far.
    """
    try:
        log = job.log
    except MissingPathError:
        return False
    except InvalidDataError as error:
        if all(finding.check == "empty" for finding in error.findings):
            return False
        raise
    if not log.table.find(settings.arm):
        return False

    arm = log.table.column(settings.arm).cast("string")
    seconds = F.col("time")
    if settings.model:
        is_this_test = log.table.column(settings.model).cast("string").isin(uris)
    else:
        is_this_test = seconds >= (passed_at or -math.inf)
    this_tests_times = F.when((arm == CHALLENGER_ARM) & is_this_test, seconds)
    other_tests_times = F.when((arm == CHALLENGER_ARM) & ~is_this_test, seconds)
    extremes = log.frame.agg(F.min(this_tests_times), F.max(this_tests_times), F.max(other_tests_times))
    first, last, last_of_others = extremes.collect()[0]
    if first is None or (last_of_others is not None and last <= last_of_others):
        return False

    is_in_window = seconds >= first
    if last_of_others is not None:
        is_in_window &= seconds > last_of_others
    job.log = log.only("outside_window", arm.isNotNull() & F.coalesce(is_in_window, F.lit(True)))
    return True
