"""Measuring policies on a log: score each row where a model is involved, then aggregate the statistics."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from crm_spark.errors import ConfigError
from crm_spark.estimation.days import DAY_SECONDS
from crm_spark.estimation.plan import Plan
from crm_spark.estimation.rows import Rows
from crm_spark.estimation.statistics import BUCKET, CELLS_PER_DAY, DAY, DAY_ACTION, Cell
from crm_spark.logs.log import Log
from crm_spark.logs.split import betting_bucket
from crm_spark.logs.table import with_columns
from crm_spark.logs.values import shape_of
from crm_spark.policy.actions.kinds import KINDS
from crm_spark.policy.spec import LENGTH, SHARED, SLOT
from crm_spark.spark.aggregation import Subject, aggregate

from .control_variates import KnownLogger, ProbabilityLists
from .importance_weights import ColumnPolicy, TargetPolicy, ratio_from_log_probability

if TYPE_CHECKING:
    from crm_spark.policy.policy import Policy


def has_same_action_space(log: Log, policy: "Policy") -> bool:
    """Return whether the log and the policy have the same kind of action space, which two kinds of log may share."""
    log_kind = KINDS.get(log.settings.action.kind)
    policy_kind = KINDS.get(policy.spec.actions.kind)
    return bool(log_kind and policy_kind and log_kind.space == policy_kind.space)


def require_inputs(log: Log, policy: "Policy", uri: str) -> list[str]:
    """Return a stored policy's features that the log has. Raise if it lacks their columns, or has other actions.

    A model works out its nested and derived features itself.
    """
    actions = policy.spec.actions
    if not has_same_action_space(log, policy):
        log_kind = log.settings.action.kind
        raise ConfigError(f"{uri} has actions of kind {actions.kind}, but logs.action.kind is {log_kind}.")
    if misfit := log.actions.why_unsuitable(actions):
        raise ConfigError(f"{uri} does not suit this log: {misfit}.")
    log.table.require(dict.fromkeys(policy.spec.columns, uri))
    return [feature.name for feature in policy.spec.features if log.table.find(feature.name)]


def model_inputs(log: Log, policies: Sequence["Policy"]) -> dict[str, str]:
    """Return the frame's name for each column that the policies read, by the user's name for it."""
    return {name: log.table.alias(name) for policy in policies for name in policy.spec.columns}


def logged_inputs(rows: Log, policies: Sequence["Policy"]) -> dict[str, str]:
    """Return `model_inputs`, and on a log of pages the columns that say which slot of its page a row is."""
    slot_inputs = {SLOT: "slot", SHARED: "shared", LENGTH: "length"} if "slot" in rows.frame.columns else {}
    return model_inputs(rows, policies) | slot_inputs


def scorable_columns(log: Log) -> list[str]:
    """Return all columns that can pass through scoring, for when later steps may read any of them."""
    return [field.name for field in log.frame.schema if field.dataType.typeName() != "void"]


def measure(
    log: Log,
    targets: Mapping[str, TargetPolicy],
    plans: Mapping[str, Plan],
    *,
    champion: str | Mapping[str, str] | None = None,
    greedy: str | None = None,
    reward_models: Sequence["Policy"] = (),
    logged_reward: Column | None = None,
    expected_rewards: Mapping[str, Column] = {},
    group_ratios: Mapping[str, Column] = {},
    group: Column | None = None,
    segments: Sequence[Sequence[str]] = (),
    logger: KnownLogger | None = None,
    double_precision: bool = True,
) -> list[Cell]:
    """Return the statistics of each target policy that has a plan, from one scan of the log.

    Args:
        log: A validated log.
        targets: The policies, by name, with any that the plans only compare with.
        plans: What to sum for each policy.
        champion: The target that the plans compare with. A mapping gives each plan its own.
        greedy: The target that the plans use as the greedy policy.
        reward_models: Reward models to score here. The next two arguments give predictions as columns instead.
        logged_reward: The predicted reward of the logged action.
        expected_rewards: The predicted reward under each target.
        group_ratios: Each target's importance weight over groups of actions.
        group: A column whose values get separate cells, such as the table partition.
        segments: For each way to divide the rows, the names of its columns.
        logger: The logging policy, which plans with control variates need.
        double_precision: Whether models are scored in double precision.
    """
    log = log.for_weights()
    logger = logger or KnownLogger()
    is_stretched = log.actions.stretch() is not None
    is_exploded = "place_on_page" in log.frame.columns
    assert not any(breaks_weight_floor(log, plan) for plan in plans.values())
    # A target's columns end in its index, as in `ratio0`.
    indices = {name: index for index, name in enumerate(targets)}
    given = {name: target for name, target in targets.items() if isinstance(target, ColumnPolicy)}
    champions = dict.fromkeys(plans, champion) if isinstance(champion, str) else champion or {}

    # These are computed before scoring, which drops the columns that they are made from.
    carried = {f"ratio{indices[name]}": target.ratio for name, target in given.items()}
    carried |= {f"expected{indices[name]}": column for name, column in expected_rewards.items() if name in indices}
    if logged_reward is not None:
        carried["logged_reward"] = logged_reward
    if group is not None:
        carried["group"] = group
    for name, target in given.items():
        carried |= _use_columns(log, target, indices[name])
    if log.costs and log.costs.column:
        carried["row_cost"] = F.col("row_cost")
    carried |= {f"grouped{indices[name]}": column for name, column in group_ratios.items() if name in indices}
    if is_exploded:
        carried |= {name: F.col(name) for name in ("place_on_page", "stretch")}
    lists = ProbabilityLists(log, logger, targets, plans, champions)
    table_keys = _table_keys(log, plans)
    carried |= lists.from_columns | {f"key_{name}": column for name, column in table_keys.items()}

    frame = with_columns(log.frame, carried)
    if len(given) < len(targets) or reward_models or lists.loggers:
        keep = list(dict.fromkeys([*carried, *_aggregated_columns(log, segments)]))
        frame = _score_models(frame, log, targets, plans, champions, reward_models, keep, lists, double_precision)
    # `aggregate` computes a Column object once, however many policies have it. Hence these two, and the caches.
    columns = {name: F.col(name) for name in frame.columns}
    propensity = F.exp("log_propensity")

    def stretched(value: Column, centre: Column) -> Column:
        """Scale a slot's value about `centre`, from the slot's share of a page's one reward to the whole page's."""
        return centre + (value - centre) * F.col("stretch") if is_stretched else value

    @cache
    def ratio(name: str) -> Column:
        if name in given:
            return stretched(F.col(f"ratio{indices[name]}"), F.lit(1.0))
        return stretched(ratio_from_log_probability(F.col(f"log_probability{indices[name]}")), F.lit(1.0))

    @cache
    def expected_reward(name: str) -> Column | None:
        prediction = columns.get(f"expected{indices[name]}")
        if prediction is None or name in expected_rewards:
            return prediction
        return stretched(prediction, F.col("logged_reward"))

    def cost(name: str) -> Column | None:
        by_action = columns.get(f"cost{indices[name]}")
        if "row_cost" not in carried:
            return by_action
        by_row = ratio(name) * F.col("row_cost")
        return by_row if by_action is None else by_action + by_row

    def subject(name: str, plan: Plan) -> Subject:
        distance = columns.get(f"distance{indices[name]}")
        rows = Rows(
            ratio=ratio(name),
            rewards=log.rewards[: len(plan.outcomes)],
            weight=F.col("weight") if log.settings.weight else None,
            champion_ratio=ratio(champions[name]) if name in champions else None,
            cost=cost(name),
            shares=tuple(F.col(f"share{indices[name]}_{place}") for place in range(len(plan.max_shares))),
            distance=None if distance is None else stretched(distance, F.lit(0.0)),
            group_ratio=columns.get(f"grouped{indices[name]}"),
            expected_reward=expected_reward(name),
            logged_reward=columns.get("logged_reward"),
            greedy_ratio=greedy and ratio(greedy),
            greedy_expected_reward=greedy and expected_reward(greedy),
            propensity=propensity if plan.action_cells else None,
        )
        return Subject(plan, replace(rows, **lists.fields_for(name, plan)))

    return aggregate(
        frame,
        {name: subject(name, plan) for name, plan in plans.items()},
        unit=F.col("unit") if log.settings.unit else None,
        group=None if group is None else F.col("group"),
        segments=[{name: _segment_key(log, name) for name in names} for names in segments],
        tables={name: F.col(f"key_{name}") for name in table_keys},
        starts_a_row=F.col("place_on_page") == 0 if is_exploded else None,
    )


def _aggregated_columns(log: Log, segments: Sequence[Sequence[str]]) -> list[str]:
    """Return the log's own columns that the aggregation reads."""
    outcomes = [f"outcome{index}" for index in range(len(log.outcomes))]
    segment_columns = [log.table.alias(name) for names in segments for name in names]
    return [*log.roles_among("unit", "weight"), *outcomes, *segment_columns, "log_propensity"]


def breaks_weight_floor(log: Log, plan: Plan) -> bool:
    """Return whether an importance weight on this log may fall below the floor that the plan was frozen with."""
    return 1 - (log.actions.stretch() or 1.0) < plan.comparisons[0].least_weight


def _table_keys(log: Log, plans: Mapping[str, Plan]) -> dict[str, Column]:
    """Return the key of each table of sums that some plan needs: by betting bucket, by day, and by day and action."""
    keys = {BUCKET: betting_bucket(log)} if any(plan.betting == "aimed" for plan in plans.values()) else {}
    if any(plan.by_day for plan in plans.values()):
        keys[DAY] = F.floor(F.col("time") / DAY_SECONDS)
    if cells := max(plan.action_cells for plan in plans.values()):
        action, _ = log.actions.repeat_test()
        keys[DAY_ACTION] = keys[DAY] * CELLS_PER_DAY + F.pmod(F.xxhash64(action), F.lit(cells))
    return keys


def has_exact_use(target: TargetPolicy) -> bool:
    """Return whether a policy's cost by action and its shares can be computed in each row, with no need of IPS."""
    return not isinstance(target, ColumnPolicy) or (target.distribution is not None and target.ids is not None)


def _use_columns(log: Log, target: ColumnPolicy, index: int) -> dict[str, Column]:
    """Return the policy's cost by action, and its probability of each limited action, named as scoring names them.

    They are exact if its whole distribution is known, and else weighted by IPS.
    """
    if log.costs is None:
        return {}
    costs = log.costs.by_action
    ids = target.ids or ()

    def mean_of(values: Mapping[str, float], logged: Column) -> Column:
        if target.distribution is None or target.ids is None:
            return target.ratio * logged
        listed = F.lit([values.get(action, 0.0) for action in ids])
        parts = F.zip_with(target.distribution, listed, lambda probability, value: probability * value)
        return F.aggregate(parts, F.lit(0.0), lambda total, part: total + part)

    columns = {
        f"share{index}_{place}": mean_of({action: 1.0}, (F.col("action") == action).cast("double"))
        for place, action in enumerate(log.costs.max_share)
    }
    if costs:
        if unpriced := [action for action in ids if action not in costs]:
            raise ConfigError(f"costs.by_action lacks {unpriced[0]!r}, which a policy may choose.")
        columns[f"cost{index}"] = mean_of(costs, F.col("cost"))
    return columns


def _segment_key(log: Log, name: str) -> Column:
    """Return a column's values as the keys of segments.

    A time becomes text, since Python would receive it in the driver's own zone, where two instants can read alike.
    """
    column = log.table.column(name)
    return column.cast("string") if shape_of(log.table.type_of(name)) == "time" else column


def _needs_scored_distance(plan: Plan) -> bool:
    """Return whether scoring must give a policy's distance from its champion.

    With a control variate, the distance comes from the same lists as the control's means.
    """
    comparisons = [comparison for comparison in plan.comparisons if "distance" in comparison.forms]
    return bool(comparisons) and not any(comparison.control for comparison in comparisons)


def _score_models(
    frame: DataFrame,
    log: Log,
    targets: Mapping[str, TargetPolicy],
    plans: Mapping[str, Plan],
    champions: Mapping[str, str],
    reward_models: Sequence["Policy"],
    keep: list[str],
    lists: ProbabilityLists,
    double_precision: bool,
) -> DataFrame:
    """Run the models on every row, and return their scores beside the columns in `keep`."""
    # Imported here, so that evaluating columns never loads torch.
    from crm_spark.policy.storage import PolicyFiles, to_files
    from crm_spark.spark.scoring import ListedProbabilities, Scoring, UniformProbability, score

    scored: dict[int, PolicyFiles | UniformProbability | ListedProbabilities] = {}
    needs_distance = [name for name, plan in plans.items() if _needs_scored_distance(plan)]
    for index, target in enumerate(targets.values()):
        column = f"spread{index}"
        if not isinstance(target, ColumnPolicy):
            scored[index] = to_files(target)
        elif reward_models and target.uniform is not None:
            frame = frame.withColumn(column, target.uniform)
            scored[index] = UniformProbability(column)
        elif (reward_models or needs_distance) and target.distribution is not None:
            frame = frame.withColumn(column, target.distribution)
            scored[index] = ListedProbabilities(column, target.ids)
    names = list(targets)
    scored |= {len(names) + index: to_files(model) for index, model in enumerate(lists.loggers)}
    target_models = [target for target in targets.values() if not isinstance(target, ColumnPolicy)]
    scoring = Scoring(
        scored,
        logged_inputs(log, [*target_models, *reward_models, *lists.loggers]),
        [to_files(model) for model in reward_models],
        distances={names.index(name): names.index(champions[name]) for name in needs_distance},
        costs=log.costs.by_action if log.costs else None,
        shares=list(log.costs.max_share) if log.costs else (),
        lists=lists.from_models,
        double_precision=double_precision,
    )
    return score(frame, scoring, keep)
