"""Finite-sample lower bounds on a lift, by betting.

If independent stakes U ≥ −1 have mean m, then for a bet b in (0, 1) fixed beforehand, Π (1 + b U) / (1 + b m) has
expectation 1. By Markov's inequality it reaches 1 / α with probability at most α, and so does an average over bets.
The bound is the m at which it does.
"""

import math
from collections.abc import Mapping

from .plan import Comparison, Form, Plan
from .statistics import Statistics
from .support import unseen_share
from .terms import EXACT_BETS, SMALL_BETS, bounded_name

MAX_BET = 0.9


def log_wealth_from_moments(bet: float, total: float, total_squares: float) -> float:
    """At most Σ log(1 + b U), since log(1 + b U) ≥ b U + (b + log(1 − b)) U² for every U ≥ −1."""
    return bet * total + (bet + math.log1p(-bet)) * total_squares


def log_mean_exp(values: list[float]) -> float:
    top = max(values)
    return top + math.log(sum(math.exp(value - top) for value in values) / len(values))


def mean_lower_bound(log_wealths: Mapping[float, float], units: int, alpha: float) -> float:
    """The lower confidence bound on the stakes' mean, from each bet's Σ log(1 + b U)."""

    def alone(level: float) -> float:
        return max(math.expm1((wealth - level) / units) / bet for bet, wealth in log_wealths.items())

    # The average lies between the best bet's share of it and the best bet itself; with one bet they coincide.
    low, high = (max(-1.0, alone(math.log(share / alpha))) for share in (len(log_wealths), 1))
    for _ in range(60 if high > low else 0):
        middle = (low + high) / 2
        evidence = log_mean_exp([wealth - units * math.log1p(bet * middle) for bet, wealth in log_wealths.items()])
        low, high = (middle, high) if evidence >= -math.log(alpha) else (low, middle)
    return low


def stake_to_reward(plan: Plan, statistics: Statistics, form: Form) -> float:
    """The factor from a mean stake per unit to a mean scaled reward per row."""
    per_row = 1.0 if plan.unit_cap is None else plan.unit_cap / statistics.means["size"]
    return per_row / plan.propensity_floor if form == "floor" and plan.propensity_floor else per_row


def _overstatement(statistics: Statistics, form: Form) -> float:
    """The floor form credits the champion with nothing for its unseen actions, which might earn the best reward."""
    return unseen_share(statistics, of_champion=True) if form == "floor" else 0.0


def grid_wealths(statistics: Statistics, name: str) -> dict[float, float]:
    total, squares = statistics.sums[f"stake:{name}"], statistics.sums[f"stake_squared:{name}"]
    wealths = {bet: statistics.sums[f"wealth:{name}:{bet}"] for bet in EXACT_BETS}
    return wealths | {bet: log_wealth_from_moments(bet, total, squares) for bet in SMALL_BETS}


def lift_lower_bound(
    plan: Plan, statistics: Statistics, comparison: Comparison, alpha: float, use_grid: bool = False
) -> float:
    """In the user's units. With several forms, each gets an equal share of α and the best counts."""
    bounds = [-1.0]
    for form in comparison.forms:
        name, sums = bounded_name(comparison, form), statistics.sums
        if comparison.bet is None or use_grid:
            wealths = grid_wealths(statistics, name)
        else:
            wealths = {comparison.bet: sums[f"wealth:{name}:{comparison.bet}"]}
        bound = mean_lower_bound(wealths, statistics.units, alpha / len(comparison.forms))
        bounds.append(bound * stake_to_reward(plan, statistics, form) - _overstatement(statistics, form))
    return min(1.0, max(bounds)) * plan.outcomes[comparison.outcome].span


def mean_square_stake(statistics: Statistics, comparison: Comparison, form: Form) -> float:
    return statistics.sums[f"stake_squared:{bounded_name(comparison, form)}"] / statistics.units


def best_bet(mean_square: float, units: float, alpha: float) -> float:
    if mean_square <= 0:
        return MAX_BET
    return min(MAX_BET, math.sqrt(2 * math.log(1 / alpha) / (units * mean_square)))


def expected_gap(mean_square: float, units: float, alpha: float) -> float:
    """About how far below the stakes' mean the bound will fall."""
    bet = best_bet(mean_square, units, alpha)
    return math.log(1 / alpha) / (units * bet) + bet * mean_square / 2


def place_bets(plan: Plan, pilot: Statistics, units: int, alpha: float) -> Plan:
    """Fix one form and one bet per comparison for `units` unseen units, from a pilot on other rows."""
    if not pilot.units or not units:
        return plan

    def placed(comparison: Comparison) -> Comparison:
        squares = {form: mean_square_stake(pilot, comparison, form) for form in comparison.forms}
        form = min(
            squares,
            key=lambda one: (
                expected_gap(squares[one], units, alpha) * stake_to_reward(plan, pilot, one)
                + _overstatement(pilot, one)
            ),
        )
        bet = float(f"{best_bet(squares[form], units, alpha):.4g}")  # so that summation order cannot change it
        return comparison.model_copy(update={"forms": (form,), "bet": bet})

    return plan.model_copy(update={"comparisons": tuple(map(placed, plan.comparisons))})
