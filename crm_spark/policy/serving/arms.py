"""Assigning units to arms: the champion, the two arms of an online test, the holdout, and the incumbent."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..encoding.vocabulary import as_ids
from ..spec import PolicyError

CHALLENGER_ARM = "challenger"
CONTROL_ARM = "control"
CHAMPION_ARM = "champion"
HOLDOUT_ARM = "holdout"
INCUMBENT_ARM = "incumbent"
ARMS_OUTSIDE_A_TEST = (CHAMPION_ARM, HOLDOUT_ARM, INCUMBENT_ARM)


@dataclass(frozen=True)
class Arm:
    """A part of the traffic. Of a list of arms, the first has every unit that no later one takes."""

    name: str
    uri: str  # what is logged as the model that decided
    key: str = ""  # salts the hash by which it takes its `share` of the units
    share: float = 1.0
    most_for_new: float = 0.0  # the probability that actions which its policy has never seen may have together


def in_share(units: pa.Array, key: str, share: float) -> NDArray[np.bool_]:
    """Return whether each unit falls in a `share` of them all.

    The first 8 bytes of SHA-256("KEY:unit") decide, so any service can do the same, and each key draws afresh.
    """
    ids = as_ids(units)
    if ids.null_count:
        raise PolicyError("A row has no unit, so it cannot be given an arm.")
    digests = (hashlib.sha256(f"{key}:{unit}".encode()).digest() for unit in ids.to_pylist())
    return np.array([int.from_bytes(digest[:8], "big") < share * 2**64 for digest in digests], dtype=bool)


def assign_arms(arms: Sequence[Arm], units: pa.Array | None, rows: int) -> NDArray[np.intp]:
    """Return each row's place in `arms`, where a later one overrides an earlier. Without units, each row is drawn."""
    places = np.zeros(rows, np.intp)
    for place, arm in enumerate(arms[1:], start=1):
        if units is None:
            places[np.random.default_rng().random(rows) < arm.share] = place
        else:
            places[in_share(units, arm.key, arm.share)] = place
    return places
