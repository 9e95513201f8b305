"""Running some work for each policy on a bounded sample of the select fold, in one task."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyarrow as pa
from pyspark.sql import Column
from pyspark.sql import functions as F

from crm_spark.logs.encoding import row_identity_hash
from crm_spark.logs.log import Log
from crm_spark.logs.split import in_fold
from crm_spark.policy.policy import Policy
from crm_spark.policy.spec import Spec
from crm_spark.policy.storage import from_files, to_files
from crm_spark.spark.sample_task import run_on_sample

from .measure import model_inputs

SAMPLE_NUMBERS = 20_000_000
NUMBERS_OF_CANDIDATES = 1000  # a guess for a row, since each has its own

PolicyWork = Callable[[Policy, pa.RecordBatch, Mapping[str, str]], Any]


def on_select_sample(
    log: Log,
    policies: Sequence[Policy],
    rows: int,
    work: PolicyWork,
    also: Sequence[Column] = (),
    folds: Sequence[str] = ("select",),
) -> list[Any] | None:
    """Return `work(policy, sample, inputs)` for each policy, or None if the `folds` are empty.

    The sample has at most so many `rows`, and fewer where they are wide. `inputs` maps the policies' raw columns to the
    sample's, which also has each row's `weight`, and the columns in `also`.
    """
    files = [to_files(policy) for policy in policies]
    inputs = model_inputs(log, policies)
    rows = min(rows, SAMPLE_NUMBERS // _numbers_in_a_row(policies[0].spec))
    columns = [*map(F.col, dict.fromkeys(inputs.values())), log.row_weight.alias("weight"), *also]

    def for_each_policy(sample: pa.RecordBatch) -> list[Any]:
        return [work(from_files(policy_files), sample, inputs) for policy_files in files]

    results: list[Any] | None = run_on_sample(
        in_fold(log, *folds).frame, row_identity_hash(log), rows, columns, for_each_policy
    )
    return results


def _numbers_in_a_row(spec: Spec) -> int:
    numbers = spec.inputs.dense_width + len(spec.actions.ids)
    if spec.actions.item_inputs.features:
        numbers += NUMBERS_OF_CANDIDATES
    return numbers * len(spec.actions.page.slots) if spec.actions.page else numbers
