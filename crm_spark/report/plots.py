"""The review page's plots, as PNG bytes. Their labels hold none of the user's text."""

import io
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import DateFormatter, date2num
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from crm_spark.estimation.days import daily_lifts, date_of, day_of, split_by_day
from crm_spark.estimation.decision import BudgetPoint, Decision
from crm_spark.estimation.estimators import Estimate, Estimators
from crm_spark.estimation.robust_lifts import least_variance_lift
from crm_spark.estimation.rules import Evidence
from crm_spark.estimation.rules.base import Look
from crm_spark.estimation.summary import ClipPoint, PolicySummary, WeightBin
from crm_spark.results import SweepRun, Training

from .text import lifts_by_rival

BLUE = "#1f5fa8"
ORANGE = "#c8690a"
GREY = "#8a8f98"
GREEN = "#1a7f4b"
RED = "#b3261e"


def to_png(figure: Figure) -> bytes:
    """Return a figure as a PNG, without its top and right borders."""
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()


def _draw_estimates(
    axes: Axes, positions: Sequence[float], estimates: Sequence[Estimate], colour: str, label: str
) -> None:
    """Draw each estimate that has a value as a point at its position, with bars of two standard errors."""
    xs, values, errors = [], [], []
    for position, estimate in zip(positions, estimates, strict=True):
        if estimate.value is not None:
            xs.append(position)
            values.append(estimate.value)
            errors.append(2 * (estimate.stderr or 0.0))
    axes.errorbar(xs, values, errors, fmt="o", color=colour, capsize=3, label=label)


def sweep_plot(training: Training) -> bytes:
    """Plot the normaliser S_j and SNIPS of each run: BanditNet's in order of λ_j, and then the other objectives'."""
    runs = sorted(training.sweep, key=lambda run: (run.translation is None, run.translation or 0.0))
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    _draw_normalisers(left, runs)
    _draw_snips(right, runs, training)
    labels = [run.label.removeprefix("banditnet ").replace("_", " ") for run in runs]
    for axes in (left, right):
        axes.set_xticks(range(len(runs)), labels, rotation=30, ha="right", fontsize=8)
        low, high = axes.get_ylim()
        axes.set_ylim(low, high + 0.15 * (high - low))  # room for the legend
        axes.legend(frameon=False, fontsize=8, loc="upper center", ncols=4)
    return to_png(figure)


def _draw_normalisers(axes: Axes, runs: Sequence[SweepRun]) -> None:
    """Draw each run's S on the train and select folds, over the band that its training S must lie in."""
    for position, run in enumerate(runs):
        if run.normaliser_band:
            label = None if axes.collections else "band for training S"
            edges = [position - 0.5, position + 0.5]
            axes.fill_between(edges, *run.normaliser_band, color=GREY, alpha=0.18, lw=0, label=label)
    to_the_left = [position - 0.1 for position in range(len(runs))]
    to_the_right = [position + 0.1 for position in range(len(runs))]
    _draw_estimates(axes, to_the_left, [run.normaliser_train for run in runs], BLUE, "train fold")
    _draw_estimates(axes, to_the_right, [run.normaliser_select for run in runs], ORANGE, "select fold")
    axes.axhline(1, color=GREY, lw=0.8)
    axes.set_title("Normaliser $S_j$ (± 2 s.e.)", loc="left")


def _draw_snips(axes: Axes, runs: Sequence[SweepRun], training: Training) -> None:
    """Draw each run's SNIPS on the select fold, coloured by what became of the run, beside the logger's mean."""
    for fate, colour in {"selected": GREEN, "kept": BLUE, "discarded": RED}.items():
        positions = [position for position, run in enumerate(runs) if _fate_of(run) == fate]
        if positions:
            _draw_estimates(axes, positions, [runs[position].snips for position in positions], colour, fate)
    if training.logged is not None:
        axes.axhline(training.logged, color=GREY, ls="--", label="logger")
    feedback = "loss" if training.outcome.is_loss else "reward"
    axes.set_title(f"SNIPS {feedback} on the select fold (± 2 s.e.)", loc="left")


def _fate_of(run: SweepRun) -> str:
    if run.selected:
        return "selected"
    return "discarded" if run.discarded else "kept"


def lift_plot(decision: Decision) -> bytes:
    """Plot the lift over each reference, with its interval, its lower bound and the lift that the gate requires."""
    lifts = {f"over {name}": lift for name, lift in lifts_by_rival(decision).items() if lift.value is not None}
    figure = Figure(figsize=(6, 0.9 + 0.45 * len(lifts)), layout="constrained")
    axes = figure.subplots()
    for position, lift in enumerate(lifts.values()):
        value = lift.value or 0.0
        margin = 0.0 if lift.low is None else value - lift.low
        # Only the first row is labelled, so that the legend names each mark once.
        estimate_label = "estimate and usual interval" if position == 0 else None
        bound_label = "proven to be at least" if position == 0 else None
        axes.errorbar(value, position, xerr=margin, fmt="o", color=BLUE, capsize=3, label=estimate_label)
        axes.plot(lift.lower or 0.0, position, ">", color=ORANGE, ms=9, label=bound_label)
    axes.set_xlabel("Gain in one decision")
    axes.axvline(decision.evidence.settings.min_lift, color=GREY, ls="--", label="required")
    axes.set_yticks(range(len(lifts)), list(lifts))
    axes.set_ylim(len(lifts) - 0.4, -0.6)
    figure.legend(frameon=False, fontsize=8, loc="outside upper right", ncols=3)
    return to_png(figure)


def days_plot(evidence: Evidence) -> bytes:
    """Plot the lift on each day's own rows; and for a trial, also what all the rows up to each look had proven."""
    looks = [look for look in evidence.trial.looks if look.rows] if evidence.trial else []
    figure = Figure(figsize=(10 if looks else 6, 3), layout="constrained")
    panels = figure.subplots(1, 2 if looks else 1, squeeze=False)[0]
    _draw_daily_lifts(panels[0], evidence)
    if looks:
        _draw_looks(panels[1], looks)
    for axes in panels:
        axes.axhline(evidence.settings.min_lift, color=GREY, ls="--")
        axes.set_xlim(min(axes.dataLim.intervalx) - 1, max(axes.dataLim.intervalx) + 1)
        axes.xaxis.set(major_locator=MaxNLocator(6, integer=True), major_formatter=DateFormatter("%d %b"))
    return to_png(figure)


def _draw_daily_lifts(axes: Axes, evidence: Evidence) -> None:
    plan = evidence.plan
    statistics = evidence.statistics
    lift = least_variance_lift(Estimators(plan, statistics), plan.comparison("champion") or plan.comparisons[0])
    days = split_by_day(statistics)
    lifts, weights = daily_lifts(lift, days)
    stderrs = lift.of(statistics).stderr * np.sqrt(statistics.weight / weights)
    estimates = [Estimate(value=value, stderr=stderr) for value, stderr in zip(lifts, stderrs, strict=True)]
    _draw_estimates(axes, [date2num(date_of(day)) for day in days], estimates, BLUE, "")
    axes.set_title("Gain in one decision, by day (± 2 s.e.)", loc="left")


def _draw_looks(axes: Axes, looks: Sequence[Look]) -> None:
    dates = [date2num(date_of(day_of(look.until))) for look in looks]
    estimates = np.array([look.lift for look in looks], dtype=float)
    bounds = np.array([look.lower for look in looks], dtype=float)
    axes.plot(dates, estimates, "o-", color=BLUE, label="estimate")
    axes.plot(dates, bounds, "^-", color=ORANGE, label="proven to be at least")
    axes.set_title("On all the rows so far", loc="left")
    axes.legend(frameon=False, fontsize=8)


def budget_plot(curve: Sequence[BudgetPoint], budget: float | None) -> bytes:
    """Plot the gain at each level of spending, beside the straight line that cutting offers at random would give."""
    costs = [point.cost for point in curve]
    gains = [point.gain.value or 0.0 for point in curve]
    lows = [point.gain.low or 0.0 for point in curve]
    highs = [point.gain.high or 0.0 for point in curve]
    figure = Figure(figsize=(6, 2.8), layout="constrained")
    axes = figure.subplots()
    axes.fill_between(costs, lows, highs, color=BLUE, alpha=0.15, lw=0)
    axes.plot(costs, gains, "o-", color=BLUE, label="aimed at those who respond most")
    axes.plot([costs[0], costs[-1]], [gains[0], gains[-1]], color=GREY, label="the same offers, cut at random")
    if budget is not None:
        axes.axvline(budget, color=ORANGE, ls="--", label="budget")
    axes.set(xlabel="Mean cost of a decision", ylabel="Gain over spending least")
    axes.legend(frameon=False, fontsize=8)
    return to_png(figure)


def weights_plot(policy: PolicySummary) -> bytes:
    """Plot the histogram of the importance weights, and how IPS and SNIPS change as the weights are clipped."""
    figure = Figure(figsize=(10, 3), layout="constrained")
    left, right = figure.subplots(1, 2)
    _draw_histogram(left, policy.weight_histogram)
    _draw_clip_sensitivity(right, policy.clip_sensitivity)
    for axes in (left, right):
        axes.legend(frameon=False, fontsize=8)
    return to_png(figure)


def _draw_histogram(axes: Axes, bins: Sequence[WeightBin]) -> None:
    positions = range(len(bins))
    row_shares = [weight_bin.row_share for weight_bin in bins]
    weight_shares = [weight_bin.weight_share or 0 for weight_bin in bins]
    axes.bar([position - 0.2 for position in positions], row_shares, 0.4, color=BLUE, label="share of rows")
    axes.bar([position + 0.2 for position in positions], weight_shares, 0.4, color=ORANGE, label="share of weight")
    labels = [
        f"> {weight_bin.above:g}" if weight_bin.up_to is None else f"≤ {weight_bin.up_to:g}" for weight_bin in bins
    ]
    axes.set_xticks(positions, labels, fontsize=8)
    axes.set_title("Importance weights", loc="left")


def _draw_clip_sensitivity(axes: Axes, points: Sequence[ClipPoint]) -> None:
    ips = {point.clip: point.ips for point in points}
    snips = {point.clip: point.snips for point in points if point.snips is not None}
    axes.semilogx(list(ips), list(ips.values()), "o-", color=BLUE, label="IPS")
    axes.semilogx(list(snips), list(snips.values()), "o-", color=ORANGE, label="SNIPS")
    axes.set_title("Estimate against the clip", loc="left")
