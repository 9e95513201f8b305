"""A page of several distinct items. A slot is one more feature, so any model of one choice can score every slot."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..arrays import Array, eager_namespace_of
from ..encoding.batch import Batch
from ..encoding.features import as_lists, as_rows, fields_of, list_lengths
from ..encoding.values import read_ids
from ..encoding.vocabulary import Vocabulary
from ..lazy_torch import Tensor, torch
from ..spec import LENGTH, SHARED, SLOT, Actions, Page, PolicyError, Spec
from .assignments import best_pages, draw_page, slot_probabilities
from .distributions import IMPOSSIBLE, OneOfMany
from .draws import Floats, RandomSource, probabilities_at
from .space import ActionSpace, Columns, space_of


def _page_of(spec: Spec) -> Page:
    assert spec.actions.page is not None
    return spec.actions.page


def _filled_slots(chosen: NDArray[Any]) -> NDArray[np.bool_]:
    """Return which slots of drawn pages hold an item. Raise if a page has a gap."""
    is_filled = chosen >= 0
    if (is_filled[..., 1:] > is_filled[..., :-1]).any():
        raise PolicyError("A row offers no item for one of its slots, although it does for a later one.")
    return is_filled


class OnAPage(OneOfMany):
    """A distribution of items over a page's slots.

    A policy's outputs and probabilities have an axis of slots before the items'. In a logged row, the probabilities are
    those of its own slot alone, and a reward model's outputs are too.
    """

    can_vote = False

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self._page = _page_of(spec)
        self._pools = self._page.slot_pools or (0,) * len(self._page.slots)
        self._pool_of_slot = np.array(self._pools, float)[:, None]
        earlier = [self._pools[:slot].count(pool) for slot, pool in enumerate(self._pools)]
        self._earlier_in_pool = np.array(earlier, float)[:, None]

    def _open_pairs(self, outputs: Array, batch: Batch) -> Array:
        """Return which items may go in which slots, as rows × slots × items.

        With too few items on offer, the last slots stay empty.
        """
        xp = eager_namespace_of(outputs)
        is_open = xp.true_flags((outputs.shape[1], len(self._pools), outputs.shape[-1] - 1), like=outputs)
        if batch.offered is not None:
            is_open = is_open & batch.offered[:, None]
        if batch.pools is not None:
            is_open = is_open & (batch.pools[:, None] == xp.constant(self._pool_of_slot, like=batch.pools))
        counts = xp.sum(is_open, 2, keepdims=True)
        return is_open & (counts > xp.constant(self._earlier_in_pool, like=counts))

    def in_logged_row(self, outputs: Tensor, batch: Batch) -> Tensor:
        assert batch.slot is not None
        return outputs[:, torch.arange(outputs.shape[1], device=outputs.device), batch.slot.clamp(min=0)]

    def sharpened(self, outputs: Array, sharpness: float, batch: Batch | None = None) -> Array:
        """Return a score of `sharpness` for each slot's item on the page of the highest predicted reward, else 0."""
        assert batch is not None
        xp = eager_namespace_of(outputs)
        values = np.asarray(self.rewards(outputs)[0])
        is_open = np.asarray(self._open_pairs(outputs, batch))
        if self._page.is_rewarded_whole:  # an item in one slot is absent from the others, which its effect includes
            spare = is_open[:, :1].sum(2, keepdims=True) - len(self._pools)
            values = values + values.sum(1, keepdims=True) * (spare > 0) / spare.clip(1)
        return xp.append_zeros(xp.constant(best_pages(values, is_open)[None] * sharpness, like=outputs))

    def probabilities(self, outputs: Array, batch: Batch, exploration: float = 0.0) -> Array:
        """Return each item's probability in each slot, or for logged rows in the row's own slot.

        A logged row's `shared` part takes the item's mean probability over the slots that its page had.
        """
        xp = eager_namespace_of(outputs)
        is_open = self._open_pairs(outputs, batch)
        even = xp.as_float(is_open, like=outputs) / xp.maximum(xp.sum(is_open, 2, keepdims=True), 1)
        whole_page = slot_probabilities(outputs[..., :-1], is_open) * (1 - exploration) + exploration * even
        if batch.slot is None or batch.shared is None or batch.length is None:
            return whole_page
        is_shown = torch.arange(whole_page.shape[2], device=whole_page.device) < batch.length[:, None]
        anywhere = (whole_page * is_shown[..., None]).sum(2) / batch.length[:, None]
        in_slot = self.in_logged_row(whole_page, batch).lerp(anywhere, batch.shared.to(whole_page)[:, None])
        return in_slot * (batch.slot >= 0)[:, None]

    def log_probability(self, outputs: Tensor, batch: Batch, exploration: float = 0.0) -> Tensor:
        return self.probabilities_and_log_probability(outputs, batch, exploration)[1]

    def probabilities_and_log_probability(
        self, outputs: Tensor, batch: Batch, exploration: float
    ) -> tuple[Tensor, Tensor]:
        probabilities = self.probabilities(outputs, batch, exploration)
        logged = self._at_logged(probabilities, batch).clamp(min=1e-30).log()
        return probabilities, logged.masked_fill(batch.logged < 0, IMPOSSIBLE)

    def even(self, outputs: Tensor, batch: Batch) -> Tensor:
        is_open = self.uniform(outputs, batch, outputs.new_ones(outputs.shape[1]))
        return is_open / is_open.sum(2, keepdim=True).clamp(min=1)

    def uniform(self, outputs: Tensor, batch: Batch, probability: Tensor) -> Tensor:
        return self.in_logged_row(self._open_pairs(outputs, batch)[None], batch) * probability[None, :, None]

    def sample(self, probabilities: Floats, source: RandomSource) -> tuple[Any, Any]:
        """Draw rows × slots items, with −1 for an empty slot. Slots that share no items are drawn independently."""
        if probabilities.ndim == 2:
            chosen, propensities = self.sample(probabilities[None], source)
            return chosen[0], propensities[0]
        chosen = np.full(probabilities.shape[:2], -1)
        is_filled = probabilities.sum(2) > 0.5
        for pool in set(self._pools):
            for row, slots in enumerate(is_filled & np.equal(self._pools, pool)):
                if slots.any():
                    chosen[row, slots] = draw_page(probabilities[row, slots], source)
        return chosen, probabilities_at(probabilities, chosen.clip(0))


class PageSpace(ActionSpace):
    """Pages whose slots are filled from the action space of a single item."""

    distribution = OnAPage
    has_one_choice = False
    runs_on_any_backend = True

    def __init__(self, spec: Spec, items: pa.Table | None = None) -> None:
        super().__init__(spec, items)
        slot_spec = spec.for_one_slot
        self._page = _page_of(spec)
        self._item_space = space_of(slot_spec.actions)(slot_spec, items)
        self._slots = Vocabulary(self._page.slots, SLOT)

    def types(self) -> dict[str, pa.DataType]:
        types = {}
        if self._page.slot_pools:
            types["pools"] = pa.large_list(pa.int64())
        types |= {"slot": pa.int64(), "shared": pa.float64(), "length": pa.int64()}
        if self._page.item_pools:
            types["eligible"] = pa.list_(pa.uint8(), len(self.ids))
        return types | self._item_space.types()

    def implicit_features(self, columns: Columns, rows: int) -> Columns:
        return {SLOT: columns[SLOT] if SLOT in columns else pa.nulls(rows, pa.string())}

    def encode(self, columns: Columns, rows: int, action: pa.Array | None) -> dict[str, pa.Array]:
        page = self._page
        encoded = self._item_space.encode(columns, rows, action)
        if page.slot_pools:
            encoded["pools"] = self._item_pools(columns, rows)
        if action is None:
            return encoded
        slot = self._slots.positions(columns[SLOT])
        encoded["slot"] = pa.array(slot)
        encoded["shared"] = columns[SHARED].cast(pa.float64())
        encoded["length"] = columns[LENGTH].cast(pa.int64())
        if page.item_pools:  # so that a model of one slot knows which items it chooses among
            eligible = np.equal(page.item_pools, np.take(page.slot_pools, slot)[:, None])
            if "eligible" in encoded:
                eligible = eligible * np.asarray(encoded["eligible"].flatten()).reshape(rows, -1)
            encoded["eligible"] = as_rows(eligible.astype(np.uint8))
        return {name: encoded[name] for name in self.types()}

    def _item_pools(self, columns: Columns, rows: int) -> pa.Array:
        """Return, for each row, the pool of each item on offer."""
        field = self._page.slot_field
        if field is None:
            return as_lists(np.full(rows, len(self.ids)), pa.array(np.tile(self._page.item_pools, rows)))
        listed = self.listed(columns)
        slots = fields_of(listed.flatten()).get(field) if pa.types.is_struct(listed.type.value_type) else None
        if slots is None or slots.null_count:
            raise PolicyError(f"Every entry of {self.actions.offered_column!r} needs a {field!r}: its slot, from 1.")
        return as_lists(list_lengths(listed), pa.array(self._slots.positions(read_ids(slots))))

    def offered(self, columns: Columns, rows: int) -> pa.Array:
        return self._item_space.offered(columns, rows)

    def has_distance(self, other: Actions) -> bool:
        return self._item_space.has_distance(other)

    def numbers_per_row(self, columns: Columns) -> int:
        most_items = len(self.ids) or int(list_lengths(self.listed(columns)).max(initial=1))
        return self._item_space.numbers_per_row(columns) + 4 * len(self._page.slots) * most_items

    def output_types(self, identifier: pa.DataType) -> dict[str, pa.DataType]:
        of_one_slot = self._item_space.output_types(identifier)
        return {name: kind if name == "actions" else pa.list_(kind) for name, kind in of_one_slot.items()}

    def decisions(
        self, chosen: NDArray[Any], propensity: NDArray[Any], probabilities: NDArray[Any], offered: pa.Array
    ) -> dict[str, pa.Array]:
        is_filled = _filled_slots(chosen)
        row_of_slot = is_filled.nonzero()[0]
        by_slot = self._item_space.decisions(
            chosen[is_filled], propensity[is_filled], probabilities[is_filled], offered.take(row_of_slot)
        )
        lengths = is_filled.sum(1)
        return {name: offered if name == "actions" else as_lists(lengths, column) for name, column in by_slot.items()}

    def row_decision(self, chosen: Any, propensity: Any, probabilities: Floats, ids: list[Any]) -> dict[str, Any]:
        length = int(_filled_slots(chosen).sum())
        return {
            "action": [ids[position] for position in chosen[:length].tolist()],
            "propensity": propensity[:length].tolist(),
            "actions": list(ids),
            "probabilities": probabilities[:length].tolist(),
        }

    def shares_for_explanation(self, offered: pa.Array, probabilities: Tensor) -> tuple[pa.Array, Tensor]:
        """Give each item its share of the whole page."""
        return offered, probabilities.sum(1) / probabilities.sum((1, 2))[:, None]
