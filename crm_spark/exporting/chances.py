"""From a network's outputs to probabilities, as a graph."""

from collections.abc import Callable

import numpy as np

from crm_spark.policy.continuous import SPREAD_PRICE, OnARange, smoothing_of
from crm_spark.policy.distributions import IMPOSSIBLE, LEAST_VOTE, OneOfMany
from crm_spark.policy.multilabel import IndependentLabels
from crm_spark.policy.policy import Policy

from .graph import Value
from .networks import Outputs, sigmoid


def _softmax(scores: Value, allowed: Value | None) -> Value:
    return (allowed.choose(scores, IMPOSSIBLE) if allowed else scores).then("Softmax", axis=1)


def votes(scores: Value, allowed: Value | None) -> Value:
    return (_softmax(scores, allowed) + LEAST_VOTE).then("Log")


def _rewards(policy: Policy, outputs: Outputs) -> Value:
    model = OneOfMany(policy.spec)
    return sigmoid((outputs[0] + outputs[1]) * model.gain + model.usual_logit)


def _one_of_many(policy: Policy, outputs: Outputs, allowed: Value | None) -> Value:
    spec, scores = policy.spec, outputs[0]
    if policy.charges:
        values = scores if policy.sharpness == 1 else _rewards(policy, outputs) / max(spec.reward_spread, 1e-9)
        scores = values - np.array(policy.charges, float)
    chosen = _softmax(scores * float(policy.sharpness), allowed) * (1.0 - spec.exploration)
    if allowed is None:
        return chosen + spec.exploration / len(spec.actions.ids)
    offered = allowed.to("double")
    return (chosen + offered * spec.exploration / offered.total(1).then("Max", 1.0)) * offered


def _labels(policy: Policy, outputs: Outputs, allowed: Value | None) -> Value:
    return sigmoid(outputs[0] * float(policy.sharpness)) * (1.0 - policy.spec.exploration) + policy.spec.exploration / 2


def _on_a_range(policy: Policy, outputs: Outputs, allowed: Value | None) -> Value:
    spec, scores = policy.spec, outputs[0]
    if policy.sharpness != 1:
        rewards = _rewards(policy, outputs)
        best = rewards.then("ReduceMax", axes=[1])
        gain = (best - rewards.total(1) / float(len(spec.actions.ids))).then(
            "Max", 1e-6 * max(spec.reward_spread, 1e-9)
        )
        scores = (rewards - best) / (gain * SPREAD_PRICE)
    widths, smoothing = np.diff(spec.actions.edges), smoothing_of(spec.actions).numpy() * (1 - spec.exploration)
    floor = scores.graph.constant(spec.exploration * widths / widths.sum())
    return _softmax(scores, None) @ scores.graph.constant(smoothing) + floor


CHANCES: dict[type, Callable[[Policy, Outputs, Value | None], Value]] = {
    OneOfMany: _one_of_many,
    IndependentLabels: _labels,
    OnARange: _on_a_range,
}
