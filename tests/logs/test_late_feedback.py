"""Which days are whole and mature, from totals by day alone."""

import numpy as np
import pytest

from crm_spark.logs.daily_totals import DailyRates, DailyTotals, OutcomeRates
from crm_spark.logs.feedback_growth import REMEMBERED_DAYS, FeedbackHistory, updated_history
from crm_spark.logs.late_feedback import end_of_mature_days
from crm_spark.logs.whole_days import end_of_whole_days
from crm_spark.tracking.platforms import MAX_TAG_LENGTH

DAYS = 60


def at_once(age):
    return np.ones_like(age)


def after(days):
    return lambda age: 1.0 * (age > days)


def exponential(mean):
    return lambda age: 1 - np.exp(-age / mean)


class Shop:
    """Each action sells to 6%, with a weekly season and 10% of noise, after a delay of the given distribution."""

    def __init__(self, *delays, rows=2500, seed=0, scale=1.0):
        rng = np.random.default_rng(seed)
        season = np.where((np.arange(DAYS) + seed) % 7 < 2, 0.75, 1)
        expected = rows * 0.06 * scale * season * rng.normal(1, 0.1, (len(delays), DAYS))
        shares = np.array([np.diff(delay(np.arange(DAYS) + 0.5), prepend=0) for delay in delays])
        self.sales = rng.poisson(expected[:, :, None] * shares[:, None, :]).cumsum(axis=2)  # by action, day and age
        self.rows = rows
        self.history = None

    def read(self, end, scale=1.0, row_scale=1.0, window_days=None, log_key=""):
        """Read the first `end` days, and return how many of them wait, with the names of the warnings."""
        days = np.arange(end)
        rows = np.full(end, self.rows) * row_scale
        means = self.sales[:, days, end - 1 - days] * scale / self.rows
        overall = DailyRates(rows * len(means), means.mean(axis=0))
        outcome = OutcomeRates("sale", overall, tuple(DailyRates(rows, mean) for mean in means))
        totals = DailyTotals(days, overall.rows, (outcome,))
        self.history = updated_history(self.history, totals, outcome, end, log_key=log_key)
        mature_end, findings = end_of_mature_days(totals, end, [self.history], window_days)
        return end - mature_end, [finding.check for finding in findings if finding.severity == "warning"]


@pytest.mark.parametrize(
    ("rows_by_day", "today", "end"),
    [
        ({1: 4000, 2: 4000, 3: 200}, 3, 3),
        ({1: 4000, 2: 4000, 3: 200}, 50, 3),
        ({1: 4000, 2: 4000, 3: 4000}, 3, 3),
        ({1: 4000, 2: 4000, 3: 3600}, 4, 4),
        ({3: 10}, 4, 4),
        ({3: 10}, 3, 3),
        (dict.fromkeys(range(2, 8), 4000) | {1: 1000, 8: 1000}, 9, 9),  # as quiet as a week before
        ({1: 4000, 2: 4000, 4: 3}, 3, 3),  # a few stray rows
        ({1: 4000, 2: 4000, 500: 4000}, 3, 3),  # a whole stray day
        ({10: 4000, 11: 4000, 12: 4000}, 3, 12),  # a simulated log
    ],
)
def test_the_last_day_is_whole_once_it_has_passed_with_its_usual_volume(rows_by_day, today, end):
    assert end_of_whole_days(rows_by_day, today) == end


@pytest.mark.parametrize("rows", [25, 1250, 50_000])
def test_prompt_feedback_is_hardly_ever_held_up(rows):
    readings = [Shop(*[at_once] * 4, rows=rows, seed=seed).read(8 + seed % 20) for seed in range(100)]
    assert readings.count((0, [])) >= 98


@pytest.mark.parametrize("delays", [(exponential(2), exponential(3)), (at_once, after(3)), (*[at_once] * 7, after(3))])
def test_one_reading_of_late_feedback_asks_for_a_window(delays):
    assert all(Shop(*delays, seed=seed).read(14)[1] == ["late_feedback"] for seed in range(20))
    assert Shop(*delays).read(14, window_days=0)[1] == []


@pytest.mark.parametrize("gap", [1, 7])
@pytest.mark.parametrize(
    ("delays", "least", "most"), [((at_once, after(3)), 3, 3), ((exponential(2), exponential(3)), 8, 14)]
)
def test_the_delay_is_measured_from_days_that_grow(delays, least, most, gap):
    shop = Shop(*delays)
    *_, (waiting, warnings) = (shop.read(end) for end in range(gap, 36, gap))
    assert least <= waiting <= most and not warnings
    assert shop.read(35) == (waiting, [])
    assert shop.read(35, scale=2, log_key="the online test's") == (waiting, [])


def test_no_day_counts_while_even_the_oldest_grows():
    shop = Shop(exponential(10), exponential(10))
    shop.read(3)
    assert shop.read(10) == (10, ["late_feedback"])


def test_a_stalled_feed_waits_and_counts_as_soon_as_it_catches_up():
    shop = Shop(at_once, at_once)
    shop.read(10)
    assert shop.read(13, scale=np.array([1] * 10 + [0.3, 0.01, 0])) == (3, ["stalled_feedback"])
    assert shop.read(14) == (3, [])  # the day that was partly in has grown, which holds for one reading
    assert shop.read(17, scale=np.arange(17) < 15) == (2, ["stalled_feedback"])
    assert shop.read(18) == (0, [])


def test_the_days_before_a_stall_need_their_window_too():
    assert Shop(at_once).read(14, scale=np.arange(14) < 13, window_days=2) == (3, ["stalled_feedback"])


def test_a_true_fall_blocks_only_until_its_days_are_seen_not_to_grow():
    shop = Shop(at_once, at_once, scale=np.where(np.arange(DAYS) < 12, 1, 0.3))
    assert shop.read(14) == (0, ["late_feedback"])
    assert shop.read(15) == (1, [])


@pytest.mark.parametrize("first_day", [0, 10])
def test_a_backfill_holds_up_only_one_reading(first_day):
    shop = Shop(at_once, at_once)
    for end in (18, 19, 20):
        shop.read(end)
    waiting = [shop.read(end, scale=np.where(np.arange(end) < first_day, 1, 1.2))[0] for end in (21, 22)]
    assert waiting[0] >= 10 and waiting[1] == 0


def test_a_changed_filter_is_not_taken_for_growth():
    shop = Shop(at_once, at_once)
    shop.read(20)
    assert shop.read(21, scale=1.3, row_scale=0.5) == (0, [])


def test_a_history_fits_in_a_tag():
    history = FeedbackHistory(
        outcome_key="a" * 8,
        log_key="b" * 8,
        end=30_000,
        rows=(9_999_999_999,) * REMEMBERED_DAYS,
        means=(1.234e-5,) * REMEMBERED_DAYS,
        delays=dict.fromkeys(range(29_986, 30_001), REMEMBERED_DAYS),
    )
    assert len(history.model_dump_json()) <= MAX_TAG_LENGTH
