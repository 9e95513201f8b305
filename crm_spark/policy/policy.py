"""A trained policy, as it is stored, judged and served."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from .batch import Batch
from .distributions import Distribution, build_distribution
from .encoder import Encoder
from .features import as_lists, list_lengths
from .network import Network, Weights, build_network
from .spec import PolicyError, Spec

# A reward model acts by a softmax this sharp: greedy, except that equal predictions share the probability.
GREEDY_SHARPNESS = 1000.0


@dataclass(frozen=True)
class Policy:
    spec: Spec
    weights: Weights
    sharpness: float = 1.0
    items: pa.Table | None = None
    dtype: torch.dtype = field(default=torch.float32, compare=False)

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.spec, self.items)

    @cached_property
    def distribution(self) -> Distribution:
        return build_distribution(self.spec)

    @cached_property
    def _network(self) -> Network:
        return build_network(self.spec)

    def in_double_precision(self) -> "Policy":
        """For serving and the gate: in float32 a row's probabilities would depend on the batch around it."""
        weights = {name: value.double() if value.is_floating_point() else value for name, value in self.weights.items()}
        return replace(self, weights=weights, dtype=torch.float64)

    @torch.no_grad()
    def outputs(self, batch: Batch) -> Tensor:
        return self._network(self.weights, batch).double()

    def decide(self, columns: Mapping[str, pa.Array], rows: int, seed: int | None = None) -> dict[str, pa.Array]:
        """Sample an action for each row. Without a seed, every call draws afresh."""
        batch = Batch.from_arrow(self.encoder.encode(columns, rows), self.dtype)
        scores = self.outputs(batch) * self.sharpness
        probabilities = self.distribution.probabilities(scores, batch, self.spec.exploration)[0]
        offered = self.encoder.offered(columns, rows)
        lengths, ids = list_lengths(offered), offered.flatten()
        self._check_offer(batch, offered)
        ids = ids.cast(self.spec.actions.id_type)

        generator = torch.Generator().manual_seed(int(np.random.default_rng(seed).integers(2**63)))
        chosen, propensity = self.distribution.sample(probabilities, generator)
        if self.spec.actions.kind == "multilabel":
            action = as_lists(lengths, pa.array(chosen.numpy().ravel()))
        else:
            action = ids.take(np.cumsum(lengths) - lengths + chosen.numpy())
        listed = np.arange(probabilities.shape[1]) < lengths[:, None]
        return {
            "action": action,
            "propensity": pa.array(propensity.numpy()),
            "actions": as_lists(lengths, ids),
            "probabilities": as_lists(lengths, pa.array(probabilities.numpy()[listed])),
        }

    def _check_offer(self, batch: Batch, offered: pa.Array) -> None:
        column = self.spec.actions.offered_column
        if batch.offered is not None and not batch.offered.any(1).all():
            raise PolicyError(f"A row of {column!r} lists no action that this policy was trained on.")
        # With an id listed twice, the propensity of one position would not be that action's.
        if self.spec.actions.kind == "candidates" and any(len(set(ids)) < len(ids) for ids in offered.to_pylist()):
            raise PolicyError(f"A row of {column!r} lists the same id twice. Send each candidate once.")
