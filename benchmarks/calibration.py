"""How often the gate promotes in simulated worlds whose true lift is known, beside the usual normal gate.

python -m benchmarks.calibration [--logs 2000] [--write]
"""

import argparse
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from crm_spark.config.gate import Gate, Guardrail
from crm_spark.estimation.betting import place_bets
from crm_spark.estimation.estimators import Estimators
from crm_spark.estimation.in_memory import statistics_of
from crm_spark.estimation.plan import Form, Outcome, Plan, champion_forms, comparisons_for
from crm_spark.estimation.rows import Rows
from crm_spark.estimation.rules import Evidence, apply_rules, settle_guardrail_bounds, verdict_of
from crm_spark.estimation.rules.data import normaliser_tolerance
from crm_spark.estimation.statistics import Statistics

from .tables import publish

ALPHA = 0.05
# The train and select folds together are this many times the gate fold.
OTHER_FOLDS = 85 / 15

Numbers = tuple[float, ...]


@dataclass(frozen=True)
class UnitKind:
    """Units of one size. `shift` is added to the mean rewards; `mood` is the spread of a unit's own further shift."""

    share: float
    size: int
    shift: Numbers | float = 0.0
    mood: float = 0.0


@dataclass(frozen=True)
class World:
    name: str
    logger: Numbers
    candidate: Numbers
    rewards: Numbers  # Bernoulli means
    units: int = 20_000
    kinds: tuple[UnitKind, ...] = ()
    sticky: bool = False  # one draw of the action serves all of a unit's rows
    keep_zeros: float = 1.0  # the chance that a row without a reward is kept
    champion: Numbers | None = None
    declares_floor: bool = False
    complaints: Numbers | None = None
    margin: float = 0.0
    max_unit_weight: float | None = None

    @property
    def true_lift(self) -> float:
        """Per row, over the champion if there is one; for a guardrail, less its margin's breach."""
        change = np.subtract(self.candidate, self.champion or self.logger)
        if self.complaints:
            return float(self.margin - change @ self.complaints)
        kinds = self.kinds or (UnitKind(1.0, 1),)
        lifts = [change @ np.add(self.rewards, kind.shift) for kind in kinds]
        return float(np.average(lifts, weights=[kind.share * kind.size for kind in kinds]))

    def draw_kinds(self, units: int, rng: np.random.Generator) -> NDArray[np.int64]:
        return rng.choice(len(self.kinds), units, p=[kind.share for kind in self.kinds])

    def draw(self, rng: np.random.Generator) -> tuple[Rows, NDArray[np.int64] | None]:
        actions, unit = len(self.logger), None
        if self.kinds:
            kind = self.draw_kinds(self.units, rng)
            unit = np.repeat(np.arange(self.units), np.array([one.size for one in self.kinds])[kind])
        action = rng.choice(actions, self.units if unit is None or self.sticky else len(unit), p=self.logger)
        action = action[unit] if self.sticky else action
        mean = np.array(self.rewards)[action]
        if unit is not None:
            shifts = np.array([np.broadcast_to(one.shift, actions) for one in self.kinds])
            moods = rng.uniform(-1, 1, (self.units, actions)) * np.array([one.mood for one in self.kinds])[kind, None]
            mean = mean + shifts[kind[unit], action] + moods[unit, action]
        reward, weight = (rng.random(len(action)) < mean).astype(float), None
        if self.keep_zeros < 1:
            kept = (reward == 1) | (rng.random(len(action)) < self.keep_zeros)
            action, reward = action[kept], reward[kept]
            weight = np.where(reward == 1, 1.0, 1 / self.keep_zeros)
        rewards = [reward]
        if self.complaints:
            rewards.append((rng.random(len(action)) >= np.array(self.complaints)[action]).astype(float))
        propensity, champion = np.array(self.logger)[action], self.champion or self.logger
        distance = np.abs(np.subtract(self.candidate, champion)).sum() / 2
        ratios = (np.array(policy)[action] / propensity for policy in (self.candidate, champion))
        return Rows(next(ratios), tuple(rewards), weight, next(ratios), distance), unit

    def heaviest(self, units: int, rng: np.random.Generator) -> float | None:
        if self.kinds:
            return float(max(self.kinds[kind].size for kind in np.unique(self.draw_kinds(units, rng))))
        return 1 / self.keep_zeros if self.keep_zeros < 1 else None


MILD, MILD_CANDIDATE = (0.4, 0.3, 0.2, 0.1), (0.1, 0.5, 0.2, 0.2)
HEAVY, HEAVY_CANDIDATE = (0.9, 0.09, 0.0099, 0.0001), (0.6, 0.3, 0.08, 0.02)
FLAT, BETTER = (0.3, 0.3, 0.3, 0.3), (0.3, 0.45, 0.3, 0.3)
UNEQUAL = (UnitKind(0.8, 1, mood=0.25), UnitKind(0.18, 5, mood=0.25), UnitKind(0.02, 50, mood=0.25))
# One unit in 2,500 is a giant whom the candidate harms by as much as it helps all the others.
GIANTS = (UnitKind(0.9996, 1), UnitKind(0.0004, 1000, (0.0, -0.525, 0.0, 0.0)))
GIANT_REWARDS = (0.45, 0.6, 0.45, 0.45)
NEAR = (0.15, 0.4, 0.25, 0.2)

WORLDS = (
    World("mild", MILD, MILD_CANDIDATE, FLAT),
    World("rare bad action", (0.5, 0.49995, 0.00005), (0.39, 0.59, 0.02), (0.6, 0.6774, 0.0), 5000),
    World("heavy tail", HEAVY, HEAVY_CANDIDATE, (0.5, 0.54264, 0.5, 0.05)),
    World("missing support", (0.5, 0.5, 0.0), (0.3, 0.68, 0.02), (0.6, 2 / 3, 0.0)),
    World("unequal units", MILD, MILD_CANDIDATE, FLAT, 5000, UNEQUAL),
    World("one draw per unit", MILD, MILD_CANDIDATE, FLAT, 5000, UNEQUAL, sticky=True),
    World("rare giant unit", MILD, MILD_CANDIDATE, GIANT_REWARDS, 5000, GIANTS),
    World("rare giant unit, declared", MILD, MILD_CANDIDATE, GIANT_REWARDS, 5000, GIANTS, max_unit_weight=1000),
    World("row weights", MILD, MILD_CANDIDATE, (0.05,) * 4, 50_000, keep_zeros=0.1),
    World("champion as good", MILD, MILD_CANDIDATE, (0.3, 0.45, 0.6, 0.3), champion=NEAR),
    World("champion as good, floor", MILD, MILD_CANDIDATE, (0.3, 0.45, 0.6, 0.3), champion=NEAR, declares_floor=True),
    World("champion beyond the log", (0.5, 0.5, 0.0), (0.2, 0.8, 0.0), (0.3, 0.6, 0.9), champion=(0.3, 0.6, 0.1)),
    World("guardrail at its margin", MILD, MILD_CANDIDATE, BETTER, complaints=(0.2, 0.3, 0.2, 0.2), margin=0.02),
    World(
        "rare guardrail at its margin",
        MILD,
        MILD_CANDIDATE,
        BETTER,
        complaints=(0.005, 0.015, 0.005, 0.005),
        margin=0.002,
    ),
    World("heavy tail, better", HEAVY, HEAVY_CANDIDATE, (0.5, 0.63788, 0.5, 0.05)),
    World("rare clicks, better", (0.9, 0.09, 0.009, 0.001), (0.5, 0.3, 0.15, 0.05), (0.02, 0.04381, 0.02, 0.02)),
    World("unequal units, better", MILD, MILD_CANDIDATE, BETTER, 5000, UNEQUAL),
    World("row weights, better", MILD, MILD_CANDIDATE, (0.05, 0.07, 0.05, 0.05), 50_000, keep_zeros=0.1),
    World("better than the champion", MILD, MILD_CANDIDATE, (0.3, 0.36, 0.3, 0.3), champion=NEAR),
    World(
        "better than the champion, floor",
        MILD,
        MILD_CANDIDATE,
        (0.3, 0.36, 0.3, 0.3),
        champion=NEAR,
        declares_floor=True,
    ),
    World("guardrail unharmed", MILD, MILD_CANDIDATE, BETTER, complaints=(0.2,) * 4, margin=0.02),
    World("rare guardrail unharmed", MILD, MILD_CANDIDATE, BETTER, complaints=(0.005,) * 4, margin=0.002),
)


def normal_gate(rows: Rows, settings: Gate) -> bool:
    """SNIPS less the reference's mean, a normal interval over rows, and the S band. It knows no units or guardrails."""
    weight = np.ones(len(rows.ratio)) if rows.weight is None else rows.weight
    influence, lift = np.zeros(len(weight)), 0.0
    for sign, ratio in ((1, rows.ratio), (-1, np.asarray(rows.champion_ratio))):
        share = weight * ratio / (weight * ratio).sum()
        value = share @ rows.rewards[0]
        lift, influence = lift + sign * value, influence + sign * share * (rows.rewards[0] - value)
    plan = Plan(unit_cap=float(weight.max()))
    normaliser = Estimators(plan, statistics_of(plan, Rows(rows.ratio, rows.rewards[:1], weight))).normaliser()
    in_band = abs((normaliser.value or 0.0) - 1) <= normaliser_tolerance(normaliser, settings)
    return bool(in_band and lift > ndtri(1 - ALPHA) * np.sqrt(influence @ influence))


def trial(world: World, rng: np.random.Generator) -> tuple[bool, bool, bool, bool]:
    """Whether it is promoted by: the normal gate; our gate; our bounds alone; our gate with no other fold."""
    guardrails = [Guardrail(column="complaint", kind="loss", margin=world.margin)] if world.complaints else []
    settings = Gate(confidence=1 - ALPHA, guardrails=tuple(guardrails), max_unit_weight=world.max_unit_weight)
    forms: tuple[Form, ...] = champion_forms(world.declares_floor, has_distance=True) if world.champion else ()
    outcomes = (Outcome(), *(Outcome(name="complaint", is_loss=True) for _ in guardrails))
    floor = min(world.logger) if world.declares_floor else None
    rows, unit = world.draw(rng)

    def planned(cap: float | None) -> Plan:
        comparisons = comparisons_for(len(outcomes), forms)
        return Plan(
            outcomes=outcomes, comparisons=comparisons, unit_cap=settings.max_unit_weight or cap, propensity_floor=floor
        )

    def passes(plan: Plan, pilot: Statistics | None) -> tuple[bool, bool]:
        statistics = statistics_of(plan, rows, unit)
        settled = settle_guardrail_bounds(settings, plan, pilot or statistics)
        rules = apply_rules(Evidence(plan=plan, settings=settled, statistics=statistics))
        return verdict_of(rules) == "promote", all(
            rule.passed for rule in rules if rule.bound and rule.on_failure != "reject"
        )

    plan = planned(world.heaviest(int(OTHER_FOLDS * world.units), rng))
    pilot = statistics_of(plan, *world.draw(rng))
    gate, bound = passes(place_bets(plan, pilot, pilot.units, ALPHA), pilot)
    alone, _ = passes(planned(plan.unit_cap if unit is None else float(np.bincount(unit).max())), None)
    return normal_gate(rows, settings), gate, bound, alone


def promotion_rates(world: World, logs: int, seed: int = 0) -> list[float]:
    rng = np.random.default_rng([seed, *world.name.encode()])
    return list(np.mean([trial(world, rng) for _ in range(logs)], axis=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--write", action="store_true", help="update the table in the docs")
    arguments = parser.parse_args()
    rows = []
    for world in WORLDS:
        rates = [f"{rate:.3f}" for rate in promotion_rates(world, arguments.logs, arguments.seed)]
        lift = round(world.true_lift, 4)
        rows.append([world.name, f"{lift:+g}" if lift else "0", f"{world.units:,}", *rates])
    headers = ["World", "True lift", "Units", "Normal gate", "**Our gate**", "Bounds alone", "No other fold"]
    publish("calibration", headers, rows, arguments.write)


if __name__ == "__main__":
    main()
