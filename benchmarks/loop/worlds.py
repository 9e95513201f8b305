"""Shops that run for eight weeks, in which about 5% of the decisions lead to a sale. A seed draws each one's tastes."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import expit, logit

Floats = NDArray[np.float64]

DAYS = 56
OFFERS = np.array(["none", "free_shipping", "five_off", "ten_percent", "bundle", "points", "gift", "new_arrivals"])
NUMBERS = ("age", "spend", "visits", "days_away")
CATEGORIES = {"device": ("phone", "desktop", "tablet"), "country": ("de", "fr", "it", "es", "nl")}
FEATURES = (*NUMBERS, *CATEGORIES, "is_member")
WEEK = (0.0, -0.05, -0.08, -0.03, 0.05, 0.2, 0.15)  # each weekday's shift of the logit
NEVER = 10**6


@dataclass(frozen=True)
class LoopWorld:
    """What happens in a shop, and when. The last of `OFFERS` is the one that may be launched."""

    name: str
    rows_a_day: int = 20_000
    launch: int = NEVER
    retirement: int = NEVER  # of the offer that is then the best for the most customers
    drift_from: int = NEVER
    drift_days: int = 1  # in which the tastes become new ones
    users: int = 0  # who return, each with a liking of their own for buying
    delay: int = 0  # the days until a day's outcomes are complete
    broken_feature: range = range(0)  # the days on which the devices are capitalised
    false_sales: range = range(0)  # on which a tenth of the rows are logged as sales, and half of one offer's
    lost_sales: range = range(0)  # on which the feed delivers none

    @property
    def bad_days(self) -> set[int]:
        """The days of all its incidents."""
        return {*self.broken_feature, *self.false_sales, *self.lost_sales}


WORLDS = {
    world.name: world
    for world in (
        LoopWorld("steady"),
        LoopWorld("launch and retirement", launch=21, retirement=42),
        LoopWorld("slow drift", drift_from=14, drift_days=42),
        LoopWorld("sudden drift", drift_from=30),
        LoopWorld("returning users, late outcomes", users=60_000, delay=3),
        LoopWorld("all changes", launch=21, retirement=42, drift_from=30, drift_days=14),
        LoopWorld("incidents", broken_feature=range(18, 21), false_sales=range(30, 32), lost_sales=range(42, 45)),
    )
}


def _customers(count: int, rng: np.random.Generator) -> pd.DataFrame:
    visits = rng.poisson(rng.gamma(2, 2, count))
    return pd.DataFrame(
        {
            "age": rng.normal(42, 13, count).clip(18, 85).round(),
            "spend": rng.lognormal(3.5 + 0.08 * visits, 0.9).round(2),
            "visits": visits,
            "days_away": rng.exponential(25, count).round(),
            "device": rng.choice(CATEGORIES["device"], count, p=[0.55, 0.35, 0.1]),
            "country": rng.choice(CATEGORIES["country"], count, p=[0.35, 0.25, 0.15, 0.15, 0.1]),
            "is_member": (rng.random(count) < 0.3) * 1,
        }
    )


def _traits(people: pd.DataFrame) -> Floats:
    """Return what tastes depend on, each with a spread of about 1: slopes, steps, categories and two interactions."""
    age = (people["age"].to_numpy() - 42) / 13
    spend = np.log(people["spend"].to_numpy()) - 3.8
    lapsed = 2.2 * ((people["days_away"].to_numpy() > 30) - 0.3)
    member = 2.2 * (people["is_member"].to_numpy() - 0.3)
    phone = 2 * ((people["device"] == "phone").to_numpy() - 0.55)
    south = 2.2 * (people["country"].isin(["it", "es"]).to_numpy() - 0.3)
    visits = (np.log1p(people["visits"].to_numpy()) - 1.4) / 0.7
    return np.column_stack([age, spend, lapsed, member, phone, south, visits, np.sign(age) * phone, spend * member])


class ShopDays:
    """One shop's customers and true rates, day by day."""

    POPULATION = 200_000

    def __init__(self, world: LoopWorld, seed: int) -> None:
        self.world = world
        self._seed = seed
        rng = np.random.default_rng([seed, 0])
        self.people = _customers(world.users or self.POPULATION, rng)
        traits = _traits(self.people)
        self._base = logit(0.042) + traits[:, :7] @ rng.normal(0, 0.17, 7)
        self._activity = None
        if world.users:
            self._base += rng.normal(-0.1, 0.5, world.users)
            activity = rng.lognormal(0, 1.2, world.users)
            self._activity = activity / activity.sum()
        self._first, self._second = (self._tastes(traits, rng) for _ in range(2))
        self._retired = int(np.bincount(self._effects(min(world.retirement, DAYS))[:, :-1].argmax(1)).argmax())

    def _tastes(self, traits: Floats, rng: np.random.Generator) -> Floats:
        """Return each customer's logit for each offer. The last offer is the best for a third of them."""
        shape = (traits.shape[1], len(OFFERS))
        slopes = rng.normal(0, 0.2, shape) * (rng.random(shape) < 0.35)
        effects = traits @ slopes + rng.normal(0, 0.1, len(OFFERS))
        effects[:, -1] += 0.2 * traits[:, rng.integers(7)]
        effects[:, -1] -= np.quantile(effects[:, -1] - effects[:, :-1].max(1), 2 / 3)
        return np.asarray(effects)

    def _effects(self, day: int, who: slice | NDArray[np.int64] = slice(None)) -> Floats:
        angle = np.pi / 2 * np.clip((day + 1 - self.world.drift_from) / self.world.drift_days, 0, 1)
        return np.asarray(np.cos(angle) * self._first[who] + np.sin(angle) * self._second[who])

    def offered(self, day: int) -> NDArray[np.bool_]:
        """Return which of `OFFERS` are eligible on a day."""
        offered = np.ones(len(OFFERS), bool)
        offered[-1] = day >= self.world.launch
        offered[self._retired] = day < self.world.retirement
        return offered

    def visitors(self, day: int) -> tuple[NDArray[np.int64], Floats]:
        """Return a day's customers, as places in `people`, and their true rates under every offer."""
        rng = np.random.default_rng([self._seed, 1, day])
        who = rng.choice(len(self.people), self.world.rows_a_day, p=self._activity)
        return who, expit(self._base[who, None] + WEEK[day % 7] + self._effects(day, who))

    def contexts(self, day: int, who: NDArray[np.int64]) -> pd.DataFrame:
        """Return the customers as the shop's systems describe them on a day."""
        people = self.people.iloc[who]
        return people.assign(device=people["device"].str.capitalize()) if day in self.world.broken_feature else people

    def logged_sales(self, day: int, rates: Floats, action: NDArray[np.int64], rng: np.random.Generator) -> Floats:
        """Draw a day's sales, and return them as they are logged."""
        is_sold = rng.random(len(action)) < rates[np.arange(len(action)), action]
        if day in self.world.false_sales:
            is_sold |= rng.random(len(action)) < np.where(action == 0, 0.5, 0.1)
        return np.asarray(is_sold * float(day not in self.world.lost_sales))


class Takings:
    """The share that a policy takes of what the best one gains over an even draw, over all the days."""

    def __init__(self) -> None:
        self.gained: list[float] = []
        self.attainable: list[float] = []

    def add(self, rates: Floats, offered: NDArray[np.bool_], action: NDArray[np.int64]) -> None:
        """Add a day, from its true rates and the actions taken."""
        even = rates[:, offered].mean()
        self.gained.append(float(rates[np.arange(len(action)), action].mean() - even))
        self.attainable.append(float(rates[:, offered].max(1).mean() - even))

    @property
    def share(self) -> float:
        """The share over all the days."""
        return sum(self.gained) / sum(self.attainable)
