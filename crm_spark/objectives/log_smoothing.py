"""Logarithmic smoothing (Sakhi et al. 2024): −mean(log(1 + s w (1 − δ))) / s."""

import math

from .base import Objective

LOG_SMOOTHING = Objective(
    grid=lambda settings, fold: [{"smoothing": settings.smoothing or 1 / math.sqrt(fold.rows)}],
    row_loss=lambda rows: (
        -(rows.setting("smoothing") * rows.ratio * (1 - rows.loss)).log1p() / rows.setting("smoothing")
    ),
)
