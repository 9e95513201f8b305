"""Finite-sample lower bounds on a lift, by betting.

A normal interval is unsafe off-policy: if the policy favours an action that the log almost never shows, the sample
looks calm, and the interval is narrow and wrong. Betting needs only a floor under each unit's stake U.

To test a limit m, start with a wealth of 1, and multiply it by 1 + b (U − m) for each unit. If the mean stake is at
most m, and each bet b is chosen before its stake is seen, the wealth is a positive supermartingale. By Ville's
inequality it ever reaches 1 / α with probability at most α. A limit whose wealth does so is "beaten".

The method is that of Waudby-Smith and Ramdas (2024), "Estimating means of bounded random variables by betting".
Karampatziakis, Mineiro and Ramdas (2021), "Off-policy confidence sequences", apply betting to importance weights.
"""

import math
from collections.abc import Sequence
from functools import reduce
from operator import add

import numpy as np
from scipy.special import logsumexp, ndtri, ndtri_exp

from ..betting_stakes import stake_name
from ..plan import Betting, Comparison, Plan
from ..rows import Array
from ..statistics import BUCKET, Statistics
from .wealth import MAX_BET, StakeSums, highest_bet

# Units are hashed into buckets, and the bet is aimed afresh before each. Bucket 0 may serve as a pilot.
FIRST_BUCKET_SHARE = 0.03
LATER_BUCKETS = 40
# Buckets shrink towards the end, where a bet most needs to be aimed afresh.
BUCKET_SHRINK_POWER = 2.0
# Bets aim this much beyond 1 / α, so that rounding and skew seldom leave them just short.
OVERSHOOT = 1.1
# The pilot's variance counts for this share of the units.
PILOT_WEIGHT = 0.1
# Without a pilot, one made-up stake with this square keeps the first bets modest.
PRIOR_SQUARE = 0.5
# Neighbouring limits differ by this share of their size; near 0, by this share of a few standard errors.
LIMIT_STEP = 0.005
NEAR_ZERO_STDERRS = 4.0
DEFAULT_STAKE_VARIANCE = 0.003
# Shape (bets, 1), to broadcast against limits.
AVERAGED_BETS = np.array([0.75, 0.25, 0.08, 0.025, 0.008, 0.0025, 0.0007, 0.00015])[:, None]

# A bucket's stakes, and the number of units from its first to the last that is planned.
Round = tuple[StakeSums, float]


def bucket_of(xp: Array, share: Array) -> Array:
    """Return a unit's bucket, from 0 to `LATER_BUCKETS`, from its hash on [0, 1), in NumPy or in Spark."""
    remaining = (1 - share) / (1 - FIRST_BUCKET_SHARE)
    return xp.ceil((1 - remaining ** (1 / BUCKET_SHRINK_POWER)) * LATER_BUCKETS + 1) - 1


def lift_lower_bound(
    plan: Plan, statistics: Statistics, comparison: Comparison, alpha: float, is_segment: bool = False
) -> float:
    """Return a bound, in the outcome's own units, that exceeds the true lift with probability at most `alpha`.

    The plan says how to bet. Bets that are aimed from bucket to bucket give the closest bound, for independent units.
    A constant bet, or the average of several, bounds the mean lift over the rows however each depends on the earlier
    ones: if row i's lift given the past is δᵢ, then Π (1 + b (δᵢ − m)) is at most 1 wherever their mean is at most m.
    """
    name = stake_name(comparison)
    rounds = betting_rounds(statistics, name)
    skips_first = plan.skips_first_bucket and 0 in statistics.tables.get(BUCKET, {})
    if plan.aims_bets(is_segment):
        bound = _aimed_bound(rounds, comparison, alpha, skips_first)
    elif not skips_first:
        stakes = StakeSums.of(statistics.sums, name, statistics.units)
        variance = comparison.stake_variance if plan.betting == "constant" else None
        bets = constant_bet(variance, statistics.units, alpha) if variance else AVERAGED_BETS
        bound = averaged_bound(stakes, alpha, bets=bets)
    elif len(rounds) > 1:
        bound = averaged_bound(_total_stakes(rounds[1:]), alpha)
    else:
        bound = -1.0
    return plan.outcomes[comparison.outcome].span * min(1.0, max(-1.0, bound * comparison.max_row_loss))


def stake_lower_bound(plan: Plan, statistics: Statistics, name: str, alpha: float) -> float:
    """Return a bound that exceeds the mean of the stake called `name` with probability at most `alpha`.

    The stake has had no pilot. So where the plan's bets are aimed, the first bucket is only learned from.
    """
    if plan.betting == "aimed":
        return _aimed_bound(betting_rounds(statistics, name), Comparison(), alpha, skips_first=False)
    stakes = StakeSums.of(statistics.sums, name, statistics.units)
    return averaged_bound(stakes, alpha, highest=max(0.0, stakes.total / stakes.shares))


def constant_bet(variance: float, units: int, alpha: float) -> Array:
    """Return √(2 log(1 / α) / (n v)), the one bet that gives the closest bound on n stakes of variance v, as a grid."""
    return np.array([[min(MAX_BET, math.sqrt(2 * math.log(1 / alpha) / (units * variance)))]])


def betting_rounds(statistics: Statistics, name: str) -> list[Round]:
    """Return a round for each stored bucket of the stake called `name`, in the order in which they are bet on."""
    rounds: list[Round] = []
    units_to_come = float(statistics.units)
    for _, sums in sorted(statistics.tables.get(BUCKET, {}).items()):
        rounds.append((StakeSums.of(sums, name, sums["units"]), units_to_come))
        units_to_come -= sums["units"]
    return rounds


def _total_stakes(rounds: Sequence[Round]) -> StakeSums:
    return reduce(add, (stakes for stakes, _ in rounds))


def _count_leading(is_true: Array) -> int:
    """Return the number of true entries before the first false one."""
    return int(np.argmin(np.append(is_true, False)))


def _aimed_bound(rounds: Sequence[Round], comparison: Comparison, alpha: float, skips_first: bool) -> float:
    """Return the highest limit on a fixed grid that is beaten along with all those below it, or −1.

    For this to exceed the mean stake, the first limit at or above the mean must have been beaten. That is one event,
    so the grid costs no α.
    """
    limits = _limit_grid(comparison, planned_units=rounds[0][1])
    stakes = _total_stakes(rounds)
    limits = limits[limits <= stakes.total / stakes.shares]
    if not len(limits):
        return -1.0
    beaten = _count_leading(wealth_reaches_target(rounds, limits, alpha, comparison.stake_variance, skips_first))
    return float(limits[beaten - 1]) if beaten else -1.0


def _limit_grid(comparison: Comparison, planned_units: float) -> Array:
    """Return rising limits that span every possible mean stake: evenly spaced near 0, and geometrically further out."""
    variance = DEFAULT_STAKE_VARIANCE if comparison.stake_variance is None else comparison.stake_variance
    scale = NEAR_ZERO_STDERRS * (math.sqrt(variance / planned_units) + 1 / planned_units)
    steps = math.floor(math.asinh(1 / comparison.max_row_loss / scale) / LIMIT_STEP)
    return scale * np.sinh(LIMIT_STEP * np.arange(-steps, steps + 1))


def wealth_reaches_target(
    rounds: Sequence[Round], limits: Array, alpha: float, variance: float | None = None, skips_first: bool = False
) -> Array:
    """Return whether aimed bets take the wealth to 1 / α, against each of the rising `limits`.

    `variance` is a pilot's estimate for one stake. Without it, or with `skips_first`, the first round is only learned
    from. Each bet depends on earlier rounds alone, as Ville's inequality requires.
    """
    _, planned_units = rounds[0]
    log_progress = np.full(len(limits), math.log(alpha))  # log(α × wealth), which is 0 at the target
    if variance is None:
        prior_units = 0.0
        prior_squares = PRIOR_SQUARE
    else:
        prior_units = PILOT_WEIGHT * planned_units
        prior_squares = variance * prior_units + 1e-12
    bets_on_first_round = variance is not None and not skips_first

    seen = None
    first_unbeaten = 0
    for stakes, units_to_come in rounds:
        if seen is not None or bets_on_first_round:
            limit = limits[first_unbeaten:]
            progress = log_progress[first_unbeaten:]  # a view, updated in place
            if seen is None:
                mean_square = prior_squares / prior_units
            else:
                mean_square = _mean_square(seen, limit, prior_squares, prior_units, units_to_come)
            bet = np.minimum(_aimed_bet(progress, mean_square * units_to_come), highest_bet(limit))
            np.add(progress, stakes.log_wealth(bet, limit), out=progress, where=progress < 0)
            first_unbeaten += int(np.argmax(progress < 0))  # the lowest limits are soon beaten
        seen = stakes if seen is None else seen + stakes
    return log_progress >= 0


def _mean_square(
    seen: StakeSums, limit: Array, prior_squares: float, prior_units: float, units_to_come: float
) -> Array:
    """Return the mean of (U − m s)² to aim the next bet by, from the prior and the stakes seen so far.

    A few huge stakes cost a bettor less than their squares say, so the squares are scaled down to the drag that a
    typical bet would suffer.
    """
    units = prior_units + seen.units
    typical_bet = np.minimum(MAX_BET, 2 / np.sqrt((prior_squares + seen.squares) / units * units_to_come))
    discount = np.minimum(1.0, np.maximum(2 * seen.volatility_drag(typical_bet), 0.0) / (seen.squares + 1e-12))
    return (prior_squares + seen.squares_about(limit) * discount) / units


def _aimed_bet(log_progress: Array, variance_to_come: Array) -> Array:
    """Return the bet that would reach the target most often if the stakes were normal.

    It is φ(z) / (Φ(z) √V), where Φ(z) = α × wealth / `OVERSHOOT`, and V is the variance of the sum of the stakes to
    come. Aiming at the target is an idea from STaR-Bets (Voráček and Orabona 2025).
    """
    log_chance = np.minimum(log_progress, 0.0) - math.log(OVERSHOOT)
    z = ndtri_exp(log_chance)
    return np.exp(-(z**2) / 2 - log_chance) / np.sqrt(2 * np.pi * variance_to_come)


def averaged_bound(stakes: StakeSums, alpha: float, highest: float = 1.0, bets: Array = AVERAGED_BETS) -> float:
    """Return a lower bound on the mean stake: the highest limit in [−1, `highest`] that a grid of fixed bets beats.

    The bets' mean wealth is a supermartingale too, and needs no order of the units. It falls as the limit rises, so
    the limit is found by narrowing a bracket.
    """
    low, high = -1.0, highest
    for _ in range(7):
        limits = np.linspace(low, high, 65)
        log_wealths = stakes.log_wealth(bets * highest_bet(limits) / MAX_BET, limits)
        beaten = _count_leading(logsumexp(log_wealths, 0) >= math.log(len(bets) / alpha))
        low = float(limits[max(0, beaten - 1)])
        high = float(limits[min(beaten, len(limits) - 1)])
    return low


def expected_gap(variance: float, units: float, alpha: float, betting: Betting = "aimed") -> float:
    """Return about how far below the stakes' mean the bound will fall, for equal units with this `variance`.

    It is a rule of thumb for choosing controls and advising on rows, and no guarantee rests on it. Aimed bets are taken
    to lose a little more than a normal bound, and the others √(2 c) standard errors, where c is the log-wealth
    that one bet must reach.
    """
    log_target = math.log(1 / alpha)
    if betting == "averaged":
        log_target += math.log(len(AVERAGED_BETS) / 2)
    stderrs = float(ndtri(1 - alpha)) + 0.15 if betting == "aimed" else math.sqrt(2 * log_target)
    by_noise = stderrs * math.sqrt(variance / units)
    # Where the stakes hardly vary, the highest bet sets the pace.
    by_highest_bet = log_target / (MAX_BET * units)
    return math.hypot(by_noise, by_highest_bet) + 0.3 * log_target / units
