"""What is bet on: a term for each row that has a floor, and whose mean is the lift. docs/gate.md has the proofs."""

from .plan import Comparison, Control, Form
from .rows import Array, Namespace, Rows

# The differences in weights up to which a control may reach.
REACHES = (0.25, 0.5, 1.0, 2.0, 3.0, 5.0, 10.0, 20.0, 50.0, 200.0)


def stake_name(comparison: Comparison, form: Form | None = None) -> str:
    form = form or comparison.forms[0]
    return f"{'controlled' if comparison.control else 'gain' if form == 'logger' else form}:{comparison.key}"


def bounded_gain(xp: Namespace, form: Form, rows: Rows, reward: Array) -> Array:
    """At least -1. Where either policy takes actions that the logger never does, its mean is less than the lift."""
    w, other = rows.ratio, rows.champion_ratio
    if form == "logger":
        return (w - 1) * reward
    if form == "complement":
        return w * reward + other * (1 - reward) - 1
    return xp.maximum(w - other, 0.0) * reward + xp.maximum(-(w - other), 0.0) * (1 - reward) - rows.distance


def covered(xp: Namespace, gain: Array, logger: Array, reach: float) -> Array:
    """From one action's gain in probability, and the logger's own. Its sum is the mean clipped gain in weight."""
    return xp.minimum(xp.maximum(gain, 0.0), logger * reach)


def level_of(xp: Namespace, control: Control, rows: Rows) -> Array:
    if control.levels is None:
        return control.level
    return xp.minimum(xp.maximum(rows.expected_reward, control.levels[0]), control.levels[1])


def stake(xp: Namespace, comparison: Comparison, rows: Rows, index: int) -> Array:
    """At least −`comparison.most_lost`, for the comparison at this index of its plan."""
    gain = bounded_gain(xp, comparison.forms[0], rows, rows.rewards[comparison.outcome])
    if (control := comparison.control) is None:
        return gain

    def surprise(weight: Array, reach: float, mean: Array) -> Array:
        clipped = xp.minimum(weight, reach)
        return (clipped if rows.is_known is None else clipped * rows.is_known) - mean

    level, gains = level_of(xp, control, rows), rows.covered_gains[index]
    if comparison.reference == "logger":
        return gain - surprise(rows.ratio, control.reach + 1, gains) * level
    shift = rows.ratio - rows.champion_ratio
    above = surprise(xp.maximum(shift, 0.0), control.reach, gains)
    below = surprise(xp.maximum(-shift, 0.0), control.reach, rows.covered_losses[index])
    return gain - above * level - below * (1 - level)


def excess_terms(xp: Namespace, comparison: Comparison, rows: Rows) -> dict[str, Array]:
    """The noise in the weights that a control of each reach would leave."""
    shift = rows.ratio - (1 if comparison.reference == "logger" else rows.champion_ratio)
    sides = {"above": shift} | ({} if comparison.reference == "logger" else {"below": -shift})
    left = {(side, reach): xp.maximum(one - reach, 0.0) for side, one in sides.items() for reach in REACHES}
    return {f"{side}:{comparison.reference}:{reach}": one * one for (side, reach), one in left.items()}
