"""The derived columns of `logs.columns`, and the raw columns behind a derived or nested one."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

from crm_spark.errors import ConfigError
from crm_spark.policy.spec import Derivation, Expression

from . import sql
from .expressions import blaming_sql, compiled, inputs_of, is_ansi, naming_sql, with_value
from .nested import with_fields_of, with_named_fields
from .table import Table, normalised_name


def title_of(name: str) -> str:
    """Return a derived column's name at the start of a message."""
    return f"The derived column {name!r}"


def with_derived_columns(
    table: Table, formulas: Mapping[str, str], cleanup: ExitStack, may_be_written: Collection[str] = ()
) -> Table:
    """Return the table with each derived column whose inputs it has. Using any other is an error that says why.

    One may read another. The table's own column of the same name is an error too, unless it `may_be_written`.
    """
    for name in _in_order(formulas):
        title = title_of(name)
        formula = formulas[name]
        if table.find(name):
            if normalised_name(name) in map(normalised_name, may_be_written):
                continue
            raise ConfigError(f"{title} has the name of a column of the table. Give it another in logs.columns.")
        with naming_sql(title):
            table = with_inputs(table, formula)
            if absent := sql.absent_columns(formula, table.aliases):
                finding = table.absence(absent[0], f"logs.columns.{name}")
                table = replace(table, underivable={**table.underivable, normalised_name(name): finding})
                continue
            inputs = inputs_of(table, formula)
        cleanup.enter_context(blaming_sql(title, formula, table.frame.select(*inputs)))
        alias = f"d{len(table.formulas)}"
        table = replace(
            table,
            frame=with_value(table.frame, alias, formula, inputs),
            aliases={**table.aliases, name: alias},
            formulas={**table.formulas, name: formula},
        )
    return table


def with_inputs(table: Table, expression: str) -> Table:
    """Return the table with the fields that an expression takes from its JSON text, maps and structs."""
    table = with_named_fields(table, sql.absent_columns(expression, table.aliases))
    return with_fields_of(table, [path[0] for path in sql.fields_read(expression, table.aliases) if len(path) > 1])


def _in_order(formulas: Mapping[str, str]) -> list[str]:
    """Return the derived columns' names, each after those that it reads."""
    needs = {}
    for name, formula in formulas.items():
        with naming_sql(title_of(name)):
            needs[name] = sql.columns_read(formula, formulas)
    try:
        return list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        message = "reads itself. A derived column needs a name that no column of the table has."
        raise ConfigError(f"{title_of(error.args[1][0])} {message}") from None


def columns_behind(table: Table, name: str) -> list[str]:
    """Return a column's name, and those of all the columns and fields from which it is derived, at any remove."""
    name = table.spelling(name)
    behind = [name]
    if name in table.formulas:
        for path in sql.fields_read(table.formulas[name], table.aliases):
            field = ".".join(path)
            behind += columns_behind(table, field if table.find(field) else path[0])
    return list(dict.fromkeys(behind))


def raw_columns_behind(table: Table, names: Iterable[str]) -> list[str]:
    """Return the columns, of the source or of the context table, from which these are read or worked out."""
    raw = []
    for name in names:
        spelling = table.spelling(name)
        if spelling in table.fields:
            raw += raw_columns_behind(table, table.fields[spelling][:1])
        elif spelling in table.formulas:
            raw += raw_columns_behind(table, sql.columns_read(table.formulas[spelling], table.aliases))
        else:
            raw.append(name)
    return list(dict.fromkeys(raw))


def own_columns_behind(table: Table, names: Iterable[str]) -> list[str]:
    """Return `raw_columns_behind` without the context table's, whose values may change while the log's stay."""
    return [name for name in raw_columns_behind(table, names) if table.spelling(name) not in table.joined]


def derivation_of(table: Table, name: str) -> Derivation | None:
    """Return how a served model works a feature out, or None if it is sent. Raise if only Spark can compute it."""
    if name in table.fields and table.fields[name][0] not in table.formulas:
        kind = table.type_of(name).simpleString()
        return Derivation(expression=Expression(op="column", type=kind, path=table.fields[name]))
    if name not in table.fields and name not in table.formulas:
        return None
    with naming_sql(f"The feature {name!r}"):
        expression = compiled(table, "`" + name.replace("`", "``") + "`")
    names = map(".".join, expression.paths)
    notations = {name: notation for name in names if (notation := table.notations.get(normalised_name(name)))}
    return Derivation(expression=expression, is_ansi=is_ansi(table.frame), notations=notations)
