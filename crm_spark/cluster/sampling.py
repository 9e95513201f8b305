"""Batch decisions: sampling an action for every row on the executors."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import types as T
from pyspark.sql.pandas.types import from_arrow_type

from crm_spark.policy.arms import in_challenger_arm
from crm_spark.policy.policy import Policy
from crm_spark.policy.storage import from_files, to_files

from .arrow import map_in_arrow, raw_columns, slices


@dataclass(frozen=True)
class Arms:
    unit: str  # the frame's column
    challenger_uri: str
    share: float


def decide(
    frame: DataFrame, policies: Sequence[Policy], inputs: Mapping[str, str], arms: Arms | None, listed: bool
) -> DataFrame:
    """Add `action`, `propensity`, `model` (a position in `policies`) and, if `listed`, `actions` and `probabilities`.

    With `arms`, the policies are the control and the challenger.
    """
    kinds = {policy.spec.actions.id_type for policy in policies}
    types = policies[0].output_types(kinds.pop() if len(kinds) == 1 else "string")
    added = types if listed else {name: types[name] for name in ("action", "propensity")}
    fields = [T.StructField(name, from_arrow_type(kind)) for name, kind in (added | {"model": pa.int64()}).items()]
    schema, files = T.StructType([*frame.schema, *fields]), [to_files(policy) for policy in policies]

    def decide_partition(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        loaded = [from_files(one).in_double_precision() for one in files]
        for batch in slices(batches, loaded, inputs):
            acting = (
                in_challenger_arm(batch[arms.unit], arms.challenger_uri, arms.share) if arms else np.zeros(len(batch))
            )
            for index, policy in enumerate(loaded):
                if len(rows := batch.filter(pa.array(acting == index))):
                    drawn = policy.decide(raw_columns(rows, inputs), len(rows))
                    columns = [drawn[name].cast(kind) for name, kind in added.items()]
                    yield pa.RecordBatch.from_arrays(
                        [*rows.columns, *columns, pa.array(np.full(len(rows), index))], schema.names
                    )

    return map_in_arrow(frame, decide_partition, schema)
