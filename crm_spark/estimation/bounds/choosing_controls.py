"""Choosing each comparison's control variate and first bet, before the rows that will be bet on are read."""

from collections.abc import Collection

from ..betting_stakes import REACHES, stake_name
from ..estimators import Estimators
from ..plan import Comparison, Control, Plan, Reference
from ..statistics import Statistics
from .betting import expected_gap

# A reward model's level is kept within this multiple of the mean's distance from each end, which keeps the floor high.
LEVEL_RANGE = 5.0
# A control is used unless it would widen the bound by this factor.
CONTROL_TOLERANCE = 1.02
# A guardrail counts rare events if its mean is within this share of its range from its best value.
RARE_EVENT_SHARE = 0.05


def counts_rare_events(pilot: Estimators, outcome: int) -> bool:
    """Return whether an outcome is a guardrail on rare events, by a pilot's rows."""
    return bool(outcome and pilot.statistics.rows) and pilot.logged_reward(outcome) > 1 - RARE_EVENT_SHARE


def _to_four_figures(value: float) -> float:
    """Round to four significant figures, so that the order of a sum cannot change a plan."""
    return float(f"{value:.4g}")


def place_bets(
    plan: Plan, pilot: Statistics, units: int, alpha: float, known: Collection[Reference] = (), has_model: bool = False
) -> Plan:
    """Return the plan with the controls and stake variances that promise the closest bounds on `units` unseen units.

    `pilot` holds statistics of other rows than those. Only comparisons with a `known` reference can have a control.
    With `has_model`, the feedback's control takes each row's level from the reward model.
    """
    final = plan.model_copy(update={"is_pilot": False})
    if pilot.units < 2 or not units:
        return final
    estimators = Estimators(plan, pilot)

    def gap(comparison: Comparison) -> float:
        return comparison.max_row_loss * expected_gap(comparison.stake_variance or 0.0, units, alpha)

    def best_version(comparison: Comparison) -> Comparison:
        variance = pilot.stake_variance(stake_name(comparison))
        uncontrolled = comparison.model_copy(update={"stake_variance": _to_four_figures(variance)})
        # A cap on units leaves no control able to prove a rare guardrail, which then gets a normal bound.
        is_swamped = (plan.unit_cap or 1) > 1 and counts_rare_events(estimators, comparison.outcome)
        if comparison.reference not in known or is_swamped:
            return uncontrolled
        # Of equals, take the farthest reach, since the pilot may lack the heaviest rows.
        options = (_with_control(comparison, reach, estimators, has_model) for reach in reversed(REACHES))
        controlled = min(options, key=lambda option: _to_four_figures(gap(option)))
        return controlled if gap(controlled) < CONTROL_TOLERANCE * gap(uncontrolled) else uncontrolled

    return final.model_copy(update={"comparisons": tuple(map(best_version, plan.comparisons))})


def _with_control(comparison: Comparison, reach: float, pilot: Estimators, has_model: bool) -> Comparison:
    """Return the comparison with a control of this reach, and with the variance that its stake would then have.

    That is the variance of the β-IPS lift, plus the noise of the weights beyond the control's reach.
    """
    control = _control_at_mean(pilot.logged_reward(comparison.outcome), reach, has_model and not comparison.outcome)
    forms = comparison.forms if comparison.reference == "logger" else ("distance",)
    controlled = comparison.model_copy(update={"control": control, "forms": forms})

    statistics = pilot.statistics
    above = statistics.sums.get(f"above:{comparison.reference}:{reach}", 0.0)
    below = statistics.sums.get(f"below:{comparison.reference}:{reach}", 0.0)
    excess_squares = control.level**2 * above + (1 - control.level) ** 2 * below
    beyond_reach = excess_squares * statistics.units / statistics.weight**2
    lift_variance = (pilot.beta_lift(comparison).variance or 0.0) / pilot.plan.outcomes[comparison.outcome].span ** 2
    mean_share = statistics.sums.get("share", statistics.units) / statistics.units
    variance = (lift_variance * statistics.units + beyond_reach) * (mean_share / controlled.max_row_loss) ** 2
    return controlled.model_copy(update={"stake_variance": _to_four_figures(variance)})


def _control_at_mean(mean_reward: float, reach: float, follows_model: bool) -> Control:
    """Return a control whose level is the mean reward, or the reward model's prediction within a range around it."""
    mean = min(1.0, max(0.0, mean_reward))
    # Round the distance to the nearer end, so that a mean close to 1 keeps its precision.
    level = _to_four_figures(mean) if mean < 0.5 else 1 - _to_four_figures(1 - mean)
    if not follows_model:
        return Control(level=level, reach=reach)
    lowest = max(0.0, 1 - LEVEL_RANGE * (1 - level))
    highest = min(1.0, LEVEL_RANGE * level)
    return Control(level=level, reach=reach, levels=(lowest, highest))
