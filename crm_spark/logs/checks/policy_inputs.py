"""The leak checks of a trained model's features, for the columns that a rule or a foreign model reads.

Those may be of any type, and the policy gives missing values its own meaning, so no check on single rows applies.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from crm_spark.findings import Finding

from ..log import Log
from ..table import Path
from ..values import shape_of
from .leaks import leak_findings, leak_measures
from .post_treatment import after_action_findings, moved_features
from .row_check import run_checks
from .validation import LogProfile

REMEDY = "Have the policy read only what was known before the decision."


def check_policy_inputs(log: Log, profile: LogProfile, read_by: Mapping[str, Sequence[Path]]) -> LogProfile:
    """Return a valid log's profile, with the findings on the fields that each named policy reads.

    Raise `InvalidDataError` if one of them is the feedback or the action.
    """
    views_by_policy = {}
    columns: dict[str, Column | None] = {}
    for policy, paths in read_by.items():
        views_by_policy[policy] = dict(view for path in paths for view in _views(log, path))
        columns |= views_by_policy[policy]
    if not columns:
        return profile

    log = _with_columns(log, columns)
    names = list(columns)
    measures = run_checks(log.frame, [], [], leak_measures(log, names)).measures
    leaks = leak_findings(log, names, profile.rows, measures)
    findings = [finding.model_copy(update={"remedy": REMEDY}) for finding in leaks]
    # Wrong propensities would make every column look moved, and they already stop a promotion.
    if not any(finding.check == "propensity_audit" for finding in profile.findings):
        moved = moved_features(log.by_slot(), names, profile.rows, profile.audited_actions, measures)
        for policy, views in views_by_policy.items():
            findings += _moved_input_findings(policy, [name for name in moved if name in views])
    known = {finding.message for finding in profile.findings}
    new = [finding for finding in findings if finding.message not in known]
    return replace(profile, findings=(*profile.findings, *new)).require_valid()


def _moved_input_findings(policy: str, moved: Sequence[str]) -> list[Finding]:
    """Return the warning, for this policy alone, that it reads inputs which the action has moved."""
    return [
        finding.model_copy(update={"message": f"{finding.message} The policy {policy!r} reads that.", "model": policy})
        for finding in after_action_findings(moved, REMEDY)
    ]


def _with_columns(log: Log, columns: Mapping[str, Column | None]) -> Log:
    """Return the log with these columns in its table. None stands for the table's own column of that name."""
    added = {name: column for name, column in columns.items() if column is not None}
    if not added:
        return log
    aliases = {name: f"read{index}" for index, name in enumerate(added)}
    named = {aliases[name]: column for name, column in added.items()}
    table = replace(log.table, frame=log.table.frame.withColumns(named), aliases={**log.table.aliases, **aliases})
    return replace(log, frame=log.frame.withColumns(named), table=table)


def _views(log: Log, path: Path) -> Iterator[tuple[str, Column | None]]:
    """Yield what a policy can tell from a field, as named columns of the types that features have."""
    if log.table.find(".".join(path)):  # a field of JSON text, which the table has as a column
        path = (".".join(path),)
    name = path[0]
    column = log.table.column(name)
    kind = log.table.type_of(name)
    if shape_of(kind) in ("number", "text", "list"):
        yield name, None
        if shape_of(kind) != "list":
            return
    for step in path[1:]:
        fields = [field for field in getattr(kind, "fields", ()) if field.name.lower() == step.lower()]
        if not fields:  # a key of a map, or a field of each of a list's entries
            break
        field = fields[0]
        name = f"{name}.{field.name}"
        column = column[field.name]
        kind = field.dataType
    yield from _scalar_views(name, column, kind)


def _scalar_views(name: str, column: Column, kind: T.DataType) -> Iterator[tuple[str, Column]]:
    """Yield named columns of numbers or text that summarise a value of any type."""
    shape = shape_of(kind)
    if shape in ("number", "text"):
        yield name, column
    elif shape == "time":
        yield f"the time in {name}", column.cast("timestamp").cast("double")
    elif isinstance(kind, T.StructType):
        for field in kind:
            yield from _scalar_views(f"{name}.{field.name}", column[field.name], field.dataType)
    elif shape == "list":  # it may be too wide to print
        yield f"the largest in {name}", F.array_max(column.cast("array<double>"))
    else:
        yield f"the value of {name}", column.cast("string")
    if isinstance(kind, T.ArrayType | T.MapType):
        yield f"the size of {name}", F.when(column.isNotNull(), F.size(column))
