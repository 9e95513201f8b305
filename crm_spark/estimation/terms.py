"""Per-row and per-unit formulas, written once for NumPy arrays and Spark columns alike.

A scan computes `row_terms`, adds them up within each unit, computes `unit_totals`, and adds those up. Where rows are
independent, each row is a unit.
"""

from dataclasses import dataclass
from typing import Any, Protocol

from .plan import Comparison, Form, Plan

Array = Any

# Large bets have their log-wealth summed exactly. For small ones a bound from two moments is nearly as tight.
EXACT_BETS = (0.75, 0.25, 0.08)
SMALL_BETS = (0.025, 0.008, 0.0025, 0.0007, 0.00015)
WEIGHT_EDGES = (0.1, 0.5, 2.0, 5.0, 10.0, 30.0, 100.0, 1000.0)
# Only so that squares stay finite. Lowering a candidate's weight can only lower its bound.
MAX_WEIGHT = 1e100


class Namespace(Protocol):
    def minimum(self, a: Array, b: Array, /) -> Array: ...

    def maximum(self, a: Array, b: Array, /) -> Array: ...

    def where(self, condition: Array, a: Array, b: Array, /) -> Array: ...

    def log1p(self, a: Array, /) -> Array: ...


@dataclass(frozen=True)
class Rows:
    """What the estimators know of each row. Rewards, observed or predicted, are on [0, 1]."""

    ratio: Array  # the importance weight w = π(a | x) / p
    rewards: tuple[Array, ...]  # one for each of the plan's outcomes
    weight: Array | None = None  # 1 / the probability that the row was kept
    champion_ratio: Array | None = None
    distance: Array | None = None  # total variation between the policy and the champion at x
    expected_reward: Array | None = None  # the reward model's q(x, π)
    logged_reward: Array | None = None  # its q(x, a)
    greedy_ratio: Array | None = None  # w of the policy that acts on the reward model
    greedy_expected_reward: Array | None = None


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
    return f"gain:{comparison.key}" if form == "logger" else f"{form}:{comparison.key}"


def row_terms(xp: Namespace, plan: Plan, rows: Rows) -> RowTerms:
    w, reward = rows.ratio, rows.rewards[0]
    centred = reward - plan.pivot
    moments = {"w": w, "r": centred, "wr": w * centred}
    sums = {f"reward:{index}": rows.rewards[index] for index in range(1, len(plan.outcomes))}
    for comparison in plan.comparisons:
        outcome = rows.rewards[comparison.outcome]
        shift = w - (1 if comparison.reference == "logger" else rows.champion_ratio)
        moments[f"gain:{comparison.key}"] = shift * outcome
        if comparison.reference == "champion":
            moments["shift"] = shift
            for form in comparison.forms:
                moments[bounded_name(comparison, form)] = bounded_gain(xp, form, rows, outcome, plan.propensity_floor)
    if plan.clip is not None:
        clipped = xp.minimum(w, plan.clip)
        moments |= {"clipped_w": clipped, "clipped_wr": clipped * centred}
    if plan.smoothing is not None:
        moments["smoothed"] = xp.log1p(w * reward * plan.smoothing) / plan.smoothing - plan.pivot
    if plan.switch is not None:
        assert rows.expected_reward is not None
        residual = w * (reward - rows.logged_reward)
        moments["direct"] = rows.expected_reward - plan.pivot
        moments |= {"residual": residual, "switched": xp.where(w <= plan.switch, residual, 0.0)}
    if plan.against_reward_model:
        assert rows.expected_reward is not None
        predicted_gain = rows.expected_reward - rows.greedy_expected_reward
        moments["robust_gain"] = predicted_gain + (w - rows.greedy_ratio) * (reward - rows.logged_reward)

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


def pair_name(a: str, b: str) -> str:
    return "*".join(sorted((a, b)))


def moment_pairs(plan: Plan) -> list[tuple[str, str]]:
    """The co-moments that some estimator needs: those within each of these groups."""
    groups = [["w", "wr"], ["r"]]
    for comparison in plan.comparisons:
        control = "w" if comparison.reference == "logger" else "shift"
        groups += [[f"gain:{comparison.key}", control], ["w", control]]
    if plan.clip is not None:
        groups.append(["clipped_w", "clipped_wr"])
    if plan.smoothing is not None:
        groups.append(["smoothed"])
    if plan.switch is not None:
        groups += [["direct", "residual", "w"], ["direct", "switched"]]
    if plan.against_reward_model:
        groups.append(["robust_gain"])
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
    for comparison in plan.comparisons:
        for form in comparison.forms:
            name = bounded_name(comparison, form)
            stake = unit[name] if plan.unit_cap is None else unit[name] / xp.maximum(unit["size"], plan.unit_cap)
            totals |= {f"stake:{name}": stake, f"stake_squared:{name}": stake * stake}
            totals |= {f"wealth:{name}:{bet}": xp.log1p(stake * bet) for bet in exact_bets(plan, comparison)}
    if plan.unit_cap is not None:
        totals["over_cap"] = xp.maximum(unit["size"] - plan.unit_cap, 0.0)
    return totals
