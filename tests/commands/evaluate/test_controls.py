"""Each way to know the logger's distribution gives the control variate that its definition does."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pyspark.sql import functions as F
from pytest import approx

from crm_spark import evaluate, load_config, promote, run
from crm_spark.logs.logger_distribution import stated_logger_distribution
from crm_spark.policy.policy import Policy
from crm_spark.policy.spec import Actions
from crm_spark.stages.control_variates import KnownLogger, controllable_references
from crm_spark.stages.importance_weights import ColumnPolicy
from crm_spark.stages.job import open_job
from crm_spark.stages.output import statistics_from_parquet
from crm_spark.stages.plans import for_target, plan_without_rows
from tests import worlds
from tests.learning.logs import SPEC

pytestmark = pytest.mark.slow

ROWS = 6000
NEW, OLD = np.array([0.1, 0.2, 0.7]), np.array([0.0, 1.0, 0.0])
POLICIES = {"new": {"distribution": "wanted", "actions": ["pen", "mug", "hat"]}, "old": {"constant": "mug"}}


def dense_log(logger):
    rng = np.random.default_rng(0)
    side = rng.integers(0, 2, ROWS)
    acting = np.array(logger)[side % len(logger)]
    action, propensity = worlds.draw(acting, rng)
    click = (rng.random(ROWS) < np.array([0.8, 0.8, 0.86])[action]) * 1
    log = {"id": np.arange(ROWS), "side": side, "item": worlds.ITEMS[action], "p": propensity, "click": click}
    return (
        log | {"listed": acting, "names": [list(worlds.ITEMS)] * ROWS, "wanted": np.tile(NEW[::-1], (ROWS, 1))},
        acting,
        action,
    )


def design(*shares):
    return dict(zip(worlds.ITEMS.tolist(), shares, strict=True))


@pytest.mark.parametrize(
    ("logger", "propensity"),
    [
        ([(1 / 3,) * 3], {"column": None, "uniform": 3}),
        (
            [(0.5, 0.3, 0.2), (0.7, 0.29, 0.01)],
            {"column": None, "stratum": "side", "by_stratum": {0: design(0.5, 0.3, 0.2), 1: design(0.7, 0.29, 0.01)}},
        ),
        ([(0.5, 0.3, 0.2), (0.6, 0.4, 0.0)], {"distribution": "listed", "actions": "names"}),
    ],
    ids=["uniform", "strata", "distribution"],
)
def test_the_controlled_lifts_are_those_of_the_definition(spark, configure, logger, propensity):
    log, acting, action = dense_log(logger)
    settings = {"evaluate": {"policies": POLICIES, "champion": "old", "segments": "side"}}
    result = evaluate(configure(log, settings, id="id", propensity=propensity), spark)
    plan = statistics_from_parquet(Path(result.statistics).read_bytes())[1]["new"]
    over_logger, over_old = (one.control for one in plan.comparisons)

    def surprise(gain, reach):
        clipped = np.minimum(np.maximum(gain, 0), reach * acting)
        return clipped[np.arange(ROWS), action] / log["p"] - clipped.sum(1)

    click, found = log["click"], result.policies["new"]
    first = (NEW[action] / log["p"] - 1) * click - over_logger.level * surprise(NEW, over_logger.reach + 1)
    gain, loss = (np.maximum(one, 0)[action] / log["p"] for one in (NEW - OLD, OLD - NEW))
    second = gain * click + loss * (1 - click) - 0.8 - over_old.level * surprise(NEW - OLD, over_old.reach)
    second -= (1 - over_old.level) * surprise(OLD - NEW, over_old.reach)
    assert (found.lift.controlled.value, found.champion_lift.controlled.value) == approx((first.mean(), second.mean()))
    segment = result.segments[0].policies["new"].lift
    assert segment.controlled.value == approx(first[log["side"] == 0].mean())
    assert segment.controlled.stderr < 0.6 * segment.ips.stderr
    assert (
        0
        < segment.controlled.value - segment.lower
        < (3.2 if acting[acting > 0].min() > 0.1 else 6) * segment.controlled.stderr
    )


def test_a_uniform_policy_shares_nothing_with_a_champions_unlogged_action(spark, configure):
    log, ids = dense_log([(0.6, 0.2, 0.2)])[0] | {"theirs": np.tile([0.4, 0.2, 0.2, 0.2], (ROWS, 1))}, worlds.ITEMS
    policies = {"even": {"uniform": 3}, "old": {"distribution": "theirs", "actions": [*ids.tolist(), "cap"]}}
    settings = {"evaluate": {"policies": policies, "champion": "old"}}
    config = configure(log, settings, id="id", propensity={"column": None, "by_action": design(0.6, 0.2, 0.2)})
    lift = evaluate(config, spark).policies["even"].champion_lift
    at_worst = (0.8 + 0.8 + 0.86) / 3 - (0.6 * 0.8 + 0.2 * 0.86 + 0.2)  # if the cap is always clicked
    assert lift.lower < lift.controlled.value == approx(at_worst, abs=0.015)


def test_a_champion_that_reads_another_list_of_candidates_gets_no_control(spark, configure):
    log, action = worlds.of_kind("candidates", 50)
    config = configure(log | {"older": log["shown"]}, action=action, propensity={"column": None, "uniform": True})
    ours, older = (
        Policy(SPEC.model_copy(update={"actions": Actions(kind="candidates", offered_column=column)}), {})
        for column in ("shown", "older")
    )
    with open_job(config, spark, None, None) as job:
        logger = KnownLogger(stated_logger_distribution(job.log, ()))
        assert controllable_references(job.log, logger, ours, ours) == {"logger", "champion"}
        assert controllable_references(job.log, logger, ours, older) == {"logger"}
    constant = ColumnPolicy(F.lit(1.0), distribution=F.lit([1.0]), ids=("mug",))
    plan = for_target(plan_without_rows(job.log.outcomes), older, constant)
    assert "distance" not in plan.comparison("champion").forms


def test_rows_without_a_key_are_bet_on_in_a_random_order_however_they_are_sorted(spark, configure):
    config = configure(
        dense_log([(1 / 3,) * 3])[0], {"evaluate": {"policies": POLICIES}}, propensity={"column": None, "uniform": 3}
    )
    frame = spark.read.parquet(*config.logs.path)
    one, other = (
        evaluate(config, rows).policies["new"].lift for rows in (frame, frame.orderBy("click").repartition(3))
    )
    assert one.ips.value == approx(other.ips.value)
    assert (one.lower, one.value) == approx((other.lower, other.value), abs=0.2 * one.stderr)
    assert one.controlled.stderr < 0.6 * one.ips.stderr


def test_our_own_model_is_known_as_the_logger_only_if_it_gives_the_propensities(
    spark, configure, load_pyfunc, tmp_path
):
    settings = {"train": {"objectives": "reward_model"}, "policy": {"exploration": 0.6}}
    config = configure(worlds.shop(3000), settings, id="id", features=["taste", "country"])
    uri = run(config, spark).model_uri
    promote(config)
    frame = pd.DataFrame({name: list(values) for name, values in worlds.shop(6000, seed=1).items()})
    served, rng = load_pyfunc(uri).predict(frame, params={"seed": 1}), np.random.default_rng(0)
    is_ours = frame["id"] >= 2000
    frame.loc[is_ours, ["item", "p"]] = served.loc[is_ours, ["action", "propensity"]].to_numpy()
    frame = frame.assign(click=(rng.random(6000) < 0.9) * 1, by=np.where(is_ours, uri, "rules"), day=frame["id"] * 100)
    config = load_config(
        config, {"logs": {"logger": "by", "time": "day"}, "evaluate": {"policies": {"pen": {"constant": "pen"}}}}
    )

    found = evaluate(config, spark, frame).policies["pen"]
    assert found.lift.controlled.stderr < 0.75 * found.lift.ips.stderr
    assert abs(found.lift.controlled.value) < 3 * found.lift.controlled.stderr
    mislabelled = evaluate(config, spark, frame.assign(by=uri))
    assert mislabelled.policies["pen"].lift.controlled is None
    assert "logger_differs" in [finding.check for finding in mislabelled.findings]
