"""Helpers for `mapInArrow`: slicing a task's batches, sending it large work, and collecting Arrow tables."""

import hashlib
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import pyarrow as pa
from pyspark import cloudpickle
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import StructType

from .session import is_classic

if TYPE_CHECKING:
    from crm_spark.policy.policy import Policy

# Rows are encoded and scored in slices of about this many numbers, however wide the features or candidates are.
SLICE_NUMBERS = 1 << 22
# Connect refuses a plan of over 128 MB, and is sent it again for every query.
MOST_BYTES_IN_A_PLAN = 1 << 20

Work = Callable[[Iterable[pa.RecordBatch]], Iterator[pa.RecordBatch]]
_files_sent: "WeakKeyDictionary[SparkSession, set[str]]" = WeakKeyDictionary()


def raw_columns(batch: pa.RecordBatch, inputs: Mapping[str, str]) -> dict[str, pa.Array]:
    """Return a batch's columns under the user's own names, which `inputs` maps to the batch's."""
    return {name: batch[column] for name, column in inputs.items()}


def slice_batches(
    batches: Iterable[pa.RecordBatch], policies: list["Policy"], inputs: Mapping[str, str]
) -> Iterator[pa.RecordBatch]:
    """Yield the batches in slices small enough for a forward pass of any of these policies."""
    for batch in batches:
        columns = raw_columns(batch, inputs)
        widest = max((_numbers_per_row(policy, columns) for policy in policies), default=1000)
        rows = max(1, SLICE_NUMBERS // widest)
        for start in range(0, len(batch), rows):
            yield batch.slice(start, rows)


def _numbers_per_row(policy: "Policy", columns: Mapping[str, pa.Array]) -> int:
    spec = policy.spec
    return spec.inputs.dense_width + sum(spec.hidden) + (1 + spec.draws) * policy.encoder.space.numbers_per_row(columns)


def map_in_arrow(frame: DataFrame, work: Work, schema: StructType | str, barrier: bool = False) -> DataFrame:
    """Call `mapInArrow` with work that may be large, because it holds weights.

    A classic session broadcasts large work. Connect would put it in the plan, so there it is sent once, as a file.
    """
    spark = frame.sparkSession
    if is_classic(spark):
        return frame.mapInArrow(work, schema, barrier)
    content = cloudpickle.dumps(work)
    if len(content) < MOST_BYTES_IN_A_PLAN:
        return frame.mapInArrow(work, schema, barrier)
    name = f"crm-spark-{hashlib.sha256(content).hexdigest()}"
    sent = _files_sent.setdefault(spark, set())
    if name not in sent:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / name
            path.write_bytes(content)
            spark.addArtifact(str(path), file=True)
        sent.add(name)

    def load_and_work(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        from pyspark import SparkFiles

        loaded: Work = cloudpickle.loads(Path(SparkFiles.get(name)).read_bytes())
        return loaded(batches)

    return frame.mapInArrow(load_and_work, schema, barrier)


def collect_table(frame: DataFrame) -> pa.Table:
    """Collect a small frame, which must have rows, as an Arrow table. Spark 3.5 has no `toArrow`."""

    def serialise(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, batch.schema) as writer:
                writer.write_batch(batch)
            yield pa.RecordBatch.from_pydict({"stream": [sink.getvalue().to_pybytes()]})

    streams = frame.mapInArrow(serialise, "stream binary").collect()
    return pa.concat_tables(pa.ipc.open_stream(bytes(row.stream)).read_all() for row in streams)
