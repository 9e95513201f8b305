"""Distinct values stay distinct, no result depends on a time zone, and no number is lost."""

import time
from datetime import date, datetime, timezone

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pytest import approx

from crm_spark import ConfigError, InvalidDataError, evaluate, load_config, train, validate
from crm_spark.spark.session import sql_settings
from crm_spark.stages.job import open_job
from tests import worlds

FLAT = {"evaluate": {"policies": {"flat": {"uniform": 2}}}}
MARCH_21 = datetime(2026, 3, 21, tzinfo=timezone.utc).timestamp()


def times_of(spark, configure, values, **logs):
    log = {"item": [0] * len(values), "p": [0.5] * len(values), "click": [0] * len(values), "at": values}
    with open_job(configure(log, **{"time": "at"} | logs), spark, None, None) as job:
        return [None if row[0] is None else row[0] - MARCH_21 for row in job.log.frame.select("time").collect()]


def test_days_with_one_meaning_are_read(spark, configure):
    days = ["2026-03-21", "2026/03/21", "21 Mar 2026", "March 21, 2026", "21.03.2026", "21-MAR-2026", f"{MARCH_21:.0f}"]
    later = ["2026/3/21 1:00", "21 Mar 2026 01:00:00.000", "Mar 21, 2026 1:00 AM", "2026-03-21T02:00:00+01:00"]
    assert times_of(spark, configure, [*days, *later, "10:30", "soon"]) == [0] * 7 + [3600] * 4 + [None] * 2


def test_day_or_month_first_is_settled_by_the_column_or_by_time_format(spark, configure):
    assert times_of(spark, configure, ["21/03/2026", "01/04/2026"]) == [0, 11 * 86400]
    assert times_of(spark, configure, ["03/21/2026", "04/01/2026"]) == [0, 11 * 86400]
    with pytest.raises(InvalidDataError, match=r"03/04/2026.*logs\.time_format"):
        times_of(spark, configure, ["03/04/2026"])
    assert times_of(spark, configure, ["03/04/2026"], time_format="dd/MM/yyyy") == [13 * 86400]
    assert times_of(spark, configure, [20260322], time_format="yyyyMMdd") == [86400]
    with pytest.raises(ConfigError, match="Spark pattern"):
        times_of(spark, configure, ["03/04/2026"], time_format="%d/%m/%Y")
    digits = validate(configure(worlds.bits(20) | {"at": 20260301 + np.arange(20)}, time="at"), spark)
    assert (digits.is_valid, "yyyyMMdd" in str(digits.findings[0])) == (False, True)
    serials = validate(configure(worlds.bits(20) | {"at": 46102 + np.arange(20)}, time="at"), spark)
    assert (serials.is_valid, "a spreadsheet's days" in str(serials.findings[0])) == (False, True)
    assert times_of(spark, configure, [46102.5], columns={"seconds": "(`at` - 25569) * 86400.0"}, time="seconds") == [
        43200
    ]


def test_no_result_depends_on_the_zone_of_the_session_or_the_driver(spark, configure, monkeypatch):
    log = worlds.bits(90) | {"day": [date(2026, 3, 20 + row // 30) for row in range(90)]}
    log["click"] = (log["id"] // 30 == 1) * 1
    # In New York, both of these instants read 01:30.
    log["hour"] = pa.array((1793511000 + 3600 * (log["id"] % 2)) * 10**6, pa.timestamp("us", "UTC"))
    config = configure(
        log, FLAT, {"evaluate": {"segments": ["hour"]}}, time="day", since="2026-03-21", until="2026-03-22"
    )
    with monkeypatch.context() as patch, sql_settings(spark, {"spark.sql.session.timeZone": "Europe/Berlin"}):
        patch.setenv("TZ", "America/New_York")
        time.tzset()
        result = evaluate(config, spark)
        assert spark.conf.get("spark.sql.session.timeZone") == "Europe/Berlin"
    time.tzset()
    assert (result.rows, result.policies["flat"].logged.value) == (30, 1)
    assert [(one.key["hour"], one.rows) for one in result.segments] == [(f"2026-11-01 0{h}:30:00", 15) for h in (5, 6)]


def test_a_null_and_the_text_null_are_two_protected_segments(spark, configure):
    log = worlds.bits(4000)
    log["group"] = np.array([None, "null", "a", "a", "a", "a", "a", "a"])[log["id"] % 8]
    log["q"] = np.where((log["id"] % 8 == 0) == (log["click"] == 1), 0.07, 0.93)
    settings = {
        "evaluate": {"policies": {"mine": {"column": "q"}}},
        "gate": {"protected": [{"column": "group", "margin": 0}]},
    }
    found = evaluate(configure(log, settings), spark).policies["mine"]
    assert (found.verdict, found.lift.lower > 0.2) == ("reject", True)
    passed = {one.message.split(" is ")[1]: one.passed for one in found.findings if one.check == "segment"}
    assert passed == {"a": True, "'null'": True, "null": False}


def test_versions_in_a_csv_file_stay_apart(spark, configure, tmp_path):
    pd.DataFrame(worlds.bits(40) | {"app": ["1.1", "1.10"] * 20}).to_csv(tmp_path / "log.csv", index=False)
    result = evaluate(configure(tmp_path / "log.csv", FLAT, {"evaluate": {"segments": ["app"]}}), spark)
    assert [(one.key["app"], one.rows) for one in result.segments] == [("1.1", 20), ("1.10", 20)]


def test_spellings_of_one_action_are_named(spark, configure):
    log = worlds.bits(400) | {"item": ["Mail", "mail ", "Caf\u00e9", "Cafe\u0301"] * 100}
    said = next(str(one) for one in validate(configure(log), spark).findings if one.check == "action_spellings")
    assert r"'Cafe\u0301' and 'Caf\xe9'; 'Mail' and 'mail '" in said
    with pytest.raises(ConfigError, match=r"the log shows 4: .*'Mail', 'mail '"):
        evaluate(configure(log, FLAT), spark)


def test_a_number_that_double_precision_would_lose_is_refused(spark, configure):
    log = worlds.bits(200)
    with pytest.raises(InvalidDataError, match="double precision would lose"):
        evaluate(configure(log, FLAT, reward=None, loss={"column": "click", "range": [0, 1e18]}), spark)
    kept = evaluate(configure(log, FLAT, reward={"column": "click", "range": [0, 1e18]}), spark)
    assert kept.policies["flat"].logged.value == approx(log["click"].mean())
    with pytest.raises(InvalidDataError, match="too large to be an exact id"):
        evaluate(configure(log | {"user": 2.0**60 + log["id"]}, FLAT, unit="user"), spark)
    with pytest.raises(InvalidDataError, match="'size' holds numbers so large"):
        train(configure(log | {"size": log["bit"] * 1e200}, id="id", features="size"), spark)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["what?", "run#1", "50%25"])
def test_output_is_that_folder_and_no_other(spark, configure, tmp_path, name):
    config = load_config(configure(worlds.bits(20)), {"output": tmp_path / name, "mlflow": {"tracking_uri": None}})
    try:
        assert validate(config, spark).findings == ()
        assert list((tmp_path / name).glob("mlartifacts/*/artifacts/findings.json"))
    except AssertionError:  # SQLAlchemy 2.0 cannot name such a file
        assert "Leave the ? out" in str(validate(config, spark).findings)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_scheme_is_never_taken_for_a_local_folder(spark, configure, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = configure(worlds.bits(20))
    validate(load_config(config, {"output": f"file:{tmp_path}/out"}), spark)
    with pytest.raises(ConfigError, match="only on Databricks"):
        validate(load_config(config, {"output": "dbfs:/out"}), spark)
    assert ([path.name for path in tmp_path.iterdir()], (tmp_path / "out/validate.json").exists()) == (["out"], True)
