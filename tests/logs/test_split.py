from collections import Counter

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from crm_spark import ConfigError
from crm_spark.logs.split import with_folds
from crm_spark.spark.session import sql_settings
from crm_spark.stages.job import open_job
from crm_spark.stages.splitting import choose_splits
from tests import worlds

LOG = worlds.shop(3000)


def folds(spark, config, data=None):
    with open_job(config, spark, data, None) as job:
        log = job.splittable_log
        frame = with_folds(log, choose_splits(job, log, config.split).last).frame
        return {int(key): fold for key, fold in frame.select(log.table.alias("id"), "fold").collect()}


def shares(found):
    return {fold: count / len(found) for fold, count in Counter(found.values()).items()}


def test_folds_follow_the_key_alone(spark, configure):
    config = configure(LOG, id="id")
    first = folds(spark, config)
    changed = LOG | {
        "id": LOG["id"].astype(float),
        "click": 1 - LOG["click"],
        "item": LOG["item"][::-1],
        "p": LOG["p"] / 2,
    }
    assert folds(spark, configure(changed, {"seed": 5}, id="id")) == first
    assert folds(spark, config, spark.read.parquet(*config.logs.path).repartition(7)) == first
    assert shares(first) == approx({"train": 0.7, "select": 0.15, "gate": 0.15}, abs=0.025)


def test_a_units_rows_share_a_fold(spark, configure):
    found = folds(spark, configure(LOG, id="id", unit="user"))
    assert len({(LOG["user"][row], fold) for row, fold in found.items()}) == len(set(LOG["user"]))


def test_without_a_key_a_files_rows_keep_their_folds_however_it_is_cut(spark, configure, tmp_path):
    pd.DataFrame({name: LOG[name] for name in ("id", "item", "p", "click")}).to_csv(tmp_path / "log.csv", index=False)
    whole = folds(spark, configure(tmp_path / "log.csv"))
    with sql_settings(spark, {"spark.sql.files.maxPartitionBytes": "9000"}):
        assert folds(spark, configure(tmp_path / "log.csv")) == whole
    assert shares(whole)["train"] == approx(0.7, abs=0.025)


def test_a_dataframe_without_a_key_is_refused(spark, configure):
    config = configure(LOG)
    with pytest.raises(ConfigError, match=r"Set logs\.id"):
        folds(spark, config, spark.read.parquet(*config.logs.path))


def test_a_split_by_time_puts_the_latest_rows_in_the_gate(spark, configure):
    log = LOG | {"at": np.datetime64("2026-12-01T00:00:00", "us") + LOG["id"] * np.timedelta64(1, "m")}
    found = folds(spark, configure(log, {"split": {"by": "time"}}, time="at"))
    assert [found[row] == "gate" for row in range(3000)] == [False] * 2550 + [True] * 450
    assert shares(found)["select"] == approx(0.15, abs=0.025)


def test_without_a_key_rows_keep_their_folds_under_any_name_with_other_feedback_and_beside_new_rows(
    spark, configure, tmp_path
):
    def written(folder, files):
        for name, (start, end) in files.items():
            columns = LOG | {"click": 1 - LOG["click"]} if folder == "later" else LOG
            worlds.write(tmp_path / folder / name, {key: values[start:end] for key, values in columns.items()})
        return folds(spark, configure(tmp_path / folder, features=["age"]))

    first = written("first", {"a.parquet": (0, 1000), "b.parquet": (1000, 2000)})
    later = written("later", {"z.parquet": (0, 1000), "y.parquet": (1000, 2500), "a.parquet": (2500, 3000)})
    assert first.items() <= later.items()
    assert np.mean([first[row] == first[row + 1000] for row in range(1000)]) < 0.6
