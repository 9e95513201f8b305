"""A command reads one state of each source, or fails and says that it changed."""

import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake
from pytest import approx

from crm_spark import CrmSparkError, evaluate, run, train
from crm_spark.logs.sources.changes import with_checksum_check
from crm_spark.logs.table import Table
from crm_spark.stages.job import open_job
from tests import worlds
from tests.logs.sources.lakes import clicks, iceberg_table

pytestmark = pytest.mark.usefixtures("interpreted_sql")

LOGGER = {"evaluate": {"policies": {"flat": {"uniform": 2}}}}
CHANGED = "changed while the job was reading it.*Run again"


def at_stage(name, change):
    """Return an `on_progress` that makes a change once, as that stage starts."""
    waiting = [change]
    return lambda stage, share: stage.startswith(name) and waiting and waiting.pop()()


def mean_of(spark, config, change, data=None):
    result = evaluate(config, spark, data, on_progress=at_stage("Validating", change))
    return result.rows, result.policies["flat"].ips.value


def with_clicks_from(configure, **source):
    decisions = clicks(0).drop_columns("click").to_pydict()
    reward = {"column": "click", "missing": 0}
    return configure(decisions, LOGGER, id="id", reward=reward, feedback_table={"id": "id", **source})


@pytest.fixture
def catalog_table(spark, tmp_path):
    """Return a partitioned table of 40 clicks, and a way to write it again."""

    def write(mode="OVERWRITE", ids="range(40)"):
        spark.sql(f"INSERT {mode} {name} SELECT /*+ COALESCE(1) */ id, 1, id % 2 FROM {ids}")

    name = f"clicks_{abs(hash(tmp_path))}"
    spark.sql(f"CREATE TABLE {name} (id LONG, click INT, day LONG) USING parquet PARTITIONED BY (day)")
    write()
    yield name, write
    spark.sql(f"DROP TABLE {name}")


@pytest.mark.slow
def test_a_feedback_table_that_is_compacted_is_an_error_and_one_that_grows_is_not(spark, configure, catalog_table):
    name, write = catalog_table
    config = with_clicks_from(configure, table=name)
    with pytest.raises(CrmSparkError, match=f"{name} {CHANGED}"):
        mean_of(
            spark,
            config,
            lambda: spark.sql(f"INSERT OVERWRITE {name} PARTITION (day = 1) SELECT 2 * id + 1, 1 FROM range(20)"),
        )
    assert not (Path(config.output) / "evaluate.json").exists()
    assert mean_of(spark, config, lambda: write("INTO", "range(40, 60)")) == (100, approx(0.4))


def test_a_partition_that_leaves_the_catalog_but_keeps_its_files_is_an_error(spark, configure, catalog_table, tmp_path):
    name, _ = catalog_table
    worlds.write(tmp_path / "late" / "a.parquet", {"id": [50], "click": pa.array([1], pa.int32())})
    spark.sql(f"ALTER TABLE {name} ADD PARTITION (day = 2) LOCATION '{tmp_path / 'late'}'")
    (tmp_path / "empty").mkdir()
    moved = f"ALTER TABLE {name} PARTITION (day = 2) SET LOCATION '{tmp_path / 'empty'}'"
    with pytest.raises(CrmSparkError, match=CHANGED):
        mean_of(spark, with_clicks_from(configure, table=name), lambda: spark.sql(moved))


def test_a_view_and_a_dataframe_keep_the_rows_that_they_first_gave(spark, configure, catalog_table):
    name, write = catalog_table
    spark.sql(f"CREATE VIEW {name}_view AS SELECT id, id % 2 AS item, 0.5 AS p, INT(id < 10) AS click FROM {name}")
    config, kept = configure(None, LOGGER, table=f"{name}_view"), set(spark.sparkContext._jsc.getPersistentRDDs())
    for is_frame in (False, True):
        write()
        data = spark.table(f"{name}_view") if is_frame else None
        with open_job(config, spark, data, None) as job:
            job.log.frame.take(1)
            write(ids="range(10, 50)")
            assert tuple(job.log.frame.selectExpr("count(1)", "sum(outcome0)").first()) == (40, 10)
    assert set(spark.sparkContext._jsc.getPersistentRDDs()) <= kept
    with pytest.raises(CrmSparkError, match=CHANGED):
        mean_of(spark, config, write, spark.table(f"{name}_view"))


def test_without_checkpoints_a_checksum_notices_other_rows(spark, tmp_path):
    (path := tmp_path / "log.csv").write_text("1,,2\n3,4,5\n")
    table = with_checksum_check(Table(spark.read.csv(str(path)), {}), "The DataFrame")
    path.write_text("3,4,5\n1,,2\n")
    table.require_unchanged()
    path.write_text("3,4,5\n1,2,\n")
    with pytest.raises(CrmSparkError, match=CHANGED):
        table.require_unchanged()


@pytest.mark.parametrize("change", ["rewritten", "removed", "added"])
def test_a_plain_file_that_changes_is_an_error_and_a_new_one_waits(spark, configure, tmp_path, change):
    for name in "ab":
        pq.write_table(clicks(0.25), tmp_path / f"{name}.parquet")
    path, config = tmp_path / "b.parquet", configure(tmp_path, LOGGER)
    status = path.stat()

    def rewrite():
        pq.write_table(clicks(0.75), path)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    if change == "added":
        assert mean_of(spark, config, lambda: pq.write_table(clicks(1), tmp_path / "c.parquet")) == (200, approx(0.25))
        return
    with pytest.raises(CrmSparkError, match=r"1 of its 2 files, such as b\.parquet"):
        mean_of(spark, config, rewrite if change == "rewritten" else path.unlink)


def test_a_remote_file_that_changes_is_an_error(spark, configure, tmp_path):
    spark.sparkContext._jsc.hadoopConfiguration().set("fs.viewfs.mounttable.logs.link./all", tmp_path.as_uri())
    pq.write_table(clicks(0.25), tmp_path / "a.parquet")
    with open_job(configure("viewfs://logs/all"), spark, None, None) as job:
        assert job.log.frame.count() == 100
        pq.write_table(clicks(0.25), tmp_path / "b.parquet")
        job.require_unchanged()
        pq.write_table(clicks(0.25, 90), tmp_path / "a.parquet")
        with pytest.raises(CrmSparkError, match=CHANGED):
            job.require_unchanged()


def test_delta_and_iceberg_tables_are_read_at_the_version_that_the_job_found(spark, configure, tmp_path):
    decisions = clicks(0).drop_columns("click")
    table, root = iceberg_table(tmp_path, decisions.schema)
    table.append(decisions)
    snapshot = table.current_snapshot().snapshot_id
    for first in (0, 20):
        write_deltalake(tmp_path / "clicks", clicks(1, 20, first).select(["id", "click"]), mode="append")

    def change():
        table.delete("id < 50")
        DeltaTable(tmp_path / "clicks").optimize.compact()
        DeltaTable(tmp_path / "clicks").delete("id < 10")

    feedback = {"id": "id", "path": str(tmp_path / "clicks")}
    config = configure(root, LOGGER, id="id", reward={"column": "click", "missing": 0}, feedback_table=feedback)
    result = evaluate(config, spark, on_progress=at_stage("Validating", change))
    assert (result.rows, result.policies["flat"].ips.value) == (100, approx(0.4))
    assert result.source == f"{root} (iceberg snapshot {snapshot}; feedback_table: delta version 1)"


def test_each_window_of_one_command_is_of_the_same_version(spark, configure, tmp_path):
    write_deltalake(tmp_path, clicks(0.25, at=86400))
    with open_job(configure(tmp_path, time="at"), spark, None, None) as job:
        assert job.log.frame.count() == 100
        write_deltalake(tmp_path, clicks(0.25, 10, at=86400), mode="overwrite")
        assert job.log.frame.where("time < 2 * 86400").count() == 100


@pytest.mark.slow
def test_a_model_and_its_decision_name_the_version_and_a_change_leaves_no_checkpoint(spark, configure, tmp_path):
    write_deltalake(tmp_path, pa.table(worlds.bits(2000)))
    quick = {"train": {"epochs": 1, "objectives": ["banditnet"], "translations": [0.5], "learners": ["network"]}}
    config = configure(tmp_path, quick, features=["bit"])
    [file] = tmp_path.glob("*.parquet")
    with pytest.raises(CrmSparkError, match=CHANGED):
        train(config, spark, on_progress=at_stage("Scoring the sweep", file.touch))
    assert not list(Path(config.output).glob("checkpoints/**/*.*"))
    result = run(config, spark)
    assert (result.reused, result.source) == (False, f"{tmp_path} (delta version 0)")
    assert f'"source": "{result.source}"' in Path(result.decision).read_text()
