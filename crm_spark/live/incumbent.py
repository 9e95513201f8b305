"""The policy that is served where no champion is: `gate.incumbent` if it can be served, and else an even draw."""

import re
from collections.abc import Callable, Collection
from itertools import compress

import pyarrow as pa

from crm_spark.config import Config
from crm_spark.config.costs import Costs
from crm_spark.errors import ConfigError
from crm_spark.policy.actions.kinds import KINDS
from crm_spark.policy.encoding.vocabulary import Vocabulary
from crm_spark.policy.external.building import constant_policy
from crm_spark.policy.policy import Policy
from crm_spark.policy.spec import Actions, IdType, PolicyError

# Returns the distinct ids in the contexts' lists of actions, and whether those hold text.
OfferedIds = Callable[[], tuple[list[str], bool]]
# Returns a rule or a foreign model as a policy over these actions.
BuildWritten = Callable[[Actions], Policy]

ID_PATTERNS: dict[IdType, str] = {"int64": r"0|-?[1-9]\d{0,17}", "bool": "true|false"}


def incumbent_policy(
    config: Config, example: Policy | None, offered_ids: OfferedIds, build_written: BuildWritten
) -> tuple[Policy, bool]:
    """Return the incumbent as a policy, and whether it is an even draw. `example` is any registered policy.

    Under a budget, the cheapest action stands in for a missing incumbent, since an even draw may cost too much.
    """
    if example and not KINDS[example.spec.actions.kind].is_fixed_set:
        return example.with_exploration(1.0), True
    incumbent = config.gate.incumbent
    shares = incumbent.shares if incumbent else {}
    if not incumbent and config.costs and config.costs.budget:
        shares = {_cheapest_action(config.costs): 1.0}
    actions = _with_ids(example.spec.actions, shares) if example else _first_actions(config, list(shares), offered_ids)
    if incumbent and (incumbent.rule or incumbent.model):
        return build_written(actions), False
    try:
        return constant_policy(actions, shares or dict.fromkeys(actions.ids, 1 / len(actions.ids))), not shares
    except PolicyError as error:
        raise ConfigError(f"gate.incumbent: {error}") from None


def _cheapest_action(costs: Costs) -> str:
    """Return the action that costs the least, or raise if only a column of costs could tell."""
    least = min(costs.by_action.values(), default=0.0)
    cheapest = [action for action, cost in costs.by_action.items() if cost == least]
    if costs.column and len(cheapest) != 1:
        raise ConfigError(
            "Under a budget on costs.column, the config does not show which action is the cheapest. Name one that "
            "keeps the budget, as in `gate.incumbent: {constant: none}`."
        )
    return cheapest[0]


def holds_out_the_incumbent(config: Config) -> bool:
    """Return whether the holdout keeps `gate.incumbent`, and not some policy that stands in for it."""
    incumbent = config.gate.incumbent
    return incumbent is not None and (KINDS[config.logs.action.kind].is_fixed_set or bool(incumbent.uniform))


def _with_ids(actions: Actions, named: Collection[str]) -> Actions:
    """Return a model's actions with any of these that it lacks, since they were launched later or retired long ago."""
    is_known = Vocabulary(actions.ids, "action").positions(pa.array(list(named), pa.string())) >= 0
    return actions.model_copy(update={"ids": (*actions.ids, *compress(named, ~is_known))})


def _first_actions(config: Config, named: list[str], offered_ids: OfferedIds) -> Actions:
    """Return the actions before any model knows them: those that the contexts list, or that the config names."""
    action = config.logs.action
    if not (KINDS[action.kind].is_fixed_set or (action.candidates and not KINDS[action.kind].item_kinds)):
        raise ConfigError(f"With `kind: {action.kind}`, the first log must come from your own policy.")
    listed, is_text = offered_ids()
    ids = sorted({*listed, *named, *(config.costs.by_action if config.costs else ())})
    if len(ids) < 2:
        raise ConfigError(
            "No model knows the actions yet. List each context's in the column logs.action.eligible, or name them, as "
            "in `gate.incumbent: {uniform: [a, b, c]}` or `{constant: {a: 1, b: 0}}`."
        )
    fitting = (kind for kind, pattern in ID_PATTERNS.items() if all(re.fullmatch(pattern, one) for one in ids))
    id_type: IdType = "string" if is_text else next(fitting, "string")
    return Actions(
        kind="fixed", ids=tuple(ids), id_type=id_type, offered_column=action.offered, id_field=action.id_field
    )
