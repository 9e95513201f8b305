"""Train, select and gate folds. A row's fold depends on what identifies it, never on its outcome."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

from pyspark.sql import Column, Window
from pyspark.sql import functions as F

from crm_spark.config.schema import Split
from crm_spark.errors import ConfigError
from crm_spark.estimation.bounds.betting import bucket_of
from crm_spark.results import FOLDS, SplitRule

from .checks.audit_sums import unit_weights
from .derived import own_columns_behind
from .log import Log
from .table import FILE, POSITION, normalised_name
from .values import type_neutral_hash

BUCKETS = 1 << 30
TIME_BINS = 4096
HEAD_ROWS = 64
# What a stored split rule calls its key, where rows have no id or unit. Models of release 0.1.0 have the second.
BY_PLACE = "position in the file"
BY_FILE_NAME = "file and position"


@dataclass(frozen=True)
class FoldSize:
    """A fold's numbers of rows and units, and the total weight of its heaviest unit."""

    rows: int = 0
    units: int = 0
    largest_unit: float = 0.0


def with_position_keys(log: Log, columns: Sequence[str]) -> Log:
    """Return the log with `place`, a key for rows that have no id or unit but do have a position in a file.

    It is a hash of that position, and of `columns` in the file's first rows. So a file keeps its folds when it is
    renamed, copied or appended to, and when its feedback is filled in.
    """
    if POSITION not in log.frame.columns or log.roles_among("id", "unit"):
        return log
    columns = own_columns_behind(log.table, columns)
    if log.placed_by == tuple(columns):
        return log
    whole = log.table.whole
    values = [type_neutral_hash(log.table.column(name), log.table.type_of(name), log.table.decimal) for name in columns]
    heads = whole.where(F.col(POSITION) < HEAD_ROWS).groupBy(FILE).agg(F.bit_xor(F.xxhash64(POSITION, *values)))
    alike = Counter[int]()  # files that begin alike are told apart by the order of their names
    keys = []
    for file, head in sorted(heads.collect()):
        alike[head] += 1
        keys.append({FILE: file, "head": f"{head} {alike[head]}"})
    listed = F.from_json(F.lit(json.dumps(keys)), f"array<struct<{FILE}:string,head:string>>")
    frame = log.frame.join(F.broadcast(whole.sparkSession.range(1).select(F.inline(listed))), FILE, "left")
    return replace(
        log, frame=frame.withColumn("place", F.xxhash64("head", POSITION)).drop("head"), placed_by=tuple(columns)
    )


def key_name(log: Log) -> str:
    """Return in words what a split by hash draws on, or raise `ConfigError` if nothing identifies the rows."""
    if name := log.settings.unit or log.settings.id:
        return f"column {normalised_name(name)}"
    if POSITION in log.frame.columns:
        return BY_PLACE
    raise ConfigError(
        "The rows cannot be split into stable folds: they have no file position, and no id. Set logs.id to a column "
        "that is unique for each row, or logs.unit to the user or visit."
    )


def key_fraction(log: Log, salt: str, by_file_name: bool = False) -> Column:
    """Return a pseudo-random number in [0, 1) for each unit, or else each row, the same under any partitioning."""
    if not has_key(log):
        key_name(log)  # it raises if nothing identifies the rows
    if by_file_name:
        key = [F.substring_index(FILE, "/", -1), F.col(POSITION)]
    elif roles := log.roles_among("unit", "id"):
        key = [F.col(roles[0])]
    else:
        key = [F.col("place")]
    return F.pmod(F.xxhash64(F.lit(salt), *key), F.lit(BUCKETS)) / BUCKETS


def has_key(log: Log) -> bool:
    """Return whether the rows have a unit, an id or a `place`, as `key_fraction` needs."""
    return bool(log.roles_among("unit", "id")) or "place" in log.frame.columns


def betting_bucket(log: Log) -> Column:
    """Return each unit's bucket, which sets the order in which the betting bounds bet on the units."""
    return cast(Column, bucket_of(F, key_fraction(log, "bucket")))


def with_row_keys(log: Log) -> Log:
    """Return the log with a key for each row to order bets by, which unlike a fold's need not last beyond this job."""
    if has_key(log):
        return log
    # A text file's positions would cost a sort.
    if POSITION not in log.frame.columns or log.table.is_text:
        key = [F.monotonically_increasing_id()]
    elif log.table.files == 1:
        key = [F.col(POSITION)]
    else:
        key = [F.col(FILE), F.col(POSITION)]
    return replace(log, frame=log.frame.withColumn("place", F.xxhash64(*key)))


def split_by_hash(log: Log, settings: Split) -> SplitRule:
    """Return the rule that puts each row in a fold by two thresholds on a hash of its key."""
    gate_from = 1 - settings.gate
    return SplitRule(
        by="hash",
        key=key_name(log),
        seed=settings.seed,
        select_from=gate_from - settings.select,
        gate_from=gate_from,
        columns=log.placed_by or (),
    )


def split_at_time(log: Log, settings: Split, gate_from: float) -> SplitRule:
    """Return the rule that gives the gate every row from this time on, and deals the earlier ones by a hash."""
    return SplitRule(
        by="time",
        key=_time_key(log.without_units()),
        seed=settings.seed,
        select_from=gate_from,
        gate_from=gate_from,
        select_share=settings.select / (1 - settings.gate),
    )


def split_by_shares_of_time(log: Log, settings: Split, keeps_units_whole: bool) -> SplitRule:
    """Return the rule whose times give the folds most nearly their shares of the rows, and leave none empty.

    With `keeps_units_whole`, a unit's rows all have the time of its first.
    """
    starts = _time_bins(log if keeps_units_whole else log.without_units())
    if len(starts) < 3:
        raise ConfigError("`split.by: time` needs rows (and units' first rows) at three different times or more.")

    def nearest(share: float, options: list[tuple[float, float]]) -> float:
        _, time = min(options, key=lambda option: abs(option[0] - share))
        return time

    gate_from = nearest(1 - settings.gate, starts[2:])
    if not keeps_units_whole:
        return split_at_time(log, settings, gate_from)
    before_gate = [(share, time) for share, time in starts[1:] if time < gate_from]
    select_from = nearest(1 - settings.gate - settings.select, before_gate)
    return SplitRule(by="time", key=_time_key(log), seed=0, select_from=select_from, gate_from=gate_from)


def _time_bins(log: Log) -> list[tuple[float, float]]:
    """Return for each bin of time that has rows, in order, the share of the rows before it and its first time."""
    # Exact counts in fixed bins: an approximate quantile would depend on the partitioning.
    times = log.frame.select(_first_time(log).alias("time"))
    first, last = times.agg(F.min("time"), F.max("time")).collect()[0]
    step = (last - first) / TIME_BINS or 1.0
    counts = times.groupBy(F.floor((F.col("time") - first) / step).alias("bin")).agg(F.count("time"), F.min("time"))
    bins = sorted((start, rows) for _, rows, start in counts.collect())
    total = sum(rows for _, rows in bins)
    before = 0
    starts = []
    for start, rows in bins:
        starts.append((before / total, start))
        before += rows
    return starts


def _time_key(log: Log) -> str:
    return " by ".join(normalised_name(name) for name in (log.settings.time, log.settings.unit) if name)


def _first_time(log: Log) -> Column:
    """Return the time of the first row of each row's unit, so that a unit stays in one fold."""
    return F.min("time").over(Window.partitionBy("unit")) if log.settings.unit else F.col("time")


def _key_under(log: Log, rule: SplitRule) -> str:
    """Return in words what a rule of this kind would draw on in this log."""
    return key_name(log) if rule.by == "hash" else _time_key(log.without_units() if rule.is_forward else log)


def has_key_of(log: Log, rule: SplitRule) -> bool:
    """Return whether the log has the key that a stored rule draws on."""
    key = _key_under(log, rule)
    return key == rule.key or (key, rule.key) == (BY_PLACE, BY_FILE_NAME)


def with_folds(log: Log, rule: SplitRule) -> Log:
    """Return the log with the column `fold`. Raise `ConfigError` if a stored model's rule draws on another key."""
    if not has_key_of(log, rule):
        key = _key_under(log, rule)
        raise ConfigError(
            f"The model's folds were drawn by {rule.key}, but this config would draw them by {key or 'nothing'}, so "
            "its training rows could reach the gate. Use the same logs.unit, logs.id and logs.time as in training."
        )
    if rule.key == BY_PLACE:
        log = with_position_keys(log, rule.columns)
    return replace(log, frame=log.frame.withColumn("fold", fold_column(log, rule)))


def fold_column(log: Log, rule: SplitRule) -> Column:
    """Return each row's fold under a rule whose key the log has."""
    salt = f"fold {rule.seed}"
    if rule.is_forward:
        if has_key(log):
            share = key_fraction(log, salt)
        else:
            context = map(log.table.alias, log.settings.features)
            share = F.pmod(F.xxhash64(F.lit(salt), "time", *context), F.lit(BUCKETS)) / BUCKETS
        earlier = F.when(share < rule.select_share, "select").otherwise("train")
        return F.when(F.col("time") < rule.gate_from, earlier).otherwise("gate")
    place = key_fraction(log, salt, rule.key == BY_FILE_NAME) if rule.by == "hash" else _first_time(log)
    return F.when(place < rule.select_from, "train").when(place < rule.gate_from, "select").otherwise("gate")


def in_fold(log: Log, *folds: str) -> Log:
    """Return the rows that are in any of these folds."""
    return log.where(F.col("fold").isin(*folds))


def fold_sizes(log: Log) -> dict[str, FoldSize]:
    """Count the rows and units in each fold, empty ones included."""
    sizes = unit_weights(log, "fold").groupBy("fold").agg(F.sum("rows"), F.count("size"), F.max("size")).collect()
    return dict.fromkeys(FOLDS, FoldSize()) | {fold: FoldSize(*size) for fold, *size in sizes}
