"""Estimators that lean on a reward model. A plan has `switch` set when there is one."""

from ..plan import Plan
from ..rows import Array, Namespace, Rows, Term
from ..statistics import Mean
from .base import LEAST_NORMALISER, WEIGHT, Estimate, Estimator, Sample


def _gain_over_greedy(xp: Namespace, plan: Plan, rows: Rows) -> Array:
    """The paired difference between the doubly robust values of the policy and of the greedy one."""
    predicted = rows.expected_reward - rows.greedy_expected_reward
    return predicted + (rows.ratio - rows.greedy_ratio) * (rows.rewards[0] - rows.logged_reward)


PREDICTED = Term("direct", lambda xp, plan, rows: rows.expected_reward - plan.pivot)
RESIDUAL = Term("residual", lambda xp, plan, rows: rows.ratio * (rows.rewards[0] - rows.logged_reward))
SWITCHED = Term(
    "switched", lambda xp, plan, rows: xp.where(rows.ratio <= plan.switch, RESIDUAL.of_rows(xp, plan, rows), 0.0)
)
GAIN = Term("robust_gain", _gain_over_greedy)


def _self_normalised(sample: Sample) -> Estimate:
    statistics, normaliser = sample.statistics, sample.statistics.average(WEIGHT)
    if normaliser < LEAST_NORMALISER:
        return Estimate()
    correction = statistics.average(RESIDUAL) / normaliser
    spread = statistics.mean({PREDICTED: 1, RESIDUAL: 1 / normaliser, WEIGHT: -correction / normaliser})
    return sample.in_user_units(Mean(statistics.average(PREDICTED) + correction, spread.variance))


def _sum_of(title: str, *terms: Term) -> Estimator:
    return Estimator(title, terms, lambda sample: sample.mean_reward(dict.fromkeys(terms, 1)), "switch")


# Its interval covers the sampling of contexts only, not the reward model's error.
DIRECT = _sum_of("Direct method", PREDICTED)
DOUBLY_ROBUST = _sum_of("Doubly robust", PREDICTED, RESIDUAL)
SWITCH_DR = _sum_of("Switch DR", PREDICTED, SWITCHED)
SELF_NORMALISED_DR = Estimator("Self-normalised DR", (PREDICTED, RESIDUAL, WEIGHT), _self_normalised, "switch")
LIFT_OVER_REWARD_MODEL = Estimator(
    None,
    (GAIN,),
    lambda sample: sample.estimate(sample.statistics.mean({GAIN: 1}), sample.plan.outcomes[0].span),
    "against_reward_model",
)
