"""Features of every type that nearly give the outcome away, and honest ones that only predict it well."""

import numpy as np
import pyarrow as pa
import pytest
from scipy.special import expit

from crm_spark import validate
from crm_spark.logs.checks.leaking_levels import NEAR_COPY, explained_entropy

ROWS = 2500
HALVES = {"column": None, "uniform": 2}
MAP = pa.map_(pa.string(), pa.float64())


def named_as_leaks(spark, configure, outcome, features):
    log = features | {"item": np.arange(ROWS) % 2, "click": outcome}
    reward = {"range": [0, float(outcome.max())]}
    result = validate(configure(log, features=list(features), propensity=HALVES, reward=reward), spark)
    assert result.is_valid
    (finding,) = (one for one in result.findings if one.check == "feature_gives_feedback")
    return {example.partition(", in ")[0] for example in finding.examples}


@pytest.mark.parametrize("rate", [0.05, 0.12, 0.5])
def test_a_flag_that_is_nearly_always_right_is_a_near_copy_even_of_a_rare_event(rate):
    def explained(right):
        events = np.array([right, 1 - right]) * rate
        return explained_entropy(events + np.array([1 - right, right]) * (1 - rate), events, 10_000)

    assert explained(0.9) < NEAR_COPY < explained(0.977)


def test_many_small_levels_do_not_explain_an_event_by_chance():
    assert explained_entropy([3] * 100, np.random.default_rng(0).binomial(3, 0.5, 100), 300) < 0.25


@pytest.mark.slow
@pytest.mark.usefixtures("interpreted_sql")
@pytest.mark.parametrize("is_amount", [False, True])
def test_features_that_tell_whether_there_was_a_purchase(spark, configure, is_amount):
    rng = np.random.default_rng(0)
    score = rng.normal(size=ROWS)
    bought = rng.random(ROWS) < expit(3 * score - 4)
    nearly = bought ^ (rng.random(ROWS) < 0.023)
    leaks = {
        "answer": np.where(nearly, "Y", "N"),
        "stage": np.char.add("s", (rng.integers(0, 12, ROWS) * 2 + nearly).astype(str)),
        "seconds": np.where(nearly, 60 + rng.lognormal(3, 1.5, ROWS), rng.uniform(1, 60, ROWS)),
        "rating": pa.array(rng.integers(0, 5, ROWS), mask=~bought),
        "receipt": pa.array([f"R{row}" for row in range(ROWS)], mask=~bought),
    }
    listed = {
        "note": [f"ticket {row} {'is paid' if flag else 'is'} on file" for row, flag in enumerate(nearly)],
        "list": np.column_stack([score, nearly]),
        "map": pa.array([{"seen": 1.0} | ({"paid": 1.0} if flag else {}) for flag in nearly], MAP),
    }
    honest = {"score": score, "last_month": np.where(bought ^ (rng.random(ROWS) < 0.1), "Y", "N")}
    honest["seldom_known"] = pa.array(score, mask=bought | (np.arange(ROWS) > 30))
    outcome = bought * rng.gamma(3, 20, ROWS) if is_amount else bought * 1
    found = named_as_leaks(spark, configure, outcome, leaks | listed | honest)
    assert found == {*map(repr, leaks), "Entry 1 of 'list'", "Entry 'paid' of 'map'", "Entry 'paid' of 'note'"}


@pytest.mark.slow
@pytest.mark.usefixtures("interpreted_sql")
def test_features_that_tell_an_amount_that_is_never_zero(spark, configure):
    rng = np.random.default_rng(0)
    is_large = rng.random(ROWS) < 0.5
    logarithm = rng.normal(size=ROWS) / 2 + 3 * is_large
    spent = np.exp(logarithm)
    leaks = {
        "points": logarithm + rng.normal(0, 0.1, ROWS),
        "band": np.array(["low", "mid", "high"])[np.digitize(spent, [1, 20])],
        "is_big": spent > 25,
    }
    honest = {"plan": np.where(is_large, "team", "solo"), "last_year": np.exp(logarithm + rng.normal(0, 0.4, ROWS))}
    assert named_as_leaks(spark, configure, spent, leaks | honest) == set(map(repr, leaks))


@pytest.mark.slow
@pytest.mark.usefixtures("interpreted_sql")
def test_years_with_another_split_are_named_though_the_year_has_no_role(spark, configure):
    rng = np.random.default_rng(0)
    year = np.arange(2000, 2008).repeat(500)
    share = np.select([year == 2001, year == 2006], [2 / 3, 1 / 3], 1 / 2)
    log = {"year": year, "item": (rng.random(4000) < share) * 1, "click": rng.integers(0, 2, 4000)}
    (finding,) = validate(configure(log, propensity=HALVES), spark).findings
    assert (finding.check, [example[:17] for example in finding.examples]) == (
        "propensity_audit",
        ["in 2001, action 1", "in 2006, action 0"],
    )
    # Under a name that says nothing, it is noticed as a feature.
    log["k"] = log.pop("year")
    (finding,) = validate(configure(log, features="k", propensity=HALVES), spark).findings
    assert finding.check == "feature_after_action"
