"""Freeze and continue: a candidate is fixed once, and rows that it never saw add to its evidence day by day."""

from collections.abc import Sequence

from crm_spark.findings import Finding

from .decision import Judgement
from .rules import Evidence
from .rules.base import Look, Measured, Trial
from .statistics import Cell, SegmentStatistics, Statistics, merge_cells

# Of α, this share goes to the candidates in turn, as 1/2, 1/6, 1/12… The rest accrues with time, so that it never ends.
BY_NUMBER = 0.75
MOST_DAYS_SAVED = 30


def alpha_for(number: int, days_since_last: float, alpha: float) -> float:
    """Over the candidates of any 365 days, these add up to α at most."""
    accrued = min(days_since_last, MOST_DAYS_SAVED) / (365 + MOST_DAYS_SAVED)
    return alpha * (BY_NUMBER / (number * (number + 1)) + (1 - BY_NUMBER) * accrued)


def _latest_of_each(findings: Sequence[Finding]) -> tuple[Finding, ...]:
    return tuple({(one.check, one.severity): one for one in findings}.values())


def with_look(before: Evidence, new: Evidence, until: float) -> Evidence:
    """`new` holds the rows since the last look; or, where the trial restarts, all of its rows."""
    trial = before.trial
    assert trial is not None
    growth = trial.rows_per_day * trial.days_left(until) / max(1, new.statistics.rows)

    def joined(old: Statistics, added: Statistics) -> Statistics:
        old = old if before.latest_logger == new.latest_logger else old.under_an_earlier_logger()
        return added if trial.restarts else old + added.as_look(len(trial.looks), growth)

    def measured(old: Measured, added: Measured) -> Measured:
        return Measured(plan=old.plan, statistics=joined(old.statistics, added.statistics))

    parts = [*(() if trial.restarts else before.segments)]
    parts += [SegmentStatistics(key=one.key, statistics=joined(Statistics(), one.statistics)) for one in new.segments]
    baseline, statistics = before.baseline, joined(before.statistics, new.statistics)
    if baseline and new.baseline:
        pair = {name: measured(getattr(baseline, name), getattr(new.baseline, name)) for name in ("own", "beside")}
        baseline = baseline.model_copy(update=pair)
    return before.model_copy(
        update={
            "statistics": statistics,
            "segments": merge_cells(Cell("", None, None, one.key, one.statistics) for one in parts)[1],
            "baseline": baseline,
            "latest_logger": new.latest_logger,
            "data_findings": _latest_of_each([*before.data_findings, *new.data_findings]),
            "trial": trial.model_copy(update={"looks": (*trial.looks, Look(until=until, rows=statistics.rows))}),
        }
    )


def with_figures(evidence: Evidence, judgement: Judgement) -> Evidence:
    """The latest look keeps its lift and its bound, for the review page."""
    if (trial := evidence.trial) is None or (policy := judgement.policy) is None or not policy.rows:
        return evidence
    lift = policy.champion_lift or policy.lift
    look = trial.looks[-1].model_copy(update={"lift": (lift.controlled or lift.beta_ips).value, "lower": lift.lower})
    return evidence.model_copy(update={"trial": trial.model_copy(update={"looks": (*trial.looks[:-1], look)})})


def why_retire(trial: Trial, judgement: Judgement) -> str | None:
    failed = [rule for rule in judgement.findings if not rule.passed and rule.on_failure != "warning"]
    if final := [rule for rule in failed if rule.on_failure == "reject" or rule.limit is None]:
        return final[0].message
    if failed and not trial.days_left(trial.looks[-1].until):
        return f"It did not pass in {trial.days} days. {failed[0].message}"
    return None
