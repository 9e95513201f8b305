"""A year of nights: `advance`, beside a `run` on a sliding window every night."""

from dataclasses import replace

import numpy as np

from crm_spark.estimation.betting import Round, reaches_target
from crm_spark.estimation.plan import Plan
from crm_spark.estimation.stakes import stake_name
from crm_spark.estimation.terms import row_terms, unit_totals
from crm_spark.estimation.trials import MOST_DAYS_SAVED, alpha_for
from crm_spark.estimation.wealth import Stakes

from .gates import ALPHA, aimed
from .simulation import BUCKET_SHARES, World

NIGHTS, TRIAL_DAYS, WINDOW_DAYS, GATE_SHARE = 365, 7, 28, 0.15


class Nights:
    """Many years at once. Only the bound is applied, and the other rules could only lower these rates."""

    def __init__(self, world: World, years: int, seed: int) -> None:
        self._rng, self._years, self._rows = np.random.default_rng([seed, *world.name.encode()]), years, world.units
        plan: Plan = aimed(world.plan(1.0), world.draw(world.units, self._rng), TRIAL_DAYS * world.units)[0]
        (cells, self._chances), self._comparison = world.cells(world.day_shifts(self._rng)), plan.comparisons[0]
        self._totals = unit_totals(np, plan, row_terms(np, plan, cells.rows(plan)).moments)

    def _draw(self, rows: float) -> np.ndarray:
        """Buckets × years × cells."""
        sizes = np.maximum(1, np.round(rows * BUCKET_SHARES)).astype(int)
        return np.array(
            [self._rng.multinomial(size, self._chances / self._chances.sum(), self._years) for size in sizes]
        )

    def _rounds(self, counts: np.ndarray, ahead: float) -> list[Round]:
        sizes, name = counts[:, 0].sum(1), stake_name(self._comparison)
        own = {key: values for key, values in self._totals.items() if key.startswith(("stake", "wealth"))}
        stakes = [
            Stakes.of({key: one @ values for key, values in own.items()}, name, size)
            for one, size in zip(counts, sizes, strict=True)
        ]
        return list(zip(stakes, sizes[::-1].cumsum()[::-1] + ahead, strict=True))

    def _passes(self, rounds: list[Round], alpha: float) -> np.ndarray:
        return np.asarray(reaches_target(rounds, np.zeros(1), alpha, self._comparison.stake_variance))

    def advancing(self) -> np.ndarray:
        """Nights × years: whether some candidate has passed by then. Each takes a night, and then its whole trial."""
        passed, cycle = [np.zeros(self._years, bool)], TRIAL_DAYS + 1
        for number in range(1, NIGHTS // cycle + 2):
            first = [self._rounds(self._draw(GATE_SHARE * WINDOW_DAYS * self._rows), TRIAL_DAYS * self._rows)] * (
                number == 1
            )
            days = [self._rounds(self._draw(self._rows), left * self._rows) for left in reversed(range(TRIAL_DAYS))]
            alpha = alpha_for(number, cycle if number > 1 else MOST_DAYS_SAVED, ALPHA)
            by_its_end = passed[-1] | self._passes([one for look in (*first, *days) for one in look], alpha)
            passed += [passed[-1]] * TRIAL_DAYS + [by_its_end]
        return np.array([*passed[1:NIGHTS], passed[-1]])

    def rerunning(self) -> np.ndarray:
        days, passed = [self._draw(GATE_SHARE * self._rows) for _ in range(WINDOW_DAYS)], [np.zeros(self._years, bool)]
        window = np.sum(days, axis=0)
        for night in range(NIGHTS):
            passed.append(passed[-1] | self._passes(self._rounds(window, 0), ALPHA))
            old, days[night % WINDOW_DAYS] = days[night % WINDOW_DAYS], self._draw(GATE_SHARE * self._rows)
            window += days[night % WINDOW_DAYS] - old
        return np.array(passed[1:])


def year_rates(world: World, rows_a_day: int, years: int, seed: int = 0) -> dict[str, list[float]]:
    """The share of years with a promotion within 8, 32 and 365 nights."""
    nights = Nights(replace(world, units=rows_a_day), years, seed)
    found = {"`advance`": nights.advancing(), "`run` every night": nights.rerunning()}
    return {name: passed[[TRIAL_DAYS, 4 * (TRIAL_DAYS + 1) - 1, -1]].mean(1).tolist() for name, passed in found.items()}
