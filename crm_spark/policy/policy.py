"""A trained policy, as it is stored, judged and served."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .actions.distributions import Distribution
from .actions.draws import Floats
from .actions.space import build_distribution
from .arrays import Array, namespace_of
from .encoding.batch import Batch, offered_in
from .encoding.encoder import Encoder
from .lazy_torch import torch
from .models.build import build_network
from .models.network import Network, Weights
from .spec import PolicyError, Spec

# A reward model acts by a softmax this sharp: greedy, except that equal predictions share the probability.
GREEDY_SHARPNESS = 1000.0
# The column by which any request may limit the actions.
ELIGIBLE = "eligible"

# From a batch and its outputs to arrays that each have a value for every row and action.
ActionValues = Callable[[Batch, Array], Sequence[Array]]


@dataclass(frozen=True)
class Request:
    """The encoded rows of a request for decisions, and the actions that each may take."""

    encoded: pa.RecordBatch
    allowed: NDArray[np.bool_] | None  # rows × actions; None when every action is
    offered: pa.Array  # each row's ids, in the type in which they are served


@dataclass(frozen=True)
class Policy:
    """A spec with its weights, which runs in torch. `NumpyPolicy` runs the same formulas without it.

    A reward model is a policy too: one whose `sharpness` is not 1 acts on its predictions.
    """

    spec: Spec
    weights: Weights
    sharpness: float = 1.0
    items: pa.Table | None = None  # the item table, with one row for each id
    dtype: torch.dtype | None = field(default=None, compare=False)  # of its inputs. None is float32
    charges: tuple[float, ...] = ()  # taken off each action's score, so that the policy keeps its limits
    foreign: bytes = b""  # a zipped MLflow model, where the spec's chooser has one

    @cached_property
    def encoder(self) -> Encoder:
        """The encoder of its raw rows."""
        return Encoder(self.spec, self.items, self.foreign)

    @cached_property
    def distribution(self) -> Distribution:
        """The distribution that reads its outputs."""
        return build_distribution(self.spec)

    @cached_property
    def _network(self) -> Network:
        return build_network(self.spec)

    @cached_property
    def _charges(self) -> Floats:
        return np.array(self.charges, float)

    def in_double_precision(self) -> Policy:
        """Return a copy for serving and the gate: in float32, a row's probabilities would depend on its batch."""
        weights = {name: value.double() if value.is_floating_point() else value for name, value in self.weights.items()}
        return replace(self, weights=weights, dtype=torch.float64)

    def with_exploration(self, share: float) -> Policy:
        """Return a copy that spreads this share of its probability evenly over the actions."""
        return replace(self, spec=self.spec.model_copy(update={"exploration": share}))

    def outputs(self, batch: Batch) -> Array:
        """Return the network's outputs in double precision, as 1 × rows × (actions + 1)."""
        with torch.no_grad():
            return self._network(self.weights, batch).double()

    def scores(self, outputs: Array, batch: Batch | None = None) -> Array:
        """Apply the sharpness and the limits' charges to the outputs, giving what the distribution takes."""
        sharpness = float(self.sharpness)
        if not self.charges:
            return outputs if sharpness == 1 else self.distribution.sharpened(outputs, sharpness, batch)
        xp = namespace_of(outputs)
        charges = xp.constant(self._charges, like=outputs)
        if sharpness == 1:
            return xp.append_zeros(outputs[..., :-1] - charges)
        # A reward model weighs a cost against its predicted reward, and not against that reward's logit.
        rewards = self.distribution.rewards(outputs) / max(self.spec.reward_spread, 1e-9)
        return xp.append_zeros((rewards - charges) * sharpness)

    def probabilities(self, batch: Batch, outputs: Array) -> Array:
        """Return the probabilities with which it acts, exploration included, as rows × actions."""
        return self.distribution.probabilities(self.scores(outputs, batch), batch, self.spec.exploration)[0]

    def encode_request(self, columns: Mapping[str, pa.Array], rows: int) -> Request:
        """Encode raw columns, and apply their `eligible` lists. Raise if a row is left with no action."""
        space = self.encoder.space
        encoded = self.encoder.encode(columns, rows)
        offered = space.offered(columns, rows)
        allowed = offered_in(encoded)
        limiting_column = self.spec.actions.offered_column
        if ELIGIBLE in columns and ELIGIBLE not in self.spec.columns:
            eligible = space.allowed(offered, columns[ELIGIBLE])
            allowed = eligible if allowed is None else allowed & eligible
            limiting_column = ELIGIBLE
        if allowed is not None and not allowed.any(1).all():
            raise PolicyError(f"A row of {limiting_column!r} lists no action that this policy was trained on.")
        try:
            return Request(encoded, allowed, offered.cast(pa.large_list(self.output_types()["actions"].value_type)))
        except pa.ArrowInvalid as error:
            raise PolicyError(f"This policy's actions are of the type {self.spec.actions.id_type}. {error}") from None

    def forward_raw_columns(self, columns: Mapping[str, pa.Array], rows: int) -> tuple[Batch, Array, pa.Array]:
        """Run the network on raw columns. Return their batch of tensors, its outputs, and each row's offered ids."""
        request = self.encode_request(columns, rows)
        batch = self._batch_of(request)
        return batch, self.outputs(batch), request.offered

    def action_values(self, request: Request, values_of: ActionValues) -> list[Floats]:
        """Run the network on a request, and return what `values_of` makes of its outputs, as NumPy arrays."""
        batch = self._batch_of(request)
        return [values.numpy() for values in values_of(batch, self.outputs(batch))]

    def _batch_of(self, request: Request) -> Batch:
        batch = Batch.from_arrow(request.encoded, self.dtype)
        if request.allowed is None:
            return batch
        return replace(batch, offered=torch.from_numpy(request.allowed), listed=batch.offered)

    def decide(self, columns: Mapping[str, pa.Array], rows: int, seed: int | None = None) -> dict[str, pa.Array]:
        """Draw an action for each row, and return the columns of `output_types`. With no seed, draws are fresh."""
        request = self.encode_request(columns, rows)
        (probabilities,) = self.action_values(request, lambda batch, outputs: [self.probabilities(batch, outputs)])
        return self.draw(probabilities, request.offered, seed)

    def draw(self, probabilities: Floats, offered: pa.Array, seed: int | None = None) -> dict[str, pa.Array]:
        """Draw each row's action from these probabilities of its `offered` ids, and return what `decide` does."""
        if not np.isfinite(probabilities).all():
            raise PolicyError("The policy's probabilities are not finite. Look for an extreme value in the request.")
        chosen, propensity = self.distribution.sample(probabilities, np.random.default_rng(seed))
        return self.encoder.space.decisions(chosen, propensity, probabilities, offered)

    def output_types(self, id_type: str | None = None) -> dict[str, pa.DataType]:
        """Return the type of each column that `decide` gives. `id_type` replaces the spec's type for ids."""
        return self.encoder.space.output_types(pa.type_for_alias(id_type or self.spec.actions.id_type))
