"""The table of training objectives. They use only tensors' methods, so that reading a config does not load torch."""

from . import banditnet, doubly_robust, log_smoothing, poem
from .base import Objective

# The one that predicts the feedback and acts greedily. It is always fitted, because the others lean on it.
REWARD_MODEL = "reward_model"

OBJECTIVES: dict[str, Objective] = {
    "banditnet": banditnet.BANDITNET,
    REWARD_MODEL: Objective(grid=lambda settings, fold: [], is_reward_model=True),
    "ips": poem.IPS,
    "poem": poem.POEM,
    "norm_poem": poem.NORM_POEM,
    "doubly_robust": doubly_robust.DOUBLY_ROBUST,
    "log_smoothing": log_smoothing.LOG_SMOOTHING,
}
