"""Recognising rows that a model was trained or judged on, by a small stored sample of their hashes."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pyspark.sql import Column
from pyspark.sql import functions as F

from crm_spark.findings import Finding, warning
from crm_spark.results import Memory

from .checks.row_check import RowCheck
from .derived import own_columns_behind
from .log import Log
from .split import in_fold
from .values import type_neutral_hash

if TYPE_CHECKING:
    from crm_spark.tracking.registry import PinnedModel

SEEN_ROWS = 1000
GATE_SKETCH_ROWS = 64
# A sample tells only if it finds this many times as many rows in its own log as in a new one.
LEAST_CONTRAST = 4
LOOKUP_BUCKETS = 256


def _content_hash(log: Log, columns: Sequence[str]) -> Column:
    """Return a hash of a row's cells in these columns, whether a text file's were read as numbers or as text."""
    table = log.table
    return F.xxhash64(
        *(
            type_neutral_hash(table.column(name), table.type_of(name), table.decimal, log.is_complete(name))
            for name in columns
        )
    )


def _roles_hash(log: Log, columns: Sequence[str] = ()) -> Column:
    """Return a hash of a row's canonical columns and these others.

    Models that release 0.1.0 stored hold such hashes of their training rows.
    """
    keys = log.roles_among("id", "unit", "time")
    return F.xxhash64(*keys, "action", "log_propensity", "outcome0", *map(log.table.alias, columns))


def _is_among(row_hash: Column, hashes: Sequence[int]) -> Column:
    """Return whether a row's hash is one of these.

    They reach Spark as one hash table, since `isin` would take a second to send a thousand values one at a time.
    """
    buckets: list[list[int]] = [[] for _ in range(LOOKUP_BUCKETS)]
    for value in hashes:
        buckets[value % LOOKUP_BUCKETS].append(value)
    table = F.from_json(F.lit(json.dumps(buckets)), "array<array<bigint>>")
    bucket = F.get(table, F.pmod(row_hash, F.lit(LOOKUP_BUCKETS)).cast("int"))
    return F.array_contains(bucket, row_hash)


def _hash_totals(log: Log, columns: Sequence[str]) -> tuple[int, int]:
    """Return a checksum of all rows' content, and one of their content and their folds."""
    content = _content_hash(log, columns)
    fold = F.col("fold") if "fold" in log.frame.columns else F.lit("")
    sums = [F.sum(F.pmod(row_hash, F.lit(1 << 24))) for row_hash in (content, F.xxhash64(content, fold))]
    return tuple(log.frame.agg(*sums).collect()[0])


def sketch_training_rows(log: Log, rows: int, inputs: Sequence[str]) -> tuple[Memory, tuple[int, ...]]:
    """Return what a model stores to recognise its training rows: how they were hashed, and a sample of the hashes.

    The sample is of rows in the train and select folds that occur once. If rows are so alike that a new log would match
    it too, it is empty, and checksums of the whole log are kept instead.
    """
    roles = log.settings
    names = (
        *inputs,
        roles.action.column,
        roles.propensity.column,
        roles.feedback.column,
        roles.id,
        roles.unit,
        roles.time,
    )
    columns = tuple(dict.fromkeys(map(log.table.spelling, own_columns_behind(log.table, filter(None, names)))))
    hashes = log.frame.select(_content_hash(log, columns).alias("hash"), "fold").where(
        F.pmod("hash", F.lit(rows)) < SEEN_ROWS
    )
    sampled = hashes.groupBy("hash").agg(F.count("fold").alias("rows"), F.min("fold").alias("fold")).collect()
    once = tuple(sorted(row.hash for row in sampled if row.rows == 1 and row.fold != "gate"))
    # By Good and Turing, a new log as large has about two rows like these for each row that occurs twice.
    twice = sum(row.rows == 2 for row in sampled)
    matches = 0 if roles.id else 2 * (1 + twice)
    if len(once) < LEAST_CONTRAST * matches:
        return Memory(columns=columns, totals=_hash_totals(log, columns)), ()
    return Memory(columns=columns, by_chance=matches / rows), once


def in_sample_checks(log: Log, pinned: "PinnedModel", remedy: str) -> list[RowCheck]:
    """Return a check that warns of rows in the model's sample of its training rows, if it has one that applies."""
    model = pinned.model
    memory = model.training.memory
    if not model.seen_rows or (memory and not all(map(log.table.find, memory.columns))):
        return []
    content = _content_hash(log, memory.columns) if memory else _roles_hash(log, model.policy.spec.columns)
    check = RowCheck(
        name="in_sample",
        bad=_is_among(content, model.seen_rows),
        shown=F.col("action"),
        problem=f"have the content of a row in the sample that {pinned.uri} keeps of its training rows",
        remedy=f"Estimates on them are too good. {remedy}",
        severity="warning",
        model=pinned.uri,
        by_chance=memory.by_chance if memory else 0.0,
    )
    return [check]


def in_sample_findings(log: Log, pinned: "PinnedModel", remedy: str) -> list[Finding]:
    """Return a warning if the log is, or may hold, the model's training rows, where `in_sample_checks` cannot tell.

    `log` is whole, and has the model's folds if only the gate fold is judged.
    """
    memory = pinned.model.training.memory
    uri = pinned.uri
    absent = [name for name in memory.columns if not log.table.find(name)] if memory else []
    if pinned.model.seen_rows and not absent:
        return []
    totals = _hash_totals(log, memory.columns) if memory and not absent else None
    if memory and totals and totals == memory.totals:
        return []
    if memory and totals and memory.totals and totals[0] == memory.totals[0]:
        finding = warning(
            "in_sample", f"These are the rows that {uri} was trained on.", f"Estimates on them are too good. {remedy}"
        )
    else:
        cause = f"it has no column {absent[0]!r}" if absent else "its rows are too alike"
        message = f"The log may hold rows that {uri} was trained on. That cannot be told, because {cause}."
        finding = warning("folds_may_have_moved", message, "Set logs.id, and train again.")
    return [finding.model_copy(update={"model": uri})]


def gate_sketch(log: Log) -> list[str]:
    """Return the smallest hashes of the gate fold's rows. Two folds that share many rows share some of these."""
    place = ["place"] if "place" in log.frame.columns else []
    hashes = in_fold(log, "gate").frame.select(F.xxhash64(_roles_hash(log), *place).alias("hash")).distinct()
    return [f"{row.hash % (1 << 40):x}" for row in hashes.orderBy("hash").limit(GATE_SKETCH_ROWS).collect()]
