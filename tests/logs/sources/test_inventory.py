"""Every file under the path is read once or named, and every row is accounted for."""

import json
import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pytest import approx

from crm_spark import InvalidDataError, evaluate, load_config, validate
from crm_spark.stages.job import open_job
from tests import worlds

pytestmark = pytest.mark.usefixtures("interpreted_sql")

DAY = 86400


def part(mean, rows=500):
    return {"item": np.arange(rows) % 2, "p": np.full(rows, 0.5), "click": (np.arange(rows) < mean * rows) * 1}


def read(spark, config, data=None):
    """Return the rows and their mean, and whatever the findings say."""
    try:
        with open_job(config, spark, data, None) as job:
            rows = job.log.frame.selectExpr("count(1)", "avg(outcome0)").first()
            return tuple(rows), " ".join(map(str, job.log.table.notes))
    except InvalidDataError as error:
        return None, str(error)


@pytest.mark.parametrize("place", ["old/2.parquet", "day=0/2.parquet", "_2.parquet", ".staging/2.parquet"])
def test_a_file_that_spark_would_pass_over_is_named(spark, configure, tmp_path, place):
    worlds.write(tmp_path / "1.parquet", part(0.2))
    worlds.write(tmp_path / place, part(0.8))
    assert ("1.parquet" if "=" in place else place) in read(spark, configure(tmp_path))[1]


def test_subfolders_are_read_on_request(spark, configure, tmp_path):
    worlds.write(tmp_path / "1.parquet", part(0.2))
    worlds.write(tmp_path / "old/2.parquet", part(0.8))
    assert read(spark, configure(tmp_path, options={"recursiveFileLookup": True})) == ((1000, 0.5), "")


def test_a_file_without_bytes_or_under_two_paths_is_refused_by_name(spark, configure, tmp_path):
    first = worlds.write(tmp_path / "1.parquet", part(0.2))
    for paths in ([tmp_path, first], [first, first], [tmp_path / "*.parquet", tmp_path / "1.*"]):
        rows, said = read(spark, configure(None, path=list(map(str, paths))))
        assert (rows, "count twice" in said, str(first) in said) == (None, True, True)
    (tmp_path / "2 b.parquet").touch()
    rows, said = read(spark, configure(tmp_path))
    assert (rows, "no bytes" in said, "2 b.parquet" in said) == (None, True, True)


TIMES = np.arange(500) * 10**9


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({}, {"click": None}, "have no column 'click'"),
        ({"click": None}, {}, "have no column 'click'"),
        (
            {"at": pa.array(TIMES, pa.timestamp("ns"))},
            {"at": pa.array(TIMES // 1000, pa.timestamp("us"))},
            "type of 'at'",
        ),
        ({}, {"click": np.full(500, 0.5)}, "type of 'click'"),
    ],
)
def test_files_that_disagree_on_a_column_in_use_are_refused_by_name(spark, configure, tmp_path, first, second, message):
    for name, change in (("1", first), ("2", second)):
        columns = part(0.5) | {"at": TIMES // 10**9} | change
        worlds.write(
            tmp_path / f"{name}.parquet", {key: values for key, values in columns.items() if values is not None}
        )
    rows, said = read(
        spark, configure(tmp_path, reward={"column": "click", "missing": 0}, time="at", since="1970-01-01")
    )
    assert (rows, message in said, f"{1 if first == {'click': None} else 2}.parquet" in said) == (None, True, True)


def test_files_may_differ_in_unused_columns_and_in_how_a_type_is_stored(spark, configure, tmp_path):
    items = pa.array(["a", "b"] * 250)
    worlds.write(tmp_path / "1.parquet", part(0.2) | {"item": items.dictionary_encode(), "note": np.zeros(500)})
    worlds.write(tmp_path / "2.parquet", part(0.8) | {"item": items.cast(pa.large_string())})
    assert read(spark, configure(tmp_path)) == ((1000, 0.5), "")
    assert "have no column 'note'" in read(spark, configure(tmp_path, where="note = 0"))[1]


def test_a_json_file_without_feedback_is_named_where_it_would_be_filled(spark, configure, tmp_path):
    pd.DataFrame(part(0.2)).to_json(tmp_path / "1.jsonl", orient="records", lines=True)
    pd.DataFrame(part(0.8)).drop(columns="click").to_json(tmp_path / "2.jsonl", orient="records", lines=True)
    result = validate(configure(tmp_path, reward={"column": "click", "missing": 0}), spark)
    assert "2.jsonl" in next(str(one) for one in result.findings if one.check == "file_without_feedback")


def test_two_columns_of_one_name_are_refused(spark, configure):
    config = configure(part(0.2))
    joined = spark.read.parquet(*config.logs.path).selectExpr("*", "1 AS click")
    assert read(spark, config, joined) == (None, "The table has 2 columns named 'click'. Drop or rename all but one.")


@pytest.mark.parametrize("name", ["log[1]", "what?", "run#1", "a%20b c", "{a,b}"])
def test_a_path_means_what_it_says(spark, configure, tmp_path, name):
    worlds.write(tmp_path / name / "1.parquet", part(0.2))
    for decoy in ("log1", "whatX", "run", "a b c", "a"):
        worlds.write(tmp_path / decoy / "1.parquet", part(0.8))
    assert read(spark, configure(tmp_path / name)) == ((500, 0.2), "")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_in_any_layout_each_file_is_read_once_or_named(spark, configure, tmp_path, seed):
    rng, kind, files = random.Random(seed), ("parquet", "csv", "jsonl", "orc")[seed % 4], {}
    folders = rng.sample(["", "", "", "sub", "day=1", "day=2", "day=1/hour=3", "_tmp", "a b/c"], rng.randint(1, 3))
    for number, folder in enumerate(folders * 2):
        (path := tmp_path / folder / f"{rng.choice(['', '', '', '', '_'])}file{number}.{kind}").parent.mkdir(
            parents=True, exist_ok=True
        )
        frame = pd.DataFrame(part(0.5, rows=2 ** (number + 1)))
        frame = frame[rng.sample(list(frame), 3)]
        writers = {
            "parquet": frame.to_parquet,
            "orc": frame.to_orc,
            "csv": lambda f=frame: f.to_csv(index=False).encode(),
        }
        content = writers.get(kind, lambda f=frame: f.to_json(orient="records", lines=True).encode())()
        path.write_bytes(b"" if rng.random() < 0.1 else content)
        files[path.name] = len(frame)
    rows, said = read(spark, configure(tmp_path, format=kind.removesuffix("l")))
    if rows is None:
        assert any(name in said for name in files), said
    else:
        assert rows == (sum(count for name, count in files.items() if name not in said), 0.5)


@pytest.mark.slow
def test_the_counts_say_where_each_row_went(spark, configure, tmp_path):
    log = pd.DataFrame(part(0.5, 100) | {"id": range(100), "at": np.arange(100) * DAY})
    log.loc[[50, 51], "p"] = 7
    (tmp_path / "1.csv").write_text(log[:60].to_csv(index=False) + ",,,,\n")
    log[60:].to_csv(tmp_path / "2.csv", index=False)
    logs = {
        "where": "id % 10 != 9",
        "time": "at",
        "since": "1970-01-21",
        "maturity": "5d",
        "quarantine": {"max_share": 0.1},
    }
    config = configure(tmp_path, {"evaluate": {"policies": {"flat": {"uniform": 2}}}}, id="id", **logs)
    counts = {
        "files": 2,
        "found": 101,
        "skipped": 1,
        "filtered": 10,
        "outside_window": 18,
        "immature": 5,
        "quarantined": 2,
        "broken_days": 0,
    }
    assert json.loads(validate(config, spark).model_dump_json())["row_counts"] == counts | {
        "other_folds": 0,
        "used": 65,
    }
    result = evaluate(load_config(config, {"evaluate": {"fold": "gate"}, "split": {"by": "hash"}}), spark)
    assert result.row_counts.model_dump() == approx(counts | {"other_folds": 65 - result.rows, "used": result.rows})
    assert 0 < result.rows < 30
