import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake
from pytest import approx

from crm_spark import evaluate, load_config
from tests import worlds
from tests.logs.sources.lakes import clicks, delete_by_vector

pytestmark = pytest.mark.slow

SETTINGS = {"evaluate": {"policies": {"mine": {"column": "p_new"}}, "segments": ["country"], "partitions": "day"}}


def write_day(folder, day, rows=100, **columns):
    return worlds.write(folder / f"day={day}" / "part.parquet", worlds.shop(rows, seed=day) | columns)


def figures(value):
    if isinstance(value, dict | list | tuple):
        return [leaf for part in (value.values() if isinstance(value, dict) else value) for leaf in figures(part)]
    return [value] if isinstance(value, int | float) else []


def assert_same(found, expected):
    ours, theirs = (figures(one.model_dump(include={"rows", "policies", "segments"})) for one in (found, expected))
    assert ours == approx(theirs, rel=1e-9, abs=1e-12)


def full_scan(spark, config, **logs):
    return evaluate(load_config(config, {"evaluate": {"partitions": None, "smoothing": 0.001}, "logs": logs}), spark)


def test_a_nightly_job_reads_only_what_changed_and_counts_nothing_twice(spark, configure, tmp_path):
    old_files = [write_day(tmp_path, day) for day in range(1, 31)]
    config = configure(tmp_path, SETTINGS)
    assert evaluate(config, spark).rows_scanned == 3000
    write_day(tmp_path, 31)
    expected = full_scan(spark, config)

    # Unreadable, under their old sizes and times. Spark opens the first file for the schema.
    originals = {path: (path.read_bytes(), path.stat()) for path in old_files[1:]}

    def rewrite(content_of):
        for path, (content, stat) in originals.items():
            path.write_bytes(content_of(content))
            os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))

    rewrite(lambda content: bytes(len(content)))
    nightly, again = evaluate(config, spark), evaluate(config, spark)
    assert (nightly.rows, nightly.rows_scanned, again.rows_scanned) == (3100, 100, 0)
    assert_same(nightly, expected)
    assert_same(again, expected)

    rewrite(lambda content: content)
    write_day(tmp_path, 12, rows=150)
    shutil.rmtree(tmp_path / "day=13")
    window = evaluate(load_config(config, {"evaluate": {"partitions": {"first": 9, "last": 20}}}), spark)
    assert (window.rows, window.rows_scanned) == (1150, 150)
    assert_same(window, full_scan(spark, config, where="day between 9 and 20"))


def test_other_settings_and_heavier_rows_do_not_merge_with_stored_statistics(spark, configure, tmp_path):
    write_day(tmp_path, 1, kept=np.full(100, 2.0))
    config = configure(tmp_path, SETTINGS, weight="kept")
    evaluate(config, spark)
    assert evaluate(load_config(config, {"evaluate": {"clip": 2}}), spark).rows_scanned == 100
    write_day(tmp_path, 2, kept=np.full(100, 5.0))
    heavier = evaluate(config, spark)
    assert (heavier.rows_scanned, heavier.policies["mine"].unit_cap) == (200, 5)


def test_units_that_may_span_partitions_force_a_full_scan(spark, configure, tmp_path):
    for day in (1, 2):
        write_day(tmp_path, day)
    result = evaluate(configure(tmp_path, SETTINGS, unit="user"), spark)
    assert "full_scan" in [finding.check for finding in result.findings]
    assert result.policies["mine"].units == len({*worlds.shop(100, 1)["user"], *worlds.shop(100, 2)["user"]})


def test_the_audit_covers_exactly_the_days_in_the_window(spark, configure, tmp_path):
    # Pens are logged at 0.15 but drawn at 0.2, which one day's rows cannot show.
    for day in range(1, 9):
        honest = worlds.shop(1000, seed=day)["p"]
        write_day(tmp_path, day, 1000, p=np.where(honest == 0.2, 0.15, honest))
    config = configure(tmp_path, SETTINGS)

    def is_flagged(**window):
        result = evaluate(load_config(config, {"evaluate": {"partitions": window}}), spark)
        return "propensity_audit" in [finding.check for finding in result.findings]

    assert (is_flagged(), is_flagged(last=1)) == (True, False)


def test_a_guardrails_fill_and_a_store_that_was_cut_short_each_cause_a_rescan(spark, configure, tmp_path):
    log = worlds.bits(4000)
    log |= {
        "p_new": np.where(log["click"], 0.99, 0.01),
        "country": log["bit"],
        "spam": pa.array(log["bit"] * 0, mask=log["click"] == 1),
    }
    worlds.write(tmp_path / "day=1/part.parquet", log)
    config = configure(tmp_path, SETTINGS)

    def judged(missing, margin=0.1):
        guardrail = {"column": "spam", "kind": "loss", "margin": margin, "missing": missing}
        result = evaluate(load_config(config, {"gate": {"guardrails": [guardrail]}}), spark)
        return result.rows_scanned, result.policies["mine"].verdict

    assert [judged(0), judged(0, margin=0.2), judged(1)] == [(4000, "promote"), (0, "promote"), (4000, "reject")]
    for path in Path(config.output).glob("statistics/partitions/*"):
        path.write_bytes(path.read_bytes()[:-100])
    assert judged(0) == (4000, "promote")


FLAT = {"evaluate": {"policies": {"flat": {"uniform": 2}}, "partitions": "day"}}


def test_stored_statistics_follow_a_delta_tables_log(spark, configure, tmp_path):
    days = pa.concat_tables([clicks(0.5, first=100 * day, day=day) for day in (1, 2, 3)])
    write_deltalake(tmp_path, days, partition_by=["day"], configuration={"delta.enableDeletionVectors": "true"})
    config = configure(tmp_path, FLAT)

    def counted():
        result = evaluate(config, spark)
        return result.rows, result.rows_scanned, result.rows * result.policies["flat"].ips.value

    assert counted() == (300, 300, approx(150))
    delete_by_vector(tmp_path, {"day": "1"}, list(range(20)))  # which leaves the file as it was
    assert counted() == (280, 80, approx(130))
    DeltaTable(tmp_path).delete("id >= 290")
    assert counted() == (170, 90, approx(80))


def test_a_catalog_table_is_scanned_in_part_unless_its_files_cannot_be_listed(spark, configure, tmp_path):
    rows = spark.read.parquet(str(worlds.write(tmp_path / "day.parquet", clicks(0.25, day=1).to_pydict())))
    rows.write.partitionBy("day").saveAsTable("nightly")
    spark.sql("CREATE VIEW nightly_view AS SELECT * FROM nightly")
    config = configure(None, FLAT, table="nightly")
    assert [evaluate(config, spark).rows_scanned for _ in range(2)] == [100, 0]
    result = evaluate(load_config(config, {"logs": {"table": "nightly_view"}}), spark)
    assert (result.rows_scanned, result.policies["flat"].ips.value) == (100, approx(0.25))
    assert "cannot be listed" in next(one.message for one in result.findings if one.check == "full_scan")


def test_a_split_that_changed_between_stored_partitions_is_found(spark, configure, tmp_path):
    rng = np.random.default_rng(0)
    config = configure(tmp_path, {"evaluate": {"policies": {"flat": {"uniform": 2}}, "partitions": "day"}})
    for day, share in enumerate((0.25, 0.75)):
        worlds.write(tmp_path / f"day={day}/part.parquet", worlds.bits(1000) | {"item": 1 * (rng.random(1000) < share)})
    assert "propensity_audit" in [finding.check for finding in evaluate(config, spark).findings]
