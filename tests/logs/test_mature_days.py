"""Whole, mature days and the outcomes' own times, through Spark."""

import numpy as np
import pandas as pd
import pytest

from crm_spark import InvalidDataError, load_config
from crm_spark.logs.late_feedback import late_feedback_findings
from crm_spark.stages.job import open_job
from crm_spark.stages.mature_days import mature_days, record_feedback_totals

pytestmark = pytest.mark.usefixtures("interpreted_sql")

DAY = 86400
FIRST_DAY = 20_000


def decisions(days, rows=240):
    """Return rows spread evenly over the days. Half of each action's sell: a hat at once, a mug after three days."""
    index = np.arange(days * rows)
    log = pd.DataFrame({"id": index, "item": np.where(index % 2, "mug", "hat"), "p": 0.5})
    log["at"] = FIRST_DAY * DAY + index * DAY // rows
    log["sold_at"] = (log["at"] + 3 * DAY * (index % 2)).where(index % 4 < 2)
    return log


def as_of_its_end(log):
    return log.assign(click=(log["sold_at"] <= log["at"].max()) * 1)


def days_and_checks(spark, config, record=False):
    with open_job(config, spark, None, None) as job:
        found = mature_days(job)
        if record:
            record_feedback_totals(job)
    return found.until / DAY - FIRST_DAY, [finding.check for finding in found.findings]


@pytest.mark.slow
def test_a_late_action_blocks_one_reading_and_is_measured_by_the_next(spark, configure, tmp_path):
    path = tmp_path / "log.parquet"
    config = configure(path, time="at")
    as_of_its_end(decisions(10)).to_parquet(path)
    assert days_and_checks(spark, config, record=True) == (10, ["late_feedback"])
    as_of_its_end(decisions(11)).to_parquet(path)
    for _ in range(2):
        assert days_and_checks(spark, config, record=True) == (8, ["feedback_delay", "immature_days"])
    # The days before `until` are as old as the whole table shows them to be.
    assert days_and_checks(spark, load_config(config, {"logs": {"until": "2024-10-11"}})) == (7, [])


def test_a_day_that_a_window_cuts_does_not_count(spark, configure, tmp_path):
    as_of_its_end(decisions(8)).to_parquet(tmp_path / "log.parquet")
    config = configure(tmp_path / "log.parquet", time="at", maturity="73h")
    assert days_and_checks(spark, config) == (4, ["immature_days"])


def test_a_loss_that_rests_at_its_top_is_seen_to_stall(spark, configure, tmp_path):
    log = decisions(6)
    log["miss"] = 1 - ((log["id"] % 4 == 0) & (log["id"] < 5 * 240))
    log.to_parquet(tmp_path / "log.parquet")
    config = configure(tmp_path / "log.parquet", time="at", reward=None, loss="miss")
    with open_job(config, spark, None, None) as job:
        (finding,) = late_feedback_findings(job.log)
    assert finding.check == "late_feedback" and "from 2024-10-09" in finding.message


def read_with_orders(spark, configure, folder, log, orders, **logs):
    """Return the days that reading keeps, their sales by action, and the notes."""
    log.drop(columns="sold_at").to_parquet(folder / "log.parquet")
    orders[["id", "sold_at"]].assign(click=1).to_parquet(folder / "orders.parquet")
    table = {"path": str(folder / "orders.parquet"), "id": "id", "time": "sold_at"}
    config = configure(folder / "log.parquet", id="id", time="at", reward={"missing": 0}, feedback_table=table, **logs)
    with open_job(config, spark, None, None) as job:
        rows = job.log.frame.select("action", "feedback").toPandas()
        notes = {note.check for note in job.log.table.notes}
    return round(len(rows) / 240, 1), rows.groupby("action")["feedback"].mean().round(2).to_dict(), notes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("feed_days", "logs", "days", "mugs", "note"),
    [
        (12, {}, 9, 0.5, "feedback_delay"),
        (9, {}, 6, 0.5, "feedback_delay"),  # a stalled feed
        (9, {"maturity": "1d"}, 8, 0, "feedback_after_window"),
        (4, {}, 4, 0.12, "late_feedback"),  # too short to show the delay's end
    ],
)
def test_outcomes_own_times_say_which_rows_are_mature(spark, configure, tmp_path, feed_days, logs, days, mugs, note):
    log = decisions(12)
    orders = log[log["sold_at"] < (FIRST_DAY + feed_days) * DAY]
    found = read_with_orders(spark, configure, tmp_path, log, orders, **logs)
    assert found == (days, {"hat": 0.5, "mug": pytest.approx(mugs, abs=0.011)}, {note, "immature_rows"})


def test_an_outcome_needs_its_time(spark, configure, tmp_path):
    log = decisions(1)
    with pytest.raises(InvalidDataError, match="120 rows of feedback have no usable time"):
        read_with_orders(spark, configure, tmp_path, log, log)
