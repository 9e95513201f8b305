"""The examples, as the docs give them, against the installed wheel."""

import json
import shutil
from itertools import pairwise

import numpy as np
import yaml

from tests import worlds
from tests.deployment.conftest import ROOT
from tests.deployment.services import HOST


def test_the_closed_loop_promotes_only_better_policies(start, home):
    process = start("python", ROOT / "examples/closed_loop.py", home / "loop", "--days", "8")
    assert process.popen.wait(900) == 0, process.output[-4000:]
    nights = json.loads((home / "loop/nights.json").read_text())
    steps = [night["action"] for night in nights if night["action"] != "gathered"]
    assert steps[:3] == ["trained", "challenger", "promoted"]
    assert nights[-1]["true_loss"] < nights[0]["true_loss"] - 0.2
    for before, after in pairwise(nights):
        change = after["true_loss"] - before["true_loss"]
        assert change < 0 if after["action"] == "promoted" else change == 0


def test_the_nightly_script_reads_the_last_28_whole_days(start, home, job):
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
    assert json.loads((home / "nightly/validate.json").read_text())["rows"] == 28 * 200
    assert json.loads((home / "nightly/advance.json").read_text())["action"] == "trained"
