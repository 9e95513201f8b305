"""Late feedback, the quarantine, and the checks that look at a log as a whole."""

import json
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pytest import approx

from crm_spark import evaluate, init, load_config, validate
from crm_spark.stages.job import open_job
from tests import worlds

pytestmark = pytest.mark.usefixtures("interpreted_sql")

FLAT = {"evaluate": {"policies": {"flat": {"uniform": 3}}}}
DAY = 86400


def counts(result):
    return {finding.check: finding.count for finding in result.findings}


def test_young_rows_go_clicked_or_not_and_old_nulls_are_filled_only_on_request(spark, configure):
    ages = np.array([120, 120, 2 * DAY, 2 * DAY])
    log = {"item": ["hat", "mug"] * 2, "p": [0.5] * 4, "click": [None, 1, None, 1]}
    log["at"] = pa.array(((time.time() - ages) * 1e9).astype("int64"), pa.timestamp("ns", "UTC"))
    config = configure(log, FLAT, time="at", maturity="1h")
    strict = validate(config, spark)
    assert (strict.rows, counts(strict)) == (2, {"immature_rows": 2, "feedback_missing": 1})
    filled = evaluate(load_config(config, {"logs": {"reward": {"missing": 0}}}), spark)
    assert (filled.rows, filled.policies["flat"].logged.value, counts(filled)["feedback_filled"]) == (2, 0.5, 1)


def test_a_date_window_includes_its_start_and_not_its_end(spark, configure):
    log = worlds.shop(96) | {"at": (1796083200 + 3600 * np.arange(96)) * 1000}  # hourly from 2026-12-01
    config = configure(log, time="at", since="2026-12-02", until="2026-12-03T12:00")
    assert counts(validate(config, spark)) == {"time_range": 96}
    assert validate(load_config(config, {"logs": {"time_unit": "ms"}}), spark).rows == 36


@pytest.mark.slow
def test_a_feedback_table_gives_the_joined_logs_result(spark, configure, tmp_path):
    log = worlds.shop(300)
    clicked = log["id"][log.pop("click") == 1]
    pd.DataFrame({"Event": [*clicked, clicked[0], 999], "click": 1}).to_csv(tmp_path / "clicks.csv", index=False)
    table = {"path": str(tmp_path / "clicks.csv"), "id": "event"}
    config = configure(log, FLAT, id="id", reward={"missing": 0}, feedback_table=table)
    assert counts(validate(config, spark))["feedback_repeated"] == 1
    joined = evaluate(load_config(config, {"logs": {"feedback_table": {"combine": "max"}}}), spark)
    assert joined.policies["flat"].ips.value == approx(np.sum(1 / 3 / log["p"][clicked]) / 300)
    assert counts(joined)["feedback_unmatched"] == 1


@pytest.mark.slow
def test_the_quarantine_accounts_for_every_row_and_warns_of_bias(spark, configure, tmp_path):
    log = pd.DataFrame({name: values for name, values in worlds.shop(1000).items() if name != "taste"})
    log["age"] = log["age"].astype(object)
    spoiled = log.index[log["click"] == 1][:20]
    log.loc[spoiled, "p"] = None
    log.loc[[spoiled[0], 997], "age"], log.loc[999, "id"] = "unknown", 998
    log.to_csv(tmp_path / "log.csv", index=False)
    config = configure(tmp_path / "log.csv", id="id", features=["age"], quarantine={"max_share": 0.05})
    result, aside = validate(config, spark), pd.read_parquet(Path(config.output) / "quarantine/rows")
    assert (result.is_valid, result.rows, result.quarantined_rows, len(aside)) == (True, 1000, 23, 23)
    reasons = aside["crm_reasons"].explode().value_counts().to_dict()
    assert reasons == {"propensity_missing": 20, "feature_not_a_number": 2, "duplicate_id": 2}
    assert counts(result) == reasons | {"quarantined": 23, "quarantine_bias": 23}
    with open_job(config, spark, None, None) as job:
        assert (job.log.frame.count(), job.log.table.type_of("age").typeName()) == (977, "double")
    full = validate(load_config(config, {"logs": {"quarantine": {"max_share": 0.02}}}), spark)
    assert (full.is_valid, counts(full)["quarantine_full"]) == (False, 23)


def test_rows_lost_at_random_raise_no_bias_warning(spark, configure):
    log = worlds.shop(1000)
    config = configure(log | {"p": np.where(log["id"] % 50, log["p"], 0)}, quarantine={"max_share": 0.05})
    assert counts(validate(config, spark)) == {"quarantined": 20, "propensity_range": 20}


def test_leaks_drift_and_bad_rows_are_all_reported_at_once_and_logged(spark, configure, client, tmp_path):
    log = worlds.shop(7000)
    day = np.where(log["id"] // 1000 == 4, 5, log["id"] // 1000)
    log["click"] = np.where(day == 2, 0, log["click"])
    log["p"] = np.where(day == 1, log["p"] / 2, log["p"])
    log |= {"at": day * DAY, "miss": 100 - 100 * log["click"], "shown": log["item"]}
    log["taste"][:, 1], log["p"][0] = log["click"], 7
    config = configure(log, time="at", features=["miss", "shown", "taste", "age"])
    result = validate(config, spark)
    said = {finding.check: str(finding) for finding in result.findings}
    assert [one.message.split(" is ")[0] for one in result.findings if one.check.startswith("feature_is")] == [
        "'miss'",
        "'shown'",
        "Entry 1 of 'taste'",
    ]
    assert "1970-01-05 has 0," in said["volume_drift"]
    assert "1970-01-03 has 0," in said["feedback_drift"]
    assert "1970-01-02" in said["propensity_drift"]
    assert {counts(result)[f"{name}_drift"] for name in ("volume", "feedback", "propensity")} == {1}

    (logged,) = client.search_runs([client.get_experiment_by_name(config.name).experiment_id])
    stored = json.loads(
        Path(client.download_artifacts(logged.info.run_id, "findings.json", str(tmp_path))).read_bytes()
    )
    assert (logged.info.status, logged.data.metrics["finding_propensity_range"]) == ("FAILED", 1)
    whole = result.model_dump(mode="json")
    assert stored == whole | {"findings": [finding | {"examples": []} for finding in whole["findings"]]} != whole


def test_a_steady_log_has_no_drift_and_a_rare_action_is_thin(spark, configure):
    rng = np.random.default_rng(0)
    action, p = worlds.draw(np.tile([0.6, 0.399, 0.001], (8000, 1)), rng)
    log = {"item": action, "p": p, "click": rng.random(8000) < 0.02, "at": rng.uniform(0, 30 * DAY, 8000)}
    (finding,) = validate(configure(log, time="at"), spark).findings
    assert (finding.check, finding.examples[0].startswith("action 2 ")) == ("thin_support", True)


@pytest.mark.parametrize("actions", ["ids", ["hat", "mug"]])
def test_the_logged_distribution_must_sum_to_one_and_agree(spark, configure, actions):
    log = {"item": ["hat", "mug", "mug", "pen"], "p": [0.3, 0.7, 0.3, 0.5], "click": [0, 1, 0, 1]}
    log |= {"ids": [["hat", "mug"]] * 4, "all": [[0.3, 0.7], [0.4, 0.7], [0.3, 0.7], [0.5, 0.5]]}
    result = validate(configure(log, propensity={"distribution": "all", "actions": actions}), spark)
    assert counts(result) == {"logged_distribution": 2, "propensity_disagrees": 1}


@pytest.mark.parametrize(
    ("feedback", "key", "open_keys"), [("Clicked", "reward", ()), ("cost", "loss", ()), ("y", None, ("reward", "loss"))]
)
def test_init_marks_its_guesses_and_leaves_an_unclear_feedback_open(spark, tmp_path, feedback, key, open_keys):
    log, odd = worlds.shop(200), 'size: "a"\n#b'
    log |= {feedback: log.pop("click"), "log_prob": np.log(log.pop("p")), odd: log["age"]}
    found = init(worlds.write(tmp_path / "log.parquet", log), spark)
    assert found.open_keys == open_keys
    (path := tmp_path / "config.yaml").write_text(found.config)
    if key is None:
        with pytest.raises(Exception, match="set one of reward, loss"):
            load_config(path)
        return
    logs = load_config(path).logs
    assert (getattr(logs, key).column, logs.propensity.scale, logs.id, logs.unit) == (feedback, "log", "id", "user")
    assert logs.features == ("taste", "age", "country", odd)
    assert "is better. If not" in found.config.partition(f"\n  {key}:")[0].splitlines()[-1]
