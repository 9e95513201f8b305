"""Making the nightly loop's policy explore where its model is unsure, so that the next log can teach and prove."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa

from crm_spark.learning.candidate import Candidate
from crm_spark.logs.log import Log
from crm_spark.policy.policy import GREEDY_SHARPNESS, Policy
from crm_spark.spark.arrow import raw_columns, slice_batches

from .select_sample import on_select_sample

# A reward model gives up this share of what it expects to gain over an even draw, on the actions that it rates nearest.
SPENT_SHARE = 0.03
SHARPNESSES = np.geomspace(1.2, GREEDY_SHARPNESS, 40)
SAMPLE_ROWS = 4000
# The even share of a policy that has no better way to explore.
PLAIN_EXPLORATION = 0.05


def exploring_policy(log: Log, model: Candidate, template: Policy) -> Policy:
    """Return the model's policy with exploration: by its posterior's draws, by a softer choice, or else evenly."""
    if model.draws:
        return model.draws.as_policy(template)
    policy = model.as_policy(template)
    if model.is_reward_model and policy.distribution.can_vote:
        (sharpness,) = on_select_sample(log, [policy], SAMPLE_ROWS, _softest_sharpness) or [policy.sharpness]
        return replace(policy, sharpness=sharpness)
    return policy.with_exploration(PLAIN_EXPLORATION)


def _softest_sharpness(policy: Policy, sample: pa.RecordBatch, inputs: Mapping[str, str]) -> float:
    """Return the least of `SHARPNESSES` at which a reward model expects to lose no more than `SPENT_SHARE`."""
    distribution = policy.distribution
    values = np.zeros(1 + len(SHARPNESSES))
    for rows in slice_batches([sample], [policy], inputs):
        batch, outputs, _ = policy.forward_raw_columns(raw_columns(rows, inputs), len(rows))
        reward_under = distribution.reward_under(outputs)
        for index, sharpness in enumerate((0.0, *SHARPNESSES)):
            values[index] += float(reward_under(distribution.probabilities(outputs * sharpness, batch)).sum())
    gains = values[1:] - values[0]
    return float(SHARPNESSES[np.argmax(gains >= (1 - SPENT_SHARE) * gains[-1])])
