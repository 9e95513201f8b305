"""Decisions on pandas frames."""

from typing import Any

import pandas as pd
import pyarrow as pa

from .kinds import KINDS, resolve
from .policy import Policy
from .spec import PolicyError
from .values import Raw, read_feature

# Now, and not on first use: a model's copy of this package may lie in a folder that is deleted once it is loaded.
for _kind in KINDS.values():
    resolve(_kind.space)

# Bounds the memory of one forward pass, however many rows a caller sends.
CHUNK_ROWS = 4096


def predict(policy: Policy, frame: pd.DataFrame, seed: int | None = None) -> pd.DataFrame:
    features = {feature.name: feature for feature in policy.spec.inputs.features}
    raw = {name: _raw(name, frame[name]) for name in policy.spec.columns if name in frame}
    columns = {
        name: read_feature(features[name], column) if name in features else policy.encoder.space.read(column)
        for name, column in raw.items()
    }
    decisions: dict[str, list[Any]] = {"action": [], "propensity": [], "actions": [], "probabilities": []}
    for start in range(0, len(frame), CHUNK_ROWS):
        chunk = {name: values.slice(start, CHUNK_ROWS) for name, values in columns.items()}
        chunk_seed = None if seed is None else seed << 40 | start
        for name, values in policy.decide(chunk, min(CHUNK_ROWS, len(frame) - start), chunk_seed).items():
            decisions[name] += values.to_pylist()
    return pd.DataFrame(decisions, index=frame.index)


def _raw(name: str, column: pd.Series) -> Raw:
    if column.ndim > 1:
        raise PolicyError(f"The frame has {column.shape[1]} columns named {name!r}. Keep the one that is meant.")
    is_loose = column.dtype == object or isinstance(column.dtype, pd.CategoricalDtype | pd.SparseDtype | pd.PeriodDtype)
    return column.tolist() if is_loose else pa.array(column, from_pandas=True)
