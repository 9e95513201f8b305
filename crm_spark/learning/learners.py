"""The table of learners."""

from .base import Learner
from .networks import NetworkLearner
from .trees import TreeLearner

__all__ = ["LEARNERS", "Learner", "NetworkLearner"]

LEARNERS: dict[str, type[Learner]] = {"network": NetworkLearner, "trees": TreeLearner}
