"""Refreshing a recipe that passed the gate: refit it on the new rows, check the refit, and let it be served."""

from collections.abc import Sequence

from mlflow.entities.model_registry import ModelVersion
from pyspark.sql import functions as F

from crm_spark.estimation.days import DAY_SECONDS
from crm_spark.estimation.rules import Evidence, Rule
from crm_spark.estimation.rules.data import failed_rule, is_flaw
from crm_spark.estimation.rules.lifts import harm_rules
from crm_spark.estimation.rules.limits import broken_limits
from crm_spark.estimation.statistics import merge_cells
from crm_spark.findings import Finding
from crm_spark.logs.log import Log
from crm_spark.monitoring.holdout import RECENT_DAYS
from crm_spark.policy.policy import Policy
from crm_spark.results import AdvanceResult
from crm_spark.stages import plans
from crm_spark.stages.measure import measure
from crm_spark.tracking.aliases import ROLLED_BACK_TAG, move_alias
from crm_spark.tracking.loop import REFRESH_OF_TAG, add_refit_under_test, mark_refresh, uris_under_test
from crm_spark.tracking.registry import (
    CHALLENGER,
    PinnedModel,
    load_with_own_code,
    pin_model,
    version_uri,
    version_with_alias,
)

from ..gate.serving_parity import serving_findings
from ..promote import promote
from .night import Night


def refresh(night: Night) -> AdvanceResult:
    """Refit the champion's recipe if there is a new day, and promote the refit or offer it to a person."""
    champion = night.champion
    assert champion is not None and champion.version is not None
    store = night.job.store
    latest = champion
    if night.challenger and night.challenger.tags.get(REFRESH_OF_TAG) == champion.uri:
        latest = pin_model(store, version_uri(night.challenger))
    if _is_up_to_date(night, latest):
        if latest is not champion:
            return _promote_or_offer(night, latest.uri)
        message = night.waiting_message(f"{champion.uri} has learned from every whole, healthy day.")
        return AdvanceResult(action="waiting", model_uri=champion.uri, message=message)

    refit = _checked_refit(night, latest, champion)
    if isinstance(refit, AdvanceResult):
        return refit
    mark_refresh(store, refit, champion.version, champion.uri)
    move_alias(store, CHALLENGER, version_with_alias(store, CHALLENGER), refit, f"It is a refresh of {champion.uri}.")
    return _promote_or_offer(night, version_uri(refit))


def refresh_under_test(night: Night, challenger: ModelVersion, reading: AdvanceResult) -> AdvanceResult:
    """Refit the recipe of a challenger whose online test goes on, and let the refit serve its arm.

    Return the test's `reading`, with what became of the refit.
    """
    store = night.job.store
    serving = pin_model(store, uris_under_test(store, challenger)[-1])
    if _is_up_to_date(night, serving) or not night.has_todays_recipe(serving.model):
        return reading
    refit = _checked_refit(night, serving, serving)
    if isinstance(refit, AdvanceResult):
        alarms = {"findings": refit.findings, "is_healthy": refit.is_healthy}
        return reading.model_copy(update=alarms | {"message": f"{reading.message} {refit.message}"})
    add_refit_under_test(store, challenger, refit)
    message = f"{reading.message} Its refit {version_uri(refit)} now serves its arm."
    return reading.model_copy(update={"message": message})


def _is_up_to_date(night: Night, fit: PinnedModel) -> bool:
    return night.health.days.until <= (fit.model.training.frozen_at or 0.0) <= night.clock_limit


def _checked_refit(night: Night, latest: PinnedModel, serving: PinnedModel) -> ModelVersion | AdvanceResult:
    """Refit the latest fit's recipe, and return the new version if it may replace `serving`, or else why not."""
    profile = night.job.run_validation()
    if flaws := _flaws((*profile.findings, *night.health.days.findings)):
        return _held_back("The log has a flaw, so no refit learned from it.", flaws)
    uri = night.fit_again(latest.model, profile)
    if uri is None:
        return AdvanceResult(action="waiting", message="Every run of the sweep was discarded: see train.json.")
    refitted = pin_model(night.job.store, uri)
    assert refitted.version is not None
    if ROLLED_BACK_TAG in refitted.version.tags:
        message = f"{uri} was rolled back, so the next refit waits for a new day."
        return AdvanceResult(action="waiting", model_uri=uri, message=message)
    if objections := _objections(night, refitted, serving):
        return _held_back(f"{uri} was refitted, but {serving.uri} stays.", objections, uri)
    return refitted.version


def _flaws(findings: Sequence[Finding]) -> list[Rule]:
    """Return the findings that would keep any policy from passing the gate, as failed rules."""
    return [failed_rule(finding) for finding in findings if is_flaw(finding)]


def _held_back(message: str, rules: Sequence[Rule], uri: str | None = None) -> AdvanceResult:
    return AdvanceResult(action="waiting", model_uri=uri, message=message, findings=tuple(rules), is_healthy=False)


def _objections(night: Night, refitted: PinnedModel, champion: PinnedModel) -> list[Rule]:
    """Return the ways in which a refit is served otherwise than it was fitted, or is worse on the newest rows."""
    job = night.job
    job.report_progress("Checking the refit")
    assert refitted.version is not None
    until = night.health.days.until
    newest = job.splittable_log.where((F.col("time") >= until - RECENT_DAYS * DAY_SECONDS) & (F.col("time") < until))
    policy = refitted.model.policy
    serving = serving_findings(newest, policy, load_with_own_code(job.store, refitted.version).predict)
    return [*_flaws(serving), *_harms(night, newest.without_units(), policy, champion.model.policy)]


def _harms(night: Night, rows: Log, policy: Policy, champion: Policy) -> list[Rule]:
    """Return the rules by which the policy is shown to break a limit, or to do worse than the champion in any outcome.

    It was fitted on these rows, which flatters it. So this catches a fit that went wrong, and the holdout the rest.
    """
    cap = rows.frame.agg(F.max("weight")).collect()[0][0] if rows.settings.weight else None
    plan = plans.for_target(plans.plan_against_logger(rows, cap), policy, champion)
    cells = measure(rows, {"refit": policy, "champion": champion}, {"refit": plan}, champion="champion")
    settings = night.config.gate.model_copy(update={"min_lift": 0.0, "protected": ()})
    evidence = Evidence(plan=plan, settings=settings, statistics=merge_cells(cells)[0])
    harms = [rule for rule in harm_rules(evidence) if rule.check.startswith("champion_") and not rule.passed]
    return [*harms, *broken_limits(evidence)]


def _promote_or_offer(night: Night, uri: str) -> AdvanceResult:
    if not night.config.advance.promote:
        message = f"{uri} is a refresh of the champion. Run `crm-spark promote`, or set advance.promote: true."
        return AdvanceResult(action="ready", model_uri=uri, message=message)
    promote(night.config)
    return AdvanceResult(action="refreshed", model_uri=uri, message=f"{uri} was refitted, and is now the champion.")
