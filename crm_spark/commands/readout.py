"""`readout`: read the online test's log, and tell `promote` to go on, stop or wait."""

from dataclasses import dataclass, replace

from mlflow.entities.model_registry import ModelVersion
from pyspark.sql import functions as F

from crm_spark.config import Config, ConfigSource, load_config
from crm_spark.config.serving import Online
from crm_spark.errors import ConfigError
from crm_spark.estimation.days import DAY_SECONDS
from crm_spark.estimation.online import Readout, first_whole_day, read_out, read_out_by_weeks
from crm_spark.estimation.online_lifts import OnlineTotals, ReadoutDesign
from crm_spark.estimation.sizing import build_readout_design
from crm_spark.findings import Finding, info
from crm_spark.logs.checks.row_check import RowCheck
from crm_spark.logs.checks.validation import LogProfile, validate_log
from crm_spark.logs.log import Log
from crm_spark.logs.row_counts import count_rows
from crm_spark.policy.serving.arms import ARMS_OUTSIDE_A_TEST, CHALLENGER_ARM, CONTROL_ARM
from crm_spark.results import ReadoutResult
from crm_spark.spark.task_errors import policy_error_message
from crm_spark.stages.job import Data, Job, Progress, Spark, open_job
from crm_spark.stages.mature_days import mature_days
from crm_spark.stages.online_plan import planned_settings
from crm_spark.stages.online_totals import log_day, online_totals, with_predictions
from crm_spark.tracking.decisions import latest_decision
from crm_spark.tracking.loop import uris_under_test
from crm_spark.tracking.readouts import look_number, record_readout
from crm_spark.tracking.registry import CHAMPION, pin_model, require_challenger, version_uri, version_with_alias

# The arms were drawn at random, so the policies in them need not explore, and these findings are dropped.
EXPLORATION_CHECKS = (
    "deterministic_logger",
    "nearly_deterministic",
    "propensity_of_treatment",
    "propensity_shortfall",
    "page_reward",
)
# The keys of `logs.propensity` that describe how the first log was drawn.
DESIGN_KEYS = ("by_action", "uniform", "stratum", "by_stratum", "of_action", "unused")
UNREADABLE_FEATURES = info(
    "no_predictions",
    "The challenger's reward model cannot read the test's features, so the bounds are wider than they could be.",
    "Log the features as the challenger was given them.",
)


@dataclass(frozen=True)
class _WholeDays:
    """The days of a test that count so far."""

    first: int  # counted from 1970
    count: int
    findings: tuple[Finding, ...]

    @classmethod
    def of(cls, job: Job) -> "_WholeDays":
        """Find the whole, mature days of the job's log, which must be valid."""
        rows_by_day = job.log.frame.groupBy(log_day().alias("day")).count().collect()
        first = first_whole_day({row["day"]: row["count"] for row in rows_by_day})
        mature = mature_days(job)
        return cls(first, max(0, round(mature.until / DAY_SECONDS) - first), mature.findings)

    @property
    def reason_to_wait(self) -> str | None:
        """Why no verdict can rest on these days, or None if one can."""
        for finding in self.findings:
            if finding.check == "late_feedback" and finding.severity == "warning":
                return f"The test's feedback may be incomplete, so it gets no verdict. {finding.remedy or ''}".strip()
        return None if self.count else "The test has no whole day with all its feedback yet. Keep it running."

    def rows_of(self, log: Log, days: int) -> Log:
        """Return the rows up to the end of so many whole days. Before there is one, return all, for a first glance.

        A part of a day at the start stays in: without it, the units that are seen could depend on their arm.
        """
        return log.where(log_day() < self.first + days) if days else log


def readout(
    config: ConfigSource, spark: Spark = None, data: Data = None, *, on_progress: Progress | None = None
) -> ReadoutResult:
    """Read the log of the challenger's online test, and record the verdict for `promote`: go, stop or wait.

    Give it the test's whole log so far, each time. With `logs.time` it is judged on its whole weeks, so it may be
    read as often as you like. Without, reading the same rows again does not count as a look.
    """
    config = online_test_config(load_config(config))
    with open_job(config, spark, data, on_progress) as job:
        return read_online_test(job, config, whole_days_only=config.gate.across_days)


def read_online_test(job: Job, config: Config, whole_days_only: bool = True) -> ReadoutResult:
    """Do the work of `readout` in an open job, whose log is the test's. Only a log with times has whole days."""
    settings = config.online or Online()
    challenger = require_challenger(job.store)
    champion = version_with_alias(job.store, CHAMPION)
    challenger_uri = version_uri(challenger)
    champion_uri = version_uri(champion) if champion else None
    if challenger_uri == champion_uri:
        raise ConfigError(f"{challenger_uri} is the champion already, so there is no test to read.")

    job.log = log = _without_other_arms(job.log, settings.arm)
    job.report_progress("Validating")
    profile = _validate_test_log(log, settings, uris_under_test(job.store, challenger), champion_uri)

    job.report_progress("Reading the test")
    days = _WholeDays.of(job) if whole_days_only and log.settings.time else None
    findings = (*profile.findings, *(days.findings if days else ()))
    design = _design(job, config, settings, challenger)
    is_by_weeks = days is not None and config.gate.across_days
    rows_key = f"{days.first}+{days.count}" if days else f"{profile.fingerprint}-{profile.gate_fingerprint}"

    def read(design: ReadoutDesign, log: Log) -> Readout:
        def totals_of(count: int) -> OnlineTotals:
            return online_totals(days.rows_of(log, count) if days else log, settings.arm, design)

        count, hold = (days.count, days.reason_to_wait) if days else (0, None)
        if is_by_weeks:
            return read_out_by_weeks(design, count, totals_of, hold)
        look = look_number(challenger, champion_uri, rows_key, design.looks)
        return read_out(design, totals_of(count).whole, look, hold)

    predicted = None
    if not design.is_capped:
        predicted = with_predictions(job, log, settings.arm, pin_model(job.store, challenger_uri).model)
    try:
        found = read(replace(design, has_predictions=predicted is not None), predicted or log)
    except Exception as error:
        if not policy_error_message(error):
            raise
        found = read(design, log)
        findings += (UNREADABLE_FEATURES,)
    job.require_unchanged()

    result = ReadoutResult(
        **dict(found.model_copy(update={"days": days.count if days else None})),
        source=job.source,
        model_uri=challenger_uri,
        champion_uri=champion_uri,
        rows=profile.rows,
        findings=findings,
        row_counts=count_rows(log.table, profile.rows),
    )
    record_readout(job.store, challenger, result, None if is_by_weeks else (rows_key, design.looks))
    job.output.write_result("readout", result)
    return result


def _without_other_arms(log: Log, column: str) -> Log:
    """Return the log without the rows that `score` or `Decider` put in an arm outside the test, such as the holdout."""
    if not log.table.find(column):
        return log
    is_outside = F.coalesce(log.table.column(column).cast("string").isin(*ARMS_OUTSIDE_A_TEST), F.lit(False))
    return log if log.frame.where(is_outside).isEmpty() else log.only("filtered", ~is_outside)


def _design(job: Job, config: Config, settings: Online, challenger: ModelVersion) -> ReadoutDesign:
    """Return the design of the challenger's test, with the baselines that its gate measured."""
    decision = latest_decision(job.store, challenger)
    margins = tuple(guardrail.margin for guardrail in config.gate.guardrails)
    plan = planned_settings(settings, job.log)
    return build_readout_design(
        job.log.outcomes, margins, plan, config.gate.confidence, decision.evidence if decision else None
    )


def online_test_config(config: Config) -> Config:
    """Return the config with a `logs` section that reads the online test's log, as `online.logs` describes it."""
    test_logs = dict(config.online.logs) if config.online else {}
    if "path" in test_logs or "table" in test_logs:
        test_logs = {"path": None, "table": None} | test_logs
    # The test's rows have the propensities of its own arms, whatever the first log's design was.
    propensity = {**dict.fromkeys(DESIGN_KEYS), "conditional": False, "column": config.logs.propensity.logged_column}
    # Nor does that log have the other loggers' columns.
    config = config.model_copy(update={"logs": config.logs.model_copy(update={"loggers": {}})})
    return load_config(config, {"logs": {"propensity": propensity, "balanced": None}}, {"logs": test_logs})


def _validate_test_log(log: Log, settings: Online, challengers: list[str], champion: str | None) -> LogProfile:
    """Validate the test's log, and return its profile. Raise if it is invalid."""
    checks = _arm_checks(log, settings, challengers, champion)
    profile = validate_log(log, [], checks, [(settings.arm,)], fingerprint=True)
    findings = tuple(finding for finding in profile.findings if finding.check not in EXPLORATION_CHECKS)
    return replace(profile, findings=findings).require_valid()


def _arm_checks(log: Log, settings: Online, challengers: list[str], champion: str | None) -> list[RowCheck]:
    """Return the checks that each row is in a known arm, was decided by that arm's model, and was not down-sampled.

    `challengers` are the URIs of the challenger and of its refits.
    """
    log.table.require({name: "online" for name in (settings.arm, settings.model) if name})
    arm = log.table.column(settings.arm).cast("string")
    is_known = F.coalesce(arm.isin(CHALLENGER_ARM, CONTROL_ARM), F.lit(False))
    remedy = "Leave out rows from outside the test, with online.logs.since or online.logs.where."
    checks = [RowCheck("arm", ~is_known, arm, f"have an arm other than {CHALLENGER_ARM} and {CONTROL_ARM}", remedy)]
    if settings.model:
        model = log.table.column(settings.model).cast("string")
        if champion:
            suits_control = model.eqNullSafe(champion)
        else:
            suits_control = ~F.coalesce(model.startswith("models:/"), F.lit(False))
        suits_challenger = F.coalesce(model.isin(challengers), F.lit(False))
        suits_arm = F.when(arm == CHALLENGER_ARM, suits_challenger).otherwise(suits_control)
        test = f"{challengers[0]} against {champion or 'the logger'}"
        problem = f"have a {settings.model!r} from another test than {test}"
        checks.append(RowCheck("arm_model", is_known & ~suits_arm, model, problem, remedy))
    if log.settings.weight:
        weight = F.col("weight")
        remedy = "The readout needs every row of the test: do not down-sample its log."
        checks.append(RowCheck("arm_weight", weight != 1, weight, "have a weight other than 1", remedy))
    return checks
