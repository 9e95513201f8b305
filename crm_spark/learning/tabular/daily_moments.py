"""The sufficient statistics for a linear model of each action's reward, period by period. They add up over ranks."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .sample import Floats, Integers

# The age in days at which each period begins: a day each for a fortnight, and then a week each.
PERIOD_AGES = np.array([*range(14), *range(14, 63, 7)])


@dataclass(frozen=True)
class DailyMoments:
    """Weighted sums over the rows of each period and action, of designs z and standardised rewards y."""

    grams: Floats  # periods × actions × width × width: Σ w z zᵀ
    sums: Floats  # periods × actions × width: Σ w z y
    squared_weights: Floats  # for each period

    @classmethod
    def zeros(cls, actions: int, width: int) -> "DailyMoments":
        """Return the moments of no rows."""
        periods = len(PERIOD_AGES)
        return cls(np.zeros((periods, actions, width, width)), np.zeros((periods, actions, width)), np.zeros(periods))

    def add(self, design: NDArray[np.bool_], age: Floats, action: Integers, reward: Floats, weight: Floats) -> None:
        """Add rows in place. `age` is in days, and a row whose action is negative is left out."""
        period = np.searchsorted(PERIOD_AGES[1:], age, "right")
        actions = self.sums.shape[1]
        cell = np.where(action < 0, -1, period * actions + action)
        order = np.argsort(cell, kind="stable")
        cells, starts = np.unique(cell[order], return_index=True)
        for number, rows in zip(cells, np.split(order, starts[1:]), strict=False):
            if number < 0:
                continue
            place = divmod(number, actions)
            designs = design[rows].astype(float)
            weighted = designs.T * weight[rows]
            self.grams[place] += weighted @ designs
            self.sums[place] += weighted @ reward[rows]
            self.squared_weights[place[0]] += weight[rows] @ weight[rows]

    def in_effective_rows(self) -> tuple[Floats, Floats]:
        """Return `grams` and `sums`, with each period scaled to weigh as much as its effective number of rows."""
        scale = self.grams[:, :, 0, 0].sum(1) / np.maximum(self.squared_weights, 1e-300)
        return self.grams * scale[:, None, None, None], self.sums * scale[:, None, None]
