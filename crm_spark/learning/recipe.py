"""The hyperparameters of a sweep: which networks it trains, and for how long."""

from dataclasses import dataclass, replace

from crm_spark.objectives import OBJECTIVES
from crm_spark.objectives.base import Objective

WARM_START = "warm_start"


@dataclass(frozen=True)
class Member:
    """The hyperparameters of one model, which is a member of a stack when it is trained by gradient steps."""

    objective: str  # a key of `OBJECTIVES`, or `WARM_START`
    translation: float | None = None  # BanditNet's λ
    variance_penalty: float | None = None  # POEM's κ
    clip: float | None = None
    smoothing: float | None = None
    # A policy that leaves these three unset takes them from the reward model that it builds on.
    weight_decay: float | None = None
    input_noise: float | None = None
    embedding_rate: float | None = None  # the share of the full learning rate at which embedding tables move
    model: str | None = None  # what results call a reward model that is not a single network
    half_life: float | None = None  # in days, of a row's weight, where the model found one in the data
    # Our additions to BanditNet's paper.
    follows_baseline: bool = False  # its translation is an offset from each row's own predicted loss
    stiffness: float | None = None  # of a penalty that holds its training S at 1, and its ESS above the least
    revival: float | None = None  # the gradient that is left to a rewarded action whose probability has vanished

    @property
    def traits(self) -> Objective:
        """Its entry in the table of objectives."""
        return OBJECTIVES[self.objective]


@dataclass(frozen=True)
class Schedule:
    """The length and the steps of one stack's training."""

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
    """What to train in networks of one shape, and what the config leaves open to other models."""

    schedule: Schedule
    policies: tuple[Member, ...] = ()
    reward_models: tuple[Member, ...] = ()
    warm_starts: tuple[Member, ...] = ()  # networks that imitate the rewarded actions, for the policies to start from
    normaliser_band: tuple[float, float] | None = None
    min_ess: float = 0.0
    max_embedding_rate: float = 1.0  # of the policies that start from the reward model
    is_plain: bool = True  # policies are trained as in their papers, even where the feedback is mostly noise
    may_blend: bool = False
    allows_any_reward_model: bool = False  # the config fixes no shape, and lets a reward model be served
    is_for_loop: bool = False  # `advance` is training, so rows have an age
    linear: "Recipe | None" = None  # the recipe for a network with no hidden layer. None if the shape is fixed

    def for_one_reward_model(self) -> "Recipe":
        """Return a short recipe for the reward model of middling regularisation alone."""
        epochs = (self.linear or self).schedule.epochs
        middle = self.reward_models[len(self.reward_models) // 2]
        return Recipe(replace(self.schedule, epochs=epochs), reward_models=(middle,))
