"""Drafting a config's `logs` section, from the columns' names and from what a sample of the rows shows."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from crm_spark.errors import ConfigError
from crm_spark.estimation.arms import control_among

from .column_names import is_named_like
from .column_roles import RoleGuesser, time_lines
from .decisions import LoggedDecisions, has_few_arms, propensity_line, take_decisions
from .design_lines import DesignDrafter, DraftedDesign
from .feature_choice import DrawsAndOutcomes, feature_lines, why_named_otherwise, why_unusable
from .feedback import (
    could_be_feedback,
    feedback_lines,
    feedback_range,
    open_feedback_lines,
    slips_in_flag,
    take_feedback,
)
from .flaws import count_flaws, quarantine_lines
from .other_tables import JoinedTable, context_table_line, feedback_table_line, is_summed
from .sampled_column import FLAWED_SHARE, SampledColumn
from .survey import Survey
from .yaml_line import ConfigLine


@dataclass(frozen=True)
class GivenRoles:
    """What the user said of a log: the names of some columns, and its other tables."""

    action: str | None = None
    reward: str | None = None
    loss: str | None = None
    items: dict[str, Any] | None = None  # the keys of an item table
    feedback_table: JoinedTable | None = None
    context_table: JoinedTable | None = None


class LogsDrafter:
    """A drafter of one table's `logs` section. It takes roles from the columns as it goes, so it drafts only once."""

    def __init__(self, survey: Survey, given: GivenRoles) -> None:
        self._survey = survey
        self._given = given
        self._guesser = RoleGuesser(survey)
        # The guesser for the table that holds the feedback.
        self._outcomes = RoleGuesser(given.feedback_table.table.survey) if given.feedback_table else self._guesser
        self._keys: dict[str, SampledColumn] = {}  # such as "id" and "time"
        self.incumbent: ConfigLine | None = None  # for the `gate` section, if `draft` finds an experiment's control

    def draft(self) -> list[ConfigLine]:
        """Return the section's lines."""
        given = self._given
        guesser = self._guesser
        if given.feedback_table:
            self._outcomes.claim(given.feedback_table.key)
            self._keys["id"] = guesser.claim(given.feedback_table.log_key)
        stated = {"reward": given.reward, "loss": given.loss}
        feedback = {key: self._take_stated(name) for key, name in stated.items() if name}
        decisions = take_decisions(guesser, given.action)
        action_line = guesser.action_line(decisions.action, decisions.why, given.items)
        reason = None if feedback else "by its name"
        feedback = feedback or take_feedback(self._outcomes)
        key_lines = self._key_lines(decisions)

        # Only where every row chose among the same actions do their shares say anything.
        has_one_offer = action_line.value.keys() <= {"column", "kind", "items", "range"}
        is_fixed_set = decisions.action is not None and list(action_line.value) == ["column"]
        arms = decisions.action if decisions.action and is_fixed_set and has_few_arms(decisions.action) else None
        draws = DrawsAndOutcomes(decisions.action, np.ones(self._rows), arms is not None, has_one_offer)
        design = self._design(decisions, arms, self._with_feedback(draws, feedback))
        draws = replace(draws, weights=design.weights, has_one_offer=has_one_offer and bool(decisions.propensity))

        moved = [column for column in self._outcomes.free if self._is_moved_number(column, draws)]
        numbers = [column for column in self._outcomes.free if could_be_feedback(column) and not why_unusable(column)]
        likely = [column for column in moved if is_named_like(column.name, "result", "after")] or moved
        if not feedback and len(likely) == 1:
            feedback, reason = {"reward": self._outcomes.claim(likely[0])}, "the action moves it"
            moved.remove(likely[0])
        elif not feedback and given.feedback_table and len(numbers) == 1:
            feedback, reason = {"reward": self._outcomes.claim(numbers[0])}, "the one number among the outcomes"
        draws = self._with_feedback(draws, feedback)

        known = dict.fromkeys(decisions.own_columns, "`score` or `Decider` wrote it with the decision")
        if design.probabilities:
            known[design.probabilities] = "it is the probability of the draw"
        features, features_lines = self._features(draws, known)
        own_feedback = [] if given.feedback_table else list(feedback.values())
        flaws = count_flaws(self._survey, decisions, self._keys, own_feedback, features)
        return [
            action_line,
            *design.lines,
            *self._feedback_lines(feedback, reason, [column.name for column in moved]),
            *key_lines,
            *self._table_lines(feedback),
            *features_lines,
            *quarantine_lines(flaws, self._rows),
        ]

    @property
    def _rows(self) -> int:
        return self._survey.columns[0].rows

    def _take_stated(self, name: str) -> SampledColumn:
        """Take the feedback's column, which the user named."""
        column = self._outcomes.take_named(name)
        if column is None:
            raise ConfigError(f"{name!r} is the id that joins the tables, or an object. Name a column of outcomes.")
        return column

    def _key_lines(self, decisions: LoggedDecisions) -> list[ConfigLine]:
        """Take the columns of the id, the unit, the time, the weight and the logger, and return their lines."""
        guesser = self._guesser
        time = guesser.take_time()
        id_column = self._keys.get("id") or guesser.take_id(has_time=time is not None)
        found = {
            "id": (id_column, "it differs in every row"),
            "unit": guesser.take_unit(decisions.action),
            "weight": (
                guesser.take("weight", lambda column: column.shape == "number"),
                "1 / the probability that the row was kept",
            ),
        }
        if decisions.model:
            found["logger"] = (decisions.model, "the model that decided")
        elif decisions.propensity:
            found["logger"] = guesser.take_logger(time)
        self._keys |= {key: column for key, (column, _) in found.items() if column}
        if time:
            self._keys["time"] = time
        return [*(ConfigLine(key, one.name, why) for key, (one, why) in found.items() if one), *time_lines(time)]

    def _beside_the_log(self, outcome: SampledColumn) -> SampledColumn:
        """Return a column of the table that holds the feedback, with a cell for each of the log's rows."""
        table = self._given.feedback_table
        return table.totals_beside_the_log(outcome) if table else outcome

    def _with_feedback(self, draws: DrawsAndOutcomes, feedback: Mapping[str, SampledColumn]) -> DrawsAndOutcomes:
        return replace(draws, feedback=next(map(self._beside_the_log, feedback.values()), None))

    def _is_moved_number(self, column: SampledColumn, draws: DrawsAndOutcomes) -> bool:
        """Return whether a column could be the feedback, since it differs between the actions and within them."""
        if not (could_be_feedback(column) and column.is_nearly_complete) or why_unusable(column):
            return False
        column = self._beside_the_log(column)
        return draws.moves(column) and not draws.describes_the_action(column)

    def _design(self, decisions: LoggedDecisions, arms: SampledColumn | None, draws: DrawsAndOutcomes) -> DraftedDesign:
        """Return the lines of the propensity, which are open if it has no column, and note any control as incumbent."""
        if decisions.propensity:
            line, weights = propensity_line(decisions.propensity, arms)
            return DraftedDesign([line], weights)
        if arms is None:
            numbers = self._guesser.list_free_numbers()
            note = f"the probability with which the action was drawn. Columns of numbers: {numbers}"
            return DraftedDesign([ConfigLine("propensity", {"column": "COLUMN"}, note, is_open=True)], draws.weights)
        if control := control_among(arms.common_ids):
            note = "what is in use today, which a new policy must beat"
            self.incumbent = ConfigLine("incumbent", {"constant": control}, note)
        others = [column for column in self._guesser.free if not draws.why_another_outcome(column)]
        return DesignDrafter(self._survey, arms, self._keys.get("unit")).draft(self._keys.get("time"), others)

    def _feedback_lines(
        self, feedback: Mapping[str, SampledColumn], reason: str | None, moved: list[str]
    ) -> list[ConfigLine]:
        """Return the line of the reward or the loss, or open lines if there is no single guess."""
        if not feedback:
            numbers = self._outcomes.list_free_numbers()
            return open_feedback_lines(
                f"The action moves {', '.join(moved)}" if moved else f"Columns of numbers: {numbers}"
            )
        table = self._given.feedback_table
        values: dict[str, dict[str, Any]] = {}
        for key, column in feedback.items():
            summed_by = table.key if table and is_summed(table, column) else None
            if slips_in_flag(column):
                bounds: list[float] = [0, 1]
            else:
                bounds = feedback_range(self._outcomes.survey.with_extremes(column, summed_by))
            values[key] = {"column": column.name, "range": bounds}
            is_only_of_events = table is not None and table.matched_share < 1 - FLAWED_SHARE
            # Blanks in a column that has no 0 stand for it.
            if is_only_of_events or (not column.is_nearly_complete and (column.least or 0) > 0):
                values[key]["missing"] = 0
        return feedback_lines(values, reason, moved)

    def _table_lines(self, feedback: Mapping[str, SampledColumn]) -> list[ConfigLine]:
        """Return the lines that join the tables of the outcomes and of the contexts, if the user gave any."""
        given = self._given
        lines = []
        if given.feedback_table:
            column = next(iter(feedback.values()), None)
            lines.append(feedback_table_line(given.feedback_table, column, "time" in self._keys))
        if given.context_table:
            lines.append(context_table_line(given.context_table, "time" in self._keys))
        return lines

    def _features(
        self, draws: DrawsAndOutcomes, known: Mapping[SampledColumn, str]
    ) -> tuple[list[SampledColumn], list[ConfigLine]]:
        """Return the features and their lines. `known` gives the reasons to leave out some columns."""
        columns = {column: column for column in self._guesser.free}
        if context := self._given.context_table:
            others = (column for column in context.others if not self._survey.find(column.name))
            columns |= {column: context.beside_the_log(column) for column in others}
        left_out = {column.name: reason for column, reason in known.items()}
        for column, beside_the_log in columns.items():
            reason = why_unusable(column) or draws.why_after(beside_the_log) or why_named_otherwise(column)
            if reason:
                left_out.setdefault(column.name, reason)
        key = self._keys.get("unit") or self._keys.get("id")
        hint = "Without features, a policy is one action for all. If another table holds them, give it as "
        hint += f"--context-table, to be joined by {key.name}." if key else "--context-table."
        features = [column for column in columns if column.name not in left_out]
        return features, feature_lines(list(columns), left_out, hint)
