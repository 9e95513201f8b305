"""Drafting `logs.propensity` for an experiment's table, which has no such column. The user must confirm it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from crm_spark.estimation.days import DAY_SECONDS, date_of

from .column_associations import Numbers, depends_on, inverse_of, is_decided_by, observed_propensities
from .decisions import fitting_propensity
from .experiment_design import Shares, days_of_changed_shares, is_period_or_block, likely_shares, shares_by_stratum
from .sampled_column import SampledColumn, is_stray
from .survey import Survey, count_in_sample
from .yaml_line import ConfigLine, inline_yaml

CONFIRM = "there is no propensity column. If this was a randomised experiment, confirm its design"
NOT_BY_PEOPLE = "If people, and not chance, chose the actions, no policy can be judged on it."
MAX_STRATA = 100
MAX_LISTED = 8
# People choose shares such as 1/3 and 9/10. Nearly any counts fit some fraction with a larger denominator.
SIMPLE_DENOMINATOR = 10


@dataclass(frozen=True)
class DraftedDesign:
    """The lines of an experiment's design, and what follows from it for the other columns."""

    lines: list[ConfigLine]
    weights: Numbers  # 1 / each row's propensity, or 0 for a row that was no draw of its own
    probabilities: SampledColumn | None = None  # a column that holds the design


class DesignDrafter:
    """A drafter of the design by which the column `arms` was drawn."""

    def __init__(self, survey: Survey, arms: SampledColumn, unit: SampledColumn | None) -> None:
        self._survey = survey
        self._arms = arms
        self._unit = unit
        self._is_drawn_by_unit = unit is not None and is_decided_by(arms, unit)
        # A unit that keeps its action was drawn once, however many rows it has.
        self._is_draw = self._first_rows(np.zeros(arms.rows)) if self._is_drawn_by_unit else np.ones(arms.rows, bool)
        self._counts = self._count(of_all_rows=True)[""]

    def draft(self, time: SampledColumn | None, others: Sequence[SampledColumn]) -> DraftedDesign:
        """Return the design that fits best. Among the `others`, which are no outcomes, may be what the draw read."""
        dependent = [column for column in others if depends_on(column, self._arms, self._is_draw.astype(float))]
        fitting = {column: fit for column in dependent if (fit := fitting_propensity(column, self._arms))}
        probabilities = next(iter(fitting), None)
        pooled = likely_shares(self._counts)
        observed = f"The log shows {_in_words(self._counts)}."
        strata = {column: shares for column in dependent if column not in fitting and (shares := self._strata(column))}

        # An outcome differs between the arms too, and would be a false stratum. So more than that must speak for one.
        for column, shares in strata.items():
            if is_period_or_block(column) or (all(map(_is_simple, shares.values())) and not _is_simple(pooled)):
                keys = self._stratified(column)
                line = _open_line(keys, observed, notices=[_describe_strata(column, keys["by_stratum"])])
                weights = self._is_draw / observed_propensities(self._arms, column.codes)
                return DraftedDesign([line], weights, probabilities)
        if probabilities:
            keys, propensities = fitting[probabilities]
            line = _open_line(keys, f"{probabilities.name} fits the draws, as their probability would.")
            return DraftedDesign([line], self._is_draw * inverse_of(propensities), probabilities)
        if time and (design := self._draft_by_time(time)):
            return design

        details = [observed]
        if dependent:
            names = ", ".join(column.name for column in dependent[:MAX_LISTED])
            details.append(f"The actions differ in {names}. If that was known before the draw, this design is wrong.")
        lines = [_open_line({"by_action": pooled}, *details)]
        for column, shares in strata.items():
            if len(lines) == 1 and all(map(_is_simple, shares.values())):
                note = f"or this, since the shares differ by {column.name}, but only if that was known before the draw"
                lines.append(ConfigLine("propensity", self._stratified(column), note, is_open=True))
        return DraftedDesign(lines, self._is_draw.astype(float))

    def _first_rows(self, seconds: Numbers) -> NDArray[np.bool_]:
        """Return whether each row is its unit's earliest."""
        if self._unit is None:
            return np.ones(len(seconds), bool)
        in_order = pd.Series(self._unit.codes).iloc[np.argsort(seconds, kind="stable")]
        return np.asarray(~in_order.duplicated().sort_index())

    def _count(self, *stratum: SampledColumn, of_all_rows: bool) -> dict[str, dict[str, int]]:
        """Return the draws of each action but the strays, for each value of a column, or under "" without one."""
        columns = (*stratum, self._arms)
        if of_all_rows and not self._is_drawn_by_unit:
            counts = self._survey.count(*columns)
        else:
            counts = count_in_sample([column.at_rows(np.flatnonzero(self._is_draw)) for column in columns])
        totals: dict[str, int] = defaultdict(int)
        for key, count in counts.items():
            totals[key[-1]] += count
        by_stratum: dict[str, dict[str, int]] = defaultdict(dict)
        for (*value, action), count in counts.items():
            if not is_stray(totals[action], sum(totals.values())):
                by_stratum["".join(value)][action] = count
        return by_stratum

    def _strata(self, column: SampledColumn) -> dict[str, Shares] | None:
        """Return the sample's shares for each value of a column, if it could be a stratum and they differ."""
        if not (column.is_discrete and column.is_nearly_complete and column.distinct <= MAX_STRATA):
            return None
        shares = shares_by_stratum(self._count(column, of_all_rows=False))
        are_drawn = [len(part) > 1 for part in shares.values()]
        # Some period may have had one action for all.
        has_draws = any(are_drawn) if is_period_or_block(column) else all(are_drawn)
        return shares if has_draws and len(set(map(str, shares.values()))) > 1 else None

    def _stratified(self, column: SampledColumn) -> dict[str, Any]:
        """Return the keys of a design with this stratum. It takes a scan, since the sample may lack a rare value."""
        shares = shares_by_stratum(self._count(column, of_all_rows=True))
        return {"stratum": column.name, "by_stratum": {value: dict(part) for value, part in shares.items()}}

    def _draft_by_time(self, time: SampledColumn) -> DraftedDesign | None:
        """Return the design of the best stretch of days if the shares changed over time, or else None."""
        days = np.floor(time.seconds / DAY_SECONDS)
        ids = np.array([*self._arms.ids, ""])[self._arms.codes]
        # A unit may have been drawn only once, at its first row.
        is_counted = self._first_rows(time.seconds) & (np.abs(days) < 1e6) & np.isin(ids, list(self._counts))
        draws = pd.DataFrame({"day": days[is_counted].astype(int), "action": ids[is_counted]})
        changes = days_of_changed_shares(draws.value_counts().to_dict())
        if not changes:
            return None
        periods = [
            part["action"].value_counts().sort_index().to_dict()
            for _, part in draws.groupby(np.searchsorted(changes, draws["day"], side="right"))
        ]
        # The latest, unless an earlier one has many more rows of its rarest action.
        sizes = [min(period.get(action, 0) for action in self._counts) for period in periods]
        kept = max(place for place, size in enumerate(sizes) if size >= max(sizes) / 2)
        notices = [
            f"The shares changed on {date_of(day)}, from {_in_words(before)} to {_in_words(after)}."
            for day, before, after in zip(changes[:MAX_LISTED], periods, periods[1:], strict=False)
        ]
        detail = "One design for all the days would be wrong, so this is for the days that are kept below."
        lines = [_open_line({"by_action": likely_shares(periods[kept])}, detail, notices=notices)]
        note = "the shares were steady only {} this day. To keep all days, give each row's propensity in a column"
        if kept > 0:
            lines.append(ConfigLine("since", date_of(changes[kept - 1]), note.format("from")))
        if kept < len(changes):
            lines.append(ConfigLine("until", date_of(changes[kept]), note.format("before")))
        period_of_row = np.searchsorted(changes, days, side="right")
        return DraftedDesign(lines, self._is_draw / observed_propensities(self._arms, period_of_row))


def _open_line(keys: Mapping[str, Any], *details: str, notices: Sequence[str] = ()) -> ConfigLine:
    return ConfigLine(
        "propensity", keys, CONFIRM, is_open=True, details=(*details, NOT_BY_PEOPLE), notices=tuple(notices)
    )


def _in_words(counts: Mapping[str, int]) -> str:
    total = sum(counts.values())
    return ", ".join(f"{count / total:.1%} for {action}" for action, count in counts.items())


def _is_simple(shares: Shares) -> bool:
    """Return whether the shares are fractions that a person would choose."""
    return all(isinstance(one, str) and Fraction(one).denominator <= SIMPLE_DENOMINATOR for one in shares.values())


def _describe_strata(column: SampledColumn, shares: Mapping[str, Shares]) -> str:
    """Return a sentence that names the values of a column whose shares are not the usual ones."""
    values_by_design = defaultdict(list)
    for value, part in shares.items():
        values_by_design[inline_yaml(part)].append(value)
    usual, *odd = sorted(values_by_design, key=lambda design: -len(values_by_design[design]))
    phrases = [f"{design} in {', '.join(values_by_design[design][:MAX_LISTED])}" for design in odd[:MAX_LISTED]]
    return f"The shares differ by {column.name}: they are {'; '.join(phrases)}, and otherwise {usual}."
