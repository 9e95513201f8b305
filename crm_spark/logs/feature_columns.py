"""Resolving `logs.features` against a table: an object stands for its fields, and some text is free text."""

from collections.abc import Callable, Collection

from pyspark.sql import functions as F

from crm_spark.config.logs import Roles
from crm_spark.errors import ConfigError
from crm_spark.findings import info

from .derived import columns_behind
from .free_text import is_free_text, word_count
from .nested import first_rows, is_json_object, is_object_type, with_fields_of
from .sources.cell_forms import MISSING, PLACEHOLDER, WORD, form_of
from .table import Table, normalised_name
from .values import FEATURE_SHAPES, shape_of


def resolve_features(
    table: Table, roles: Roles, outcomes: Collection[str], read_numbers: Callable[[Table, list[str]], Table]
) -> tuple[Table, Roles]:
    """Return the table with the fields of the features that are objects, and the roles with those in their place.

    The roles' `text` then lists all the free text. `read_numbers` is given the text that may hold numbers, such as 37%.
    Raise if a feature is derived from the decision or its `outcomes`.
    """
    decided = [name for name in (roles.action.column, roles.propensity.column, *outcomes) if name]
    listed = [name for name in roles.features if table.find(name)]
    objects, free_text, numerals = _glance_at_text(table, roles, listed)
    table = with_fields_of(table, [*objects, *(name for name in listed if is_object_type(table.type_of(name)))])

    keys = [roles.id, roles.unit, roles.time, roles.weight, roles.logger]
    behind_outcomes = [source for name in filter(table.find, outcomes) for source in columns_behind(table, name)]
    taken = {table.find(name) for name in (*decided, *behind_outcomes, *keys) if name}
    features: list[str] = []
    fields: list[str] = []
    for name in roles.features:
        within = _fields_within(table, name)
        usable = [field for field in within if shape_of(table.type_of(field)) in FEATURE_SHAPES]
        usable = [field for field in usable if table.find(field) not in taken]
        if left_out := [field for field in within if field not in usable]:
            message = f"These fields have another role, or a type that no feature has: {_listed(left_out)}."
            table = table.with_notes(info("fields_left_out", f"{message} They are not features."))
        features += usable or [name]
        fields += usable
    features = list({table.find(name) or name: name for name in features}.values())
    _, text_fields, numeral_fields = _glance_at_text(table, roles, fields)
    table = read_numbers(table, numerals + numeral_fields)
    free_text += text_fields
    if free_text:
        message = f"The words of {_listed(free_text)} are features, since it holds free text."
        table = table.with_notes(info("free_text", message, "If each value is a category, set logs.categorical."))
    _require_known_before(table, features, decided)

    categorical = [field for name in roles.categorical for field in _fields_within(table, name) or [name]]
    resolved = {"features": features, "text": [*roles.text, *free_text], "categorical": categorical}
    return table, roles.model_copy(update={key: tuple(names) for key, names in resolved.items()})


def _fields_within(table: Table, name: str) -> list[str]:
    """Return the table's fields within a column, or within a field that is itself an object."""
    if table.find(name) in table.maps:  # a map of numbers is one feature, however many names it has
        return []
    return [field for field in table.fields if normalised_name(field).startswith(f"{normalised_name(name)}.")]


def _glance_at_text(table: Table, roles: Roles, names: Collection[str]) -> tuple[list[str], list[str], list[str]]:
    """Return which of these columns hold JSON objects, which free text, and which perhaps numbers, by their first rows.

    What the config lists as categorical or as text is taken at its word.
    """
    declared = {table.find(name) for name in (*roles.categorical, *roles.text)}
    texts = [name for name in names if shape_of(table.type_of(name)) == "text" and table.find(name) not in declared]
    if not texts:
        return [], [], []
    counts = [
        F.struct(
            F.count(text),
            F.count_if(is_json_object(text)),
            F.count_if(form_of(F.trim(text)) == WORD),
            F.count_if(form_of(F.trim(text)).isin(MISSING, PLACEHOLDER)),
            F.approx_count_distinct(text, 0.02),
            F.coalesce(F.sum(word_count(text)), F.lit(0)),
        )
        for text in map(table.column, texts)
    ]
    objects = []
    free_text = []
    numerals = []
    found = first_rows(table).agg(*counts).collect()[0]
    for name, (cells, json_cells, word_cells, blanks, distinct, words) in zip(texts, found, strict=True):
        if json_cells > cells / 2:
            objects.append(name)
        elif word_cells <= (cells - blanks) / 2:
            numerals.append(name)
        elif is_free_text(cells, distinct, words):
            free_text.append(name)
    return objects, free_text, numerals


def _require_known_before(table: Table, features: Collection[str], decided: Collection[str]) -> None:
    """Raise if a feature is derived from one of the `decided` columns."""
    late = {table.find(name) for name in decided}
    for feature in filter(table.find, features):
        for name in columns_behind(table, feature)[1:]:
            if table.find(name) in late:
                raise ConfigError(
                    f"The feature {feature!r} reads {name!r}, which is not known before the decision. Take it out of "
                    "logs.features."
                )


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names[:10]))
