"""Estimators that only reweight the logged rewards."""

from ..rows import Term
from ..statistics import Mean
from .base import LEAST_NORMALISER, REWARD, WEIGHT, Estimate, Estimator, Sample

WEIGHTED = Term("wr", lambda xp, plan, rows: rows.ratio * (rows.rewards[0] - plan.pivot))
CLIPPED = Term("clipped_w", lambda xp, plan, rows: xp.minimum(rows.ratio, plan.clip))
CLIPPED_WEIGHTED = Term(
    "clipped_wr", lambda xp, plan, rows: xp.minimum(rows.ratio, plan.clip) * (rows.rewards[0] - plan.pivot)
)
SMOOTHED = Term(
    "smoothed",
    lambda xp, plan, rows: xp.log1p(rows.ratio * rows.rewards[0] * plan.smoothing) / plan.smoothing - plan.pivot,
)

GROUPED = Term("group_w", lambda xp, plan, rows: rows.group_ratio)
GROUPED_WEIGHTED = Term("group_wr", lambda xp, plan, rows: rows.group_ratio * (rows.rewards[0] - plan.pivot))


def _snips(sample: Sample, weight: Term = WEIGHT, weighted: Term = WEIGHTED) -> Estimate:
    """Σ w r / Σ w, with variance Σ w² (r − SNIPS)² / (Σ w)²."""
    statistics, normaliser = sample.statistics, sample.statistics.average(weight)
    if normaliser < LEAST_NORMALISER:
        return Estimate()
    value = statistics.average(weighted) / normaliser
    variance = statistics.mean({weighted: 1 / normaliser, weight: -value / normaliser}).variance
    return sample.in_user_units(Mean(value, variance and variance * (statistics.units - 1) / statistics.units))


def _beta_ips(sample: Sample) -> Estimate:
    """β + mean(w (r − β)), with the β of least variance."""
    beta = sample.best_baseline(WEIGHTED, WEIGHT, sample.statistics.average(REWARD))
    mean = sample.statistics.mean({WEIGHTED: 1, WEIGHT: -beta})
    return sample.in_user_units(Mean(mean.value + beta, mean.variance))


def crm_penalty(sample: Sample) -> float | None:
    """POEM's √(Var(u) / n), with u = (δ − 1) min(w, M) and the loss δ on [0, 1]."""
    return sample.estimate(sample.statistics.mean({CLIPPED_WEIGHTED: 1, CLIPPED: sample.plan.pivot})).stderr


LOGGED = Estimator("Logger's own mean", (REWARD,), lambda sample: sample.mean_reward({REWARD: 1}))
NORMALISER = Estimator(None, (WEIGHT,), lambda sample: sample.estimate(sample.statistics.mean({WEIGHT: 1})))
IPS = Estimator("IPS", (WEIGHT, WEIGHTED), lambda sample: sample.weighted_feedback(WEIGHT, WEIGHTED))
CLIPPED_IPS = Estimator(
    "Clipped IPS",
    (CLIPPED, CLIPPED_WEIGHTED),
    lambda sample: sample.weighted_feedback(CLIPPED, CLIPPED_WEIGHTED),
    "clip",
)
SNIPS = Estimator("SNIPS", (WEIGHT, WEIGHTED), _snips)
BETA_IPS = Estimator("β-IPS", (WEIGHT, WEIGHTED), _beta_ips)
LOG_SMOOTHING = Estimator("Log smoothing", (SMOOTHED,), lambda sample: sample.mean_reward({SMOOTHED: 1}), "smoothing")
# Saito and Joachims 2022. No rule reads them.
MARGINALISED_IPS = Estimator(
    "Marginalised IPS (biased)",
    (GROUPED, GROUPED_WEIGHTED),
    lambda sample: sample.weighted_feedback(GROUPED, GROUPED_WEIGHTED),
    "has_groups",
)
MARGINALISED_SNIPS = Estimator(
    "Marginalised SNIPS (biased)",
    (GROUPED, GROUPED_WEIGHTED),
    lambda sample: _snips(sample, GROUPED, GROUPED_WEIGHTED),
    "has_groups",
)
