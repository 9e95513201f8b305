"""What a sweep trains, and for how long."""

from dataclasses import dataclass

from crm_spark.objectives import OBJECTIVES
from crm_spark.objectives.base import Objective

WARM_START = "warm_start"


@dataclass(frozen=True)
class Member:
    """One model of a stack. `objective` is one of the config's, or WARM_START."""

    objective: str
    translation: float | None = None
    variance_penalty: float | None = None
    clip: float | None = None
    smoothing: float | None = None
    # A policy that leaves these unset takes them from the reward model that did best on held-out rows.
    weight_decay: float | None = None
    input_noise: float | None = None
    embedding_rate: float | None = None  # the share of the full learning rate at which embedding tables move
    model: str | None = None  # for a reward model that is not one network: what it is
    # BanditNet's additions to its paper.
    follows_baseline: bool = False  # its translation is an offset from each row's own predicted loss
    stiffness: float | None = None  # of a spring that holds its training S at 1, and its ESS above the least
    revival: float | None = None  # of the gradient that is left to a rewarded action whose probability has vanished

    @property
    def traits(self) -> Objective:
        return OBJECTIVES[self.objective]


@dataclass(frozen=True)
class Schedule:
    epochs: int
    batch_size: int  # across all ranks
    learning_rate: float
    early_stopping: bool = True
    bfloat16: bool | None = None  # None: wherever every rank's processor has it
    seed: int = 0
    # Warm-started policies need fewer epochs, and fewer still on a log whose reward model is soon past its best.
    shorten: bool = False


@dataclass(frozen=True)
class Recipe:
    """The reward models and the warm start train first, since the policies build on them."""

    schedule: Schedule
    policies: tuple[Member, ...] = ()
    reward_models: tuple[Member, ...] = ()
    warm_starts: tuple[Member, ...] = ()
    normaliser_band: tuple[float, float] | None = None
    # The same for a network without hidden layers. If its reward model predicts better, its policies are trained.
    linear_rival: "Recipe | None" = None
    # The layers to use instead if that rival finds the feedback to be mostly noise.
    hidden_if_noisy: tuple[int, ...] | None = None
    max_embedding_rate: float = 1.0  # of the policies that start from the reward model
    min_ess: float = 0.0
    may_blend: bool = False
    is_table: bool = False  # so that where feedback is mostly noise, a table for each column is tried
    tries_bilinear: bool = False  # where feedback is mostly noise. It then wins unless it is clearly beaten
    is_plain: bool = True  # else policies build on the reward model where feedback is mostly noise
