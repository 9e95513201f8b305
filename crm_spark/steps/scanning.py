"""`evaluate`'s pass over some rows: check them, freeze each policy's plan, and take its statistics."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pyspark.sql import Column

from crm_spark.estimation.plan import Plan, champion_forms, comparisons_for
from crm_spark.estimation.statistics import Cell
from crm_spark.findings import Finding
from crm_spark.logs.roles import Log
from crm_spark.logs.split import stable_cap
from crm_spark.logs.validation import Profile, validate_log

from .job import Job
from .measure import Given, measure, typical_reward
from .targets import Targets
from .validation import segment_columns

if TYPE_CHECKING:
    from crm_spark.policy.policy import Policy

# Stored statistics outlive any one row count, so they cannot use 1 / √n.
STORED_SMOOTHING = 0.001


@dataclass(frozen=True)
class Scanned:
    rows: int
    plans: dict[str, Plan]
    cells: list[Cell]
    findings: tuple[Finding, ...]


def fits_reward_model(job: Job) -> bool:
    return bool(job.config.evaluate.reward_model and job.config.evaluate.reward_model.fit)


def check(job: Job, log: Log, targets: Targets) -> Profile:
    """Features are checked only where a model will read them."""
    job.stage("Validating")
    features = [*targets.features, *(job.config.logs.features if fits_reward_model(job) else ())]
    return validate_log(log, list(dict.fromkeys(features)), targets.checks, segment_columns(job.config)).or_raise()


def unit_cap(job: Job, log: Log, profile: Profile) -> float | None:
    assert profile.sizes is not None
    return (job.config.gate.max_unit_weight or stable_cap(profile.sizes.largest)) if log.is_clustered else None


def cap_assumption(job: Job, cap: float | None) -> list[Finding]:
    if cap is None or job.config.gate.max_unit_weight:
        return []
    message = f"The bounds assume that no unit outweighs the heaviest one seen ({cap:g})."
    remedy = "If heavier ones exist, set gate.max_unit_weight."
    return [Finding(check="unit_cap_assumed", severity="info", message=message, remedy=remedy)]


def scan(
    job: Job,
    log: Log,
    targets: Targets,
    profile: Profile,
    frozen: Mapping[str, Plan | None] | None = None,
    group: Column | None = None,
) -> Scanned:
    """`frozen` limits the scan to these policies, and holds the plans of those that already have statistics."""
    settings, outcome = job.config.evaluate, log.outcomes[0]
    resolved, reward_models = targets.resolve(log, profile.actions), []
    if fits_reward_model(job):
        from .cross_fitting import cross_fit, with_halves

        log = with_halves(log)
        reward_models = cross_fit(job, log)
    job.stage("Estimating")
    expected = {
        name: outcome.to_reward(log.number(one.expected)) for name, one in targets.settings.items() if one.expected
    }
    predicted = settings.reward_model and settings.reward_model.column
    shared = Plan(
        outcomes=log.outcomes,
        pivot=typical_reward(log),
        unit_cap=unit_cap(job, log, profile),
        propensity_floor=log.settings.propensity.floor,
        clip=settings.clip,
        smoothing=settings.smoothing or (STORED_SMOOTHING if settings.partitions else profile.rows**-0.5),
        histogram=True,
    )

    def plan_for(name: str) -> Plan:
        target, champion = (
            resolved[name],
            resolved[settings.champion] if settings.champion not in (None, name) else None,
        )
        forms = (
            ()
            if champion is None
            else champion_forms(shared.propensity_floor is not None, _has_distance(target, champion))
        )
        is_whole = not isinstance(target, Given) or target.uniform is not None or target.distribution is not None
        has_model = name in expected or (bool(reward_models) and is_whole)
        switch = (settings.switch or settings.clip) if has_model else None
        return shared.model_copy(update={"comparisons": comparisons_for(len(log.outcomes), forms), "switch": switch})

    plans = {name: plan or plan_for(name) for name, plan in (frozen or dict.fromkeys(resolved)).items()}
    cells = measure(
        log,
        {name: target for name, target in resolved.items() if name in plans or name == settings.champion},
        plans,
        champion=settings.champion,
        reward_models=reward_models,
        logged_reward=outcome.to_reward(log.number(predicted)) if predicted else None,
        expected_rewards=expected,
        group=group,
        segments=segment_columns(job.config),
    )
    first = next(iter(plans))
    job.require_rows(profile.rows, sum(c.statistics.rows for c in cells if c.policy == first and c.segment is None))
    return Scanned(profile.rows, plans, cells, (*profile.findings, *cap_assumption(job, shared.unit_cap)))


def _has_distance(target: "Policy | Given", champion: "Policy | Given") -> bool:
    if isinstance(target, Given) or isinstance(champion, Given):
        return False
    from crm_spark.cluster.scoring import has_distance

    return has_distance(target.spec, champion.spec)
