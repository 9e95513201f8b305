"""Raw rows to encoded rows: the context, the actions on offer and the logged action."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .features import FeatureEncoder, as_ids, as_lists, as_rows, list_lengths, positions_in
from .spec import PolicyError, Spec


def _fields(structs: pa.Array) -> dict[str, pa.Array]:
    return {field.name: values for field, values in zip(structs.type, structs.flatten(), strict=True)}


class Encoder:
    """`items` is the optional item table: one row per id, with that item's features."""

    def __init__(self, spec: Spec, items: pa.Table | None = None) -> None:
        self._actions = spec.actions
        self._context = FeatureEncoder(spec.inputs)
        self._item = FeatureEncoder(spec.actions.item_inputs)
        self._ids = pa.array(spec.actions.ids, pa.string())
        self._items = {} if items is None else {name: items[name].combine_chunks() for name in items.column_names}

    def schema(self) -> pa.Schema:
        """Of encoded rows with their logged action."""
        fields, width = self._context.types(), len(self._ids)
        if self._actions.kind == "candidates":
            fields["items"] = pa.large_list(pa.struct(self._item.types()))
        elif self._actions.offered_column is not None:
            fields["eligible"] = pa.list_(pa.uint8(), width)
        fields["action"] = pa.list_(pa.float32(), width) if self._actions.kind == "multilabel" else pa.int64()
        return pa.schema(fields)

    def offered(self, columns: Mapping[str, pa.Array], rows: int) -> pa.Array:
        """Each row's action ids, as strings, in the order of the network's outputs."""
        if self._actions.kind != "candidates" or self._actions.offered_column is None:
            everything = self._ids.take(np.tile(np.arange(len(self._ids)), rows))
            return as_lists(np.full(rows, len(self._ids)), everything)
        listed = self._listed(columns)
        return as_lists(list_lengths(listed), self._listed_ids(listed))

    def encode(self, columns: Mapping[str, pa.Array], rows: int, action: pa.Array | None = None) -> pa.RecordBatch:
        encoded = self._context.encode(columns, rows)
        if self._actions.kind == "candidates":
            offered = self.offered(columns, rows)
            encoded["items"] = self._encode_items(columns, offered)
            if action is not None:
                encoded["action"] = _position_among(offered, action)
        elif self._actions.kind == "multilabel":
            if action is not None:
                encoded["action"] = self._encode_labels(action)
        else:
            if self._actions.offered_column is not None:
                encoded["eligible"] = self._encode_eligible(self._listed(columns))
            if action is not None:
                encoded["action"] = pa.array(positions_in(action, self._ids))
        return pa.RecordBatch.from_pydict(encoded)

    def _listed(self, columns: Mapping[str, pa.Array]) -> pa.Array:
        name = self._actions.offered_column
        listed = columns.get(name or "")
        if listed is None or not hasattr(listed, "value_lengths") or not list_lengths(listed).all():
            raise PolicyError(f"The policy needs the column {name!r}, with a list of one action or more in each row.")
        return listed

    def _listed_ids(self, listed: pa.Array) -> pa.Array:
        entries = listed.flatten()
        ids = _fields(entries).get(self._actions.id_field) if pa.types.is_struct(entries.type) else entries
        if ids is None or ids.null_count:
            raise PolicyError(f"Every entry of {self._actions.offered_column!r} needs an id.")
        return as_ids(ids)

    def _encode_eligible(self, listed: pa.Array) -> pa.Array:
        position = positions_in(self._listed_ids(listed), self._ids)
        row = np.repeat(np.arange(len(listed)), list_lengths(listed))
        eligible = np.zeros((len(listed), len(self._ids)), np.uint8)
        eligible[row[position >= 0], position[position >= 0]] = 1
        return as_rows(eligible)

    def _encode_labels(self, action: pa.Array) -> pa.Array:
        if (list_lengths(action) != len(self._ids)).any():
            raise PolicyError(f"The policy has {len(self._ids)} labels, but a logged action has another number.")
        return pa.FixedSizeListArray.from_arrays(action.flatten().cast(pa.float32()), len(self._ids))

    def _encode_items(self, columns: Mapping[str, pa.Array], offered: pa.Array) -> pa.Array:
        ids, fields = offered.flatten(), {}
        if self._items:
            found = pc.index_in(ids, self._items[self._actions.id_field])
            fields = {name: values.take(found) for name, values in self._items.items()}
        if self._actions.offered_column is not None:
            entries = self._listed(columns).flatten()
            if pa.types.is_struct(entries.type):
                fields |= _fields(entries)
        encoded = self._item.encode(fields | {self._actions.id_field: ids}, len(ids))
        return as_lists(list_lengths(offered), pa.StructArray.from_arrays(list(encoded.values()), list(encoded)))


def _position_among(offered: pa.Array, action: pa.Array) -> pa.Array:
    lengths = list_lengths(offered)
    row = np.repeat(np.arange(len(offered)), lengths)
    matches = np.flatnonzero(np.asarray(pc.equal(offered.flatten(), action.cast(pa.string()).take(row))))
    position = np.full(len(offered), -1)
    position[row[matches]] = matches - (np.cumsum(lengths) - lengths)[row[matches]]
    return pa.array(position)
