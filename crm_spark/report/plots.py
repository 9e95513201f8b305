"""Plots, as PNG bytes. Their labels hold none of the user's text."""

import io
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.dates import DateFormatter, date2num
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from crm_spark.estimation.days import Days, date_of, day_of
from crm_spark.estimation.decision import BudgetPoint, Decision
from crm_spark.estimation.estimators import Estimate
from crm_spark.estimation.rules import Evidence
from crm_spark.estimation.summary import PolicySummary
from crm_spark.results import SweepRun, Training

from .text import steadiest

BLUE, ORANGE, GREY, GREEN, RED = "#1f5fa8", "#c8690a", "#8a8f98", "#1a7f4b", "#b3261e"


def _png(figure: Figure) -> bytes:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()


def _points(axes: Axes, places: Sequence[float], estimates: Sequence[Estimate], colour: str, label: str) -> None:
    known = [(place, one) for place, one in zip(places, estimates, strict=True) if one.value is not None]
    values, errors = [one.value or 0.0 for _, one in known], [2 * (one.stderr or 0.0) for _, one in known]
    axes.errorbar([place for place, _ in known], values, errors, fmt="o", color=colour, capsize=3, label=label)


def sweep_plot(training: Training) -> bytes:
    """S_j and SNIPS for each run: BanditNet's in order of λ_j, then the other objectives."""
    runs = sorted(training.sweep, key=lambda run: (run.translation is None, run.translation or 0.0))
    places = range(len(runs))
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    for place, run in zip(places, runs, strict=True):
        if run.normaliser_band:
            label = "band for training S" if not left.collections else None
            left.fill_between(
                [place - 0.5, place + 0.5], *run.normaliser_band, color=GREY, alpha=0.18, lw=0, label=label
            )
    _points(left, [place - 0.1 for place in places], [run.normaliser_train for run in runs], BLUE, "train fold")
    _points(left, [place + 0.1 for place in places], [run.normaliser_select for run in runs], ORANGE, "select fold")
    left.axhline(1, color=GREY, lw=0.8)
    left.set_title("Normaliser $S_j$ (± 2 s.e.)", loc="left")

    styles = {"selected": GREEN, "kept": BLUE, "discarded": RED}
    for state, colour in styles.items():
        chosen = [place for place in places if _state(runs[place]) == state]
        if chosen:
            _points(right, chosen, [runs[place].snips for place in chosen], colour, state)
    if training.logged is not None:
        right.axhline(training.logged, color=GREY, ls="--", label="logger")
    right.set_title(
        f"SNIPS {'loss' if training.outcome.is_loss else 'reward'} on the select fold (± 2 s.e.)", loc="left"
    )
    for axes in (left, right):
        labels = [run.label.removeprefix("banditnet ").replace("_", " ") for run in runs]
        axes.set_xticks(places, labels, rotation=30, ha="right", fontsize=8)
        low, high = axes.get_ylim()
        axes.set_ylim(low, high + 0.15 * (high - low))  # room for the legend
        axes.legend(frameon=False, fontsize=8, loc="upper center", ncols=4)
    return _png(figure)


def _state(run: SweepRun) -> str:
    return "selected" if run.selected else "discarded" if run.discarded else "kept"


def lift_plot(decision: Decision) -> bytes:
    judgement, min_lift = decision.judgement, decision.evidence.settings.min_lift
    assert judgement.policy is not None
    references = {
        "what is in use": judgement.policy.champion_lift,
        "the best single action": judgement.baseline_lift,
        "the logger": judgement.policy.lift,
    }
    lifts = {f"over {name}": lift for name, lift in references.items() if lift and lift.value is not None}
    figure = Figure(figsize=(6, 0.9 + 0.45 * len(lifts)), layout="constrained")
    axes, labels = figure.subplots(), list(lifts)
    for place, lift in enumerate(lifts.values()):
        estimate = steadiest(lift)
        value = estimate.value or 0.0
        label = None if place else "estimate and usual interval"
        axes.errorbar(
            value,
            place,
            xerr=value - (value if estimate.low is None else estimate.low),
            fmt="o",
            color=BLUE,
            capsize=3,
            label=label,
        )
        axes.plot(lift.lower or 0.0, place, ">", color=ORANGE, ms=9, label=None if place else "proven to be at least")
    axes.set_xlabel("Gain in one decision")
    axes.axvline(min_lift, color=GREY, ls="--", label="required")
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    figure.legend(frameon=False, fontsize=8, loc="outside upper right", ncols=3)
    return _png(figure)


def days_plot(evidence: Evidence) -> bytes:
    """The lift on each day's own rows; and for a trial, what all the rows up to each look had proven."""
    plan, looks = evidence.plan, [one for one in evidence.trial.looks if one.rows] if evidence.trial else []
    days, figure = (
        Days(plan, evidence.statistics, plan.comparison("champion") or plan.comparisons[0]),
        Figure(figsize=(6 + 4 * bool(looks), 3), layout="constrained"),
    )
    panels, periods = figure.subplots(1, 1 + bool(looks), squeeze=False)[0], days.periods()
    _points(panels[0], [date2num(date_of(day)) for day in periods], days.lifts(list(periods.values())), BLUE, "")
    panels[0].set_title("Gain in one decision, by day (± 2 s.e.)", loc="left")
    if looks:
        dates = [date2num(date_of(day_of(one.until))) for one in looks]
        panels[1].plot(dates, [one.lift for one in looks], "o-", color=BLUE, label="estimate")
        panels[1].plot(dates, [one.lower for one in looks], "^-", color=ORANGE, label="proven to be at least")
        panels[1].set_title("On all the rows so far", loc="left")
        panels[1].legend(frameon=False, fontsize=8)
    for axes in panels:
        axes.axhline(evidence.settings.min_lift, color=GREY, ls="--")
        axes.set_xlim(min(axes.dataLim.intervalx) - 1, max(axes.dataLim.intervalx) + 1)
        axes.xaxis.set(major_locator=MaxNLocator(6, integer=True), major_formatter=DateFormatter("%d %b"))
    return _png(figure)


def budget_plot(curve: Sequence[BudgetPoint], budget: float | None) -> bytes:
    figure = Figure(figsize=(6, 2.8), layout="constrained")
    axes, costs = figure.subplots(), [point.cost for point in curve]
    gains, low, high = ([getattr(point.gain, part) or 0.0 for point in curve] for part in ("value", "low", "high"))
    axes.fill_between(costs, low, high, color=BLUE, alpha=0.15, lw=0)
    axes.plot(costs, gains, "o-", color=BLUE, label="aimed at those who respond most")
    axes.plot([costs[0], costs[-1]], [gains[0], gains[-1]], color=GREY, label="the same offers, cut at random")
    if budget is not None:
        axes.axvline(budget, color=ORANGE, ls="--", label="budget")
    axes.set(xlabel="Mean cost of a decision", ylabel="Gain over spending least")
    axes.legend(frameon=False, fontsize=8)
    return _png(figure)


def weights_plot(policy: PolicySummary) -> bytes:
    figure = Figure(figsize=(10, 3), layout="constrained")
    left, right = figure.subplots(1, 2)
    bins, places = policy.weight_histogram, range(len(policy.weight_histogram))
    left.bar([p - 0.2 for p in places], [one.row_share for one in bins], 0.4, color=BLUE, label="share of rows")
    left.bar(
        [p + 0.2 for p in places], [one.weight_share or 0 for one in bins], 0.4, color=ORANGE, label="share of weight"
    )
    labels = [f"> {one.above:g}" if one.up_to is None else f"≤ {one.up_to:g}" for one in bins]
    left.set_xticks(places, labels, fontsize=8)
    left.set_title("Importance weights", loc="left")
    points = policy.clip_sensitivity
    right.semilogx([one.clip for one in points], [one.ips for one in points], "o-", color=BLUE, label="IPS")
    normalised = [one for one in points if one.snips is not None]
    right.semilogx(
        [one.clip for one in normalised], [one.snips or 0 for one in normalised], "o-", color=ORANGE, label="SNIPS"
    )
    right.set_title("Estimate against the clip", loc="left")
    for axes in (left, right):
        axes.legend(frameon=False, fontsize=8)
    return _png(figure)
