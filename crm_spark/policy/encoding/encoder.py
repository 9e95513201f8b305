"""Encoding whole raw rows. Training, the gate, `score` and the served model all read their rows through this."""

from collections.abc import Mapping

import pyarrow as pa

from ..actions.space import space_of
from ..external.choosers import chooser_probabilities
from ..spec import Spec
from .derived import derived_columns
from .features import FeatureEncoder, as_rows


class Encoder:
    """The encoder of a row's context, of what it offers, and of its logged action.

    `items` is the optional item table, with one row for each id. `foreign` is a zipped MLflow model.
    """

    def __init__(self, spec: Spec, items: pa.Table | None = None, foreign: bytes = b"") -> None:
        self._chooser = spec.chooser
        self._foreign = foreign
        self._features = spec.features
        self._context = FeatureEncoder(spec.inputs)
        self.space = space_of(spec.actions)(spec, items)

    def schema(self) -> pa.Schema:
        """Return the schema of encoded rows that have their logged action."""
        return pa.schema(self._context.types() | self.space.types())

    def encode(self, columns: Mapping[str, pa.Array], rows: int, action: pa.Array | None = None) -> pa.RecordBatch:
        """Encode raw columns. For a constant, a rule or a foreign model, the dense inputs are its probabilities."""
        derived = derived_columns(self._features, columns, rows)
        context = self._context.encode({**columns, **derived, **self.space.implicit_features(columns, rows)}, rows)
        if self._chooser is not None:
            context = {
                "dense": as_rows(
                    chooser_probabilities(self._chooser, self._foreign, self.space.vocabulary, columns, rows)
                )
            }
        return pa.RecordBatch.from_pydict(context | self.space.encode(columns, rows, action))
