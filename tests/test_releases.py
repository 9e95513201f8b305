"""What each release stored still opens, whole. `tests/releases/store.py` makes the archives."""

import json
import shutil
from pathlib import Path

import mlflow
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import sklearn
import torch
from pytest import approx

from crm_spark import CrmSparkError, advance, gate, load_config, promote, recompute
from crm_spark.commands.evaluate.stored_statistics import Ledger
from crm_spark.commands.recompute import read_decision
from crm_spark.estimation.statistics import merge_cells
from crm_spark.learning.learners import learners_for
from crm_spark.learning.sweep_outcome import SweepOutcome
from crm_spark.policy.serving.server import predict
from crm_spark.results import EvaluateResult, MoveResult, ReadoutResult, RunResult
from crm_spark.stages.output import Output, statistics_from_parquet
from crm_spark.tracking.model import load_model
from tests import worlds
from tests.learning.logs import SPEC
from tests.releases.store import CONTEXTS, KINDS, RECIPE, day_of_the_trial, sweep

ARCHIVES = {"0.1.0": ".zip", "0.1.0-5a9bd4f": ".zip", "0.2.0": ".tar.xz"}
FIRST_KINDS = ["fixed", "multilabel", "candidates"]
LEARNERS = [
    "banditnet", "doubly_robust", "reward_model", "additive", "single_action", "trees", "linear", "bilinear",
    "position-based",
]  # fmt: skip
VOUCHED = {"logs": {"fixed_logger": True}, "gate": {"held_out": True}}
PICKLED_BY = "1.9"  # the scikit-learn of 0.2.0's foreign model
# Folders of 0.2.0 that hold a model, its log and its decision.
GATED = [*(f"kinds/{kind}" for kind in KINDS), "registered/rule", "registered/foreign", "registered/constant"]


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("releases")
    for name, extension in ARCHIVES.items():
        shutil.unpack_archive(Path(__file__).parent / "releases" / f"{name}{extension}", folder / name)
    return folder


@pytest.fixture(params=ARCHIVES)
def kept(request, unpacked):
    return unpacked / request.param


@pytest.fixture(params=FIRST_KINDS)
def of_kind(request, unpacked):
    return unpacked / "0.1.0-5a9bd4f" / "kinds" / request.param


@pytest.fixture
def enter(client, tracking_uri, monkeypatch):
    """Go to a stored job's folder, and give its config and a new run, in this session's registry."""

    def entered(folder, name):
        monkeypatch.chdir(folder)
        own = {"name": name, "mlflow": {"tracking_uri": tracking_uri}}
        client.create_registered_model(name)
        run = client.create_run(client.create_experiment(name, str(folder / "artifacts")))
        return load_config(json.loads(Path("config.json").read_text()), own), run.info.run_id

    return entered


def skip_if_pickled_by_another_version(folder):
    if folder.name == "foreign" and not sklearn.__version__.startswith(PICKLED_BY):
        pytest.skip("A foreign model opens only beside the libraries that it names.")


def test_its_model_gives_the_same_probabilities_with_its_own_code_and_with_todays(kept):
    expected, model = (
        np.array(json.loads((kept / "answers.json").read_text())["probabilities"]),
        load_model(kept / "model"),
    )
    own = mlflow.pyfunc.load_model(str(kept / "model")).predict(CONTEXTS)
    for served in (own, predict(model.policy.in_double_precision(), CONTEXTS)):
        assert np.stack(served["probabilities"]) == approx(expected, rel=1e-6)
    assert model.reward_model is not None and model.seen_rows


def is_kept(stored, now):
    if isinstance(stored, dict):
        return all(is_kept(value, now[key]) for key, value in stored.items())
    return all(map(is_kept, stored, now)) if isinstance(stored, list) else stored == now


def assert_opens_whole_and_is_shown_as_stored(path):
    stored = json.loads(path.read_text(encoding="utf-8"))
    assert is_kept(stored, read_decision(path).model_dump(mode="json"))
    shown = recompute(path)
    assert is_kept(stored["judgement"], shown.model_dump(mode="json"))
    assert "It was not derived again" in shown.note


def test_its_decision_opens_whole_and_its_statistics_are_the_decisions(kept):
    (path,), (statistics,) = (kept / "decisions").iterdir(), kept.glob("statistics/gate-*")
    assert_opens_whole_and_is_shown_as_stored(path)
    decision = read_decision(path)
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
    finished = SweepOutcome.from_bytes((kept / "finished_sweep.safetensors").read_bytes(), learners_for(SPEC, RECIPE))
    resumed = sweep(tmp_path, kept / "checkpoints")
    assert resumed.resumed_epochs > 0
    for ours, stored in zip(resumed.candidates, finished.candidates, strict=True):
        assert (ours.family, ours.spec) == (stored.family, stored.spec)
        assert ours.member.embedding_rate == stored.member.embedding_rate
        torch.testing.assert_close(ours.weights, stored.weights, rtol=0, atol=1e-3)
    assert finished.policies[0].baseline is finished.reward_models[0]


def test_its_model_of_each_kind_serves_as_it_did_and_its_decision_opens_whole(of_kind):
    expected, rows = json.loads((of_kind / "probabilities.json").read_text()), pd.read_parquet(of_kind / "log.parquet")
    policy = load_model(of_kind / "model").policy.in_double_precision()
    assert np.stack(predict(policy, rows[:20])["probabilities"]) == approx(np.array(expected), rel=1e-6)
    assert_opens_whole_and_is_shown_as_stored(of_kind / "decision.json")


@pytest.mark.slow
def test_its_model_of_each_kind_gets_the_same_decision_from_todays_gate(of_kind, spark, client, enter):
    config, run_id = enter(of_kind, of_kind.name)
    client.create_model_version(config.name, str(of_kind / "model"), run_id)
    found, stored = gate(load_config(config, VOUCHED), spark), read_decision("decision.json").judgement
    assert (found.verdict, found.policy.rows) == (stored.verdict, stored.policy.rows)
    assert found.policy.lift.ips.value == approx(stored.policy.lift.value)
    # Today's gate also bets on control variates, which tighten the bound where the context predicts the reward.
    assert stored.policy.lift.lower < found.policy.lift.lower < found.policy.lift.value


@pytest.mark.parametrize("name", [*GATED, *(f"learners/{learner}" for learner in LEARNERS)])
def test_each_model_of_0_2_0_serves_as_it_did(name, unpacked):
    skip_if_pickled_by_another_version(folder := unpacked / "0.2.0" / name)
    expected = json.loads((folder / "probabilities.json").read_text())
    rows = pd.read_parquet(folder / "requests.parquet")
    served = predict(load_model(folder / "model").policy.in_double_precision(), rows)["probabilities"]
    assert np.array(served.tolist()) == approx(np.array(expected), rel=1e-6, abs=1e-12)


@pytest.mark.parametrize("name", GATED)
def test_each_decision_of_0_2_0_opens_whole(name, unpacked):
    assert_opens_whole_and_is_shown_as_stored(unpacked / "0.2.0" / name / "decision.json")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kinds/slate", "registered/rule", "registered/foreign"])
def test_a_model_of_0_2_0_gets_the_same_decision_from_todays_gate(name, unpacked, spark, client, enter):
    skip_if_pickled_by_another_version(folder := unpacked / "0.2.0" / name)
    config, run_id = enter(folder, f"released {folder.name}")
    client.create_model_version(config.name, str(folder / "model"), run_id)
    found, stored = gate(load_config(config, VOUCHED), spark), read_decision("decision.json").judgement
    assert (found.verdict, found.policy.rows) == (stored.verdict, stored.policy.rows)
    assert found.policy.lift.ips.value == approx(stored.policy.lift.value)


@pytest.mark.slow
def test_a_trial_of_0_2_0_starts_again(unpacked, spark, client, enter):
    config, run_id = enter(unpacked / "0.2.0/trial", "trial")
    stored = Path("tags.json").read_text()
    for path in (Path("tags.json"), *Path("run/trial").iterdir()):  # a store cannot be told a run's id
        path.write_text(path.read_text().replace(json.loads(stored)["run_id"], run_id))
    tags, before = json.loads(Path("tags.json").read_text()), json.loads(Path("advance.json").read_text())
    client.log_artifacts(run_id, "run")
    client.create_model_version("trial", str(Path("run/model").resolve()), run_id, tags["version"])
    client.set_registered_model_tag("trial", *tags["model"].popitem())
    for day in (1, 2, 3):
        worlds.write(Path(f"days/{day}.parquet"), day_of_the_trial(day))
    retired, again = advance(config, spark), advance(config, spark)
    assert (retired.action, retired.rows, "earlier release" in retired.message) == ("retired", before["rows"], True)
    assert (again.action, again.candidate, again.rows) == ("trained", 2, 0)


def test_a_pass_under_the_rules_of_0_2_0_is_not_enough_to_promote(unpacked, client, enter):
    folder = unpacked / "0.2.0/kinds/fixed"
    config, run_id = enter(folder, "passed long ago")
    (path,) = (unpacked / "0.2.0/decisions").iterdir()
    decision = json.loads(path.read_text(encoding="utf-8"))
    decision["lineage"]["model_uri"] = f"models:/{config.name}/1"
    assert decision["judgement"]["verdict"] == "promote"
    client.log_dict(run_id, decision, "decision.json")
    client.create_model_version(
        config.name, str(folder / "model"), run_id, {"decision": f"runs:/{run_id}/decision.json"}
    )
    client.set_registered_model_alias(config.name, "challenger", "1")
    with pytest.raises(CrmSparkError, match=r"earlier release's rules\. Run `gate` on it again"):
        promote(config)


def test_a_graph_of_0_2_0_gives_its_models_probabilities(unpacked):
    graph = onnxruntime.InferenceSession(unpacked / "0.2.0/policy.onnx")
    inputs = {"taste": np.stack(CONTEXTS["taste"]), "country": CONTEXTS["country"].to_numpy(object)}
    expected = json.loads((unpacked / "0.2.0/answers.json").read_text())["probabilities"]
    assert graph.run(["probabilities"], inputs)[0] == approx(np.array(expected), rel=1e-6)


@pytest.mark.parametrize("release", ["0.1.0-5a9bd4f", "0.2.0"])
def test_its_results_open_with_every_key(release, unpacked):
    types = {"run": RunResult, "readout": ReadoutResult, "promote": MoveResult, "evaluate": EvaluateResult}
    for step, result in types.items():
        text = (unpacked / release / "results" / f"{step}.json").read_text(encoding="utf-8")
        assert is_kept(json.loads(text), result.model_validate_json(text).model_dump(mode="json")), step
