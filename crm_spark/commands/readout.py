"""`readout`: read the online test's log, and tell `promote` to go on, stop or wait."""

from dataclasses import replace

from pyspark.sql import functions as F

from crm_spark.config import Config, ConfigSource, load_config
from crm_spark.config.serving import Online
from crm_spark.errors import ConfigError
from crm_spark.estimation.online import ReadoutDesign, read_out, row_mean_terms, unit_terms, unit_total_terms
from crm_spark.estimation.sizing import build_readout_design
from crm_spark.logs.checks.row_check import RowCheck
from crm_spark.logs.checks.validation import LogProfile, validate_log
from crm_spark.logs.log import Log
from crm_spark.logs.row_counts import count_rows
from crm_spark.policy.serving.arms import CHALLENGER_ARM, CONTROL_ARM
from crm_spark.results import ReadoutResult
from crm_spark.stages.job import Data, Job, Progress, Spark, open_job
from crm_spark.stages.online_plan import online_plan
from crm_spark.tracking.decisions import latest_decision
from crm_spark.tracking.readouts import look_number, record_readout
from crm_spark.tracking.registry import CHAMPION, require_challenger, version_uri, version_with_alias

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


def readout(
    config: ConfigSource, spark: Spark = None, data: Data = None, *, on_progress: Progress | None = None
) -> ReadoutResult:
    """Read the log of the challenger's online test, and record the verdict for `promote`: go, stop or wait.

    Give it the test's whole log so far, each time. Reading the same rows again does not count as a look.
    """
    config = online_test_config(load_config(config))
    with open_job(config, spark, data, on_progress) as job:
        return read_online_test(job, config)


def read_online_test(job: Job, config: Config) -> ReadoutResult:
    """Do the work of `readout` in an open job, whose log is the test's."""
    settings = config.online or Online()
    challenger = require_challenger(job.store)
    champion = version_with_alias(job.store, CHAMPION)
    challenger_uri = version_uri(challenger)
    champion_uri = version_uri(champion) if champion else None
    if challenger_uri == champion_uri:
        raise ConfigError(f"{challenger_uri} is the champion already, so there is no test to read.")

    log = job.log
    job.report_progress("Validating")
    profile = _validate_test_log(log, settings, challenger_uri, champion_uri)

    job.report_progress("Reading the test")
    decision = latest_decision(job.store, challenger)
    gate_evidence = decision.evidence if decision else None
    margins = tuple(guardrail.margin for guardrail in config.gate.guardrails)
    plan = online_plan(settings, log)
    design = build_readout_design(log.outcomes, margins, plan, config.gate.confidence, gate_evidence)
    totals = online_totals(log, settings, design)
    job.require_unchanged()

    rows_key = f"{profile.fingerprint}-{profile.gate_fingerprint}"
    look = look_number(challenger, champion_uri, rows_key, design.looks)
    result = ReadoutResult(
        **dict(read_out(design, totals, look, round(totals["mixed"]))),
        source=job.source,
        model_uri=challenger_uri,
        champion_uri=champion_uri,
        rows=profile.rows,
        findings=profile.findings,
        row_counts=count_rows(log.table, profile.rows),
    )
    record_readout(job.store, challenger, result, rows_key, design.looks)
    job.output.write_result("readout", result)
    return result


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


def _validate_test_log(log: Log, settings: Online, challenger_uri: str, champion_uri: str | None) -> LogProfile:
    """Validate the test's log, and return its profile. Raise if it is invalid."""
    checks = _arm_checks(log, settings, challenger_uri, champion_uri)
    profile = validate_log(log, [], checks, [(settings.arm,)], fingerprint=True)
    findings = tuple(finding for finding in profile.findings if finding.check not in EXPLORATION_CHECKS)
    return replace(profile, findings=findings).require_valid()


def _arm_checks(log: Log, settings: Online, challenger: str, champion: str | None) -> list[RowCheck]:
    """Return the checks that each row is in a known arm, was decided by that arm's model, and was not down-sampled."""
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
        suits_arm = F.when(arm == CHALLENGER_ARM, model.eqNullSafe(challenger)).otherwise(suits_control)
        problem = f"have a {settings.model!r} from another test than {challenger} against {champion or 'the logger'}"
        checks.append(RowCheck("arm_model", is_known & ~suits_arm, model, problem, remedy))
    if log.settings.weight:
        weight = F.col("weight")
        remedy = "The readout needs every row of the test: do not down-sample its log."
        checks.append(RowCheck("arm_weight", weight != 1, weight, "have a weight other than 1", remedy))
    return checks


def online_totals(log: Log, settings: Online, design: ReadoutDesign) -> dict[str, float]:
    """Return the sums over the test's units that `read_out` needs, from one query.

    The sum "mixed" counts the units that have rows in both arms.
    """
    reward_names = [f"reward{index}" for index in range(len(log.outcomes))]
    is_treated = (log.table.column(settings.arm) == CHALLENGER_ARM).cast("double")
    units = log.frame.withColumns({"treated": is_treated} | dict(zip(reward_names, log.rewards, strict=True)))
    if log.settings.unit:
        means = (F.avg(name).alias(name) for name in ("treated", *reward_names))
        units = units.groupBy("unit").agg(*means, F.sum("outcome0").alias("total"), F.count("unit").alias("rows"))

    rewards = [F.col(name) for name in reward_names]
    treated_share = F.col("treated")
    total = F.col("total")
    if settings.total_cap:
        capped = design.outcomes[0]
        rewards[0] = capped.to_reward(F.greatest(F.least(total, F.lit(capped.high)), F.lit(capped.low)))
    terms = unit_terms(F, design, treated_share, rewards)
    terms["mixed"] = F.ceil(treated_share) - F.floor(treated_share)

    if log.settings.unit:
        # Fewer rows would lower a total loss, so losses and guardrails are judged by the row instead.
        judged_by_row = dict(enumerate(rewards))
        if settings.total_cap:
            del judged_by_row[0]
        elif not log.outcomes[0].is_loss:
            del judged_by_row[0]
            terms |= unit_total_terms(treated_share, total, F.col("rows"))
        if judged_by_row:
            terms |= row_mean_terms(treated_share, judged_by_row, F.col("rows").cast("double"))
    sums = units.agg(*(F.sum(term).alias(name) for name, term in terms.items())).collect()[0]
    return dict(sums.asDict())
