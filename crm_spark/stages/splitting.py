"""Choosing how a log is split: forward in time where it has the days for that, and otherwise by a hash."""

from dataclasses import dataclass

from pyspark.sql import functions as F

from crm_spark.config.schema import Split
from crm_spark.estimation.days import DAY_SECONDS
from crm_spark.logs.checks.fresh_draws import has_fresh_draws
from crm_spark.logs.freezes import EARLIER_SHARES, earlier_freezes, last_freeze
from crm_spark.logs.log import Log
from crm_spark.logs.split import split_at_time, split_by_hash, split_by_shares_of_time
from crm_spark.results import SplitRule

from .job import Job
from .mature_days import mature_days


@dataclass(frozen=True)
class Splits:
    """The rule that splits a log for the model, and those for any earlier fits of its recipe, the earliest first."""

    last: SplitRule
    earlier: tuple[SplitRule, ...] = ()
    frozen_at: float | None = None  # under `advance`: the rows that will judge the model are those yet to come


def choose_splits(job: Job, log: Log, settings: Split, frozen_at: float | None = None) -> Splits:
    """Return the splits of a valid log. With `frozen_at`, the model reads the rows before that time.

    A unit that keeps one draw must stay in one fold, so then the log is split by hash unless the config says otherwise.
    """
    by = settings.by if frozen_at is None else "auto"
    may_go_forward = by != "hash" and log.settings.time and has_fresh_draws(log)
    splits = _forward_splits(job, log, settings, frozen_at) if may_go_forward else None
    if splits:
        return splits
    if by == "time":
        return Splits(split_by_shares_of_time(log, settings, keeps_units_whole=not has_fresh_draws(log)))

    last = split_by_hash(log, settings)
    if frozen_at is not None:  # a trial's evidence is of later days only
        return Splits(last, frozen_at=frozen_at)
    shares = [share for share in EARLIER_SHARES if share < last.gate_from]
    earlier = ({"select_from": share * last.select_from / last.gate_from, "gate_from": share} for share in shares)
    return Splits(last, tuple(last.model_copy(update=update) for update in earlier))


def _forward_splits(job: Job, log: Log, settings: Split, frozen_at: float | None) -> Splits | None:
    """Return splits that are whole weeks apart, or None if the log is too short to spare a week."""
    days = log.frame.groupBy(F.floor(F.col("time") / DAY_SECONDS)).count().collect()
    rows_by_day = {row[0]: row[1] for row in days}
    end = round((mature_days(job).until if frozen_at is None else frozen_at) / DAY_SECONDS)
    last = last_freeze(rows_by_day, end, settings.gate) if frozen_at is None else end
    if last is None:
        return None
    earlier = earlier_freezes(rows_by_day, end, last)
    *earlier_rules, last_rule = (split_at_time(log, settings, day * DAY_SECONDS) for day in (*earlier, last))
    return Splits(last_rule, tuple(earlier_rules), frozen_at)
