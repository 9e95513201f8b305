"""Finding the columns of the decision itself: the action, its propensity, and what `score` and `Decider` add."""

import re
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from crm_spark.config.serving import MODEL_COLUMN
from crm_spark.estimation.arms import control_among
from crm_spark.policy.serving.arms import ARMS_OUTSIDE_A_TEST, CHALLENGER_ARM, CONTROL_ARM

from .column_associations import Numbers, depends_on, fits_the_draws, inverse_of, observed_propensities, propensities_of
from .column_names import is_named_like
from .column_roles import MAX_NAMES_LISTED, RoleGuesser
from .experiment_design import is_period_or_block
from .feature_choice import holds_folds
from .sampled_column import FEW_VALUES, SampledColumn
from .yaml_line import ConfigLine

MAX_ARMS = 12
MAX_ARM_COLUMNS_TRIED = 6
MODEL_URI = re.compile(r"(models|runs):/.+")
OWN_ARMS = {*ARMS_OUTSIDE_A_TEST, CHALLENGER_ARM, CONTROL_ARM}
LETTERED_ARM = re.compile(r"(?i)((variant|variation|group|arm|cell|version)[\W_]?)?[a-e]|(variant|variation|arm).+")


@dataclass(frozen=True)
class LoggedDecisions:
    """The columns that describe a log's decisions, as far as they were found."""

    action: SampledColumn | None
    why: str  # that column was chosen, or what the user must choose
    propensity: SampledColumn | None = None
    model: SampledColumn | None = None  # where `score` or `Decider` named the model that decided
    own_columns: tuple[SampledColumn, ...] = ()  # what else they wrote


def take_decisions(guesser: RoleGuesser, action_name: str | None) -> LoggedDecisions:
    """Take the columns of the action and the propensity. `action_name` is the column that the user named, if any."""
    action = guesser.take_named(action_name) if action_name else None
    why = "as you said"
    model, own_columns = _take_own_columns(guesser)
    propensity = guesser.take("propensity", lambda column: column.numbers is not None)
    propensity = propensity or guesser.take("propensities", lambda column: column.shape == "list")
    if model:
        # They write the action and its propensity, and then their own columns.
        columns = guesser.survey.columns
        before = columns[: min(map(columns.index, (model, *own_columns)))][-2:]
        if len(before) == 2 and propensity is None and _holds_probabilities(before[1]):
            propensity = guesser.claim(before[1])
        if len(before) == 2 and action is None and propensity is before[1]:
            action, why = guesser.take_named(before[0].name), "where `score` and `Decider` write it"

    may_have_propensity = propensity or any(is_named_like(column.name, "probability") for column in guesser.free)
    if action is None:
        action, why = _take_by_name(guesser, may_be_of_any_kind=bool(may_have_propensity)), "by its name"
    if action is None:
        action, why = _take_randomised_column(guesser)

    def is_borne_out(column: SampledColumn) -> bool:
        if action is None or not has_few_arms(action):
            return column.numbers is not None
        return fitting_propensity(column, action) is not None

    propensity = propensity or guesser.take("probability", is_borne_out)
    return LoggedDecisions(action, why, propensity, model, own_columns)


def has_few_arms(column: SampledColumn) -> bool:
    """Return whether a column has so few values that their shares say something."""
    return column.shape in ("number", "text") and 1 < len(column.common_ids) <= FEW_VALUES


def propensity_line(column: SampledColumn, arms: SampledColumn | None) -> tuple[ConfigLine, Numbers]:
    """Return the line for a column that is named like the propensity, and each row's weight, 1 / p."""
    keys: dict[str, Any] = {"column": column.name}
    why = "by its name"
    propensities = np.ones(column.rows) if column.numbers is None else column.numbers
    if column.median < 0 or (column.most is not None and column.most <= 0):
        keys["scale"] = "log"
        why += "; its values are not above 0"
        propensities = np.exp(np.minimum(propensities, 1))
    elif arms and (fitting := fitting_propensity(column, arms)):
        keys, propensities = fitting
        if "of_action" in keys:
            why += f"; by the draws, it is the probability of {keys['of_action']} in the other action's rows too"
    return ConfigLine("propensity", keys, why), inverse_of(propensities)


def fitting_propensity(column: SampledColumn, arms: SampledColumn) -> tuple[dict[str, Any], Numbers] | None:
    """Return the keys of `logs.propensity` with which a column fits the draws, and the propensities, or else None."""
    if column.numbers is None or not _holds_probabilities(column):
        return None
    if fits_the_draws(column.numbers, arms):
        return {"column": column.name}, column.numbers
    for treated in arms.common_ids if len(arms.common_ids) == 2 else ():
        propensities = propensities_of(column.numbers, arms, treated)
        if fits_the_draws(propensities, arms):
            return {"column": column.name, "of_action": treated}, propensities
    return None


def _holds_probabilities(column: SampledColumn) -> bool:
    if column.numbers is None:
        return column.shape == "list"
    return column.has_fractions and int(np.count_nonzero(inverse_of(column.numbers))) >= column.rows - column.tolerance


def _take_own_columns(guesser: RoleGuesser) -> tuple[SampledColumn | None, tuple[SampledColumn, ...]]:
    """Take the column of the model that decided, if `score` or `Decider` wrote one, and the others that they add.

    The config may have renamed them, so they are also known by their values.
    """
    model = guesser.take_named(MODEL_COLUMN)
    model = model or guesser.take_first(lambda column: any(map(MODEL_URI.fullmatch, column.common_ids)))
    if model is None:
        return None, ()

    # The probabilities of all actions, where the config asks for them, stand just before their ids.
    distribution = [pair for pair in pairwise(guesser.free) if pair[0].shape == "list" and pair[1].name == "actions"]

    def is_own(column: SampledColumn) -> bool:
        is_arm = 0 < column.distinct <= len(OWN_ARMS) and set(column.ids) <= OWN_ARMS
        is_model_again = column.distinct == model.distinct and column.ids == model.ids
        return is_arm or is_model_again or any(column in pair for pair in distribution)

    return model, tuple(guesser.claim(column) for column in guesser.free if is_own(column))


def _take_by_name(guesser: RoleGuesser, may_be_of_any_kind: bool) -> SampledColumn | None:
    """Take the action's column by a usual name. In an experiment's table, a price or a list is only a feature."""
    column = guesser.take("action", lambda column: not column.holds_dates and not column.is_constant)
    column = column or guesser.take("action")
    if column or not may_be_of_any_kind:
        return column
    column = guesser.take("page", lambda column: column.holds_lists)
    return column or guesser.take("amount", lambda column: column.shape == "number" and column.distinct > FEW_VALUES)


def _take_randomised_column(guesser: RoleGuesser) -> tuple[SampledColumn | None, str]:
    """Take the column that looks like an experiment's arms, and return it with the reason, or None with a hint.

    A column of a few values scores a point each for a likely name, for values like those of arms, and for looking
    drawn at random. The best must have two points, and no equal.
    """
    candidates = [
        column
        for column in guesser.free
        if has_few_arms(column)
        and len(column.common_ids) <= MAX_ARMS
        and column.is_nearly_complete
        and not (holds_folds(column) or column.holds_dates or is_named_like(column.name, "reward"))
    ]
    points = {column: is_named_like(column.name, "arms") + _has_values_of_arms(column) for column in candidates}
    likely = sorted(filter(points.get, candidates), key=lambda column: -points[column])[:MAX_ARM_COLUMNS_TRIED]
    for column in likely:
        points[column] += _looks_randomised(column, guesser.free)

    best = [column for column in likely if points[column] == max(points.values())]
    if len(best) == 1 and points[best[0]] >= 2:
        return guesser.claim(best[0]), "by its name or its values, and since it looks drawn at random"
    listed = ", ".join(column.name for column in likely or candidates[:MAX_NAMES_LISTED]) or "none"
    return None, f"what was chosen. Give it as --action for a better draft. Columns of a few values: {listed}"


def _looks_randomised(arms: SampledColumn, columns: list[SampledColumn]) -> bool:
    """Return whether at most two of the other columns, or a third, depend on this one, within any periods or blocks."""
    others = [column for column in columns if column is not arms and column.distinct > 1]
    blocks = next(filter(is_period_or_block, others), None)
    weights = 1 / observed_propensities(arms, blocks.levels) if blocks else None
    return sum(depends_on(column, arms, weights) for column in others) <= max(2, len(others) / 3)


def _has_values_of_arms(column: SampledColumn) -> bool:
    """Return whether a column has a value like a control's, or arms such as A and B. Yes and no are neither."""
    if column.shape != "text" or column.is_flag:
        return False
    return bool(control_among(column.common_ids)) or all(map(LETTERED_ARM.fullmatch, column.common_ids))
