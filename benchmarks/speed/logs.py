"""Simulated logs of any size, written one file at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from benchmarks import recommender
from benchmarks.campaigns.worlds import campaign
from benchmarks.kinds.pages import PAGE_WORLDS
from benchmarks.kinds.prices import PRICE_WORLDS
from benchmarks.replay import as_column

ACTIONS = 16
FILE_NUMBERS = 1 << 24
SCORED_FILE_ROWS = 2_500_000
ROLES = {"action": "action", "propensity": "p", "reward": "reward"}
Columns = dict[str, NDArray[Any]]


def scored_rows(rows: int, seed: int, is_dense: bool = False) -> Columns:
    """A row's logger favours one action by a random amount, and the new policy does the same with another."""
    rng = np.random.default_rng(seed)
    favourites, greed = rng.integers(ACTIONS, size=(2, rows)), rng.uniform(0, 0.8, (2, rows))
    action = np.where(rng.random(rows) < greed[0], favourites[0], rng.integers(ACTIONS, size=rows))
    p, p_new = greed * (favourites == action) + (1 - greed) / ACTIONS
    reward = rng.random(rows) if is_dense else (rng.random(rows) < 0.3) * 1.0
    return {"action": action.astype(np.int32), "p": p, "p_new": p_new, "reward": reward}


def write_scored(folder: Path, rows: int, is_dense: bool = False) -> dict[str, Any]:
    """Returns the config that evaluates it."""
    folder.mkdir()
    for first in range(0, rows, SCORED_FILE_ROWS):
        part = scored_rows(min(SCORED_FILE_ROWS, rows - first), first, is_dense)
        pq.write_table(pa.table(part), folder / f"{first}.parquet")
    return {"logs": {"path": str(folder), **ROLES}, "evaluate": {"policies": {"new": {"column": "p_new"}}}}


def best_actions(context: NDArray[np.float32]) -> NDArray[np.int64]:
    """The one rewarded action is the choice of a fixed, random network."""
    rng, width = np.random.default_rng(0), context.shape[1]
    first, second = rng.standard_normal((width, 32), np.float32), rng.standard_normal((32, ACTIONS), np.float32)
    return np.asarray((np.tanh(context @ first * (2 / width**0.5)) @ second).argmax(1))


def featured_rows(rows: int, width: int, seed: int) -> Columns:
    rng = np.random.default_rng([1, seed])
    context, action = rng.standard_normal((rows, width), np.float32), rng.integers(ACTIONS, size=rows)
    reward = (action == best_actions(context)).astype(np.float32)
    return {"x": context, "action": action, "p": np.full(rows, 1 / ACTIONS), "reward": reward}


def featured_parts(rows: int, width: int) -> Iterator[Columns]:
    size = min(FILE_NUMBERS // width, -(-rows // 4))
    for first in range(0, rows, size):
        part = featured_rows(min(size, rows - first), width, first + 1)
        yield part | {"id": np.arange(first, first + len(part["p"]))}


def write_featured(folder: Path, rows: int, width: int) -> dict[str, Any]:
    """Returns the config's `logs`."""
    folder.mkdir()
    for index, part in enumerate(featured_parts(rows, width)):
        table = pa.table(part | {"x": as_column(part["x"])})
        pq.write_table(table, folder / f"{index}.parquet", row_group_size=1 << 16, use_dictionary=list(ROLES.values()))
    return {"path": str(folder), "id": "id", "features": ["x"], **ROLES}


def write_campaign(folder: Path, rows: int) -> dict[str, Any]:
    """Returns the config's `logs`."""
    made, roles = campaign("steps", rows, 0, folder), {role: role for role in ("action", "propensity", "reward")}
    return _written(folder, made.log) | {"features": list(made.others), **roles}


def write_pages(folder: Path, rows: int) -> dict[str, Any]:
    made = PAGE_WORLDS["pages, rare clicks"].draw(rows, np.random.default_rng(0))
    return _written(folder, made.table()) | {"features": list(made.others), **made.roles()}


def write_prices(folder: Path, rows: int) -> dict[str, Any]:
    made = PRICE_WORLDS["price, rare buyers"].draw(rows, np.random.default_rng(0))
    return _written(folder, made.table()) | {"features": list(made.others), **made.roles()}


def write_requests(folder: Path, rows: int) -> dict[str, Any]:
    folder.mkdir()
    world = recommender.World(0)
    return recommender.write_log(world, world.requests(rows), str(folder / "log.parquet"))[0] | {"fixed_logger": True}


def _written(folder: Path, log: pd.DataFrame) -> dict[str, Any]:
    folder.mkdir()
    log.rename_axis("id").reset_index().to_parquet(path := str(folder / "log.parquet"), row_group_size=1 << 16)
    return {"path": path, "id": "id", "fixed_logger": True}
