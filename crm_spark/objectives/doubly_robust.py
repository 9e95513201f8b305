"""The doubly robust loss (Dudík, Langford and Li 2011), with the reward model as its baseline."""

import math

from .base import Objective

DOUBLY_ROBUST = Objective(
    grid=lambda settings, fold: [{"clip": settings.clip or float(f"{math.sqrt(fold.rows):.3g}")}],
    row_loss=lambda rows: -rows.doubly_robust(),
    # From the warm start it loses rare actions. The reward model knows the train fold too well for the S_j check.
    starts_from_reward_model=True,
)
