"""The rules that a policy's mean cost is within the budget."""

from collections.abc import Iterator

from ..bounds.betting import averaged_bound
from ..bounds.wealth import StakeSums
from ..estimators import Estimators, t_quantile
from ..row_terms import BUDGET_STAKE
from .base import Bound, Evidence, Rule, make_rule


def budget_rules(evidence: Evidence) -> Iterator[Rule]:
    """Yield the rule that the mean cost is shown to be within the budget, and the rule that it is not shown to be over.

    The upper bound comes from betting on (budget − cost) / (highest cost − budget), which is at least −1. Where a row's
    expected cost is not known exactly, the bound is the highest cost.
    """
    statistics = evidence.own_statistics
    confidence = evidence.settings.confidence
    costs = evidence.plan.costs
    if costs is None or costs.budget is None or statistics.units < 2:
        return
    cost = Estimators(evidence.plan, statistics, confidence).compute("cost")
    upper = costs.highest
    bound: Bound = "finite_sample"
    if costs.is_exact and costs.budget < costs.highest:
        stakes = StakeSums.of(statistics.sums, BUDGET_STAKE, statistics.units)
        saved = averaged_bound(stakes, evidence.alpha, highest=max(0.0, stakes.total / stakes.shares))
        upper = min(upper, costs.budget - saved * (costs.highest - costs.budget))
        # Units beyond the cap count for less in the bound, and they may be the costly ones.
        if statistics.sums.get("over_cap"):
            stderrs = t_quantile(1 - min(evidence.alpha, (1 - confidence) / 2), statistics.units)
            upper = max(upper, (cost.value or 0.0) + stderrs * (cost.stderr or 0.0))
            bound = "asymptotic"
    message = f"A decision costs at most {upper:.4g} on average; the budget is {costs.budget:g}."
    if not costs.is_exact:
        message += " A closer bound needs the policy's probability of every action."
    yield make_rule("budget", upper <= costs.budget, "inconclusive", message, upper, costs.budget, bound)

    lower = min(cost.low or 0.0, costs.highest)
    ending = ", which is over the budget." if lower > costs.budget else "."
    message = f"A decision costs at least {lower:.4g} on average{ending}"
    yield make_rule("budget_harm", lower <= costs.budget, "reject", message, lower, costs.budget, "asymptotic")
