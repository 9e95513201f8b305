"""The table of estimators. Each name is a key of a policy's summary."""

from collections.abc import Callable

from ..plan import Plan
from . import costs, modelled, weighted
from .base import Estimate, Estimator, Sample, quantile

__all__ = ["ESTIMATORS", "Estimate", "Estimators", "estimators_for", "quantile"]

ESTIMATORS = {
    "logged": weighted.LOGGED,
    "normaliser": weighted.NORMALISER,
    "ips": weighted.IPS,
    "clipped_ips": weighted.CLIPPED_IPS,
    "snips": weighted.SNIPS,
    "beta_ips": weighted.BETA_IPS,
    "log_smoothing": weighted.LOG_SMOOTHING,
    "marginalised_ips": weighted.MARGINALISED_IPS,
    "marginalised_snips": weighted.MARGINALISED_SNIPS,
    "direct": modelled.DIRECT,
    "doubly_robust": modelled.DOUBLY_ROBUST,
    "self_normalised_dr": modelled.SELF_NORMALISED_DR,
    "switch_dr": modelled.SWITCH_DR,
    "lift_over_reward_model": modelled.LIFT_OVER_REWARD_MODEL,
    "cost": costs.COST,
}


def estimators_for(plan: Plan) -> dict[str, Estimator]:
    return {name: one for name, one in ESTIMATORS.items() if one.needs is None or getattr(plan, one.needs)}


class Estimators(Sample):
    """A sample with a method for each estimator, as in `Estimators(plan, statistics).snips()`."""

    crm_penalty = weighted.crm_penalty

    def __getattr__(self, name: str) -> Callable[[], Estimate]:
        if name not in ESTIMATORS:
            raise AttributeError(name)
        return lambda: ESTIMATORS[name].formula(self)

    def estimates(self) -> dict[str, Estimate]:
        """Statistics that were stored before an estimator was added lack its terms."""
        applicable, stored = estimators_for(self.plan), set(self.statistics.means)
        return {name: one.formula(self) for name, one in applicable.items() if set(one.terms) <= stored}
