"""A sum of one table for each column, with every table shrunk towards 0 by as much as its evidence deserves.

Each column is fitted in turn to what the others leave. Its table is the posterior mean under a mixture of priors: that
the column does nothing, or that it has steps, a slope or unrelated values, of each of many sizes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit

from .table import Column, Floats

# A column's total effect, as a multiple of the variance that noise alone would explain; and how likely each is.
STRENGTHS = 2.0 ** np.arange(1, 19)
STRENGTH_PRIOR = 0.7 ** np.arange(len(STRENGTHS))
# A slope may bend this much.
BENDING = 0.03
# Centred scores move together, so the actions' evidence on a column is not quite independent.
SHARED_EVIDENCE = 0.75


@dataclass(frozen=True)
class Additive:
    mean: Floats
    tables: list[Floats]  # bins × targets
    relevance: Floats  # each column's chance of mattering

    def on(self, columns: Sequence[Column], rows: Any = slice(None)) -> Floats:
        total = np.tile(self.mean, (len(columns[0].bins[rows]), 1))
        for column, table in zip(columns, self.tables, strict=True):
            total += table.take(column.bins[rows], axis=0)
        return total


def _shapes(shares: Floats, is_ordered: bool) -> Iterator[tuple[Floats, Floats | None]]:
    """The eigenvalues and eigenvectors of each prior, over bins that are scaled to have equal noise."""
    if not is_ordered or len(shares) < 3:
        yield shares / max(1 - float(shares @ shares), 1e-9), None
        return
    rank, root, centring = shares.cumsum() - shares / 2, np.sqrt(shares), np.eye(len(shares)) - shares
    steps = -np.abs(rank[:, None] - rank)
    for covariance in (steps, np.outer(rank, rank) + BENDING * steps):
        values, vectors = np.linalg.eigh(root[:, None] * (centring @ covariance @ centring.T) * root)
        yield values.clip(0) / max(values.clip(0).sum(), 1e-300), vectors


def _shrunk(scores: Floats, shares: Floats, is_ordered: bool, doubt: float) -> tuple[Floats, float]:
    """From bins × targets of z-scores to their posterior means, and the chance that the column matters."""
    shapes, evidences = list(_shapes(shares, is_ordered)), []
    turned = [scores if vectors is None else vectors.T @ scores for _, vectors in shapes]
    kept = [1 - 1 / (1 + np.outer(STRENGTHS, values)) for values, _ in shapes]
    for share, one in zip(kept, turned, strict=True):
        evidences.append((share @ one**2 + np.log1p(-share).sum(1, keepdims=True)) / 2)
    top = np.maximum(np.max(evidences, axis=(0, 1)), 0)
    chances = np.exp(evidences - top) * STRENGTH_PRIOR[:, None] / STRENGTH_PRIOR.sum() / len(shapes)
    # A column that matters does so for each target with even odds.
    total = chances.sum((0, 1)) + np.exp(-top)
    evidence = (np.log(total / 2) + top).sum() * (SHARED_EVIDENCE if scores.shape[1] > 1 else 1)
    relevance, means = float(expit(evidence + np.log((1 - doubt) / doubt))), np.zeros_like(scores)
    for (_, vectors), share, one, chance in zip(shapes, kept, turned, chances, strict=True):
        part = share.T @ (chance / total) * one
        means += part if vectors is None else vectors @ part
    return relevance * means, relevance


def fit_additive(
    columns: Sequence[Column], rows: Any, targets: Floats, weights: Floats, doubts: Floats, passes: int = 2
) -> Additive:
    """`targets` and `weights` are those of `rows`. `doubts` is each column's prior chance of not mattering."""
    mean, total = weights @ targets / weights.sum(), weights.sum()
    left = np.ascontiguousarray((targets - mean).T)
    noise = np.sqrt(left**2 @ weights**2 / total + 1e-300)
    tables, relevance = [np.zeros((column.size, len(left))) for column in columns], np.zeros(len(columns))
    for _ in range(passes):
        for index, column in enumerate(columns):
            bins = column.bins[rows].astype(np.intp)
            sizes = np.bincount(bins, weights, column.size)
            seen = np.flatnonzero(sizes)
            if len(seen) < 2:
                continue
            sums = np.column_stack([np.bincount(bins, weights * one, column.size)[seen] for one in left])
            root, table = np.sqrt(sizes[seen])[:, None], np.zeros_like(tables[index])
            scores = (sums / root + root * tables[index][seen]) / noise
            means, relevance[index] = _shrunk(scores, sizes[seen] / total, column.edges is not None, doubts[index])
            table[seen] = means * noise / root
            left -= (table - tables[index]).T.take(bins, axis=1)
            tables[index] = table
    return Additive(mean, tables, relevance)
