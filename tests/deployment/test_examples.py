"""The examples, as the docs give them, against the installed wheel."""

import json
import shutil

import numpy as np
import yaml

from tests import worlds
from tests.deployment.conftest import ROOT
from tests.deployment.services import HOST


def test_the_closed_loop_earns_from_its_second_week_learns_a_launch_and_names_a_broken_feature(start, home):
    process = start("python", ROOT / "examples/closed_loop.py", home / "loop", "--days", "13")
    assert process.popen.wait(1200) == 0, process.output[-4000:]
    nights = json.loads((home / "loop/nights.json").read_text())
    steps = [night["action"] for night in nights]
    assert steps == ["trained", *["gathered"] * 6, "promoted", *["refreshed"] * 3, "waiting", "refreshed"]
    assert [night["day"] for night in nights if night["alarms"]] == [11]
    assert "'device'" in nights[11]["alarms"][0]
    assert nights[-1]["share_of_gain"] > 0.75


def test_the_nightly_script_reads_the_whole_days_before_today(start, home, job):
    config = job("nightly", workers=1, epochs=5).config
    days = np.datetime64("2026-03-01") + np.arange(6000) % 30
    settings = yaml.safe_load(config.read_text())
    settings["logs"] |= {
        "path": str(worlds.write(home / "days.parquet", worlds.shop(6000) | {"day": days})),
        "time": "day",
    }
    config.write_text(yaml.safe_dump(settings))
    shutil.copytree(ROOT / "examples", home / "examples")
    options = ["--master", "local[2]", "--conf", f"spark.driver.host={HOST}", "--conf", "spark.ui.enabled=false"]
    process = start(home / "examples/nightly.sh", config, *options, TODAY="2026-03-30")
    assert process.popen.wait(400) == 0, process.output[-4000:]
    assert json.loads((home / "nightly/validate.json").read_text())["rows"] == 29 * 200
    assert json.loads((home / "nightly/advance.json").read_text())["action"] == "trained"
