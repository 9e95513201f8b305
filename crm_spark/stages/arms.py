"""Measuring a log's arms: each action's mean feedback on the whole table, and its lift over a reference."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pyspark.errors import PySparkException
from pyspark.sql import Column
from pyspark.sql import functions as F

from crm_spark.config.gate import Gate
from crm_spark.config.targets import Target
from crm_spark.errors import CrmSparkError
from crm_spark.estimation.arms import ArmResults, ArmsBasis, ArmSummary, control_among
from crm_spark.estimation.weighted_means import NO_LIFT, WeightedSums
from crm_spark.logs.checks.row_check import run_checks
from crm_spark.logs.checks.validation import LogProfile
from crm_spark.logs.design import design_probabilities, stratum_column
from crm_spark.logs.log import Log
from crm_spark.logs.weighted_sums import (
    ActionCensus,
    arm_outcomes,
    has_arms,
    inverse_propensity,
    is_certain,
    sums_by_group,
    take_census,
)

from .importance_weights import ColumnPolicy
from .job import Job
from .targets import source_for

MAX_ARMS = 100
# Findings that the actions were not drawn as the propensities say.
DOUBTS = ("propensity_audit", "propensity_shortfall")


@dataclass(frozen=True)
class _Comparator:
    """What the arms' lifts are over: one `action`, or else a policy with this importance `ratio` in `log`."""

    role: Literal["incumbent", "control", "commonest"]
    log: Log
    action: str | None = None
    ratio: Column | None = None
    note: str | None = None


def measure_arms(job: Job, profile: LogProfile, gate: Gate) -> ArmResults:
    """Return the figures of the commonest actions of a validated log, or none if its decisions are not single ids.

    Independent rows that were open to every action need no scan beyond validation's, if the reference is an action.
    """
    log = job.log
    if not has_arms(log):
        return ArmResults()
    census = profile.census or take_census(log, MAX_ARMS + 1)
    commonest = sorted(census, key=lambda action: (-census[action].sums.rows, action))
    comparator = _choose_comparator(job, profile, gate.incumbent, commonest)
    reference = comparator.action
    if reference is not None and reference not in census:
        census = census | take_census(log.where(F.col("action") == reference), 1)
    listed = list(dict.fromkeys(commonest if reference is None else [reference, *commonest]))[:MAX_ARMS]

    open_actions = actions_open(log, listed, has_certain_rows=any(one.certain_rows for one in census.values()))
    if reference is not None and open_actions is None and not log.settings.unit:
        sums = {action: _unpaired(census[action], census[reference]) for action in listed}
    else:
        sums = _paired(comparator, listed, open_actions)
    arms = {
        action: _summarise(sums[action], census[action].sums.rows, action == reference, gate.confidence)
        for action in listed
    }
    basis = ArmsBasis(
        outcome=log.declared[0],
        reward_value=log.costs.reward_value if log.costs else None,
        confidence=gate.confidence,
        rows=profile.rows,
        is_complete=len(listed) == len(census),
        reference=reference,
        reference_is=comparator.role,
        note=comparator.note,
        is_weighted=any(census[action].is_weighted for action in listed),
        is_restricted=open_actions is not None,
        is_in_doubt=any(finding.check in DOUBTS for finding in profile.findings),
    )
    return ArmResults(arms=arms, arms_basis=basis)


def actions_open(log: Log, actions: Sequence[str], has_certain_rows: bool) -> Column | None:
    """Return those of the `actions` that the logger could have taken in each row, or None if that is always all."""
    wanted = F.lit(list(actions))
    strata = {
        stratum: [action for action in actions if shares.get(action)]
        for stratum, shares in design_probabilities(log).items()
    }
    if log.settings.action.offered:
        listed = F.array_intersect("offered", wanted)
    elif any(len(possible) < len(actions) for possible in strata.values()):
        by_stratum = F.from_json(F.lit(json.dumps(strata)), "map<string,array<string>>")
        listed = F.try_element_at(by_stratum, stratum_column(log))
    elif has_certain_rows:
        listed = wanted
    else:
        return None
    return F.when(is_certain(), F.array_intersect(F.array("action"), wanted)).otherwise(listed)


def _choose_comparator(job: Job, profile: LogProfile, incumbent: Target | None, commonest: list[str]) -> _Comparator:
    """Return the incumbent; or else the action that is named like a control; or else the one with the most rows."""
    note = None
    if incumbent and incumbent.model:
        note = "gate.incumbent is a model, which is compared only on the rows that the gate judges."
    elif incumbent:
        try:
            return _incumbent_comparator(job, profile, incumbent, commonest)
        except (CrmSparkError, PySparkException) as error:  # the log is valid all the same, and the gate says more
            reason = "it fails on some rows." if isinstance(error, PySparkException) else str(error)
            note = f"gate.incumbent could not be measured: {reason}"
    if control := control_among(commonest):
        return _Comparator("control", job.log, control, note=note)
    return _Comparator("commonest", job.log, commonest[0], note=note)


def _incumbent_comparator(job: Job, profile: LogProfile, incumbent: Target, known: list[str]) -> _Comparator:
    """Return the incumbent as one action, or as a policy. Raise if it cannot be measured on this log."""
    shares = job.log.table.respell_keys(job.log.settings.action.column, incumbent.shares)
    only_action = next(iter(shares)) if len(shares) == 1 else None
    if only_action in known:
        return _Comparator("incumbent", job.log, only_action)
    source = source_for(job, "gate.incumbent", incumbent)
    log = source.prepare_log(job.log)
    if (checks := source.checks(log)) and run_checks(log.frame, checks, [], {}).errors:
        raise CrmSparkError("it gives no valid action on some rows.")
    policy = source.weights(log, profile.actions)
    assert isinstance(policy, ColumnPolicy)
    return _Comparator("incumbent", log, only_action, policy.ratio)


# The weights of an arm's sums: its own, its own on the rows that it is compared on, and last the reference's.
OWN, COMPARED, REFERENCE = range(3)


def _unpaired(arm: ActionCensus, reference: ActionCensus) -> WeightedSums:
    return arm.sums.beside(arm.sums).beside(reference.sums)


def _paired(comparator: _Comparator, listed: list[str], open_actions: Column | None) -> dict[str, WeightedSums]:
    """Return each arm's sums beside the reference's, on the rows that were open to the arm."""
    log = comparator.log
    action = F.col("action")
    every_arm = F.lit(listed)
    own = F.when(action == F.col("group"), inverse_propensity()).otherwise(0.0)
    compared = own
    ratio = comparator.ratio
    if comparator.action is not None:
        ratio = F.when(action == comparator.action, inverse_propensity()).otherwise(0.0)
        if open_actions is not None:
            compared = F.when(F.array_contains(open_actions, comparator.action), own).otherwise(0.0)
    assert ratio is not None
    # A row adds nothing to another action's sums unless the reference would have taken its action.
    own_arm = F.array_intersect(F.array(action), every_arm)
    groups = F.when(ratio > 0, every_arm if open_actions is None else open_actions).otherwise(own_arm)
    return sums_by_group(log, groups, [own, compared, ratio], arm_outcomes(log))


def _summarise(sums: WeightedSums, rows: int, is_reference: bool, confidence: float) -> ArmSummary:
    outcomes = range(len(sums.outcomes))
    means = [sums.mean(OWN, outcome, confidence) for outcome in outcomes]
    lifts = [NO_LIFT if is_reference else sums.lift(COMPARED, REFERENCE, outcome, confidence) for outcome in outcomes]
    if len(outcomes) == 1:
        return ArmSummary(rows=rows, mean=means[0], lift=lifts[0])
    return ArmSummary(rows=rows, mean=means[0], lift=lifts[0], net_mean=means[1], net_lift=lifts[1])
