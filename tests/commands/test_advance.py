"""Nights of `advance`, on a real registry."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from crm_spark import ConfigError, InvalidDataError, OnlineTest, advance, load_config, recompute
from crm_spark.commands.advance import trial
from crm_spark.estimation.trials import candidate_alpha
from tests import worlds

pytestmark = pytest.mark.slow

START = pd.Timestamp("2026-03-01 09:00", tz="UTC")
SETTINGS = {"train": {"objectives": "reward_model"}}
AT_ONCE = {"gate": {"across_days": False}}  # so that one new day can make a challenger


class Shop:
    """A click comes with the chance `base`, and with `gain` more where the item equals the bit."""

    def __init__(self, folder, rows=1500, base=0.3):
        self.folder, self.rows, self.base, self.day, self._rng = folder, rows, base, 0, np.random.default_rng(0)
        for name in ("log", "tests"):
            (folder / name).mkdir()

    def uniform(self, frame):
        return pd.DataFrame({"action": self._rng.integers(0, 2, len(frame)), "propensity": 0.5}, index=frame.index)

    def users(self):
        return np.arange(self.rows)

    def serve(self, gain, days=1, test=None):
        for self.day in range(self.day + 1, self.day + 1 + days):  # noqa: B020
            frame = pd.DataFrame(worlds.bits(self.rows, self.day))[["id", "bit"]]
            frame = frame.assign(
                user=self.users(), id=frame["id"] + self.day * self.rows, at=START + pd.Timedelta(days=self.day)
            )
            frame = frame.join(test.decide(frame) if test else self.uniform(frame)).rename(
                columns={"action": "item", "propensity": "p"}
            )
            frame["click"] = (self._rng.random(self.rows) < self.base + gain * (frame["item"] == frame["bit"])) * 1.0
            frame.to_parquet(self.folder / ("tests" if test else "log") / f"{self.day}.parquet")

    def read(self, day):
        return pd.read_parquet(self.folder / "log" / f"{day}.parquet")

    def write(self, day, frame):
        frame.to_parquet(self.folder / "log" / f"{day}.parquet")

    def config(self, configure, *layers, **logs):
        return configure(self.folder / "log", SETTINGS, *layers, **{"id": "id", "time": "at", "features": "bit"} | logs)


def aliases(client, config):
    return {alias: int(version) for alias, version in client.get_registered_model(config.name).aliases.items()}


def test_a_trial_counts_whole_days_of_the_log_as_it_stands_and_then_is_tested_and_promoted(
    spark, configure, client, tmp_path, monkeypatch
):
    shop = Shop(tmp_path)
    online = {"online": {"logs": {"path": str(tmp_path / "tests" / "*")}}}
    config = shop.config(configure, online, reward={"column": "click", "missing": 0})
    shop.serve(0.4, days=3)
    first = advance(config, spark)
    assert (first.action, first.candidate, first.rows) == ("trained", 1, 0)
    assert first.alpha == pytest.approx(candidate_alpha(1, 30, 0.05))

    # The job runs when a day's first rows are in, and is killed while it records its look.
    shop.serve(0.4, days=2)
    whole_day = shop.read(5)
    shop.write(5, whole_day[:200])
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(trial, "publish_decision", lambda *arguments: (_ for _ in ()).throw(KeyboardInterrupt))
        advance(config, spark)
    second = advance(config, spark)
    assert (second.action, second.rows, len(second.looks)) == ("gathered", 1500, 2)

    # That day becomes whole, and the next one's outcomes have not arrived.
    shop.write(5, whole_day)
    shop.serve(0.4)
    with_outcomes = shop.read(6)
    shop.write(6, with_outcomes.assign(click=np.nan))
    assert advance(config, spark).rows == 3000
    shop.write(6, with_outcomes)

    # The days that were read are rewritten, so that the lift is 0.
    shop.serve(0.4, days=4)
    true_days = {day: shop.read(day) for day in range(4, 11)}
    for day, rows in true_days.items():
        shop.write(day, rows.assign(click=rows["click"].to_numpy()[::-1]))
    rewritten = advance(config, spark)
    assert (rewritten.action, rewritten.rows) == ("gathered", 7 * 1500)
    assert rewritten.looks[-1].lower < 0 and abs(rewritten.looks[-1].lift) < 0.02

    # A day's decisions arrive again under a new date.
    for day, rows in true_days.items():
        shop.write(day, rows)
    shop.write(11, true_days[4].assign(at=START + pd.Timedelta(days=11)))
    with pytest.raises(InvalidDataError) as repeated:
        advance(config, spark)
    assert "duplicate_id" in [finding.check for finding in repeated.value.findings]

    shop.serve(0.4)
    passed = advance(config, spark)
    assert (passed.action, passed.rows, aliases(client, config)) == ("challenger", 8 * 1500, {"challenger": 4})
    lift = recompute(passed.decision).policy.lift
    assert (lift.value, lift.lower) == (passed.looks[-1].lift, passed.looks[-1].lower)
    assert (lift.value, 1 - lift.confidence) == pytest.approx((0.198, first.alpha * 0.2 / 7), rel=0.08)
    page = Path(passed.report).read_text(encoding="utf-8")
    assert "The evidence, day by day" in page and "99.943% confidence" in page and "95% confidence" not in page

    test = OnlineTest.start(config, shop.uniform)
    shop.serve(0.4, test=test)
    assert (advance(config, spark).verdict, aliases(client, config)) == ("wait", {"challenger": 4})
    shop.serve(0.4, days=7, test=test)
    assert (advance(config, spark).action, aliases(client, config)) == ("ready", {"challenger": 4})
    promoted = advance(load_config(config, {"advance": {"promote": True}}), spark)
    assert (promoted.action, promoted.model_uri) == ("promoted", passed.model_uri)
    assert aliases(client, config)["champion"] == 5  # refreshed at once, with the day that it passed on
    assert json.loads((Path(config.output) / "advance.json").read_text())["action"] == "promoted"


def test_every_row_of_returning_users_counts_and_a_harmful_challenger_is_withdrawn(spark, configure, client, tmp_path):
    shop = Shop(tmp_path, rows=4000, base=0.02)
    rng = np.random.default_rng(1)
    activity = rng.lognormal(0, 1.5, 40_000)
    shop.users = lambda: rng.choice(40_000, shop.rows, p=activity / activity.sum())
    config = shop.config(configure, {"online": {"logs": {"path": str(tmp_path / "tests")}}}, unit="user")
    shop.serve(0.06, days=4)  # the policy is worth 1.6 times the logger
    assert advance(config, spark).action == "trained"
    shop.serve(0.06, days=7)
    passed = advance(config, spark)
    assert (passed.action, passed.rows) == ("challenger", 28_000)
    shop.base = 0.5
    shop.serve(-0.5, days=8, test=OnlineTest.start(config, shop.uniform))
    withdrawn = advance(config, spark)
    assert (withdrawn.action, withdrawn.verdict, aliases(client, config)) == ("retired", "stop", {})


def test_users_who_keep_their_action_are_judged_only_if_training_never_saw_them(spark, configure, tmp_path):
    shop = Shop(tmp_path, rows=3000)
    kept = shop.uniform(pd.DataFrame(index=range(3000)))
    shop.uniform = lambda frame: kept
    config = shop.config(configure, {"advance": {"days": 3}}, unit="user")
    shop.serve(0.4, days=2)
    advance(config, spark)
    shop.serve(0.4, days=3)
    statistics = json.loads(Path(advance(config, spark).decision).read_text())["evidence"]["statistics"]
    assert 350 < statistics["units"] == statistics["rows"] / 3 < 550


def test_an_action_that_only_sells_sooner_does_not_pass(spark, configure, tmp_path):
    shop = Shop(tmp_path, rows=3000)
    config = shop.config(configure, {"gate": {"incumbent": {"constant": 1}}, "advance": {"days": 7}})
    sold = {}

    def night(days):
        shop.serve(0.0, days)
        for day in range(1, shop.day + 1):
            rows = sold.setdefault(day, shop.read(day))
            is_pending = (rows["item"] == 1) & (day > shop.day - 3)
            shop.write(day, rows.assign(click=rows["click"].mask(is_pending, 0.0)))
        return advance(config, spark)

    assert night(3).action == "trained"  # on days when only item 0 has sold
    waiting, last = night(7), night(3)
    assert (waiting.action, last.action, last.rows) == ("waiting", "retired", 7 * 3000)
    assert abs(last.looks[-1].lift) < 0.02
    assert "advance" not in recompute(last.decision).next_step.message


def test_stray_clocks_and_old_tests_neither_promote_nor_block(spark, configure, client, tmp_path):
    shop = Shop(tmp_path, rows=3000)
    online = {
        "online": {"logs": {"path": str(tmp_path / "tests")}, "model": None},
        "advance": {"promote": True, "test_days": 2},
    }
    config = shop.config(configure, online, AT_ONCE)
    shop.serve(0.5, days=3)
    day = shop.read(1)
    shop.write("stray", day.assign(id=-day["id"], at=START + pd.Timedelta(days=20_000)))
    day.assign(
        arm=np.where(day["click"] == day["id"] % 2, "challenger", "control"), click=1 * (day["click"] == day["id"] % 2)
    ).to_parquet(tmp_path / "tests" / "old.parquet")
    advance(config, spark)
    shop.serve(0.5)
    assert advance(config, spark).action == "challenger"
    assert (advance(config, spark).action, aliases(client, config)) == ("waiting", {"challenger": 1})
    shop.serve(0.5, days=2)
    retired, second = advance(config, spark), advance(config, spark)
    assert (retired.action, second.action, second.candidate) == ("retired", "trained", 2)


def test_rows_from_before_the_pass_are_not_the_challengers_however_late_they_mature(spark, configure, tmp_path):
    shop = Shop(tmp_path, rows=3000)
    online = {"online": {"logs": {"path": str(tmp_path / "tests")}, "model": None}, "advance": {"test_days": 2}}
    config = shop.config(configure, online, AT_ONCE, maturity="3d")
    shop.serve(0.5, days=5)
    advance(config, spark)
    shop.serve(0.5)
    assert advance(config, spark).action == "challenger"
    shop.serve(0.5, days=3)
    for number, has_clicks in ((5, True), (9, False)):  # an earlier test's, and a day that makes those mature
        day = pd.read_parquet(tmp_path / "log" / f"{number}.parquet")
        arm = np.where(day["click"] > 0, "challenger", "control") if has_clicks else "control"
        day.assign(arm=arm).to_parquet(tmp_path / "tests" / f"{number}.parquet")
    assert advance(config, spark).action == "waiting"


def test_a_log_without_times_is_refused(configure):
    with pytest.raises(ConfigError, match=r"Set logs\.time"):
        advance(configure(worlds.bits(10), features="bit"))
