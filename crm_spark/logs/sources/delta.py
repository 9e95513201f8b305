"""One version of a Delta table, from its log, through the `deltalake` package."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql.types import StructType

from crm_spark.errors import ConfigError

from .connectors import connector_needed, library_failed, library_needed
from .files import for_libraries
from .live_files import FIELD_ID, LiveFile, Snapshot, storage_options, utc_time
from .table_folders import TableFolder

if TYPE_CHECKING:
    from deltalake import DeltaTable

# The protocol's reader features that this module follows. Any other may change what a file's rows mean.
FEATURES = {"columnMapping", "deletionVectors", "timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"}
# These matter only to a column of the type, which Spark then knows or refuses.
FEATURES |= {"variantType", "variantType-preview"}


def delta_snapshot(folder: TableFolder, options: Mapping[str, str]) -> Snapshot:
    """Return the latest version, or the one that `versionAsOf` or `timestampAsOf` names."""
    try:
        from deltalake import DeltaTable
    except ImportError:
        raise library_needed(folder) from None
    storage = storage_options(folder, options, ("versionasof", "timestampasof"))
    wanted = _version_wanted({key.lower(): value for key, value in options.items()})
    try:
        table = DeltaTable(for_libraries(folder.root), storage_options=storage or None)
        if wanted is not None:
            table.load_as_version(wanted)
        _require_no_later_than(table, wanted)
        return _snapshot(folder, table)
    except ConfigError:
        raise
    except Exception as error:  # the package raises its own, Arrow's and plain exceptions
        raise library_failed(folder, error) from None


def _version_wanted(options: Mapping[str, str]) -> int | datetime | None:
    version, moment = options.get("versionasof"), options.get("timestampasof")
    if version and moment:
        raise ConfigError("Give the option versionAsOf or timestampAsOf, not both.")
    try:
        if moment:
            return utc_time(moment)
        return int(version) if version else None
    except ValueError:
        raise ConfigError("versionAsOf must be a whole number, and timestampAsOf like 2026-03-21 10:00:00.") from None


def _require_no_later_than(table: "DeltaTable", wanted: int | datetime | None) -> None:
    """For a time before the first commit, the package gives that commit and no error."""
    if wanted is None or isinstance(wanted, int):
        return
    commits = [one for one in table.history() if one.get("version") == table.version()]
    if commits and commits[0].get("timestamp", 0) > wanted.timestamp() * 1000 + 1000:
        raise ConfigError("timestampAsOf is before the table's first version. Give a later time.")


def _snapshot(folder: TableFolder, table: "DeltaTable") -> Snapshot:
    features = set(table.protocol().reader_features or ())
    if unknown := features - FEATURES:
        raise connector_needed(folder, f"it uses the feature {min(unknown)}")
    metadata, fields = table.metadata(), json.loads(table.schema().to_json())
    mapping = metadata.configuration.get("delta.columnMapping.mode", "none")
    deleted = _deleted_positions(table) if "deletionVectors" in features else {}
    actions = pa.table(table.get_add_actions(flatten=False))
    partitions = {
        name: pc.struct_field(actions["partition"], [name]).cast(pa.string()).to_pylist()
        for name in (metadata.partition_columns if len(actions) else ())
    }
    files = []
    for index, path in enumerate(actions["path"].to_pylist()):
        is_absolute = re.match(r"[\w+.-]+:/", path)
        location = unquote(path) if is_absolute else f"{folder.root}/{unquote(path)}"
        # The protocol stores a null partition value as an empty text.
        partition = {name: values[index] or None for name, values in partitions.items()}
        uri = path if is_absolute else table.table_uri + path
        files.append(LiveFile(location, partition, deleted.pop(unquote(uri), ())))
    if deleted:
        raise connector_needed(folder, "its deletion vectors could not be matched with its files")
    return Snapshot(
        f"delta version {table.version()}",
        StructType.fromJson(_renamed(fields, "none")),
        StructType.fromJson(_renamed(fields, mapping)),
        files,
        metadata.partition_columns,
    )


def _deleted_positions(table: "DeltaTable") -> dict[str, list[int]]:
    positions = {}
    for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
        for file, kept in zip(batch["filepath"].to_pylist(), batch["selection_vector"], strict=True):
            positions[unquote(file)] = np.flatnonzero(~kept.values.to_numpy(zero_copy_only=False)).tolist()
    return positions


def _renamed(kind: Any, mapping: str) -> Any:
    """Return a type of the table's schema as the files store it under this mode of column mapping."""
    if isinstance(kind, str):
        return kind
    if kind["type"] != "struct":
        inner = {key: _renamed(kind[key], mapping) for key in ("elementType", "keyType", "valueType") if key in kind}
        return kind | inner | {key: True for key in ("containsNull", "valueContainsNull") if key in kind}
    fields = []
    for one in kind["fields"]:
        name = one["name"] if mapping == "none" else one["metadata"]["delta.columnMapping.physicalName"]
        metadata = {FIELD_ID: one["metadata"]["delta.columnMapping.id"]} if mapping == "id" else {}
        fields.append({"name": name, "type": _renamed(one["type"], mapping), "nullable": True, "metadata": metadata})
    return {"type": "struct", "fields": fields}
