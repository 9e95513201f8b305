"""A simulated world with a few actions and no features, and the logs that it gives.

Equal rows are drawn as counts, so ten million cost no more than a thousand.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crm_spark.config.gate import Gate, Guardrail
from crm_spark.estimation.betting_stakes import clipped_probability_gain
from crm_spark.estimation.bounds.betting import bucket_of
from crm_spark.estimation.in_memory import compute_statistics
from crm_spark.estimation.plan import Comparison, Outcome, Plan, champion_forms, comparisons_for
from crm_spark.estimation.rows import Rows
from crm_spark.estimation.statistics import BUCKET, CELLS_PER_DAY, DAY, DAY_ACTION, Statistics

Numbers = tuple[float, ...]
Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

BUCKET_SHARES = np.bincount(bucket_of(np, (np.arange(10**6) + 0.5) / 10**6).astype(int)) / 10**6


@dataclass(frozen=True)
class Kind:
    """A group of units that have the same number of rows.

    `shift` is added to their mean rewards, and `mood` is the spread of each unit's own further shift.
    """

    share: float
    size: int = 1
    shift: Numbers | float = 0.0
    mood: float = 0.0


@dataclass(frozen=True)
class World:
    """A logger, a candidate and the true rewards, each as one number for each action, and what makes the case hard."""

    name: str
    logger: Numbers
    candidate: Numbers
    rewards: Numbers  # the chance of a reward
    units: int = 20_000
    is_known: bool = False  # the log has the logger's distribution
    kinds: tuple[Kind, ...] = (Kind(1.0),)
    has_model: bool = False  # a reward model knows each kind's shift
    amounts: tuple[Numbers, Numbers] = ((1.0,), (1.0,))  # of a reward, and their chances
    highest: float = 1.0  # the declared range's end, or the cap
    sticky: bool = False  # one draw of the action serves all of a unit's rows
    keep_zeros: float = 1.0  # the chance that a row without a reward is kept
    champion: Numbers | None = None
    complaints: Numbers | None = None
    margin: float = 0.0
    days: int = 0
    day_spread: float = 0.0  # of each action's own shift on a day
    learns_luck: bool = False  # the candidate favours the action that was luckiest on the log's own days
    complaint_spread: float = 0.0  # the same for complaints
    later_logger: tuple[int, Numbers] | None = None  # from this day on
    drifts: bool = False  # towards the later logger, a little each day until that one
    rollout: float | None = None  # the later logger's share of the rows before that day
    decimals: int | None = None  # to which propensities are rounded
    is_exact: bool = False  # the config says that they are not
    understated: float = 0.0  # the share by which every propensity is too small
    settings: tuple[tuple[str, Any], ...] = ()  # of the gate

    @property
    def has_units(self) -> bool:
        return any(kind.size > 1 for kind in self.kinds)

    @property
    def lift(self) -> float:
        """The candidate's true lift for each row, over the latest logger or the champion, after any cap on rewards."""
        reference = self.later_logger[1] if self.later_logger else self.champion or self.logger
        change = np.subtract(self.candidate, reference)
        lifts = [change @ np.add(self.rewards, kind.shift) for kind in self.kinds]
        amount = np.minimum(self.amounts[0], self.highest) @ self.amounts[1]
        return float(amount * np.average(lifts, weights=[kind.share * kind.size for kind in self.kinds]))

    @property
    def room(self) -> float:
        """The distance by which the candidate truly clears its limit. Promoting is an error unless it is positive."""
        if self.complaints:
            latest = self.later_logger[1] if self.later_logger else self.logger
            return float(self.margin - np.subtract(self.candidate, latest) @ self.complaints)
        return self.lift - self.gate.min_lift

    @cached_property
    def gate(self) -> Gate:
        guardrails = [Guardrail(column="complaint", kind="loss", margin=self.margin)] if self.complaints else []
        return Gate(guardrails=tuple(guardrails), **dict(self.settings))

    def plan(self, heaviest: float) -> Plan:
        """Return the plan of a gate on this world's logs, given the weight of the heaviest unit seen."""
        outcomes = (
            Outcome(high=self.highest),
            *(Outcome(name="complaint", is_loss=True) for _ in self.gate.guardrails),
        )
        return Plan(
            outcomes=outcomes,
            comparisons=comparisons_for(len(outcomes), champion_forms(has_distance=True) if self.champion else ()),
            unit_cap=(self.gate.max_unit_weight or heaviest) if self.has_units or self.keep_zeros < 1 else None,
            betting="aimed",
            by_day=bool(self.days),
            action_cells=CELLS_PER_DAY if self.days else 0,
            has_exact_propensities=self.is_exact,
        )

    def heaviest(self, units: int, rng: np.random.Generator) -> float:
        """Draw this many units, and return the weight of the heaviest."""
        seen = rng.multinomial(units, [kind.share for kind in self.kinds])
        return max(kind.size for kind, count in zip(self.kinds, seen, strict=True) if count) / self.keep_zeros

    @cached_property
    def loggers(self) -> Floats:
        """The logger's probabilities, as spells × actions.

        A spell is a day, or in a rollout one logger's part of a day.
        """
        first, later = self.later_logger or (self.days + 1, self.logger)
        if self.rollout is not None:
            return np.repeat([self.logger, later], self.days, axis=0)
        days = np.arange(self.days or 1)[:, None]
        share = np.minimum(1, days / first) if self.drifts else days >= first
        return np.asarray(self.logger + share * np.subtract(later, self.logger))

    @cached_property
    def traffic(self) -> Floats:
        """Each spell's share of the rows."""
        if self.rollout is None or self.later_logger is None:
            return np.full(len(self.loggers), 1 / len(self.loggers))
        later = np.where(np.arange(self.days) < self.later_logger[0], self.rollout, 1.0)
        return np.asarray(np.concatenate([1 - later, later]) / self.days)

    def day_of(self, spell: Integers) -> Integers:
        return spell % (self.days or 1)

    @cached_property
    def shifts(self) -> Floats:
        """What each kind of unit adds to the mean rewards, as kinds × actions."""
        return np.array([np.broadcast_to(kind.shift, len(self.logger)) for kind in self.kinds])

    def day_shifts(self, rng: np.random.Generator) -> Floats:
        """Draw each day's standardised shift of each action, as days × actions."""
        return rng.normal(size=(self.days or 1, len(self.logger)))

    def after(self, day_shifts: Floats) -> "World":
        """Return this world with the candidate that training on those days would give."""
        luckiest = np.eye(len(self.logger))[day_shifts.sum(0).argmax()]
        return replace(self, candidate=tuple(0.9 * luckiest + 0.1 / len(luckiest))) if self.learns_luck else self

    def cells(self, day_shifts: Floats) -> tuple["Log", Floats]:
        """Return every row that can occur, and each one's chance."""
        amounts, chances = np.array([0.0, *self.amounts[0]]), np.array([1.0, *self.amounts[1]])
        shape = len(self.loggers), len(self.kinds), len(self.logger), len(amounts), 2 if self.complaints else 1
        spell, kind, action, amount, complaint = np.indices(shape).reshape(len(shape), -1)
        day = self.day_of(spell)
        rate = (
            np.array(self.rewards)[action] + self.shifts[kind, action] + self.day_spread * day_shifts[day, action]
        ).clip(0, 1)
        chance = (
            self.loggers[spell, action] * np.array([group.share for group in self.kinds])[kind] * self.traffic[spell]
        )
        chance *= np.where(amount, rate, 1 - rate) * chances[amount]
        complaining = np.array(self.complaints or (0.0,) * len(self.logger))[action]
        chance *= np.abs(1 - complaint - complaining - self.complaint_spread * day_shifts[day, action])
        cells = Log(self, spell, kind, action, amounts[amount], complaint, np.zeros_like(day), np.ones_like(day))
        return cells, chance

    def draw(self, units: int, rng: np.random.Generator, day_shifts: Floats | None = None) -> "Log":
        """Draw a log of this many units, on new days unless `day_shifts` gives them."""
        if self.has_units:
            return self._draw_units(units, rng)
        cells, chance = self.cells(self.day_shifts(rng) if day_shifts is None else day_shifts)
        counts = rng.multinomial(units, np.outer(chance / chance.sum(), BUCKET_SHARES).ravel()).reshape(len(chance), -1)
        counts = rng.binomial(counts, np.where(cells.amount > 0, 1.0, self.keep_zeros)[:, None])
        cell, bucket = counts.nonzero()
        return replace(cells.only(cell), bucket=bucket, copies=counts[cell, bucket])

    def _draw_units(self, units: int, rng: np.random.Generator) -> "Log":
        actions = len(self.logger)
        kind = rng.choice(len(self.kinds), units, p=[group.share for group in self.kinds])
        unit = np.repeat(np.arange(units), np.array([group.size for group in self.kinds])[kind])
        if self.sticky:
            action = rng.choice(actions, units, p=self.logger)[unit]
        else:
            action = rng.choice(actions, len(unit), p=self.logger)
        moods = rng.uniform(-1, 1, (units, actions)) * np.array([group.mood for group in self.kinds])[kind, None]
        rate = np.array(self.rewards)[action] + self.shifts[kind[unit], action] + moods[unit, action]
        bucket = bucket_of(np, rng.random(units)).astype(int)[unit]
        return Log(
            self,
            spell=np.zeros_like(unit),
            kind=kind[unit],
            action=action,
            amount=(rng.random(len(unit)) < rate).astype(float),
            complaint=np.zeros_like(unit),
            bucket=bucket,
            copies=np.ones_like(unit),
            unit=unit,
        )


@dataclass(frozen=True)
class Log:
    """A world's logged rows, each of which stands for `copies` equal ones."""

    world: World
    spell: Integers
    kind: Integers
    action: Integers
    amount: Floats
    complaint: Integers
    bucket: Integers
    copies: Integers
    unit: Integers | None = None

    def only(self, rows: Any) -> "Log":
        """Return the rows that an index or a mask selects."""
        columns = {name: column[rows] for name, column in vars(self).items() if isinstance(column, np.ndarray)}
        return replace(self, **columns)

    def rows(self, plan: Plan) -> Rows:
        """Return the weights, rewards and control variates that the estimators read."""
        world = self.world
        loggers = world.loggers if world.decimals is None else world.loggers.round(world.decimals)
        candidate = np.array(world.candidate)
        champion = np.array(world.champion or world.logger)
        propensity = loggers[self.spell, self.action] * (1 - world.understated)

        def covered_mean(comparison: Comparison, sign: int) -> Any:
            if not comparison.control:
                return None
            if comparison.reference == "logger":
                gain, reach = candidate, comparison.control.reach + 1
            else:
                gain, reach = sign * (candidate - champion), comparison.control.reach
            return clipped_probability_gain(np, gain, loggers, reach).sum(1)[self.spell]

        return Rows(
            ratio=candidate[self.action] / propensity,
            rewards=(np.minimum(self.amount / world.highest, 1), 1.0 - self.complaint)[: len(plan.outcomes)],
            weight=np.where(self.amount > 0, 1.0, 1 / world.keep_zeros) if world.keep_zeros < 1 else None,
            champion_ratio=champion[self.action] / propensity,
            distance=np.abs(candidate - champion).sum() / 2,
            expected_reward=((world.shifts + world.rewards) @ candidate)[self.kind],
            propensity=propensity,
            covered_gains=tuple(covered_mean(comparison, 1) for comparison in plan.comparisons),
            covered_losses=tuple(covered_mean(comparison, -1) for comparison in plan.comparisons),
        )

    def statistics(self, plan: Plan) -> Statistics:
        """Return the sums that Spark would take over these rows."""
        day = self.world.day_of(self.spell)
        keys = {}
        if plan.betting == "aimed":
            keys[BUCKET] = self.bucket
        if plan.by_day:
            keys[DAY] = day
        if plan.action_cells:
            keys[DAY_ACTION] = day * CELLS_PER_DAY + self.action
        return compute_statistics(plan, self.rows(plan), self.unit, keys, self.copies)
