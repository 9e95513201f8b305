"""Each seam takes a toy that is defined in this file alone, with one entry in its table."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from pyspark.sql import functions as F
from pytest import approx

from crm_spark import load_config, run, score, validate
from crm_spark.config.gate import Gate
from crm_spark.estimation import rules
from crm_spark.estimation.decision import judge
from crm_spark.estimation.estimators import ESTIMATORS
from crm_spark.estimation.estimators.base import Estimator
from crm_spark.estimation.in_memory import compute_statistics
from crm_spark.estimation.plan import Plan
from crm_spark.estimation.rows import Rows, Term
from crm_spark.estimation.rules import Evidence
from crm_spark.estimation.rules.base import make_rule
from crm_spark.estimation.summary import summarise
from crm_spark.logs.actions.base import LoggedActions
from crm_spark.logs.checks.row_check import RowCheck
from crm_spark.objectives import OBJECTIVES
from crm_spark.objectives.base import Objective
from crm_spark.policy.actions.distributions import OneOfMany
from crm_spark.policy.actions.kinds import KINDS, Kind
from crm_spark.policy.actions.space import ActionSpace
from tests import worlds

NOTCHES = 4


class Binomial(OneOfMany):
    """One output sets the chance of each notch, so that neighbouring levels are alike."""

    @staticmethod
    def _scores(outputs, batch):
        ways = torch.tensor([math.log(math.comb(NOTCHES, level)) for level in range(NOTCHES + 1)])
        return outputs[..., :1] * torch.arange(NOTCHES + 1) + ways


class DialSpace(ActionSpace):
    distribution = Binomial

    def types(self):
        return {"action": pa.int64()}

    def encode(self, columns, rows, action):
        return {} if action is None else {"action": action.cast(pa.int64())}


class LoggedDial(LoggedActions):
    def checks(self):
        yield from super().checks()
        level = self.table.column(self.settings.column)
        yield RowCheck("dial_range", ~level.between(0, NOTCHES), F.col("action"), "are off the dial", "Mend them.")

    def fit(self, rows, settings):
        return self.action_space(ids=map(str, range(NOTCHES + 1)), id_type="int64"), None


SOFTENED = Objective(lambda settings, fold: [{}], row_loss=lambda rows: (rows.ratio * (rows.loss - 0.5) / 5).tanh())


@pytest.mark.slow
def test_a_toy_kind_and_objective_train_pass_the_gate_and_serve(spark, configure, load_pyfunc, monkeypatch):
    monkeypatch.setitem(KINDS, "dial", Kind(f"{__name__}:DialSpace", f"{__name__}:LoggedDial"))
    monkeypatch.setitem(OBJECTIVES, "softened", SOFTENED)
    rng = np.random.default_rng(0)
    cold, level = rng.integers(0, 2, 4000), rng.integers(0, NOTCHES + 1, 4000)
    log = {"id": np.arange(4000), "cold": cold, "item": level, "p": np.full(4000, 0.2)}
    log["click"] = 1 - np.abs(level / NOTCHES - cold)
    settings = {"train": {"objectives": "softened", "workers": 2}}
    config = configure(log, settings, id="id", features="cold", action={"kind": "dial"})

    result = run(config, spark)
    assert [(one.objective, one.selected) for one in result.sweep] == [("softened", True)]
    assert (result.verdict, result.policy.lift.lower > 0.2) == ("promote", True)
    served = load_pyfunc(result.model_uri).predict(pd.DataFrame({"cold": [0, 1]}))
    assert np.stack(served["probabilities"]).argmax(1).tolist() == [0, NOTCHES]
    scored = pd.read_parquet(score(load_config(config, {"score": {"model": result.model_uri}}), spark).path)
    assert (scored["item"] == NOTCHES * scored["cold"]).mean() > 0.8

    off = validate(configure(log | {"item": level + 1}, action={"kind": "dial"}), spark)
    assert [(one.check, one.count) for one in off.findings] == [("dial_range", (level == NOTCHES).sum())]


LOG = worlds.shop(500)
ROWS = Rows(LOG["p_new"] / LOG["p"], (LOG["click"] * 1.0,))


def test_a_toy_estimator_is_reported_and_older_statistics_still_open(monkeypatch):
    before = compute_statistics(Plan(), ROWS)
    rooted = Term("rooted", lambda xp, plan, rows: rows.ratio**0.5 * rows.rewards[0])
    monkeypatch.setitem(ESTIMATORS, "rooted", Estimator("Rooted", (rooted,), lambda one: one.mean_reward({rooted: 1})))
    values = np.sqrt(ROWS.ratio) * LOG["click"]
    found = summarise(Plan(), compute_statistics(Plan(), ROWS)).model_dump()["rooted"]
    assert (found["value"], found["stderr"]) == approx((values.mean(), values.std(ddof=1) / 500**0.5))
    assert "rooted" not in summarise(Plan(), before).model_dump()


def test_a_toy_rule_judges_only_the_decisions_of_its_own_set(monkeypatch):
    def enough_rows(evidence):
        yield make_rule("rows", evidence.statistics.rows >= 1000, "reject", "Too few.", evidence.statistics.rows, 1000)

    evidence = Evidence(
        plan=Plan(), settings=Gate(), statistics=compute_statistics(Plan(), replace(ROWS, ratio=np.ones(500)))
    )
    assert judge(evidence).verdict == "inconclusive"
    monkeypatch.setattr(rules, "RULES", (*rules.RULES, enough_rows))
    assert judge(evidence).verdict == "reject"
