"""Scoring every logged row under each policy and the reward model, as added columns."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import pyarrow as pa
import torch
from pyspark.sql import DataFrame
from pyspark.sql.types import ArrayType, DoubleType, StructField, StructType
from torch import Tensor

from crm_spark.learning.action_limits import costs_of
from crm_spark.policy.actions.space import ActionSpace
from crm_spark.policy.encoding.batch import Batch, column_as_tensor
from crm_spark.policy.encoding.features import list_lengths, pad_lists
from crm_spark.policy.encoding.vocabulary import Vocabulary
from crm_spark.policy.policy import Policy
from crm_spark.policy.storage import PolicyFiles, from_files

from .arrow import map_in_arrow, raw_columns, slice_batches
from .group_probabilities import GroupTable


@dataclass(frozen=True)
class UniformProbability:
    """A policy that gives every action on offer in a row the same probability, which this column holds."""

    column: str


@dataclass(frozen=True)
class ListedProbabilities:
    """A policy whose probabilities a column lists, aligned with `ids`, or else with the row's candidates or labels."""

    column: str
    ids: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Scoring:
    """The policies to score, and the columns to compute for them.

    For target i, the added columns are `log_probability{i}` if it is a model, `expected{i}` if there is a reward model,
    and `distance{i}` if it is in `distances`. `logged_reward` is added once.
    """

    targets: Mapping[int, PolicyFiles | UniformProbability | ListedProbabilities]
    inputs: Mapping[str, str]  # the user's column names, to the frame's
    # With two, the frame's `half` column says which one never saw the row.
    reward_models: Sequence[PolicyFiles] = ()
    distances: Mapping[int, int] = field(default_factory=dict)  # from a target to its champion
    double_precision: bool = True
    costs: Mapping[str, float] | None = None  # each model then gets `cost{i}`
    shares: Sequence[str] = ()  # each model then gets `share{i}_{k}`, its probability of the k-th of these actions
    # Columns of a model's probabilities, each with its target and the ids that it follows.
    lists: Mapping[str, tuple[int, tuple[str, ...] | None]] = field(default_factory=dict)
    groups: pa.Table | None = None  # each target then gets `group{i}`, its probability of the logged action's group

    @property
    def models(self) -> dict[int, PolicyFiles]:
        """The targets that are stored models."""
        return {
            index: target
            for index, target in self.targets.items()
            if not isinstance(target, UniformProbability | ListedProbabilities)
        }

    @property
    def read(self) -> list[str]:
        """The frame's columns that scoring reads."""
        names = ["action", *self.inputs.values()]
        names += [
            target.column
            for target in self.targets.values()
            if isinstance(target, UniformProbability | ListedProbabilities)
        ]
        if len(self.reward_models) > 1:
            names.append("half")
        return names

    @property
    def added(self) -> list[str]:
        """The added columns that hold one number a row, which are all but `lists`."""
        names = [f"log_probability{index}" for index in self.models]
        names += [f"distance{index}" for index in self.distances]
        if self.reward_models:
            names += ["logged_reward", *(f"expected{index}" for index in self.targets)]
        if self.costs:
            names += [f"cost{index}" for index in self.models]
        names += [f"share{index}_{place}" for index in self.models for place in range(len(self.shares))]
        if self.groups is not None:
            names += [f"group{index}" for index in self.targets]
        return names


def score(frame: DataFrame, scoring: Scoring, keep: Sequence[str]) -> DataFrame:
    """Return the columns in `keep`, and the scores. Only what the models need crosses into Python."""
    added = dict.fromkeys(scoring.added, DoubleType()) | dict.fromkeys(scoring.lists, ArrayType(DoubleType()))
    kept_fields = [frame.schema[name] for name in keep]
    schema = StructType(kept_fields + [StructField(name, kind) for name, kind in added.items()])

    def score_partition(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch, scores in score_batches(batches, scoring):
            columns = [*(batch[name] for name in keep), *(_as_arrow(scores[name]) for name in added)]
            yield pa.RecordBatch.from_arrays(columns, schema.names)

    return map_in_arrow(frame.select(*dict.fromkeys([*keep, *scoring.read])), score_partition, schema)


def score_batches(
    batches: Iterable[pa.RecordBatch], scoring: Scoring
) -> Iterator[tuple[pa.RecordBatch, dict[str, Tensor]]]:
    """Load the models, and yield each slice of a task's batches with its scores, by the added columns' names."""
    scorer = _Scorer(scoring)
    return ((batch, scorer.score(batch)) for batch in slice_batches(batches, scorer.distinct_encoders, scoring.inputs))


def _as_arrow(values: Tensor) -> pa.Array:
    """Convert a vector to a column of doubles, and a matrix to a column of lists."""
    flat = pa.array(values.double().numpy().ravel())
    if values.ndim == 1:
        return flat
    return pa.ListArray.from_arrays(np.arange(len(values) + 1) * values.shape[1], flat)


@dataclass(frozen=True)
class _Probabilities:
    """One policy's probabilities, 1 × rows × actions. Without `ids` they follow the row's own candidates or labels."""

    values: Tensor
    ids: tuple[str, ...] | None
    space: ActionSpace | None = None

    def aligned_with(self, ids: tuple[str, ...] | None, space: ActionSpace | None = None) -> Tensor:
        """Return them in the places of another policy, which has these ids or else this space. Others are left out."""
        if ids is None and self.space and space:
            return self.space.realign(self.values, space.actions)
        if ids is None or self.ids is None or ids == self.ids:
            return self.values
        # An id that this policy lacks has the position −1, and so takes the added zero.
        return torch.nn.functional.pad(self.values, (0, 1))[..., _positions_of(self.ids, ids)]


@lru_cache(maxsize=64)
def _positions_of(known: tuple[str, ...], wanted: tuple[str, ...]) -> list[int]:
    return list(Vocabulary(known, "action").positions(pa.array(wanted)))


def _encode_alike(first: Policy, second: Policy) -> bool:
    return (first.spec, first.items, first.foreign) == (second.spec, second.items, second.foreign)


def _compute_alike(first: Policy, second: Policy) -> bool:
    weights = first.weights.items()
    return _encode_alike(first, second) and all(weight.equal(second.weights[name]) for name, weight in weights)


def _group_alike(
    policies: list[Policy], are_alike: Callable[[Policy, Policy], bool]
) -> tuple[list[Policy], dict[int, int]]:
    """Return the first policy of each group of like ones, and the number of every policy's group, by its `id`."""
    firsts: list[Policy] = []
    groups = {}
    for policy in policies:
        group = next((number for number, first in enumerate(firsts) if are_alike(first, policy)), len(firsts))
        if group == len(firsts):
            firsts.append(policy)
        groups[id(policy)] = group
    return firsts, groups


# From a policy to its batch of the current rows, and its outputs for them.
Forward = Callable[[Policy], tuple[Batch, Tensor]]


class _Scorer:
    """The models of a `Scoring`, loaded in a task."""

    def __init__(self, scoring: Scoring) -> None:
        def load(files: PolicyFiles) -> Policy:
            policy = from_files(files)
            return policy.in_double_precision() if scoring.double_precision else policy

        self._scoring = scoring
        self._models = {index: load(files) for index, files in scoring.models.items()}
        self._reward_models = [load(files) for files in scoring.reward_models]
        self._groups = None if scoring.groups is None else GroupTable(scoring.groups)
        self._needs_every_action = any(
            (scoring.reward_models, scoring.distances, scoring.costs, scoring.shares, scoring.lists, self._groups)
        )
        policies = [*self._models.values(), *self._reward_models]
        # The members of a sweep read rows alike, and a reward model that also acts needs only one forward pass.
        self.distinct_encoders, self._encoder_of = _group_alike(policies, _encode_alike)
        _, self._network_of = _group_alike(policies, _compute_alike)

    def score(self, rows: pa.RecordBatch) -> dict[str, Tensor]:
        """Return each added column for these rows."""
        scoring = self._scoring
        forward = self._shared_forward(rows)
        scores, probabilities = self._score_models(forward)
        for index, target in scoring.targets.items():
            if isinstance(target, ListedProbabilities):
                probabilities[index] = _read_listed(target, rows)
        for index in self._models if scoring.shares else ():
            shares = probabilities[index].aligned_with(tuple(scoring.shares))[0]
            scores |= {f"share{index}_{place}": share for place, share in enumerate(shares.T)}
        for name, (index, ids) in scoring.lists.items():
            scores[name] = probabilities[index].aligned_with(ids)[0]
        for index, champion in scoring.distances.items():
            scores[f"distance{index}"] = _total_variation(probabilities[index], probabilities[champion])
        if self._groups:
            scores |= self._score_groups(self._groups, rows, probabilities)
        for half, model in enumerate(self._reward_models):
            for name, values in self._predict_rewards(model, forward, rows, probabilities).items():
                scores[name] = (
                    torch.where(column_as_tensor(rows["half"]) == half, values, scores[name]) if half else values
                )
        return scores

    def _shared_forward(self, rows: pa.RecordBatch) -> Forward:
        """Encode the rows once for each distinct encoder, and return a function that runs each network only once."""
        columns = raw_columns(rows, self._scoring.inputs)
        batches = [
            Batch.from_arrow(policy.encoder.encode(columns, len(rows), rows["action"]), policy.dtype)
            for policy in self.distinct_encoders
        ]
        outputs: dict[int, Tensor] = {}

        def forward(policy: Policy) -> tuple[Batch, Tensor]:
            batch = batches[self._encoder_of[id(policy)]]
            network = self._network_of[id(policy)]
            if network not in outputs:
                outputs[network] = policy.outputs(batch)
            return batch, outputs[network]

        return forward

    def _score_models(self, forward: Forward) -> tuple[dict[str, Tensor], dict[int, _Probabilities]]:
        """Return the models' log-probabilities and costs, and, if a column needs them, all their probabilities."""
        costs = self._scoring.costs
        scores = {}
        probabilities = {}
        for index, policy in self._models.items():
            batch, outputs = forward(policy)
            outputs = policy.scores(outputs, batch)
            if self._needs_every_action:
                values, logged = policy.distribution.probabilities_and_log_probability(
                    outputs, batch, policy.spec.exploration
                )
                space = policy.encoder.space
                probabilities[index] = _Probabilities(values, space.shared_ids(), space)
                if costs:
                    scores[f"cost{index}"] = values[0] @ values.new_tensor(costs_of(policy.spec.actions.ids, costs))
            else:
                logged = policy.distribution.log_probability(outputs, batch, policy.spec.exploration)
            scores[f"log_probability{index}"] = logged[0]
        return scores, probabilities

    def _score_groups(
        self, groups: GroupTable, rows: pa.RecordBatch, probabilities: Mapping[int, _Probabilities]
    ) -> dict[str, Tensor]:
        """Return each target's probability of the logged action's group."""
        scores = {}
        for index, target in self._scoring.targets.items():
            if isinstance(target, UniformProbability):
                scores[f"group{index}"] = groups.sizes(rows) * column_as_tensor(rows[target.column])
            else:
                of_target = probabilities[index]
                scores[f"group{index}"] = groups.probability(rows, of_target.values[0], of_target.ids)
        return scores

    def _predict_rewards(
        self, model: Policy, forward: Forward, rows: pa.RecordBatch, probabilities: Mapping[int, _Probabilities]
    ) -> dict[str, Tensor]:
        """Return what a reward model predicts for the logged action, and expects of each target."""
        distribution = model.distribution
        space = model.encoder.space
        batch, outputs = forward(model)
        outputs = distribution.in_logged_row(outputs, batch)
        predictions = {"logged_reward": distribution.logged_reward(outputs, batch)[0]}
        expected_reward = distribution.reward_under(outputs)
        for index, target in self._scoring.targets.items():
            if isinstance(target, UniformProbability):
                values = distribution.uniform(outputs, batch, column_as_tensor(rows[target.column]))
            else:
                values = probabilities[index].aligned_with(space.shared_ids(), space)
            predictions[f"expected{index}"] = expected_reward(values)[0]
        return predictions


def _total_variation(target: _Probabilities, champion: _Probabilities) -> Tensor:
    """Return each row's total variation distance between two policies: 1 − Σ min(p, q) over the actions."""
    return 1 - torch.minimum(target.values, champion.aligned_with(target.ids, target.space)).sum(2)[0]


def _read_listed(target: ListedProbabilities, rows: pa.RecordBatch) -> _Probabilities:
    lists = rows[target.column]
    padded = pad_lists(list_lengths(lists), lists.flatten().to_numpy(), 0.0)
    return _Probabilities(torch.from_numpy(padded)[None], target.ids)
