"""The nightly loop through `score`, `advance` and `status`, from no log, with a kill at each of its steps."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from mlflow import MlflowClient
from pytest import approx
from typer.testing import CliRunner

from crm_spark import advance, init, load_config, promote, score, status
from crm_spark.cli import app

pytestmark = pytest.mark.slow

START = pd.Timestamp("2026-03-01 09:00", tz="UTC")
ROWS = 3000
SCRIPT = "<script>"
ROLES = {
    "id": "id",
    "unit": "user",
    "time": "at",
    "features": ["device"],
    "action": {"column": "item", "eligible": "open"},
}
SETTINGS = {
    "policy": {"try_linear": True},
    "train": {"objectives": "reward_model", "learners": "network", "epochs": 1, "refit": True},
    "gate": {"incumbent": {"uniform": True}, "across_days": False},
    "advance": {"promote": True, "holdout": 0.2},
}


class Shop:
    """Hats sell on phones and mugs on desks. A third item may be launched, which sells best on tablets."""

    def __init__(self, spark, config):
        self.spark, self.config, self.day, self._rng = spark, config, 0, np.random.default_rng(0)
        self.offered = ["hat", "mug"]

    def serve(self, days=1, gain=0.15, base=0.15, spoil=lambda log: log):
        rows = days * ROWS
        ids = self.day * ROWS + np.arange(rows)
        user = self._rng.integers(9000, size=rows)
        device = np.array(["phone", "desk", "tablet"])[user % 3]
        contexts = pd.DataFrame({"id": ids, "user": user, "at": START + pd.to_timedelta(ids // ROWS, "D")})
        contexts = contexts.assign(device=device, open=[self.offered] * rows)
        log = pd.read_parquet(score(self.config, self.spark, contexts).path)
        suits = log["item"] == log["device"].map({"phone": "hat", "desk": "mug", "tablet": SCRIPT})
        log["click"] = 1 * (self._rng.random(rows) < base + gain * suits)
        spoil(log).to_parquet(Path(self.config.logs.path[0]) / f"{self.day}.parquet")
        self.day += days
        return log


def killed_and_repeated(shop, monkeypatch, method):
    """Return the result of `advance`, after a call that is killed as it first uses this method of the registry."""

    def kill(client, *arguments):
        if "advance_trial" in arguments or "tag" not in method:
            raise KeyboardInterrupt
        return original(client, *arguments)

    original = getattr(MlflowClient, method)
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(MlflowClient, method, kill)
        advance(shop.config, shop.spark)
    return advance(shop.config, shop.spark)


def test_a_shop_goes_from_no_log_through_a_launch_and_incidents_to_a_withdrawal(
    spark, configure, client, tmp_path, monkeypatch
):
    (tmp_path / "log").mkdir()
    config = configure(tmp_path / "log", SETTINGS, **ROLES)
    shop = Shop(spark, config)

    def standing():
        aliases = client.get_registered_model(config.name).aliases
        return int(aliases.get("champion", 0)), len(client.search_model_versions(f"name = '{config.name}'"))

    first = shop.serve(days=2)
    assert (set(first["arm"]), set(first["p"])) == ({"incumbent"}, {0.5})
    assert (killed_and_repeated(shop, monkeypatch, "set_registered_model_tag").action, standing()) == (
        "trained",
        (0, 1),
    )
    shop.serve(gain=0.0)
    gathered = killed_and_repeated(shop, monkeypatch, "set_registered_model_tag")
    assert (gathered.action, gathered.rows, standing()) == ("gathered", ROWS, (0, 2))
    shop.serve(days=3)
    promoted = killed_and_repeated(shop, monkeypatch, "set_registered_model_alias")
    assert (promoted.action, promoted.rows, standing()) == ("promoted", 4 * ROWS, (2, 2))

    shop.offered = ["hat", "mug", SCRIPT]
    launched = shop.serve()
    assert (launched["item"] == SCRIPT).mean() == approx(1 / 3, abs=0.03)
    assert (launched["arm"] == "holdout").mean() == approx(0.2, abs=0.03)
    refreshed = killed_and_repeated(shop, monkeypatch, "set_registered_model_alias")
    assert (refreshed.action, refreshed.is_healthy, standing()) == ("refreshed", True, (3, 3))
    served = shop.serve().query("arm == 'champion' and device == 'tablet'")
    assert (served["item"] == SCRIPT).mean() > 0.7
    offered = advance(load_config(config, {"advance": {"promote": False}}), spark)
    assert (offered.action, standing()) == ("ready", (3, 4))
    assert promote(config).champion_uri == offered.model_uri
    names = [client.get_run(client.get_model_version(config.name, number).run_id).info.run_name for number in (3, 4)]
    assert names == ["sweep to 2026-03-07", "refit to 2026-03-08"]

    report = status(config, spark)
    assert (report.champion, report.is_healthy, len(report.days)) == (offered.model_uri, True, 8)
    assert report.lift.low < 0.075 < report.lift.high
    assert sum(action.share for action in report.actions.values()) == approx(1)
    assert SCRIPT not in Path(report.report).read_text(encoding="utf-8")

    shop.serve(spoil=lambda log: log.assign(device=log["device"].str.capitalize()))
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config.model_dump(mode="json", exclude_unset=True)))
    called = CliRunner().invoke(app, ["advance", "-c", str(tmp_path / "config.yaml"), "--exit-code"])
    assert (called.exit_code, "On 2026-03-09, 'device' has values" in called.output, standing()) == (6, True, (4, 4))
    shop.serve(spoil=lambda log: log.assign(click=log["click"] * (log["id"] % 5 == 0)))
    corrupted = advance(config, spark)
    assert (corrupted.action, [rule.check for rule in corrupted.findings]) == ("waiting", ["corrupted_feedback"])

    shop.serve(days=4, gain=-0.2, base=0.27)
    withdrawn = killed_and_repeated(shop, monkeypatch, "delete_registered_model_alias")
    assert (withdrawn.action, withdrawn.is_healthy, standing()) == ("rolled_back", False, (0, 4))
    assert shop.serve()["p"].to_numpy() == approx(1 / 3)
    assert advance(config, spark).action == "trained"
    assert client.get_run(client.get_model_version(config.name, 5).run_id).data.metrics["rows_train"] < 13 * ROWS * 0.85

    drafted = yaml.safe_load(init(launched, spark).config)["logs"]
    assert (drafted["action"]["column"], drafted["logger"], drafted["features"]) == ("item", "model_uri", ["device"])


def test_a_challenger_is_refitted_under_test_while_outcomes_come_late_and_then_stall(spark, configure, tmp_path):
    for name in ("log", "clicks"):
        (tmp_path / name).mkdir()
    late = {
        "feedback_table": {"path": str(tmp_path / "clicks"), "id": "id", "time": "clicked_at"},
        "reward": {"column": "click", "missing": 0},
        "maturity": "1d",
    }
    config = configure(tmp_path / "log", SETTINGS, {"online": {}, "advance": {"holdout": 0.05}}, **ROLES | late)
    shop = Shop(spark, config)

    def apart(log):
        clicks = log[log["click"] == 1].assign(clicked_at=log["at"] + pd.Timedelta(hours=20))
        clicks[["id", "clicked_at", "click"]].to_parquet(tmp_path / "clicks" / f"{shop.day}.parquet")
        return log.drop(columns="click")

    shop.serve(days=4, spoil=apart)
    assert advance(config, spark).action == "trained"
    shop.serve(days=2, spoil=apart)
    passed = advance(config, spark)
    assert passed.action == "challenger"

    first = shop.serve(gain=0.0, base=0.2, spoil=apart)
    assert "now serves its arm" in advance(config, spark).message
    second = shop.serve(days=4, spoil=apart)
    served = [set(log.query("arm == 'challenger'")["model_uri"]) for log in (first, second)]
    assert served == [{passed.model_uri}, {f"models:/{config.name}/2"}]
    assert pd.concat([first, second]).groupby("user")["arm"].nunique().max() == 1
    promoted = advance(config, spark)
    assert (promoted.action, promoted.model_uri) == ("promoted", passed.model_uri)
    assert promoted.readout.rows > ROWS and promoted.champion_uri == f"models:/{config.name}/3"

    shop.serve(days=3, spoil=lambda log: log.drop(columns="click"))
    stalled = advance(config, spark)
    assert not stalled.is_healthy and "stalled_feedback" in [rule.check for rule in stalled.findings]
    for day in (16, 17):  # the decisions end on the 14th, and the scheduler asks for one more day each night
        nightly = load_config(config, {"logs": {"until": f"2026-03-{day}"}})
        result = advance(nightly, spark) if day == 16 else status(nightly, spark)
    assert {"stalled_feedback", "stalled_log"} <= {finding.check for finding in result.findings}


@pytest.mark.parametrize(("kept", "named"), [(1.0, []), (0.3, ["corrupted_feedback"])])
def test_a_far_better_policy_of_prices_is_no_alarm_but_lost_sales_are(spark, configure, kept, named):
    rng = np.random.default_rng(0)
    day = np.repeat(np.arange(11), ROWS)
    is_aimed = (day >= 8) & (rng.random(len(day)) < 0.8)
    price = rng.uniform(0, np.where(is_aimed, 10, 100))
    rate = np.where(price < 10, 0.7, 0.1) * np.where(day == 10, kept, 1)
    log = pd.DataFrame({"at": START + pd.to_timedelta(day, "D"), "item": price, "click": rng.random(len(day)) < rate})
    log = log.assign(p=np.where(day >= 8, 0.002 + 0.08 * (price < 10), 0.01), device="phone")
    action = {"column": "item", "kind": "continuous", "range": [0, 100]}
    report = status(configure(None, time="at", features=["device"], action=action, maturity="0s"), spark, log)
    assert [finding.check for finding in report.findings if finding.severity != "info"] == named
