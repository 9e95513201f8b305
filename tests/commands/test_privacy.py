"""Marked secrets and marked values go in. Every command runs, and no byte that leaves holds a mark."""

import json
import zipfile

import numpy as np
import pandas as pd
import pytest
from mlflow import MlflowClient

import crm_spark
from crm_spark import load_config
from crm_spark.findings import invalid, without_examples
from crm_spark.results import ValidateResult
from tests import worlds

SECRET, PERSON = "s3cr3tmark", "personmark"
ROWS = 4000


def test_a_value_that_a_message_quotes_leaves_with_the_examples():
    finding = invalid("header", "The first line, 'ann@example.com', is no header.", examples=["ann@example.com", "bob"])
    assert str(finding) == "The first line, 'ann@example.com', is no header. For example: bob."
    (shared,) = without_examples(ValidateResult(rows=1, invalid_rows=1, findings=(finding,))).findings
    assert str(shared) == "The first line, …, is no header."


def day(number):
    log = pd.DataFrame(worlds.bits(ROWS, number))
    log["id"] = [f"{PERSON}{number}-{row}@example.com" for row in log["id"]]
    log["note"] = f"{PERSON} lives here"
    log["age"] = np.where(log.index % 9, 30.0, None)  # a warning, with ids in its examples
    log["p"] = np.where(log.index == 3, 7.0, 0.5)  # an error, which the quarantine turns into a warning
    return log.assign(at=f"2026-03-0{number}T09:00:00")


def write_days(folder, *numbers):
    for name in ("log", "clicks"):
        (folder / name).mkdir(exist_ok=True)
    for number in numbers:
        log = day(number)
        log.drop(columns="click").to_parquet(folder / f"log/{number}.parquet")
        stray = pd.DataFrame({"id": [f"{PERSON}-stray{number}@example.com"], "click": 1})
        pd.concat([log[["id", "click"]], stray]).to_parquet(folder / f"clicks/{number}.parquet", index=False)


def bytes_of(path):
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return b"".join(map(archive.read, archive.namelist()))
    return path.read_bytes()


def holding(mark, *folders):
    files = (path for folder in folders for path in (folder, *folder.rglob("*")) if path.is_file())
    return sorted(path.name for path in files if mark.encode() in bytes_of(path))


@pytest.mark.slow
def test_no_secret_and_no_persons_value_leaves(spark, configure, tmp_path, monkeypatch):
    write_days(tmp_path, 1)
    (store := tmp_path / "mlflow").mkdir()
    MlflowClient(uri := f"sqlite:///{store}/mlflow.db").create_experiment("private", str(store / "artifacts"))
    options = {"fs.azure.account.key": SECRET, "url": f"jdbc:mysql://ml:{SECRET}@db/logs", "anything": SECRET}
    settings = {
        "name": "private",
        "output": str(out := tmp_path / "out"),
        "mlflow": {"tracking_uri": uri},
        "spark": {"spark.hadoop.fs.s3a.secret.key": SECRET},
        "train": {"objectives": "reward_model", "keep_runs": True},
        "gate": {"across_days": False},
        "advance": {"days": 3},
        "evaluate": {"policies": {"rule": {"rule": "bit"}}},
        "online": {"logs": {"path": str(tmp_path / "test.parquet"), "feedback_table": None, "options": options}},
    }
    clicks = {"path": str(tmp_path / "clicks"), "id": "id", "options": options}
    logs = {"id": "id", "time": "at", "features": ["bit", "age"], "quarantine": {"max_share": 0.01}}
    config = configure(tmp_path / "log", settings, feedback_table=clicks, options=options, **logs)

    assert crm_spark.advance(config, spark).action == "trained"
    write_days(tmp_path, 2)
    assert crm_spark.advance(config, spark).action == "challenger"
    test = load_config(config, {"gate": {"incumbent": {"constant": 0}}, "score": {"online_test": True}})
    decided = pd.read_parquet(crm_spark.score(test, spark).path)
    decided.assign(
        click=(decided["item"] == decided["bit"]) * 1, p=np.where(decided.index, decided["p"], 7)
    ).to_parquet(tmp_path / "test.parquet")
    assert crm_spark.readout(config, spark).findings
    crm_spark.promote(config)
    crm_spark.export(config, path=store / "policy.onnx")
    crm_spark.evaluate(config, spark)
    crm_spark.register(config, spark, policy="rule")
    assert PERSON in crm_spark.gate(config, spark).model_dump_json()  # the terminal shows the examples
    crm_spark.rollback(config, force=True, reason="A drill.")
    assert crm_spark.gate(load_config(config, {"logs": {"quarantine": None}}), spark).has_invalid_data

    # Files whose first line is a person's row, and a frame that cannot be read.
    for name, text in {
        "one": f"{PERSON}\n",
        "many": f"{PERSON},1,0\n",
        "two/a": f"{PERSON},1\n",
        "two/b": "x,2\n",
    }.items():
        (path := tmp_path / f"{name}.csv").parent.mkdir(exist_ok=True)
        path.write_text(text * 3)
    for name in ("one.csv", "many.csv", "two"):
        broken = load_config(config, {"logs": {"path": str(tmp_path / name), "feedback_table": None}})
        assert PERSON in crm_spark.validate(broken, spark).model_dump_json()
    assert PERSON in crm_spark.validate(config, spark, pd.DataFrame({"bit": [1, PERSON]})).model_dump_json()
    for address in ("postgresql://ml:Ab3/{}@", "postgresql://ml@prod-db:{}@", "postgresql://ml:x@{}@", "http://{}@"):
        monkeypatch.setenv("MLFLOW_REGISTRY_URI", address.format(SECRET) + "127.0.0.1:1/db")
        assert not (found := crm_spark.doctor(config, spark)).is_ready and SECRET not in found.model_dump_json()
    assert "not_logged" in crm_spark.validate(config, spark).model_dump_json()

    assert PERSON in json.dumps(json.loads((out / "train.json").read_text())["notes"])
    assert holding(SECRET, store, out) == []
    assert holding(PERSON, store, out / "decisions", out / "report.html", out / "statistics") == []
    assert {"config.yaml", "training.json", "findings.json", "report.html"} <= set(holding("", store))
