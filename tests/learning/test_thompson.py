"""The loop's Bayesian model: its posterior, its forgetting, and the policy that its draws make."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pytest import approx
from scipy.linalg import block_diag

from crm_spark.learning.learners.thompson import ThompsonLearner
from crm_spark.learning.recipe import Recipe, Schedule
from crm_spark.learning.tabular.daily_moments import PERIOD_AGES, DailyMoments
from crm_spark.learning.tabular.posterior import _Regression
from crm_spark.learning.tabular.steps import Steps
from crm_spark.onnx_export.checking import largest_difference, made_up_rows
from crm_spark.onnx_export.model import to_onnx
from crm_spark.policy.encoding.batch import Batch
from crm_spark.policy.policy import Policy
from crm_spark.policy.serving.server import Server
from crm_spark.policy.spec import Actions, Feature, Inputs, Spec

AGE = Feature(name="age", kind="number", centres=(0,), scales=(1,), limit=30, flags_missing=True)
DEVICE = Feature(name="device", kind="category", vocabulary=("desk", "phone"))
TOWN = Feature(name="town", kind="category", vocabulary=tuple(f"town {number}" for number in range(70)))
ACTIONS = Actions(kind="fixed", ids=("a", "b", "c"))
SPEC = Spec(inputs=Inputs(features=(AGE, DEVICE, TOWN)), actions=ACTIONS, reward_mean=0.1, reward_spread=0.3)
STEPS = Steps.of(SPEC)
TEMPLATE = Policy(SPEC.model_copy(update={"exploration": 0.03}), {})


def people(rows, rng):
    return pd.DataFrame({"age": rng.normal(size=rows), "device": rng.choice(DEVICE.vocabulary, rows), "town": "town 1"})


def rates(frame, sign=1):
    """Action a suits the old on phones and the young on desks, b the others, and c nobody."""
    suits_a = sign * np.sign(frame["age"]) * np.where(frame["device"] == "phone", 1, -1)
    return 0.1 + 0.05 * np.column_stack([suits_a, -suits_a, np.full(len(frame), -0.5)])


def fitted(days, rows=3000, changed_days=0, actions=3):
    rng = np.random.default_rng(0)
    moments = DailyMoments.zeros(3, STEPS.width)
    for age in range(days):
        frame, action = people(rows, rng), rng.integers(actions, size=rows)
        sold = rng.random(rows) < rates(frame, -1 if age < changed_days else 1)[np.arange(rows), action]
        columns = {name: pa.array(frame[name].tolist()) for name in frame}
        dense = Batch.from_arrow(TEMPLATE.encoder.encode(columns, rows)).context.dense.numpy()
        moments.add(STEPS.design(dense), np.full(rows, age), action, (sold - 0.1) / 0.3, np.ones(rows))
    return ThompsonLearner(TEMPLATE.spec, Recipe(Schedule(1, 1, 1.0))).from_moments(STEPS, moments)


def probabilities(model, frame):
    return np.stack(Server(model.as_policy(TEMPLATE)).predict(frame)["probabilities"])


def test_the_posterior_is_that_of_the_whole_regression_written_out():
    rng = np.random.default_rng(0)
    design = np.column_stack([np.ones(400), rng.random((400, 3)) < 0.5]).astype(bool)
    age, action, reward = rng.integers(3, size=400), rng.integers(2, size=400), rng.normal(size=400)
    moments = DailyMoments.zeros(2, 4)
    moments.add(design, age, action, reward, np.full(400, 7.0))
    variances = rng.uniform(0.01, 0.1, (3, 4))
    solution = _Regression(*moments.in_effective_rows(), np.arange(4), variances).solve(half_life=2)

    levels = np.eye(len(PERIOD_AGES))[age]
    whole = np.hstack([design, levels, *(design * (action == each)[:, None] for each in range(2))])
    prior = block_diag(np.diag(1 / variances[0]), np.eye(levels.shape[1]), np.diag(1 / variances[1:].ravel()))
    weighted = whole.T * 0.5 ** (age / 2)
    covariance = np.linalg.inv(weighted @ whole + prior)
    assert np.append(solution.common, solution.own) == approx(covariance @ weighted @ reward)
    assert solution.common_covariance == approx(covariance[:-8, :-8])


def test_it_learns_an_interaction_and_explores_less_as_it_grows_sure():
    frame = people(2000, np.random.default_rng(1))
    on_best = [
        (probabilities(model.draws, frame) * (rates(frame) > 0.12)).sum(1).mean()
        for model in (fitted(1, 600), fitted(14))
    ]
    assert 0.35 < on_best[0] < on_best[1] - 0.1 and on_best[1] > 0.95
    assert probabilities(fitted(14).draws, frame).min() == approx(0.01, rel=1e-5)


def test_it_forgets_only_once_tastes_have_moved():
    frame = people(2000, np.random.default_rng(1))
    steady, changed = fitted(28), fitted(28, changed_days=5)
    assert changed.member.half_life < 4 and steady.member.half_life > 12
    assert (probabilities(changed, frame) * (rates(frame, -1) > 0.12)).sum(1).mean() > 0.9


def test_an_action_with_no_rows_gets_a_share_of_the_votes():
    assert 0.03 < probabilities(fitted(2, actions=2).draws, people(500, np.random.default_rng(1)))[:, 2].mean() < 0.6


@pytest.mark.parametrize("explores", [False, True])
def test_torch_numpy_a_single_row_and_onnx_give_the_same_probabilities(explores):
    model = fitted(2)
    policy = (model.draws if explores else model).as_policy(TEMPLATE)
    frame = people(50, np.random.default_rng(1)).assign(eligible=[["a", "c"], ["a", "b", "c"]] * 25)
    frame.loc[3, "age"] = np.nan
    columns = {name: pa.array(frame[name].tolist(), from_pandas=True) for name in frame}
    in_torch = policy.in_double_precision().decide(columns, 50)["probabilities"].to_pylist()
    server = Server(policy)
    assert np.stack(server.predict(frame)["probabilities"]) == approx(np.array(in_torch), abs=1e-9)
    for row, expected in zip(frame.to_dict("records")[:6], in_torch, strict=False):
        assert server.decide(row)["probabilities"] == approx(expected, abs=1e-9)
    exported = to_onnx(policy, "", eligible=True)
    assert largest_difference(policy, exported, made_up_rows(policy, eligible=True)) < 1e-9


def test_a_wide_table_gets_fewer_cuts_and_then_none():
    def steps(columns):
        features = tuple(AGE.model_copy(update={"name": str(number)}) for number in range(columns))
        return Steps.of(SPEC.model_copy(update={"inputs": Inputs(features=features)}))

    assert (len(steps(10).pairs), len(steps(100).pairs), steps(100).width, steps(200)) == (45, 0, 401, None)
    assert not ThompsonLearner(SPEC, replace(Recipe(Schedule(1, 1, 1.0)), allows_any_reward_model=True)).suits(False)
