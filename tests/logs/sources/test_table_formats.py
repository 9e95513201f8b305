"""A folder that belongs to a table format is read as that table, or refused with a remedy that works."""

import datetime as dt
import re
import shutil
import sys
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake
from pyiceberg.types import DoubleType, LongType
from pytest import approx

from crm_spark import ConfigError, InvalidDataError, doctor, evaluate, init, validate
from crm_spark.logs.sources.table_folders import table_folders_at
from tests import worlds
from tests.logs.sources.lakes import clicks, delete_by_vector, iceberg_table, rows_at

pytestmark = [
    pytest.mark.filterwarnings("ignore:Delete operation did not match"),
    pytest.mark.usefixtures("interpreted_sql"),
]

LIVE = clicks(0.1, day=1)


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    """Write a Delta table that was overwritten once, in a folder whose name is also a glob."""
    root = tmp_path_factory.mktemp("lake") / "t"
    write_deltalake(root, clicks(0.9, day=1), partition_by=["day"])
    write_deltalake(root, LIVE, partition_by=["day"], mode="overwrite")
    return root.rename(root.with_name("my [t]"))


@pytest.fixture(scope="module")
def mounted(spark, lake):
    """Give the lake's folder under a URI that only Spark can open."""
    spark.sparkContext._jsc.hadoopConfiguration().set("fs.viewfs.mounttable.lake.link./all", lake.parent.as_uri())
    return "viewfs://lake/all"


@pytest.mark.parametrize(
    ("spelling", "source"),
    [("{}", {}), ("{}/", {"format": "parquet"}), ("file://{}", {"format": "delta"})],
)
def test_a_delta_tables_root_gives_its_live_rows(spark, lake, spelling, source):
    assert rows_at(spark, spelling.format(lake), **source) == (LIVE.to_pylist(), "delta version 1")


def test_a_dataframe_over_a_tables_files_is_refused(spark, configure, lake):
    found = validate(configure(None), spark.read.parquet(f"{lake.parent}/my*/day=1"))
    assert [finding.check for finding in found.findings] == ["file_unread"]


def test_any_other_way_into_a_table_is_refused_with_a_remedy_that_works(spark, lake, tmp_path):
    files, glob = sorted(lake.glob("day=1/*.parquet")), f"{lake.parent}/my*"
    (tmp_path / "link").symlink_to(lake / "day=1")
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "a.parquet").symlink_to(files[0])
    ways = [f"{glob}/*/*.parquet", f"file:{glob}/day=1", lake / "day=1", files[0], files, lake.parent]
    remedies = set()
    for path, source in [
        *((way, {}) for way in (*ways, tmp_path / "link", tmp_path / "links")),
        (lake / "day=1", {"format": "delta"}),
        (lake.parent, {"format": "parquet", "options": {"recursiveFileLookup": True}}),
    ]:
        with pytest.raises(InvalidDataError) as refused:
            rows_at(spark, path, **source)
        assert [one.check for one in refused.value.findings] == ["file_unread"]
        remedies.add(re.findall(r"Set the path to (.*) alone", str(refused.value))[0])
    [root] = remedies
    assert rows_at(spark, root, **source)[0] == LIVE.to_pylist()


def test_a_remote_table_is_known_through_spark(spark, mounted):
    with pytest.raises(InvalidDataError, match=r"Delta table viewfs://lake/all/my \[t\]"):
        rows_at(spark, f"{mounted}/my*/day=1/*.parquet")
    with pytest.raises(ConfigError, match=r"io\.delta:delta-spark.*spark\.sql\.extensions"):
        rows_at(spark, rf"{mounted}/my \[t\]")


def test_a_location_is_known_to_be_in_or_above_a_table(spark, lake, mounted, tmp_path):
    for location in (lake, lake / "day=9" / "new", lake.parent, f"file://{lake}/", mounted, f"{mounted}/my [t]/new"):
        assert [one.format for one in table_folders_at(spark, str(location))] == ["delta"], location
    for location in (tmp_path, lake.parent / "beside", f"{mounted}/beside"):
        assert table_folders_at(spark, str(location)) == []


@pytest.mark.slow
def test_evaluate_init_and_doctor_read_the_table_and_its_version_is_recorded(spark, configure, lake):
    config = configure(lake, {"evaluate": {"policies": {"one": {"constant": 1}}}})
    result = evaluate(config, spark)
    assert (result.rows, result.row_counts.files, result.source) == (100, 1, f"{lake} (delta version 1)")
    assert result.policies["one"].ips.value == approx(0.1)
    assert "action: {column: item}" in init(lake, spark).config
    with pytest.raises(InvalidDataError, match="Delta table"):
        init(lake / "day=1", spark)


@pytest.mark.slow
def test_doctor_opens_a_table_as_a_job_would(spark, configure, lake):
    def of_log(path):
        return next(one for one in doctor(configure(path), spark).findings if one.check == "log")

    assert of_log(lake).severity == "info"
    assert "Delta table" in of_log(lake / "day=1").message


@pytest.mark.slow
def test_a_delta_table_through_its_history(spark, tmp_path):
    write_deltalake(tmp_path, clicks(0.5, 4))
    write_deltalake(tmp_path, clicks(0.5, 4, first=4, note="new"), mode="append", schema_mode="merge")
    table = DeltaTable(tmp_path)
    table.delete("id = 1")
    table.optimize.compact()
    table.create_checkpoint()
    rows, version = rows_at(spark, tmp_path)
    assert [(row["id"], row["note"]) for row in rows] == [(n, "new" if n > 3 else None) for n in (0, 2, 3, 4, 5, 6, 7)]
    assert version == "delta version 3"
    assert rows_at(spark, tmp_path, options={"versionAsOf": "0"}) == (clicks(0.5, 4).to_pylist(), "delta version 0")
    assert rows_at(spark, tmp_path, options={"timestampAsOf": "2200-01-01"})[1] == version
    table.vacuum(0, dry_run=False, enforce_retention_duration=False)
    for options, message in [
        ({"versionAsOf": "0"}, "vacuum"),
        ({"versionAsOf": "9"}, "cannot read"),
        ({"timestampAsOf": "2001-01-01"}, "before the table's first version"),
        ({"modifiedAfter": "2001-01-01T00:00:00"}, "does not apply"),
    ]:
        with pytest.raises(ConfigError, match=message):
            rows_at(spark, tmp_path, options=options)
    table.delete()
    assert rows_at(spark, tmp_path)[0] == []


@pytest.mark.parametrize("mapping", ["none", "name", "id"])
def test_delta_partition_values_and_mapped_columns_keep_their_names_and_types(spark, tmp_path, mapping):
    partitions = {
        "code": ["007", "a b/c%20=é+", None],
        "day": [dt.date(2026, 3, 21), None, dt.date(1999, 1, 1)],
        "at": [dt.datetime(2026, 3, 21, 1, 2, 3, 4)] * 3,
        "flag": [True, False, None],
        "price": [Decimal("1.50"), Decimal("0.00"), None],
    }
    rows = pa.table({"id": [1, 2, 3], "shown": [[{"sku": 7, "cost": 0.5}], [], None]} | partitions)
    settings = {"delta.columnMapping.mode": mapping}
    write_deltalake(tmp_path, rows, partition_by=list(partitions), configuration=settings)
    assert rows_at(spark, tmp_path)[0] == rows.to_pylist()


def test_rows_under_a_deletion_vector_are_left_out(spark, tmp_path):
    rows = pa.concat_tables([clicks(1, 4, day="a b"), clicks(1, 4, first=4, day="c")])
    write_deltalake(tmp_path / "é t", rows, partition_by=["day"], configuration={"delta.enableDeletionVectors": "true"})
    delete_by_vector(tmp_path / "é t", {"day": "a b"}, [0, 2])
    assert [row["id"] for row in rows_at(spark, tmp_path / "é t")[0]] == [1, 3, 4, 5, 6, 7]


def test_an_iceberg_table_through_its_history(spark, tmp_path):
    first = clicks(0.5, 4, **{"the day": "a/b c", "shown": [{"sku": 7}], "gone": 1})
    table, root = iceberg_table(tmp_path, first.schema)
    assert rows_at(spark, root)[0] == []
    with table.update_spec() as spec:
        spec.add_identity("the day")
    table.append(clicks(1, 4, first=20, **{"the day": "old", "shown": [{"sku": 8}], "gone": 1}))
    table.overwrite(first)
    before, metadata = table.current_snapshot().snapshot_id, table.metadata_location
    table.delete("id == 1")
    with table.update_schema() as schema:
        schema.rename_column("click", "bought").rename_column("item", "click")
        schema.rename_column(("shown", "element", "sku"), "code").delete_column("gone")
    with table.update_schema() as schema:
        schema.add_column("gone", DoubleType())

    rows, version = rows_at(spark, root)
    assert rows == sorted(table.scan().to_arrow().to_pylist(), key=lambda row: row["id"])
    assert rows[0] == {
        "id": 0,
        "click": 0,
        "p": 0.5,
        "bought": 1,
        "the day": "a/b c",
        "shown": [{"code": 7}],
        "gone": None,
    }
    assert (len(rows), version) == (3, f"iceberg snapshot {table.current_snapshot().snapshot_id}")
    earlier = (first.to_pylist(), f"iceberg snapshot {before}")
    assert rows_at(spark, root, options={"snapshot-id": str(before)}) == earlier
    assert rows_at(spark, metadata) == earlier
    for path in (root / "data", f"{root}/data/*/*.parquet", root.parent):
        with pytest.raises(InvalidDataError, match=f"Iceberg table file:{root}"):
            rows_at(spark, path)

    # A writer that lost the race to commit leaves a second file with the latest number.
    latest = table.metadata_location.removeprefix("file://")
    shutil.copy(latest, latest.replace(".metadata.json", "0.metadata.json"))
    with pytest.raises(ConfigError, match="Only its catalog knows"):
        rows_at(spark, root)


def test_icebergs_types_are_kept_and_a_column_that_spark_cannot_read_is_named(spark, configure, tmp_path):
    kept = {"day": dt.date(2026, 3, 21), "at": dt.datetime(2026, 3, 21, 1), "price": Decimal("1.50"), "raw": b"a"}
    rows = clicks(0.5, 2, **kept, hour=dt.time(1, 2))
    table, root = iceberg_table(tmp_path, rows.schema)
    table.append(rows)
    assert rows_at(spark, root)[0] == rows.drop_columns("hour").to_pylist()
    [error] = validate(configure(root, features=["hour"]), spark).findings
    assert (error.check, "'hour' has the type time" in error.message) == ("column_type", True)


def test_files_imported_into_iceberg_are_read_by_name_until_a_column_is_renamed(spark, tmp_path):
    pq.write_table(rows := clicks(0.5, 4), tmp_path / "old.parquet")
    table, root = iceberg_table(tmp_path, rows.schema)
    table.add_files([f"file://{tmp_path}/old.parquet"])
    table.append(more := clicks(1, 2, first=4))
    with table.update_schema() as schema:
        schema.add_column("age", LongType())
    assert rows_at(spark, root)[0] == [row | {"age": None} for row in (*rows.to_pylist(), *more.to_pylist())]
    with table.update_schema() as schema:
        schema.rename_column("click", "bought")
    with pytest.raises(ConfigError, match=r"renamed.*iceberg-spark-runtime"):
        rows_at(spark, root)


@pytest.mark.parametrize(("marker", "package"), [(".hoodie/hoodie.properties", "hudi"), ("schema/schema-0", "paimon")])
def test_other_table_formats_name_their_connector(spark, tmp_path, marker, package):
    worlds.write(tmp_path / "day=1" / "a.parquet", clicks(0.5).to_pydict())
    (tmp_path / marker).parent.mkdir()
    (tmp_path / marker).write_text("{}")
    with pytest.raises(ConfigError, match=rf"org\.apache\.{package}"):
        rows_at(spark, tmp_path)
    with pytest.raises(InvalidDataError, match=f"{package.title()} table"):
        rows_at(spark, tmp_path / "day=1")


def test_what_is_missing_is_named(spark, lake, tmp_path, monkeypatch):
    worlds.write(tmp_path / "a.parquet", clicks(0.5).to_pydict())
    with pytest.raises(ConfigError, match="no Delta table at"):
        rows_at(spark, tmp_path, format="delta")
    with pytest.raises(ConfigError, match="no connector for the format 'parkay'"):
        rows_at(spark, tmp_path, format="parkay")
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(ConfigError, match="pip install deltalake"):
        rows_at(spark, lake)
