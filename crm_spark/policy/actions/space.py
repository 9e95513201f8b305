"""What a kind of action means to a policy: how it is encoded, which distribution it has, and how it is served."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..encoding.features import as_lists, fields_of, list_lengths
from ..encoding.values import RawColumn, read_ids, read_offer
from ..encoding.vocabulary import Vocabulary
from ..lazy_torch import Tensor
from ..models.network import Network, Perceptron
from ..spec import Actions, Feature, Inputs, PolicyError, Spec
from .distributions import Distribution, OneOfMany
from .kinds import KINDS, import_class

Columns = Mapping[str, pa.Array]


class ActionSpace(ABC):
    """The actions that one policy chooses among. Unless a kind says otherwise, an action is one id of those on offer.

    `items` is the optional item table, with one row for each id.
    """

    distribution: type[Distribution] = OneOfMany
    network: Callable[[Spec], Network] = Perceptron
    has_one_choice = True  # so that a few rules can say what a policy does
    # Whether its network and distribution use only the array namespace to serve. Each class must say so for itself.
    runs_on_any_backend = False

    def __init__(self, spec: Spec, items: pa.Table | None = None) -> None:
        self.spec = spec
        self.actions = spec.actions
        self.vocabulary = Vocabulary(spec.actions.ids, spec.actions.offered_column or "action")
        self.ids = self.vocabulary.ids
        self._has_items = items is not None

    @abstractmethod
    def types(self) -> dict[str, pa.DataType]:
        """Return the types of the columns that `encode` gives, with the logged `action` last."""

    @abstractmethod
    def encode(self, columns: Columns, rows: int, action: pa.Array | None) -> dict[str, pa.Array]:
        """Encode what is on offer in each row, and the logged action if there is one."""

    def implicit_features(self, columns: Columns, rows: int) -> Columns:
        """Return the columns of the features that no caller sends, such as a page's slot."""
        return {}

    def offered(self, columns: Columns, rows: int) -> pa.Array:
        """Return each row's action ids, as strings, in the order of the network's outputs."""
        count = len(self.ids)
        return as_lists(np.full(rows, count), self.ids.take(np.tile(np.arange(count), rows)))

    def allowed(self, offered: pa.Array, eligible: pa.Array) -> NDArray[np.bool_]:
        """Return which of the `offered` ids each row's `eligible` list holds, as rows × actions.

        A row without a list allows everything.
        """
        lengths = list_lengths(offered)
        rows = np.arange(len(offered))
        coded = offered.flatten().dictionary_encode()
        vocabulary = Vocabulary(coded.dictionary.to_pylist(), "eligible")
        # One number stands for each pair of a row and an id. The spare code is for ids that no row offers.
        codes_per_row = len(coded.dictionary) + 1
        eligible_codes = vocabulary.positions(self.listed_ids(eligible))
        eligible_pairs = np.repeat(rows, list_lengths(eligible)) * codes_per_row + eligible_codes
        offered_pairs = np.repeat(rows, lengths) * codes_per_row + np.asarray(coded.indices)
        has_no_list = np.repeat(np.asarray(eligible.is_null()), lengths)
        allowed = np.arange(lengths.max(initial=1)) < lengths[:, None]
        allowed[allowed.copy()] = np.isin(offered_pairs, eligible_pairs) | has_no_list
        return allowed

    def action_type(self, identifier: pa.DataType) -> pa.DataType:
        """Return the type of a served action, where ids have the type `identifier`."""
        return identifier

    def output_types(self, identifier: pa.DataType) -> dict[str, pa.DataType]:
        """Return the types of the columns that `decisions` gives, where ids have the type `identifier`."""
        return {
            "action": self.action_type(identifier),
            "propensity": pa.float64(),
            "actions": pa.list_(identifier),
            "probabilities": pa.list_(pa.float64()),
        }

    def decisions(
        self, chosen: NDArray[Any], propensity: NDArray[Any], probabilities: NDArray[Any], offered: pa.Array
    ) -> dict[str, pa.Array]:
        """Turn the distribution's samples and probabilities into the columns that a caller gets."""
        lengths = list_lengths(offered)
        is_listed = np.arange(probabilities.shape[1]) < lengths[:, None]
        return {
            "action": self.served_actions(chosen, offered),
            "propensity": pa.array(propensity),
            "actions": offered,
            "probabilities": as_lists(lengths, pa.array(probabilities[is_listed])),
        }

    def served_actions(self, chosen: NDArray[Any], offered: pa.Array) -> pa.Array:
        """Turn the distribution's samples into the actions that a caller gets."""
        return offered.flatten().take(offered.offsets.to_numpy()[:-1] + chosen)

    def row_decision(self, chosen: Any, propensity: Any, probabilities: NDArray[Any], ids: list[Any]) -> dict[str, Any]:
        """Return what `decisions` does for one row that offers `ids`, as Python values."""
        return {
            "action": self.served_action(chosen, ids),
            "propensity": float(propensity),
            "actions": list(ids),
            "probabilities": probabilities.tolist(),
        }

    def served_action(self, chosen: Any, ids: list[Any]) -> Any:
        """Turn one row's sample into the Python value that a caller gets, where the row offers `ids`."""
        return ids[chosen]

    def shares_for_explanation(self, offered: pa.Array, probabilities: Tensor) -> tuple[pa.Array, Tensor]:
        """Return each row's action names, and their shares as rows × names, in the form that an explanation shows."""
        return offered, probabilities

    def shared_ids(self) -> tuple[str, ...] | None:
        """Return the ids by which two policies' probabilities are aligned, or None if they align by position."""
        return self.actions.ids or None

    def realign(self, probabilities: Tensor, other: Actions) -> Tensor:
        """Return its probabilities in the places of a policy over `other`, for kinds that have no `shared_ids`."""
        return probabilities

    def has_distance(self, other: Actions) -> bool:
        """Return whether the total variation to a policy of this kind over `other` follows from their probabilities."""
        return False

    def numbers_per_row(self, columns: Columns) -> int:
        """Estimate how many numbers one row's actions take in a forward pass."""
        return len(self.ids)

    def read_offered_column(self, column: RawColumn) -> pa.Array:
        """Convert the column that lists each row's actions to the form that is encoded."""
        actions = self.actions
        inputs = actions.item_inputs
        if actions.page and actions.page.slot_field:
            inputs = Inputs(features=(*inputs.features, Feature(name=actions.page.slot_field, kind="category")))
        return read_offer(actions.offered_column or "", column, actions.id_field, inputs, self._has_items)

    def listed(self, columns: Columns) -> pa.Array:
        """Return each row's own list of actions. Raise if the column is missing, or a row lists none."""
        name = self.actions.offered_column or ""
        if name in columns:
            listed = self.read_offered_column(columns[name])
            if list_lengths(listed).all():
                return listed
        raise PolicyError(f"The policy needs the column {name!r}, with a list of one action or more in each row.")

    def listed_ids(self, listed: pa.Array) -> pa.Array:
        """Return the ids of all the entries in these lists, one row after another."""
        entries = listed.flatten()
        ids = fields_of(entries).get(self.actions.id_field) if pa.types.is_struct(entries.type) else entries
        if ids is None or ids.null_count:
            raise PolicyError(f"Every entry of {self.actions.offered_column!r} needs an id.")
        return read_ids(ids)


def space_of(actions: Actions) -> type[ActionSpace]:
    """Return the class of the action space for this kind of action."""
    space: type[ActionSpace] = import_class(actions.space or KINDS[actions.kind].space)
    return space


def build_distribution(spec: Spec) -> Distribution:
    """Return the distribution that reads the outputs of a policy with this spec."""
    return space_of(spec.actions).distribution(spec)
