"""Counting the few bad rows that a draft overlooks, and that `validate` will not."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from .decisions import LoggedDecisions, has_few_arms
from .feedback import slips_in_flag
from .sampled_column import SampledColumn
from .survey import Survey
from .yaml_line import ConfigLine


def count_flaws(
    survey: Survey,
    decisions: LoggedDecisions,
    keys: Mapping[str, SampledColumn],
    feedback: Sequence[SampledColumn],
    features: Sequence[SampledColumn],
) -> dict[str, int]:
    """Return how many of the sample's rows have each flaw. `keys` are the columns of roles such as "id" and "time"."""
    action, propensity = decisions.action, decisions.propensity
    flaws = {"no readable layout": survey.malformed}
    for column in filter(None, [action, propensity, *feedback, *(keys.get(role) for role in ("id", "unit", "time"))]):
        if column.is_nearly_complete:
            flaws[f"no {column.name}"] = column.rows - column.known
    for column in filter(None, [propensity, *feedback, *features]):
        flaws[f"text in {column.name}"] = column.garbled
    for column in feedback:
        flaws[f"neither 0 nor 1 in {column.name}"] = slips_in_flag(column)
    if id_column := keys.get("id"):
        flaws[f"a repeated {id_column.name}"] = 2 * (id_column.known - id_column.distinct)
    if (time := keys.get("time")) and (unread := int(np.isnan(time.seconds).sum())) <= time.tolerance:
        flaws[f"no {time.name}"] = unread
    if propensity and propensity.numbers is not None and propensity.median > 0:
        flaws[f"{propensity.name} of 0 or less"] = int(np.sum(propensity.numbers <= 0))
    if action and has_few_arms(action) and not propensity:
        flaws[f"a stray {action.name}"] = action.distinct - len(action.common_ids)
    return {flaw: count for flaw, count in flaws.items() if count}


def quarantine_lines(flaws: Mapping[str, int], rows: int) -> list[ConfigLine]:
    """Return an open line for the quarantine if some of the sample's `rows` have these flaws."""
    if not flaws:
        return []
    listed = "; ".join(f"{count:,} with {flaw}" for flaw, count in flaws.items())
    note = f"among {rows:,} rows are {listed}. `validate` will show them. Mend them, or set them aside with this"
    # Twice the share that was seen, in whole per cents.
    share = min(0.5, math.ceil(200 * sum(flaws.values()) / rows) / 100)
    return [ConfigLine("quarantine", {"max_share": share}, note, is_open=True, is_optional=True)]
