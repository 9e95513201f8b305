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
    """A named condition that is true of a bad row, with the words that report it."""

    name: str
    bad: Column
    shown: Column  # the value to quote in examples
    problem: str  # completes "N rows ..."
    remedy: str
    severity: Severity = "error"
    model: str | None = None  # the policy that the finding concerns, if not all
    by_chance: float = 0.0  # the share of good rows that it may be true of

    def tolerates(self, count: int, rows: int) -> bool:
        """Return whether chance explains so many flagged rows: up to 5 Poisson standard deviations, plus 2 rows."""
        expected = self.by_chance * rows
        if not expected:
            return count == 0
        return count <= expected + 5 * math.sqrt(expected) + 2


@dataclass(frozen=True)
class LengthCheck:
    """A check that a list or vector has the same length in every row.

    `least` and `most` are a row's shortest and longest length. They differ only if a row has a list for each candidate.
    """

    name: str
    least: Column
    most: Column
    check: str = "ragged_feature"


@dataclass(frozen=True)
class ScanResult:
    """What one scan of a table's rows found."""

    rows: int
    invalid_rows: int
    findings: list[Finding]
    measures: dict[str, Any]
    errors: list[RowCheck]  # the checks that failed


def malformed_checks(frame: DataFrame, of: str = "") -> list[RowCheck]:
    """Return the check for rows that the reader could not parse, if it marks any.

    `of` names a table other than the log, as in "of feedback ".
    """
    if MALFORMED not in frame.columns:
        return []
    if LINE in frame.columns:
        problem = "cannot be parsed in this format"
        remedy = "Mend those lines, or correct logs.format."
    else:
        problem = "cannot be parsed, or do not fit the header"
        remedy = (
            "Mend those lines. In a CSV file, quote each cell that holds the separator, and double any quote in it."
        )
    text = F.col(MALFORMED)
    return [RowCheck(MALFORMED_ROW, text.isNotNull(), text, of + problem, remedy)]


def any_error(checks: Sequence[RowCheck]) -> Column:
    """Return whether a row fails any check whose severity is "error". It is never null."""
    errors = [F.coalesce(check.bad, F.lit(False)) for check in checks if check.severity == "error"]
    # Pairwise, since a chain over thousands of checks is deeper than Spark's analyser can walk.
    while len(errors) > 1:
        errors = [reduce(or_, errors[start : start + 2]) for start in range(0, len(errors), 2)]
    return errors[0] if errors else F.lit(False)


def run_checks(
    frame: DataFrame, checks: Sequence[RowCheck], lengths: Sequence[LengthCheck], measures: Mapping[str, Column]
) -> ScanResult:
    """Run the checks in one pass, and return a finding for each that fails, with the errors first.

    `measures` are further aggregates to take in the same pass.
    """
    if MALFORMED in frame.columns:
        checks = [_on_parsed_rows(check) for check in checks]
    extremes = [extreme for length in lengths for extreme in (F.min(length.least), F.max(length.most))]
    aggregates = [F.count(F.lit(1)), *(F.count_if(check.bad) for check in checks), *extremes, *measures.values()]
    values = iter(frame.agg(*(column.alias(f"a{index}") for index, column in enumerate(aggregates))).collect()[0])

    rows = next(values)
    failed = []
    for check in checks:
        count = next(values)
        if not check.tolerates(count, rows):
            failed.append((check, count))
    for length in lengths:
        shortest = next(values)
        longest = next(values)
        if shortest != longest:
            check = _unusual_length_check(frame, length)
            failed.append((check, frame.where(check.bad).count()))
    measured = dict(zip(measures, values, strict=True))

    failed.sort(key=lambda pair: pair[0].severity != "error")
    findings = [
        _finding(frame, check, count, show_examples=index < FINDINGS_WITH_EXAMPLES and check.severity != "info")
        for index, (check, count) in enumerate(failed)
    ]
    errors = [check for check, _ in failed if check.severity == "error"]
    invalid_rows = frame.where(any_error(errors)).count() if errors else 0
    return ScanResult(rows, invalid_rows, findings, measured, errors)


def _on_parsed_rows(check: RowCheck) -> RowCheck:
    """Return the check, sparing malformed rows. Their cells mean nothing, so they get only their own finding."""
    if check.name.endswith(MALFORMED_ROW):
        return check
    return replace(check, bad=check.bad & F.col(MALFORMED).isNull())


def _unusual_length_check(frame: DataFrame, length: LengthCheck) -> RowCheck:
    """Find the commonest length, and return a check for the rows that have another."""
    counts = frame.where(length.most.isNotNull()).groupBy(length.most.alias("width")).count()
    usual = counts.orderBy(F.desc("count"), "width").limit(1).collect()[0].width
    row_length = F.when(length.least != usual, length.least).otherwise(length.most)
    problem = f"have a length in {length.name!r} other than the usual {usual}"
    return RowCheck(length.check, row_length != usual, row_length, problem, "Give every row the same length.")


def _examples(frame: DataFrame, check: RowCheck) -> tuple[str, ...]:
    """Return the values in a few rows that fail the check, each with its id, line and file where those are known."""
    shown = F.substring(F.coalesce(check.shown.cast("string"), F.lit("null")), 1, EXAMPLE_LENGTH)
    places = []
    if "id" in frame.columns:
        places.append(F.concat(F.lit("id "), F.substring("id", 1, EXAMPLE_LENGTH)))
    if LINE in frame.columns:
        places.append(F.concat(F.lit("line "), F.col(LINE).cast("string")))
    if FILE in frame.columns:
        places.append(F.concat(F.lit("in "), F.substring_index(FILE, "/", -1)))
    rows = frame.where(check.bad).select(shown, F.concat_ws(" ", *places, F.lit(None))).limit(EXAMPLES).collect()
    return tuple(dict.fromkeys(f"{value} ({place})" if place else value for value, place in rows))


def _finding(frame: DataFrame, check: RowCheck, count: int, show_examples: bool) -> Finding:
    if count > 1:
        message = f"{count:,} rows {check.problem}."
    else:
        message = f"{count:,} row {check.problem.replace('have', 'has', 1)}."
    return Finding(
        check=check.name,
        severity=check.severity,
        count=count,
        message=message,
        remedy=check.remedy,
        model=check.model,
        examples=_examples(frame, check) if show_examples else (),
    )
