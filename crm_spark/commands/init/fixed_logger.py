"""Asking whether the logger learned from the log, where nothing in the table can show it."""

from collections.abc import Sequence

from crm_spark.logs.column_survey import ColumnFacts

from .yaml_line import ConfigLine

# The propensity's column in Vowpal Wabbit's formats, whose drafts need not name it.
VW_PROPENSITY = "probability"


def fixed_logger_lines(lines: Sequence[ConfigLine], columns: Sequence[ColumnFacts]) -> list[ConfigLine]:
    """Return an open line for `fixed_logger` if these lines of `logs` have no time, and propensities that vary."""
    drafted = {line.key: line.value for line in lines}
    name = drafted.get("propensity", {"column": VW_PROPENSITY}).get("column")
    if "time" in drafted or not any(column.name == name and not column.is_constant for column in columns):
        return []
    note = "confirm this only if the logger did not learn from this log's feedback while it wrote the log"
    details = (
        "If it did, set `time` to the column that says when each decision was made.",
        "With neither, the gate promotes no trained model, unless each action always has the same propensity.",
    )
    return [ConfigLine("fixed_logger", True, note, is_open=True, is_optional=True, details=details)]
