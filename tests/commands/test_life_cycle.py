"""One model's life, in order: reruns, the online test, promotion, batch decisions, a successor and a rollback."""

import json
from dataclasses import replace
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from pyspark.sql import functions as F
from pytest import approx

from crm_spark import (
    ConfigError,
    CrmSparkError,
    InvalidDataError,
    OnlineTest,
    advance,
    gate,
    load_config,
    promote,
    readout,
    rollback,
    run,
    score,
    validate,
)
from crm_spark.estimation.online import OnlinePlan
from crm_spark.estimation.online_lifts import online_lifts
from crm_spark.estimation.sizing import build_readout_design
from crm_spark.stages.job import open_job
from crm_spark.stages.online_plan import online_plan
from crm_spark.stages.online_totals import PREDICTION, online_totals
from tests import worlds
from tests.simulation.online_tests import OnlineLog

pytestmark = pytest.mark.slow

SETTINGS = {"train": {"objectives": ["reward_model"]}, "policy": {"exploration": 0.4}, "online": {"share": 0.3}}


def contexts(rows, seed):
    log = worlds.shop(rows, seed)
    return pd.DataFrame({name: list(log[name]) for name in ("id", "user", "taste", "country")})


def with_clicks(frame):
    chosen = np.searchsorted(worlds.ITEMS, frame["item"].to_numpy(str))
    rates = worlds.click_rates(frame)[np.arange(len(frame)), chosen]
    return frame.assign(click=(np.random.default_rng(0).random(len(frame)) < rates) * 1)


def always_hats(frame):
    return pd.DataFrame({"action": "hat", "propensity": 1.0}, index=frame.index)


@pytest.fixture(scope="module")
def config(configure):
    return configure(worlds.shop(6000), SETTINGS, id="id", unit="user", features=["taste", "country"])


@pytest.fixture(scope="module")
def first(spark, config):
    return run(config, spark)


@pytest.fixture
def aliases(client, config):
    return lambda: {alias: int(version) for alias, version in client.get_registered_model(config.name).aliases.items()}


@pytest.fixture
def read(spark, config, tmp_path):
    def read(log):
        log.to_parquet(tmp_path / "test.parquet")
        return readout(load_config(config, {"online": {"logs": {"path": str(tmp_path / "test.parquet")}}}), spark)

    return read


def test_a_rerun_on_the_same_rows_in_any_order_adds_nothing(spark, config, first, client, tmp_path):
    pd.read_parquet(config.logs.path[0]).iloc[::-1].to_parquet(tmp_path / "copy.parquet")
    again = run(load_config(config, {"logs": {"path": str(tmp_path / "copy.parquet")}}), spark)
    assert (first.reused, again.reused, again.verdict) == (False, True, "promote")
    assert (again.model_uri, again.run_id, again.decision) == (first.model_uri, first.run_id, first.decision)
    assert (again.earlier_attempts, len(client.search_model_versions(f"name = '{config.name}'"))) == (0, 1)


@pytest.mark.parametrize("cap", [None, 3.0])
def test_spark_sums_a_test_by_unit_and_day_as_numpy_does(spark, configure, cap):
    rng = np.random.default_rng(0)
    user = rng.permutation(np.repeat(np.arange(400), rng.choice([1, 9], 400)))
    at = np.sort(rng.uniform(0, 7 * 86400, len(user)))
    click, complaint = rng.integers(0, 2, (2, len(user)))
    log = {"user": user, "arm": np.where(user % 2, "challenger", "control"), "item": 0 * user, "p": 1.0 + 0 * user}
    log |= {"at": at + 20_000 * 86400, "click": click, "complaint": complaint, "q": rng.random(len(user))}
    guardrails = {"gate": {"guardrails": [{"column": "complaint", "kind": "loss", "margin": 0}]}}
    with open_job(configure(log, guardrails, unit="user", time="at"), spark, None, None) as job:
        design = build_readout_design(job.log.outcomes, (0.0,), OnlinePlan(looks=1, total_cap=cap), 0.95, None)
        design = replace(design, has_predictions=not cap)
        predicted = replace(job.log, frame=job.log.frame.withColumn(PREDICTION, job.log.number("q")))
        found = online_lifts(design, online_totals(predicted, "arm", design), 0.05)
        plan = online_plan(None, job.log)

    totals = np.bincount(user, click)
    assert (plan.rows_per_unit, plan.unit_total_variance) == approx((len(user) / 400, totals.var()))
    assert (found[-1].outcome, found[-1].value) == (
        "complaint for each row",
        approx(complaint[user % 2 == 0].mean() - complaint[user % 2 == 1].mean()),
    )
    counted = click * cap / np.maximum(totals, cap)[user] if cap else click
    rows = OnlineLog((at // 86400).astype(int), user % 2 * 1.0, (counted, complaint), None, user, log["q"])
    for ours, theirs in zip(found, online_lifts(design, rows.totals(design, 7), 0.05), strict=True):
        assert (ours.value, ours.lower, ours.upper) == approx((theirs.value, theirs.lower, theirs.upper))


def test_one_day_of_a_test_waits_and_a_whole_week_goes(spark, configure, tmp_path):
    settings = {"online": {"logs": {"path": str(tmp_path / "test.parquet"), "time": "at"}}}
    config = configure(worlds.shop(3000), SETTINGS, settings, id="id", features=["taste", "country"])
    assert run(config, spark).verdict == "promote"
    frame = contexts(10_000, seed=1)
    log = frame.join(OnlineTest.start(config, always_hats).decide(frame))
    log = with_clicks(log.rename(columns={"action": "item", "propensity": "p"}))
    log["at"] = pd.Timestamp("2026-03-01", tz="UTC") + pd.to_timedelta(log["id"] / 1000, "D")
    (tmp_path / "main").mkdir()
    log.to_parquet(tmp_path / "main" / "log.parquet")
    nightly = {"logs": {"path": str(tmp_path / "main"), "time": "at"}, "advance": {"promote": True, "test_days": 1}}
    nightly = load_config(config, nightly)

    log[:1000].to_parquet(tmp_path / "test.parquet")
    day = advance(nightly, spark)
    assert (day.action, day.verdict, day.readout.days, promote(config).verdict) == ("testing", "wait", 1, "wait")
    assert day.readout.lifts[0].lower > 0

    log[500:].drop(columns="taste").to_parquet(tmp_path / "test.parquet")  # from noon, and two days past the week
    plain = readout(load_config(config, {"online": {"logs": {"features": []}}}), spark)
    assert (plain.verdict, plain.look, plain.days, sum(plain.units.values())) == ("go", 1, 9, 7500)
    log[500:].assign(taste="sweet").to_parquet(tmp_path / "test.parquet")
    unreadable = readout(config, spark)
    assert (unreadable.lifts, unreadable.findings[-1].check) == (plain.lifts, "no_predictions")
    log[500:].to_parquet(tmp_path / "test.parquet")
    adjusted = readout(config, spark).lifts[0]
    assert adjusted.lower < adjusted.value != plain.lifts[0].value
    assert advance(nightly, spark).action == "promoted"


def test_promotion_waits_for_the_online_test_and_is_recorded(config, first, read, aliases, client, monkeypatch):
    assert (promote(config).verdict, aliases()) == ("wait", {"challenger": 1})
    frame = contexts(3000, seed=1)
    decided = OnlineTest.start(config, always_hats).decide(frame)
    log = with_clicks(frame.join(decided).rename(columns={"action": "item", "propensity": "p"}))
    assert log.groupby("user")["arm"].nunique().max() == 1
    assert set(log["p"][log["arm"] == "control"]) == {1}

    assert (read(log[:30]).verdict, promote(config).verdict) == ("wait", "wait")
    with pytest.raises(InvalidDataError, match="from another test"):
        read(log.assign(model_uri="models:/other/7"))
    found, means = read(log), log.groupby(["arm", "user"])["click"].mean().groupby("arm").mean()
    assert (found.verdict, found.look, read(log).look) == ("go", 2, 2)
    assert 0 < found.lifts[0].lower < found.lifts[0].value == approx(means["challenger"] - means["control"])

    monkeypatch.setenv("CRM_SPARK_USER", "scheduler")
    moved = promote(config)
    assert (moved.champion_uri, aliases()["champion"], promote(config).move) == (first.model_uri, 1, None)
    tags = client.get_model_version(config.name, 1).tags
    moves = [json.loads(tags[name]) for name in sorted(tags) if name.startswith("move_")]
    assert [move["alias"] for move in moves] == ["challenger", "champion"]
    assert (moves[1]["who"], moves[1]["why"]) == ("scheduler", "It passed the gate and its online test.")


def test_batch_decisions_become_a_valid_log(spark, config, first, load_pyfunc, tmp_path):
    contexts(2000, seed=2).assign(click=1).to_parquet(tmp_path / "in.parquet")
    settings = {"path": str(tmp_path / "in.parquet"), "output": str(tmp_path / "out"), "model": first.model_uri}
    scoring = load_config(config, {"score": settings})
    assert score(scoring, spark).rows == 2000
    rows = pd.read_parquet(tmp_path / "out")
    assert set(rows) == {"id", "user", "taste", "country", "item", "p", "model_uri"}
    served = np.stack(load_pyfunc(first.model_uri).predict(rows)["probabilities"])
    assert rows["p"].to_numpy() == approx(served[np.arange(2000), np.searchsorted(worlds.ITEMS, rows["item"])])
    with_clicks(rows).to_parquet(tmp_path / "next.parquet")
    assert validate(load_config(config, {"logs": {"path": str(tmp_path / "next.parquet")}}), spark).findings == ()
    with pytest.raises(ConfigError, match="exists"):
        score(scoring, spark)


def test_mlflows_spark_udf_gives_the_action_and_its_propensity(spark, config, first, client, load_pyfunc):
    frame = contexts(200, seed=4)[["taste", "country"]]
    rows = spark.createDataFrame(
        [(list(map(float, taste)), str(country)) for taste, country in frame.to_numpy()], list(frame)
    )
    decide = mlflow.pyfunc.spark_udf(spark, client.get_model_version_download_uri(config.name, 1))
    found = rows.select(decide(F.struct(*frame)).alias("decision")).select("decision.*").toPandas()
    served = np.stack(load_pyfunc(first.model_uri).predict(frame)["probabilities"])
    assert found["propensity"].to_numpy() == approx(
        served[np.arange(200), np.searchsorted(worlds.ITEMS, found["action"])]
    )


def test_a_successor_needs_a_decision_against_todays_champion(spark, config, first, aliases, read, tmp_path):
    log = worlds.shop(6000)
    log["click"][0] ^= 1
    changed = {"logs": {"path": str(worlds.write(tmp_path / "log.parquet", log))}, "policy": {"exploration": 0.01}}
    successor = load_config(config, changed)
    second = run(successor, spark)
    assert second.data_fingerprint != first.data_fingerprint
    assert (second.verdict, second.champion_uri, aliases()) == (
        "promote",
        first.model_uri,
        {"champion": 1, "challenger": 2},
    )

    (frame := contexts(9000, seed=3)).to_parquet(tmp_path / "in.parquet")
    batch = score(load_config(config, {"score": {"path": str(tmp_path / "in.parquet"), "online_test": True}}), spark)
    rows = pd.read_parquet(batch.path).sort_values("id", ignore_index=True)
    assert list(rows["arm"]) == list(OnlineTest.start(config).decide(frame)["arm"])
    assert read(with_clicks(rows)).verdict == "go"

    with pytest.raises(CrmSparkError, match="no predecessor"):
        rollback(config)
    with pytest.raises(ConfigError, match="needs a --reason"):
        rollback(config, force=True)
    assert rollback(config, force=True, reason="A drill.").champion_uri is None
    with pytest.raises(CrmSparkError, match="the champion is now unset"):
        promote(config)
    with pytest.raises(CrmSparkError, match="was rolled back"):
        promote(config, version=1)
    assert promote(config, version=1, force=True, reason="The drill is over.").move.forced
    assert promote(config).champion_uri == second.model_uri

    assert rollback(config, version=2).champion_uri == first.model_uri
    assert rollback(config, version=2).move is None
    assert (gate(successor, spark).decision, aliases()) == (second.decision, {"champion": 1})


def test_a_secret_that_the_source_repeats_is_hidden(spark, configure):
    config = configure(None, format="jdbc", path="unused", options={"url": "jdbc:none:hunter2", "password": "hunter2"})
    options = config.logs.options | {"dbtable": "t", "driver": "hunter2"}
    with pytest.raises(Exception, match=r"\(hidden\)") as raised:
        validate(load_config(config, {"logs": {"options": options}}), spark)
    assert "hunter2" not in str(raised.value)
    assert not [path for path in Path(config.output).rglob("*.json") if "hunter2" in path.read_text()]
