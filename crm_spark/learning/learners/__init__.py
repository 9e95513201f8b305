"""The model families, a module for each, and the table that lists them."""

from collections.abc import Collection

from crm_spark.errors import ConfigError
from crm_spark.policy.spec import Spec

from ..recipe import Recipe
from .additive import AdditiveLearner
from .base import Learner
from .bilinear import BilinearLearner
from .blend import BlendLearner, VotingBlendLearner
from .counterfactual import PolicyLearner
from .linear import LinearLearner, ShortLinearLearner
from .network import NarrowNetworkLearner, NetworkLearner
from .position_based import PositionBasedLearner
from .single_action import SingleActionLearner
from .thompson import ThompsonLearner
from .trees import TreeLearner

__all__ = ["LEARNERS", "Learner", "learners_for", "require_known_learners"]

# In the order in which they are fitted. Each sees the candidates of those before it.
LEARNERS: list[type[Learner]] = [
    # These two find out whether the log is a table whose feedback is mostly noise.
    AdditiveLearner,
    NarrowNetworkLearner,
    # If it is:
    ShortLinearLearner,
    PositionBasedLearner,
    SingleActionLearner,
    # If it is not:
    LinearLearner,
    NetworkLearner,
    BilinearLearner,
    # These build on the best reward model so far.
    BlendLearner,
    PolicyLearner,
    VotingBlendLearner,
    # These stand alone.
    TreeLearner,
    ThompsonLearner,
]


def require_known_learners(names: Collection[str] | None) -> None:
    """Refuse a name in `train.learners` that no learner has."""
    known = dict.fromkeys(learner.config_name for learner in LEARNERS)
    unknown = set(names or ()).difference(known)
    if unknown:
        raise ConfigError(f"train.learners: choose among {', '.join(known)}, not {min(unknown)!r}.")


def learners_for(spec: Spec, recipe: Recipe, names: Collection[str] | None = None) -> list[Learner]:
    """Return the learners that suit a log. With `names`, from `train.learners`, only those are considered."""
    learners = [learner(spec, recipe) for learner in LEARNERS if names is None or learner.config_name in names]
    return [learner for learner in learners if learner.suits(is_requested=names is not None)]
