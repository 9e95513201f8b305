"""The trained networks as plain arithmetic. Each gives the actions' outputs, and the level that they share."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from .arithmetic import Arithmetic, Array, Encoding, Situation
from .candidates import TwoTowers
from .continuous import Curve, curve_shapes
from .distributions import OneOfMany
from .effects import LEAST_VARIANCE_SHARE, SOFT_EDGE
from .network import Perceptron
from .spec import Spec

Arrays = Mapping[str, NDArray[Any]]  # one member's weights
Outputs = tuple[Array, Array]


class Member(Protocol):
    def __call__(self, xp: Arithmetic, given: Situation) -> Outputs: ...


def _embedded(xp: Arithmetic, table: NDArray[Any], rows: Encoding) -> Array:
    return xp.total(xp.rows_of(table, rows.slots) * rows.amounts[..., None], 1)


class _Tower:
    def __init__(self, name: str, weights: Arrays) -> None:
        count = sum(key.startswith(f"{name}.") and key.endswith(".bias") for key in weights)
        *self._hidden, self._last = [(weights[f"{name}.{n}.weight"], weights[f"{name}.{n}.bias"]) for n in range(count)]
        self._table = weights.get(f"{name}.table")

    def __call__(self, xp: Arithmetic, rows: Encoding) -> Outputs:
        values, embedded = rows.dense, None if self._table is None else _embedded(xp, self._table, rows)
        if embedded is not None and self._hidden:
            values, embedded = xp.joined([values, embedded]), None
        for weight, bias in self._hidden:
            values = xp.maximum(values @ weight + bias, 0.0)
        values = values @ self._last[0] + self._last[1]
        values = values if embedded is None else values + embedded
        return values[..., :-1], values[..., -1:]


class _Perceptron:
    def __init__(self, spec: Spec, weights: Arrays) -> None:
        self._tower = _Tower("context", weights)

    def __call__(self, xp: Arithmetic, given: Situation) -> Outputs:
        return self._tower(xp, given.context)


class _Curve:
    def __init__(self, spec: Spec, weights: Arrays) -> None:
        self._tower, self._shapes = _Tower("context", weights), curve_shapes(len(spec.actions.ids)).numpy()

    def __call__(self, xp: Arithmetic, given: Situation) -> Outputs:
        heights, level = self._tower(xp, given.context)
        return heights @ self._shapes, level


class _TwoTowers:
    def __init__(self, spec: Spec, weights: Arrays) -> None:
        self._context, self._item, self._size = _Tower("context", weights), _Tower("item", weights), spec.embedding_size

    def __call__(self, xp: Arithmetic, given: Situation) -> Outputs:
        assert given.items is not None
        (taste, level), (traits, merit) = self._context(xp, given.context), self._item(xp, given.items)
        agreement = xp.total(xp.shaped(traits, *given.shape, self._size) @ taste[..., None], 2)
        return agreement / math.sqrt(self._size) + xp.shaped(merit, *given.shape), level


class _Trees:
    """A node's place counts through all the trees, and `_steps` leads from it to its left child, or to a leaf."""

    def __init__(self, weights: Arrays, actions: int) -> None:
        trees, nodes = weights["trees.columns"].shape
        self._columns, self._thresholds, self._leaves = (
            weights[f"trees.{part}"].ravel() for part in ("columns", "thresholds", "leaves")
        )
        tree, child = np.arange(trees)[:, None], 2 * np.arange(nodes) + 1
        self._steps = np.where(child < nodes, tree * nodes + child, tree * (nodes + 1) + child - nodes).ravel()
        self._roots, self._depth = tree.T * nodes, nodes.bit_length()
        self._owners = np.eye(actions, dtype=self._leaves.dtype)[weights["trees.actions"]]

    def __call__(self, xp: Arithmetic, inputs: Array) -> Array:
        at = xp.cast(inputs[..., :1] > math.inf, "int64") + self._roots  # once for each row
        for _ in range(self._depth):
            goes_right = xp.in_each_row(inputs, xp.rows_of(self._columns, at)) > xp.rows_of(self._thresholds, at)
            at = xp.rows_of(self._steps, at) + xp.cast(goes_right, "int64")
        return xp.rows_of(self._leaves, at) @ self._owners


def _soft_log(xp: Arithmetic, value: Array, edge: Array) -> Array:
    return xp.log(xp.maximum(value, edge)) + xp.minimum(value - edge, 0.0) / edge


class Effects:
    def __init__(self, spec: Spec, weights: Arrays) -> None:
        columns, bins, width = weights["steps"].shape
        self._weights, self._model = weights, OneOfMany(spec)
        self._steps, self._firsts = weights["steps"].reshape(-1, width), np.arange(columns) * bins
        self._trees = _Trees(weights, width - 1) if "trees.leaves" in weights else None
        self._usual = max(spec.reward_mean * (1 - spec.reward_mean), 1e-12)

    def __call__(self, xp: Arithmetic, given: Situation) -> Outputs:
        weights, rows = self._weights, given.context
        places = xp.total(xp.cast(rows.dense[..., None] > weights["buffer.edges"], "int64"), 2) + self._firsts
        sums = xp.total(xp.rows_of(self._steps, places), 1) + weights["bias"]
        sums = sums if rows.slots is None else sums + _embedded(xp, weights["context.table"], rows)
        each, level = sums[..., :-1], xp.minimum(xp.maximum(sums[..., -1:], -20.0), 15.0)
        if self._trees is not None:
            each = each + self._trees(xp, xp.joined([rows.dense, level]))
        if "buffer.curves" in weights:
            each = each @ weights["buffer.curves"]
        base, rest = xp.sigmoid(level), xp.sigmoid(0.0 - level)
        unit = xp.sqrt((base * rest / self._usual + LEAST_VARIANCE_SHARE) / (1 + LEAST_VARIANCE_SHARE))
        reward = base + weights["buffer.means"] + unit * each
        logits = _soft_log(xp, reward, base * SOFT_EDGE) - _soft_log(xp, 1.0 - reward, rest * SOFT_EDGE)
        return (logits - level) / self._model.gain, (level - self._model.usual_logit) / self._model.gain


# By the network that trained it.
MEMBERS: dict[object, Callable[[Spec, Arrays], Member]] = {
    Perceptron: _Perceptron,
    Curve: _Curve,
    TwoTowers: _TwoTowers,
}
