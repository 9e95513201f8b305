"""The worlds that the gate is tried in.

In `NULL_WORLDS` a promotion is an error, and in `BETTER_WORLDS` a failure to promote is a loss.
"""

from dataclasses import replace

import numpy as np
from scipy.special import ndtri

from .world import Kind, World

MILD, MILD_CANDIDATE = (0.4, 0.3, 0.2, 0.1), (0.1, 0.5, 0.2, 0.2)
HEAVY, HEAVY_CANDIDATE = (0.9, 0.09, 0.0099, 0.0001), (0.6, 0.3, 0.08, 0.02)
SKEWED, SKEWED_CANDIDATE = (0.9, 0.09, 0.009, 0.001), (0.5, 0.3, 0.15, 0.05)
FLAT, BETTER = (0.3, 0.3, 0.3, 0.3), (0.3, 0.45, 0.3, 0.3)
NEAR = (0.15, 0.4, 0.25, 0.2)
UNEQUAL = (Kind(0.8, 1, mood=0.25), Kind(0.18, 5, mood=0.25), Kind(0.02, 50, mood=0.25))
# One unit in 2,500 is a giant whom the candidate harms by as much as it helps all the others.
GIANTS = (Kind(0.9996), Kind(0.0004, 1000, (0.0, -0.525, 0.0, 0.0)))
GIANT_REWARDS = (0.45, 0.6, 0.45, 0.45)
ZIPF = tuple(Kind(2.0 ** (-1.5 * k) / sum(2.0 ** (-1.5 * j) for j in range(11)), 2**k, mood=0.1) for k in range(11))
PREDICTABLE = (Kind(0.5, shift=-0.35), Kind(0.5, shift=0.35))
# Orders with a median of 40. The 99th percentile of the rows' revenue is about 90.
ORDERS = tuple((40 * np.exp(ndtri((np.arange(24) + 0.5) / 24))).tolist()), (1 / 24,) * 24


def _known(world: World) -> World:
    return replace(world, name=f"{world.name}, known logger", is_known=True)


def _exact(world: World) -> World:
    return replace(world, name=f"{world.name}, exact propensities", is_exact=True)


def _mended(share: float) -> tuple[float, ...]:
    """Return a policy that takes the better action with this probability in a rare kind of context.

    The last two actions stand for that context.
    """
    return 0.496, 0.496, 0.008 * (1 - share), 0.008 * share


def _mild(name: str, rewards: tuple[float, ...], units: int = 20_000, **more: object) -> World:
    return replace(World(name, MILD, MILD_CANDIDATE, rewards, units), **more)  # type: ignore[arg-type]


_mild_null = _mild("mild", FLAT)
_heavy = World("heavy tail", HEAVY, HEAVY_CANDIDATE, (0.5, 0.54264, 0.5, 0.05))
_rare_bad = World("rare bad action", (0.5, 0.49995, 0.00005), (0.39, 0.59, 0.02), (0.6, 0.6774, 0.0), 5000)
_unsupported = World("missing support", (0.5, 0.5, 0.0), (0.3, 0.68, 0.02), (0.6, 2 / 3, 0.0))
_as_good = _mild("champion as good", (0.3, 0.45, 0.6, 0.3), champion=NEAR)
_beyond = World("champion beyond the log", (0.5, 0.5, 0.0), (0.2, 0.8, 0.0), (0.3, 0.6, 0.9), champion=(0.3, 0.6, 0.1))
_rare_guardrail = _mild("rare guardrail at its margin", BETTER, complaints=(0.005, 0.015, 0.005, 0.005), margin=0.002)
_heavy_guardrail = World(
    "rare guardrail, harmed at weight 50",
    (0.5, 0.498, 0.002),
    (0.2, 0.7, 0.1),
    (0.3, 0.6, 0.4),
    complaints=(0.0, 0.0, 0.02),
    margin=0.00196,
)
_improved = _mild(
    "the logger improved on day 10 of 14", BETTER, 200_000, days=14, later_logger=(10, (0.3, 0.5, 0.1, 0.1))
)
_rounded = World("rounded propensities", (0.99986, 0.00014), (0.995, 0.005), (0.5, 0.5), 1_000_000, decimals=4)

NULL_WORLDS = (
    _mild_null,
    _known(_mild("dense rewards", (0.8,) * 4)),
    _rare_bad,
    _known(_rare_bad),
    _heavy,
    _known(_heavy),
    _exact(_heavy),
    _unsupported,
    _known(_unsupported),
    _mild("unequal units", FLAT, 5000, kinds=UNEQUAL),
    _mild("one draw per unit", FLAT, 5000, kinds=UNEQUAL, sticky=True),
    _mild("rare giant unit", GIANT_REWARDS, 5000, kinds=GIANTS),
    _mild("rare giant unit, declared", GIANT_REWARDS, 5000, kinds=GIANTS, settings=(("max_unit_weight", 1000),)),
    _mild("row weights", (0.05,) * 4, 50_000, keep_zeros=0.1),
    _as_good,
    _known(_as_good),
    _beyond,
    _known(_beyond),
    World(
        "a floor that an unlogged action breaks",
        (0.5, 0.5, 0.0),
        (0.485, 0.515, 0.0),
        (0.3, 0.6, 0.9),
        champion=(0.495, 0.495, 0.01),
    ),
    _mild("guardrail at its margin", BETTER, complaints=(0.2, 0.3, 0.2, 0.2), margin=0.02),
    _rare_guardrail,
    _known(_rare_guardrail),
    _heavy_guardrail,
    _known(_heavy_guardrail),
    _mild("effects that vary by day", FLAT, 10_000_000, days=14, day_spread=0.02),
    _mild(
        "the candidate learned its days' luck, split by hash",
        FLAT,
        1_000_000,
        days=14,
        day_spread=0.02,
        learns_luck=True,
    ),
    replace(_unsupported, name="missing support, and effects vary by day", units=10**6, days=14, day_spread=0.05),
    _improved,
    replace(_improved, name="the logger improved, and effects vary by day", units=1_000_000, day_spread=0.02),
    replace(_improved, name="the logger improved, on few rows", units=2000, rollout=0.0),
    replace(_improved, name="a rollout, and effects vary by day", units=10**7, day_spread=0.02, rollout=0.05),
    World(
        "a new logger that dropped a bad action",
        (0.5, 0.3, 0.2),
        (0.325, 0.67, 0.005),
        (0.3, 0.31, 0.0),
        200_000,
        days=14,
        later_logger=(7, (0.48, 0.52, 0.0)),
        rollout=0.0,
    ),
    World(
        "a new logger that mends the champion in 1% of rows",
        _mended(0.5),
        _mended(0.7),
        (0.05, 0.05, 0.05, 0.35),
        500_000,
        champion=_mended(0.5),
        days=14,
        later_logger=(10, _mended(0.8)),
        rollout=0.0,
    ),
    _mild(
        "complaints that only the latest logger avoids",
        (0.3, 0.3, 0.3, 0.6),
        200_000,
        complaints=(0.1, 0.3, 0.1, 0.1),
        margin=0.02,
        days=14,
        later_logger=(10, (0.3, 0.4, 0.2, 0.1)),
        rollout=0.0,
        logger=(0.1, 0.7, 0.1, 0.1),
    ),
    World(
        "rare complaints on the latest logger's rare action",
        (0.3, 0.3, 0.4),
        (0.2, 0.7, 0.1),
        (0.3, 0.6, 0.4),
        14_000,
        complaints=(0.0, 0.0, 0.02),
        margin=0.0009,
        days=14,
        later_logger=(9, (0.5, 0.49, 0.01)),
        rollout=0.0,
    ),
    World(
        "a bad action that the latest, known logger seldom takes",
        (0.02, 0.96, 0.02),
        (0.85, 0.1, 0.05),
        (0.9, 0.5, 0.0),
        30_000,
        is_known=True,
        days=30,
        later_logger=(29, (0.78875, 0.21025, 0.001)),
        rollout=0.0,
    ),
    World(
        "complaints on an action that the latest logger dropped",
        (0.4, 0.4, 0.2),
        (0.2, 0.795, 0.005),
        (0.3, 0.6, 0.4),
        100_000,
        complaints=(0.001, 0.001, 0.3),
        margin=0.001,
        days=14,
        later_logger=(7, (0.5, 0.5, 0.0)),
        rollout=0.0,
    ),
    World(
        "days that matter more since the logger changed",
        (0.16, 0.44, 0.2, 0.2),
        MILD_CANDIDATE,
        (0.3, 0.6, 0.3, 0.3),
        3_000_000,
        days=14,
        day_spread=0.02,
        later_logger=(10, (0.4, 0.5, 0.05, 0.05)),
    ),
    _mild(
        "the logger improved a little each day",
        BETTER,
        200_000,
        days=14,
        later_logger=(13, (0.2, 0.5, 0.2, 0.1)),
        drifts=True,
    ),
    World(
        "a new logger that often agrees with the champion",
        (0.6, 0.1, 0.3),
        (0.5, 0.25, 0.25),
        (0.3, 0.6, 0.3),
        200_000,
        champion=(0.6, 0.1, 0.3),
        days=14,
        later_logger=(10, (0.6, 0.3, 0.1)),
    ),
    _mild(
        "complaints that vary by day",
        BETTER,
        10_000_000,
        complaints=(0.2, 0.3, 0.2, 0.2),
        margin=0.02,
        days=14,
        complaint_spread=0.02,
    ),
    # The first three actions stand for a tenth of the contexts. Each propensity is logged 1% too small.
    World(
        "a third logged as 0.33",
        (1 / 30,) * 3 + (0.3,) * 3,
        (0.096, 0.002, 0.002) + (0.3,) * 3,
        (0.05,) * 3 + (0.5,) * 3,
        15_000,
        understated=0.01,
    ),
    World(
        "a guardrail, rounded propensities",
        (0.5, 0.4856, 0.0144),
        (0.1144, 0.6856, 0.2),
        (0.3, 0.6, 0.3),
        1_000_000,
        complaints=(0.2, 0.3, 0.2),
        margin=0.02,
        decimals=3,
    ),
    _rounded,
    _known(_rounded),
    _mild(
        "at a limit of 0.1, unequal units", (0.25, 0.75, 0.25, 0.25), 5000, kinds=UNEQUAL, settings=(("min_lift", 0.1),)
    ),
    _mild("at a limit of 0.1, row weights", (0.0, 0.5, 0.0, 0.0), 5000, keep_zeros=0.02, settings=(("min_lift", 0.1),)),
    _mild("at a limit of −0.03", (0.3, 0.15, 0.3, 0.3), settings=(("min_lift", -0.03),)),
    _known(_mild("predictable rewards", (0.5,) * 4, kinds=PREDICTABLE, has_model=True)),
    _known(_mild("revenue, capped", (0.05,) * 4, amounts=ORDERS, highest=90)),
    _known(_mild("Zipf units, capped", FLAT, 5000, kinds=ZIPF, settings=(("max_unit_weight", 16),))),
)

_clicks = World("rare clicks", SKEWED, SKEWED_CANDIDATE, (0.02, 0.04381, 0.02, 0.02))
_dense = _mild("dense rewards", (0.8, 0.826, 0.8, 0.8))
_loss = _mild("a loss of 2%", (0.98, 0.9885, 0.98, 0.98))
_revenue = _mild("revenue", (0.05, 0.066, 0.05, 0.05), amounts=ORDERS, highest=10_000)
_zipf = _mild("Zipf units", (0.3, 0.335, 0.3, 0.3), 15_000, kinds=ZIPF)
_heavy_better = replace(_heavy, rewards=(0.5, 0.63788, 0.5, 0.05))

BETTER_WORLDS = (
    _known(_clicks),
    _known(_dense),
    _known(_loss),
    _known(_mild("predictable rewards", (0.5, 0.53, 0.5, 0.5), kinds=PREDICTABLE, has_model=True)),
    _known(replace(_revenue, name="revenue, capped", highest=90)),
    _known(replace(_zipf, name="Zipf units, capped", settings=(("max_unit_weight", 16),))),
    _clicks,
    _dense,
    _known(_revenue),
    _known(replace(_revenue, name="revenue, asymptotic", settings=(("bound", "asymptotic"),))),
    _known(_zipf),
    _known(replace(_dense, name="dense rewards over 14 days", days=14)),
    replace(_improved, name="better than a logger that improved", later_logger=(10, (0.3, 0.42, 0.14, 0.14))),
    _heavy_better,
    _exact(_heavy_better),
    replace(
        _improved,
        name="a rare guardrail unharmed, over a new logger",
        later_logger=(10, (0.3, 0.42, 0.14, 0.14)),
        rollout=0.0,
        complaints=(0.005,) * 4,
        margin=0.002,
    ),
    _mild("unequal units", BETTER, 5000, kinds=UNEQUAL),
    _mild("row weights", (0.05, 0.07, 0.05, 0.05), 50_000, keep_zeros=0.1),
    _mild("over a champion", (0.3, 0.36, 0.3, 0.3), champion=NEAR),
    _known(
        _mild(
            "over a constant",
            (0.8, 0.816, 0.8, 0.8),
            champion=(1.0, 0.0, 0.0, 0.0),
            candidate=(0.0, 1.0, 0.0, 0.0),
            units=20_000,
        )
    ),
    _mild("guardrail unharmed", BETTER, complaints=(0.2,) * 4, margin=0.02),
    _mild("rare guardrail unharmed", BETTER, complaints=(0.005,) * 4, margin=0.002),
    _known(_mild("rare guardrail unharmed", BETTER, complaints=(0.005,) * 4, margin=0.002)),
)
