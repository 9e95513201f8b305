"""Studying policies on a sample of the select fold: the prices that keep a budget, and what a policy does."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from pyspark.sql import functions as F

from crm_spark.cluster.arrow import raw_columns, slices
from crm_spark.cluster.samples import on_sample
from crm_spark.config.logs import Costs
from crm_spark.errors import ConfigError
from crm_spark.estimation.decision import Explanation
from crm_spark.learning.budget import Spending, costs_of
from crm_spark.logs.encoding import row_order
from crm_spark.logs.roles import Log
from crm_spark.logs.split import in_fold
from crm_spark.policy.policy import Policy
from crm_spark.policy.storage import from_files, to_files

from .measure import model_inputs

SAMPLE_NUMBERS = 20_000_000
PRICED_ROWS, EXPLAINED_ROWS = 200_000, 20_000
CURVE_POINTS = 8


def _study(
    log: Log, policies: Sequence[Policy], rows: int, work: Callable[[Policy, pa.RecordBatch, Mapping[str, str]], Any]
) -> list[Any] | None:
    files, inputs, spec = [to_files(policy) for policy in policies], model_inputs(log, policies), policies[0].spec
    width = spec.inputs.dense_width + len(spec.actions.ids) + (1000 if spec.actions.item_inputs.features else 0)
    width *= len(spec.actions.page.slots) if spec.actions.page else 1
    columns = [*map(F.col, dict.fromkeys(inputs.values())), log.row_weight.alias("weight")]

    def each(sample: pa.RecordBatch) -> list[Any]:
        return [work(from_files(one), sample, inputs) for one in files]

    found: list[Any] | None = on_sample(
        in_fold(log, "select").frame, row_order(log), min(rows, SAMPLE_NUMBERS // width), columns, each
    )
    return found


def _spending(costs: Costs, policy: Policy, sample: pa.RecordBatch, inputs: Mapping[str, str]) -> Spending:
    parts = [policy.consider(raw_columns(rows, inputs), len(rows))[:2] for rows in slices([sample], [policy], inputs)]
    return Spending(policy, parts, torch.tensor(sample["weight"].to_numpy()), costs.by_action)


def require_room(costs: Costs | None, policy: Policy) -> None:
    if costs and costs.budget is not None:
        each, exploration = np.array(costs_of(policy.spec, costs.by_action)), policy.spec.exploration
        if (least := (1 - exploration) * each.min() + exploration * each.mean()) >= costs.budget:
            raise ConfigError(
                f"A decision costs at least {least:.4g}. Raise costs.budget, or lower policy.exploration."
            )


def within_budget(log: Log, policies: Sequence[Policy], gate_units: int) -> list[Policy]:
    """With a margin, so that the gate can certify the budget on so many units."""
    if not (policies and (costs := log.costs) and (budget := costs.budget) and budget < max(costs.by_action.values())):
        return list(policies)
    found = _study(log, policies, PRICED_ROWS, lambda *given: _spending(costs, *given).within(budget, gate_units))
    return [replace(policy, charges=tuple(charges)) for policy, charges in zip(policies, found or (), strict=True)]


def along_the_curve(log: Log, reward_model: Policy | None) -> list[Policy]:
    if reward_model is None or (costs := log.costs) is None:
        return []
    found = _study(log, [reward_model], EXPLAINED_ROWS, lambda *given: _spending(costs, *given).levels(CURVE_POINTS))
    return [replace(reward_model, charges=tuple(charges)) for charges in (found[0] if found else ())]


def explanation_of(log: Log, policy: Policy) -> Explanation | None:
    def work(policy: Policy, sample: pa.RecordBatch, inputs: Mapping[str, str]) -> Any:
        from crm_spark.learning.explanation import explain  # only the task needs scikit-learn

        space = policy.encoder.space

        def decide(columns: Mapping[str, pa.Array], rows: int) -> tuple[pa.Array, Any]:
            batch, outputs, offered = policy.consider(columns, rows)
            ids, shares = space.for_a_reader(offered, policy.probabilities(batch, outputs))
            return ids, shares.numpy()

        features = [name for name in inputs if name != policy.spec.actions.offered_column]
        return explain(
            decide, raw_columns(sample, inputs), sample["weight"].to_numpy(), features, space.has_one_choice
        ).model_dump()

    found = _study(log, [policy], EXPLAINED_ROWS, work)
    return Explanation.model_validate(found[0]) if found else None
