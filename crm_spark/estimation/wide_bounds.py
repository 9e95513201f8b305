"""Advice on a lower bound that is far wider than the noise in the log: its cause, and the settings that narrow it."""

import math
from dataclasses import replace

from .estimators import Estimators
from .power import MAX_GROWTH, assumed_lift, growth_needed
from .rules import Evidence, Requirement, requirements

# The asymptotic bound is suggested where it would need this many times fewer rows.
MIN_SAVING_TO_SUGGEST = 3.0


def ways_to_need_fewer_rows(evidence: Evidence, failed: set[str]) -> list[str]:
    """Return sentences on settings that would narrow the bound, where it is far wider than the noise in the log.

    Each comes with its risk or its price, since the choice is the user's.
    """
    failed_lifts = (required for required in requirements(evidence) if required.is_main and required.check in failed)
    required = next(failed_lifts, None)
    if required is None or required.bounds.is_asymptotic or required.bounds.statistics.units < 2:
        return []
    lift = assumed_lift(required, evidence)
    normal = replace(required.bounds, standard=replace(required.bounds.standard, asymptotic_outcomes=frozenset([0])))
    betting_growth = growth_needed(required, lift, evidence)
    normal_growth = growth_needed(replace(required, bounds=normal), lift, evidence)
    if betting_growth < MIN_SAVING_TO_SUGGEST * normal_growth or normal_growth >= MAX_GROWTH:
        return []

    lower = normal.lower
    if lower > required.limit:
        effect = f"would put the lift at {lower:.3g} or more"
    else:
        effect = f"would need {betting_growth / normal_growth:.0f} times fewer rows"
    go_asymptotic = f"`gate.bound: asymptotic` {effect}, but it can be wrong where rare rows matter."
    cause = _why_betting_is_wide(evidence, required)
    return [cause, go_asymptotic] if cause else [go_asymptotic]


def _why_betting_is_wide(evidence: Evidence, required: Requirement) -> str | None:
    """Return a sentence on the likeliest cause of a wide bound: a loose cap, a loose range, or no control variate."""
    plan = required.bounds.plan
    statistics = required.bounds.statistics
    # With row weights, `gate.max_unit_weight` cannot lower the cap.
    can_lower_cap = evidence.online.looks and math.isclose(statistics.weight, statistics.rows)
    if plan.unit_cap is not None and plan.unit_cap > 10 * statistics.means["size"] and can_lower_cap:
        return (
            f"The bound allows for units of {plan.unit_cap:g} rows. A lower `gate.max_unit_weight` would count heavy "
            "units for less, and could miss a harm to them."
        )

    feedback = plan.outcomes[0]
    estimators = Estimators(plan, statistics)
    logged = estimators.logged_reward()
    variance = (estimators.compute("logged").variance or 0.0) * statistics.units
    # Rewards that were all 0 or at the top of the range would have a variance of about mean × span².
    is_range_loose = logged < 0.1 and variance < 0.2 * logged * feedback.span**2
    if is_range_loose and not feedback.is_loss:
        return (
            f"The bound allows for rewards up to {feedback.high:g}. A lower `logs.reward.cap` would judge the "
            "reward cut at that value, and could miss a harm to the largest ones."
        )

    comparison = required.bounds.comparison
    if not (comparison.control or comparison.least_weight or plan.has_exact_propensities):
        return (
            "With a design or `logs.propensity.distribution`, and the policy's probability of every action, the same "
            "guarantee would need fewer rows."
        )
    return None
