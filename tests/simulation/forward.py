"""`run` and `advance` on a simulated shop's days, through the product's own freezes, plans, statistics and rules.

The logger stands for the policy in use, so the best single action need not be beaten.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from crm_spark.commands.train.rolling import CLEAR_STDERRS
from crm_spark.config.gate import Gate
from crm_spark.config.schema import Split
from crm_spark.config.serving import Advance
from crm_spark.estimation.betting_stakes import clipped_probability_gain
from crm_spark.estimation.bounds.choosing_controls import place_bets
from crm_spark.estimation.days import DAY_SECONDS, WEEK_DAYS
from crm_spark.estimation.in_memory import compute_statistics
from crm_spark.estimation.plan import Plan
from crm_spark.estimation.rows import Rows
from crm_spark.estimation.rules import Evidence
from crm_spark.estimation.rules.base import Look, Trial
from crm_spark.estimation.statistics import CELLS_PER_DAY, DAY, DAY_ACTION, Statistics, merge_in_order
from crm_spark.estimation.trials import MAX_ACCRUED_DAYS, candidate_alpha, retry_share
from crm_spark.logs.freezes import earlier_freezes, last_freeze

from .gates import ALPHA, pilot_plan, promotes
from .shop import History, Shop
from .world import Floats

WINDOW_DAYS = 28
TRIAL_DAYS = Advance().days
DAYS_READ = Advance().days_read
# The constant bet alone needs 2.4 standard errors or more.
SCREEN_STDERRS = 2.0
PLAN = Plan(betting="constant", by_day=True, action_cells=CELLS_PER_DAY)


@dataclass(frozen=True)
class ShopFit:
    """A policy and its reward model, which read the days before `frozen`."""

    policy: Floats
    predicted: Floats
    frozen: int


def fit(history: History, first: int, frozen: int) -> ShopFit:
    """Fit the learner on the days from `first` up to `frozen`."""
    return ShopFit(*history.shop.learn(history.rows[first:frozen].sum(0), history.sales[first:frozen].sum(0)), frozen)


def measure(history: History, plan: Plan, fits: Sequence[ShopFit], first: int, end: int) -> Statistics:
    """Return the statistics of the days from `first` up to `end`, each under the latest fit that is frozen by then."""
    counts = np.stack([history.rows - history.sales, history.sales], -1)[first:end]
    day, segment, action, sold = cells = counts.nonzero()
    loggers = history.loggers[first:end]
    propensity = loggers[day, segment, action]
    by_day = fits_by_day(fits, first, end)
    policies = np.array([model.policy for model in by_day]).reshape(loggers.shape)
    predicted = np.array([model.predicted for model in by_day]).reshape(loggers.shape)
    control = plan.comparisons[0].control
    covered = clipped_probability_gain(np, policies, loggers, control.reach + 1).sum(2) if control else None
    rows = Rows(
        ratio=policies[day, segment, action] / propensity,
        rewards=(sold * 1.0,),
        expected_reward=(policies * predicted).sum(2)[day, segment],
        propensity=propensity,
        covered_gains=(None if covered is None else covered[day, segment],),
    )
    keys = {DAY: day + first, DAY_ACTION: (day + first) * CELLS_PER_DAY + action} if plan.by_day else {}
    return compute_statistics(plan, rows, None, keys, counts[cells])


def fits_by_day(fits: Sequence[ShopFit], first: int, end: int) -> list[ShopFit]:
    """Return for each day the latest fit that is frozen by then, or else the first."""
    places = np.searchsorted([model.frozen for model in fits[1:]], np.arange(first, end), "right")
    return [fits[place] for place in places]


def aim(history: History, first: ShopFit, units: int) -> Plan:
    """Return the plan, from the week before the first freeze. Only a coin's whole distribution is known."""
    is_coin = history.shop.is_coin
    pilot = measure(history, pilot_plan(PLAN, is_coin), [first], max(0, first.frozen - WEEK_DAYS), first.frozen)
    return place_bets(PLAN, pilot, units, ALPHA, ["logger"] if is_coin else [], has_model=True)


def stderrs_of_lift(history: History, fits: Sequence[ShopFit], end: int) -> float:
    """Return the β-IPS lift of the fits, on the days that they judge, in standard errors. It is only a quick screen."""
    days = slice(fits[0].frozen, end)
    rows, sales = history.rows[days], history.sales[days]
    policies = np.array([model.policy for model in fits_by_day(fits, days.start, end)])
    excess = policies / np.maximum(history.loggers[days], 1e-9) - 1
    rate = sales.sum() / max(1, rows.sum())
    squares = (excess**2 * (sales * (1 - 2 * rate) + rate**2 * rows)).sum()
    return float((excess * (sales - rate * rows)).sum() / np.sqrt(squares))


def passes(
    history: History, fits: Sequence[ShopFit], first: int, end: int, own_fits: int = 1, **fields: object
) -> bool:
    """Return whether the last `own_fits` of the fits pass, on a log of the days from `first` up to `end`.

    To save time, the rules are not asked where the estimate is far too low for them.
    """
    judged = [replace(fits[0], frozen=max(fits[0].frozen, first)), *fits[1:]]
    if max(stderrs_of_lift(history, some, end) for some in (judged, judged[-own_fits:])) < SCREEN_STDERRS:
        return False
    plan = aim(history, fits[0], int(history.rows[fits[0].frozen : end].sum()))
    own_from = fits[-own_fits].frozen
    own = measure(history, plan, judged, own_from, end)
    earlier = [measure(history, plan, judged, judged[0].frozen, own_from)] if judged[0].frozen < own_from else []
    evidence = Evidence(
        plan=plan,
        settings=Gate(),
        statistics=merge_in_order([*earlier, own]),
        last_fit=own if earlier else None,
        days=end - own_from,
    )
    return promotes(evidence.model_copy(update=fields))


def rolling_fits(history: History, first: int, end: int, last: int, rng: np.random.Generator) -> list[ShopFit]:
    """Return the fit that is frozen on the day `last`, after earlier ones unless a select fold shows a clear gain."""
    share = Split().select / (1 - Split().gate)
    unsold, sales = (history.rows - history.sales)[:last], history.sales[:last]
    held_sales = rng.binomial(sales, share)
    select = replace(history, rows=rng.binomial(unsold, share) + held_sales, sales=held_sales)
    training = replace(history, rows=unsold + sales - select.rows, sales=sales - held_sales)
    stderrs = stderrs_of_lift(select, [replace(fit(training, first, last), frozen=first)], last)
    select_rows = select.rows[first:].sum()
    needed = CLEAR_STDERRS * np.sqrt(select_rows / (history.rows[last:end].sum() or select_rows))
    earlier = earlier_freezes(rows_by_day(history, first, end), end, last) if stderrs <= needed else []
    return [fit(history, first, day) for day in (*earlier, last)]


def rows_by_day(history: History, first: int, end: int) -> dict[int, int]:
    """Return the number of rows on each day from `first` up to `end`."""
    return dict(enumerate(history.rows[first:end].sum((1, 2)).tolist(), start=first))


def true_lift(history: History, model: ShopFit, end: int) -> float:
    """Return a fit's long-run lift over the logger of the last day before `end`."""
    return round(history.shop.value(model.policy) - history.shop.value(history.loggers[end - 1]), 12)


def mean_true_lift(shop: Shop, seed: int) -> float:
    """Return the mean true lift, over the last logger, of a fit on 28 days."""
    rng = np.random.default_rng(seed)
    histories = (shop.live(WINDOW_DAYS, rng) for _ in range(200))
    return float(np.mean([true_lift(history, fit(history, 0, WINDOW_DAYS), WINDOW_DAYS) for history in histories]))


# Each schedule returns the true lift of the first policy that it promotes, or None.
Schedule = Callable[[Shop, np.random.Generator], float | None]


def run_on(history: History, first: int, end: int, rng: np.random.Generator, attempts: int = 0) -> float | None:
    """Run once on the days from `first` up to `end`, after so many earlier `attempts` on the judged rows."""
    last = last_freeze(rows_by_day(history, first, end), end, Split().gate)
    assert last is not None
    fits = rolling_fits(history, first, end, last, rng)
    has_passed = passes(history, fits, first, end, alpha_share=retry_share(attempts))
    return true_lift(history, fits[-1], end) if has_passed else None


def one_run(shop: Shop, rng: np.random.Generator, days: int = WINDOW_DAYS) -> float | None:
    """Run once on a log of so many days."""
    return run_on(shop.live(days, rng), 0, days, rng)


def nightly_runs(shop: Shop, rng: np.random.Generator) -> float | None:
    """Run on the last 28 days, on each of 30 nights."""
    history = shop.live(WINDOW_DAYS + 29, rng)
    lifts = (run_on(history, night, night + WINDOW_DAYS, rng, min(night, WEEK_DAYS - 1)) for night in range(30))
    return next((lift for lift in lifts if lift is not None), None)


def trials(shop: Shop, rng: np.random.Generator, nights: int = TRIAL_DAYS) -> float | None:
    """Call `advance` on a log of 28 days, and on so many more nights as it grows. A candidate is refitted nightly.

    No trial is retired before its end.
    """
    history = shop.live(WINDOW_DAYS + nights, rng)
    for number, frozen in enumerate(range(WINDOW_DAYS, len(history.rows), TRIAL_DAYS + 1), start=1):
        first = max(0, frozen - DAYS_READ)
        fits = rolling_fits(history, first, frozen, frozen, rng) if number == 1 else [fit(history, first, frozen)]
        alpha = candidate_alpha(number, MAX_ACCRUED_DAYS if number == 1 else TRIAL_DAYS + 1, ALPHA)
        trial = Trial(number=number, alpha=alpha, days=TRIAL_DAYS, frozen_at=frozen * DAY_SECONDS, settings_key="")
        for end in range(frozen + 1, min(frozen + TRIAL_DAYS, len(history.rows)) + 1):
            look = trial.model_copy(update={"looks": (Look(until=end * DAY_SECONDS, rows=0),)})
            first = max(0, end - DAYS_READ)
            if end >= frozen + WEEK_DAYS and passes(history, fits, first, end, end - frozen, trial=look):
                return true_lift(history, fits[-1], end)
            fits.append(fit(history, first, end))
    return None


def shop_rates(shop: Shop, schedule: Schedule, logs: int, seed: int = 0) -> tuple[float, float]:
    """Return the shares of logs on which a policy is promoted that is no better, and one that is better."""
    rng = np.random.default_rng([seed, *shop.name.encode()])
    lifts = [lift for lift in (schedule(shop, rng) for _ in range(logs)) if lift is not None]
    return sum(lift <= 0 for lift in lifts) / logs, sum(lift > 0 for lift in lifts) / logs
