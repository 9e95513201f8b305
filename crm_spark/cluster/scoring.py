"""Scoring adds columns: what each policy, and the reward model, make of every logged row."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import torch
from pyspark.sql import DataFrame
from pyspark.sql.types import DoubleType, StructField, StructType
from torch import Tensor

from crm_spark.policy.batch import Batch, tensor
from crm_spark.policy.features import list_lengths, positions_in
from crm_spark.policy.policy import Policy
from crm_spark.policy.spec import Spec
from crm_spark.policy.storage import PolicyFiles, from_files

from .arrow import raw_columns, slices


@dataclass(frozen=True)
class Uniform:
    """The same probability, which this column holds, for every action on offer in a row."""

    column: str


@dataclass(frozen=True)
class Listed:
    """A column of probabilities, aligned with `ids`, or else with the row's candidates or labels."""

    column: str
    ids: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Scoring:
    """What to score. For target i, the added columns are `log_probability{i}` if it is a model, `expected{i}` if there
    is a reward model, and `distance{i}` if it is in `distances`; `logged_reward` is added once.
    """

    targets: Mapping[int, PolicyFiles | Uniform | Listed]
    inputs: Mapping[str, str]  # the user's column names, to the frame's
    # With two, the frame's `half` column says which one never saw the row.
    reward_models: Sequence[PolicyFiles] = ()
    champion: int | None = None
    distances: Sequence[int] = field(default_factory=tuple)
    double_precision: bool = True

    @property
    def added(self) -> list[str]:
        models = [index for index, target in self.targets.items() if not isinstance(target, Uniform | Listed)]
        predicted = ["logged_reward", *(f"expected{index}" for index in self.targets)] if self.reward_models else []
        return [*(f"log_probability{i}" for i in models), *(f"distance{i}" for i in self.distances), *predicted]


def has_distance(policy: Spec, champion: Spec) -> bool:
    """Whether the total variation between two policies can be computed from their probabilities."""
    ours, theirs = policy.actions, champion.actions
    if ours.kind == "candidates":
        return (theirs.kind, theirs.offered_column) == (ours.kind, ours.offered_column) and bool(ours.offered_column)
    return ours.kind == theirs.kind == "fixed"


def score(frame: DataFrame, scoring: Scoring, keep: Sequence[str]) -> DataFrame:
    """The columns in `keep`, and the scores. Only what the models need crosses into Python."""
    listed = [target.column for target in scoring.targets.values() if isinstance(target, Uniform | Listed)]
    half = ["half"] if len(scoring.reward_models) > 1 else []
    needed = dict.fromkeys([*keep, "action", *scoring.inputs.values(), *listed, *half])
    schema = StructType(
        [*(frame.schema[name] for name in keep), *(StructField(n, DoubleType()) for n in scoring.added)]
    )

    def score_partition(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        scorer = _Scorer(scoring)
        for batch in slices(batches, scorer.specs, scoring.inputs):
            scores = scorer.score(batch)
            columns = [*(batch[name] for name in keep), *(pa.array(scores[name].numpy()) for name in scoring.added)]
            yield pa.RecordBatch.from_arrays(columns, schema.names)

    return frame.select(*needed).mapInArrow(score_partition, schema)


@dataclass(frozen=True)
class _Spread:
    """Probabilities, 1 × rows × actions. Without `ids` they follow the row's own candidates or labels."""

    probabilities: Tensor
    ids: tuple[str, ...] | None

    def over(self, ids: tuple[str, ...] | None) -> Tensor:
        """Those of `ids`, in that order. The rest are left out."""
        if ids is None or self.ids is None or ids == self.ids:
            return self.probabilities
        position = positions_in(pa.array(ids), pa.array(self.ids))
        return torch.nn.functional.pad(self.probabilities, (0, 1))[..., position]


def _ids(spec: Spec) -> tuple[str, ...] | None:
    return spec.actions.ids if spec.actions.kind != "multilabel" and spec.actions.ids else None


class _Scorer:
    def __init__(self, scoring: Scoring) -> None:
        def load(files: PolicyFiles) -> Policy:
            return from_files(files).in_double_precision() if scoring.double_precision else from_files(files)

        self._scoring = scoring
        self._models = {i: load(one) for i, one in scoring.targets.items() if not isinstance(one, Uniform | Listed)}
        self._reward_models = [load(files) for files in scoring.reward_models]
        # The members of a sweep read rows alike, so they share one encoding.
        self._encoders: list[Policy] = []
        self._encoding: dict[int, int] = {}
        for policy in [*self._models.values(), *self._reward_models]:
            alike = (i for i, one in enumerate(self._encoders) if (one.spec, one.items) == (policy.spec, policy.items))
            self._encoding[id(policy)] = next(alike, len(self._encoders))
            if self._encoding[id(policy)] == len(self._encoders):
                self._encoders.append(policy)
        self.specs = [policy.spec for policy in self._encoders]

    def score(self, rows: pa.RecordBatch) -> dict[str, Tensor]:
        scoring, columns = self._scoring, raw_columns(rows, self._scoring.inputs)
        batches = [
            Batch.from_arrow(p.encoder.encode(columns, len(rows), rows["action"]), p.dtype) for p in self._encoders
        ]
        scores, spreads = {}, {}
        for index, policy in self._models.items():
            batch, exploration = batches[self._encoding[id(policy)]], policy.spec.exploration
            outputs = policy.outputs(batch) * policy.sharpness
            scores[f"log_probability{index}"] = policy.distribution.log_probability(outputs, batch, exploration)[0]
            if self._reward_models or scoring.distances:
                spreads[index] = _Spread(
                    policy.distribution.probabilities(outputs, batch, exploration), _ids(policy.spec)
                )
        for index in scoring.distances:
            assert scoring.champion is not None
            ours, theirs = spreads[index], spreads[scoring.champion]
            scores[f"distance{index}"] = 1 - torch.minimum(ours.probabilities, theirs.over(ours.ids)).sum(2)[0]

        for half, model in enumerate(self._reward_models):
            batch = batches[self._encoding[id(model)]]
            outputs = model.outputs(batch)
            predicted = {"logged_reward": model.distribution.logged_reward(outputs, batch)[0]}
            for index, target in scoring.targets.items():
                spread = spreads.get(index) or _given_spread(target, rows, model, batch, outputs)
                predicted[f"expected{index}"] = model.distribution.expected_reward(
                    outputs, spread.over(_ids(model.spec))
                )[0]
            for name, values in predicted.items():
                scores[name] = torch.where(tensor(rows["half"]) == half, values, scores[name]) if half else values
        return scores


def _given_spread(target: object, rows: pa.RecordBatch, model: Policy, batch: Batch, outputs: Tensor) -> _Spread:
    if isinstance(target, Listed):
        lengths = list_lengths(rows[target.column])
        padded = np.zeros((len(rows), lengths.max()))
        padded[np.arange(padded.shape[1]) < lengths[:, None]] = rows[target.column].flatten().to_numpy()
        return _Spread(torch.from_numpy(padded)[None], target.ids)
    assert isinstance(target, Uniform)
    if model.spec.actions.kind == "multilabel":
        return _Spread(torch.full_like(outputs[..., :-1], 0.5), None)
    offered = torch.ones_like(outputs[0, :, :-1]) if batch.offered is None else batch.offered
    return _Spread(offered * tensor(rows[target.column])[None, :, None], _ids(model.spec))
