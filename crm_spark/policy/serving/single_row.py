"""One decision in microseconds, for a row whose values `RowEncoder` and the offers can take as they are."""

import math
from typing import Any

from ..actions.draws import SystemRandomSource
from ..policy import Policy
from ..spec import PolicyError
from .numpy_runtime import NumpyPolicy
from .row_encoder import Row, RowEncoder, UnusualRowError
from .row_offers import CandidateOffer, ListedOffer


class RowDecider:
    """The quick way from one row of Python values to its decision."""

    def __init__(self, policy: NumpyPolicy, offer: ListedOffer | CandidateOffer) -> None:
        self._policy = policy
        self._space = policy.encoder.space
        self._encode = RowEncoder(policy.spec.inputs)
        self._offer = offer
        self._source = SystemRandomSource()

    @classmethod
    def of(cls, policy: Policy, tries_new_actions: bool = False) -> "RowDecider | None":
        """Return a policy's decider, or None if it has none.

        That is so if it was registered, needs torch, has sparse or named features, or takes its candidates' features
        from the request.
        """
        if not isinstance(policy, NumpyPolicy) or policy.spec.chooser:
            return None
        if any(feature.kind not in RowEncoder.KINDS for feature in policy.spec.inputs.features):
            return None
        if "items" not in policy.encoder.space.types():
            return cls(policy, ListedOffer(policy, tries_new_actions))
        return cls(policy, CandidateOffer(policy, tries_new_actions)) if CandidateOffer.suits(policy) else None

    def __call__(self, row: Row) -> dict[str, Any] | None:
        """Return the row's decision, or None if it must go the general way."""
        try:
            ids, batch = self._offer(row, self._encode(row))
        except (UnusualRowError, KeyError, OverflowError, PolicyError):
            return None
        policy = self._policy
        probabilities: Any = policy.probabilities(batch, policy.outputs(batch))[0]
        if not math.isfinite(sum(probabilities.ravel().tolist())):
            return None
        chosen, propensity = policy.distribution.sample(probabilities, self._source)
        return self._space.row_decision(chosen, propensity, probabilities, ids)
