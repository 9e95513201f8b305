"""Giving an eligible action that a policy was not trained on its fair share, so that the next log can teach it."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..actions.fixed import FixedSpace
from ..encoding.features import as_lists, list_lengths
from ..encoding.vocabulary import as_ids
from ..policy import ELIGIBLE, Policy
from ..spec import PolicyError


def decide_with_new_actions(
    policy: Policy, columns: Mapping[str, pa.Array], rows: int, seed: int | None = None
) -> dict[str, pa.Array]:
    """Decide as `Policy.decide` does, but give each new action of a fixed set the probability of an even draw."""
    space = policy.encoder.space
    names = dict.fromkeys(filter(None, (policy.spec.actions.offered_column, ELIGIBLE)))
    lists = [columns[name] for name in names if name in columns and (name != ELIGIBLE or _is_a_limit(policy))]
    if not (lists and isinstance(space, FixedSpace)):
        return policy.decide(columns, rows, seed)
    listed = as_ids(space.listed_ids(lists[0]))
    new_ids = pc.unique(listed.filter(pa.array(space.vocabulary.positions(listed) < 0)))
    if not len(new_ids):
        return policy.decide(columns, rows, seed)

    new = as_lists(np.full(rows, len(new_ids)), new_ids.take(np.tile(np.arange(len(new_ids)), rows)))
    is_offered = np.logical_and.reduce([space.allowed(new, eligible) for eligible in lists])
    is_offered &= np.asarray(lists[0].is_valid())[:, None]  # a row without a list allows only what is known
    request = policy.encode_request(columns, rows)
    assert request.allowed is not None
    (known,) = policy.action_values(request, lambda batch, outputs: [policy.probabilities(batch, outputs)])
    new_shares = is_offered / (request.allowed.sum(1) + is_offered.sum(1))[:, None]
    probabilities = np.hstack([known * (1 - new_shares.sum(1, keepdims=True)), new_shares])
    if not np.isfinite(probabilities).all():
        raise PolicyError("The policy's probabilities are not finite. Look for an extreme value in the request.")

    try:
        ids = pa.concat_arrays([space.ids, new_ids.cast(space.ids.type)]).cast(request.offered.type.value_type)
    except pa.ArrowInvalid as error:
        raise PolicyError(f"This policy's actions are of the type {policy.spec.actions.id_type}. {error}") from None
    offered = as_lists(list_lengths(request.offered) + len(new_ids), ids.take(np.tile(np.arange(len(ids)), rows)))
    chosen, propensity = policy.distribution.sample(probabilities, np.random.default_rng(seed))
    return space.decisions(chosen, propensity, probabilities, offered)


def _is_a_limit(policy: Policy) -> bool:
    """Return whether a column `eligible` limits the policy's actions, and is not one of its features."""
    return policy.spec.actions.offered_column == ELIGIBLE or ELIGIBLE not in policy.spec.columns
