"""The networks, as graphs. Each gives the actions' outputs, and the level that they share."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crm_spark.policy.candidates import TwoTowers
from crm_spark.policy.continuous import Curve, curve_shapes
from crm_spark.policy.distributions import OneOfMany
from crm_spark.policy.effects import LEAST_VARIANCE_SHARE, SOFT_EDGE
from crm_spark.policy.network import Perceptron
from crm_spark.policy.spec import Spec

from .columns import Rows
from .graph import Value
from .offers import Offer

Arrays = Mapping[str, NDArray[Any]]  # one member's weights
Outputs = tuple[Value, Value]


def _embedded(table: NDArray[Any], rows: Rows) -> Value:
    graph = rows.dense.graph
    slots, amounts = (graph.joined(part) for part in zip(*rows.bags, strict=True))
    return (graph.rows_of(table, slots) * amounts.widened()).total(1, keep=False)


def _tower(name: str, weights: Arrays, rows: Rows) -> Value:
    layers = sum(key.startswith(f"{name}.") and key.endswith(".bias") for key in weights)
    values, embedded = rows.dense, _embedded(weights[f"{name}.table"], rows) if rows.bags else None
    if embedded and layers > 1:
        values = values.graph.joined([values, embedded])
    for layer in range(layers):
        values = values.then("Max", 0.0) if layer else values
        values = values @ weights[f"{name}.{layer}.weight"] + weights[f"{name}.{layer}.bias"]
    return values + embedded if embedded and layers == 1 else values


def _split(outputs: Value) -> Outputs:
    return outputs.part(0, -1), outputs.part(-1)


def _perceptron(spec: Spec, weights: Arrays, rows: Rows, offer: Offer) -> Outputs:
    return _split(_tower("context", weights, rows))


def _curve(spec: Spec, weights: Arrays, rows: Rows, offer: Offer) -> Outputs:
    heights, level = _perceptron(spec, weights, rows, offer)
    return heights @ curve_shapes(len(spec.actions.ids)).numpy(), level


def _two_towers(spec: Spec, weights: Arrays, rows: Rows, offer: Offer) -> Outputs:
    assert offer.items is not None and offer.shape is not None
    size = spec.embedding_size
    taste, level = _perceptron(spec, weights, rows, offer)
    traits, merit = _split(_tower("item", weights, offer.items))
    agreement = taste.widened(1) @ traits.shaped(*offer.shape, size).then("Transpose", perm=[0, 2, 1])
    return agreement.then("Squeeze", [1]) / math.sqrt(size) + merit.shaped(*offer.shape), level


def _trees(weights: Arrays, inputs: Value, actions: int) -> Value:
    graph, (trees, nodes) = inputs.graph, weights["trees.columns"].shape
    at, roots = (inputs.part(0, 1) > math.inf).to("int64") * np.zeros(trees, np.int64), np.arange(trees) * nodes
    columns, thresholds = (graph.constant(weights[f"trees.{part}"].ravel()) for part in ("columns", "thresholds"))
    for _ in range(nodes.bit_length()):
        node = at + roots
        value = inputs.then("GatherElements", columns.then("Gather", node), axis=1)
        at = at * 2 + 1 + (value > thresholds.then("Gather", node)).to("int64")
    leaves = graph.rows_of(weights["trees.leaves"].ravel(), at + (np.arange(trees) * (nodes + 1) - nodes))
    return leaves @ np.eye(actions, dtype=np.float32)[weights["trees.actions"]]


def _soft_log(value: Value, edge: Value) -> Value:
    return value.then("Max", edge).then("Log") + (value - edge).then("Min", 0.0) / edge


def sigmoid(value: Value) -> Value:
    return value.graph.constant(1.0) / (value.then("Neg").then("Exp") + 1.0)


def effects(spec: Spec, weights: Arrays, rows: Rows, offer: Offer) -> Outputs:
    graph, (columns, bins, width) = rows.dense.graph, weights["steps"].shape
    below = (rows.dense.widened() > weights["buffer.edges"]).to("double").total(2, keep=False)
    places = below.to("int64") + np.arange(columns) * bins
    sums = graph.rows_of(weights["steps"].reshape(-1, width), places).total(1, keep=False) + weights["bias"]
    each, level = _split(sums + _embedded(weights["context.table"], rows) if rows.bags else sums)
    level = level.clip(-20, 15)
    if "trees.leaves" in weights:
        each += _trees(weights, graph.joined([rows.dense, level]), width - 1)
    if "buffer.curves" in weights:
        each @= weights["buffer.curves"]
    base, usual, model = sigmoid(level), max(spec.reward_mean * (1 - spec.reward_mean), 1e-12), OneOfMany(spec)
    unit = ((base * (1.0 - base) / usual + LEAST_VARIANCE_SHARE) / (1 + LEAST_VARIANCE_SHARE)).then("Sqrt")
    reward = base + weights["buffer.means"] + unit * each
    logits = _soft_log(reward, base * SOFT_EDGE) - _soft_log(1.0 - reward, sigmoid(level.then("Neg")) * SOFT_EDGE)
    return (logits - level) / model.gain, (level - model.usual_logit) / model.gain


NETWORKS: dict[object, Callable[[Spec, Arrays, Rows, Offer], Outputs]] = {
    Perceptron: _perceptron,
    Curve: _curve,
    TwoTowers: _two_towers,
}
