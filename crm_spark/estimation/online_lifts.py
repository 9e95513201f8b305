"""An online test's lifts, and their bounds: by betting on the units, and by a normal margin across units and days.

A unit in the challenger's arm, drawn with probability s, stakes (Y − c) / s, and any other −(Y − c) / (1 − s), where Y
is its mean reward. Arms are drawn at random, so the mean stake is the lift in Y for any baseline c that does not depend
on the arm. Wealth from fixed bets on the stakes is a martingale at the true lift, so by Ville's inequality it reaches
1 / α with probability at most α (Waudby-Smith and Ramdas 2024). A reward model's prediction is such a baseline, as in
CUPED (Deng et al. 2013). Half of the wealth uses it and half a constant, so a bad model can cost at most that half.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import Any, Literal

import numpy as np
from scipy.special import ndtri

from crm_spark.findings import Record

from .bounds.across_days import margin_across_days
from .bounds.fixed_bets import mean_lower_bound
from .plan import Outcome
from .rows import Array

Sums = Mapping[str, float]
Metric = Literal["unit_mean", "unit_total", "row_mean"]

ARMS = ("challenger", "control")
BETS = tuple(0.8 * 0.45**power for power in range(12))
# In an arm, a metric is Σ y / Σ n, and x is the prediction that adjusts it.
VARIABLES = "ynx"
# Predictions whose means in the arms are this many standard errors apart are taken to depend on the arm.
IMBALANCE_STDERRS = 3.0
# Right for neighbouring days with a correlation of 0.5. The weekly looks overlap, so they leave room for the rest.
EXCESS_FACTOR = 3.0


@dataclass(frozen=True)
class ReadoutDesign:
    """What is fixed before an online test's rows are read. Each tuple lists the feedback, and then each guardrail."""

    share: float  # the probability that a unit goes to the challenger
    outcomes: tuple[Outcome, ...]
    baselines: tuple[float, ...]  # rewards on [0, 1]
    limits: tuple[float, ...]  # the lift that each must exceed, in its own units
    confidence: float = 0.95
    looks: int | None = None  # set where units gain rows: among how many looks α is divided, if there are no weeks
    is_capped: bool = False  # the feedback is a unit's capped total, and not its mean
    has_predictions: bool = False  # of the feedback

    @property
    def metrics(self) -> list[tuple[int, Metric]]:
        """Each lift that must clear its limit, with its outcome's position. The first for each outcome is bet on.

        A challenger may raise each unit's rate and drive units away, so a reward's total must rise too. Fewer rows
        would lower a total loss, so losses and guardrails must hold by the row instead, where heavy units show.
        """
        metrics: list[tuple[int, Metric]] = [(0, "unit_total" if self.is_capped else "unit_mean")]
        metrics += [(index, "unit_mean") for index in range(1, len(self.outcomes))]
        if self.looks and not self.is_capped:
            metrics.append((0, "row_mean" if self.outcomes[0].is_loss else "unit_total"))
        if self.looks:
            metrics += [(index, "row_mean") for index in range(1, len(self.outcomes))]
        return metrics

    def max_loss(self, index: int, sign: int) -> float:
        """Return the most that a unit's stake on outcome `index` can lose, when betting on a lift of this `sign`."""
        if index == 0 and self.has_predictions:
            return 1 / min(self.share, 1 - self.share)
        baseline = self.baselines[index] if sign > 0 else 1 - self.baselines[index]
        return max(baseline / self.share, (1 - baseline) / (1 - self.share))


@dataclass(frozen=True)
class OnlineTotals:
    """The sums of `online_terms`: over whole units, and for each day over the units' rows of that day."""

    whole: Sums
    days: Sequence[Sums] = ()


class OnlineLift(Record):
    """The challenger's improvement over the control in one outcome. It is positive when better, even for a loss."""

    outcome: str
    challenger: float | None  # the mean in the challenger's arm; None while that is empty
    control: float | None  # the mean in the control arm
    value: float | None  # the best estimate: the arms' difference, less what the reward model puts down to luck
    lower: float  # one-sided bounds on the lift
    upper: float
    limit: float  # what `lower` must exceed
    bound: Literal["finite_sample", "asymptotic"] = "finite_sample"


def online_terms(
    xp: Any, design: ReadoutDesign, treated: Array, totals: Sequence[Array], rows: Array, unit_rows: Array, q: Array
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Return what to add up over units, or over their days: the moments, and the log-wealths, which need whole units.

    Args:
        xp: NumPy, or Spark's functions.
        design: The test's design.
        treated: 1 in the challenger's arm, and else 0.
        totals: Each outcome's sum over these rows of a unit, in its own units.
        rows: How many rows those are.
        unit_rows: How many rows the whole unit has.
        q: The unit's predicted reward on [0, 1], if the design has predictions.
    """
    in_arm = dict(zip(ARMS, (treated, 1 - treated), strict=True))
    part = rows / unit_rows
    figures = {"units": 1.0, "rows": rows}
    wealths: dict[str, Array] = {}
    for number, (index, metric) in enumerate(design.metrics):
        values = {"y": totals[index] / unit_rows if metric == "unit_mean" else totals[index]}
        values["n"] = rows if metric == "row_mean" else part
        if design.has_predictions and metric != "row_mean":
            values["x"] = q * part
        figures |= {f"{number}_{name}": value for name, value in values.items()}
        pairs = combinations_with_replacement(sorted(values), 2)
        figures |= {f"{number}_{a}{b}": values[a] * values[b] for a, b in pairs}
        if number < len(design.outcomes):
            wealths |= _wealth_terms(xp, design, index, treated, design.outcomes[index].to_reward(values["y"]), q)
    return {f"{arm}_{name}": in_arm[arm] * figure for arm in ARMS for name, figure in figures.items()}, wealths


def _wealth_terms(
    xp: Any, design: ReadoutDesign, index: int, treated: Array, reward: Array, q: Array
) -> dict[str, Array]:
    """Return a unit's log-wealth from each bet on outcome `index`, for each baseline, on a gain and on a harm."""
    baselines = {"constant": design.baselines[index]}
    if index == 0 and design.has_predictions:
        baselines["model"] = q
    terms: dict[str, Array] = {}
    for name, baseline in baselines.items():
        stake = (treated / design.share - (1 - treated) / (1 - design.share)) * (reward - baseline)
        for side, sign in (("up", 1), ("down", -1)):
            scaled = stake * (sign / design.max_loss(index, sign))
            terms |= {f"{name}_{side}{index}_{number}": xp.log1p(scaled * bet) for number, bet in enumerate(BETS)}
    return terms


def online_lifts(design: ReadoutDesign, totals: OnlineTotals, alpha: float) -> tuple[OnlineLift, ...]:
    """Return each metric's lift, with bounds at the error rate `alpha` that allow for the `totals`' days, if any."""
    uses_model = design.has_predictions and _are_predictions_sound(totals.whole)
    return tuple(_lift(design, totals, number, alpha, uses_model) for number in range(len(design.metrics)))


def _lift(design: ReadoutDesign, totals: OnlineTotals, number: int, alpha: float, uses_model: bool) -> OnlineLift:
    """Return the lift in one metric. Where it is bet on, each bound is the wider of the normal one and the bets'."""
    index, metric = design.metrics[number]
    outcome = design.outcomes[index]
    whole = totals.whole
    is_bet_on = number < len(design.outcomes)
    name, limit, span = outcome.name, design.limits[index], outcome.span
    if metric == "row_mean":
        name = f"{name} for each row"
    elif not is_bet_on:
        rows_per_unit = [whole[f"{arm}_rows"] / max(1.0, whole[f"{arm}_units"]) for arm in ARMS]
        name = f"a unit's total {name}"
        limit *= rows_per_unit[1]
        span = max(rows_per_unit) * (abs(outcome.low) + abs(outcome.high))

    challenger, control = (
        whole[f"{arm}_{number}_y"] / whole[f"{arm}_{number}_n"] if whole[f"{arm}_units"] else None for arm in ARMS
    )
    value, lower, upper = None, -span, span
    if min(whole[f"{arm}_units"] for arm in ARMS) >= 2:
        difference, margin = _difference_and_margin(totals, number, alpha, uses_model)
        value = min(span, max(-span, -difference if outcome.is_loss else difference))
        lower, upper = value - margin, value + margin
        if is_bet_on:
            # The bets hold at every look at once, unless units gain rows, which changes their earlier stakes.
            bet_alpha = alpha if design.looks else 1 - design.confidence
            lower = min(lower, _betting_bound(design, whole, index, 1, bet_alpha, uses_model))
            upper = max(upper, _betting_bound(design, whole, index, -1, bet_alpha, uses_model))
    return OnlineLift(
        outcome=name,
        challenger=challenger,
        control=control,
        value=value,
        lower=max(-span, lower),
        upper=min(span, upper),
        limit=limit,
        bound="finite_sample" if is_bet_on else "asymptotic",
    )


def _betting_bound(design: ReadoutDesign, whole: Sums, index: int, sign: int, alpha: float, uses_model: bool) -> float:
    """Return the finite-sample bound on the lift in outcome `index`: the lower one if `sign` is 1, else the upper."""
    keys = [f"{'up' if sign > 0 else 'down'}{index}_{number}" for number in range(len(BETS))]
    log_wealths = np.array([whole[f"constant_{key}"] for key in keys])
    if index == 0 and design.has_predictions:
        # Unsound predictions forfeit their half, so that leaving them out can never raise the bound.
        by_model = [whole[f"model_{key}"] if uses_model else -math.inf for key in keys]
        log_wealths = np.logaddexp(log_wealths, by_model) - math.log(2)
    units = round(sum(whole[f"{arm}_units"] for arm in ARMS))
    mean_stake = mean_lower_bound(dict(zip(BETS, log_wealths.tolist(), strict=True)), units, alpha)
    return sign * design.outcomes[index].span * mean_stake * design.max_loss(index, sign)


def _moments(sums: Sums, arm: str, number: int, units: float) -> tuple[Array, Array]:
    """Return the sums of a metric's `VARIABLES` in an arm, and their scatter matrix over the arm's `units`."""
    first = np.array([sums.get(f"{arm}_{number}_{name}", 0.0) for name in VARIABLES])
    second = [[sums.get(f"{arm}_{number}_{min(a, b)}{max(a, b)}", 0.0) for a in VARIABLES] for b in VARIABLES]
    return first, second - np.outer(first, first) / units


def _are_predictions_sound(whole: Sums) -> bool:
    """Return whether every unit's first row can be told, and the predictions are alike in both arms."""
    units = np.array([whole[f"{arm}_units"] for arm in ARMS])
    if whole.get("unordered") or units.min() < 2:
        return False
    sums, squares = (np.array([whole[f"{arm}_0_{name}"] for arm in ARMS]) for name in ("x", "xx"))
    variance = (squares - sums**2 / units).sum() / units.sum()
    gap = sums[0] / units[0] - sums[1] / units[1]
    return bool(gap**2 <= IMBALANCE_STDERRS**2 * variance * (1 / units).sum() + 1e-18)


def _difference_and_margin(totals: OnlineTotals, number: int, alpha: float, uses_model: bool) -> tuple[float, float]:
    """Return the arms' difference in a metric, adjusted by regression on the predictions, and its one-sided margin.

    Each arm's variance is the delta method's, by unit. With days, the margin is that across them, widened by what
    units who return add to the variance, which no spread between days would show (two-way clustering).
    """
    units = [totals.whole[f"{arm}_units"] for arm in ARMS]
    moments = [_moments(totals.whole, arm, number, count) for arm, count in zip(ARMS, units, strict=True)]
    pooled = moments[0][1] + moments[1][1]
    slope = pooled[0, 2] / pooled[2, 2] if uses_model and pooled[2, 2] > 1e-12 * sum(units) else 0.0

    difference = variance = within_days = 0.0
    day_errors = np.zeros(len(totals.days))
    day_weights = np.zeros(len(totals.days))
    for arm, sign, count, ((y, n, x), scatter) in zip(ARMS, (1, -1), units, moments, strict=True):
        mean = (y - slope * x) / n
        residual = np.array([1.0, -mean, -slope]) / n
        difference += sign * mean
        variance += max(0.0, residual @ scatter @ residual) * count / (count - 1)
        for day, sums in enumerate(totals.days):
            first, day_scatter = _moments(sums, arm, number, count)
            day_errors[day] += sign * residual @ first
            day_weights[day] += first[1]
            within_days += max(0.0, residual @ day_scatter @ residual)

    z = -float(ndtri(alpha))
    if not totals.days:
        return float(difference), z * math.sqrt(variance)
    day_lifts = difference + day_errors * day_weights.sum() / day_weights
    across_days = margin_across_days(day_lifts, day_weights, within_days, alpha, EXCESS_FACTOR)
    return float(difference), math.hypot(across_days, z * math.sqrt(max(0.0, variance - within_days)))
