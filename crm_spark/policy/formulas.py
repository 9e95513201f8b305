"""A trained policy's probabilities as plain arithmetic, for single decisions and for ONNX. Batches go through torch."""

from collections.abc import Callable

import numpy as np

from .arithmetic import Arithmetic, Array, Situation
from .continuous import SPREAD_PRICE, OnARange, smoothing_of
from .distributions import IMPOSSIBLE, LEAST_VOTE, OneOfMany
from .members import MEMBERS, Effects, Outputs
from .multilabel import IndependentLabels
from .policy import Policy


def _softmax(xp: Arithmetic, scores: Array, allowed: Array) -> Array:
    return xp.softmax(scores if allowed is None else xp.where(allowed, scores, IMPOSSIBLE))


class _OneOfMany:
    def __init__(self, policy: Policy) -> None:
        self._model, self._charges = OneOfMany(policy.spec), np.array(policy.charges, float)
        self._sharpness, self._exploration = float(policy.sharpness), float(policy.spec.exploration)
        self._spread, self._count = max(policy.spec.reward_spread, 1e-9), len(policy.spec.actions.ids)

    def _rewards(self, xp: Arithmetic, outputs: Outputs) -> Array:
        return xp.sigmoid((outputs[0] + outputs[1]) * self._model.gain + self._model.usual_logit)

    def __call__(self, xp: Arithmetic, outputs: Outputs, allowed: Array) -> Array:
        scores = outputs[0]
        if len(self._charges):
            scores = (scores if self._sharpness == 1 else self._rewards(xp, outputs) / self._spread) - self._charges
        chosen = _softmax(xp, scores * self._sharpness, allowed) * (1 - self._exploration)
        if allowed is None:
            return chosen + self._exploration / self._count
        offered = xp.cast(allowed, "double")
        return (chosen + offered * self._exploration / xp.maximum(xp.total(offered, 1, True), 1.0)) * offered


class _Labels(_OneOfMany):
    def __call__(self, xp: Arithmetic, outputs: Outputs, allowed: Array) -> Array:
        return xp.sigmoid(outputs[0] * self._sharpness) * (1 - self._exploration) + self._exploration / 2


class _OnARange(_OneOfMany):
    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        widths = np.diff(policy.spec.actions.edges)
        self._floor = self._exploration * widths / widths.sum()
        self._smoothing = smoothing_of(policy.spec.actions).numpy() * (1 - self._exploration)

    def __call__(self, xp: Arithmetic, outputs: Outputs, allowed: Array) -> Array:
        scores = outputs[0]
        if self._sharpness != 1:
            best = xp.largest(rewards := self._rewards(xp, outputs))
            gain = xp.maximum(best - xp.total(rewards, 1, True) / float(self._count), 1e-6 * self._spread)
            scores = (rewards - best) / (gain * SPREAD_PRICE)
        return xp.softmax(scores) @ self._smoothing + self._floor


# By the distribution that they restate.
CHANCES: dict[type, Callable[[Policy], _OneOfMany]] = {
    OneOfMany: _OneOfMany,
    IndependentLabels: _Labels,
    OnARange: _OnARange,
}


def without_formula(policy: Policy) -> str | None:
    """What keeps a policy from having one."""
    spec = policy.spec
    if spec.chooser is not None:
        return "a registered constant, rule or foreign model"
    if spec.module is not None:
        return f"the network {spec.module.class_name} from policy.module"
    if type(policy.distribution) not in CHANCES or type(policy.encoder.space).network not in MEMBERS:
        return f"a policy of `kind: {spec.actions.kind}`"
    return None


class Formula:
    def __init__(self, policy: Policy) -> None:
        spec = policy.spec
        build = Effects if spec.form == "effects" else MEMBERS[type(policy.encoder.space).network]
        shares = [(float(part.share), part.votes) for part in spec.blend] or [(float(spec.scale), False)]
        self._parts = [
            (build(spec, {name: one[index % len(one)].numpy() for name, one in policy.weights.items()}), *share)
            for index, share in enumerate(shares)
        ]
        self._chances = CHANCES[type(policy.distribution)](policy)

    def __call__(self, xp: Arithmetic, given: Situation) -> Array:
        scores = level = None
        for member, share, votes in self._parts:
            own, own_level = member(xp, given)
            if votes:
                own = xp.log(_softmax(xp, own, given.allowed) + LEAST_VOTE)
            if share != 1 or votes:
                own, own_level = own * share, own_level * (0.0 if votes else share)
            scores, level = (own, own_level) if scores is None else (scores + own, level + own_level)
        return self._chances(xp, (scores, level), given.allowed)
