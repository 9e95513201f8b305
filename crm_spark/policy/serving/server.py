"""Loading a policy, and deciding for pandas frames and for single rows."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import safetensors.numpy

from .. import storage
from ..actions.kinds import KINDS, import_class
from ..encoding.values import RawColumn, read_feature, read_offer
from ..policy import ELIGIBLE, Policy
from ..spec import Inputs, PolicyError
from .new_actions import decide_with_new_actions
from .numpy_runtime import NumpyPolicy, needs_torch
from .ranking import Ranker
from .requests import one_row
from .row_frames import decision_frame, row_of
from .single_row import RowDecider

# Now, and not on first use: a model's copy of this package may lie in a folder that is deleted once it is loaded.
for _kind in KINDS.values():
    import_class(_kind.space)

# Bounds the memory of one forward pass, however many rows a caller sends.
CHUNK_ROWS = 4096
MODEL_URI = "model_uri"
RANKING_COLUMNS = ("ranking", "expected_rewards")


def load(folder: Path) -> Policy:
    """Load a stored policy for serving: in double precision, and without torch unless it needs that."""
    files = storage.read_files(folder)
    policy = storage.from_files_without_weights(files)
    if needs_torch(policy):
        return storage.from_files(files).in_double_precision()
    return NumpyPolicy.of(policy, safetensors.numpy.load(files[storage.WEIGHTS])).in_double_precision()


def as_served(policy: Policy) -> Policy:
    """Return a policy as `load` would give it."""
    if isinstance(policy, NumpyPolicy):
        return policy
    if not needs_torch(policy):
        policy = NumpyPolicy.of(policy)
    return policy.in_double_precision()


def predict(
    policy: Policy,
    frame: pd.DataFrame,
    seed: int | None = None,
    top_k: int = 0,
    ranker: Ranker | None = None,
    most_for_new: float = 0.0,
) -> pd.DataFrame:
    """Return a decision for each row of a frame, and if `top_k` is above 0, a ranking of that many actions."""
    if top_k < 0:
        raise PolicyError(f"top_k is the number of actions to rank, so it cannot be {top_k}.")
    names = [name for name in (*policy.spec.columns, ELIGIBLE) if name in frame]
    columns = {name: _read_column(policy, name, _from_pandas(name, frame[name])) for name in names}
    decisions: dict[str, list[Any]] = {name: [] for name in policy.output_types()}
    if top_k:
        decisions |= {name: [] for name in RANKING_COLUMNS}
    for start in range(0, len(frame), CHUNK_ROWS):
        chunk = {name: values[start : start + CHUNK_ROWS] for name, values in columns.items()}
        rows = min(CHUNK_ROWS, len(frame) - start)
        chunk_seed = None if seed is None else int(seed) << 40 | start
        for name, values in decide_with_new_actions(policy, chunk, rows, chunk_seed, most_for_new).items():
            decisions[name] += values.to_pylist()
        if top_k:
            for name, ranked in (ranker or Ranker()).rank(policy, chunk, rows, top_k).items():
                decisions[name] += ranked
    return pd.DataFrame(decisions, index=frame.index)


class Server:
    """A policy that is ready to answer requests. A lone row takes the quick way where it can.

    With a `uri`, each decision has that as its `model_uri`. Actions that the policy has never seen are tried, with a
    probability of up to `most_for_new` together.
    """

    def __init__(
        self, policy: Policy, ranker: Ranker | None = None, most_for_new: float = 0.0, uri: str | None = None
    ) -> None:
        self._named = {} if uri is None else {MODEL_URI: uri}
        self._policy = as_served(policy)
        self._predict = partial(predict, self._policy, ranker=ranker, most_for_new=most_for_new)
        self._row_decider = RowDecider.of(self._policy, most_for_new > 0)

    def decide(self, row: Mapping[str, Any], seed: int | None = None) -> dict[str, Any]:
        """Return one row's action, its propensity, and every action's probability."""
        decision = self._row_decider(row) if self._row_decider and seed is None else None
        decision = decision or dict(self._predict(one_row(self._policy.spec, row), seed).to_dict("records")[0])
        return decision | self._named

    def predict(self, request: pd.DataFrame | dict[str, Any], seed: int | None = None, top_k: int = 0) -> pd.DataFrame:
        """Return a frame with a decision for each row of the request. A dict is one row."""
        if self._row_decider and seed is None and not top_k:
            row = request if isinstance(request, dict) else row_of(request)
            decision = None if row is None else self._row_decider(row)
            if decision:
                index = pd.RangeIndex(1) if isinstance(request, dict) else request.index
                return decision_frame(decision | self._named, index)
        frame = one_row(self._policy.spec, request) if isinstance(request, dict) else request
        return self._predict(frame, seed, top_k).assign(**self._named)


def _read_column(policy: Policy, name: str, column: RawColumn) -> RawColumn:
    """Convert a whole column to the form that is encoded, before it is cut into chunks."""
    spec = policy.spec
    if any(path[0] == name for path in spec.derived_from):
        return column  # features are worked out from it as it was sent
    for feature in spec.inputs.features:
        if feature.name == name:
            return read_feature(feature, column)
    if name == spec.actions.offered_column:
        return policy.encoder.space.read_offered_column(column)
    if spec.chooser and name in spec.chooser.columns:
        return column  # it reads its own columns, and no Arrow type need hold them first
    return read_offer(name, column, spec.actions.id_field, Inputs(), has_items=False)


def _from_pandas(name: str, column: pd.Series) -> RawColumn:
    """Convert a column to Arrow, or to a list where pandas' type does not say what its values are."""
    if column.ndim > 1:
        raise PolicyError(f"The frame has {column.shape[1]} columns named {name!r}. Keep the one that is meant.")
    if column.dtype == object or isinstance(column.dtype, pd.CategoricalDtype | pd.SparseDtype | pd.PeriodDtype):
        return column.tolist()
    return pa.array(column, from_pandas=True)
