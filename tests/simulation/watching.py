"""Live days for the nightly watch: their profiles, and a champion beside its holdout."""

import numpy as np

from crm_spark.estimation.plan import Plan
from crm_spark.monitoring.holdout import ALL_DAYS, WINDOWS, ArmSums, HoldoutComparison
from crm_spark.monitoring.odd_days import DayProfile, RewardsByChoice, RewardSums

from .world import Floats, Integers

WEEK = (1, 0.95, 0.9, 1, 1.05, 1.25, 1.2)
OUTCOME = Plan().outcomes[0]


def day(
    number: int,
    rng: np.random.Generator,
    favoured: float = 0.08,
    other: float = 0.05,
    explored: float = 0.12,
    scale: tuple[float, ...] = (1, 1, 1, 1),
    rows: int = 20_000,
    **columns: dict[str, float],
) -> DayProfile:
    """Return a day of four actions. Weekends sell more, and have more phones."""
    season = WEEK[number % 7] * rng.normal(1, 0.05)

    def sums(count: float, rate: float) -> RewardSums:
        sales = float(rng.binomial(round(count / 4), min(1, rate * season)))
        return RewardSums(round(count / 4), sales, sales)

    rewards = {}
    for action, factor in enumerate(scale):
        tried = sums(rows * explored, other * factor)
        rewards[str(action)] = RewardsByChoice(tried + sums(rows * (1 - explored), favoured * factor), tried)
    phones = 0.45 * WEEK[number % 7]
    shares: dict[str, dict[str, float]] = {
        "device": {"phone": phones, "desk": 0.9 - phones, "tablet": 0.1},
        "age": {str(size): share for size, share in enumerate((0.1, 0.3, 0.4, 0.2))},
        "weekday": {str(number % 7): 1},
        "month": {str(number // 30): 1},
        **columns,
    }
    inputs = {
        name: dict(zip(by_bin, rng.multinomial(rows, list(by_bin.values())), strict=True))
        for name, by_bin in shares.items()
    }
    return DayProfile(inputs, rewards, 1 - 0.75 * explored)


def sales_by_arm(lifts: Floats, rng: np.random.Generator, holdout_rows: int, day_spread: float) -> Integers:
    """Return each day's sales of a champion with these true lifts, and of a holdout of 5% that sells to 5%."""
    rates = 0.05 + np.outer(lifts + rng.normal(0, day_spread, len(lifts)), [1, 0])
    return rng.binomial(holdout_rows * np.array([19, 1]), rates.clip(0))


def comparison_of(sales: Integers, holdout_rows: int) -> HoldoutComparison:
    """Return the comparison of the arms that had these sales."""
    rows = holdout_rows * np.array([19, 1])

    def arms(window: int) -> tuple[ArmSums, ArmSums]:
        totals = zip((rows * len(sales[-window:])).tolist(), sales[-window:].sum(0).tolist(), strict=True)
        ours, theirs = (ArmSums(n, n, y, n, y, y) for n, y in totals)
        return ours, theirs

    daily = tuple((lift, holdout_rows) for lift in (sales / rows @ [1, -1]).tolist())
    return HoldoutComparison(OUTCOME, {window: arms(window) for window in (*WINDOWS, ALL_DAYS)}, daily)


def withdrawal_rate(lifts: Floats, holdout_rows: int, runs: int, seed: int) -> float:
    """Return the share of runs in which some night finds harm, where the days' lifts vary by 0.003 around these."""
    rng = np.random.default_rng(seed)

    def is_withdrawn(sales: Integers) -> bool:
        windows = (sales[max(0, end - max(WINDOWS)) : end] for end in range(1, len(sales) + 1))
        return any(comparison_of(window, holdout_rows).harm() for window in windows)

    return float(np.mean([is_withdrawn(sales_by_arm(lifts, rng, holdout_rows, 0.003)) for _ in range(runs)]))
