"""In every command, a rule or a foreign model is held to a trained one's standard."""

import numpy as np
import pandas as pd
import pytest
from mlflow.models import infer_signature
from pytest import approx

from crm_spark import ConfigError, InvalidDataError, evaluate, gate, load_config, register
from tests.policy.foreign_models import save, save_with_helper

pytestmark = pytest.mark.slow

ROWS, RNG = 3000, np.random.default_rng(0)
LOG = pd.DataFrame({"id": range(ROWS), "bit": RNG.integers(0, 2, ROWS), "item": RNG.choice(["none", "mail"], ROWS)})
LOG["click"] = ((LOG["item"] == "mail") == LOG["bit"]) * 1
# Only who was mailed can open the mail.
LOG["opened"] = (LOG["item"] == "mail") * (RNG.random(ROWS) < 0.3) * 1
LOG["opened at"] = pd.Series(np.datetime64("2026-03-01", "us"), LOG.index).where(LOG["opened"] == 1)
LOG["visit"] = [{"bit": bit, "opened": opened} for bit, opened in zip(LOG["bit"], LOG["opened"], strict=True)]
LOG["paid"] = 20.0 * LOG["click"]
LOG["zip"] = np.where(LOG["bit"], "10115", "80331")
HONEST = {"rule": "IF(visit.bit = 1, 'mail', 'none')"}


@pytest.fixture(scope="module")
def config_with(configure, tmp_path_factory):
    LOG.to_parquet(path := tmp_path_factory.mktemp("log") / "log.parquet")

    def build(policies, path=path, features=("bit",), **more):
        roles = {"id": "id", "features": list(features), "propensity": {"column": None, "uniform": 2}}
        return configure(path, {"evaluate": {"policies": policies}}, more, **roles)

    return build


def after_action(findings):
    return " ".join(one.message for one in findings if one.check == "feature_after_action")


def test_evaluate_passes_no_policy_that_reads_what_came_after_the_action_and_still_passes_the_others(
    spark, config_with, tmp_path
):
    theirs = save(
        tmp_path / "model",
        lambda f, _: np.where(f["opened"] + f["bit"], "mail", "none"),
        signature=infer_signature(LOG[["opened", "bit"]] * 1.0),
    )
    policies = {
        "honest": HONEST,
        "time": {"rule": "IF(bit = 1 OR `opened at` IS NOT NULL, 'mail', 'none')"},
        "field": {"rule": "IF(visit.bit + visit.opened > 0, 'mail', 'none')"},
        "theirs": {"model": theirs},
    }
    found = evaluate(config_with(policies), spark).policies
    assert [name for name, one in found.items() if one.verdict == "promote"] == ["honest"]
    for name, column in (("time", "opened at'"), ("field", "'visit.opened'"), ("theirs", "'opened'")):
        assert column in after_action(found[name].findings)


def test_the_gate_stops_a_version_or_an_incumbent_that_reads_what_came_after_the_action_and_codes_stay_text(
    spark, config_with, load_pyfunc, tmp_path
):
    LOG.drop(columns="visit").to_csv(path := tmp_path / "log.csv", index=False)
    late = {"rule": "IF(zip IN ('10115', 'SW1A') OR opened = 1, 'mail', 'none')"}
    config = config_with({"late": late, "paid": {"rule": "IF(paid > 0, 'mail', 'none')"}}, path)
    with pytest.raises(InvalidDataError, match="'paid' is the feedback under another name"):
        register(config, spark, policy="paid")
    uri = register(config, spark, policy="late").model_uri
    rival = {"rule": "IF(`opened at` IS NULL, 'mail', 'none')"}
    judged = gate(load_config(config, {"gate": {"incumbent": rival}}), spark)
    assert judged.verdict == "inconclusive"
    assert all(name in after_action(judged.findings) for name in (uri, "'opened'", "gate.incumbent", "opened at"))

    model, chosen = load_pyfunc(uri), np.where(LOG["bit"] | LOG["opened"], "mail", "none")
    assert list(model.predict(pd.read_csv(path))["action"]) == list(chosen)
    assert list(model.predict(pd.DataFrame({"zip": ["SW1A", "010115"], "opened": 0}))["action"]) == ["mail", "none"]


def test_versions_that_ship_a_module_of_one_name_each_run_their_own_on_spark(spark, config_with, tmp_path):
    policies = {action: {"model": save_with_helper(tmp_path / action, action)} for action in ("mail", "none")}
    found = evaluate(config_with(policies), spark).policies
    expected = {action: 2 * ((LOG["item"] == action) * LOG["click"]).mean() for action in policies}
    assert {name: one.ips.value for name, one in found.items()} == approx(expected)
    assert expected["mail"] != approx(expected["none"])


def test_a_model_that_mails_the_top_half_of_its_batch_is_refused(spark, config_with, tmp_path):
    top_half = save(
        tmp_path / "model", lambda f, _: np.where(f["bit"].rank(method="first") > len(f) / 2, "mail", "none")
    )
    with pytest.raises(ConfigError, match=r"The model 'theirs' .* depends on other rows"):
        evaluate(config_with({"theirs": {"model": top_half}}), spark)


def test_a_policy_that_fails_on_a_late_row_is_named_with_the_cause(spark, config_with, tmp_path):
    rule = {"rule": "IF(id = 2990, raise_error('no such customer'), 'mail')"}
    with pytest.raises(ConfigError, match=r"The rule 'mine' fails on some rows.*no such customer"):
        evaluate(config_with({"honest": HONEST, "mine": rule}), spark)

    def answer(frame, state):
        return [{2990: None}.get(one, "mail").lower() for one in frame["id"]]

    config = config_with({"theirs": {"model": save(tmp_path / "model", answer)}}, features=["id"])
    with pytest.raises(ConfigError, match="The model 'theirs' fails on some rows: AttributeError"):
        register(config, spark, policy="theirs")
