"""The rules that a policy keeps its budget, and the limit on each action's share."""

from collections.abc import Iterator

from crm_spark.findings import Record

from ..bounds.betting import stake_lower_bound
from ..estimators import Estimate, Estimators, t_quantile
from ..limit_terms import Limit, limits_of
from ..normaliser_band import unseen_share
from .base import Bound, Evidence, Rule, make_rule

# The confidence at which a policy that is not on trial is taken to break a limit.
SURE = 0.999


class LimitUse(Record):
    """How much of one limit a policy uses, on the rows that judge the model itself."""

    action: str | None  # whose share of the decisions is limited. None for the budget
    limit: float
    use: Estimate  # that share, or the mean cost of a decision
    upper: float  # a one-sided upper bound on the use
    upper_kind: Bound
    is_kept: bool  # the bound is within the limit


def limit_uses(evidence: Evidence) -> tuple[LimitUse, ...]:
    """Return the policy's use of the budget, and then of each limit on a share. With too few rows, return none."""
    if evidence.own_statistics.units < 2:
        return ()
    return tuple(_use_of(limit, evidence) for limit in limits_of(evidence.plan))


def _use_of(limit: Limit, evidence: Evidence) -> LimitUse:
    """Return the estimate of one limit's use, and its upper bound, which comes from betting on what is left of it."""
    statistics = evidence.own_statistics
    confidence = evidence.settings.confidence
    use = Estimators(evidence.plan, statistics, confidence).to_estimate(statistics.mean({limit.use: 1}))
    upper = limit.highest
    kind: Bound = "finite_sample"
    if limit.has_stake:
        left = stake_lower_bound(evidence.plan, statistics, limit.stake_name, evidence.alpha)
        upper = limit.limit - left * limit.max_row_loss
        # Units beyond the cap and rows beyond the range count for less in that bound, and they may use the most.
        if statistics.sums.get("over_cap") or limit.is_range_assumed:
            stderrs = t_quantile(1 - min(evidence.alpha, (1 - confidence) / 2), statistics.units)
            upper = max(upper, (use.value or 0.0) + stderrs * (use.stderr or 0.0))
            kind = "asymptotic"
        if limit.is_weighted:  # choices that the log does not show may cost anything
            upper += unseen_share(statistics) * limit.highest
        upper = min(upper, limit.highest)
    is_kept = upper <= limit.limit
    return LimitUse(action=limit.action, limit=limit.limit, use=use, upper=upper, upper_kind=kind, is_kept=is_kept)


def limit_rules(evidence: Evidence) -> Iterator[Rule]:
    """Yield for each limit the rule that it is shown to be kept, and the rule that it is not shown to be broken.

    A promotion needs all of them, so the limits need not share the error rate.
    """
    for limit, found in zip(limits_of(evidence.plan), limit_uses(evidence), strict=False):
        message = f"{_describe(limit, 'at most', found.upper)}; {_name(limit)} is {_amount(limit, limit.limit)}."
        if not limit.is_exact:
            message += " A closer bound needs the policy's probability of every action."
        check = "budget" if limit.action is None else "max_share"
        yield make_rule(check, found.is_kept, "inconclusive", message, found.upper, limit.limit, found.upper_kind)

        lower = min(max(found.use.low or 0.0, 0.0), limit.highest)
        is_over = lower > limit.limit
        message = _describe(limit, "at least", lower) + (f", which is over {_name(limit)}." if is_over else ".")
        yield make_rule(f"{check}_harm", not is_over, "reject", message, lower, limit.limit, "asymptotic")


def broken_limits(evidence: Evidence) -> list[Rule]:
    """Return the failed rules by which the policy is shown, beyond any doubt, to break a limit."""
    evidence = evidence.model_copy(update={"settings": evidence.settings.model_copy(update={"confidence": SURE})})
    return [rule for rule in limit_rules(evidence) if rule.on_failure == "reject" and not rule.passed]


def _describe(limit: Limit, side: str, use: float) -> str:
    if limit.action is None:
        return f"A decision costs {side} {_amount(limit, use)} on average"
    return f"{limit.action!r} takes {side} {_amount(limit, use)} of the decisions"


def _name(limit: Limit) -> str:
    return "the budget" if limit.action is None else "its limit"


def _amount(limit: Limit, use: float) -> str:
    return f"{use:.4g}" if limit.action is None else f"{100 * use:.4g}%"
