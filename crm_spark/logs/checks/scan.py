"""Running row checks: one scan for all the counts, and a short look for examples only where a check fails."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from typing import Any

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from crm_spark.findings import Finding, Severity
from crm_spark.logs.table import FILE, LINE, MALFORMED

EXAMPLES = 3
EXAMPLE_LENGTH = 120
MALFORMED_ROW = "malformed_row"
# Each look for examples is a Spark job, and a table with hundreds of bad columns needs no more to make its point.
FINDINGS_WITH_EXAMPLES = 20


@dataclass(frozen=True)
class RowCheck:
    name: str
    bad: Column
    shown: Column
    problem: str  # completes "N rows ..."
    remedy: str
    severity: Severity = "error"
    model: str | None = None
    by_chance: float = 0.0  # the share of good rows that it may be true of

    def tolerates(self, count: int, rows: int) -> bool:
        expected = self.by_chance * rows
        return count <= expected + 5 * math.sqrt(expected) + 2 * bool(expected)


@dataclass(frozen=True)
class Width:
    """A list or vector whose length must be the same in every row."""

    name: str
    least: Column
    most: Column
    check: str = "ragged_feature"


@dataclass(frozen=True)
class Scan:
    rows: int
    invalid_rows: int
    findings: list[Finding]
    measures: dict[str, Any]
    errors: list[RowCheck]  # the checks that failed


def malformed_checks(frame: DataFrame, of: str = "") -> list[RowCheck]:
    """`of` names a table other than the log."""
    problem, remedy = (
        "cannot be parsed, or do not fit the header",
        (
            "Mend those lines. In a CSV file, quote cells that hold the separator, and set "
            "logs.options.multiLine: true if quoted cells span lines."
        ),
    )
    if LINE in frame.columns:
        problem, remedy = "cannot be parsed in this format", "Mend those lines, or correct logs.format."
    text = F.col(MALFORMED)
    return [RowCheck(MALFORMED_ROW, text.isNotNull(), text, of + problem, remedy)] if MALFORMED in frame.columns else []


def any_error(checks: Sequence[RowCheck]) -> Column:
    errors = [F.coalesce(check.bad, F.lit(False)) for check in checks if check.severity == "error"]
    # Pairwise, since a chain over thousands of checks is deeper than Spark's analyser can walk.
    while len(errors) > 1:
        errors = [reduce(or_, errors[start : start + 2]) for start in range(0, len(errors), 2)]
    return errors[0] if errors else F.lit(False)


def scan(frame: DataFrame, checks: Sequence[RowCheck], widths: Sequence[Width], measures: Mapping[str, Column]) -> Scan:
    """`measures` are further aggregates to take in the same pass."""
    if MALFORMED in frame.columns:  # the cells of such a row mean nothing, so it gets one finding
        parsed = F.col(MALFORMED).isNull()
        checks = [one if one.name.endswith(MALFORMED_ROW) else replace(one, bad=one.bad & parsed) for one in checks]
    extremes = [extreme for width in widths for extreme in (F.min(width.least), F.max(width.most))]
    aggregates = [F.count(F.lit(1)), *(F.count_if(check.bad) for check in checks), *extremes, *measures.values()]
    found = iter(frame.agg(*(column.alias(f"a{index}") for index, column in enumerate(aggregates))).collect()[0])
    rows = next(found)
    failed = [(check, count) for check in checks if not check.tolerates(count := next(found), rows)]
    for width in widths:
        if next(found) != next(found):
            check = _ragged(frame, width)
            failed.append((check, frame.where(check.bad).count()))
    return reported(frame, rows, failed, dict(zip(measures, found, strict=True)))


def reported(frame: DataFrame, rows: int, failed: list[tuple[RowCheck, int]], measures: dict[str, Any]) -> Scan:
    """From the checks that failed, and their counts."""
    failed.sort(key=lambda pair: pair[0].severity != "error")
    errors = [check for check, _ in failed if check.severity == "error"]
    findings = [
        _finding(frame, check, count, show_examples=index < FINDINGS_WITH_EXAMPLES and check.severity != "info")
        for index, (check, count) in enumerate(failed)
    ]
    invalid_rows = frame.where(any_error(errors)).count() if errors else 0
    return Scan(rows, invalid_rows, findings, measures, errors)


def _ragged(frame: DataFrame, width: Width) -> RowCheck:
    counts = frame.where(width.most.isNotNull()).groupBy(width.most.alias("width")).count()
    usual = counts.orderBy(F.desc("count"), "width").limit(1).collect()[0].width
    odd = F.when(width.least != usual, width.least).otherwise(width.most)
    problem = f"have a length in {width.name!r} other than the usual {usual}"
    return RowCheck(width.check, odd != usual, odd, problem, "Give every row the same length.")


def _finding(frame: DataFrame, check: RowCheck, count: int, show_examples: bool) -> Finding:
    examples = []
    if show_examples:
        shown = F.substring(F.coalesce(check.shown.cast("string"), F.lit("null")), 1, EXAMPLE_LENGTH)
        places = [F.concat(F.lit("id "), F.substring("id", 1, EXAMPLE_LENGTH))] if "id" in frame.columns else []
        places += [F.concat(F.lit("line "), F.col(LINE).cast("string"))] if LINE in frame.columns else []
        places += [F.concat(F.lit("in "), F.substring_index(FILE, "/", -1))] if FILE in frame.columns else []
        rows = frame.where(check.bad).select(shown, F.concat_ws(" ", *places, F.lit(None))).limit(EXAMPLES).collect()
        examples = [f"{value} ({place})" if place else value for value, place in rows]
    problem = check.problem if count > 1 else check.problem.replace("have", "has", 1)
    return Finding(
        check=check.name,
        severity=check.severity,
        count=count,
        message=f"{count:,} {'rows' if count > 1 else 'row'} {problem}.",
        remedy=check.remedy,
        model=check.model,
        examples=tuple(dict.fromkeys(examples)),
    )
