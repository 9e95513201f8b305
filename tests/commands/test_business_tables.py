"""Nested, joined, derived and text features are learned, and give the same probabilities wherever they are served."""

import json

import numpy as np
import pandas as pd
import pytest
from mlflow.pyfunc.scoring_server import invocations
from pytest import approx

from crm_spark import load_config, run, score, validate
from crm_spark.errors import ConfigError
from crm_spark.onnx_export.model import to_onnx
from crm_spark.tracking.registry import pin_model
from crm_spark.tracking.store import Store

pytestmark = pytest.mark.slow

ROWS = 4000
FILLERS = [f"word{number}" for number in range(400)]
LOGS = {
    "id": "request",
    "propensity": {"uniform": 2},
    "reward": "bought",
    "columns": {
        "bought": "revenue > 0",
        "per_order": "log1p(try_divide(context.spend, orders))",
        "evening": "hour(sent) >= 18",
    },
    "context_table": {"id": "client"},
    "features": ["context", "per_order", "evening", "search", "region"],
}


def campaign(rows, seed):
    """Return a log, its clients, and the best actions: a mug for gift hunters, the young and the north."""
    rng = np.random.default_rng(seed)
    clients = pd.DataFrame({"client": [f"{n:05}" for n in range(500)], "region": ["north", *["south"] * 4] * 100})
    age = rng.integers(18, 80, rows)
    is_gift = rng.random(rows) < 0.25
    searches = [" ".join([*rng.choice(FILLERS, 3), "Gift," if gift else "", "cheap"]) for gift in is_gift]
    client = rng.integers(500, size=rows)
    best = np.where(is_gift | (age < 30) | (client % 5 == 0), "mug", "pen")
    item = rng.choice(["mug", "pen"], rows)
    contexts = [{"who": {"age": int(years)}, "spend": round(rng.lognormal(4), 2), "tier": "gold"} for years in age]
    del contexts[1]["tier"]
    log = {
        "request": np.arange(rows),
        "client": clients.client[client].to_numpy(),
        "sent": [f"2026-03-02 {hour:02}:30:00" for hour in rng.integers(24, size=rows)],
        "context": [json.dumps(context) for context in contexts],
        "orders": rng.integers(0, 5, rows),
        "search": searches,
        "item": item,
        "revenue": 20.0 * (rng.random(rows) < np.where(item == best, 0.5, 0.2)),
    }
    return pd.DataFrame(log), clients, best


@pytest.fixture(scope="module")
def trained(spark, tmp_path_factory, tracking_uri):
    folder = tmp_path_factory.mktemp("business")
    log, clients, _ = campaign(ROWS, 0)
    log.to_csv(folder / "log.csv", index=False)
    clients.to_csv(folder / "clients.csv", index=False)
    places = {"path": str(folder / "log.csv"), "action": "item", "context_table": {"path": str(folder / "clients.csv")}}
    base = {"name": folder.name, "output": str(folder / "out"), "mlflow": {"tracking_uri": tracking_uri}}
    config = load_config(base | {"logs": LOGS, "split": {"rolling": False}}, {"logs": places})
    return config, run(config, spark)


def test_every_way_of_serving_agrees_on_raw_rows(trained, spark, load_pyfunc, tmp_path):
    config, result = trained
    assert result.verdict == "promote"  # the gate has compared its own probabilities with the loaded model's
    fresh, clients, best = campaign(300, 1)
    fresh = fresh.drop(columns=["item", "revenue"])
    fresh.to_csv(tmp_path / "contexts.csv", index=False)
    listed = {"propensity": {"uniform": None, "column": "p", "distribution": "all", "actions": ["mug", "pen"]}}
    scoring = {"score": {"path": str(tmp_path / "contexts.csv"), "model": result.model_uri}, "logs": listed}
    scored = pd.read_parquet(score(load_config(config, scoring), spark).path).sort_values("request")
    assert set(scored) - set(fresh) == {"item", "p", "all", "actions", "model_uri"}
    expected = np.stack(scored["all"])
    assert np.where(best == "mug", expected[:, 0], expected[:, 1]).mean() > 0.9

    model = load_pyfunc(result.model_uri)
    requests = fresh.merge(clients, "left")
    nested = requests.assign(context=requests.context.map(json.loads)).to_dict("records")
    assert np.stack(model.predict(requests).probabilities) == approx(expected, abs=1e-6)
    decide = model.unwrap_python_model().decide
    assert np.array([decide(row)["probabilities"] for row in nested[:40]]) == approx(expected[:40], abs=1e-6)
    bodies = [(json.dumps({key: nested}), "application/json") for key in ("inputs", "instances", "dataframe_records")]
    for body, content_type in [*bodies, (requests.to_csv(index=False), "text/csv")]:
        answer = invocations(body, content_type, model, model.metadata.get_input_schema())
        served = [row["probabilities"] for row in json.loads(answer.response)["predictions"]]
        assert np.array(served) == approx(expected, abs=1e-6)


def test_the_model_stores_no_rare_word_and_names_what_no_graph_holds(trained):
    config, result = trained
    policy = pin_model(Store.open(config), result.model_uri).model.policy
    search = next(feature for feature in policy.spec.features if feature.name == "search")
    assert {"gift", "cheap"} <= set(search.vocabulary)
    assert len(search.vocabulary) < 100 < search.hash_buckets
    assert policy.spec.columns == ["context", "orders", "sent", "search", "region"]
    with pytest.raises(ConfigError, match="the derived feature 'per_order'"):
        to_onnx(policy, "")


def test_scoring_the_log_leaves_no_old_outcome_for_the_next_log(trained, spark):
    config, result = trained
    path = score(load_config(config, {"score": {"model": result.model_uri}}), spark).path
    assert "revenue" not in pd.read_parquet(path)
    findings = validate(load_config(config, {"logs": {"path": path}}), spark).findings
    assert "no column 'revenue', which logs.columns.bought names" in findings[0].message


def test_train_refuses_by_name_a_feature_that_only_spark_can_compute(trained, spark):
    hashed = {"logs": {"columns": {"bucket": "hash(search) % 4"}, "features": ["bucket"]}}
    with pytest.raises(ConfigError, match="The feature 'bucket' cannot be served without Spark, because of `HASH"):
        run(load_config(trained[0], hashed), spark)
