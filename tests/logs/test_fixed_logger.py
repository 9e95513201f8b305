"""What a column of propensities shows of its logger."""

import numpy as np
import pytest
from pytest import approx

from crm_spark.logs.checks.validation import validate_log
from crm_spark.logs.fixed_logger import ignores_context, is_logger_fixed
from crm_spark.logs.logger_distribution import stated_logger_distribution
from crm_spark.stages.job import open_job
from tests import worlds

pytestmark = pytest.mark.usefixtures("interpreted_sql")
ITEM = np.tile([0, 0, 1, 2], 25)
SHARES = np.array([0.5, 0.25, 0.25])[ITEM]
OFFERS = [[0, 1] if item == 0 else [0, 1, 2] for item in ITEM]
ELIGIBLE = {"action": {"column": "item", "eligible": "offer"}}
STRATA = {"column": None, "stratum": "group", "by_stratum": {0: {0: 1}, 1: {0: 1}}}


@pytest.fixture
def open_log(spark, configure):
    def run(columns, **logs):
        log = {"item": ITEM, "p": SHARES, "click": np.arange(100) % 2, "group": ITEM} | columns
        return open_job(configure(log, **logs), spark, None, None)

    return run


@pytest.mark.parametrize(
    ("columns", "logs", "is_fixed", "is_coin"),
    [
        ({}, {}, True, True),
        ({"item": np.arange(100) % 3, "p": np.full(100, 0.33)}, {}, True, True),
        ({"offer": OFFERS, "p": [1 / len(offer) for offer in OFFERS]}, ELIGIBLE, True, True),
        ({"p": np.full(100, 0.5)}, {}, False, False),  # an even draw between the two that a learner likes best
        ({"p": SHARES * np.linspace(0.9, 1.1, 100)}, {}, False, False),
        ({"p": np.full(100, 0.5)}, {"fixed_logger": True}, True, False),
        ({}, {"propensity": {"column": None, "uniform": 3}}, True, True),
        ({}, {"propensity": STRATA}, True, False),
    ],
)
def test_a_logger_is_fixed_if_it_is_a_coin_or_a_design_or_is_said_to_be(open_log, columns, logs, is_fixed, is_coin):
    with open_log(columns, **logs) as job:
        assert (is_logger_fixed(job.log), ignores_context(job.log)) == (is_fixed, is_coin)


@pytest.mark.slow
def test_pages_and_prices_are_a_coin_only_if_their_propensities_show_it(open_log):
    slate = {"action": {"column": "item", "kind": "slate"}}
    prices = {"action": {"column": "item", "kind": "continuous", "range": [0, 10]}}
    pages = worlds.pages(100, first=(0.3, 0.2, 0.2, 0.15, 0.15))
    values = np.linspace(0, 10, 100)
    for columns, logs, is_coin in (
        (pages, slate, True),
        (pages | {"p": pages["p"] * np.linspace(0.9, 1.1, 100)[:, None]}, slate, False),
        ({"item": values, "p": np.full(100, 0.1)}, prices, True),
        ({"item": values, "p": np.linspace(0.005, 0.015, 100)}, prices, False),
    ):
        with open_log(columns, **logs) as job:
            assert ignores_context(job.log) == is_coin


@pytest.mark.parametrize(
    ("columns", "logs", "in_last_row"),
    [
        ({"p": SHARES.astype("float32")}, {"unit": "group"}, [0.25, 0.5, 0.25, 0]),
        ({"offer": OFFERS, "p": [1 / len(offer) for offer in OFFERS]}, ELIGIBLE, [1 / 3, 1 / 3, 1 / 3, 0]),
        ({"offer": OFFERS}, ELIGIBLE, None),
        ({"item": np.arange(100) % 2, "p": np.full(100, 1 / 3)}, {}, None),  # a third arm was filtered out
        ({"item": np.arange(100) % 2, "p": np.linspace(0.4, 0.6, 100)}, {}, None),
    ],
)
def test_propensities_that_never_vary_give_the_loggers_whole_distribution(open_log, columns, logs, in_last_row):
    with open_log(columns, **logs) as job:
        profile = validate_log(job.log, ()).require_valid()
        stated = stated_logger_distribution(job.log, profile.shown, profile.design)
        listed = stated and job.log.frame.select(stated.over(("2", "0", "1", "3"))).tail(1)[0][0]
    assert listed == (in_last_row and approx(in_last_row))
