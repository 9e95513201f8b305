"""The design of a linear model on plain columns: whether a row lies above each cut, and above each two coarse ones."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.linalg import block_diag

from crm_spark.policy.models.network import Weights
from crm_spark.policy.spec import Spec

from .sample import Floats, Integers

# Where a standardised number is cut. The first set that keeps within `MOST_PRODUCTS` is used.
EDGE_SETS = (
    (-1.9, -1.28, -0.84, -0.52, -0.25, 0.0, 0.25, 0.52, 0.84, 1.28, 1.9),
    (-1.28, -0.52, 0.0, 0.52, 1.28),
    (-0.67, 0.0, 0.67),
)
MOST_PRODUCTS = 600_000  # actions × width², which the moments of each period hold
MOST_PAIRS = 200
# A category of more values than this is in no pair.
PAIRED_VALUES = 6
# Beforehand, a pair of columns is expected to explain this share of what one column does.
PAIR_VARIANCE_SHARE = 0.1


@dataclass(frozen=True)
class Steps:
    """Cuts of the dense inputs. A row's design is a 1, a flag for each cut, and the product of each pair's flags."""

    inputs: Integers
    edges: NDArray[np.float32]
    columns: Integers  # cuts of one number, or of one category's values, share theirs
    pairs: Integers  # pairs × 2 places among the cuts

    @classmethod
    def of(cls, spec: Spec) -> "Steps | None":
        """Return the richest design that is not too wide, or None unless the features are plain columns.

        The numbers must be standardised. A category of too many values to be a dense input has no cut.
        """
        features = spec.inputs.features
        if not all(feature.is_plain and (feature.limit or not feature.is_numeric) for feature in features):
            return None
        options = (cls._cut_at(spec, edges, has_pairs) for has_pairs in (True, False) for edges in EDGE_SETS)
        return next((steps for steps in options if steps._suits(len(spec.actions.ids))), None)

    @classmethod
    def _cut_at(cls, spec: Spec, edges: tuple[float, ...], has_pairs: bool) -> "Steps":
        cuts: list[tuple[int, float, int]] = []
        coarse: list[range] = []
        first = 0
        for feature in spec.inputs.features:
            flags = range(first, first + feature.dense_width)
            if feature.is_numeric:
                middle = len(cuts) + edges.index(0.0)
                coarse.append(range(middle, middle + 1))
                cuts += [(first, edge, first) for edge in edges]
                flags = flags[1:]
            elif len(flags) <= PAIRED_VALUES:
                coarse.append(range(len(cuts), len(cuts) + len(flags)))
            cuts += [(flag, 0.5, flag if feature.kind == "words" else flags[0]) for flag in flags]
            first += feature.dense_width
        pairs = [(a, b) for one, other in combinations(coarse if has_pairs else [], 2) for a in one for b in other]
        inputs, thresholds, columns = np.array(cuts).reshape(-1, 3).T
        paired = np.array(pairs, np.int64).reshape(-1, 2)
        return cls(inputs.astype(np.int64), thresholds.astype(np.float32), columns.astype(np.int64), paired)

    def _suits(self, actions: int) -> bool:
        return bool(len(self.edges)) and len(self.pairs) <= MOST_PAIRS and actions * self.width**2 <= MOST_PRODUCTS

    @property
    def width(self) -> int:
        """The length of a row's design."""
        return 1 + len(self.edges) + len(self.pairs)

    def design(self, dense: NDArray[np.float32]) -> NDArray[np.bool_]:
        """Return the rows' designs."""
        flags = dense[:, self.inputs] > self.edges
        products = flags[:, self.pairs[:, 0]] & flags[:, self.pairs[:, 1]]
        return np.hstack([np.ones((len(dense), 1), bool), flags, products])

    def to_weights(self, coefficients: Floats, dense_width: int) -> Weights:
        """Return the weights of a `StepModel`, from members × actions × width coefficients on the design."""
        cuts = np.eye(len(self.edges))
        # Each entry of the design is on where all of its cuts are: none for the constant, one, or a pair.
        parts = np.column_stack([np.zeros(len(cuts)), cuts, cuts[self.pairs].sum(1).T])
        arrays = {
            "buffer.inputs": np.eye(dense_width)[self.inputs].T[None],
            "buffer.edges": self.edges[None],
            "buffer.parts": parts[None],
            "buffer.needed": parts.sum(0)[None] - 0.5,
            "coefficients": coefficients.swapaxes(1, 2),
        }
        return {name: torch.from_numpy(np.ascontiguousarray(array, np.float32)) for name, array in arrays.items()}

    def basis(self, gram: Floats) -> tuple[Floats, Integers]:
        """Return a matrix from independent coefficients to those of the design, and the group of each.

        `gram` is Σ z zᵀ over the log's designs z. After the constant, each group is centred, and scaled so that
        coefficients of variance 1 explain a variance of 1, or for a pair of columns `PAIR_VARIANCE_SHARE`.
        """
        by_column = list(self._shapes())
        basis = block_diag(1.0, *map(np.hstack, by_column), np.eye(len(self.pairs)))
        sizes = [1, *(shape.shape[1] for shapes in by_column for shape in shapes)]
        paired_columns = self.columns[self.pairs] @ [self.columns.max() + 1, 1]
        pair_groups = np.unique(paired_columns, return_inverse=True)[1]
        groups = np.append(np.repeat(np.arange(len(sizes)), sizes), len(sizes) + pair_groups)

        shares = gram[0] / gram[0, 0]
        of_pairs = np.arange(sum(sizes), len(groups))
        for one, other in (1 + self.pairs.T, 1 + self.pairs.T[::-1]):
            basis[one, of_pairs] = -shares[other]  # so that a pair adds nothing to either column's own effect
        basis[0, 1:] = -shares @ basis[:, 1:]
        explained = np.bincount(groups, ((gram @ basis) * basis).sum(0) / gram[0, 0]).clip(1e-3)
        explained[len(sizes) :] /= PAIR_VARIANCE_SHARE
        return basis / np.sqrt(explained)[groups], groups

    def _shapes(self) -> Iterator[list[Floats]]:
        """Yield for each column the ways in which its cuts may vary: each by itself, and for a number as a slope."""
        for column in dict.fromkeys(self.columns.tolist()):
            cuts = np.flatnonzero(self.columns == column)
            shapes = [np.eye(len(cuts))]
            if len(cuts) > 1 and self.inputs[cuts[0]] == self.inputs[cuts[1]]:
                shapes.append(np.gradient(self.edges[cuts].astype(float))[:, None])
            yield shapes
