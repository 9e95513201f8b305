"""Telling which of several tables is the log, and what each of the others holds."""

from collections.abc import Mapping, Sequence

from crm_spark.errors import ConfigError

from .column_names import is_named_like
from .column_roles import RoleGuesser
from .decisions import take_decisions
from .feedback import take_feedback
from .other_tables import GivenTable, join_table


def sort_tables(
    tables: Sequence[GivenTable], known: Mapping[str, GivenTable], action: str | None, feedback: str | None
) -> tuple[GivenTable, dict[str, GivenTable]]:
    """Return the log, and the other tables as "feedback_table", "context_table" and "items".

    The roles of `tables` are guessed, and those of `known` were stated. So may the `action` and the `feedback` be.
    """
    others = dict(known)
    if len(tables) == 1:
        return tables[0], others
    log = max(tables, key=lambda table: _likeness_to_a_log(table, action))
    for table in tables:
        if table is log:
            continue
        role = _role_beside(log, table, action, feedback)
        if role in others:
            raise ConfigError(
                f"Two of the tables look like `{role}`. Name the log alone, and each of the others with "
                "--feedback-table, --context-table or --items. Join any further ones first."
            )
        others[role] = table
    return log, others


def _likeness_to_a_log(table: GivenTable, action_name: str | None) -> tuple[bool, bool]:
    """Return whether a table has an action that repeats, as that of an item table does not, and also a propensity."""
    decisions = take_decisions(RoleGuesser(table.survey), action_name)
    action = decisions.action
    has_action = action is not None and (action.has_fractions or not action.is_unique)
    if action_name:
        has_action = has_action and table.survey.find(action_name) is not None
    return has_action, has_action and decisions.propensity is not None


def _role_beside(log: GivenTable, table: GivenTable, action_name: str | None, feedback: str | None) -> str:
    """Return what a table holds: the items if it is joined by the action, and the outcomes if only it has them."""
    joined = join_table(log.survey, table)
    if joined.log_key is take_decisions(RoleGuesser(log.survey), action_name).action:
        return "items"
    if feedback:
        has_outcomes = table.survey.find(feedback) is not None and log.survey.find(feedback) is None
    else:
        is_of_events = joined.time is not None and is_named_like(joined.time.name, "outcome_time")
        has_outcomes = is_of_events or bool(take_feedback(RoleGuesser(table.survey)))
        has_outcomes = has_outcomes and not take_feedback(RoleGuesser(log.survey))
    return "feedback_table" if has_outcomes else "context_table"
