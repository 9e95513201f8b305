"""Clean environments outside the checkout. These tests need a package index, and install the last commit."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

from tests import worlds
from tests.deployment.services import HOST, VARIABLES, Process, environment_with, fetch, free_port, wait_for

ROOT = Path(__file__).parents[2]


def demo_from(folder, requirement):
    command = [environment_with(folder, requirement) / "crm-spark", "demo", "--output", "demo"]
    subprocess.run(command, check=True, cwd=folder, env=VARIABLES)
    return folder / "demo"


def verdict(demo):
    return json.loads(next(demo.rglob("run.json")).read_text())["verdict"]


@pytest.fixture(scope="module")
def from_git(tmp_path_factory):
    return demo_from(tmp_path_factory.mktemp("git"), f"crm-spark[spark] @ git+{ROOT.as_uri()}")


def test_the_demo_runs_from_a_git_url(from_git):
    assert verdict(from_git) == "promote"


def test_the_demo_runs_from_the_wheel(tmp_path):
    build = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", tmp_path]
    subprocess.run([*build, f"git+{ROOT.as_uri()}"], check=True)
    assert verdict(demo_from(tmp_path, f"{next(tmp_path.glob('*.whl'))}[spark]")) == "promote"


def test_the_model_answers_over_http_with_only_its_own_requirements(from_git, tmp_path):
    from sklearn.datasets import load_digits

    model = next(from_git.rglob("MLmodel")).parent
    programs, port = environment_with(tmp_path, "--requirement", model / "requirements.txt"), free_port()
    assert not [path for name in ("pyspark", "crm_spark") for path in tmp_path.glob(f"venv/lib/*/*/{name}")]
    command = ["mlflow", "models", "serve", "-m", model, "--env-manager", "local", "--host", HOST, "--port", port]
    server = Process(command, tmp_path / "server.log", VARIABLES | {"PATH": f"{programs}:{os.environ['PATH']}"})
    pixels, digits = load_digits(return_X_y=True)
    try:
        wait_for(lambda: fetch(f"http://{HOST}:{port}/ping"), "the model server", unless=server)
        rows = [{"pixels": row.tolist()} for row in pixels[:100]]
        answer = fetch(f"http://{HOST}:{port}/invocations", json.dumps({"dataframe_records": rows}).encode())
    finally:
        server.kill()
    assert (digits[:100] == [one["action"] for one in json.loads(answer)["predictions"]]).mean() > 0.8


def test_a_real_airflow_runs_the_dag(tmp_path):
    programs = environment_with(tmp_path, "uv")  # pip backtracks through Airflow's requirements for many minutes
    subprocess.run([programs / "uv", "pip", "install", "--python", programs / "python", "apache-airflow"], check=True)
    days = np.datetime64("2026-03-01") + np.arange(6000) % 30
    logs = {"path": str(worlds.write(tmp_path / "log.parquet", worlds.shop(6000) | {"day": days})), "time": "day"}
    logs |= {"id": "id", "features": ["taste", "country"], "action": "item", "propensity": "p", "reward": "click"}
    settings = {"name": "nightly", "output": str(tmp_path / "out"), "logs": logs, "train": {"epochs": 3}}
    (config := tmp_path / "it's $(a config).yaml").write_text(yaml.safe_dump(settings))
    variables = VARIABLES | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYSPARK_PYTHON": sys.executable,
        "SPARK_LOCAL_IP": HOST,
        "AIRFLOW_HOME": str(tmp_path / "airflow"),
        "AIRFLOW__CORE__DAGS_FOLDER": str(ROOT / "examples/airflow"),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
        "AIRFLOW_VAR_CRM_SPARK_HOME": str(ROOT),
        "AIRFLOW_VAR_CRM_SPARK_CONFIG": str(config),
        "AIRFLOW_VAR_CRM_SPARK_MASTER": "local[2]",
    }
    for command in (["db", "migrate"], ["dags", "test", "crm_spark_nightly", "2026-03-30"]):
        subprocess.run([programs / "airflow", *command], check=True, cwd=tmp_path, env=variables)
    assert {one["severity"] for one in json.loads((tmp_path / "out/doctor.json").read_text())["findings"]} == {"info"}
    assert json.loads((tmp_path / "out/validate.json").read_text())["rows"] == 28 * 200
    assert json.loads((tmp_path / "out/advance.json").read_text())["action"] == "trained"
