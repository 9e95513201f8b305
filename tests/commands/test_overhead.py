"""How often each command reads the log, and how many Spark jobs it starts."""

import pytest

from crm_spark import evaluate, run, validate
from crm_spark.spark.concurrent_queries import run_in_background
from tests import worlds

ROWS = 2000


def jobs_of(spark, group, work):
    context = spark.sparkContext
    context.setJobGroup(group, "counted")
    try:
        work()
    finally:
        context.setLocalProperty("spark.jobGroup.id", None)
    context._jsc.sc().listenerBus().waitUntilEmpty()
    return len(context.statusTracker().getJobIdsForGroup(group))


# A look at the first few rows counts as a scan if its task happens to finish, so the limits allow for those.
# `evaluate` also counts the rows, which reads no column.
@pytest.mark.parametrize(
    ("command", "rows", "most_scans", "most_jobs"),
    [(validate, ROWS, 2, 4), (evaluate, 200_000, 2, 8), pytest.param(run, ROWS, 21 + 2, 50, marks=pytest.mark.slow)],
)
def test_a_command_stays_within_its_scans_and_jobs(spark, configure, command, rows, most_scans, most_jobs):
    settings = {"evaluate": {"policies": {"new": {"column": "p_new"}}}, "train": {"epochs": 1}}
    keys = {"id": "id", "features": ["age", "country"]} if command is run else {}
    log = worlds.shop(rows)
    del log["user"]  # a column of that name is audited for draws that stick, which takes a scan more
    config, read = configure(log, settings, **keys), spark.sparkContext.accumulator(0)

    def counted(batches):
        for batch in batches:
            read.add(len(batch))
            yield batch

    frame = spark.read.parquet(*config.logs.path)
    jobs = jobs_of(spark, command.__name__, lambda: command(config, frame.mapInArrow(counted, frame.schema)))
    assert 1 <= read.value / rows <= most_scans
    assert 1 <= jobs <= most_jobs


def test_a_query_on_the_side_is_in_its_callers_job_group(spark):
    def work():
        with run_in_background(spark, spark.range(3).collect) as rows:
            pass
        assert len(rows.result()) == 3

    assert jobs_of(spark, "on the side", work) == 1


def test_a_failure_cancels_the_query_on_the_side_and_is_the_error_that_is_raised(spark):
    endless = spark.range(1 << 60, numPartitions=1).where("xxhash64(id) = 7")
    with pytest.raises(KeyError), run_in_background(spark, endless.count) as side:
        raise KeyError
    assert "cancelled" in str(side.exception(0))
