"""Nested fields, derived columns and a context table, as a log is read."""

import json
from contextlib import ExitStack

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pytest import approx

from crm_spark import load_config, validate
from crm_spark.config.stages import ReadSettings
from crm_spark.errors import ConfigError, InvalidDataError
from crm_spark.logs.expressions import is_ansi
from crm_spark.logs.reading import read_log

pytestmark = [pytest.mark.usefixtures("interpreted_sql"), pytest.mark.slow]

BASE = {"id": [0, 1, 2], "item": ["a", "b", "a"], "p": [0.5] * 3, "click": [1, 0, 0]}
OBJECTS = [
    {"age": 31, "zip": "01067", "geo": {"lat": 1.5}, "vip": True},
    {"age": None, "zip": "20095", "geo": {"lat": 2}, "vip": False},
    None,
]


@pytest.fixture
def read(spark, configure):
    """Return a function that reads a log, and gives it with its rows under the user's names."""
    with ExitStack() as cleanup:

        def read_rows(source, **logs):
            log = read_log(spark, configure(source, **{"id": "id"} | logs).narrowed_to(ReadSettings), cleanup)
            named = [log.table.column(name).alias(name) for name in log.table.aliases]
            rows = log.frame.orderBy(log.table.column("id")).select(*named).collect()
            return log, {name: [row[name] for row in rows] for name in log.table.aliases}

        yield read_rows


def write_objects(form, folder):
    frame = pd.DataFrame(BASE | {"ctx": OBJECTS})
    if form == "jsonl":
        frame.to_json(folder / "log.jsonl", orient="records", lines=True)
    elif form == "struct":
        pq.write_table(pa.table(BASE | {"ctx": OBJECTS}), folder / "log.parquet")
    else:
        as_text = {"json cell": json.dumps, "python cell": str}[form]
        frame.assign(ctx=[cell and as_text(cell) for cell in OBJECTS]).to_csv(folder / "log.csv", index=False)
    return next(folder.iterdir())


@pytest.mark.parametrize("form", ["jsonl", "struct", "json cell", "python cell"])
def test_an_object_stands_for_its_fields_in_any_form(read, tmp_path, form):
    log, rows = read(write_objects(form, tmp_path), features=["ctx"], columns={"twice": "ctx.geo.lat * 2"})
    assert sorted(log.settings.features) == ["ctx.age", "ctx.geo.lat", "ctx.vip", "ctx.zip"]
    assert rows["ctx.age"] == [31, None, None]
    assert rows["ctx.zip"] == ["01067", "20095", None]
    assert rows["ctx.vip"] == [True, False, None]
    assert rows["twice"] == [3, 4, None]


def test_a_map_has_fields_and_an_object_keeps_its_outcome_from_the_features(read):
    tags = pa.array([[("tier", "gold")], [], [("tier", "none")]], pa.map_(pa.string(), pa.string()))
    sizes = pa.array([[("a", 1.0)], [("b", 2.0)], []], pa.map_(pa.string(), pa.float64()))
    events = [{"won": won, "user": f"u{won}", "age": 20} for won in (1, 0, 0)]
    source = BASE | {"tags": tags, "sizes": sizes, "event": events}
    log, rows = read(source, features=["tags", "sizes.b", "event"], reward="event.won", unit="event.user")
    assert log.settings.features == ("tags.tier", "sizes.b", "event.age")
    derived, _ = read(source, features=["event"], columns={"paid": "event.won * 2"}, reward="paid")
    assert set(derived.settings.features) == {"event.user", "event.age"}
    assert (rows["tags.tier"], rows["sizes.b"]) == (["gold", None, "none"], [None, 2, None])


def test_a_broken_json_cell_is_an_error(spark, configure):
    cells = ['{"age": 1}', '{"age": 2}', '{"age": ']
    result = validate(configure(BASE | {"ctx": cells}, features=["ctx"]), spark)
    assert [(one.check, one.count) for one in result.findings if one.severity == "error"] == [("not_json", 1)]


def test_derived_columns_read_each_other_and_serve_in_any_role(read):
    columns = {"share": "net / 10", "net": "revenue - cost", "arm": "upper(item)"}
    source = BASE | {"revenue": [9, 4, 0], "cost": [2, 0, 5]}
    log, _ = read(source, columns=columns, reward="share", action="arm", where="p > 0 AND net >= 0")
    assert [tuple(row) for row in log.frame.orderBy("id").select("action", "outcome0").collect()] == [
        ("A", approx(0.7)),
        ("B", approx(0.4)),
    ]


def test_an_outcome_is_derived_from_each_row_of_the_feedback_table(read, tmp_path):
    pd.DataFrame({"order": [0, 0, 2], "paid": [5, 3, 2], "tax": [1, 1, 1]}).to_csv(tmp_path / "o.csv", index=False)
    orders = {"path": str(tmp_path / "o.csv"), "id": "order", "combine": "sum"}
    _, rows = read(BASE, columns={"net": "paid - tax"}, reward="net", feedback_table=orders)
    assert rows["net"] == [6, None, 1]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"x": "y + 1", "y": "x"}, "reads itself"),
        ({"x": "1", "click": "1"}, "'click' has the name of a column"),
        ({"x": "y * 2", "y": "click"}, "'x' reads 'click', which is not known before"),
        ({"x": "rand()"}, "'x' draws at random"),
        ({"x": "sum(id) OVER ()"}, "'x' depends on other rows"),
        ({"x": "clik + 1"}, "no column 'clik', which logs.columns.x names"),
    ],
)
def test_an_unsound_derived_column_is_refused_by_name(read, columns, message):
    with pytest.raises((ConfigError, InvalidDataError), match=message):
        read(BASE, columns=columns, features=["x"])


def test_a_derived_column_that_fails_on_a_row_is_named(spark, configure):
    failing = "1 / id" if is_ansi(spark.range(1)) else "assert_true(id > 0) IS NULL"
    with pytest.raises(ConfigError, match="'x' fails on some rows"):
        validate(configure(BASE, columns={"x": failing}, features=["x"]), spark)


def context_table(folder, **columns):
    pd.DataFrame(columns).to_csv(folder / "clients.csv", index=False)
    return {"path": str(folder / "clients.csv"), "id": "client"}


def test_a_join_counts_unmatched_and_repeated_ids_and_keeps_the_rows(read, tmp_path):
    clients = context_table(tmp_path, client=["007", "007", "7", "x", "x"], age=[30, 30, 50, 1, 2])
    log, rows = read(BASE | {"client": ["007", "8", None]}, features=["age"], context_table=clients)
    assert rows["age"] == [30, None, None]
    assert {note.check: note.count for note in log.table.notes} == {"context_repeated": 2, "context_unmatched": 2}
    with pytest.raises(InvalidDataError, match=r"1 of the log's ids have several rows.*context_table\.time"):
        read(BASE | {"client": ["007", "x", "x"]}, features=["age"], context_table=clients)
    with pytest.raises(InvalidDataError, match="3 of 3 rows have no row in the context table"):
        read(BASE | {"client": ["q"] * 3}, features=["age"], context_table=clients)


def test_a_join_with_times_gives_the_version_that_the_decision_saw(read, tmp_path):
    rng = np.random.default_rng(0)
    versions = pd.DataFrame({"client": rng.integers(8, size=40), "since": rng.integers(20, size=40)})
    versions = versions.drop_duplicates().sort_values("since")
    versions["spend"] = np.where(rng.random(len(versions)) < 0.2, np.nan, np.arange(len(versions)) + 0.5)
    log = pd.DataFrame({"id": range(100), "user": rng.integers(9, size=100), "at": np.sort(rng.integers(20, size=100))})
    expected = pd.merge_asof(log, versions, left_on="at", right_on="since", left_by="user", right_by="client")
    clients = context_table(tmp_path, **versions) | {"time": "since"}
    source = dict(log) | {"item": ["a"] * 100, "p": [0.5] * 100, "click": [0] * 100}
    _, rows = read(source, unit="user", time="at", features=["spend"], context_table=clients)
    assert np.array(rows["spend"], float) == approx(expected.spend.to_numpy(), nan_ok=True)


def test_the_context_table_cannot_be_written_over(tmp_path):
    logs = {"path": "log.csv", "action": "a", "propensity": "p", "reward": "r"}
    logs["context_table"] = {"path": str(tmp_path / "decisions"), "id": "client"}
    with pytest.raises(ConfigError, match="context_table"):
        validate(load_config({"name": "n", "output": str(tmp_path), "logs": logs}))
