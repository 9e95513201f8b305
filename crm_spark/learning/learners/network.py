"""Reward models with hidden layers, or in a user's own module."""

from crm_spark.config.schema import PolicySettings
from crm_spark.policy.spec import Spec

from ..candidate import Candidate
from ..data import TrainingData
from ..recipe import Recipe
from ..selection import ADDITIVE, LINEAR, NARROW_NETWORK, NETWORK, Leaderboard
from ..tabular.sample import why_not_a_table
from .supervised import SupervisedLearner

# A few columns and noisy feedback, as a campaign has, give wide layers nothing to learn but the noise.
NARROW = {"hidden": (64, 64)}
FEW_INPUTS = 128


class NetworkLearner(SupervisedLearner):
    """The configured network, with each of a few regularisers. Its layers are narrowed where they would fit noise."""

    family = NETWORK
    effort = 0.4

    def suits(self, is_requested: bool) -> bool:
        """Return whether the recipe has any reward model or warm start to train."""
        return bool(self.recipe.reward_models or self.recipe.warm_starts)

    def fit(self, data: TrainingData, board: Leaderboard) -> list[Candidate]:
        """Train a network for each regulariser, and a warm start, unless the log is a noisy table."""
        if board.is_noisy_table:
            return []
        is_narrow = board.finds_only_noise(LINEAR) and _has_few_plain_columns(self.spec)
        return self.train("supervised", NARROW if is_narrow else {}, data)


class NarrowNetworkLearner(SupervisedLearner):
    """One small network, briefly trained, which looks for a signal that is too tangled for the additive model."""

    family = NARROW_NETWORK
    effort = 0.2

    @property
    def own_recipe(self) -> Recipe:
        """A short recipe for one reward model."""
        return self.recipe.for_one_reward_model()

    def suits(self, is_requested: bool) -> bool:
        return may_be_noisy_table(self.spec, self.recipe)

    def fit(self, data: TrainingData, board: Leaderboard) -> list[Candidate]:
        """Train the one narrow network, if the additive model found mostly noise."""
        if not board.finds_only_noise(ADDITIVE):
            return []
        return self.train("narrow", NARROW, data)


def may_be_noisy_table(spec: Spec, recipe: Recipe) -> bool:
    """Return whether the log is a small table, and the config lets models for noisy feedback be tried on it."""
    is_open = recipe.linear is not None and not recipe.is_plain
    return is_open and _has_few_plain_columns(spec) and not why_not_a_table(spec, may_be_cells=True)


def _has_few_plain_columns(spec: Spec) -> bool:
    """Return whether a network of the default shape reads only a few numbers, categories and texts."""
    features = spec.inputs.features
    is_plain = all(feature.is_plain for feature in features)
    inputs = sum(1 if feature.kind == "words" else feature.dense_width for feature in features)
    is_small = inputs <= FEW_INPUTS and not spec.actions.item_inputs.features
    return spec.hidden == PolicySettings().hidden and is_plain and is_small
