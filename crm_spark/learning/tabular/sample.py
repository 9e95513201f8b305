"""A bounded sample of a log as arrays, with its columns binned. Every rank gets the same, however many there are."""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray

from crm_spark.policy.actions.kinds import KINDS
from crm_spark.policy.encoding.batch import Batch
from crm_spark.policy.spec import Spec

from ..engine import ranks
from ..engine.shard import Shard

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

SAMPLE_ROWS, SAMPLE_NUMBERS = 1_000_000, 60_000_000
# Fitting holds several scores for each row and action. Many actions need the rows more than the memory, though.
NUMBERS_OF_AN_ACTION, COUNTED_ACTIONS = 8, 24
MOST_ACTIONS, MOST_INPUTS = 100, 1000
QUANTILES = (0.02, *np.arange(1, 20) / 20, 0.98)
FOLDS = 6


def why_not_a_table(spec: Spec, may_be_cells: bool = False) -> str | None:
    """Return what the tabular models need and this log lacks, or None if they can read it.

    With `may_be_cells`, the cells of a continuous range count as a fixed set of actions.
    """
    is_listed = KINDS[spec.for_one_slot.actions.kind].is_fixed_set or (may_be_cells and spec.actions.edges)
    if not is_listed or len(spec.actions.ids) > MOST_ACTIONS:
        return f"a fixed set of at most {MOST_ACTIONS} actions"
    if spec.module or any(feature.slots and not feature.is_plain for feature in spec.inputs.features):
        return "plain columns, with no sparse vector and no policy.module"
    if spec.inputs.dense_width > MOST_INPUTS:
        return f"at most {MOST_INPUTS:,} numbers in a row"
    return None


@dataclass(frozen=True)
class BinnedColumn:
    """Each row's bin in one column. A category has a bin for each value, and a last one for a missing value."""

    bins: NDArray[np.int32 | np.int16]
    size: int
    inputs: slice  # the dense inputs that it came from
    edges: NDArray[np.float32] | None = None  # between a number's bins
    slots: slice | None = None  # for a category of many values, in place of inputs


@dataclass(frozen=True)
class BinnedSample:
    """The sampled rows' inputs, bins and feedback."""

    dense: NDArray[np.float32]
    columns: list[BinnedColumn]
    action: Integers
    offered: NDArray[np.bool_]  # rows × actions
    reward: Floats
    propensity: Floats  # of the logged action, or of its whole cell in a continuous range
    weight: Floats  # with a mean of 1
    fold: Integers  # for cross-validation. A unit's rows share one

    @classmethod
    def of(cls, spec: Spec, shard: Shard) -> "BinnedSample":
        """Draw the sample from all ranks' shards. All ranks must call it together."""
        actions = 0 if spec.actions.edges else min(len(spec.actions.ids), COUNTED_ACTIONS)
        width = spec.inputs.dense_width + NUMBERS_OF_AN_ACTION * actions
        sample = cls._from_rows(spec, gather_sample(spec, shard, width, _with_known_action))
        _release_arrow_memory()
        return sample

    @classmethod
    def _from_rows(cls, spec: Spec, rows: pa.RecordBatch) -> "BinnedSample":
        """Return the gathered rows as arrays, with their weights rescaled to a mean of 1."""

        def floats(name: str) -> Floats:
            return np.asarray(rows[name].to_numpy().astype(float))

        batch = Batch.from_arrow(rows)
        action = batch.logged.numpy()
        all_offered = np.broadcast_to(True, (len(rows), len(spec.actions.ids)))
        propensity = np.exp(floats("log_propensity"))
        if spec.actions.edges:
            propensity *= np.diff(spec.actions.edges)[action]
        weight = floats("weight")
        return cls(
            dense=batch.context.dense.numpy(),
            columns=list(_bin_columns(spec, batch)),
            action=action,
            offered=all_offered if batch.offered is None else batch.offered.numpy(),
            reward=1 - floats("loss"),
            propensity=propensity,
            weight=weight / weight.mean(),
            fold=(floats("lot") * 2**24).astype(np.int64) % FOLDS,
        )


def gather_sample(
    spec: Spec, shard: Shard, width: int, narrow: Callable[[pa.RecordBatch], pa.RecordBatch]
) -> pa.RecordBatch:
    """Return a bounded sample of all ranks' rows, in an order that does not depend on the ranks.

    Of a large log, the rows with an unusual reward are kept most often, since they say the most, and each kept row's
    weight is divided by its chance. `width` is how many numbers a row holds once `narrow` has cut what is not needed.
    """

    def surprise(rows: pa.RecordBatch) -> Floats:
        return np.asarray(np.abs(1 - rows["loss"].to_numpy().astype(float) - spec.reward_mean) + 1e-12)

    local_sums = [float(shard.rows), sum(float(surprise(rows).sum()) for rows in shard.blocks())]
    count, total_surprise = ranks.all_sum(torch.tensor(local_sums, dtype=torch.float64)).tolist()
    share = min(SAMPLE_ROWS, SAMPLE_NUMBERS // width) / count
    sink = io.BytesIO()
    with pa.ipc.new_stream(sink, shard.schema) as writer:
        for rows in map(narrow, shard.blocks()):
            chance = np.ones(len(rows))
            if share < 1:
                chance = np.minimum(1.0, share * (1 + surprise(rows) * count / total_surprise) / 2)
            weight = pa.array(rows["weight"].to_numpy() / chance, pa.float32())
            reweighted = rows.set_column(rows.schema.get_field_index("weight"), rows.schema.field("weight"), weight)
            writer.write_batch(reweighted.filter(pa.array(rows["lot"].to_numpy() < chance)))
    parts = (pa.ipc.open_stream(content).read_all() for content in ranks.all_gather(sink.getvalue()))
    order = [(name, "ascending") for name in ("lot", "action", "loss", "log_propensity")]
    sample = pa.concat_tables(parts).sort_by(order).combine_chunks().to_batches()[0]
    _release_arrow_memory()
    return sample


def _with_known_action(rows: pa.RecordBatch) -> pa.RecordBatch:
    """Drop the rows whose action the policy does not know, which a refit may meet."""
    return rows.filter(pc.greater_equal(rows["action"], 0))


def _release_arrow_memory() -> None:
    """Give back what Arrow's copies of the sample took, which it would keep and NumPy cannot use."""
    pa.default_memory_pool().release_unused()


def _bin_columns(spec: Spec, batch: Batch) -> Iterator[BinnedColumn]:
    """Yield a binned column for each category, and for each dense input of the other features.

    So of free text, only the common words are read.
    """
    dense = batch.context.dense.numpy()
    bag = batch.context.bag
    inputs = slots = slice(0, 0)
    for feature in spec.inputs.features:
        inputs = slice(inputs.stop, inputs.stop + feature.dense_width)
        slots = slice(slots.stop, slots.stop + feature.slots)
        if bag is not None and feature.slots and feature.kind == "category":
            used = bag.slots.numpy()
            entries = np.flatnonzero((used >= slots.start) & (used < slots.stop))
            bins = np.full(len(dense), feature.slots, np.int32)
            bins[np.searchsorted(bag.starts.numpy(), entries, "right") - 1] = used[entries] - slots.start
            yield BinnedColumn(bins, feature.slots + 1, inputs, slots=slots)
        elif feature.kind == "category":
            flags = np.column_stack([dense[:, inputs], np.full(len(dense), 0.5, np.float32)])
            yield BinnedColumn(flags.argmax(1).astype(np.int16), feature.dense_width + 1, inputs)
        else:
            yield from (_bin_number(dense[:, index], index) for index in range(inputs.start, inputs.stop))


def _bin_number(values: NDArray[np.float32], index: int) -> BinnedColumn:
    """Return the dense input at `index` in bins between its quantiles."""
    edges = np.unique(np.quantile(values, QUANTILES, method="lower"))
    if edges[0] < values.max():
        edges = edges[edges < values.max()]
    else:  # nearly every row has the largest value, so the rest get one bin
        edges = values[values < edges[0]].max(keepdims=True, initial=-np.inf)
    return BinnedColumn(np.searchsorted(edges, values).astype(np.int16), len(edges) + 1, slice(index, index + 1), edges)
