"""From a table's columns to the lines of a config's `logs` section, with a comment on every guess."""

import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pyspark.sql import types as T

from crm_spark.config.logs import VW_DEFAULTS
from crm_spark.logs.survey import ColumnFacts
from crm_spark.logs.values import FEATURE_SHAPES, LATEST_SECOND
from crm_spark.policy.kinds import KINDS, resolve

# Whole names, in snake case, the likeliest first.
NAMES = {
    "propensity": (r"(log_?)?(propensity|pscore)(_score)?", r"(.+_)?(propensity|prob|probability)", r"(log_?)?p"),
    "action": (
        r"((chosen|logged)_)?(action|arm)(_id)?",
        r"(chosen_)?item(_id)?|chosen|choice|decision|treatment|variant",
    ),
    "reward": (r"reward", r"(is_)?(click|clicked|clicks|conversion|converted|purchase|purchased|revenue|correct)"),
    "loss": (r"loss", r"cost|regret|error"),
    "id": (r"id|uuid", r"(event|impression|request|decision|row)(_id)?"),
    "unit": (r"unit(_id)?", r"(user|customer|visitor|member|account)(_id)?", r"(session|visit)(_id)?"),
    "time": (r"timestamp|time|ts|datetime", r".+_(at|time|timestamp)", r"date|day"),
    "weight": (r"(sample|row)_weight",),
    "offered": (r"candidates|eligible(_actions)?|(available|allowed)_actions",),
    "unnamed": (r"c\d+|unnamed_\d+|index(_level_\d+)?",),
    "after": (r".*(label|outcome|feedback|reward|propensity|probabilit).*|p_.+|.+_p|actions",),
}
CATEGORY = re.compile(r".*(_id|_code)|position|slot|zip")


@dataclass(frozen=True)
class Line:
    key: str
    value: Any
    guess: str | None = None
    is_open: bool = False  # written as a comment, for the user to settle

    def __str__(self) -> str:
        # JSON is YAML, and keeps any name as text.
        setting = f"{self.key}: {json.dumps(self.value, ensure_ascii=not str(self.value).isprintable())}"
        label = "CHOOSE" if self.is_open else "GUESS"
        note = "".join(c if c.isprintable() else " " for c in f"# {label}: {self.guess}") + "\n" if self.guess else ""
        return f"{note}{'# ' * self.is_open}{setting}"


def snake(name: str) -> str:
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()).strip("_")


def _whole(number: float) -> float:
    return int(number) if number == int(number) else number


class Guesser:
    """Each column gets one role at most, and those left over are the features."""

    def __init__(self, columns: Sequence[ColumnFacts]) -> None:
        self._free = list(columns)

    def take(self, role: str, fits: Callable[[ColumnFacts], bool] = lambda column: True) -> ColumnFacts | None:
        named = (one for pattern in NAMES[role] for one in self._free if re.fullmatch(pattern, snake(one.name)))
        return self._used(next(filter(fits, named), None))

    def take_named(self, name: str) -> ColumnFacts | None:
        return self._used(next((one for one in self._free if one.name.strip().casefold() == name.casefold()), None))

    def _used(self, column: ColumnFacts | None) -> ColumnFacts | None:
        self._free = [one for one in self._free if one is not column]
        return column

    def _numbers(self) -> str:
        return ", ".join([one.name for one in self._free if one.shape == "number"][:12]) or "none"

    def propensity(self) -> Line:
        column = self.take("propensity", lambda one: one.shape in ("number", "text"))
        if column is None:
            note = f"the probability with which the action was drawn. Columns of numbers: {self._numbers()}"
            return Line("propensity", {"column": "COLUMN"}, note, is_open=True)
        if column.most is not None and column.most <= 0:
            return Line("propensity", {"column": column.name, "scale": "log"}, "by its name; no value is above 0")
        return Line("propensity", {"column": column.name}, "by its name")

    def feedback(self, reward: str | None, loss: str | None) -> Iterator[Line]:
        given = {"reward": reward, "loss": loss}
        found = {key: self.take_named(name) for key, name in given.items() if name}
        if not found:
            found = {key: column for key in given if (column := self.take(key, lambda one: one.shape == "number"))}
        if not found:
            yield Line("reward", {"column": "COLUMN"}, f"higher is better. Columns of numbers: {self._numbers()}", True)
            yield Line("loss", {"column": "COLUMN"}, "or this instead, if lower is better", is_open=True)
        for key, column in found.items():
            assert column is not None
            sense = f"{'higher' if key == 'reward' else 'lower'} is better"
            why = f"by its name, {sense}. If not, the policy learns the opposite. " if not given[key] else ""
            bounds = feedback_range(column)
            note = f"{why}`range` must hold every value that is possible, not only those seen"
            yield Line(key, {"column": column.name, "range": bounds}, note, is_open=len(found) > 1)

    def action(self, items: dict[str, Any] | None) -> Line:
        column, offered = self.take("action"), self.take("offered", lambda one: isinstance(one.kind, T.ArrayType))
        action: dict[str, Any] = {"column": column.name if column else "COLUMN"}
        drafts = {name: resolve(kind.logged).draft(column, offered, items) for name, kind in KINDS.items()}
        if name := next((name for name, keys in drafts.items() if keys is not None), None):
            action |= {"kind": name} | (drafts[name] or {})
        elif offered:
            action["eligible"] = offered.name
        return Line("action", action, "by its name" if column else "what was chosen", is_open=column is None)

    def keys(self) -> Iterator[Line]:
        if column := self.take("id", lambda one: one.is_unique):
            yield Line("id", column.name, "unique for each row")
        if column := self.take("unit", lambda one: one.shape in ("number", "text") and one.known == one.rows):
            yield Line("unit", column.name, "rows that belong together, and so count as one in the variance")
        column = self.take("time", lambda one: one.shape in ("time", "number", "text") and one.known == one.rows)
        if column := column or self._used(next((one for one in self._free if one.shape == "time"), None)):
            yield Line("time", column.name, "when the decision was made")
            if (column.most or 0) > LATEST_SECOND:
                unit = next(
                    u
                    for u, size in (("ms", 1e3), ("us", 1e6), ("ns", math.inf))
                    if (column.most or 0) <= LATEST_SECOND * size
                )
                yield Line("time_unit", unit, "by the size of the numbers")
        if column := self.take("weight", lambda one: one.shape == "number"):
            yield Line("weight", column.name, "1 / the probability that the row was kept")

    def features(self) -> tuple[list[ColumnFacts], list[ColumnFacts]]:
        """Those that look usable, and the rest."""
        free = list(self._free)
        for role in ("unnamed", "after", "reward", "loss"):
            while self.take(role):
                pass
        usable = [one for one in self._free if one.shape in FEATURE_SHAPES and one.known and not one.is_constant]
        usable = [one for one in usable if not (one.shape == "text" and one.is_unique and one.rows > 100)]
        return usable, [one for one in free if one not in usable]


def feedback_range(column: ColumnFacts) -> list[float]:
    least, most = (
        value if value is not None and math.isfinite(value) else 0.0 for value in (column.least, column.most)
    )
    for low, high in ((0, 1), (-1, 0), (-1, 1)):
        if low <= least and most <= high:
            return [low, high]
    return [_whole(min(0.0, least)), _whole(max(0.0, most))]


def table_lines(
    columns: Sequence[ColumnFacts], reward: str | None, loss: str | None, items: dict[str, Any] | None
) -> list[Line]:
    guesser = Guesser(columns)
    feedback = list(guesser.feedback(reward, loss))
    lines = [guesser.action(items), guesser.propensity(), *feedback, *guesser.keys()]
    usable, rest = guesser.features()
    left_out = f". Left out: {', '.join(one.name for one in rest)}" if rest else ""
    lines.append(
        Line("features", [one.name for one in usable], f"keep only what is known before the decision{left_out}")
    )
    if codes := [one.name for one in usable if one.shape == "number" and CATEGORY.fullmatch(snake(one.name))]:
        lines.append(Line("categorical", codes, "numbers that name things"))
    return lines


def vw_lines(kind: str, columns: Sequence[ColumnFacts]) -> list[Line]:
    """The format fixes the roles, so only the range and the optional columns are left to find."""
    facts = {one.name: one for one in columns}
    lines = [Line("loss", {"range": feedback_range(facts["cost"])}, "it must hold every cost that is possible")]
    whole = {name for name, one in facts.items() if one.known == one.rows}
    lines += [Line(key, name) for key, name in (("id", "event_id"), ("time", "timestamp")) if name in whole]
    if "probabilities" in whole:
        lines.append(Line("propensity", VW_DEFAULTS[kind]["propensity"] | {"distribution": "probabilities"}))
    return lines
