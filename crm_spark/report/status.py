"""The status of a live champion: in plain sentences, and as a page with plots by day."""

import base64
from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.dates import ConciseDateFormatter, DayLocator, date2num
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from crm_spark.findings import without_examples
from crm_spark.results import DayStatus, StatusResult

from .plots import BLUE, GREY, ORANGE, RED, to_png
from .text import format_estimate, format_number

COLOURS = [to_hex(colour) for colour in colormaps["tab10"](range(10))]


def status_summary(status: StatusResult) -> tuple[str, ...]:
    """Return a sentence on the champion's health, and one on what it has earned if that is known."""
    serving = f"The champion is {status.champion}" if status.champion else "There is no champion yet"
    until = f" up to {status.days[-1].date}" if status.days else ""
    health = f"nothing is wrong{until}" if status.is_healthy else "something needs a look"
    sentences = [f"{serving}, and {health}."]
    lift = status.lift
    if lift and lift.value is not None and lift.low is not None and lift.high is not None:
        low, value, high = (format_number(status.decisions * each, 3) for each in (lift.low, lift.value, lift.high))
        verb = "saved" if status.outcome.is_loss else "gained"
        sentences.append(
            f"In its {status.decisions:,} decisions it has {verb} about {value} in {status.outcome.name} over the "
            f"holdout (likely {low} to {high}), which is {format_number(1000 * lift.value, 3)} in 1,000 decisions."
        )
    return tuple(sentences)


def render_status_page(name: str, status: StatusResult) -> str:
    """Return the HTML of the status page, which has no script and nothing to fetch."""
    status = without_examples(status)
    colours = dict(zip(status.actions, COLOURS, strict=False))
    images = {}
    if status.days:
        images["rewards"] = _rewards_plot(status.days)
    if status.days and colours:
        images["shares"] = _shares_plot(status.days, colours)
    environment = Environment(loader=PackageLoader("crm_spark", "report"), autoescape=True, undefined=StrictUndefined)
    environment.filters.update(number=format_number, with_error=format_estimate)
    return environment.get_template("status.html.j2").render(
        name=name,
        status=status,
        colours=colours,
        images={key: "data:image/png;base64," + base64.b64encode(png).decode() for key, png in images.items()},
    )


def _axes_by_day(days: Sequence[DayStatus]) -> tuple[Figure, Axes, list[float]]:
    """Return a figure whose axis is the days, with the broken ones shaded, and each day's place on it."""
    figure = Figure(figsize=(9, 3), layout="constrained")
    axes = figure.subplots()
    places = [float(date2num(day.date)) for day in days]
    locator = DayLocator(interval=max(1, round(places[-1] - places[0]) // 10))
    axes.xaxis.set(major_locator=locator, major_formatter=ConciseDateFormatter(locator))
    axes.set_xlim(places[0] - 0.5, places[-1] + 0.5)
    broken = [place for place, day in zip(places, days, strict=True) if not day.is_healthy]
    for place in broken:
        label = "a broken day" if place == broken[0] else None
        axes.axvspan(place - 0.5, place + 0.5, color=RED, alpha=0.12, lw=0, label=label)
    return figure, axes, places


def _rewards_plot(days: Sequence[DayStatus]) -> bytes:
    figure, axes, places = _axes_by_day(days)
    lines: dict[str, tuple[Sequence[float | None], str]] = {
        "all decisions": ([day.reward for day in days], GREY),
        "the champion": ([day.champion_reward for day in days], BLUE),
        "the holdout": ([day.holdout_reward for day in days], ORANGE),
    }
    for label, (means, colour) in lines.items():
        if any(mean is not None for mean in means):
            values = [float("nan") if mean is None else mean for mean in means]
            axes.plot(places, values, "o-", color=colour, markersize=3.5, label=label)
    axes.set_ylim(bottom=min(0.0, axes.get_ylim()[0]))
    figure.legend(frameon=False, loc="outside upper left", ncols=4)
    return to_png(figure)


def _shares_plot(days: Sequence[DayStatus], colours: dict[str, str]) -> bytes:
    """Plot each action's share of each day. The page names the colours, so that no text of the user's is drawn."""
    figure, axes, places = _axes_by_day(days)
    below = [0.0] * len(days)
    for action, colour in colours.items():
        shares = [day.shares.get(action, 0.0) for day in days]
        axes.bar(places, shares, 0.85, below, color=colour)
        below = [under + share for under, share in zip(below, shares, strict=True)]
    axes.set_ylim(0, 1)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return to_png(figure)
