"""What a scan adds up, as per-row and per-unit formulas that run on NumPy arrays and Spark columns alike.

A scan computes `row_terms`, adds them up within each unit, computes `unit_totals`, and adds those up. Where rows are
independent, each row is a unit. The keys that these functions return are a stored format.
"""

from collections.abc import Collection
from dataclasses import dataclass

from .betting_stakes import control_level, excess_weight_terms, stake, stake_name
from .bounds.wealth import EXACT_BETS
from .estimators import estimators_for
from .estimators.base import REWARD, WEIGHT, controlled_terms, lift_terms
from .limit_terms import limits_of, share_limits_of
from .plan import Plan
from .rows import Array, Namespace, Rows
from .statistics import BUCKET, DAY, DAY_ACTION, pair_name

# The edges of the weights' histogram.
WEIGHT_EDGES = (0.1, 0.5, 2.0, 5.0, 10.0, 30.0, 100.0, 1000.0)
# Only so that squares stay finite. Lowering a candidate's weight can only lower its bound.
MAX_WEIGHT = 1e100

# The total weight of the rows whose logger's distribution is not known, and which so have no control.
UNCONTROLLED = "uncontrolled"


@dataclass(frozen=True)
class RowTerms:
    """Each row's terms, by how they are aggregated."""

    moments: dict[str, Array]  # need a variance, so they are added up by unit first
    sums: dict[str, Array]
    maxima: dict[str, Array]


def _agreement_terms(rows: Rows) -> dict[str, Array]:
    """Return the sums from which `logger_drift` regresses each outcome on π of the logged action."""
    agreement = rows.ratio * rows.propensity
    terms = {"agreement": agreement, "agreement_squared": agreement * agreement, "reward:0": rows.rewards[0]}
    return terms | {f"agreement_reward:{index}": agreement * reward for index, reward in enumerate(rows.rewards)}


def row_terms(xp: Namespace, plan: Plan, rows: Rows) -> RowTerms:
    """Compute every per-row term that the plan's estimators and bounds need, times the row weight if there is one."""
    estimator_terms = dict.fromkeys(term for estimator in estimators_for(plan).values() for term in estimator.terms)
    moments: dict[str, Array] = {term: term.of_rows(xp, plan, rows) for term in estimator_terms}
    moments |= {limit.use: limit.use.of_rows(xp, plan, rows) for limit in share_limits_of(plan)}
    sums = {f"reward:{index}": rows.rewards[index] for index in range(1, len(plan.outcomes))}
    if plan.action_cells:
        sums |= _agreement_terms(rows)
    for index, comparison in enumerate(plan.comparisons):
        moments |= {term: term.of_rows(xp, plan, rows) for term in lift_terms(comparison)}
        moments[stake_name(comparison)] = stake(xp, comparison, rows, index)
        if comparison.control and comparison.control.levels:
            sums[f"level:{comparison.key}"] = control_level(xp, comparison.control, rows)
            sums[UNCONTROLLED] = rows.ratio * 0.0 if rows.is_known is None else 1 - rows.is_known
        if plan.is_pilot:
            sums |= excess_weight_terms(xp, comparison, rows)

    if rows.weight is not None:
        moments = {name: term * rows.weight for name, term in moments.items()} | {"size": rows.weight}
        sums = {name: term * rows.weight for name, term in sums.items()}
        sums["row_w_squared"] = moments["w"] * moments["w"]
    if plan.histogram:
        sums |= histogram_terms(xp, rows.ratio, histogram_basis(rows))
    return RowTerms(moments, sums, {"w": rows.ratio})


def histogram_basis(rows: Rows) -> dict[str, Array]:
    """Return 1, w, r and w r, each times the row weight.

    Between two edges, every term of the histogram is a multiple of one of these. So a scan may add up just these four
    for each bin, and apply `histogram_terms` to the sums.
    """
    size = 1.0 if rows.weight is None else rows.weight
    reward = rows.rewards[0]
    return {"size": size, "w": rows.ratio * size, "r": reward * size, "wr": rows.ratio * reward * size}


def histogram_terms(xp: Namespace, w: Array, basis: dict[str, Array]) -> dict[str, Array]:
    """Return 1{w > M}, min(w, M) and min(w, M) r for each edge M, each times the row weight.

    `basis` is the `histogram_basis` of one row, or its sum over rows that lie between the same two edges as `w`.
    """
    terms = {}
    for edge in WEIGHT_EDGES:
        terms[f"above:{edge}"] = xp.where(w > edge, basis["size"], 0.0)
        terms[f"cut_w:{edge}"] = xp.where(w > edge, basis["size"] * edge, basis["w"])
        terms[f"cut_wr:{edge}"] = xp.where(w > edge, basis["r"] * edge, basis["wr"])
    return terms


def moment_pairs(plan: Plan) -> list[tuple[str, str]]:
    """Return the pairs of terms whose co-moments some estimate needs: those that it combines with each other."""
    groups: list[list[str]] = [list(estimator.terms) for estimator in estimators_for(plan).values()]
    groups += [[limit.use] for limit in share_limits_of(plan)]
    for comparison in plan.comparisons:
        gain, weight = lift_terms(comparison)
        groups += [[gain, weight], [WEIGHT, weight], list(controlled_terms(comparison))]
        if plan.by_day:
            groups.append([stake_name(comparison)])
    if plan.unit_cap is not None:
        groups = [[*group, "size"] for group in groups]
    return sorted({(a, b) for group in groups for a in group for b in group if a <= b})


def unit_totals(xp: Namespace, plan: Plan, unit: dict[str, Array]) -> dict[str, Array]:
    """Return what to add up over units, given each unit's sums of the row terms' `moments`.

    With a cap on units, each unit's stakes are divided by the larger of its size and the cap. That keeps them at −1 or
    above without any figure from the sample, and makes a unit beyond the cap count for only as much as the cap.
    """
    pairs = moment_pairs(plan)
    totals = {f"mean:{name}": unit[name] for name in sorted({name for pair in pairs for name in pair})}
    totals |= {f"product:{pair_name(a, b)}": unit[a] * unit[b] for a, b in pairs}
    stakes = _unit_stakes(xp, plan, unit)
    if plan.unit_cap is not None:
        divisor = xp.maximum(unit["size"], plan.unit_cap)
        stakes = {name: value / divisor for name, value in stakes.items()}
        share = unit["size"] / divisor
        totals |= {"share": share, "share_squared": share * share}
        totals |= {f"stake_share:{name}": value * share for name, value in stakes.items()}
        totals["over_cap"] = xp.maximum(unit["size"] - plan.unit_cap, 0.0)
    for name, value in stakes.items():
        totals |= {f"stake:{name}": value, f"stake_squared:{name}": value * value}
        totals |= {f"wealth:{name}:{bet}": xp.log1p(value * bet) for bet in EXACT_BETS}
    return totals


def _unit_stakes(xp: Namespace, plan: Plan, unit: dict[str, Array]) -> dict[str, Array]:
    """Return each unit's stake on every lift and every limit, scaled so that none is below minus the unit's size."""
    stakes = {}
    for comparison in plan.comparisons:
        name = stake_name(comparison)
        stakes[name] = unit[name] * (1 / comparison.max_row_loss)
    size = 1.0 if plan.unit_cap is None else unit["size"]
    for limit in limits_of(plan):
        if limit.has_stake:
            stakes[limit.stake_name] = limit.stake(xp, unit[limit.use], size)
    return stakes


def totals_kept_in_table(table: str, plan: Plan, totals: Collection[str]) -> list[str]:
    """Return those of the keys in `totals` that the named table stores: none, if the plan has no such table."""
    if table == BUCKET and plan.betting == "aimed":
        return [key for key in totals if key.startswith(("stake", "wealth:", "share"))]
    if table == DAY_ACTION and plan.action_cells:
        return [key for key in totals if key.startswith(("agreement", "reward:", "mean:size"))]
    if table == DAY and plan.by_day:
        terms = {REWARD, "size"}
        for comparison in plan.comparisons:
            terms |= {*lift_terms(comparison), stake_name(comparison)}
        means = {f"mean:{term}" for term in terms}
        return [key for key in totals if key in means or key.startswith("reward:")]
    return []
