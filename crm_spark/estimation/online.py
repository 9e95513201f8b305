"""Reading an online test: bounds on the challenger's lift that hold however often they are looked at.

A unit in the challenger's arm, drawn with probability s, stakes (Y − c) / s, and any other −(Y − c) / (1 − s), where Y
is its mean reward. Arms are drawn at random, so the mean stake is the lift in Y whatever the baseline c, which only
lowers the variance. Wealth from fixed bets on the stakes is a martingale at the true lift, so by Ville's inequality it
reaches 1 / α at any look with probability at most α (Waudby-Smith and Ramdas 2024).

In the totals' keys, "treated" is the challenger's arm.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from scipy.special import betaln, ndtri

from crm_spark.findings import Record

from .bounds.fixed_bets import mean_lower_bound
from .plan import Outcome

OnlineVerdict = Literal["go", "stop", "wait"]

ARMS = ("treated", "control")
BETS = tuple(0.8 * 0.45**power for power in range(12))
ARM_SIZE_ALARM_RATE = 0.001
# The test of the arms' sizes expects a wrong share to be about as near as this many units could tell.
ARM_SIZE_PRIOR_UNITS = 100


class OnlinePlan(Record):
    """The settings of an online test that its design and size depend on."""

    share: float = 0.5
    min_lift: float = 0.0
    looks: int | None = None  # where units gain rows
    total_cap: float | None = None


@dataclass(frozen=True)
class ReadoutDesign:
    """What is fixed before an online test's rows are read. Each tuple lists the feedback, and then each guardrail."""

    share: float  # the probability that a unit goes to the challenger
    outcomes: tuple[Outcome, ...]
    baselines: tuple[float, ...]  # rewards on [0, 1]
    limits: tuple[float, ...]  # the lift that each must exceed, in its own units
    confidence: float = 0.95
    # Units that gain rows change their earlier stakes, so then α is divided among this many looks instead.
    looks: int | None = None

    @property
    def alpha(self) -> float:
        """The error rate of each bound at one look."""
        return (1 - self.confidence) / (self.looks or 1)

    def max_loss(self, index: int, sign: int) -> float:
        """Return the most that a unit's stake on outcome `index` can lose, when betting on a lift of this `sign`."""
        baseline = self.baselines[index] if sign > 0 else 1 - self.baselines[index]
        return max(baseline / self.share, (1 - baseline) / (1 - self.share))


class OnlineLift(Record):
    """The challenger's improvement over the control in one outcome. It is positive when better, even for a loss."""

    outcome: str
    challenger: float | None  # the mean in the challenger's arm; None while that is empty
    control: float | None  # the mean in the control arm
    value: float | None  # the estimated lift
    lower: float  # one-sided bounds on the lift
    upper: float
    limit: float  # what `lower` must exceed
    bound: Literal["finite_sample", "asymptotic"] = "finite_sample"


class Readout(Record):
    """The verdict on an online test, with the lifts that it rests on."""

    verdict: OnlineVerdict
    message: str
    look: int  # this look's number, from 1
    units: dict[str, int]  # in the arms `challenger` and `control`
    lifts: tuple[OnlineLift, ...]  # the feedback's comes first


def unit_terms(xp: Any, design: ReadoutDesign, treated: Any, rewards: Sequence[Any]) -> dict[str, Any]:
    """Return what to add up over units for the betting bounds: each arm's count and rewards, and each bet's log-wealth.

    `xp` is NumPy or Spark's functions. `treated` is 1 or 0, and `rewards` are a unit's mean rewards on [0, 1].
    """
    terms = {"treated": treated, "control": 1 - treated}
    for index, reward in enumerate(rewards):
        terms |= {f"treated{index}": treated * reward, f"control{index}": (1 - treated) * reward}
        stake = (treated / design.share - (1 - treated) / (1 - design.share)) * (reward - design.baselines[index])
        for side, sign in (("up", 1), ("down", -1)):
            scaled = stake * (sign / design.max_loss(index, sign))
            terms |= {f"{side}{index}_{number}": xp.log1p(scaled * bet) for number, bet in enumerate(BETS)}
    return terms


def unit_total_terms(treated: Any, total: Any, rows: Any) -> dict[str, Any]:
    """Return what to add up over units for the lift in a unit's `total` feedback, which has no known range."""
    return _split_by_arm(treated, {"total": total, "square": total * total, "rows": rows})


def row_mean_terms(treated: Any, rewards: Mapping[int, Any], rows: Any) -> dict[str, Any]:
    """Return what to add up over units for lifts in the mean over rows.

    `rewards` maps the index of each outcome that needs such a lift to a unit's mean reward.
    """
    figures = {"count": rows, "count_count": rows * rows}
    for index, mean in rewards.items():
        total = mean * rows
        figures |= {f"sum{index}": total, f"sum{index}_count": total * rows, f"sum{index}_sum": total * total}
    return _split_by_arm(treated, figures)


def _split_by_arm(treated: Any, figures: Mapping[str, Any]) -> dict[str, Any]:
    """Return each figure once for each arm, where it is 0 for the other arm's units."""
    in_arm = {"treated": treated, "control": 1 - treated}
    return {f"{arm}_{name}": in_arm[arm] * figure for arm in ARMS for name, figure in figures.items()}


def capped_total_outcome(outcome: Outcome, cap: float) -> Outcome:
    """Return the outcome that is a unit's total of `outcome`, cut at ±`cap` on each side of 0 that it can reach."""
    return Outcome(
        name=f"a unit's total {outcome.name}, capped at {cap:g}",
        low=-cap if outcome.low < 0 else 0.0,
        high=cap if outcome.high > 0 else 0.0,
        is_loss=outcome.is_loss,
    )


def read_out(design: ReadoutDesign, totals: Mapping[str, float], look: int = 1, in_both_arms: int = 0) -> Readout:
    """Return the verdict at one look, from the test's totals so far.

    `totals` holds the sums of `unit_terms`. If it also holds those of the terms for units' totals or for row means,
    those lifts must pass too. `in_both_arms` counts the units that have rows in both arms.
    """
    treated = round(totals["treated"])
    control = round(totals["control"])
    indices = range(len(design.outcomes))
    lifts = [_unit_mean_lift(design, totals, index) for index in indices]
    if "control_rows" in totals and min(totals["treated"], totals["control"]) >= 2:
        lifts.append(_unit_total_lift(design, totals))
    if min(treated, control) >= 2:
        lifts += [_row_mean_lift(design, totals, index) for index in indices if f"control_sum{index}" in totals]

    verdict: OnlineVerdict
    if problem := _why_unreadable(design, treated, control, look, in_both_arms):
        verdict, message = "stop", problem
    else:
        verdict, message = _verdict(lifts, is_last_look=look == design.looks)
    units = {"challenger": treated, "control": control}
    return Readout(verdict=verdict, message=message, look=look, units=units, lifts=tuple(lifts))


def _why_unreadable(design: ReadoutDesign, treated: int, control: int, look: int, in_both_arms: int) -> str | None:
    """Return why the test's bounds cannot be trusted at this look, or None if they can."""
    if in_both_arms:
        return f"{in_both_arms:,} units are in both arms, so the test cannot be read. Assign arms by logs.unit."
    if has_sample_ratio_mismatch(treated, control, design.share):
        return (
            f"The challenger has {treated / (treated + control):.2%} of the units instead of {design.share:.2%}, so "
            "the test cannot be read. Check online.share, and whether one arm loses rows."
        )
    if design.looks is not None and look > design.looks:
        return f"All {design.looks} planned looks are used up. Start a new test on new rows."
    return None


def _verdict(lifts: Sequence[OnlineLift], is_last_look: bool) -> tuple[OnlineVerdict, str]:
    """Return a verdict and its message: go once every lift is shown to clear its limit, and stop once one cannot."""
    for lift in lifts:
        if lift.upper < lift.limit:
            return "stop", f"The lift in {lift.outcome!r} is at most {lift.upper:.4g}. Withdraw the challenger."
    unproven = ", ".join(repr(lift.outcome) for lift in lifts if lift.lower <= lift.limit)
    if not unproven:
        return "go", f"The lift is at least {lifts[0].lower:.4g}. The challenger may be promoted."
    if is_last_look:
        return "stop", (
            f"This was the last planned look, and the lift in {unproven} is not shown. Withdraw the challenger."
        )
    return "wait", f"The lift in {unproven} is not shown yet. Keep the test running."


def has_sample_ratio_mismatch(treated: float, control: float, share: float) -> bool:
    """Return whether the arms' sizes are too far from the intended `share` to be chance.

    The evidence is a beta mixture of binomial likelihood ratios, B(a + T, b + C) / (B(a, b) sᵀ (1 − s)ᶜ), for T treated
    and C control units. It is a martingale, so it may be read at every look (Lindon and Malek 2022).
    """
    a = ARM_SIZE_PRIOR_UNITS * share
    b = ARM_SIZE_PRIOR_UNITS * (1 - share)
    log_evidence = (
        betaln(a + treated, b + control) - betaln(a, b) - treated * math.log(share) - control * math.log1p(-share)
    )
    return bool(log_evidence > -math.log(ARM_SIZE_ALARM_RATE))


def _unit_mean_lift(design: ReadoutDesign, totals: Mapping[str, float], index: int) -> OnlineLift:
    """Return the lift in outcome `index`, with every unit counting alike, and its finite-sample bounds by betting."""
    outcome = design.outcomes[index]
    units = round(totals["treated"] + totals["control"])

    def bound(side: str, sign: int) -> float:
        log_wealths = {bet: totals[f"{side}{index}_{number}"] for number, bet in enumerate(BETS)}
        mean_stake = mean_lower_bound(log_wealths, units, design.alpha) * design.max_loss(index, sign)
        return sign * outcome.span * min(1.0, max(-1.0, mean_stake))

    def mean_reward(arm: str) -> float | None:
        return totals[f"{arm}{index}"] / totals[arm] if totals[arm] else None

    treated = mean_reward("treated")
    control = mean_reward("control")
    return OnlineLift(
        outcome=outcome.name,
        challenger=None if treated is None else outcome.from_reward(treated),
        control=None if control is None else outcome.from_reward(control),
        value=None if treated is None or control is None else outcome.span * (treated - control),
        lower=bound("up", 1),
        upper=bound("down", -1),
        limit=design.limits[index],
    )


def _unit_total_lift(design: ReadoutDesign, totals: Mapping[str, float]) -> OnlineLift:
    """Return the lift in a unit's total feedback, with the normal bounds for a difference of two means.

    A challenger may raise each unit's rate while it drives units away, so that they yield less in all.
    """
    means = {arm: totals[f"{arm}_total"] / totals[arm] for arm in ARMS}
    variance = sum(
        max(0.0, totals[f"{arm}_square"] / totals[arm] - means[arm] ** 2) / (totals[arm] - 1) for arm in ARMS
    )
    value = means["treated"] - means["control"]
    margin = -float(ndtri(design.alpha)) * math.sqrt(variance)
    return OnlineLift(
        outcome=f"a unit's total {design.outcomes[0].name}",
        challenger=means["treated"],
        control=means["control"],
        value=value,
        lower=value - margin,
        upper=value + margin,
        limit=design.limits[0] * totals["control_rows"] / totals["control"],
        bound="asymptotic",
    )


def _row_mean_lift(design: ReadoutDesign, totals: Mapping[str, float], index: int) -> OnlineLift:
    """Return the lift in outcome `index`, with every row counting alike, and its normal bounds.

    Units count alike in the bets, so a harm to the few that have most of the rows would hardly show there. Each arm's
    variance is the delta method's: Σ (total − mean × rows)² / (Σ rows)² over its n units, times n / (n − 1).
    """
    outcome = design.outcomes[index]
    means = {}
    variance = 0.0
    for arm in ARMS:
        rows = totals[f"{arm}_count"]
        key = f"{arm}_sum{index}"
        mean = totals[key] / rows
        squares = totals[f"{key}_sum"] - 2 * mean * totals[f"{key}_count"] + mean**2 * totals[f"{arm}_count_count"]
        variance += max(0.0, squares) / rows**2 * totals[arm] / (totals[arm] - 1)
        means[arm] = mean
    value = outcome.span * (means["treated"] - means["control"])
    margin = -outcome.span * float(ndtri(design.alpha)) * math.sqrt(variance)
    return OnlineLift(
        outcome=f"{outcome.name} for each row",
        challenger=outcome.from_reward(means["treated"]),
        control=outcome.from_reward(means["control"]),
        value=value,
        lower=value - margin,
        upper=value + margin,
        limit=design.limits[index],
        bound="asymptotic",
    )
