"""The tutorials' commands, run as they give them."""

import json
import re
import shlex
import sys
from pathlib import Path

import mlflow
import numpy as np
import pytest
import yaml
from typer.testing import CliRunner

from crm_spark import load_config
from crm_spark.cli import app
from crm_spark.commands.demo import campaign
from tests.test_docs import FENCED, read


@pytest.mark.slow
def test_the_tutorial_goes_from_a_csv_file_to_a_policy_that_is_truly_better(spark, monkeypatch, tmp_path):
    monkeypatch.setenv("CRM_SPARK_DEBUG", "")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "")
    monkeypatch.chdir(tmp_path)
    _, drafting, (_, shown), running, (_, serving) = FENCED.findall(read("docs/tutorial.md"))

    def run(block):
        for line in block[1].splitlines():
            result = CliRunner().invoke(app, shlex.split(line)[1:])
            assert result.exit_code == 0, result.output

    campaign.simulate_experiment(campaign.CUSTOMERS, np.random.default_rng(5)).to_csv("campaign.csv", index=False)
    run(drafting)
    draft = Path("campaign.yaml")
    draft.write_text(re.sub(r"# ?propensity:", "propensity:", draft.read_text(encoding="utf-8")), encoding="utf-8")
    assert load_config(draft) == load_config(yaml.safe_load(shown))

    run(running)
    result = json.loads(Path("out/campaign/run.json").read_text(encoding="utf-8"))
    assert result["verdict"] == "promote"
    assert set(list(result["explanation"]["importances"])[:2]) == {"months_since_order", "channel"}

    try:
        exec(serving, names := {})
    finally:
        mlflow.set_tracking_uri(None)
    people = campaign.draw_customers(20_000, np.random.default_rng(6))
    rates, served = campaign.buying_rates(people), np.stack(names["model"].predict(people)["probabilities"])
    best_for_all = rates.mean(0).max()
    assert (served * rates).sum(1).mean() > best_for_all + 0.7 * (rates.max(1).mean() - best_for_all)


@pytest.mark.slow
def test_the_second_tutorial_goes_from_no_log_to_a_champion_that_earns(spark, monkeypatch, tmp_path):
    monkeypatch.setenv("CRM_SPARK_DEBUG", "")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "")
    monkeypatch.chdir(tmp_path)
    (_, config), (_, world), *weeks = FENCED.findall(read("docs/tutorial-loop.md"))
    Path("shop.yaml").write_text(config, encoding="utf-8")
    steps = []
    for _, block in weeks:
        for program, *arguments in map(shlex.split, block.splitlines()):
            if program == "python":
                monkeypatch.setattr(sys, "argv", arguments)
                exec(world, {})
            else:
                result = CliRunner().invoke(app, arguments)
                assert result.exit_code == 0, result.output
        steps.append(json.loads(Path("out/shop/advance.json").read_text(encoding="utf-8"))["action"])
    status = json.loads(Path("out/shop/status.json").read_text(encoding="utf-8"))
    assert (steps[:2], status["is_healthy"], len(status["days"])) == (["trained", "promoted"], True, 21)
    passed = json.loads(Path("out/shop/advance.json").read_text(encoding="utf-8"))
    rules = json.loads(Path(passed["decision"]).read_text(encoding="utf-8"))["explanation"]["rules"]
    assert [rule["lift"]["value"] for rule in rules] == pytest.approx([0.05, 0.05], abs=0.02)
    assert "more than with the current policy" in passed["summary"][1]
    assert status["lift"]["value"] == pytest.approx(0.049, abs=0.045)
