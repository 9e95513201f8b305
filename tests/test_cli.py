"""The ways in: the command line, spark-submit, the demo and the example configs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from pytest import approx
from typer.testing import CliRunner

from crm_spark import load_config, train
from crm_spark.cli import app
from tests import worlds
from tests.spark_settings import PRELOADING_DAEMON

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent


@pytest.fixture
def command(spark, monkeypatch, tmp_path):
    """Return a function that runs a command in this process, where the steps find the tests' Spark session."""
    monkeypatch.setenv("CRM_SPARK_DEBUG", "")
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)))


def saved(config):
    path = Path(config.output).with_name("config.yaml")
    path.write_text(yaml.safe_dump(config.model_dump(mode="json", exclude_unset=True)))
    return path


@pytest.mark.slow
def test_the_demo_estimates_the_true_improvement_and_the_examples_run_on_its_log(command):
    shown = command("demo")
    assert shown.exit_code == 0, shown.stderr
    result = json.loads(Path("out/demo/run.json").read_text(encoding="utf-8"))
    truth = float(next(line for line in shown.stdout.splitlines() if "Improvement" in line).split()[-1])
    assert result["verdict"] == "promote"
    assert result["policy"]["lift"]["value"] == approx(truth, abs=0.08)
    assert shown.stdout.splitlines()[0].endswith("Verdict: promote.") and "SNIPS" not in shown.stdout
    assert "mlflow ui --backend-store-uri sqlite:///" in shown.stdout

    base = ["-c", ROOT / "conf/train.yaml", "--set", "mlflow.tracking_uri=" + result["tracking_uri"]]
    gated = command("run", *base, "--set", "train.epochs=2", "--set", "gate.min_lift=0.95", "--json", "--exit-code")
    assert (gated.exit_code, json.loads(gated.stdout)["verdict"]) == (4, "reject")
    assert command("recompute", json.loads(gated.stdout)["decision"]).stdout.count("Verdict: reject") == 1
    evaluated = command("evaluate", *base, "-c", ROOT / "conf/evaluate.yaml", "--json")
    assert json.loads(evaluated.stdout)["policies"]["trained"]["champion_lift"]["lower"] > 0.3


@pytest.mark.slow
def test_the_open_bandit_example_reads_that_data_sets_layout(command):
    rng = np.random.default_rng(0)
    log = {"item_id": np.arange(340) % 34, "position": rng.integers(1, 4, 340), "click": np.arange(340) % 10 == 0}
    pd.DataFrame(log | {"propensity_score": 1 / 34, "user-item_affinity_0": 0.0}).to_csv("men.csv.gz")
    shown = command("evaluate", "-c", ROOT / "conf/open_bandit.yaml", "--set", "logs.path=men.csv.gz")
    assert shown.exit_code == 0, shown.stderr
    assert [line.split()[1] for line in shown.stdout.splitlines() if line.strip().startswith("IPS")] == ["0.1"]
    assert "position = 3" in shown.stdout


@pytest.mark.slow
def test_init_finds_the_roles_of_the_open_bandit_training_example(command):
    rng = np.random.default_rng(0)
    log = {"timestamp": pd.date_range("2019-11-24", periods=600, freq="min", tz="UTC"), "item_id": np.arange(600) % 34}
    log |= {"position": rng.integers(1, 4, 600), "click": (rng.random(600) < 0.05) * 1, "propensity_score": 1 / 34}
    pd.DataFrame(log | {f"user_feature_{n}": rng.choice(["a1", "b2"], 600) for n in range(4)}).to_csv("men.csv")
    items = {"item_id": range(34), "item_feature_0": rng.normal(size=34)}
    pd.DataFrame(items | {f"item_feature_{n}": rng.choice(["c3", "d4"], 34) for n in (1, 2, 3)}).to_csv("items.csv")
    assert command("init", "men.csv", "--items", "items.csv", "--reward", "click", "-o", "men.yaml").exit_code == 0
    ours, example = (load_config(path).logs for path in ("men.yaml", ROOT / "conf/open_bandit_train.yaml"))
    assert (ours.features, ours.time, ours.propensity) == (example.features, example.time, example.propensity)
    assert (ours.action.column, ours.action.items.features) == (example.action.column, example.action.items.features)
    assert ours.action.position == example.action.position == "position"
    paths = ["--set", "logs.path=men.csv", "--set", "logs.action.items.path=items.csv"]
    assert command("validate", "-c", ROOT / "conf/open_bandit_train.yaml", *paths).exit_code == 0


@pytest.mark.slow
def test_the_resnet20_example_trains(spark, configure, monkeypatch):
    monkeypatch.chdir(ROOT)
    rng, ids = np.random.default_rng(0), np.arange(40)
    log = {
        "id": ids,
        "unit": ids,
        "features": rng.random((40, 3072)),
        "action": ids % 10,
        "propensity": np.full(40, 0.1),
    }
    local = configure(log | {"loss": ids % 2})
    here = {"output": local.output, "logs": {"path": local.logs.path}, "mlflow": local.mlflow.model_dump()}
    result = train(load_config("conf/resnet20.yaml", here, {"train": {"epochs": 1, "translations": [0.9]}}), spark)
    assert (result.sweep[0].failed, result.sweep[0].normaliser_train.value > 0) == (False, True)


@pytest.mark.slow
def test_validate_shows_the_arms_and_evaluate_opens_with_a_gain_that_it_does_not_credit_to_a_coin(command, configure):
    log = worlds.bits(400) | {"item": np.arange(400) % 2, "click": 1 * np.isin(np.arange(400) % 8, (0, 1, 3, 5))}
    path = saved(configure(log, {"evaluate": {"policies": {"all": {"constant": 1}}}}))
    assert "1 200 75% (69 to 81) +50 points (+41 to +59)" in " ".join(command("validate", "-c", path).stdout.split())
    gain, caveat, *_ = command("evaluate", "-c", path).stdout.splitlines()
    assert gain.startswith("all: in 1,000 decisions, total click comes to 250 more than with the experiment's random")
    assert caveat.startswith("Beating a random choice is no gain")
    named = command("evaluate", "-c", path, "--set", "gate.incumbent.constant=0").stdout
    assert "500 more than with the current policy" in named.splitlines()[0] and "random choice" not in named
    assert named.count("over the current policy") == 1  # the table's row: it is not judged against itself


def test_invalid_data_exits_3_with_json_and_no_traceback(command, configure):
    log = worlds.shop(20)
    path = saved(configure(log | {"p": ["\x1b[31m[bold]"] * 20}, features=["age"]))
    for step in ("validate", "run"):
        done = command(step, "-c", path, "--json")
        assert (done.exit_code, json.loads(done.stdout)["invalid_rows"]) == (3, 20)
        assert "Traceback" not in done.stderr
    assert "\\x1b[31m[bold]" in command("validate", "-c", path).stdout


def test_a_config_mistake_exits_2(command, configure):
    done = command("train", "-c", saved(configure("log.parquet")), "--set", "train.epoch=3")
    assert (done.exit_code, done.stdout) == (2, "")
    assert "Did you mean epochs?" in done.stderr


def test_a_corrupt_file_gets_a_message_that_names_it(command, configure, tmp_path):
    (tmp_path / "log.parquet").write_bytes(b"not parquet at all")
    done = command("validate", "-c", saved(configure(tmp_path / "log.parquet")))
    assert done.exit_code != 0
    assert "log.parquet" in done.stderr
    assert "\tat " not in done.stderr


def test_the_doctor_passes_a_sound_setup(command, configure):
    done = command(
        "doctor", "-c", saved(configure(worlds.shop(20), {"train": {"workers": 2}}, features=["age"])), "--json"
    )
    found = {one["check"]: one["severity"] for one in json.loads(done.stdout)["findings"]}
    checks = ("output", "mlflow", "registry", "artifacts", "spark", "executors", "shared_output", "workers", "log")
    assert (done.exit_code, found) == (0, dict.fromkeys(checks, "info"))


def test_the_doctor_names_every_fault_at_once(command, configure):
    faults = {"output": "dbfs:/out", "mlflow": {"registry_uri": "databricks-uc"}, "train": {"workers": 3}}
    path = saved(configure(worlds.shop(20), features=["agee"]))
    path.with_name("faults.yaml").write_text(yaml.safe_dump(faults))
    done = command("doctor", "-c", path, "-c", path.with_name("faults.yaml").as_uri(), "--json")
    errors = {one["check"]: one for one in json.loads(done.stdout)["findings"] if one["severity"] == "error"}
    assert (done.exit_code, set(errors)) == (1, {"output", "mlflow", "workers", "log"})
    assert all(one["remedy"] for one in errors.values())
    assert "agee" in errors["log"]["message"]


def test_a_java_that_is_too_old_is_named(configure, tmp_path):
    (java := tmp_path / "bin/java").parent.mkdir()
    java.write_text("#!/bin/sh\necho 'java version \"1.7.0_80\"' >&2; exit 1")
    java.chmod(0o755)
    arguments = [BIN / "crm-spark", "validate", "-c", saved(configure("log.parquet"))]
    done = subprocess.run(arguments, env=os.environ | {"JAVA_HOME": str(tmp_path)}, capture_output=True, text=True)
    assert (done.returncode, "is Java 7. Point JAVA_HOME" in done.stderr) == (1, True)


def test_missing_java_gets_one_line(configure):
    environment = {key: value for key, value in os.environ.items() if key != "JAVA_HOME"} | {"PATH": ""}
    arguments = [BIN / "crm-spark", "validate", "-c", saved(configure("log.parquet"))]
    done = subprocess.run(arguments, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr.splitlines()[-1].startswith("Error: Spark needs Java 17")) == (1, True)


@pytest.mark.slow
def test_spark_submit_runs_the_job(configure, tmp_path):
    settings = {"train": {"workers": 2, "objectives": ["banditnet"], "translations": [0.7]}}
    config = configure(worlds.shop(3000), settings, id="id", features=["taste", "country"])
    local = ["--master", "local[2]", "--conf", "spark.driver.host=127.0.0.1", "--conf", "spark.ui.enabled=false"]
    local += ["--conf", f"spark.python.daemon.module={PRELOADING_DAEMON}"]
    arguments = [BIN / "spark-submit", *local, ROOT / "jobs/run.py", "-c", saved(config), "--json", "--exit-code"]
    environment = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(arguments, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout
    assert json.loads(done.stdout)["verdict"] == "promote"
