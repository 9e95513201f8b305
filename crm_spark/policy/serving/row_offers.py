"""What one row of Python values has on offer: part of a fixed set, or candidates that are known by their ids."""

from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from ..actions.kinds import KINDS
from ..encoding.batch import Batch, TowerInput
from ..encoding.values import read_ids
from ..encoding.vocabulary import Vocabulary
from ..models.two_towers import TwoTowers
from ..policy import ELIGIBLE
from .numpy_runtime import NumpyPolicy, item_inputs
from .row_encoder import CACHED_VALUES, Row, UnusualRowError, is_plain_id

CACHED_BYTES = 1 << 26
# A list of this Python type is served as it was sent.
PYTHON_TYPES = {"string": str, "int64": int}


class ListedOffer:
    """The offer of a policy that lists its actions. A row may allow only some of a fixed set."""

    def __init__(self, policy: NumpyPolicy, tries_new_actions: bool) -> None:
        spec = policy.spec
        page = spec.actions.page
        self._tries_new_actions = tries_new_actions
        self._space = policy.encoder.space
        self._ids = self._space.ids.cast(pa.type_for_alias(spec.actions.id_type)).to_pylist()
        self._offered_column = spec.actions.offered_column
        self._reads_eligible = ELIGIBLE not in spec.columns
        kind = KINDS.get(spec.for_one_slot.actions.kind)
        self._is_fixed_set = bool(kind and kind.is_fixed_set)
        self._pools: Any = np.array([page.item_pools]) if page and page.item_pools else None
        self._position_of = lru_cache(CACHED_VALUES, typed=True)(self._find_position)

    def __call__(self, row: Row, context: TowerInput) -> tuple[list[Any], Batch]:
        """Return the ids on offer, and the batch of this one row. Raise `UnusualRowError` if those are in doubt."""
        return self._ids, Batch(context, None, self._allowed(row), None, self._pools)

    def _find_position(self, action: Any) -> int:
        return int(self._space.vocabulary.positions(read_ids([action]))[0])

    def _allowed(self, row: Row) -> Any:
        """Return which actions all the row's lists allow, as 1 × actions, or None if it has no list."""
        lists = [row[self._offered_column]] if self._offered_column else []
        if self._reads_eligible and ELIGIBLE in row:
            if not self._is_fixed_set:
                raise UnusualRowError
            if row[ELIGIBLE] is not None:
                lists.append(row[ELIGIBLE])
        if not lists:
            return None
        positions = set.intersection(*map(self._positions, lists))
        is_new_offered = -1 in positions
        positions.discard(-1)
        if not positions or (is_new_offered and self._tries_new_actions):
            raise UnusualRowError
        allowed = np.zeros((1, len(self._ids)), bool)
        allowed[0, list(positions)] = True
        return allowed

    def _positions(self, actions: Any) -> set[int]:
        if type(actions) is not list or len(set(map(type, actions))) != 1 or not all(map(is_plain_id, actions)):
            raise UnusualRowError
        return set(map(self._position_of, actions))


class CandidateOffer:
    """The offer of candidates whose ids say all about them, so that the item tower need see each only once."""

    def __init__(self, policy: NumpyPolicy, tries_new_actions: bool) -> None:
        actions = policy.spec.actions
        self._policy = policy
        self._towers = TwoTowers(policy.spec.for_one_slot)
        self._column = actions.offered_column
        self._id_type = PYTHON_TYPES.get(actions.id_type)
        self._reads_eligible = ELIGIBLE not in policy.spec.columns
        # Bytes, since joining them is ten times quicker than stacking arrays, and threads can share a dict.
        self._outputs: dict[Any, bytes] = {}
        learned = next((one for one in actions.item_inputs.features if one.name == actions.id_field), None)
        self._learned = None
        if tries_new_actions and learned and not learned.hash_buckets:
            self._learned = Vocabulary(learned.vocabulary, learned.name)

    @staticmethod
    def suits(policy: NumpyPolicy) -> bool:
        """Return whether a policy of candidates takes nothing but their ids from a request."""
        actions = policy.spec.actions
        known = {actions.id_field, *(policy.items.column_names if policy.items else ())}
        has_pools = actions.page and actions.page.slot_pools
        return not has_pools and all(feature.name in known for feature in actions.item_inputs.features)

    def __call__(self, row: Row, context: TowerInput) -> tuple[list[Any], Batch]:
        """Return the ids on offer, and the batch of this one row. Raise `UnusualRowError` if those are in doubt."""
        if self._reads_eligible and row.get(ELIGIBLE) is not None:
            raise UnusualRowError
        ids, outputs = self._listed(row[self._column]) if self._column else self._catalogue
        offered: Any = np.ones((1, len(ids)), bool)
        return ids, Batch(context, None, offered, grid=(1, len(ids)), item_outputs=outputs)

    @cached_property
    def _catalogue(self) -> tuple[list[Any], Any]:
        """The ids and outputs of all the items, which every row offers."""
        ids = self._policy.encoder.space.ids
        return ids.cast(pa.type_for_alias(self._policy.spec.actions.id_type)).to_pylist(), self._outputs_of(ids, {})

    def _listed(self, ids: Any) -> tuple[list[Any], Any]:
        """Return a row's own list of ids, and their outputs as members × items × size."""
        if type(ids) is not list or set(map(type, ids)) != {self._id_type} or len(set(ids)) < len(ids):
            raise UnusualRowError
        try:
            joined = b"".join(map(self._outputs.__getitem__, ids))
        except KeyError:
            self._remember([one for one in ids if one not in self._outputs])
            joined = b"".join(map(self._outputs.__getitem__, ids))
        members = len(self._policy.weights["item.0.bias"])
        return ids, np.frombuffer(joined).reshape(len(ids), members, -1).swapaxes(0, 1)

    def _remember(self, ids: list[Any]) -> None:
        listed = pa.array([ids])
        outputs = self._outputs_of(listed.flatten(), {self._column or "": listed}).swapaxes(0, 1)
        if len(self._outputs) * outputs[0].nbytes > CACHED_BYTES:
            self._outputs = {}
        self._outputs.update(zip(ids, map(np.ndarray.tobytes, outputs), strict=True))

    def _outputs_of(self, ids: pa.Array, columns: dict[str, pa.Array]) -> Any:
        """Return the item tower's outputs for the candidates that these columns of one row offer."""
        if self._learned and (self._learned.positions(ids) < 0).any():
            raise UnusualRowError  # a new candidate's share is raised
        encoded = self._policy.encoder.space.encode(columns, 1, None)["items"]
        return self._towers.item_outputs(self._policy.weights, item_inputs(encoded))
