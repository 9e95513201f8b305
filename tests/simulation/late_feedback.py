"""`run` and `advance` on a shop whose sales come late, with no `logs.maturity` and no times of the outcomes."""

from dataclasses import replace

import numpy as np

from crm_spark.config.schema import Split
from crm_spark.estimation.days import DAY_SECONDS, WEEK_DAYS
from crm_spark.estimation.rules.base import Look, Trial
from crm_spark.estimation.trials import MAX_ACCRUED_DAYS, candidate_alpha
from crm_spark.logs.daily_totals import DailyRates, DailyTotals, OutcomeRates
from crm_spark.logs.feedback_growth import FeedbackHistory, updated_history
from crm_spark.logs.freezes import last_freeze
from crm_spark.logs.late_feedback import end_of_mature_days

from .forward import TRIAL_DAYS, WINDOW_DAYS, passes, rolling_fits, rows_by_day, true_lift
from .gates import ALPHA
from .shop import History, Shop

# Enough for the slowest sales here to mature, and for a trial after that.
NIGHTS = 45


class LateShop:
    """A shop's log as it is read on one night after another."""

    def __init__(self, shop: Shop, days: int, rng: np.random.Generator) -> None:
        history = shop.live(days, rng)
        self._rng = rng
        self._pending = rng.binomial(history.sales, shop.late_share)
        self._end = 0
        self._stored: FeedbackHistory | None = None
        self.seen: History = replace(history, sales=history.sales - self._pending)

    def read(self, end: int) -> tuple[int, bool]:
        """Let sales arrive until the day `end`. Return the end of the mature days, and whether it is in doubt."""
        waited = (end - np.maximum(np.arange(end) + 0.5, self._end))[:, None, None]
        arrived = self._rng.binomial(self._pending[:end], -np.expm1(-waited / np.array(self.seen.shop.delays)))
        self._pending[:end] -= arrived
        self.seen.sales[:end] += arrived
        self._end = end

        rows, sales = self.seen.rows[:end].sum(1), self.seen.sales[:end].sum(1)
        by_action = tuple(DailyRates(count * 1.0, sold / count) for count, sold in zip(rows.T, sales.T, strict=True))
        outcome = OutcomeRates("sale", DailyRates(rows.sum(1) * 1.0, sales.sum(1) / rows.sum(1)), by_action)
        totals = DailyTotals(np.arange(end), outcome.overall.rows, (outcome,))
        self._stored = updated_history(self._stored, totals, outcome, end)
        mature, findings = end_of_mature_days(totals, end, [self._stored])
        return mature, any(finding.check == "late_feedback" for finding in findings)


def late_run(shop: Shop, rng: np.random.Generator) -> float | None:
    """Run once on a log of 28 days."""
    log = LateShop(shop, WINDOW_DAYS, rng)
    end, is_withheld = log.read(WINDOW_DAYS)
    last = last_freeze(rows_by_day(log.seen, 0, end), end, Split().gate)
    if is_withheld or last is None:
        return None
    fits = rolling_fits(log.seen, 0, end, last, rng)
    return true_lift(log.seen, fits[-1], end) if passes(log.seen, fits, 0, end) else None


def late_trial(shop: Shop, rng: np.random.Generator) -> float | None:
    """Call `advance` on a log of 28 days, and then each night as it grows, until the first trial ends."""
    log = LateShop(shop, WINDOW_DAYS + NIGHTS, rng)
    frozen = judged = log.read(WINDOW_DAYS)[0]
    fits = rolling_fits(log.seen, 0, frozen, frozen, rng)
    alpha = candidate_alpha(1, MAX_ACCRUED_DAYS, ALPHA)
    trial = Trial(number=1, alpha=alpha, days=TRIAL_DAYS, frozen_at=frozen * DAY_SECONDS, settings_key="")
    for night in range(WINDOW_DAYS + 1, WINDOW_DAYS + NIGHTS + 1):
        end, is_withheld = log.read(night)
        if end <= judged:
            continue
        judged = end
        looked = trial.model_copy(update={"looks": (Look(until=end * DAY_SECONDS, rows=0),)})
        if end >= frozen + WEEK_DAYS and not is_withheld and passes(log.seen, fits, 0, end, trial=looked):
            return true_lift(log.seen, fits[-1], end)
        if not looked.days_left:
            break
    return None
