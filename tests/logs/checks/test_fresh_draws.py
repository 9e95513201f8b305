"""The audit that a unit's rows are separate draws."""

import numpy as np
import pytest

from crm_spark.estimation.propensity_audit import CAPS, AuditTotals, UnitSizes
from crm_spark.logs.checks.fresh_draws import RepeatSums, are_draws_fresh, has_fresh_draws
from crm_spark.stages.job import open_job
from tests import worlds

pytestmark = pytest.mark.usefixtures("interpreted_sql")
DAY = 86400


def totals(y):
    capped = np.minimum(y[:, None], CAPS)
    sums = np.stack([capped.sum(0), (capped**2).sum(0), capped.sum(0)], axis=1)
    sizes = UnitSizes(total=len(y), total_squares=len(y), largest=1)
    return AuditTotals(sizes=sizes, largest_y=y.max(), by_label={"a repeat": sums.tolist()})


def passes(rng, users, shares, sticky=0.0, fellows=1.0):
    """Return the audit's answer for users with two rows each, of whom a share keep their first action."""
    first, second = rng.choice(len(shares), (2, users), p=shares)
    second = np.where(rng.random(users) < sticky, first, second)
    inverse = 1 / np.asarray(shares)[first]
    return are_draws_fresh([RepeatSums(totals((first == second) * inverse), totals(inverse))], fellows)


@pytest.mark.parametrize("shares", [(0.5, 0.5), (0.9, 0.05, 0.05), (0.02,) * 50])
def test_fresh_draws_pass_and_partly_sticky_ones_do_not(shares):
    rng = np.random.default_rng(0)
    assert sum(passes(rng, 2000, shares) for _ in range(300)) >= 299
    assert not any(passes(rng, 2000, shares, sticky=0.3) for _ in range(50))


def test_too_few_pairs_pass_only_where_stickiness_could_do_no_harm():
    rng = np.random.default_rng(0)
    assert not passes(rng, 8, (0.5, 0.5))
    assert passes(rng, 8, (0.5, 0.5), fellows=0.01)


def visits(users, each, gap=DAY):
    """Return a log of fresh draws among three items, in the order of its users and then of time."""
    rows = users * each
    return {
        "user": np.arange(rows) // each,
        "at": np.arange(rows) % each * gap,
        "item": np.random.default_rng(0).integers(0, 3, rows),
        "p": np.full(rows, 1 / 3),
        "click": np.arange(rows) % 2,
    }


@pytest.fixture
def audit(spark, configure):
    def run(log, **logs):
        with open_job(configure(log, **{"unit": "user", "time": "at"} | logs), spark, None, None) as job:
            return has_fresh_draws(job.log)

    return run


def test_a_table_of_dates_that_is_sorted_by_its_action_is_fresh_unless_a_draw_lasts_a_day(audit):
    log = visits(100, 12)
    log["at"] = log["at"] // (4 * DAY) * DAY
    order = np.argsort(log["item"], kind="stable")
    assert audit({name: values[order] for name, values in log.items()})
    assert not audit(log | {"item": log["item"][::4].repeat(4)})


def test_one_heavy_unit_that_sticks_is_found_among_many_that_do_not(audit):
    log = visits(100, 100)
    log["item"][:100] = 0
    assert not audit(log)


@pytest.mark.slow
def test_draws_that_stick_only_within_a_few_sessions_are_found(audit):
    log = visits(5000, 2)
    log["at"][1:200:2] = 60
    assert audit(log)
    log["item"][1:200:2] = log["item"][0:200:2]
    assert not audit(log)


@pytest.mark.slow
def test_rows_that_were_kept_by_their_reward_are_fresh_with_their_weights(audit):
    log = visits(300, 20)
    log["click"] = (log["item"] == 0) * 1
    is_kept = (log["click"] == 1) | (np.random.default_rng(1).random(6000) < 0.2)
    kept = {name: values[is_kept] for name, values in log.items()}
    assert audit(kept | {"w": 5 - 4 * kept["click"]}, weight="w")
    assert not audit(kept)


@pytest.mark.slow
def test_only_an_action_that_is_still_on_offer_can_repeat(audit):
    log = visits(300, 10)
    action = {"column": "item", "eligible": "offer"}
    for visits_to_an_offer, is_fresh in ((2, True), (1, False)):
        first = np.arange(3000) // visits_to_an_offer * 3
        offers = {"offer": first[:, None] + np.arange(3), "item": first + log["item"]}
        assert audit(log | offers, action=action) == is_fresh
    first = np.arange(3000) // 2 * 3
    stuck = {"offer": first[:, None] + np.arange(3), "item": first + log["item"][::2].repeat(2)}
    assert not audit(log | stuck, action=action)


def labels(rows):
    chosen = np.random.default_rng(0).integers(0, 2, (rows, 12))
    return {"item": chosen, "p": np.full(rows, 0.5**12)}, {"column": "item", "kind": "multilabel"}


def prices(rows):
    drawn = {"item": np.random.default_rng(0).uniform(0, 10, rows), "p": np.full(rows, 0.1)}
    return drawn, {"column": "item", "kind": "continuous", "range": [0, 10]}


def pages(rows):
    log = worlds.pages(rows)
    return {name: log[name] for name in ("item", "p", "click")}, {"column": "item", "kind": "slate"}


@pytest.mark.slow
@pytest.mark.parametrize("kind", [labels, prices, pages])
def test_other_kinds_of_action_are_audited(audit, kind):
    drawn, action = kind(600)
    log = visits(200, 3)
    assert audit(log | drawn, action=action)
    assert not audit(log | {name: values[::3].repeat(3, axis=0) for name, values in drawn.items()}, action=action)


def test_the_slots_of_a_page_are_not_separate_draws_and_rows_without_a_unit_are(audit):
    log = visits(100, 3) | {"slot": np.arange(300) % 3}
    assert not audit(log, action={"column": "item", "position": "slot"})
    assert audit(log | {"item": log["user"] % 3}, unit=None)
