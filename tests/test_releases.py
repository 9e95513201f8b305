"""What each release stored still opens, whole. `tests/releases/store.py` makes the archives."""

import json
import shutil
from pathlib import Path

import mlflow
import numpy as np
import pytest
import torch
from pytest import approx

from crm_spark import recompute
from crm_spark.estimation.statistics import merge_cells
from crm_spark.learning.sweep import SweepOutcome
from crm_spark.policy.serving import predict
from crm_spark.steps.ledger import Ledger
from crm_spark.steps.output import Output, statistics_from_parquet
from crm_spark.steps.review import read_decision
from crm_spark.tracking.model import load_model
from tests.releases.store import CONTEXTS, sweep

RELEASES = ["0.1.0"]


@pytest.fixture(scope="module", params=RELEASES)
def kept(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    shutil.unpack_archive(Path(__file__).parent / "releases" / f"{request.param}.zip", folder)
    return folder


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
