"""The arms of a log: what each action would have earned if every row had got it, and what it is compared with."""

import re
from collections.abc import Iterable
from typing import Literal

from crm_spark.findings import Record

from .estimators import Estimate
from .plan import Outcome

CONTROL = re.compile(
    r"(?i)\W*((control|ctrl|hold.?out|placebo|untreated|baseline|psa|original)([\W_].*)?|none|nothing|no([\W_].*)?)\W*"
)


class ArmSummary(Record):
    """One action's mean feedback over all the rows that could have got it, by self-normalised importance weighting."""

    rows: int  # that got it
    mean: Estimate  # in the feedback column's own units, before any cap or cost
    lift: Estimate  # over `arms_basis.reference`, on the rows that were open to both. Positive is better
    net_mean: Estimate | None = None  # the same two in money, with the costs, if `costs.reward_value` is set
    net_lift: Estimate | None = None


class ArmsBasis(Record):
    """What the figures of the arms are of, and what their lifts are over."""

    outcome: Outcome  # the feedback column
    reward_value: float | None = None  # the money that a unit of it counts as
    confidence: float  # of the intervals
    rows: int  # in the whole log
    is_complete: bool = True  # else only the commonest actions are listed
    reference: str | None  # the action that lifts are over. None: `gate.incumbent`, which is not one action
    reference_is: Literal["incumbent", "control", "commonest"]  # a control is told by its name
    note: str | None = None  # why `gate.incumbent` is not the reference, if it is set
    is_weighted: bool = False  # an action's propensity differs between rows, so its mean is not its plain rate
    is_restricted: bool = False  # some actions were not open to all rows
    is_in_doubt: bool = False  # the log contradicts its propensities, so the differences may be confounded


class ArmResults(Record):
    """Each action's figures on the whole log. There are none for pages, sets of labels or numbers."""

    arms: dict[str, ArmSummary] = {}  # by id: the reference first, and then the commonest
    arms_basis: ArmsBasis | None = None


def control_among(actions: Iterable[str]) -> str | None:
    """Return the action that looks like an experiment's control, or None if no single one does."""
    ids = sorted(actions)
    named_controls = [action for action in ids if CONTROL.fullmatch(action)]
    if len(named_controls) == 1:
        return named_controls[0]
    if [action.lower() for action in ids] in (["0", "1"], ["false", "true"], ["n", "y"]):
        return ids[0]
    return None
