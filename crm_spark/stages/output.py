"""Writing and reading the results and statistics in the `output` folder."""

import errno
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from crm_spark.errors import ConfigError, CrmSparkError
from crm_spark.estimation.plan import Plan
from crm_spark.estimation.statistics import Cell, Statistics
from crm_spark.findings import Record
from crm_spark.io.folder import Folder

STATISTICS_FORMAT_VERSION = 3
MAP_COLUMNS = ("means", "comoments", "sums", "maxima")
STATISTICS_SCHEMA = pa.schema(
    {"policy": pa.string(), "group": pa.string(), "partition": pa.int32(), "segment": pa.string()}
    | {"rows": pa.int64(), "units": pa.int64()}
    | dict.fromkeys(MAP_COLUMNS, pa.map_(pa.string(), pa.float64()))
    | {"tables": pa.string()}
)
CHECKPOINTS = "checkpoints"
STAGE_KEY = re.compile("[0-9a-f]{24}")
# How a mounted object store, or a network disk, says that it has no locks.
NO_LOCK_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class Output(Folder):
    """The config's `output` folder, which holds the commands' results, statistics and checkpoints."""

    def write_result(self, step: str, result: Record) -> None:
        """Write a command's result as `STEP.json`, since cluster deploy modes hide a job's stdout and exit code."""
        self.write(f"{step}.json", result.model_dump_json(indent=2).encode())

    def remove_checkpoints(self) -> None:
        """Remove the checkpoints of every training, and nothing that the user keeps in a folder of the same name."""
        for name in self.names_in(CHECKPOINTS):
            if STAGE_KEY.match(name):
                self.remove(f"{CHECKPOINTS}/{name}")
        if not self.names_in(CHECKPOINTS):
            self.remove(CHECKPOINTS)

    def remember_model(self, uri: str | None) -> None:
        """Record the version that `train` or `register` gave, which `gate` then judges by default."""
        self.write("model.json", json.dumps({"model_uri": uri}).encode())

    def last_model(self, name: str) -> str | None:
        """Return the URI of the version that `train` or `register` last gave, or None if training kept no run.

        If this folder has no record of either, return the latest version of the registered model `name`.
        """
        record = self.read("model.json") or self.read("train.json")
        return json.loads(record)["model_uri"] if record else f"models:/{name}/latest"

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Lock the folder during the block, and raise if another job holds it.

        The system frees the lock if its holder dies. A remote folder, or one on a mount without locks, is not locked.
        """
        with self._acquire_lock():
            yield

    def _acquire_lock(self) -> AbstractContextManager[object]:
        if self.local is None:
            return nullcontext()
        try:
            # A marker file in place of a lock would outlive a killed job, and refuse every later one.
            return FileLock(self.local / ".lock", timeout=0, fallback_to_soft=False).acquire()
        except Timeout:
            raise CrmSparkError(
                f"Another job is training or gating in {self.path('')}. Run again once it ends."
            ) from None
        except OSError as error:
            if error.errno not in NO_LOCK_ERRNOS:
                raise
            return nullcontext()


def statistics_to_parquet(cells: Iterable[Cell], plans: Mapping[str, Plan], extra: Mapping[str, Any] = {}) -> bytes:
    """Return a Parquet file with a row for each cell, and with each policy's plan and `extra` in its header."""
    header = {
        "format_version": STATISTICS_FORMAT_VERSION,
        "plans": {name: plan.model_dump() for name, plan in plans.items()},
        **extra,
    }
    schema = STATISTICS_SCHEMA.with_metadata({"crm_spark": json.dumps(header)})
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist([_cell_to_row(cell) for cell in cells], schema), sink)
    return bytes(sink.getvalue().to_pybytes())


def statistics_from_parquet(content: bytes) -> tuple[list[Cell], dict[str, Plan], dict[str, Any]]:
    """Return the cells, each policy's plan and the rest of the header, from a file of `statistics_to_parquet`."""
    table = pq.read_table(pa.BufferReader(content))
    header = json.loads(table.schema.metadata[b"crm_spark"])
    if header["format_version"] > STATISTICS_FORMAT_VERSION:
        raise ConfigError("These statistics were stored by a later release. Upgrade crm_spark.")
    cells = [_cell_from_row(row) for row in table.to_pylist()]
    # The plans of format 1 do not say how they bet.
    defaults = {"betting": "preset"} if header["format_version"] == 1 else {}
    plans = {name: Plan.model_validate(defaults | plan) for name, plan in header.pop("plans").items()}
    return cells, plans, header


def _cell_to_row(cell: Cell) -> dict[str, Any]:
    return {
        "policy": cell.policy,
        "group": cell.group,
        "partition": cell.partition,
        "segment": None if cell.segment is None else json.dumps(cell.segment),
        **dict(cell.statistics),
        "tables": json.dumps(cell.statistics.tables),
    }


def _cell_from_row(row: Mapping[str, Any]) -> Cell:
    statistics = Statistics(
        rows=row["rows"],
        units=row["units"],
        tables=json.loads(row.get("tables", "{}")),
        **{name: dict(row[name]) for name in MAP_COLUMNS},
    )
    segment = row["segment"] and json.loads(row["segment"])
    return Cell(row["policy"], row["group"], row["partition"], segment, statistics)
