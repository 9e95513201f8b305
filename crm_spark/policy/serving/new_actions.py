"""Giving an action on offer that a policy was not trained on its fair share, so that the next log can teach it."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..actions.draws import Floats
from ..actions.kinds import KINDS
from ..arrays import Array
from ..encoding.batch import Batch
from ..encoding.features import as_lists, list_lengths
from ..encoding.vocabulary import Vocabulary, as_ids
from ..policy import ELIGIBLE, Policy, Request
from ..spec import PolicyError

# New candidates are given at most this share together, since a model already rates them by their features.
MOST_FOR_NEW_CANDIDATES = 0.1

Columns = Mapping[str, pa.Array]


def decide_with_new_actions(
    policy: Policy, columns: Columns, rows: int, seed: int | None = None, most: float = 1.0
) -> dict[str, pa.Array]:
    """Decide as `Policy.decide` does, but raise each new action's probability to that of an even draw.

    Together they are raised by no more than `most`.
    """
    actions = policy.spec.actions
    found = None
    if most and KINDS[actions.page.item_kind if actions.page else actions.kind].is_fixed_set:
        found = _with_new_members(policy, columns, rows, most)
    elif most:
        found = _with_new_candidates(policy, columns, rows, min(most, MOST_FOR_NEW_CANDIDATES))
    return policy.draw(*found, seed) if found else policy.decide(columns, rows, seed)


def _own_and_even(policy: Policy, request: Request) -> list[Floats]:
    """Return the policy's probabilities and an even draw's, each as rows × slots × actions. One choice has one slot."""

    def both(batch: Batch, outputs: Array) -> list[Array]:
        return [policy.probabilities(batch, outputs), policy.distribution.probabilities(0 * outputs, batch, 1.0)[0]]

    return [values.reshape(len(values), -1, values.shape[-1]) for values in policy.action_values(request, both)]


def _mixed(policy: Policy, own: Floats, extra: Floats, most: float) -> Floats:
    """Return the policy's own probabilities with up to `most` given to the extra ones, in the shape it samples."""
    extra = extra * (most / extra.sum(2).max(1).clip(most))[:, None, None]
    mixed: Floats = own * (1 - extra.sum(2, keepdims=True)) + extra
    return mixed if policy.spec.actions.page else mixed[:, 0]


def _with_new_members(policy: Policy, columns: Columns, rows: int, most: float) -> tuple[Floats, pa.Array] | None:
    """Return the probabilities and the ids of a fixed set with its new actions added, or None if it has none."""
    space = policy.encoder.space
    page = policy.spec.actions.page
    names = dict.fromkeys(filter(None, (policy.spec.actions.offered_column, ELIGIBLE)))
    lists = [columns[name] for name in names if name in columns and (name != ELIGIBLE or _is_a_limit(policy))]
    # Where each slot has items of its own, nothing says which slot a new one is for.
    if not lists or (page and page.item_pools):
        return None
    listed = as_ids(space.listed_ids(lists[0]))
    new_ids = pc.unique(listed.filter(pa.array(space.vocabulary.positions(listed) < 0)))
    if not len(new_ids):
        return None

    new = as_lists(np.full(rows, len(new_ids)), new_ids.take(np.tile(np.arange(len(new_ids)), rows)))
    is_offered = np.logical_and.reduce([space.allowed(new, eligible) for eligible in lists])
    is_offered &= np.asarray(lists[0].is_valid())[:, None]  # a row without a list allows only what is known
    request = policy.encode_request(columns, rows)
    own, even = _own_and_even(policy, request)
    is_known = even > 0
    counts = is_known.sum(2, keepdims=True) + is_offered.sum(1)[:, None, None]
    new_shares = is_known.any(2, keepdims=True) * is_offered[:, None] / np.maximum(counts, 1)
    own = np.concatenate([own, np.zeros_like(new_shares)], 2)
    probabilities = _mixed(policy, own, np.concatenate([np.zeros_like(even), new_shares], 2), most)

    try:
        ids = pa.concat_arrays([space.ids, new_ids.cast(space.ids.type)]).cast(request.offered.type.value_type)
    except pa.ArrowInvalid as error:
        raise PolicyError(f"This policy's actions are of the type {policy.spec.actions.id_type}. {error}") from None
    return probabilities, as_lists(np.full(rows, len(ids)), ids.take(np.tile(np.arange(len(ids)), rows)))


def _with_new_candidates(policy: Policy, columns: Columns, rows: int, most: float) -> tuple[Floats, pa.Array] | None:
    """Return the probabilities and the ids of each row's candidates, or None if the policy keeps no list of ids."""
    actions = policy.spec.actions
    learned = next((feature for feature in actions.item_inputs.features if feature.name == actions.id_field), None)
    if learned is None or learned.hash_buckets:
        return None
    request = policy.encode_request(columns, rows)
    own, even = _own_and_even(policy, request)
    is_new = np.arange(own.shape[2]) < list_lengths(request.offered)[:, None]
    positions = Vocabulary(learned.vocabulary, learned.name).positions(as_ids(request.offered.flatten()))
    is_new[is_new.copy()] = positions < 0

    # The shortfall is of the whole page, so that no item is raised above one place on it.
    shortfall = 1 - own.sum(1) / np.maximum(even.sum(1), np.finfo(float).tiny)
    extra = even * (shortfall.clip(0) * is_new)[:, None]
    return _mixed(policy, own, extra, most), request.offered


def _is_a_limit(policy: Policy) -> bool:
    """Return whether a column `eligible` limits the policy's actions, and is not one of its features."""
    return policy.spec.actions.offered_column == ELIGIBLE or ELIGIBLE not in policy.spec.columns
