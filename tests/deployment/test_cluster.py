"""spark-submit on a standalone cluster of two workers, with an MLflow server, undisturbed and under faults."""

import json
from pathlib import Path

import pytest

from tests.deployment.services import HOST, fetch, free_port, wait_for


def finished(process):
    assert process.popen.wait(400) == 0, process.output[-4000:]
    return json.loads(process.log.read_text())


def checkpoints(job):
    """Which stages have one, and when it was written."""
    found = job.output.glob("checkpoints/*/*-2.safetensors")
    return {(path.name, path.stat().st_mtime_ns) for path in found}


def wait_for_training(job, process):
    before = checkpoints(job)
    wait_for(lambda: checkpoints(job) - before, "a new checkpoint", unless=process)


def python_worker(worker):
    """The forked child that is training, rather than the daemon or an idle child."""
    return next(one for one in worker.descendants("pyspark.daemon") if "train.arrow" in str(one.open_files()))


@pytest.fixture(scope="module")
def model_of(client, tmp_path_factory):
    return lambda result: Path(client.download_artifacts(result["run_id"], "model", str(tmp_path_factory.mktemp("m"))))


@pytest.fixture(scope="module")
def undisturbed(submit, job):
    return finished(submit(job("undisturbed")))


@pytest.fixture(scope="module")
def assert_nothing_lost(client, undisturbed, model_of):
    def check(job, result):
        ours, theirs = (model_of(one) / "artifacts/policy/weights.safetensors" for one in (result, undisturbed))
        assert ours.read_bytes() == theirs.read_bytes()
        assert "resumed" in {note["check"] for note in result["notes"]}
        assert [int(one.version) for one in client.search_model_versions(f"name = '{job.name}'")] == [1]
        assert {alias: int(to) for alias, to in client.get_registered_model(job.name).aliases.items()} == {
            "challenger": 1
        }
        runs = client.search_runs([client.get_experiment_by_name(job.name).experiment_id])
        assert "RUNNING" not in {run.info.status for run in runs}
        assert not (job.output / "checkpoints").exists()
        return runs

    return check


def test_the_wheel_trains_and_promotes_on_the_cluster(undisturbed, client, start, home):
    assert (undisturbed["verdict"], client.get_run(undisturbed["run_id"]).data.params["workers"]) == ("promote", "2")
    moved = finished(start("crm-spark", "promote", "-c", home / "undisturbed.yaml", "--json"))
    assert moved["champion_uri"] == undisturbed["model_uri"]


def test_a_killed_python_worker_and_a_killed_executor_are_retried(submit, job, cluster, assert_nothing_lost):
    process = submit(job := job("workers"))
    wait_for_training(job, process)
    python_worker(cluster.workers[0]).kill()
    # The other rank may still finish the checkpoint that it was writing.
    wait_for(lambda: "Python worker exited unexpectedly" in process.output, "the failure", unless=process)
    wait_for_training(job, process)
    (executor,) = cluster.workers[1].descendants("CoarseGrainedExecutorBackend")
    executor.kill()
    assert_nothing_lost(job, finished(process))
    assert "ExecutorLostFailure" in process.output


def test_a_killed_driver_resumes_when_run_again(submit, job, assert_nothing_lost):
    process = submit(job := job("driver"))
    wait_for_training(job, process)
    process.kill()
    assert not (job.output / "train.json").exists()
    assert_nothing_lost(job, finished(submit(job)))


def test_an_mlflow_outage_does_not_cost_the_training(submit, job, server, client, assert_nothing_lost):
    process = submit(job := job("outage"))
    wait_for(lambda: list(job.output.glob("statistics/train-*")), "the parent run", unless=process)
    server.process.kill()
    assert process.popen.wait(200) == 1
    assert "run again once it is back" in process.output
    server.start()
    assert not client.search_model_versions(f"name = '{job.name}'")
    result = finished(submit(job))
    assert "KILLED" in {run.info.status for run in assert_nothing_lost(job, result)}
    assert "the whole sweep" in str(result["notes"])


def test_executors_without_the_package_are_named_before_training(submit, job, home):
    pythons = f"spark.pyspark.python={home}/without/bin/python", f"spark.pyspark.driver.python={home}/with/bin/python"
    process = submit(job("bare"), *pythons, step="train")
    assert process.popen.wait(200) == 2
    assert "without/bin/python, has no crm_spark" in process.output


def test_the_model_answers_over_http_without_this_package(undisturbed, model_of, start, home):
    port, python = free_port(), home / "without/bin/python"
    options = ["--env-manager", "local", "--host", HOST, "--port", port]
    process = start(python, "-m", "mlflow", "models", "serve", "-m", model_of(undisturbed), *options)
    wait_for(lambda: fetch(f"http://{HOST}:{port}/ping"), "the model server", unless=process)
    rows = [{"taste": [2, 0], "country": "DE"}, {"taste": [-0.5, 1.5], "country": "FR"}]
    answer = fetch(f"http://{HOST}:{port}/invocations", json.dumps({"dataframe_records": rows}).encode())
    process.kill()
    for decision, best in zip(json.loads(answer)["predictions"], ("mug", "hat"), strict=True):
        served = dict(zip(decision["actions"], decision["probabilities"], strict=True))
        assert (max(served, key=served.get), served[decision["action"]]) == (best, decision["propensity"])
