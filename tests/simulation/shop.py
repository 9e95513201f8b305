"""A shop with 20 segments and a few actions, day by day, and a learner that is fitted on its log."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from .world import Floats, Integers

SEGMENTS = 20
BASE_RATE = 0.06
# The learner's prior on an action's effect, and on a segment's own further effect, as standard deviations of the rate.
EFFECT_SPREAD = 0.01


@dataclass(frozen=True)
class Shop:
    """What makes a shop's case hard. Each day's rate is the long-run rate times that day's own factor."""

    name: str
    rows_a_day: int = 5000
    actions: int = 4
    lift: float = 0.0  # of the best policy over an even draw. Each segment has one better action
    day_spread: float = 0.0  # of each action's rate from day to day, as a share of itself
    correlation: float = 0.0  # of neighbouring days
    utc_cuts_days: bool = False  # each logged day is half of one local day and half of the next
    users: int = 0  # who return, with lognormal activity, tastes of their own, and busy days
    learns_from: int | None = None  # the day from which the logger is refitted nightly, and explores in a fifth of rows
    exploration: float = 0.01  # of the learned policy
    imitates: bool = False  # the logger and the learner repeat the rewarded actions, and fit no reward model
    launch: int | None = None  # from this day, the logger gives a new and better action to half of the segments
    delays: tuple[float, ...] = ()  # each action's mean delay of a late sale, in days
    late_share: float = 1.0  # of the sales

    @cached_property
    def rates(self) -> Floats:
        """The long-run rates, as segments × actions. A launched action is the last."""
        is_better = np.arange(SEGMENTS)[:, None] % self.actions == np.arange(self.actions)
        rates = BASE_RATE + self.lift * (is_better * self.actions - 1) / (self.actions - 1)
        if self.launch is None:
            return np.asarray(rates)
        return np.column_stack([rates, np.full(SEGMENTS, BASE_RATE + 2.25 * self.lift)])

    @property
    def is_coin(self) -> bool:
        """Whether the logger draws evenly on every day."""
        return not (self.learns_from or self.launch)

    def value(self, policy: Floats) -> float:
        """Return a policy's long-run rate."""
        return float((policy * self.rates).sum(1).mean())

    def day_factors(self, days: int, rng: np.random.Generator) -> Floats:
        """Draw each day's factor on each action's rate, as days × actions."""
        shifts = rng.normal(size=(days + 1, self.rates.shape[1]))
        for day in range(1, days + 1):
            shifts[day] = self.correlation * shifts[day - 1] + np.sqrt(1 - self.correlation**2) * shifts[day]
        if self.utc_cuts_days:
            return 1 + self.day_spread * (shifts[1:] + shifts[:-1]) / 2
        return 1 + self.day_spread * shifts[1:]

    def live(self, days: int, rng: np.random.Generator) -> "History":
        """Draw so many days, on each of which the logger may learn from those before."""
        factors = self.day_factors(days, rng)
        crowd = Crowd(self, rng) if self.users else None
        even = np.zeros_like(self.rates)
        even[:, : self.actions] = 1 / self.actions
        history = History(self, np.tile(even, (days, 1, 1)), *np.zeros((2, days, *even.shape), np.int64))
        if self.is_coin and not crowd:
            rows = rng.multinomial(self.rows_a_day, even.ravel() / SEGMENTS, days).reshape(history.rows.shape)
            return History(self, history.loggers, rows, rng.binomial(rows, self.rates * factors[:, None]))
        for day in range(days):
            logger = history.loggers[day]
            if self.learns_from and day >= self.learns_from:
                logger[:], _ = replace(self, exploration=0.2).learn(
                    history.rows[:day].sum(0), history.sales[:day].sum(0)
                )
            if self.launch is not None and day >= self.launch:
                logger[::2] *= 0.1
                logger[::2, -1] = 0.9
            if crowd:
                history.rows[day], history.sales[day] = crowd.visit(logger, factors[day], rng)
            else:
                history.rows[day] = rng.multinomial(self.rows_a_day, logger.ravel() / SEGMENTS).reshape(even.shape)
                history.sales[day] = rng.binomial(history.rows[day], self.rates * factors[day])
        return history

    def learn(self, rows: Integers, sales: Integers) -> tuple[Floats, Floats]:
        """Return a policy and its reward model, as segments × actions, from each cell's rows and sales.

        The model shrinks each action's effect, and then each cell's own. The policy is greedy among logged actions.
        """
        mean = sales.sum() / rows.sum()
        prior_rows = mean * (1 - mean) / EFFECT_SPREAD**2
        by_action = mean + (sales - mean * rows).sum(0) / (rows.sum(0) + prior_rows)
        predicted = by_action + (sales - by_action * rows) / (rows + prior_rows)
        is_logged = rows.sum(0) > 0
        scores = np.where(is_logged, sales + predicted if self.imitates else predicted, -np.inf)
        greedy = np.eye(len(is_logged))[scores.argmax(1)]
        return (1 - self.exploration) * greedy + self.exploration * is_logged / is_logged.sum(), predicted


class Crowd:
    """A shop's returning users. Their tastes cancel within a segment, so the long-run rates stay the shop's."""

    def __init__(self, shop: Shop, rng: np.random.Generator) -> None:
        self._shop = shop
        self._segment = np.arange(shop.users) % SEGMENTS
        activity = rng.lognormal(0, 1.5, shop.users)
        activity /= np.bincount(self._segment, activity)[self._segment] * SEGMENTS
        self._cumulative_activity = activity.cumsum()
        tastes = rng.lognormal(0, 0.4, (shop.users, 1)) * rng.lognormal(0, 0.4, (shop.users, shop.actions))
        means = np.array([np.bincount(self._segment, activity * taste) for taste in tastes.T]).T * SEGMENTS
        self._rates = (shop.rates / means)[self._segment] * tastes

    def visit(self, logger: Floats, factors: Floats, rng: np.random.Generator) -> tuple[Integers, Integers]:
        """Draw a day's visits, of five rows each, and return each cell's rows and sales. Every row is a fresh draw."""
        visits = np.searchsorted(self._cumulative_activity[:-1], rng.random(self._shop.rows_a_day // 5))
        user = visits.repeat(5)
        segment = self._segment[user]
        action = (logger.cumsum(1)[segment, :-1] < rng.random((len(user), 1))).sum(1)
        sold = rng.random(len(user)) < self._rates[user, action] * factors[action]
        cell = segment * logger.shape[1] + action
        rows, sales = (np.bincount(cells, minlength=logger.size).reshape(logger.shape) for cells in (cell, cell[sold]))
        return rows, sales


@dataclass(frozen=True)
class History:
    """A shop's log, as days × segments × actions."""

    shop: Shop
    loggers: Floats
    rows: Integers
    sales: Integers
