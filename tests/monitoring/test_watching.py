"""Broken days, and harm beside the holdout."""

import numpy as np
import pytest
from pytest import approx

from crm_spark.monitoring.lags import Lag
from crm_spark.monitoring.odd_days import (
    MISSING_BIN,
    DayProfile,
    find_odd_days,
    notes_on_actions,
)
from tests.simulation.watching import comparison_of, day, sales_by_arm


def found(days, changes=(), seed=0, known=None, **usual):
    rng = np.random.default_rng(seed)
    profiles = {number: day(number, rng, **usual | dict(changes).get(number, {})) for number in days}
    return {number: " ".join(map(str, each)) for number, each in find_odd_days(profiles, known).items()}


@pytest.mark.parametrize("rows", [300, 20_000, 2_000_000])
def test_a_healthy_year_raises_at_most_one_alarm_in_a_hundred_nights(rows):
    assert len(found(range(365), rows=rows)) <= 3


@pytest.mark.parametrize(
    "later",
    [
        {"explored": 0.5},  # a planned test
        {"explored": 1.0},  # the champion is withdrawn
        {"favoured": 0.03},  # tastes move, and the champion is now worse than an even draw
        {"favoured": 0.2},
        {"favoured": 0.035, "other": 0.04},  # the runners-up, which are explored the most, fall a little too
    ],
    ids=str,
)
def test_another_logger_or_other_tastes_break_no_day(later):
    assert found(range(28), dict.fromkeys(range(15, 28), later)) == {}


@pytest.mark.parametrize(
    ("incident", "said"),
    [
        ({"device": {"Phone": 0.45, "Desk": 0.45, "Tablet": 0.1}}, "'device' has values in 100% of the rows"),
        ({"device": {"phone": 0.45, "desk": 0.45, "Tablet": 0.1}}, "'device' has values in 10% of the rows"),
        ({"device": {"desk": 1}}, "the values of 'device' have shifted"),
        ({"age": {MISSING_BIN: 0.3, "1": 0.3, "2": 0.4}}, "'age' is missing in 30% of the rows"),
        ({"month": {MISSING_BIN: 1}}, "'month' is missing"),
        ({"scale": (2, 2, 2, 2)}, "far better"),
        ({"scale": (0.4, 0.4, 0.4, 0.4)}, "far worse"),
        ({"scale": (1, 1, 1, 3.5)}, "far better"),
    ],
    ids=str,
)
def test_an_incident_is_named_on_each_of_its_days_and_on_no_other(incident, said):
    named = found(range(24), dict.fromkeys(range(15, 19), incident))
    assert list(named) == [15, 16, 17, 18] and all(said in message for message in named.values())


def test_lost_sales_are_named_on_a_champions_second_day_although_the_even_draw_sold_little():
    logger = {number: {"explored": 1.0} for number in range(8)}
    assert list(found(range(10), logger | {9: {"scale": (0.3,) * 4}}, favoured=0.15)) == [9]


LOCAL_WEEKEND = {4: {"0": 0.75, "1": 0.25}, 5: {"1": 1}, 6: {"0": 0.25, "1": 0.75}}


@pytest.mark.parametrize("first", [0, 4, 5])
@pytest.mark.parametrize(
    ("weekly", "most"),
    [
        (lambda weekday: {"phone": {"0": 0.55, "1": 0.45} if weekday < 5 else {"0": 0.3, "1": 0.7}}, 0),
        (lambda weekday: {"is_weekend": LOCAL_WEEKEND.get(weekday, {"0": 1})}, 0),
        (lambda weekday: {"scale": (1 if weekday < 5 else 1.7,) * 4}, 0),
        (lambda weekday: {"agent": {"a": 0.5, "b": 0.5} if weekday < 5 else {MISSING_BIN: 1}}, 2),
    ],
    ids=["more phones", "a local weekend", "more sales", "no agent"],
)
def test_a_weekly_pattern_is_at_worst_named_in_its_first_week_as_the_window_slides(first, weekly, most):
    rng = np.random.default_rng(0)
    days = range(first, first + 50)
    # A champion takes over from the even draw in the middle of the second week.
    profiles = {number: day(number, rng, explored=1 if number < 9 else 0.12, **weekly(number % 7)) for number in days}
    known, named = None, set()
    for night in days[::2]:
        known = find_odd_days({number: profiles[number] for number in days if 0 <= night - number < 30}, known)
        named |= set(known)
    assert len(named) <= most and max(named, default=0) < first + 7


def test_a_lasting_change_becomes_the_new_normal_and_a_known_day_stays_broken():
    renamed = {number: {"device": {"Phone": 0.5, "Desk": 0.5}} for number in range(10, 40)}
    assert list(found(range(40), renamed)) == list(range(10, 23))
    assert list(found(range(10, 40), renamed, known=[10, 39])) == [10]


def test_actions_that_are_shared_out_otherwise_get_a_note_without_any_rewards():
    usual = {number: DayProfile(actions={"a": 600 + 20 * number, "b": 400}) for number in range(7)}
    notes = [notes_on_actions(usual | {7: DayProfile(actions={"a": a, "b": 400})}, ()) for a in (650, 200)]
    assert [[(note.check, note.severity) for note in each] for each in notes] == [[], [("shifted_actions", "info")]]


@pytest.mark.parametrize(
    ("earlier", "days", "is_named"),
    [
        ({}, 0, False),
        ({}, 1, True),
        ({8: 1, 9: 1}, 1, False),
        ({8: 0, 9: 1}, 1, True),
        ({9: 1, 10: 2}, 2, True),
        ({3: 2, 8: 0, 9: 1}, 2, False),
        ({3: 2, 8: 0, 9: 2}, 3, True),
    ],
)
def test_a_source_is_named_once_it_lags_more_than_it_did(earlier, days, is_named):
    assert bool(Lag("stalled_log", "The log", 10, days, 0).findings(earlier)) == is_named


def compared(lifts, rng, holdout_rows=1000, day_spread=0.0):
    """Return the comparison of a champion that has these true lifts, day by day, over a holdout that sells to 5%."""
    return comparison_of(sales_by_arm(lifts, rng, holdout_rows, day_spread), holdout_rows)


def test_the_lifts_interval_covers_the_truth():
    rng = np.random.default_rng(0)
    lifts = [compared(np.full(10, 0.01), rng).lift(0.95) for _ in range(400)]
    assert np.mean([lift.low < 0.01 < lift.high for lift in lifts]) == approx(0.95, abs=0.03)


@pytest.mark.parametrize("holdout_rows", [50, 1000, 100_000])
def test_a_champion_that_is_a_little_better_is_hardly_ever_found_harmful(holdout_rows):
    rng = np.random.default_rng(0)
    assert sum(compared(np.full(28, 0.005), rng, holdout_rows, 0.003).harm() is not None for _ in range(1500)) <= 1


def test_a_champion_that_falls_clearly_below_the_holdout_is_found_within_a_week_unless_it_has_mended():
    rng = np.random.default_rng(0)
    fallen = np.append(np.full(21, 0.02), np.full(7, -0.02))
    assert np.mean([compared(fallen, rng).harm() is not None for _ in range(200)]) > 0.95
    assert not any(compared(np.append(fallen, 0.03), rng).harm() for _ in range(50))
    assert compared(fallen, rng).harm(margin=0.03) is None
