"""Naming a spreadsheet's row of totals, where that is why a row fails the checks."""

from collections.abc import Sequence

from pyspark.sql import functions as F

from crm_spark.findings import Finding, invalid

from ..log import Log
from ..values import shape_of
from .row_check import RowCheck, any_error

LABEL = r"(?i)^\s*((grand |sub)?totals?|sum)\s*:?\s*$"


def totals_row_findings(log: Log, errors: Sequence[RowCheck]) -> list[Finding]:
    """Return an error if a text file's row fails one of these checks, and is labelled as a total."""
    table = log.table
    if not (errors and table.is_text):
        return []
    schema = table.frame.schema
    texts = [alias for alias in table.own_aliases.values() if shape_of(schema[alias].dataType) == "text"]
    if not texts:
        return []
    is_labelled = F.exists(F.array(*texts), lambda cell: cell.rlike(LABEL))
    count = log.frame.where(any_error(errors) & is_labelled).count()
    if not count:
        return []
    message = f"The table has a row of totals, which is no decision ({count:,} found)."
    return [invalid("totals_row", message, "Delete it, or leave it out with logs.where.", count)]
