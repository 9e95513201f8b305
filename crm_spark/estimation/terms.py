"""Per-row and per-unit formulas, written once for NumPy arrays and Spark columns alike.

A scan computes `row_terms`, adds them up within each unit, computes `unit_totals`, and adds those up. Where rows are
independent, each row is a unit.
"""

from dataclasses import dataclass

from .estimators import estimators_for
from .estimators.base import WEIGHT, lift_terms
from .estimators.costs import SPENT
from .plan import Comparison, Form, Plan
from .rows import Array, Namespace, Rows
from .statistics import pair_name

# Large bets have their log-wealth summed exactly. For small ones a bound from two moments is nearly as tight.
EXACT_BETS = (0.75, 0.25, 0.08)
SMALL_BETS = (0.025, 0.008, 0.0025, 0.0007, 0.00015)
WEIGHT_EDGES = (0.1, 0.5, 2.0, 5.0, 10.0, 30.0, 100.0, 1000.0)
# (budget − cost) / (highest cost − budget), which is at least −1.
SAVED = "saved"
# Only so that squares stay finite. Lowering a candidate's weight can only lower its bound.
MAX_WEIGHT = 1e100


@dataclass(frozen=True)
class RowTerms:
    moments: dict[str, Array]  # need a variance, so they are added up by unit first
    sums: dict[str, Array]
    maxima: dict[str, Array]


def bounded_gain(xp: Namespace, form: Form, rows: Rows, reward: Array, floor: float | None) -> Array:
    """A term that is at least -1, and whose mean is the lift (times `floor` in that form).

    Where either policy takes actions that the logger never does, the mean is less than the lift, which is the safe
    side. The floor form is the exception: it relies on the logger giving every action at least the floor, so its
    bound is lowered where the log shows otherwise.
    """
    w, other = rows.ratio, rows.champion_ratio
    if form == "logger":
        return (w - 1) * reward
    if form == "floor":
        return (w - other) * reward * floor
    if form == "complement":
        return w * reward + other * (1 - reward) - 1
    return xp.maximum(w - other, 0.0) * reward + xp.maximum(-(w - other), 0.0) * (1 - reward) - rows.distance


def bounded_name(comparison: Comparison, form: Form) -> str:
    return lift_terms(comparison)[0] if form == "logger" else f"{form}:{comparison.key}"


def row_terms(xp: Namespace, plan: Plan, rows: Rows) -> RowTerms:
    w, terms = rows.ratio, {term: None for one in estimators_for(plan).values() for term in one.terms}
    moments: dict[str, Array] = {term: term.of_rows(xp, plan, rows) for term in terms}
    sums = {f"reward:{index}": rows.rewards[index] for index in range(1, len(plan.outcomes))}
    for comparison in plan.comparisons:
        outcome = rows.rewards[comparison.outcome]
        moments |= {term: term.of_rows(xp, plan, rows) for term in lift_terms(comparison)}
        if comparison.reference == "champion":
            for form in comparison.forms:
                moments[bounded_name(comparison, form)] = bounded_gain(xp, form, rows, outcome, plan.propensity_floor)

    if rows.weight is not None:
        moments = {name: term * rows.weight for name, term in moments.items()} | {"size": rows.weight}
        sums = {name: term * rows.weight for name, term in sums.items()}
        sums["row_w_squared"] = moments["w"] * moments["w"]
    if plan.histogram:
        sums |= histogram_terms(xp, w, histogram_basis(rows))
    return RowTerms(moments, sums, {"w": w})


def histogram_basis(rows: Rows) -> dict[str, Array]:
    """Between two edges, every term of the histogram is a multiple of one of these."""
    size, w, reward = 1.0 if rows.weight is None else rows.weight, rows.ratio, rows.rewards[0]
    return {"size": size, "w": w * size, "r": reward * size, "wr": w * reward * size}


def histogram_terms(xp: Namespace, w: Array, basis: dict[str, Array]) -> dict[str, Array]:
    """For one row; or for rows that lie between the same two edges as `w`, given the sums of their `basis`."""
    terms = {}
    for edge in WEIGHT_EDGES:
        terms[f"above:{edge}"] = xp.where(w > edge, basis["size"], 0.0)
        terms[f"cut_w:{edge}"] = xp.where(w > edge, basis["size"] * edge, basis["w"])
        terms[f"cut_wr:{edge}"] = xp.where(w > edge, basis["r"] * edge, basis["wr"])
    return terms


def moment_pairs(plan: Plan) -> list[tuple[str, str]]:
    """The co-moments that some estimator needs: those within each of these groups."""
    groups: list[list[str]] = [list(estimator.terms) for estimator in estimators_for(plan).values()]
    for comparison in plan.comparisons:
        gain, control = lift_terms(comparison)
        groups += [[gain, control], [WEIGHT, control]]
    if plan.unit_cap is not None:
        groups = [[*group, "size"] for group in groups]
    return sorted({(a, b) for group in groups for a in group for b in group if a <= b})


def exact_bets(plan: Plan, comparison: Comparison) -> tuple[float, ...]:
    if comparison.bet is None:
        return EXACT_BETS
    return (comparison.bet, *(EXACT_BETS if plan.always_grid else ()))


def unit_totals(xp: Namespace, plan: Plan, unit: dict[str, Array]) -> dict[str, Array]:
    """What to add up over units, given each unit's sums of the row terms' `moments`."""
    pairs = moment_pairs(plan)
    totals = {f"mean:{name}": unit[name] for name in sorted({name for pair in pairs for name in pair})}
    totals |= {f"product:{pair_name(a, b)}": unit[a] * unit[b] for a, b in pairs}
    bounded = {bounded_name(one, form): exact_bets(plan, one) for one in plan.comparisons for form in one.forms}
    if (costs := plan.costs) and costs.is_exact and costs.budget is not None and costs.budget < costs.highest:
        saved = -unit[SPENT] + (costs.budget if plan.unit_cap is None else unit["size"] * costs.budget)
        unit, bounded = unit | {SAVED: saved / (costs.highest - costs.budget)}, bounded | {SAVED: EXACT_BETS}
    for name, bets in bounded.items():
        stake = unit[name] if plan.unit_cap is None else unit[name] / xp.maximum(unit["size"], plan.unit_cap)
        totals |= {f"stake:{name}": stake, f"stake_squared:{name}": stake * stake}
        totals |= {f"wealth:{name}:{bet}": xp.log1p(stake * bet) for bet in bets}
    if plan.unit_cap is not None:
        totals["over_cap"] = xp.maximum(unit["size"] - plan.unit_cap, 0.0)
    return totals
