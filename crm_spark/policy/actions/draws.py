"""Drawing from rows of probabilities, and the sources of randomness for it."""

import math
import os
from random import SystemRandom
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


class RandomSource(Protocol):
    """A source of uniform numbers, such as NumPy's `Generator`."""

    def random(self, size: tuple[int, ...], /) -> Any:
        """Return independent numbers from [0, 1), which broadcast to this shape."""


class SystemRandomSource:
    """The operating system's randomness. It has no state that a service could seed, or a forked worker repeat."""

    def __init__(self) -> None:
        self._random = SystemRandom().random

    def random(self, size: tuple[int, ...]) -> Any:
        """Return independent numbers from [0, 1), as a float if the shape is empty."""
        if not size:
            return self._random()
        bits = np.frombuffer(os.urandom(8 * math.prod(size)), np.uint64).reshape(size)
        return (bits >> np.uint64(11)) * 2.0**-53  # as many bits as a double holds


def draw_positions(probabilities: Floats, source: RandomSource) -> Any:
    """Draw a position for each row of a matrix, or for a vector, by inverting the cumulative sums.

    The rows need not sum to exactly 1. A position whose probability is 0 is never drawn.
    """
    ends = np.add.accumulate(probabilities, -1).T
    lots = ends[-1] * source.random(ends.shape[1:])
    return (ends > lots).argmax(0)


def probabilities_at(probabilities: Floats, positions: Any) -> Any:
    """Return each row's probability at its own position. A vector is one row."""
    if probabilities.ndim == 1:
        return probabilities[positions]
    return np.take_along_axis(probabilities, positions[..., None], -1)[..., 0]
