"""One real run, with two workers, looked at from every side."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from pytest import approx

from crm_spark import ConfigError, CrmSparkError, evaluate, gate, load_config, recompute, run, train
from crm_spark.config.stages import ReadSettings
from crm_spark.logs.reading import read_log
from crm_spark.logs.split import in_fold, with_folds
from tests import oracle, worlds

pytestmark = pytest.mark.slow

SCRIPT = "<script>alert(1)</script>"
LOG = worlds.shop(6000)
LOG |= {"complaint": (LOG["id"] % 97 == 0), "shop": np.array(["main", SCRIPT])[LOG["id"] % 2]}
COLUMNS = {"id": "id", "unit": "user", "features": ["taste", "age", "country"]}
SETTINGS = {
    "train": {"workers": 2, "translations": [0.5, 0.8, 1e39, 3.0], "objectives": ["banditnet", "reward_model"]},
    "gate": {
        "guardrails": [{"column": "complaint", "kind": "loss", "margin": 0.05}],
        "protected": [{"column": "shop", "margin": 0.05}],
    },
}


def frame_of(log):
    return pd.DataFrame({name: list(values) for name, values in log.items()})


def aliases(client, config):
    return {alias: int(version) for alias, version in client.get_registered_model(config.name).aliases.items()}


@pytest.fixture(scope="module")
def config(configure):
    return configure(LOG, SETTINGS, **COLUMNS, options={"password": "hunter2"})


@pytest.fixture(scope="module")
def result(spark, config):
    return run(config, spark)


def test_a_better_policy_is_promoted_and_its_bound_is_true(result, config, client, load_pyfunc):
    fresh = worlds.shop(3000, seed=1)
    served = load_pyfunc(result.model_uri).predict(frame_of(fresh))
    true_lift = (np.stack(served["probabilities"]) * worlds.click_rates(fresh)).sum(1).mean() - 1 / 3
    assert (result.verdict, aliases(client, config)["challenger"]) == ("promote", 1)
    assert 0.25 < result.policy.lift.lower < true_lift
    assert list(served["actions"][0]) == ["hat", "mug", "pen"]
    assert np.stack(served["probabilities"]).min() >= 0.01 / 3 - 1e-12
    assert sum(result.folds.values()) == 6000
    checked = {rule.check: rule.bound for rule in result.findings}
    assert (checked["lift"], checked["segment"], checked["guardrail"]) == (
        "finite_sample",
        "finite_sample",
        "asymptotic",
    )


def test_the_gate_scored_exactly_the_served_probabilities(spark, result, config, load_pyfunc):
    with ExitStack() as cleanup:
        rows = (
            in_fold(with_folds(read_log(spark, config.narrowed_to(ReadSettings), cleanup), result.split), "gate")
            .frame.select("id")
            .collect()
        )
    held_out = frame_of(LOG).iloc[[int(row.id) for row in rows]]
    served = load_pyfunc(result.model_uri).predict(held_out)
    chosen = [
        p[list(ids).index(item)]
        for p, ids, item in zip(served.probabilities, served.actions, held_out["item"], strict=True)
    ]
    w = np.array(chosen) / held_out["p"].to_numpy()
    assert len(held_out) == result.folds["gate"] == result.policy.rows
    lift = oracle.mean_and_stderr((w - 1) * held_out["click"].to_numpy(), unit=held_out["user"].to_numpy())
    assert (result.policy.lift.ips.value, result.policy.lift.ips.stderr) == approx(lift, rel=1e-10)
    assert (result.policy.normaliser.value, result.policy.max_weight) == approx((w.mean(), w.max()), rel=1e-10)


def test_mlflow_holds_a_child_run_for_each_translation(result, client):
    parent = client.get_run(result.run_id)
    children = client.search_runs([parent.info.experiment_id], f"tags.mlflow.parentRunId = '{result.run_id}'")
    assert {child.info.run_id for child in children} == {entry.run_id for entry in result.sweep}
    assert [entry.translation for entry in result.sweep] == [0.5, 0.8, 1e39, 3.0, None]
    assert (parent.info.status, sum(entry.selected for entry in result.sweep)) == ("FINISHED", 1)

    sound, diverged = (client.get_run(result.sweep[index].run_id) for index in (0, 2))
    assert sound.data.params["translation"] == "0.5"
    assert sound.data.metrics["normaliser_train"] == result.sweep[0].normaliser_train.value
    assert {"normaliser_train_stderr", "normaliser_select", "normaliser_select_stderr", "ess", "ips", "snips"} < set(
        sound.data.metrics
    )
    curve = [point.value for point in client.get_metric_history(sound.info.run_id, "loss")]
    assert len(curve) > 10
    assert (diverged.info.status, result.sweep[2].selected) == ("FAILED", False)
    assert "diverged" in diverged.data.tags["discarded"]
    assert all(abs(value) < 1e30 for value in diverged.data.metrics.values())


def test_the_config_is_logged_without_its_secrets(result, client, tmp_path):
    folder = Path(client.download_artifacts(result.run_id, "", str(tmp_path)))
    assert yaml.safe_load((folder / "config.yaml").read_text())["train"]["workers"] == 2
    assert (folder / "sweep.png").read_bytes().startswith(b"\x89PNG")
    assert not [path for path in folder.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    assert not [path for path in folder.rglob("*") if path.suffix in (".pkl", ".pt", ".pth")]
    assert client.get_run(result.run_id).data.params["data_fingerprint"] == result.data_fingerprint


def test_the_review_page_stands_alone_and_keeps_text_as_text(result, config, client):
    page, version = Path(result.report).read_text(encoding="utf-8"), client.get_model_version(config.name, 1)
    assert "<script" not in page
    assert "&lt;script&gt;alert(1)" in page
    assert "http" not in page.replace("http-equiv", "")[:2000]
    assert page.count('src="') == page.count('src="data:image/png') == 3
    assert page.count('class="plain"') == len(result.summary) == 3
    assert (
        page.index("In 1,000 decisions") < page.index("<h2>Lift") < page.index("<h2>Lineage") < page.index("SNIPS</td>")
    )
    assert version.tags["verdict"] == "promote"
    assert "Verdict: promote" in version.description
    assert f"/runs/{result.run_id}/artifacts/report.html" in version.description


def test_the_model_and_the_decision_open_without_spark_java_torch_or_this_package(result, client, config, tmp_path):
    source = client.get_model_version_download_uri(config.name, 1)
    script = (
        "import sys; sys.modules['pyspark'] = None\n"
        "import crm_spark\n"
        f"print(crm_spark.recompute({result.decision!r}).verdict)\n"
        "sys.modules.update({name: None for name in sys.modules if name.split('.')[0] == 'crm_spark'})\n"
        "import mlflow.pyfunc, pandas\n"
        f"model = mlflow.pyfunc.load_model({source!r})\n"
        "rows = pandas.DataFrame({'taste': [[2, 0]], 'age': [None], 'country': ['DE']})\n"
        "print(model.predict(rows, params={'seed': 1}).action[0], 'torch' in sys.modules)"
    )
    environment = os.environ | {"PATH": "", "JAVA_HOME": ""}
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["promote", "mug", "False"], done.stderr
    requirements = (Path(source) / "requirements.txt").read_text()
    assert "numpy==" in requirements
    assert "torch" not in requirements
    assert "spark" not in requirements


def test_a_decision_recomputes_exactly_and_an_edited_one_is_noticed(result, tmp_path):
    assert recompute(result.decision).model_dump() == result.model_dump(
        include=set(type(recompute(result.decision)).model_fields)
    )
    stored = json.loads(Path(result.decision).read_text(encoding="utf-8"))
    stored["evidence"]["settings"]["min_lift"] = 0.9
    (tmp_path / "edited.json").write_text(json.dumps(stored))
    with pytest.raises(CrmSparkError, match="says promote, but its statistics give reject"):
        recompute(tmp_path / "edited.json")


def test_evaluate_agrees_with_the_gate_on_its_fold(spark, result, config):
    settings = {"policies": {"new": {"model": f"models:/{config.name}@challenger"}}, "fold": "gate"}
    found = evaluate(load_config(config, {"evaluate": settings}), spark).policies["new"]
    assert (found.model_uri, found.snips.value) == (result.model_uri, approx(result.policy.snips.value, rel=1e-10))


def test_the_gate_refuses_another_key_and_rejects_bad_data(spark, result, config, configure):
    with pytest.raises(ConfigError, match="training rows could reach the gate"):
        gate(load_config(config, {"logs": {"unit": None}}), spark)
    rejected = gate(load_config(config, {"logs": {"reward": {"range": [0, 0.5]}}}), spark)
    assert (rejected.verdict, rejected.has_invalid_data) == ("reject", True)
    assert gate(config, spark).verdict == "promote"


def test_a_successor_must_beat_the_champion(spark, result, config, client):
    client.set_registered_model_alias(config.name, "champion", 1)
    start = {
        "start_from": f"models:/{config.name}@champion",
        "epochs": 1,
        "translations": [0.7],
        "objectives": "banditnet",
    }
    successor = load_config(config, {"train": start | {"workers": 1}, "policy": {"exploration": 0.4}})
    assert train(successor, spark).model_uri == f"models:/{config.name}/2"
    decided = gate(successor, spark)
    failed = {rule.check for rule in decided.findings if not rule.passed}
    assert (decided.verdict, decided.champion_uri, decided.earlier_attempts) == ("reject", result.model_uri, 1)
    assert {"champion_lift", "champion_lift_harm", "gate_rows_reused"} <= failed
    assert "lift" not in failed
    assert decided.policy.champion_lift.ips.value == approx(decided.policy.ips.value - result.policy.ips.value)
    assert aliases(client, config) == {"challenger": 1, "champion": 1}
    assert client.get_model_version(config.name, 2).tags["verdict"] == "reject"


def test_a_request_may_ask_for_a_ranking_and_limit_the_actions(result, load_pyfunc):
    request = pd.DataFrame({"taste": [[2, 0]] * 2, "age": 30, "country": "DE", "eligible": [None, ["hat", "pen"]]})
    served = load_pyfunc(result.model_uri).predict(request, params={"top_k": 3})
    assert (served["ranking"][0][0], set(served["ranking"][1]), served["probabilities"][1][1]) == (
        "mug",
        {"hat", "pen"},
        0,
    )
    assert served["expected_rewards"][0] == approx([0.8, 0.1, 0.1], abs=0.15)
