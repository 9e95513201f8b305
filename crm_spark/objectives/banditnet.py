"""BanditNet (Joachims, Swaminathan and de Rijke 2018): mean((δ − λ) w), for each translation λ of a grid."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from .base import Grid, Objective, TrainFold

if TYPE_CHECKING:
    from crm_spark.config.schema import Learning

# Translations, as steps from the mean loss. A step is the losses' spread, or their room below the worst if less.
TRANSLATION_STEPS = (-0.6, -0.25, 0.1, 0.5, 0.85)
STIFFNESS, REVIVAL = 20.0, 0.05


def default_translations(fold: TrainFold) -> tuple[float, ...]:
    step = min(fold.loss_spread, fold.worst_loss - fold.mean_loss) or 0.1
    # Below the lowest loss, every logged action is punished and the policy only learns to avoid the log.
    down = min(step, fold.mean_loss) or step
    digits = 2 - math.floor(math.log10(min(step, down)))
    return tuple(round(fold.mean_loss + t * (step if t > 0 else down), digits) for t in TRANSLATION_STEPS)


def _grid(settings: Learning, fold: TrainFold) -> Grid:
    runs: Grid = [
        {"translation": translation, "variance_penalty": penalty or None, "clip": settings.clip}
        for translation in settings.translations or default_translations(fold)
        for penalty in settings.variance_penalties or (0.0,)
    ]
    if settings.is_plain:
        return runs
    # λ is the Lagrange multiplier of S. Where every fixed one lets S run away, this run finds its own.
    held = {"stiffness": float(f"{STIFFNESS * fold.loss_spread:.2g}"), "input_noise": settings.input_noise or 0.0}
    return [*(run | {"revival": REVIVAL} for run in runs), runs[len(runs) // 2] | held]


BANDITNET = Objective(_grid, held_to_band=True, takes_baseline=True)
