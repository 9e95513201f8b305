"""Drafting the line of the reward or the loss."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from crm_spark.logs.column_survey import ColumnFacts

from .column_roles import RoleGuesser
from .sampled_column import SampledColumn
from .yaml_line import ConfigLine

RANGE_NOTE = "`range` must hold all possible values"
# A flag has at least this many ones for each slip.
ONES_PER_SLIP = 50


def could_be_feedback(column: SampledColumn) -> bool:
    """Return whether a column holds numbers, yes and no, or a list of numbers for the slots of a page."""
    return column.shape in ("number", "list") or column.is_flag


def take_feedback(guesser: RoleGuesser) -> dict[str, SampledColumn]:
    """Take the columns whose names suggest the "reward" and the "loss"."""
    return {key: column for key in ("reward", "loss") if (column := guesser.take(key, could_be_feedback))}


def open_feedback_lines(hint: str) -> list[ConfigLine]:
    """Return the lines from which the user must choose, where no column looks like the feedback."""
    details = ("Give it as --reward for a better draft, and a table that holds the outcomes as --feedback-table.",)
    return [
        ConfigLine("reward", {"column": "COLUMN"}, f"higher is better. {hint}", is_open=True, details=details),
        ConfigLine("loss", {"column": "COLUMN"}, "or this instead, if lower is better", is_open=True),
    ]


def feedback_lines(
    values: Mapping[str, Mapping[str, Any]], reason: str | None, moved: Sequence[str]
) -> list[ConfigLine]:
    """Return a line for each of the `values` of "reward" and "loss", which are open if there are both.

    `reason` says why they were guessed, unless the user named one. `moved` are other numbers that the action moves.
    """
    lines = []
    for key, value in values.items():
        note = RANGE_NOTE
        details = []
        if reason:
            better = "higher" if key == "reward" else "lower"
            note = f"{reason}, {better} is better. If not, the policy learns the opposite. {note}"
            if moved:
                details.append(f"The action also moves {', '.join(moved)}, which could be the {key} instead.")
        if "missing" in value:
            details.append("`missing` is what a decision without an outcome counts as.")
        lines.append(ConfigLine(key, dict(value), note, is_open=len(values) > 1, details=tuple(details)))
    return lines


def slips_in_flag(column: SampledColumn) -> int:
    """Return how many cells are far from 0 and 1 in a column that otherwise holds only those, such as a 999."""
    if column.numbers is None:
        return 0
    others = column.numbers[np.isfinite(column.numbers) & ~np.isin(column.numbers, (0, 1))]
    are_far = np.all((others < 0) | (others >= 9))
    return len(others) if are_far and ONES_PER_SLIP * len(others) <= np.sum(column.numbers == 1) else 0


def feedback_range(column: ColumnFacts) -> list[float]:
    """Return a range for a reward or a loss: a usual one if its values fit, or else the span of 0 and those seen."""
    least = _finite_or_zero(column.least)
    most = _finite_or_zero(column.most)
    for low, high in ((0, 1), (-1, 0), (-1, 1)):
        if low <= least and most <= high:
            return [low, high]
    return [-_rounded_up(max(0.0, -least)), _rounded_up(max(0.0, most))]


def _finite_or_zero(number: float | None) -> float:
    return number if number is not None and math.isfinite(number) else 0.0


def _rounded_up(number: float) -> float:
    """Return a whole number as it is, and for any other the next one that has three significant digits."""
    if number % 1:
        step = 10.0 ** (math.floor(math.log10(number)) - 2)
        number = float(f"{(math.floor(round(number / step, 6)) + 1) * step:.3g}")
    return number if number % 1 else int(number)
