"""Decisions on pandas frames."""

from typing import Any

import pandas as pd
import pyarrow as pa

from .named import as_named
from .policy import Policy
from .spec import Inputs, PolicyError, Spec

# Bounds the memory of one forward pass, however many rows a caller sends.
CHUNK_ROWS = 4096


def predict(policy: Policy, frame: pd.DataFrame, seed: int | None = None) -> pd.DataFrame:
    columns = {
        name: _to_arrow(name, _with_names(policy.spec, name, frame[name]))
        for name in policy.spec.columns
        if name in frame
    }
    decisions: dict[str, list[Any]] = {"action": [], "propensity": [], "actions": [], "probabilities": []}
    for start in range(0, len(frame), CHUNK_ROWS):
        chunk = {name: values.slice(start, CHUNK_ROWS) for name, values in columns.items()}
        chunk_seed = None if seed is None else seed << 40 | start
        for name, values in policy.decide(chunk, min(CHUNK_ROWS, len(frame) - start), chunk_seed).items():
            decisions[name] += values.to_pylist()
    return pd.DataFrame(decisions, index=frame.index)


def _with_names(spec: Spec, name: str, column: pd.Series) -> pd.Series:
    def named_in(inputs: Inputs) -> list[str]:
        return [feature.name for feature in inputs.features if feature.kind == "named"]

    def candidate(position: int, entry: Any) -> dict[str, Any]:
        # As in Vowpal Wabbit, a candidate may be its features alone, and is then known by its position.
        if not (isinstance(entry, dict) and spec.actions.id_field in entry and set(fields) <= set(entry)):
            entry = {spec.actions.id_field: position, fields[0]: entry}
        return dict(entry) | {field: as_named(entry[field]) for field in fields}

    if name in named_in(spec.inputs):
        return column.map(as_named)
    if name == spec.actions.offered_column and (fields := named_in(spec.actions.item_inputs)):
        return column.map(lambda entries: [candidate(*pair) for pair in enumerate(entries)], na_action="ignore")
    return column


def _to_arrow(name: str, column: pd.Series) -> pa.Array:
    if column.dtype == object:
        column = column.map(_plain)
    try:
        values = pa.array(column, from_pandas=True)
    except pa.ArrowException as error:
        raise PolicyError(f"Column {name!r} mixes values of different types: {error}") from error
    values = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
    return values.dictionary_decode() if pa.types.is_dictionary(values.type) else values


def _plain(value: Any) -> Any:
    """Spark ML vectors as {indices, values}, recognised without importing pyspark."""
    if hasattr(value, "toArray"):
        return {"indices": getattr(value, "indices", None), "values": value.values}
    return value
