"""Raw rows to encoded rows. Training, the gate, `score` and the served model all read their rows through this."""

from collections.abc import Mapping

import pyarrow as pa

from .features import FeatureEncoder
from .kinds import space_of
from .spec import Spec


class Encoder:
    """`items` is the optional item table: one row per id, with that item's features."""

    def __init__(self, spec: Spec, items: pa.Table | None = None) -> None:
        self._context = FeatureEncoder(spec.inputs)
        self.space = space_of(spec.actions)(spec, items)

    def schema(self) -> pa.Schema:
        """Of encoded rows with their logged action."""
        return pa.schema(self._context.types() | self.space.types())

    def encode(self, columns: Mapping[str, pa.Array], rows: int, action: pa.Array | None = None) -> pa.RecordBatch:
        return pa.RecordBatch.from_pydict(
            self._context.encode(columns, rows) | self.space.encode(columns, rows, action)
        )
