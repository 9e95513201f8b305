"""Checks for values that are each valid, but that together would give a wrong number."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pyspark.sql import Column
from pyspark.sql import functions as F

from crm_spark.estimation.outliers import differs_from_usual
from crm_spark.estimation.plan import Outcome
from crm_spark.findings import Finding, info, invalid, warning

from ..log import Log
from ..sources.inventory import example_files
from ..table import FILE

# Rewards are measured from the worst end of their range, and doubles then keep 16 figures less this ratio's.
MOST_DISTANCE_PER_SPREAD = 1e9
# Beyond this, a scaled reward's square underflows.
MOST_SPAN_PER_SPREAD = 1e100
# The range of days that are written as yyyyMMdd.
FIRST_DAY_AS_DIGITS = 19700101
LAST_DAY_AS_DIGITS = 21001231
# The years 2000 to 2099, in the days by which spreadsheets count.
FIRST_SERIAL_DAY = 36526
LAST_SERIAL_DAY = 73050
SERIAL_DAY_OF_1970 = 25569


def extreme_measures(log: Log) -> dict[str, Column]:
    """Return the aggregates for the least and the largest of each outcome, the time, and the uncapped feedback."""
    names = [f"outcome{index}" for index in range(len(log.outcomes))]
    measures = {}
    for name in (*names, *log.roles_among("time"), "feedback"):
        measures[f"min_{name}"] = F.min(name)
        measures[f"max_{name}"] = F.max(name)
    return measures


def consistency_findings(log: Log, measures: Mapping[str, Any]) -> Iterator[Finding]:
    """Yield findings on ranges that are too wide, files without feedback, capped feedback, and days read as seconds.

    `measures` holds the values of `extreme_measures`.
    """
    for index, outcome in enumerate(log.outcomes):
        yield from _precision_findings(outcome, measures[f"min_outcome{index}"], measures[f"max_outcome{index}"])
        if log.fills[index] is not None and log.table.is_text and (log.table.files or 0) > 1:
            yield from _files_without(log, log.declared[index].name)

    settings = log.settings
    reward = settings.reward
    if reward and reward.cap is not None and measures["max_feedback"] > reward.cap:
        message = f"Values of {reward.column!r} up to {measures['max_feedback']:g} count as {reward.cap:g}."
        yield info("feedback_capped", message, "Every estimate and the verdict are about the capped value.")
    if settings.time and not settings.time_format:
        latest = measures["max_time"]
        if FIRST_DAY_AS_DIGITS <= measures["min_time"] <= latest <= LAST_DAY_AS_DIGITS:
            message = f"{settings.time!r} holds numbers like {latest:.0f}, which look like days and not seconds."
            yield invalid("time_format", message, "Set logs.time_format: yyyyMMdd.", 1)
        elif FIRST_SERIAL_DAY <= measures["min_time"] <= latest <= LAST_SERIAL_DAY and settings.time_unit == "s":
            message = f"{settings.time!r} holds numbers like {latest:.0f}, which look like a spreadsheet's days."
            seconds = f"(`{settings.time}` - {SERIAL_DAY_OF_1970}) * 86400.0"
            remedy = f"Save them as dates, or set logs.columns: {{seconds: {seconds!r}}} and logs.time: seconds."
            yield invalid("time_format", message, remedy, 1)


def _precision_findings(outcome: Outcome, least: float, most: float) -> Iterator[Finding]:
    """Yield an error if the outcome's values are too close together for doubles to resolve in its declared range."""
    spread = most - least or abs(most)
    distance = max(abs(least - outcome.worst), abs(most - outcome.worst))
    if spread and (distance > MOST_DISTANCE_PER_SPREAD * spread or outcome.span > MOST_SPAN_PER_SPREAD * spread):
        message = (
            f"{outcome.name!r} goes from {least:.17g} to {most:.17g}, which double precision would lose in its "
            f"declared range of [{outcome.low:g}, {outcome.high:g}]."
        )
        yield invalid("range_precision", message, "Narrow the range to the values that are really possible.", 1)


def _files_without(log: Log, name: str) -> Iterator[Finding]:
    """Yield a warning if some files have no value in this column, and too many rows for that to be chance.

    A JSON file has no header to show that it lacks a column.
    """
    if FILE not in log.frame.columns:
        return
    counts = F.count(F.lit(1)).alias("rows"), F.count(log.table.column(name)).alias("known")
    files = log.frame.groupBy(FILE).agg(*counts).collect()
    usual = sum(file.known for file in files) / (sum(file.rows for file in files if file.known) or 1)
    lacking = [file[FILE] for file in files if not file.known and differs_from_usual(file.rows, 0, usual, len(files))]
    if lacking:
        message = f"{len(lacking):,} of the files have no {name!r} in any row, so `missing` fills all of them."
        remedy = "Join their feedback. If they really have none, write that value in their rows."
        yield warning("file_without_feedback", message, remedy, len(lacking), example_files(lacking))


def spelling_findings(actions: Iterable[str]) -> list[Finding]:
    """Return a warning if some actions' ids differ only in case, spaces or Unicode form."""
    alike = defaultdict(list)
    for action in actions:
        alike[" ".join(unicodedata.normalize("NFKC", action).casefold().split())].append(action)
    groups = [sorted(group) for group in alike.values() if len(group) > 1]
    if not groups:
        return []
    message = "Some actions differ only in case, spaces or the coding of an accent, and count as different actions."
    examples = [" and ".join(ascii(action[:80]) for action in group[:5]) for group in sorted(groups)[:5]]
    return [
        warning("action_spellings", message, "If they are one action, give it one spelling.", len(groups), examples)
    ]
