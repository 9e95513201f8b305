"""Arrow on both sides of `mapInArrow`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

import pyarrow as pa
from pyspark.sql import DataFrame

if TYPE_CHECKING:
    from crm_spark.policy.policy import Policy

# Rows are encoded and scored in slices of about this many numbers, however wide the features or candidates are.
SLICE_NUMBERS = 1 << 22


def raw_columns(batch: pa.RecordBatch, inputs: Mapping[str, str]) -> dict[str, pa.Array]:
    """The batch's columns under the user's own names."""
    return {name: batch[column] for name, column in inputs.items()}


def slices(
    batches: Iterable[pa.RecordBatch], policies: list["Policy"], inputs: Mapping[str, str]
) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        columns = raw_columns(batch, inputs)
        widths = (
            p.spec.inputs.dense_width + sum(p.spec.hidden) + p.encoder.space.numbers_per_row(columns) for p in policies
        )
        rows = max(1, SLICE_NUMBERS // max(widths, default=1000))
        yield from (batch.slice(start, rows) for start in range(0, len(batch), rows))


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
