"""Everything that is reported about one policy on one set of rows."""

from typing import Any, Literal

from crm_spark.findings import Finding, Record, warning

from .estimators import Estimate, Estimators
from .estimators.weighted import crm_penalty
from .lift_bounds import LiftBounds, Standard
from .limit_terms import share_limits_of
from .plan import Comparison, Plan
from .row_terms import WEIGHT_EDGES
from .statistics import Statistics

# Weights above this make up the tail.
TAIL_EDGE = 10.0


class Lift(Record):
    """The improvement over a reference policy, in the feedback's units. It is positive when better, even for a loss."""

    value: float | None = None  # the best estimate, paired on the same rows: by β-IPS, with any control variate
    lower: float | None = None  # a one-sided lower bound: the least of those that the gate judges
    confidence: float | None = None  # of `lower`. It is above `gate.confidence` where several tries share that
    lower_kind: Literal["finite_sample", "asymptotic"] = "finite_sample"
    stderr: float | None = None  # of `value`, on these rows and days
    low: float | None = None  # the ends of a two-sided, asymptotic interval around `value`
    high: float | None = None
    ips: Estimate | None = None  # the same lift by plain IPS, which is the noisiest
    beta_ips: Estimate = Estimate()  # by β-IPS alone
    controlled: Estimate | None = None  # by the control variate alone, if there is one


class GuardrailLift(Record):
    """How a policy changes one guardrail column."""

    column: str
    logged: float  # the logger's mean of the column
    lift: Lift  # over the logger
    champion_lift: Lift | None = None


class WeightBin(Record):
    """One bin of the histogram of importance weights."""

    above: float
    up_to: float | None  # None in the last bin
    row_share: float
    weight_share: float | None  # of the sum of the importance weights; None if that is 0


class ClipPoint(Record):
    """The estimates of a policy's value when every importance weight is cut at `clip`."""

    clip: float
    ips: float
    snips: float | None


class PolicySummary(Record, extra="allow"):
    """One policy on some rows: its mean feedback by each estimator, its lift, and diagnostics of its weights."""

    rows: int = 0
    units: int = 0  # independent groups of rows. Without `logs.unit`, each row is one
    logged: Estimate = Estimate()  # the logger's own mean feedback
    ips: Estimate = Estimate()  # inverse propensity scoring
    snips: Estimate = Estimate()  # self-normalised IPS
    beta_ips: Estimate = Estimate()  # IPS with the baseline of least variance
    clipped_ips: Estimate | None = None
    log_smoothing: Estimate | None = None  # a pessimistic IPS
    marginalised_ips: Estimate | None = None  # biased where the actions of one group differ
    marginalised_snips: Estimate | None = None
    direct: Estimate | None = None  # the reward model's prediction. This and the next three need a reward model
    doubly_robust: Estimate | None = None
    self_normalised_dr: Estimate | None = None
    switch_dr: Estimate | None = None
    crm_penalty: float | None = None  # POEM's variance penalty, for the feedback scaled to [0, 1]
    normaliser: Estimate = Estimate()  # the mean importance weight S, which should be near 1
    ess: float = 0.0  # the effective sample size, in rows
    unit_ess: float = 0.0  # the same in units
    max_weight: float | None = None
    tail_share: float | None = None  # the share of the importance weight in weights above 10
    unit_cap: float | None = None  # the most row weight that one unit counts for in a finite-sample bound
    capped_share: float | None = None  # the share of the row weight that this cap cuts
    lift: Lift = Lift()  # over the logger
    champion_lift: Lift | None = None  # over the champion or the incumbent, if there is one
    lift_over_reward_model: Estimate | None = None  # over acting greedily on the reward model
    cost: Estimate | None = None  # of one decision, where the config has `costs`
    shares: dict[str, Estimate] = {}  # of the decisions, for each action in `costs.max_share`
    guardrails: tuple[GuardrailLift, ...] = ()
    weight_histogram: tuple[WeightBin, ...] = ()
    clip_sensitivity: tuple[ClipPoint, ...] = ()
    warnings: tuple[Finding, ...] = ()
    assumptions: tuple[str, ...] = ()  # what the estimates rest on, beyond true propensities


def summarise(
    plan: Plan, statistics: Statistics, confidence: float = 0.95, standard: Standard | None = None
) -> PolicySummary:
    """Compute every estimate, lift and diagnostic that the plan allows, from one policy's statistics.

    The intervals have this `confidence`. So have the lifts' lower bounds, unless they must meet another `standard`.
    """
    if not statistics.rows:
        return PolicySummary()
    estimators = Estimators(plan, statistics, confidence)

    def lift(comparison: Comparison | None) -> Lift | None:
        return _lift(estimators, comparison, standard or Standard(1 - confidence)) if comparison else None

    estimates: dict[str, Any] = estimators.estimates()
    histogram = _weight_histogram(statistics) if plan.histogram else ()
    guardrails = tuple(
        GuardrailLift(
            column=outcome.name,
            logged=outcome.from_reward(estimators.logged_reward(index)),
            lift=lift(plan.comparison("logger", index)) or Lift(),
            champion_lift=lift(plan.comparison("champion", index)),
        )
        for index, outcome in enumerate(plan.outcomes[1:], start=1)
    )
    shares = {
        str(limit.action): estimators.to_estimate(statistics.mean({limit.use: 1})) for limit in share_limits_of(plan)
    }
    return PolicySummary(
        rows=statistics.rows,
        units=statistics.units,
        **estimates,
        crm_penalty=None if plan.clip is None else crm_penalty(estimators),
        ess=estimators.ess(),
        unit_ess=estimators.unit_ess(),
        max_weight=statistics.maxima["w"],
        tail_share=_tail_share(histogram),
        unit_cap=plan.unit_cap,
        capped_share=None if plan.unit_cap is None else statistics.sums["over_cap"] / statistics.weight,
        lift=lift(plan.comparison("logger")) or Lift(),
        champion_lift=lift(plan.comparison("champion")),
        shares=shares,
        guardrails=guardrails,
        weight_histogram=histogram,
        clip_sensitivity=_clip_sensitivity(plan, statistics) if plan.histogram else (),
        warnings=_range_warnings(plan, estimates["ips"]),
        assumptions=() if standard and standard.is_segment else plan.assumptions,
    )


def _lift(estimators: Estimators, comparison: Comparison, standard: Standard) -> Lift:
    """Return one comparison's estimates and its lower bound."""
    bounds = LiftBounds(estimators.plan, estimators.statistics, comparison, standard)
    return Lift(
        **estimators.controlled_lift(comparison).model_dump(include={"value", "stderr", "low", "high"}),
        lower=bounds.lower,
        confidence=round(1 - standard.alpha, 12),
        lower_kind="asymptotic" if bounds.is_asymptotic else "finite_sample",
        ips=estimators.lift(comparison),
        beta_ips=estimators.beta_lift(comparison),
        controlled=estimators.controlled_lift(comparison, baseline=0.0) if comparison.control else None,
    )


def combine_bounds_and_estimates(bounded: PolicySummary, estimated: PolicySummary) -> PolicySummary:
    """Return `estimated`, with the lower bounds and the guardrails of `bounded`, another summary of the same rows."""
    update: dict[str, Any] = {"guardrails": bounded.guardrails}
    for name in ("lift", "champion_lift"):
        if lift := getattr(bounded, name):
            estimate = getattr(estimated, name)
            bound = lift.model_dump(include={"confidence", "lower_kind"}) | {"lower": min(lift.lower, estimate.value)}
            update[name] = estimate.model_copy(update=bound)
    return estimated.model_copy(update=update)


def _weight_histogram(statistics: Statistics) -> tuple[WeightBin, ...]:
    """Return the bins, as differences between the rows, and the weight, that lie above neighbouring edges."""
    total_weight = statistics.units * statistics.means["w"]
    rows_above = [statistics.weight]
    weight_above = [total_weight]
    for edge in WEIGHT_EDGES:
        rows = statistics.sums[f"above:{edge}"]
        rows_above.append(rows)
        weight_above.append(total_weight - statistics.sums[f"cut_w:{edge}"] + edge * rows if rows else 0.0)
    rows_above.append(0.0)
    weight_above.append(0.0)

    upper_edges: list[float | None] = [*WEIGHT_EDGES, None]
    bins = []
    for index, lower_edge in enumerate((0.0, *WEIGHT_EDGES)):
        rows = max(0.0, rows_above[index] - rows_above[index + 1])
        weight = max(0.0, weight_above[index] - weight_above[index + 1])
        bins.append(
            WeightBin(
                above=lower_edge,
                up_to=upper_edges[index],
                row_share=rows / statistics.weight,
                weight_share=weight / total_weight if total_weight else None,
            )
        )
    return tuple(bins)


def _tail_share(histogram: tuple[WeightBin, ...]) -> float | None:
    """Return the share of the weight that lies above `TAIL_EDGE`, or None if the histogram has no shares."""
    tail = [weight_bin for weight_bin in histogram if weight_bin.above >= TAIL_EDGE]
    shares = [weight_bin.weight_share for weight_bin in tail if weight_bin.weight_share is not None]
    return sum(shares) if shares else None


def _clip_sensitivity(plan: Plan, statistics: Statistics) -> tuple[ClipPoint, ...]:
    """Return IPS and SNIPS with the weights clipped at each of the histogram's edges above 1."""
    outcome = plan.outcomes[0]
    points = []
    for edge in WEIGHT_EDGES:
        if edge <= 1:
            continue
        weight = statistics.sums[f"cut_w:{edge}"]
        weighted_reward = statistics.sums[f"cut_wr:{edge}"]
        ips = (outcome.worst * weight + outcome.slope * weighted_reward) / statistics.weight
        snips = outcome.from_reward(weighted_reward / weight) if weight else None
        points.append(ClipPoint(clip=edge, ips=ips, snips=snips))
    return tuple(points)


def _range_warnings(plan: Plan, ips: Estimate) -> tuple[Finding, ...]:
    """Return a warning if IPS lies outside the feedback's range."""
    outcome = plan.outcomes[0]
    slack = 1e-9 * outcome.span
    if ips.value is None or outcome.low - slack <= ips.value <= outcome.high + slack:
        return ()
    return (
        warning(
            "ips_outside_range",
            f"IPS is {ips.value:.4g}, outside the feedback's range [{outcome.low:g}, {outcome.high:g}].",
            "The weights do not average 1 on these rows. Read SNIPS and the ESS instead.",
        ),
    )
