"""Drawing an action for every row of a frame, on the executors."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T
from pyspark.sql.pandas.types import from_arrow_type

from crm_spark.policy.policy import Policy
from crm_spark.policy.serving.arms import Arm, assign_arms
from crm_spark.policy.serving.new_actions import decide_with_new_actions
from crm_spark.policy.spec import PolicyError
from crm_spark.policy.storage import PolicyFiles, from_files, to_files

from .arrow import map_in_arrow, raw_columns, slice_batches

# Finding one row that fails takes several tries, so a task stops at this many.
MOST_REFUSALS = 200
EXAMPLES = 3


@dataclass(frozen=True)
class Arms:
    """How the rows are shared among the policies, with an arm for each."""

    arms: Sequence[Arm]
    unit: str | None  # the frame's column by which they are assigned. Without one, each row is drawn


class _Deciders:
    """The policies, loaded in a task."""

    def __init__(self, files: Sequence[PolicyFiles], inputs: Mapping[str, str], arms: Arms | None) -> None:
        self.policies = [from_files(policy_files).in_double_precision() for policy_files in files]
        self._inputs = inputs
        self._arms = arms

    def decide(self, batch: pa.RecordBatch) -> Iterator[tuple[int, pa.RecordBatch, dict[str, pa.Array]]]:
        """Yield each policy's position, its rows and its decisions."""
        arms = self._arms.arms if self._arms else [Arm("", "")]
        units = batch[self._arms.unit] if self._arms and self._arms.unit else None
        acting = assign_arms(arms, units, len(batch))
        for index, (policy, arm) in enumerate(zip(self.policies, arms, strict=True)):
            rows = batch.filter(pa.array(acting == index))
            if len(rows):
                columns = raw_columns(rows, self._inputs)
                yield index, rows, decide_with_new_actions(policy, columns, len(rows), most=arm.most_for_new)

    def refusals(self, batch: pa.RecordBatch) -> Iterator[tuple[pa.RecordBatch, str]]:
        """Yield each row that cannot be decided, with the reason, by halving the batch."""
        try:
            list(self.decide(batch))
        except PolicyError as error:
            if len(batch) == 1:
                yield batch, str(error)
            else:
                yield from self.refusals(batch.slice(0, len(batch) // 2))
                yield from self.refusals(batch.slice(len(batch) // 2))


def decide(
    frame: DataFrame, policies: Sequence[Policy], inputs: Mapping[str, str], arms: Arms | None, listed: bool
) -> DataFrame:
    """Add `action`, `propensity`, `model` (a position in `policies`) and, if `listed`, `actions` and `probabilities`.

    Without `arms` there is one policy.
    """
    id_types = {policy.spec.actions.id_type for policy in policies}
    types = policies[0].output_types(id_types.pop() if len(id_types) == 1 else "string")
    added = types if listed else {name: types[name] for name in ("action", "propensity")}
    fields = [T.StructField(name, from_arrow_type(kind)) for name, kind in (added | {"model": pa.int64()}).items()]
    schema = T.StructType([*frame.schema, *fields])
    files = [to_files(policy) for policy in policies]

    def decide_partition(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        deciders = _Deciders(files, inputs, arms)
        for batch in slice_batches(batches, deciders.policies, inputs):
            for index, rows, decisions in deciders.decide(batch):
                columns = [decisions[name].cast(kind) for name, kind in added.items()]
                model = pa.array(np.full(len(rows), index))
                yield pa.RecordBatch.from_arrays([*rows.columns, *columns, model], schema.names)

    return map_in_arrow(frame, decide_partition, schema)


def count_undecidable_rows(
    frame: DataFrame, policies: Sequence[Policy], inputs: Mapping[str, str], arms: Arms | None, label: Column | None
) -> tuple[int, list[str], bool]:
    """Return how many rows `decide` refuses, some of their reasons with their `label`, and whether all were counted."""
    files = [to_files(policy) for policy in policies]

    def find_refusals(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        deciders = _Deciders(files, inputs, arms)
        # Measuring a slice reads the rows' lists, which is one of the things that may fail.
        refusals = (refusal for batch in slice_batches(batches, [], inputs) for refusal in deciders.refusals(batch))
        refused = [(row["label"][0].as_py(), reason.rstrip(".")) for row, reason in islice(refusals, MOST_REFUSALS)]
        examples = [f"{reason} (id {name})" if name else reason for name, reason in refused[:EXAMPLES]]
        yield pa.RecordBatch.from_arrays(
            [pa.array([len(refused)]), pa.array([examples], pa.list_(pa.string()))], ["rows", "examples"]
        )

    labelled = frame.withColumn("label", F.lit("") if label is None else label)
    tasks = map_in_arrow(labelled, find_refusals, "rows long, examples array<string>").collect()
    examples = list(dict.fromkeys(example for task in tasks for example in task.examples))
    are_all_counted = all(task.rows < MOST_REFUSALS for task in tasks)
    return sum(task.rows for task in tasks), examples[:EXAMPLES], are_all_counted
