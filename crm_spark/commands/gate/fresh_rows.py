"""Checking that the gate's rows are fresh: that they never reached the candidate, and no decision has used them."""

from crm_spark.findings import Finding, warning
from crm_spark.logs.checks.row_check import run_checks
from crm_spark.logs.log import Log
from crm_spark.logs.row_sketches import in_sample_checks, in_sample_findings
from crm_spark.logs.split import in_fold
from crm_spark.stages.targets.model import fitted_elsewhere, learning_logger_findings
from crm_spark.tracking.registry import PinnedModel


def reuse_findings(attempts: int, alpha: float) -> list[Finding]:
    """Return a warning if `attempts`, the number of earlier decisions on any of these gate rows, is not zero."""
    if not attempts:
        return []
    decisions = "decision" if attempts == 1 else "decisions"
    message = (
        f"These gate rows, or some of them, were already used for {attempts} {decisions}. So that luck gets no second "
        f"chance, this one is held to an error rate of {100 * alpha:.2g}%."
    )
    remedy = "Compare settings with `train`, and gate only the best. For a nightly job, use `advance`."
    return [warning("gate_rows_reused", message, remedy, attempts)]


def leak_findings(log: Log, candidate: PinnedModel, is_held_out: bool) -> list[Finding]:
    """Return findings if the gate fold's feedback may have reached the candidate. `is_held_out` is `gate.held_out`.

    A row changes fold if its file is rewritten, or if its unit's first rows expire. One with a key or a time cannot.
    """
    policy = candidate.model.policy
    if chooser := policy.spec.chooser:
        return [] if chooser.shares else [fitted_elsewhere(candidate.uri, is_held_out or not policy.foreign)]
    split = candidate.model.training.split
    findings = learning_logger_findings(log, candidate)
    if split.is_forward or (split.by == "hash" and log.roles_among("id", "unit")):
        return findings
    remedy = "The folds have moved since training: train again, and set logs.id to prevent it."
    if checks := in_sample_checks(log, candidate, remedy):
        return findings + run_checks(in_fold(log, "gate").frame, checks, [], {}).findings
    return findings + in_sample_findings(log, candidate, remedy)
