"""The `logs` section: where the log is, and what its columns mean."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, field_validator, model_validator

from crm_spark.policy.actions.kinds import KINDS

from .section import Id, Moment, OneOrMore, Section, Share, Shares, Text, one_of

Names = Annotated[tuple[Text, ...], OneOrMore]

SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}
DURATION = re.compile(r"(\d+(?:\.\d+)?) ?(s|sec|seconds?|m|min|minutes?|h|hours?|d|days?)")

_VW: dict[str, Any] = {
    "features": ["features"],
    "action": {"column": "action"},
    "propensity": {"column": "probability"},
    "loss": {"column": "cost"},
}
_VW_ADF = _VW | {"action": {"column": "action", "kind": "candidates", "candidates": "candidates", "learn_ids": False}}
_VW_PAGE = _VW_ADF["action"] | {"kind": "slate"}
_VW_CCB = _VW | {"action": _VW_PAGE, "propensity": {"column": "probability", "conditional": True, "unused": "unused"}}
_VW_SLATES = _VW | {"action": _VW_PAGE | {"slot_field": "slot"}}
_VW_CATS = _VW | {"action": {"column": "action", "kind": "continuous"}}
_DSJSON = {"loss": {"column": "cost", "range": [-1, 0]}, "weight": "weight"}
# The keys of `logs` that each of Vowpal Wabbit's formats implies. They name their own columns, so the config need not.
VW_DEFAULTS: dict[str, dict[str, Any]] = {
    "vw": _VW,
    "vw_adf": _VW_ADF,
    "vw_ccb": _VW_CCB,
    "vw_slates": _VW_SLATES,
    "vw_cats": _VW_CATS,
    "dsjson": _VW_ADF | _DSJSON,
    "dsjson_ccb": _VW_CCB | _DSJSON,
    "dsjson_slates": _VW_SLATES | _DSJSON,
    "dsjson_cats": _VW_CATS | _DSJSON,
}


def _check_range(bounds: tuple[float, float]) -> tuple[float, float]:
    lowest, highest = bounds
    if lowest >= highest:
        raise ValueError("give [lowest, highest], with the lowest first")
    if not 1e-100 < highest - lowest < 1e100:
        raise ValueError("double precision cannot square a range this wide or narrow, so change the units")
    return bounds


Range = Annotated[tuple[float, float], AfterValidator(_check_range)]


class Source(Section):
    """Where a table is, as paths or as a name in a catalog, and how to read it."""

    path: Names | None = None
    table: Text | None = None
    format: Text | None = None
    options: dict[str, str | bool] = {}
    decimal: Literal[".", ","] | None = None

    @model_validator(mode="after")
    def _check_path_or_table(self) -> "Source":
        self._require_one_of("path", "table", or_none=True)
        return self


class Items(Source):
    """The table of the items' features, with one row for each `id`."""

    id: Text
    features: Names = ()


class Action(Section):
    """The column of the logged action, its kind, and the columns that say what else was on offer."""

    shorthand = "column"
    column: Text
    kind: Annotated[str, one_of(KINDS)] = "fixed"
    eligible: Text | None = None
    candidates: Text | None = None
    id_field: Text = "id"
    features: Names | None = None
    items: Items | None = None
    learn_ids: bool = True
    position: Text | None = None
    slots: Annotated[tuple[Id, ...], Field(min_length=1)] | None = None  # the positions in order, if they are words
    slot_field: Text | None = None
    range: Range | None = None

    @model_validator(mode="before")
    @classmethod
    def _infer_kind(cls, settings: Any) -> Any:
        """Set `kind` where another key implies it, as `position` implies `positions`."""
        if not isinstance(settings, Mapping):
            return settings
        for name, kind in KINDS.items():
            if settings.get(kind.implied_by) and settings.get("kind") in (None, *kind.item_kinds):
                return {**settings, "kind": name}
        return settings

    @model_validator(mode="after")
    def _check_keys_fit_the_kind(self) -> "Action":
        kind = KINDS[self.kind]
        for name, other_kind in KINDS.items():
            for key in other_kind.keys:
                if getattr(self, key) and key not in kind.keys:
                    raise ValueError(f"`{key}` goes with `kind: {name}`")
        if not self._has_keys_for(self.kind):
            raise ValueError(f"`kind: {self.kind}` needs `{'` or `'.join(kind.needs_one_of)}`")
        if self.slot_field and not self.candidates:
            raise ValueError("`slot_field` is a field of the `candidates`, so set those too")
        if self.eligible and (self.candidates or self.items):
            raise ValueError("list each row's items in `candidates`, in place of `eligible`")
        return self

    def _has_keys_for(self, kind: str) -> bool:
        """Return whether one of the keys that a kind needs is set, or it needs none."""
        needed = KINDS[kind].needs_one_of
        return not needed or any(getattr(self, key) for key in needed)

    @property
    def single_slot_settings(self) -> "Action":
        """A page's settings as those of a single slot, which chooses among candidates or from a fixed set."""
        kind = next(filter(self._has_keys_for, KINDS[self.kind].item_kinds))
        return self.model_copy(update={"kind": kind})

    @property
    def offered(self) -> str | None:
        """The column that lists each row's allowed actions or candidates, if there is one."""
        return self.eligible or self.candidates


class Propensity(Section):
    """The logger's probability of each logged action: a column, or the design of an experiment."""

    shorthand = "column"
    column: Text | None = None
    by_action: Shares | None = None
    uniform: Annotated[int, Field(gt=1, strict=True)] | Literal[True] | None = None
    stratum: Text | None = None
    by_stratum: Annotated[dict[Id, Shares], Field(min_length=1, max_length=1000)] | None = None
    of_action: Id | None = None  # the column is this action's probability in every row, and there is one other
    scale: Literal["linear", "log"] = "linear"
    exact: bool = False  # the user vouches that the column was never rounded
    floor: Annotated[float, Field(gt=0, le=1)] | None = None
    distribution: Text | None = None
    actions: tuple[Text, ...] | Text | None = None  # the ids that `distribution` follows, or a column of them
    conditional: bool = False  # each slot's probability is conditional on the items in the earlier slots
    unused: Text | None = None  # for each slot, the product over the earlier ones of 1 − its item's probability there

    @property
    def logged_column(self) -> str:
        """The column that a served policy's propensities go to, even if the first log had a design and no column."""
        return self.column or "propensity"

    @property
    def may_be_rounded(self) -> bool:
        """Whether the propensities come from a column that the user has not declared exact."""
        return bool(self.column) and not self.exact

    @model_validator(mode="after")
    def _check_keys_agree(self) -> "Propensity":
        self._require_one_of("column", "by_action", "uniform", "by_stratum")
        if (self.stratum is None) != (self.by_stratum is None):
            raise ValueError("`stratum` names the column whose values `by_stratum` lists, so set both")
        if not self.column and (self.scale == "log" or self.distribution or self.of_action):
            raise ValueError("`scale`, `distribution` and `of_action` go with `column`")
        if (self.conditional and not self.column) or (self.unused and not self.conditional):
            raise ValueError("`conditional` goes with `column`, and `unused` with `conditional`")
        if self.of_action and self.scale == "log":
            raise ValueError("`of_action` takes a plain probability, not `scale: log`")
        return self


class Feedback(Section):
    """An outcome column, its lowest and highest possible values, and the value that a null stands for."""

    shorthand = "column"
    column: Text
    range: Range = (0.0, 1.0)
    missing: float | None = None


class Reward(Feedback):
    """Feedback of which more is better. A reward above `cap` counts as `cap`."""

    cap: float | None = None

    @model_validator(mode="after")
    def _check_cap_is_in_range(self) -> "Reward":
        if self.cap is not None and not self.range[0] < self.cap <= self.range[1]:
            raise ValueError("`cap` must lie inside `range`")
        return self


class FeedbackTable(Source):
    """A separate table of feedback, joined to the log by `id`. `combine` merges the rows that share an id."""

    id: Text
    time: Text | None = None  # the column that says when each outcome happened
    combine: Literal["sum", "max"] | None = None


class ContextTable(Source):
    """A separate table of features, joined to the log by `id`. With `time`, each row holds from that time on."""

    id: Text
    log_id: Text | None = None  # the log's column with the same ids, where it has another name
    time: Text | None = None


class Maturity(Section):
    """How long feedback takes to arrive. Rows that are younger than `window` at `as_of` are left out.

    With `feedback_table.time`, outcomes that happen later than `window` after their decision do not count.
    """

    shorthand = "window"
    window: Text
    as_of: Literal["latest", "now"] | Moment = "latest"

    @field_validator("window")
    @classmethod
    def _check_duration(cls, window: str) -> str:
        if not DURATION.fullmatch(window):
            raise ValueError("give a number and a unit, such as 30m, 1h or 7d")
        return window

    @property
    def seconds(self) -> float:
        """The window's length in seconds."""
        count, unit = DURATION.findall(self.window)[0]
        return float(count) * SECONDS_PER_UNIT[unit[0]]


class Quarantine(Section):
    """The largest share of invalid rows that may be set aside without failing the job, and where they go."""

    max_share: Share
    path: Text | None = None


class Roles(Section):
    """The role of each column of the log, whichever rows are read."""

    id: Text | None = None
    unit: Text | None = None
    time: Text | None = None
    time_unit: Literal["s", "ms", "us", "ns"] = "s"
    time_format: Text | None = None
    weight: Text | None = None
    logger: Text | None = None
    loggers: dict[Id, Text] = {}  # for a value of `logger`, the column with its propensity of every row's action
    balanced: bool | None = None
    fixed_logger: bool = False  # the user vouches that the logger did not learn from this log's feedback
    columns: dict[Text, Text] = {}  # derived columns, each with its expression in Spark SQL
    features: Names = ()
    categorical: Names = ()
    text: Names = ()  # features that are read as free text, beside those that plainly are
    allow_missing: bool = False
    action: Action
    propensity: Propensity
    reward: Reward | None = None
    loss: Feedback | None = None

    @model_validator(mode="after")
    def _check_roles(self) -> "Roles":
        self._require_one_of("reward", "loss")
        self._require_distinct_decision_columns()
        self._require_design_to_fit_the_action()
        if (self.loggers or self.balanced) and not self.logger:
            raise ValueError("`loggers` and `balanced` need `logger`, the column that says which one logged each row")
        if len(set(self.features)) < len(self.features):
            raise ValueError("`features` names a column twice")
        if both := set(self.text) & set(self.categorical):
            raise ValueError(f"{min(both)!r} cannot be both `text` and `categorical`")
        return self

    def _require_distinct_decision_columns(self) -> None:
        """Raise if the feedback, the action or the propensity shares its column with another role."""
        columns = {"feedback": self.feedback.column, "action": self.action.column}
        if self.propensity.column:
            columns["propensity"] = self.propensity.column
        role_by_column = {name.strip().casefold(): role for role, name in columns.items()}
        if len(role_by_column) < len(columns):
            raise ValueError("the action, the propensity and the feedback must be three different columns")
        for name in (*self.features, self.id, self.unit, self.propensity.stratum, self.action.position):
            if role := role_by_column.get((name or "").strip().casefold()):
                raise ValueError(
                    f"{name!r} is the {role}, which is not known before the decision, so it cannot also be a "
                    "feature, the id, the unit, the stratum or the position"
                )

    def _require_design_to_fit_the_action(self) -> None:
        """Raise if the declared design of an experiment cannot give this kind of action its propensities."""
        kind = KINDS[self.action.kind]
        uniform = self.propensity.uniform
        if self.action.offered and not self.propensity.column and uniform is not True:
            raise ValueError("each row lists its own actions, so the only design that fits is `uniform: true`")
        if uniform is True and kind.is_fixed_set and not self.action.offered:
            raise ValueError("give the number of actions, as in `propensity: {uniform: 3}`")
        if kind.has_density and type(uniform) is int:
            raise ValueError("an even draw from the action's range is `propensity: {uniform: true}`")

    @property
    def feedback(self) -> Feedback:
        """The reward or the loss, whichever is set."""
        feedback = self.reward or self.loss
        assert feedback is not None
        return feedback


class Logs(Roles, Source):
    """The `logs` section: the log's source, its columns' roles, and which rows to read."""

    where: Text | None = None
    since: Moment | None = None
    until: Moment | None = None
    maturity: Maturity | None = None
    feedback_table: FeedbackTable | None = None
    context_table: ContextTable | None = None
    quarantine: Quarantine | None = None

    @model_validator(mode="before")
    @classmethod
    def _add_defaults_of_the_format(cls, settings: Any) -> Any:
        """Fill in the keys that one of Vowpal Wabbit's formats implies. The user's own keys win."""
        if not isinstance(settings, Mapping):
            return settings
        defaults = VW_DEFAULTS.get(str(settings.get("format")).lower())
        if not defaults:
            return settings
        merged = dict(defaults)
        if settings.get("reward"):
            if not settings.get("feedback_table"):
                raise ValueError("Vowpal Wabbit logs hold costs, so set `loss` rather than `reward`")
            del merged["loss"]
        for key, value in settings.items():
            default = merged.get(key)
            if isinstance(default, dict) and isinstance(value, str):
                merged[key] = default | {"column": value}
            elif isinstance(default, dict) and isinstance(value, Mapping):
                merged[key] = default | dict(value)
            else:
                merged[key] = value
        return merged

    @model_validator(mode="after")
    def _check_row_selection(self) -> "Logs":
        for key in ("since", "until", "maturity"):
            if getattr(self, key) and not self.time:
                raise ValueError(f"`{key}` needs `time`, the column that says when each decision was made")
        if self.since and self.until and self.since >= self.until:
            raise ValueError("`since` must be before `until`, which is itself left out")
        if self.feedback_table and not self.id:
            raise ValueError("`feedback_table` is joined by `id`, so set that too")
        for key, table in {"feedback_table": self.feedback_table, "context_table": self.context_table}.items():
            if table and table.time and not self.time:
                raise ValueError(f"`{key}.time` needs `time`, the column that says when each decision was made")
        return self

    @property
    def roles(self) -> Roles:
        """The columns' roles alone, without the keys that say where the log or the item table is stored."""
        items = self.action.items
        if items is not None:
            items = Items(id=items.id, features=items.features)
        return self.narrowed_to(Roles, action=self.action.model_copy(update={"items": items}))
