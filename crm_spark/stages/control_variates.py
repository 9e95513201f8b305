"""The exact means that control variates need, as sums over each row's actions in Spark SQL.

A control subtracts a clipped importance weight and adds back its mean under the logger (see
`estimation/betting_stakes.py`). That mean needs the logger's and the policy's probabilities of every action, as lists
in the same order.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from pyspark.sql import Column
from pyspark.sql import functions as F

from crm_spark.estimation.betting_stakes import clipped_probability_gain
from crm_spark.estimation.plan import Plan, Reference
from crm_spark.logs.log import Log
from crm_spark.logs.logger_distribution import Ids, LoggerDistribution, reorder_probabilities

from .importance_weights import ColumnPolicy, TargetPolicy

if TYPE_CHECKING:
    from crm_spark.policy.policy import Policy

# Past this, the sums would cost more than the rest of a scan.
MAX_LISTED_ACTIONS = 200


@dataclass(frozen=True)
class KnownLogger:
    """What is known of the policy that made the log, beyond each row's propensity."""

    stated: LoggerDistribution | None = None  # its whole distribution, where the config gives it
    models: tuple["Policy", ...] = ()  # of ours, each shown to give the propensities of its rows
    model: Column | None = None  # each row's position in `models`, or null

    @property
    def ids(self) -> tuple[str, ...]:
        """Its actions, where they are the same in every row. A uniform policy is uniform over these."""
        if self.stated:
            return self.stated.ids or ()
        return tuple(action for model in self.models for action in _fixed_ids(model) or ())


def _fixed_ids(target: TargetPolicy) -> Ids:
    """Return a policy's own list of actions, or None if it has none that is the same in every row."""
    return target.ids if isinstance(target, ColumnPolicy) else target.encoder.space.shared_ids()


def _is_uniform(target: TargetPolicy) -> bool:
    return isinstance(target, ColumnPolicy) and target.uniform is not None


def shares_offered_column(log: Log, policy: "Policy") -> bool:
    """Return whether a model takes each row's offered actions from the same column as the log, or both from none.

    Only then does a position in its list mean the same action as in the log's.
    """

    def find(name: str | None) -> str | None:
        return name and log.table.find(name)

    return find(policy.spec.actions.offered_column) == find(log.settings.action.offered)


def _common_ids(log: Log, logger: KnownLogger, *targets: TargetPolicy) -> Ids:
    """Return every action that these policies may take, as the log spells it; or None if none has a fixed list."""
    id_lists = [ids for ids in map(_fixed_ids, targets) if ids]
    if any(map(_is_uniform, targets)) and (id_lists or not log.settings.action.offered):
        id_lists.append(logger.ids)
    actions = dict.fromkeys(action for ids in id_lists for action in ids)
    return tuple(dict.fromkeys(log.table.spell(log.settings.action.column, actions))) or None


def controllable_references(
    log: Log, logger: KnownLogger, target: TargetPolicy, champion: TargetPolicy | None
) -> set[Reference]:
    """Return the references, of "logger" and "champion", against which the target can have a control variate."""
    references: set[Reference] = set()
    if _can_list_together(log, logger, target):
        references.add("logger")
    if champion is not None and _can_list_together(log, logger, target, champion):
        references.add("champion")
    return references


def _can_list_together(log: Log, logger: KnownLogger, *targets: TargetPolicy) -> bool:
    """Return whether the logger's and these policies' whole distributions can be listed over the same few actions."""
    if not (logger.stated or logger.models):
        return False
    if not all(_can_list(log, target) for target in targets):
        return False
    ids = _common_ids(log, logger, *targets)
    if ids and not logger.ids and any(map(_is_uniform, targets)):
        return False
    log_has_lists = bool(log.settings.action.offered)
    follows_row_lists = [_fixed_ids(policy) is None for policy in (*targets, *logger.models)]
    if ids is None:
        return log_has_lists and all(follows_row_lists)
    # A uniform policy over each row's own list may take actions that no fixed list names.
    return len(ids) <= MAX_LISTED_ACTIONS and not (log_has_lists and any(follows_row_lists))


def _can_list(log: Log, target: TargetPolicy) -> bool:
    """Return whether one policy's whole distribution is known, over few enough actions or over the log's own lists."""
    ids = _fixed_ids(target)
    if ids is not None and len(ids) > MAX_LISTED_ACTIONS:
        return False
    if isinstance(target, ColumnPolicy):
        return target.has_full_distribution
    return ids is not None or shares_offered_column(log, target)


def _probability_list(log: Log, target: ColumnPolicy, ids: Ids, logger_actions: Collection[str]) -> Column:
    """Return the policy's probability of each action in `ids`, or if that is None, in each row's own list."""
    if target.uniform is not None:
        if ids is None:
            count = F.size("offered") if log.settings.action.offered else F.lit(0)
            return F.array_repeat(target.uniform, count)
        return F.array(*(target.uniform if action in logger_actions else F.lit(0.0) for action in ids))
    assert target.distribution is not None
    if ids is None or ids == target.ids:
        return target.distribution
    return reorder_probabilities(target.distribution, target.ids or (), ids)


class _ListEntryNamespace:
    """The two array functions that a stake's formula needs, for the entries of Spark lists."""

    @staticmethod
    def minimum(a: Column, b: Column) -> Column:
        return F.least(a, b)

    @staticmethod
    def maximum(a: Column, b: float) -> Column:
        return F.greatest(a, F.lit(b))


def _zip_padded(left: Column, right: Column, formula: Callable[[Column, Column], Column]) -> Column:
    """Combine two lists entry by entry. A missing entry counts as 0, since a model's list may be padded."""
    return F.zip_with(left, right, lambda a, b: formula(F.coalesce(a, F.lit(0.0)), F.coalesce(b, F.lit(0.0))))


def _list_sum(values: Column) -> Column:
    return F.aggregate(values, F.lit(0.0), lambda total, value: total + value)


def _control_means(plan: Plan, lists: dict[Reference, tuple[Column, ...]]) -> dict[str, Any]:
    """Return the fields of `Rows` that hold the controls' exact means, and the distance from the champion.

    For each reference, `lists` holds the logger's probabilities, the policy's, and then any champion's.
    """
    xp: Any = _ListEntryNamespace

    @cache
    def mean_clipped_weight(reference: Reference, reach: float, sign: int) -> Column:
        if reference == "logger":
            logger, gains = lists[reference]
            clip = reach + 1
        else:
            logger, policy, champion = lists[reference]
            gains = _zip_padded(policy, champion, lambda a, b: (a - b) * sign)
            clip = reach
        return _list_sum(
            _zip_padded(gains, logger, lambda gain, logged: clipped_probability_gain(xp, gain, logged, clip))
        )

    def for_each_comparison(sign: int) -> tuple[Column | None, ...]:
        means: list[Column | None] = []
        for comparison in plan.comparisons:
            # Only a difference from the champion has a negative part.
            if comparison.control and (sign > 0 or comparison.reference == "champion"):
                means.append(mean_clipped_weight(comparison.reference, comparison.control.reach, sign))
            else:
                means.append(None)
        return tuple(means)

    fields: dict[str, Any] = {"covered_gains": for_each_comparison(1), "covered_losses": for_each_comparison(-1)}
    if "champion" in lists:
        _, policy, champion = lists["champion"]
        # The total variation is 1 − Σ min(π, the champion's probability).
        champion_total = F.greatest(_list_sum(champion), F.lit(1.0))
        fields["distance"] = champion_total - _list_sum(_zip_padded(policy, champion, F.least))
    return fields


class ProbabilityLists:
    """The lists of probabilities that some plans' controls need, each as a named column.

    The caller must provide those columns before it uses `fields_for`:

    - `from_columns` holds the ones that are expressions over the log.
    - `from_models` holds the ones that come from scoring a model: its position, and the actions to list. Positions
      count the targets, and then `loggers`, which are the logging models that must be scored too.
    """

    def __init__(
        self,
        log: Log,
        logger: KnownLogger,
        targets: Mapping[str, TargetPolicy],
        plans: Mapping[str, Plan],
        champions: Mapping[str, str],
    ) -> None:
        self._log = log
        self._logger = logger
        self._targets = targets
        self._logger_actions = set(log.table.spell(log.settings.action.column, logger.ids) if logger.ids else ())
        self.from_columns: dict[str, Column] = {}
        self.from_models: dict[str, tuple[int, Ids]] = {}
        self._order_numbers: dict[Ids, int] = {}  # each order of actions has its own columns
        self._by_plan: dict[str, dict[Reference, tuple[Column, ...]]] = {name: {} for name in plans}
        for name, plan in plans.items():
            for reference in sorted({comparison.reference for comparison in plan.comparisons if comparison.control}):
                compared = (name,) if reference == "logger" else (name, champions[name])
                self._by_plan[name][reference] = self._request_lists(compared)
        self.loggers = logger.models if self._order_numbers else ()

    def fields_for(self, name: str, plan: Plan) -> dict[str, Any]:
        """Return the fields of `Rows` that the named plan's controls need, which are none if it has no control."""
        lists = self._by_plan[name]
        if not lists:
            return {}
        fields = _control_means(plan, lists)
        if not self._logger.stated:
            fields["is_known"] = F.col("logger_model").isNotNull()
        return fields

    def _request_lists(self, names: tuple[str, ...]) -> tuple[Column, ...]:
        """Request the logger's list and then each named target's, over the same actions, and return their columns."""
        ids = _common_ids(self._log, self._logger, *(self._targets[name] for name in names))
        self._order_numbers.setdefault(ids, len(self._order_numbers))
        return (self._request_logger(ids), *(self._request_target(name, ids) for name in names))

    def _request(self, position: int, ids: Ids, expression: Column | None = None) -> Column:
        """Note that a list is needed, from its `expression` or else from the model at `position`; return its column."""
        name = f"list{self._order_numbers[ids]}_{position + 1}"
        if expression is None:
            self.from_models[name] = (position, ids)
        else:
            self.from_columns[name] = expression
        return F.col(name)

    def _request_target(self, name: str, ids: Ids) -> Column:
        target = self._targets[name]
        position = list(self._targets).index(name)
        if isinstance(target, ColumnPolicy):
            return self._request(position, ids, _probability_list(self._log, target, ids, self._logger_actions))
        return self._request(position, ids)

    def _request_logger(self, ids: Ids) -> Column:
        """Request the logger's list: as stated, or from the model that logged each row. It is [0] in other rows."""
        logger = self._logger
        if logger.stated:
            return self._request(-1, ids, logger.stated.over(ids))
        self.from_columns["logger_model"] = F.lit(None).cast("int") if logger.model is None else logger.model
        by_model = [
            F.when(F.col("logger_model") == index, self._request(len(self._targets) + index, ids))
            for index in range(len(logger.models))
        ]
        return F.coalesce(*by_model, F.array(F.lit(0.0)))
