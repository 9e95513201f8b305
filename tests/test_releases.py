"""What each release stored still opens, whole. `tests/releases/store.py` makes the archives."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch
from pytest import approx

from crm_spark import gate, load_config, recompute
from crm_spark.commands.evaluate.ledger import Ledger
from crm_spark.commands.recompute import read_decision
from crm_spark.estimation.statistics import merge_cells
from crm_spark.learning.outcome import SweepOutcome
from crm_spark.policy.serving import predict
from crm_spark.results import EvaluateResult, MoveResult, ReadoutResult, RunResult
from crm_spark.stages.output import Output, statistics_from_parquet
from crm_spark.tracking.model import load_model
from tests.releases.store import CONTEXTS, sweep

ARCHIVES = ["0.1.0", "0.1.0-5a9bd4f"]
KINDS = ["fixed", "multilabel", "candidates"]


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("releases")
    for name in ARCHIVES:
        shutil.unpack_archive(Path(__file__).parent / "releases" / f"{name}.zip", folder / name)
    return folder


@pytest.fixture(params=ARCHIVES)
def kept(request, unpacked):
    return unpacked / request.param


@pytest.fixture(params=KINDS)
def of_kind(request, unpacked):
    return unpacked / ARCHIVES[1] / "kinds" / request.param


def test_its_model_gives_the_same_probabilities_with_its_own_code_and_with_todays(kept):
    expected, model = (
        np.array(json.loads((kept / "answers.json").read_text())["probabilities"]),
        load_model(kept / "model"),
    )
    own = mlflow.pyfunc.load_model(str(kept / "model")).predict(CONTEXTS)
    for served in (own, predict(model.policy.in_double_precision(), CONTEXTS)):
        assert np.stack(served["probabilities"]) == approx(expected, rel=1e-6)
    assert model.reward_model is not None and model.seen_rows


def test_its_decision_and_its_statistics_give_the_same_verdict_and_bound(kept):
    (path,), (statistics,) = (kept / "decisions").iterdir(), kept.glob("statistics/gate-*")
    stored, decision = json.loads(path.read_text())["judgement"], read_decision(path)
    recomputed = recompute(path)
    assert recomputed.verdict == stored["verdict"] == "promote"
    assert recomputed.policy.lift.lower == approx(stored["policy"]["lift"]["lower"])
    cells, plans, _ = statistics_from_parquet(statistics.read_bytes())
    total, segments = merge_cells(cells)
    assert (plans["candidate"], len(segments)) == (decision.evidence.plan, 3)
    assert total.comoments == approx(decision.evidence.statistics.comoments)


def test_its_partition_statistics_still_hold_every_row(kept):
    (path,) = kept.glob("statistics/partitions/*")
    ledger = Ledger.read(Output(str(kept)), str(path.relative_to(kept)))
    assert set(ledger.sources) == set(ledger.audits) == {"1", "2"}
    assert merge_cells(ledger.cells)[0].rows == json.loads((kept / "answers.json").read_text())["evaluated_rows"]


def test_its_checkpoints_resume_to_the_sweep_that_it_finished(kept, tmp_path):
    finished = SweepOutcome.from_bytes((kept / "finished_sweep.safetensors").read_bytes())
    resumed = sweep(tmp_path, kept / "checkpoints")
    assert resumed.resumed_epochs > 0
    torch.testing.assert_close(resumed.policies[0].weights, finished.policies[0].weights, rtol=0, atol=1e-3)


def test_its_model_of_each_kind_serves_as_it_did_and_its_decision_recomputes(of_kind):
    expected, rows = json.loads((of_kind / "probabilities.json").read_text()), pd.read_parquet(of_kind / "log.parquet")
    policy = load_model(of_kind / "model").policy.in_double_precision()
    assert np.stack(predict(policy, rows[:20])["probabilities"]) == approx(np.array(expected), rel=1e-6)
    stored, recomputed = read_decision(of_kind / "decision.json"), recompute(of_kind / "decision.json")
    assert (stored.evidence.rule_set, recomputed.verdict) == (1, stored.judgement.verdict)
    assert [one.observed for one in recomputed.findings] == approx([one.observed for one in stored.judgement.findings])


@pytest.mark.slow
def test_its_model_of_each_kind_gets_the_same_decision_from_todays_gate(
    of_kind, spark, client, tracking_uri, monkeypatch
):
    monkeypatch.chdir(of_kind)
    config = load_config(json.loads(Path("config.json").read_text()), {"mlflow": {"tracking_uri": tracking_uri}})
    run_id = client.create_run(client.create_experiment(config.name, str(of_kind / "artifacts"))).info.run_id
    client.create_registered_model(config.name)
    client.create_model_version(config.name, str(of_kind / "model"), run_id)
    found, stored = gate(config, spark), read_decision("decision.json").judgement
    assert (found.verdict, found.policy.rows) == (stored.verdict, stored.policy.rows)
    assert found.policy.lift.value == approx(stored.policy.lift.value)
    # The newer rule set also bets on control variates, which tighten the bound where the context predicts the reward.
    assert stored.policy.lift.lower < found.policy.lift.lower < found.policy.lift.value


def test_its_results_open_with_every_key(unpacked):
    def is_kept(stored, now):
        if isinstance(stored, dict):
            return all(is_kept(value, now[key]) for key, value in stored.items())
        return all(map(is_kept, stored, now)) if isinstance(stored, list) else stored == now

    types = {"run": RunResult, "readout": ReadoutResult, "promote": MoveResult, "evaluate": EvaluateResult}
    for step, result in types.items():
        text = (unpacked / ARCHIVES[1] / "results" / f"{step}.json").read_text(encoding="utf-8")
        assert is_kept(json.loads(text), result.model_validate_json(text).model_dump(mode="json")), step


def test_a_script_that_imports_from_its_modules_still_runs():
    script = """
import crm_spark
from crm_spark.estimation.advice import Advice, OnlineTest as Size
from crm_spark.estimation.estimators import Estimate, Estimators
from crm_spark.estimation.rules import Evidence, Rule, normaliser_tolerance
from crm_spark.estimation.terms import Rows
from crm_spark.logs.roles import Log, read_log
from crm_spark.logs.vowpal.events import parse
from crm_spark.steps.demo import DemoResult
from crm_spark.steps.online import OnlineTest
from crm_spark.steps.output import statistics_from_parquet
from crm_spark.steps.promotion import promote, rollback
from crm_spark.steps.review import read_decision
from crm_spark.steps.training import train
from crm_spark.steps import fitting, run, train as same
assert train is same is crm_spark.train and run is crm_spark.run and OnlineTest is crm_spark.OnlineTest
assert fitting.describe_fold and "rows_per_arm" in Size.model_fields
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
