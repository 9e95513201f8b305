"""Each rule of an explanation is measured on rows that shaped neither it nor the model."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from crm_spark import gate, load_config, run

ROWS = 6000


@pytest.mark.slow
def test_a_rules_lift_is_over_the_current_policy_on_the_last_weeks_rows_alone(spark, configure):
    """Mail adds 0.6 for the keen, but only 0.3 in the last week. One feature is named like a word of SQL."""
    rng = np.random.default_rng(0)
    keen, item = rng.integers(0, 2, (2, ROWS))
    day = np.arange(ROWS) * 21 // ROWS
    effect = np.where(keen, np.where(day < 14, 0.6, 0.3), -0.15)
    log = {"id": np.arange(ROWS), "at": np.datetime64("2026-03-01") + day, "OR": np.array(["o'no", "keen"])[keen]}
    log |= {"item": item, "p": np.full(ROWS, 0.5), "click": 1 * (rng.random(ROWS) < 0.2 + item * effect)}
    settings = {"train": {"objectives": "reward_model", "refit": True}, "gate": {"incumbent": {"constant": 0}}}
    config = configure(log, settings, id="id", time="at", features=["OR"], until="2026-03-22")
    result = run(config, spark)
    assert result.arms["1"].mean.value == approx(log["click"][item == 1].mean())

    frozen_at = np.datetime64(int(result.split.gate_from), "s")
    is_judged = (log["at"] >= frozen_at) & (log["at"] < frozen_at + np.timedelta64(7, "D"))
    rates = pd.DataFrame(log)[is_judged & (keen == 1)].groupby("item")["click"].agg(["size", "mean", "sem"])
    rules = {rule.action: rule for rule in result.explanation.rules}
    mail = rules["1"]
    assert (mail.rows, mail.lift.value) == (rates["size"].sum(), approx(rates["mean"][1] - rates["mean"][0]))
    assert (mail.lift.stderr, rules["0"].lift.value, rules["0"].lift.stderr) == (approx(np.hypot(*rates["sem"])), 0, 0)

    # Against a model that decides alike, no rule gains anything.
    again = gate(load_config(config, {"gate": {"incumbent": {"constant": None, "model": result.model_uri}}}), spark)
    assert [rule.lift.value for rule in again.explanation.rules] == approx([0, 0], abs=0.02)
