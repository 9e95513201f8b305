"""`status`: say whether the champion is healthy, what it has earned, and how each action is doing."""

from mlflow.entities.model_registry import ModelVersion

from crm_spark.config import Config, ConfigSource, load_config
from crm_spark.config.serving import MODEL_COLUMN, Online
from crm_spark.errors import ConfigError, InvalidDataError
from crm_spark.estimation.days import date_of, day_of
from crm_spark.estimation.rules.data import is_flaw
from crm_spark.findings import info
from crm_spark.live.incumbent import holds_out_the_incumbent
from crm_spark.monitoring.arms import ChampionLine, action_figures
from crm_spark.monitoring.health import Health, check_health, last_days
from crm_spark.monitoring.holdout import ALL_DAYS
from crm_spark.report.status import render_status_page, status_summary
from crm_spark.results import StatusResult
from crm_spark.stages.job import Data, Job, Progress, Spark, open_job
from crm_spark.tracking.loop import line_of
from crm_spark.tracking.registry import CHAMPION, uri_or_none, version_with_alias
from crm_spark.tracking.runs import log_status

NO_HOLDOUT = info(
    "no_holdout",
    "No whole day has rows of both the champion and the holdout, so what it earns is not known.",
    "Decide with `score` or `Decider`, and log their `model_uri`.",
)


def status(
    config: ConfigSource, spark: Spark = None, data: Data = None, *, on_progress: Progress | None = None
) -> StatusResult:
    """Report on the live log and its champion, as a result, a page and a run in MLflow. It needs `logs.time`.

    It changes no model and no alias.
    """
    config = load_config(config)
    if not config.logs.time:
        raise ConfigError(
            "`status` reports day by day. Set logs.time to the column that says when a decision was made."
        )
    with open_job(config, spark, data, on_progress) as job:
        champion = version_with_alias(job.store, CHAMPION)
        health = health_of(job, config, champion)
        result = _status_result(job, config, champion, health)
        page = render_status_page(job.store.name, result)
        result = result.model_copy(update={"report": job.output.write("status.html", page.encode())})
        log_status(job.store, f"status to {date_of(day_of(health.days.until))}", result, page)
        job.output.write_result("status", result)
        return result


def health_of(job: Job, config: Config, champion: ModelVersion | None) -> Health:
    """Check the health of the job's log, and of this champion in it."""
    line = None
    if champion:
        column = (config.online or Online()).model or MODEL_COLUMN
        line = ChampionLine(column, job.store.name, line_of(champion))
    # A draw that sells little also has few refunds, so a guardrail is held only against the policy that the gate used.
    margins = [guardrail.margin for guardrail in config.gate.guardrails if holds_out_the_incumbent(config)]
    return check_health(job, config.advance.days_read, line, margins)


def _status_result(job: Job, config: Config, champion: ModelVersion | None, health: Health) -> StatusResult:
    findings = list(health.findings)
    whole = job.log
    job.log = health.healthy_rows(last_days(whole, config.advance.days_read))
    try:
        findings += filter(is_flaw, job.run_validation(fingerprint=False).findings)
    except InvalidDataError as error:
        findings += [finding for finding in error.findings if finding.severity == "error"]
    if champion and not health.comparisons:
        findings.append(NO_HOLDOUT)

    totals = health.totals
    all_days = list(totals.by_day) if totals else []
    healthy_days = [day for day in all_days if day not in health.broken_days]
    actions, shares = action_figures(whole, healthy_days, config.gate.confidence)
    comparison = next(iter(health.comparisons), None)
    result = StatusResult(
        champion=uri_or_none(champion),
        is_healthy=all(finding.severity == "info" for finding in findings),
        findings=tuple(findings),
        outcome=whole.outcomes[0],
        lift=comparison.lift(config.gate.confidence) if comparison else None,
        decisions=round(comparison.windows[ALL_DAYS][0].n) if comparison else 0,
        actions=actions,
        days=tuple(totals.day_status(day, day in healthy_days, shares.get(day, {})) for day in all_days if totals),
    )
    return result.model_copy(update={"summary": status_summary(result)})
