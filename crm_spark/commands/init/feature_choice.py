"""Choosing the features among the columns that have no role, with a reason for each one that is left out."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from crm_spark.logs.values import FEATURE_SHAPES

from .column_associations import Numbers, depends_on, gives_away, is_decided_by, is_tied_to, tells_the_propensity
from .column_names import is_named_like, is_sibling, snake_case
from .column_roles import looks_like_an_id
from .sampled_column import SampledColumn
from .yaml_line import ConfigLine

FOLDS = re.compile(r"(?i)(train(ing)?|test(ing)?|val(id(ation)?)?|dev|eval(uation)?|hold.?out)([\W_]?set)?")
# An object with more fields than this is listed whole, if none of them is left out.
MAX_FIELDS_LISTED = 20
_MAY_COME_AFTER = "by its name, it may not be known before the decision"
# The roles whose names keep a leftover column out of the features, and why.
NOT_FEATURES = {
    "fold": "by its name, it divides the rows for training and testing",
    "after": _MAY_COME_AFTER,
    "reward": _MAY_COME_AFTER,
    "loss": _MAY_COME_AFTER,
    "result": _MAY_COME_AFTER,
    "propensity": _MAY_COME_AFTER,
    "action": "by its name, it may be the action again",
}


@dataclass(frozen=True)
class DrawsAndOutcomes:
    """What a log's other columns are compared with, to see whether they came after the decision."""

    action: SampledColumn | None
    weights: Numbers  # 1 / each row's propensity, or 0 for a row that was no draw of its own
    has_few_arms: bool  # and all were on offer in every row
    has_one_offer: bool  # every row chose from the same actions, however many
    feedback: SampledColumn | None = None

    def moves(self, column: SampledColumn) -> bool:
        """Return whether a column differs between the actions by more than the propensities allow."""
        return self.action is not None and self.has_few_arms and depends_on(column, self.action, self.weights)

    def describes_the_action(self, column: SampledColumn) -> bool:
        """Return whether the action alone decides a column, as it does its own price."""
        return self.action is not None and is_decided_by(column, self.action)

    def why_another_outcome(self, column: SampledColumn) -> str | None:
        """Return why a column looks like another measure of the feedback, or None if it does not."""
        feedback = self.feedback
        if feedback is None or feedback.numbers is None or not column.distinct:
            return None
        if is_tied_to(column, feedback):
            return f"it is tied to {feedback.name}, as another outcome would be"
        if gives_away(column, feedback, self.weights):
            return f"it nearly gives {feedback.name} away, as only another outcome would"
        if column.numbers is not None and is_sibling(column.name, feedback.name, column.is_flag and feedback.is_flag):
            return f"by its name, it is a sibling of {feedback.name}, and so another outcome"
        return None

    def why_after(self, column: SampledColumn) -> str | None:
        """Return why a column looks as if it came of the decision, or None if it does not."""
        if self.describes_the_action(column):
            return "it follows from the action"
        if self.moves(column):
            return "it differs between the actions, so it is an outcome, or the draw depended on it"
        if self.has_one_offer and tells_the_propensity(column, self.weights):
            return "it follows from the propensity, so it came after the draw"
        if self.action and snake_case(column.parent or "").startswith((f"{snake_case(self.action.name)}_", "action_")):
            return "by its name, it describes the chosen action"
        return self.why_another_outcome(column)


def holds_folds(column: SampledColumn) -> bool:
    """Return whether a column's values are those of a split for training and testing."""
    values = column.common_ids
    return any(value.lower().startswith("train") for value in values) and all(map(FOLDS.fullmatch, values))


def why_unusable(column: SampledColumn) -> str | None:
    """Return why a column's type or values make it no use as a feature, or None if they do not."""
    if column.problem:
        return column.problem.removesuffix(".")
    if column.holds_dates:
        return "it is a date. `columns` can derive a feature from it, such as the weekday or an age"
    if column.shape not in FEATURE_SHAPES:
        return f"a policy cannot read a {column.kind.simpleString()[:40]}"
    if column.is_constant or not column.known:
        return "it is the same in every row"
    if holds_folds(column):
        return "it divides the rows for training and testing"
    if is_named_like(column.name, "unnamed") and column.is_unique:
        return "it is a row number"
    if looks_like_an_id(column):
        return "it differs in every row, like an id"
    has_many_values = column.is_discrete and column.distinct > max(100, column.known / 10)
    if has_many_values and is_named_like(column.name, "personal"):
        return "by its name, it identifies a person"
    is_code = (column.shape == "text" and not column.is_free_text) or is_named_like(column.name, "id", "unit")
    if has_many_values and is_code:
        return "each of its values has only a few rows, like an id"
    return None


def why_named_otherwise(column: SampledColumn) -> str | None:
    """Return why a column's name keeps it out of the features, or None if it does not."""
    return next((reason for role, reason in NOT_FEATURES.items() if is_named_like(column.name, role)), None)


def feature_lines(columns: Sequence[SampledColumn], left_out: Mapping[str, str], hint: str) -> list[ConfigLine]:
    """Return the line of the features, and one of the numbers among them whose names suggest categories.

    They are the `columns` that are not `left_out`, which gives the reasons by name. `hint` is shown if there are none.
    """
    usable = [column for column in columns if column.name not in left_out]
    by_parent = defaultdict(list)
    for column in columns:
        by_parent[column.parent].append(column.name)
    whole = {
        parent
        for parent, names in by_parent.items()
        if parent and len(names) > MAX_FIELDS_LISTED and left_out.keys().isdisjoint(names)
    }
    names = list(dict.fromkeys(column.parent if column.parent in whole else column.name for column in usable))
    details = [f"Left out {name}: {reason}." for name, reason in left_out.items()]
    details += [
        f"{column.name} is free text, so its words are the features." for column in usable if column.is_free_text
    ]
    if not usable:
        details.append(hint)
    lines = [ConfigLine("features", names, "keep only what is known before the decision", details=tuple(details))]
    if codes := [one.name for one in usable if one.shape == "number" and is_named_like(one.name, "category")]:
        lines.append(ConfigLine("categorical", codes, "numbers that name things"))
    if with_nan := [column.name for column in usable if column.has_nan]:
        lines.append(ConfigLine("allow_missing", True, f"NaN means unknown, as in {with_nan[0]}"))
    return lines
