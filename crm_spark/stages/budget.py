"""Holding policies to a budget, by a price that is found on a sample of the select fold."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import torch

from crm_spark.config.costs import Costs
from crm_spark.errors import ConfigError
from crm_spark.learning.budget_price import Charges, Spending, costs_of
from crm_spark.logs.log import Log
from crm_spark.policy.policy import Policy
from crm_spark.spark.arrow import raw_columns, slice_batches

from .select_sample import on_select_sample

PRICED_ROWS, CURVE_ROWS = 200_000, 20_000
CURVE_POINTS = 8


def require_room(costs: Costs | None, policy: Policy) -> None:
    """Refuse a budget that even the cheapest action would break, given the policy's exploration."""
    if costs is None or costs.budget is None:
        return
    by_action = np.array(costs_of(policy.spec, costs.by_action))
    exploration = policy.spec.exploration
    least = (1 - exploration) * by_action.min() + exploration * by_action.mean()
    if least >= costs.budget:
        raise ConfigError(f"A decision costs at least {least:.4g}. Raise costs.budget, or lower policy.exploration.")


def within_budget(log: Log, policies: Sequence[Policy], gate_units: int) -> list[Policy]:
    """Return the policies with the charges that keep the budget, by a margin that so many units can certify."""
    costs = log.costs
    if not (policies and costs and costs.budget) or costs.budget >= max(costs.by_action.values()):
        return list(policies)
    budget = costs.budget

    def find_charges(policy: Policy, sample: pa.RecordBatch, inputs: Mapping[str, str]) -> Charges:
        return _spending(costs, policy, sample, inputs).charges_within(budget, gate_units)

    each = on_select_sample(log, policies, PRICED_ROWS, find_charges) or []
    return [replace(policy, charges=tuple(charges)) for policy, charges in zip(policies, each, strict=True)]


def along_the_curve(log: Log, reward_model: Policy | None) -> list[Policy]:
    """Return the reward model's policy at several levels of spending, from the least to what it would choose."""
    costs = log.costs
    if reward_model is None or costs is None:
        return []

    def find_charges(policy: Policy, sample: pa.RecordBatch, inputs: Mapping[str, str]) -> list[Charges]:
        return _spending(costs, policy, sample, inputs).charges_along_curve(CURVE_POINTS)

    (levels,) = on_select_sample(log, [reward_model], CURVE_ROWS, find_charges) or [[]]
    return [replace(reward_model, charges=tuple(charges)) for charges in levels]


def _spending(costs: Costs, policy: Policy, sample: pa.RecordBatch, inputs: Mapping[str, str]) -> Spending:
    parts = [
        policy.forward_raw_columns(raw_columns(rows, inputs), len(rows))[:2]
        for rows in slice_batches([sample], [policy], inputs)
    ]
    return Spending(policy, parts, torch.tensor(sample["weight"].to_numpy()), costs.by_action)
