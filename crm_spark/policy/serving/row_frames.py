"""Reading and building a pandas frame of one row, where pandas' usual calls would take longer than the decision."""

import struct
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from ..encoding.values import half_as_printed

try:
    from pandas.api.internals import create_dataframe_from_blocks
except ImportError:  # before pandas 3
    create_dataframe_from_blocks = None

HALF = struct.Struct("e")
LARGEST_HALF = float(np.finfo(np.float16).max)


def row_of(frame: pd.DataFrame) -> dict[str, Any] | None:
    """Return a frame's only row as Python values, or None if those might not mean what the frame's do."""
    if len(frame) != 1 or not frame.columns.is_unique:
        return None
    values = frame.to_numpy(object)[0].tolist()
    # `frame.dtypes` is slow, so it is read only if a half-precision column would matter.
    is_in_doubt = any(_reads_otherwise_as_half(value) for value in values if type(value) is float)
    if is_in_doubt and np.dtype(np.float16) in frame.dtypes.tolist():
        return None
    return dict(zip(frame.columns.tolist(), values, strict=True))


@lru_cache(1 << 12)
def _reads_otherwise_as_half(value: float) -> bool:
    """Return whether a number could have come from a half-precision column, in which it would mean another."""
    is_half = abs(value) <= LARGEST_HALF and HALF.unpack(HALF.pack(value))[0] == value
    return is_half and half_as_printed(value) != value


def decision_frame(decision: Mapping[str, Any], index: pd.Index) -> pd.DataFrame:
    """Return one decision as a frame with this index, and with the types that a batch of decisions has."""
    cells = [_cell(value) for value in decision.values()]
    if create_dataframe_from_blocks is None:
        return pd.DataFrame(dict(zip(decision, cells, strict=True)), index, copy=False)
    blocks = [(cell[None] if type(cell) is np.ndarray else cell, np.array([place])) for place, cell in enumerate(cells)]
    return create_dataframe_from_blocks(blocks, index, _column_index(tuple(decision)).view())


@lru_cache
def _column_index(names: tuple[str, ...]) -> pd.Index:
    return pd.Index(names)


def _cell(value: Any) -> Any:
    """Return a new array that holds only this value."""
    if isinstance(value, list):
        return np.fromiter([value], object, 1)
    if isinstance(value, str):
        return _text_cell(value).copy()
    return np.array([value])


@lru_cache(1024)
def _text_cell(text: str) -> Any:
    """Return an array of one string, in whichever type this pandas keeps text."""
    return pd.Series([text]).values
