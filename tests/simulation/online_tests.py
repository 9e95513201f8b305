"""Simulated online tests that are read every night, with the product's own formulas, until they say go or stop."""

from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from crm_spark.config.serving import Advance, Online
from crm_spark.estimation.days import WEEK_DAYS
from crm_spark.estimation.online import GROSS_HARM_SHARE, Readout, first_whole_day, read_out_by_weeks
from crm_spark.estimation.online_lifts import OnlineTotals, ReadoutDesign, online_terms
from crm_spark.estimation.plan import Outcome

from .world import Floats, Integers

TEST_DAYS = Advance().test_days


@dataclass(frozen=True)
class OnlineLog:
    """An online test's rows, in the order of their times. Without units, each stands for `copies` equal ones."""

    day: Integers
    treated: Floats
    outcomes: tuple[Floats, ...]
    copies: Integers | None = None
    unit: Integers | None = None
    prediction: Floats | None = None

    def totals(self, design: ReadoutDesign, until: int) -> OnlineTotals:
        """Return the sums that Spark would take over the days before `until`."""
        kept = self.day < until
        day, treated = self.day[kept], self.treated[kept]
        outcomes = [outcome[kept] for outcome in self.outcomes]
        q = np.zeros(len(day)) if self.prediction is None else self.prediction[kept]
        if self.unit is None:
            ones = np.ones(len(day))
            copies = ones if self.copies is None else self.copies[kept].astype(float)
            moments, wealths = online_terms(np, design, treated, outcomes, ones, ones, q)
            return OnlineTotals(_sums(moments | wealths, 0 * day, copies)[0], _sums(moments, day, copies))

        _, first_row, unit, unit_rows = np.unique(
            self.unit[kept], return_index=True, return_inverse=True, return_counts=True
        )
        totals = [np.bincount(unit, outcome) for outcome in outcomes]
        moments, wealths = online_terms(np, design, treated[first_row], totals, unit_rows, unit_rows, q[first_row])
        whole = {name: float(term.sum()) for name, term in (moments | wealths).items()}
        cells, cell, rows = np.unique(day * len(unit_rows) + unit, return_inverse=True, return_counts=True)
        cell_day, cell_unit = np.divmod(cells, len(unit_rows))
        totals = [np.bincount(cell, outcome) for outcome in outcomes]
        first = first_row[cell_unit]
        moments, _ = online_terms(_NoWealth, design, treated[first], totals, rows, unit_rows[cell_unit], q[first])
        return OnlineTotals(whole, _sums(moments, cell_day, np.ones(len(cells))))


class _NoWealth:
    """An array namespace that skips the log-wealths, which are not read for a day."""

    @staticmethod
    def log1p(values: Floats) -> None:
        return None


def _sums(terms: dict[str, Floats], key: Integers, copies: Floats) -> list[dict[str, float]]:
    """Return the terms' sums for each value of `key`."""
    is_in_group = key == np.unique(key)[:, None]
    sums = (is_in_group * copies) @ np.array(list(terms.values())).T
    return [dict(zip(terms, group, strict=True)) for group in sums.tolist()]


@dataclass(frozen=True)
class ReadoutWorld:
    """A shop that tests a challenger on half of its units. Each lift and spread is a share of the control's rate."""

    name: str
    lift: float = 0.0  # in the long run
    rows_a_day: int = 200_000
    rate: float = 0.06
    day_spread: float = 0.0  # of the daily lift
    rho: float = 0.0  # the correlation of neighbouring days' lifts
    weekday_lift: float = 0.0  # which the weekend takes back
    users: int = 0  # who return, with lognormal activity and rates of their own. With none, each row is a unit
    segments: tuple[float, ...] = ()  # equally common multiples of the rate, which a reward model knows
    first_day_share: float = 1.0  # of a whole day's rows

    @property
    def design(self) -> ReadoutDesign:
        looks = Online().looks if self.users else None
        return ReadoutDesign(0.5, (Outcome(),), (self.rate,), (0.0,), looks=looks, has_predictions=bool(self.segments))

    def daily_lifts(self, days: int, rng: np.random.Generator) -> Floats:
        """Draw each day's lift. The test starts on any day of the week."""
        noise = rng.normal(size=days)
        for day in range(1, days):
            noise[day] = self.rho * noise[day - 1] + np.sqrt(1 - self.rho**2) * noise[day]
        is_weekend = (np.arange(days) + rng.integers(WEEK_DAYS)) % WEEK_DAYS >= 5
        return self.lift + self.day_spread * noise + self.weekday_lift * np.where(is_weekend, -2.5, 1.0)

    def draw(self, days: int, rng: np.random.Generator) -> OnlineLog:
        """Draw the log of a test of so many days."""
        lifts = self.daily_lifts(days, rng)
        rows = np.full(days, self.rows_a_day)
        rows[0] *= self.first_day_share
        rates = self.rate * np.array(self.segments or (1.0,))
        if self.users:
            activity = rng.lognormal(0, 1, self.users)
            day = np.repeat(np.arange(days), rows)
            unit = rng.permutation(
                np.repeat(np.arange(self.users), rng.multinomial(len(day), activity / activity.sum()))
            )
            treated = rng.integers(0, 2, self.users)[unit] * 1.0
            predicted = rng.choice(rates, self.users)
            rate = (predicted * rng.gamma(4, 1 / 4, self.users))[unit] * (1 + treated * lifts[day])
            return OnlineLog(day, treated, ((rng.random(len(day)) < rate) * 1.0,), None, unit, predicted[unit])
        day, treated, segment, click = np.indices((days, 2, len(rates), 2))
        rate = rates[segment] * (1 + treated * lifts[day])
        chances = np.where(click, rate, 1 - rate).reshape(days, -1) / (2 * len(rates))
        copies = rng.multinomial(rows, chances).ravel()
        return OnlineLog(
            day.ravel(), treated.ravel() * 1.0, (click.ravel() * 1.0,), copies, None, rates[segment].ravel()
        )


_MOVING = ReadoutWorld("the daily lift moves by 5%", day_spread=0.05)
_RETURNING = ReadoutWorld("returning users", rows_a_day=1000, users=4000, rate=0.1)
_SEGMENTED = ReadoutWorld("a reward model", rows_a_day=2000, rate=0.3, segments=(0.1, 0.5, 2.4))
READOUT_WORLDS = (
    ReadoutWorld("calm days"),
    _MOVING,
    replace(_MOVING, name="the daily lift moves by 5% and lingers", rho=0.5),
    ReadoutWorld("better on weekdays, worse at weekends", weekday_lift=0.04),
    ReadoutWorld("the same, from the middle of a day", weekday_lift=0.04, first_day_share=0.5),
    _RETURNING,
    replace(_RETURNING, name="returning users, the daily lift moves by 30% and lingers", day_spread=0.3, rho=0.5),
    _SEGMENTED,
    replace(_RETURNING, name="returning users, a reward model", segments=(0.2, 0.6, 2.2)),
    ReadoutWorld("1% better, calm days", lift=0.01),
    ReadoutWorld("5% better, calm days, 10,000 rows a day", lift=0.05, rows_a_day=10_000),
    replace(_MOVING, name="2% better, the daily lift moves by 5%", lift=0.02),
    replace(_MOVING, name="5% better, the daily lift moves by 5%", lift=0.05),
    replace(_MOVING, name="10% better, the daily lift moves by 5%", lift=0.1),
    replace(_RETURNING, name="30% better, returning users", lift=0.3),
    replace(_SEGMENTED, name="4% better, a reward model", lift=0.04),
    replace(_MOVING, name="10% worse, the daily lift moves by 5%", lift=-0.1),
    replace(_MOVING, name="50% worse, the daily lift moves by 5%", lift=-0.5),
)


def first_verdict(design: ReadoutDesign, log: OnlineLog) -> tuple[Readout, int]:
    """Read the test each night, and return its first go or stop, or else its last wait, and its whole days by then.

    To save time, a night within a week is skipped if the arms so far are nowhere near a gross harm.
    """
    rows_by_day = np.bincount(log.day, log.copies)
    first = first_whole_day(dict(enumerate(rows_by_day)))
    copies = 1 if log.copies is None else log.copies
    ours, theirs = (
        np.bincount(log.day, in_arm * log.outcomes[0]).cumsum() / np.bincount(log.day, in_arm).cumsum()
        for in_arm in (log.treated * copies, (1 - log.treated) * copies)
    )
    is_harmless = ours > theirs * (1 - GROSS_HARM_SHARE / 2)
    totals_until = cache(partial(log.totals, design))
    for days in range(1, min(TEST_DAYS, len(rows_by_day) - first) + 1):
        if days % WEEK_DAYS and is_harmless[first + days - 1]:
            continue
        readout = read_out_by_weeks(design, days, lambda count: totals_until(first + count))
        if readout.verdict != "wait":
            break
    return readout, days


def readout_rates(world: ReadoutWorld, logs: int, seed: int = 0) -> tuple[float, float]:
    """Return the shares of a world's tests that end in a go, and in a stop, within `advance.test_days`."""
    rng = np.random.default_rng([seed, *world.name.encode()])
    verdicts = [first_verdict(world.design, world.draw(TEST_DAYS + 1, rng))[0].verdict for _ in range(logs)]
    return verdicts.count("go") / logs, verdicts.count("stop") / logs
