"""The item table: one row per id, with features that candidates do not carry themselves."""

from dataclasses import replace

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from crm_spark import limits
from crm_spark.findings import Finding, invalid
from crm_spark.logs.roles import Log
from crm_spark.logs.values import hashed

from .features import feature_checks, width_of
from .scan import EXAMPLES, RowCheck, Width, malformed_checks, scan


def item_frame(log: Log) -> DataFrame:
    """The item table, with its ids in the column `id`."""
    assert log.items is not None and log.settings.action.items is not None
    name = log.settings.action.items.id
    return log.items.frame.withColumn("id", log.items.ids(name))


def item_fingerprint(log: Log) -> str:
    assert log.items is not None and log.settings.action.items is not None
    rows = F.xxhash64(
        "id", *(hashed(log.items.column(n), log.items.type_of(n)) for n in log.settings.action.items.features)
    )
    return f"{(item_frame(log).agg(F.bit_xor(rows)).collect()[0][0] or 0) % (1 << 64):016x}"


def duplicate_ids(frame: DataFrame, check: str, remedy: str) -> list[Finding]:
    repeated = frame.where(F.col("id").isNotNull()).groupBy("id").count().where(F.col("count") > 1)
    ids, rows = repeated.agg(F.count(F.lit(1)), F.sum("count")).collect()[0]
    if not ids:
        return []
    examples = tuple(f"{row.id[:80]} ({row['count']} rows)" for row in repeated.orderBy("id").limit(EXAMPLES).collect())
    message = f"{rows:,} rows share {ids:,} {'ids' if ids > 1 else 'id'}."
    return [invalid(check, message, remedy, rows - ids, examples)]


def check_items(log: Log) -> tuple[list[Finding], int]:
    """The findings, and the number of items."""
    assert log.items is not None and log.settings.action.items is not None
    items, frame = log.items, item_frame(log)
    checks = [RowCheck("id_missing", F.col("id").isNull(), F.col("id"), "have no id", "Fill it in.")]
    widths = []
    for name in log.settings.action.items.features:
        checks += feature_checks(name, items.column(name), items.type_of(name), log.settings.allow_missing)
        if (width := width_of(items.column(name), items.type_of(name))) is not None:
            widths.append(Width(name, width, width))
    checks += malformed_checks(frame)
    checks = [
        replace(check, name=f"item_{check.name}", problem=f"of the item table {check.problem}") for check in checks
    ]
    found = scan(frame, checks, widths, {})
    if log.settings.action.candidates:
        limits.refuse_above(limits.ITEMS, found.rows, "items", "Let the candidates carry their features as structs.")
    else:
        limits.refuse_above(
            limits.CANDIDATES_PER_ROW, found.rows, "items", "List each row's in logs.action.candidates."
        )
    duplicates = duplicate_ids(frame, "item_duplicate_id", "Give each item one row of the item table.")
    return [*items.notes, *found.findings, *duplicates, *_unlisted(log.by_slot(), frame)], found.rows


def _unlisted(log: Log, items: DataFrame) -> list[Finding]:
    has_lists = bool(log.settings.action.candidates)
    used = log.frame.select((F.explode("offered") if has_lists else F.col("action")).alias("id")).dropna().distinct()
    unlisted = used.join(items.select("id"), "id", "left_anti")
    if not (count := unlisted.count()):
        return []
    return [
        Finding(
            check="item_unknown",
            severity="warning" if has_lists else "error",
            count=count,
            message=f"{count:,} ids in the log are not in the item table.",
            remedy="Their features are treated as missing." if has_lists else "Add them to it.",
            examples=tuple(row.id[:80] for row in unlisted.orderBy("id").limit(EXAMPLES).collect()),
        )
    ]
