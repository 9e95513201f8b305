"""Comparing a graph with its policy on made-up rows, before anyone is given it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.random import Generator

from crm_spark.errors import CrmSparkError
from crm_spark.policy.policy import ELIGIBLE, Policy
from crm_spark.policy.serving.requests import as_frame
from crm_spark.policy.serving.server import predict
from crm_spark.policy.spec import Feature

from .model import Exported

TOLERANCE = 1e-5
ROWS = 200
MOST_CELLS = 1 << 16  # rows × actions
MISSING_SHARE = 0.1


def _random_subset(ids: Sequence[str], random: Generator, most: int = 5) -> list[str]:
    size = random.integers(1, min(most, len(ids)) + 1)
    return [ids[position] for position in random.choice(len(ids), size, replace=False)]


def _random_numbers(feature: Feature, random: Generator) -> Any:
    """Draw numbers about the feature's centres, a third of the time with ten times their usual spread."""
    return random.normal(feature.centres, np.multiply(feature.scales, random.choice([1, 1, 10]))).tolist()


def _random_sparse(feature: Feature, random: Generator) -> Any:
    indices = np.unique(random.integers(feature.width, size=5))
    return {"indices": indices.tolist(), "values": random.normal(0, feature.scales[0], len(indices)).tolist()}


def _random_named(feature: Feature, random: Generator) -> Any:
    names = _random_subset(feature.vocabulary or ["new"], random)
    return {"names": names, "values": random.normal(size=len(names)).tolist()}


RANDOM_VALUE: dict[str, Callable[[Feature, Generator], Any]] = {
    "number": lambda feature, random: _random_numbers(feature, random)[0],
    "list": _random_numbers,
    "category": lambda feature, random: _random_subset(feature.vocabulary or ["new"], random)[0],
    "sparse": _random_sparse,
    "named": _random_named,
}


def _random_values(features: Sequence[Feature], random: Generator) -> dict[str, Any]:
    return {
        feature.name: None if random.random() < MISSING_SHARE else RANDOM_VALUE[feature.kind](feature, random)
        for feature in features
    }


def _known_ids(policy: Policy) -> Sequence[str]:
    """Return ids that a row could offer: the fixed set, the item table's, those that training saw, or any three."""
    actions = policy.spec.actions
    if actions.ids:
        return actions.ids
    if policy.items:
        return list(policy.items[actions.id_field].to_pylist())
    for feature in actions.item_inputs.features:
        if feature.name == actions.id_field and feature.vocabulary:
            return feature.vocabulary
    return ["0", "1", "2"]


def made_up_rows(policy: Policy, eligible: bool) -> list[dict[str, Any]]:
    """Return raw rows that the policy can decide, the same at every call. `eligible` gives each row such a list."""
    actions = policy.spec.actions
    random = np.random.default_rng(0)
    row_count = max(2, min(ROWS, MOST_CELLS // max(1, len(actions.ids))))
    rows = [_random_values(policy.spec.features, random) for _ in range(row_count)]
    if not (actions.offered_column or eligible):
        return rows
    ids = _known_ids(policy)
    in_table = [] if policy.items is None else policy.items.column_names
    sent = [feature for feature in actions.item_inputs.features if feature.name not in (*in_table, actions.id_field)]
    for row in rows:
        listed: list[Any] = _random_subset(ids, random)
        if not actions.ids:
            listed = [{actions.id_field: candidate} | _random_values(sent, random) for candidate in listed]
        row[actions.offered_column or ELIGIBLE] = listed
    return rows


def largest_difference(policy: Policy, exported: Exported, rows: Sequence[dict[str, Any]]) -> float:
    """Return the largest difference between a probability that the graph gives and the policy's own."""
    # A graph has an input for each nested field, under its dotted name.
    flat = replace(policy, spec=policy.spec.without_derivations)
    served = predict(flat.in_double_precision(), as_frame(flat.spec, rows))["probabilities"]
    # Twice, since the runtime lays its memory out anew after a shape's first call.
    from_graph = np.array([exported.run(rows)["probabilities"] for _ in range(2)])
    expected = np.array([np.pad(row, (0, from_graph.shape[2] - len(row))) for row in served])
    return float(np.abs(from_graph - expected).max())


def check_graph(policy: Policy, exported: Exported, eligible: bool) -> float:
    """Return the `largest_difference` on made-up rows. Raise if it exceeds `TOLERANCE`."""
    difference = largest_difference(policy, exported, made_up_rows(policy, eligible))
    if not difference <= TOLERANCE:
        raise CrmSparkError(
            f"The graph's probabilities differ from the model's by {difference:.2g}, so it was not written. That is a "
            "fault in crm_spark or ONNX Runtime. Serve the MLflow model meanwhile."
        )
    return difference
