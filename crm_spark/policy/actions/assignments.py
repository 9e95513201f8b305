"""Putting distinct items in a page's slots: the best page, probabilities that pages can have, and a draw."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from ..arrays import Array, eager_namespace_of
from .distributions import IMPOSSIBLE
from .draws import Floats, RandomSource, draw_positions

ROUNDING = 1e-12


def best_pages(values: Floats, is_open: NDArray[np.bool_]) -> Floats:
    """Return a 1 for each slot's item on the page of the highest total value. All three are rows × slots × items."""
    among_open: dict[str, Any] = {"axis": (1, 2), "keepdims": True, "where": is_open}
    low = np.min(values, initial=values.max(), **among_open)
    high = np.max(values, initial=values.min(), **among_open)
    # Rounded, so that the last bits of a product do not choose among equal items. Any open pair beats an empty slot.
    gains = np.where(is_open, ((values - low) / (high - low + 1e-300)).round(9) + values.shape[1], 0.0)
    pages = np.zeros_like(values)
    for page, gain in zip(pages, gains, strict=True):
        page[linear_sum_assignment(gain, maximize=True)] = 1
    return pages


def slot_probabilities(scores: Array, is_open: Array) -> Array:
    """Return a softmax for each slot in turn, in which no item gets more than the earlier slots have left of it.

    Each slot's probabilities then sum to 1 and each item's to at most 1, which is all that a draw of pages needs. The
    last axes of all three are rows × slots × items.
    """
    xp = eager_namespace_of(scores)
    room = xp.as_float(xp.true_flags(scores[..., 0, :].shape, like=scores), like=scores)
    slots = []
    for slot in range(scores.shape[-2]):
        most = room * is_open[:, slot]
        is_full = ~is_open[:, slot]
        for _ in range(slot + 2):  # each turn fills one more item at least, and only so many can be full
            left = xp.maximum(1 - xp.sum(most * is_full, -1, keepdims=True), 0.0)
            shares = xp.where(is_full, most, left * xp.softmax(xp.where(is_full, IMPOSSIBLE, scores[..., slot, :])))
            is_over = shares > most
            if not is_over.any():
                break
            is_full = is_full | is_over
        slots.append(shares[..., None, :])
        room = xp.maximum(room - shares, 0.0)
    return xp.concat(slots, -2)


def draw_page(probabilities: Floats, source: RandomSource) -> NDArray[np.intp]:
    """Draw distinct items, each in its slot with exactly its probability in this slots × items matrix.

    The items are shuffled, and packed into blocks that hold a probability of 1 at most. Slots draw distinct blocks, and
    then an item within their own, so the cost of the hard step does not grow with the items.
    """
    order = source.random(probabilities.shape[1:]).argsort()
    shuffled = probabilities[:, order]
    bounds = _block_bounds(shuffled.sum(0))
    blocks = _draw_assignment(np.add.reduceat(shuffled, bounds[:-1], axis=1), source)
    chosen = []
    for of_slot, block in zip(shuffled, blocks.tolist(), strict=True):
        chosen.append(bounds[block] + draw_positions(of_slot[bounds[block] : bounds[block + 1]], source))
    return np.asarray(order[chosen])


def _block_bounds(totals: Floats) -> list[int]:
    """Cut the items into runs whose totals sum to 1 at most. Return where each begins, and where the last ends."""
    running = np.append(0, totals.cumsum())
    bounds = [0]
    while bounds[-1] < len(totals):
        furthest = int(running.searchsorted(running[bounds[-1]] + 1 + ROUNDING, "right")) - 1
        bounds.append(max(bounds[-1] + 1, furthest))
    return bounds


def _draw_assignment(shares: Floats, source: RandomSource) -> NDArray[np.intp]:
    """Draw a distinct block for each slot, with its probability in this slots × blocks matrix.

    Spare rows make the matrix doubly stochastic, so by the Birkhoff–von Neumann theorem it is a mixture of
    assignments. Those are peeled off until the lot falls on one.
    """
    slots, blocks = shares.shape
    unused = (1 - shares.sum(0)).clip(0) / max(1, blocks - slots)
    left = np.vstack([shares, np.tile(unused, (blocks - slots, 1))])
    lot = float(source.random(()))
    rows, chosen = linear_sum_assignment(np.log(left + 1e-300), maximize=True)
    while True:
        weight = left[rows, chosen].min()
        lot -= weight
        if not lot > 0:
            break
        left[rows, chosen] -= weight
        following = linear_sum_assignment(np.log(left + 1e-300), maximize=True)[1]
        if not left[rows, following].all():  # only rounding is left
            break
        chosen = following
    return np.asarray(chosen[:slots])
