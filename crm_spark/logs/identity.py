"""Recognising rows again: by hashes, of which a few hundred are stored."""

from collections.abc import Sequence

from pyspark.sql import Column
from pyspark.sql import functions as F

from .checks.scan import RowCheck
from .roles import Log
from .sources.files import file_position
from .split import in_fold
from .table import POSITION

SEEN_ROWS = 1000
GATE_SKETCH_ROWS = 64


def _content(log: Log, columns: Sequence[str] = ()) -> Column:
    keys = log.roles_among("id", "unit", "time")
    return F.xxhash64(*keys, "action", "log_propensity", "outcome0", *map(log.table.alias, columns))


def seen_rows(log: Log, rows: int, columns: Sequence[str]) -> tuple[int, ...]:
    """A sample of the train and select folds. It is empty where rows repeat, since new ones would match by chance."""
    hashed = log.frame.select(_content(log, columns).alias("hash"), "fold")
    sample = hashed.where(F.pmod("hash", F.lit(rows)) < SEEN_ROWS).groupBy("hash")
    found = sample.agg(F.count("fold").alias("rows"), F.min("fold").alias("fold")).collect()
    if any(row.rows > 1 for row in found) and not (log.settings.id or log.settings.time):
        return ()
    return tuple(sorted(row.hash for row in found if row.fold != "gate"))


def in_sample_check(log: Log, seen: Sequence[int], columns: Sequence[str], uri: str, remedy: str) -> RowCheck:
    is_seen = F.expr("false") if not seen else _content(log, columns).isin(*seen)
    problem = f"have the content of a row in the sample that {uri} keeps of its training rows"
    return RowCheck(
        "in_sample", is_seen, F.col("action"), problem, f"Estimates on them are too good. {remedy}", "warning", uri
    )


def gate_sketch(log: Log) -> list[str]:
    """The gate fold's smallest hashes. Two folds that share many rows share some of these."""
    place = file_position() if POSITION in log.frame.columns else []
    hashes = in_fold(log, "gate").frame.select(F.xxhash64(_content(log), *place).alias("hash")).distinct()
    return [f"{row.hash % (1 << 40):x}" for row in hashes.orderBy("hash").limit(GATE_SKETCH_ROWS).collect()]
