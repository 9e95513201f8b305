"""Arrow on both sides of `mapInArrow`."""

from collections.abc import Iterable, Iterator, Mapping

import pyarrow as pa
from pyspark.sql import DataFrame

from crm_spark.policy.spec import Spec

# Rows are encoded and scored in slices of about this many numbers, however wide the features or candidates are.
SLICE_NUMBERS = 1 << 22


def raw_columns(batch: pa.RecordBatch, inputs: Mapping[str, str]) -> dict[str, pa.Array]:
    """The batch's columns under the user's own names."""
    return {name: batch[column] for name, column in inputs.items()}


def slices(batches: Iterable[pa.RecordBatch], specs: list[Spec], inputs: Mapping[str, str]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        rows = max(1, SLICE_NUMBERS // max(_numbers_per_row(spec, batch, inputs) for spec in specs))
        for start in range(0, len(batch), rows):
            yield batch.slice(start, rows)


def _numbers_per_row(spec: Spec, batch: pa.RecordBatch, inputs: Mapping[str, str]) -> int:
    actions, per_action = len(spec.actions.ids), 1
    if spec.actions.kind == "candidates":
        per_action = spec.actions.item_inputs.dense_width + 2 * spec.embedding_size
        if spec.actions.offered_column:
            actions = max(batch[inputs[spec.actions.offered_column]].value_lengths().to_pylist(), default=1)
    return spec.inputs.dense_width + sum(spec.hidden) + actions * per_action


def collect_table(frame: DataFrame) -> pa.Table:
    """A small table that has rows, on the driver. Spark 3.5 has no `toArrow`."""

    def serialise(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, batch.schema) as writer:
                writer.write_batch(batch)
            yield pa.RecordBatch.from_pydict({"stream": [sink.getvalue().to_pybytes()]})

    streams = frame.mapInArrow(serialise, "stream binary").collect()
    return pa.concat_tables(pa.ipc.open_stream(bytes(row.stream)).read_all() for row in streams)
