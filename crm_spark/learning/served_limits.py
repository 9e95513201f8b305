"""Keeping the limits where no price was found for them: in a constant policy, in exploring, and for new actions."""

from dataclasses import replace

import numpy as np

from crm_spark.config.costs import Costs
from crm_spark.policy.actions.draws import Floats
from crm_spark.policy.policy import Policy

from .action_limits import NEW_ACTIONS_BUDGET, ROUNDING, ActionLimits, by_position

# Under a budget, actions that a model has never seen get this much of the probability at most.
MOST_FOR_NEW_UNDER_BUDGET = 0.02
BISECTIONS = 40


def within_limits(policy: Policy, costs: Costs | None, exploration: float = 0.0, is_auto: bool = False) -> Policy:
    """Return a policy that was given in the config, with this even share, and cut to the limits if it is a constant.

    A constant that uses too much is mixed with the safest actions. With `is_auto`, it explores less if the limits need
    that. No log is read, so a column of costs does not count.
    """
    if not (costs and costs.has_limits):
        return policy.with_exploration(exploration)
    actions = policy.spec.actions
    limits = ActionLimits.of(costs, actions.ids)

    def use_of(mix: Floats) -> Floats:
        return _use_in_worst_row(limits, mix) if actions.offered_column else limits.use_of(mix)

    even_use = use_of(limits.even)
    if is_auto:
        exploration = limits.affordable_exploration(exploration, even_use)
    limits.require_room(exploration)
    policy = policy.with_exploration(exploration)
    chooser = policy.spec.chooser
    if not (chooser and chooser.shares):
        return policy

    allowed = limits.allowed - exploration * even_use + ROUNDING
    if costs.budget and _of_new_actions(policy, costs.by_action).any():  # they get a share too
        allowed[0] -= NEW_ACTIONS_BUDGET * costs.budget

    def mix_at(kept: float) -> Floats:
        return np.asarray(kept * np.array(chooser.shares) + (1 - kept) * limits.safest)

    def fits(kept: float) -> bool:
        return bool(((1 - exploration) * use_of(mix_at(kept)) <= allowed).all())

    if fits(1.0):
        return policy
    low, high = 0.0, 1.0
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    cut = chooser.model_copy(update={"shares": tuple(mix_at(low).tolist())})
    return replace(policy, spec=policy.spec.model_copy(update={"chooser": cut}))


def _use_in_worst_row(limits: ActionLimits, mix: Floats) -> Floats:
    """Return the most that a mix uses of each limit in any row that is eligible for one of its safest actions."""
    safe = np.flatnonzero(limits.safest * mix)
    if not len(safe):
        return np.asarray(limits.uses[:, mix > 0].max(1))
    rarest = safe[mix[safe].argmin()]
    worst = []
    for use in limits.uses:
        # The worst list has the rarest safe action, and some of those that use the most.
        order = np.argsort(-use, kind="stable")
        order = np.append(rarest, order[order != rarest])
        worst.append((np.cumsum(mix[order] * use[order]) / np.cumsum(mix[order])).max())
    return np.array(worst)


def most_for_new_actions(policy: Policy, costs: Costs | None) -> float:
    """Return the probability that the actions which a policy lacks may have together, so that the limits are kept."""
    if costs is None:
        return 1.0
    most = float(_of_new_actions(policy, costs.max_share).min(initial=1.0))
    if costs.budget is None:
        return most
    most = min(most, MOST_FOR_NEW_UNDER_BUDGET)
    dearest = _of_new_actions(policy, costs.by_action).max(initial=0.0) + (costs.range[1] if costs.range else 0.0)
    reserve = NEW_ACTIONS_BUDGET * costs.budget
    return min(most, float(reserve / dearest)) if dearest else most


def _of_new_actions(policy: Policy, values: dict[str, float]) -> Floats:
    """Return the values of the actions that the policy lacks."""
    is_known = by_position(list(values), dict.fromkeys(policy.spec.actions.ids, 1.0), 0.0) > 0
    return np.array(list(values.values()), float)[~is_known]
