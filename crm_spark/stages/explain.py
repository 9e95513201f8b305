"""Explaining a policy on a sample of the select fold, and measuring each of its rules on rows of the gate fold."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa
from pyspark.sql import Column
from pyspark.sql import functions as F

from crm_spark.estimation.decision import RULE_KEYWORDS, Explanation
from crm_spark.estimation.estimators import Estimate
from crm_spark.estimation.rules import Evidence
from crm_spark.logs.log import Log
from crm_spark.logs.weighted_sums import inverse_propensity, sums_by_group
from crm_spark.policy.policy import Policy
from crm_spark.policy.storage import to_files
from crm_spark.spark.arrow import raw_columns
from crm_spark.spark.scoring import Scoring, score

from .arms import actions_open
from .importance_weights import ColumnPolicy, TargetPolicy, ratio_from_log_probability
from .measure import logged_inputs
from .select_sample import on_select_sample
from .targets.constant import constant_weights

EXPLAINED_ROWS = 20_000
# In a rule's condition: a string, a name in backticks, or a bare word that is not a function's name.
TOKEN = re.compile(r"'(?:[^'\\]|\\.)*'|`(?P<quoted>(?:[^`]|``)*)`|\b(?P<bare>[A-Za-z_]\w*)\b(?!\()", re.DOTALL)


def explanation_of(log: Log, policy: Policy) -> Explanation | None:
    """Return the policy's action shares, important columns and approximate rules, or None with no select fold."""
    # The rules name features, and are run in Spark, so they are fitted on Spark's own values of those.
    if all(log.table.find(feature.name) for feature in policy.spec.features):
        policy = replace(policy, spec=policy.spec.without_derivations)
    results = on_select_sample(log, [policy], EXPLAINED_ROWS, _explain_in_task)
    return Explanation.model_validate(results[0]) if results else None


def _explain_in_task(policy: Policy, sample: pa.RecordBatch, inputs: Mapping[str, str]) -> dict[str, Any]:
    """Return the explanation of a policy on a sample as plain data, which a task can send to the driver."""
    from crm_spark.learning.explanation import explain  # only the task needs scikit-learn

    space = policy.encoder.space

    def decide(columns: Mapping[str, pa.Array], rows: int) -> tuple[pa.Array, Any]:
        batch, outputs, offered = policy.forward_raw_columns(columns, rows)
        ids, shares = space.shares_for_explanation(offered, policy.probabilities(batch, outputs))
        return ids, shares.numpy()

    features = [name for name in inputs if name != policy.spec.actions.offered_column]
    weights = sample["weight"].to_numpy()
    has_rules = space.has_one_choice and not policy.spec.derived_from
    texts = [feature for feature in policy.spec.features if feature.kind == "words"]
    return explain(decide, raw_columns(sample, inputs), weights, features, has_rules, texts).model_dump()


def with_rule_lifts(
    explanation: Explanation | None, unseen: Log, evidence: Evidence, in_use: TargetPolicy | None
) -> Explanation | None:
    """Return the explanation with each rule's lift over the policy that the verdict is against, from one scan.

    Neither the model nor its rules may have been fitted on the `unseen` rows. A rule's lift is of its action, on its
    rows that were open to that action.
    """
    if explanation is None or not explanation.rules or not unseen.actions.is_one_choice:
        return explanation
    rules = explanation.rules
    log = unseen.for_weights()
    open_actions = actions_open(log, sorted({rule.action for rule in rules}), has_certain_rows=True)
    assert open_actions is not None
    matches = [
        F.when(_as_condition(rule.when, log) & F.array_contains(open_actions, rule.action), str(index))
        for index, rule in enumerate(rules)
    ]
    log = replace(log, frame=log.frame.withColumn("rule", F.coalesce(*matches))).where(F.col("rule").isNotNull())
    baseline = evidence.baseline
    rival = in_use
    if baseline and (baseline.must_be_beaten or baseline.is_rival):
        rival = constant_weights(log, baseline.shares)
    log, rival_ratio = _with_ratio(log, rival)

    action_of_rule = F.get(F.lit([rule.action for rule in rules]), F.col("rule").cast("int"))
    ratio = F.when(F.col("action") == action_of_rule, inverse_propensity()).otherwise(0.0)
    sums = sums_by_group(log, F.array("rule"), [ratio, rival_ratio], {"outcome0": log.outcomes[0]})
    measured = []
    for index, rule in enumerate(rules):
        own = sums.get(str(index))
        lift = own.lift(0, 1, 0, evidence.settings.confidence) if own else Estimate()
        measured.append(rule.model_copy(update={"lift": lift, "rows": own.rows if own else 0}))
    return explanation.model_copy(update={"rules": tuple(measured)})


def _as_condition(when: str, log: Log) -> Column:
    """Return a rule's condition on the log's frame, in which the user's columns have other names."""

    def rename(token: re.Match[str]) -> str:
        if token["quoted"] is not None:
            return log.table.alias(token["quoted"].replace("``", "`"))
        if token["bare"] and token["bare"].upper() not in RULE_KEYWORDS:
            return log.table.alias(token["bare"])
        return token[0]

    return F.expr(TOKEN.sub(rename, when))


def _with_ratio(log: Log, policy: TargetPolicy | None) -> tuple[Log, Column]:
    """Return the log, scored if the policy is a model, and the policy's importance weight. None is the logger."""
    if policy is None:
        return log, F.lit(1.0)
    if isinstance(policy, ColumnPolicy):
        return log, policy.ratio
    keep = ["rule", "action", "propensity", "log_propensity", "outcome0", *log.roles_among("unit", "weight")]
    scored = score(log.frame, Scoring({0: to_files(policy)}, logged_inputs(log, [policy])), keep)
    return replace(log, frame=scored), ratio_from_log_probability(F.col("log_probability0"))
