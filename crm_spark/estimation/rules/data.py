"""Rules on the log itself, and on the importance weights."""

from collections.abc import Iterator

from crm_spark.findings import Finding

from ..estimators import Estimators
from ..normaliser_band import normaliser_band
from .base import Consequence, Evidence, Rule, make_rule

# Data findings that are only warnings to `validate`, but that no promotion should rest on.
# The remedy of each must be a way out for a log that is sound, since it becomes the verdict's advice.
BLOCKING_WARNINGS = (
    # The draws are not as the config says.
    "propensity_audit",
    "unit_undeclared",
    # The policy may have seen the rows that judge it.
    "in_sample",
    "folds_may_have_moved",
    "fitted_elsewhere",
    "logger_may_have_learned",
    # A feature was not known before the decision.
    "feature_after_action",
    "feature_gives_feedback",
    # Some feedback is missing, and not at random.
    "late_feedback",
    "feedback_id_spelling",
    "file_without_feedback",
    "quarantine_bias",
    # The rival is weaker than the policy in use.
    "rival_smoothed",
    "over_a_mixture",
)


def is_flaw(finding: Finding) -> bool:
    """Return whether a finding about the data would keep any policy from passing."""
    return finding.severity != "info" and failed_rule(finding).is_flaw


def failed_rule(finding: Finding) -> Rule:
    """Return a finding about the data as a failed rule. An error rejects, and a blocking warning is inconclusive."""
    on_failure: Consequence
    if finding.severity == "error":
        on_failure = "reject"
    elif finding.check in BLOCKING_WARNINGS:
        on_failure = "inconclusive"
    else:
        on_failure = "warning"
    return Rule(**finding.model_dump(), passed=False, on_failure=on_failure)


def data_rules(evidence: Evidence) -> Iterator[Rule]:
    """Yield a failed rule for each error or warning that was found in the data."""
    return (failed_rule(finding) for finding in evidence.data_findings if finding.severity != "info")


def weight_rules(evidence: Evidence) -> Iterator[Rule]:
    """Yield the rules that the effective sample size is large enough, and that the normaliser S is within its band.

    A low S is only a warning, since the bound on the lift is then conservative.
    """
    settings = evidence.settings
    if not evidence.statistics.rows:
        yield make_rule("ess", False, "inconclusive", "There are no rows to judge.", 0, settings.min_ess)
        return
    own = Estimators(evidence.plan, evidence.own_statistics)
    ess = own.usable_ess()
    is_enough = ess >= settings.min_ess
    ending = "." if is_enough else ": too little data to judge."
    counted = "rows" if ess == own.ess() else "units"
    whose = " of this model's own rows" if evidence.last_fit else ""
    message = f"The effective sample size{whose} is {ess:,.1f} {counted}{ending}"
    yield make_rule("ess", is_enough, "inconclusive", message, ess, settings.min_ess)

    normaliser = Estimators(evidence.plan, evidence.statistics).compute("normaliser")
    value = normaliser.value or 0.0
    _, band_top = normaliser_band(normaliser.stderr, None, settings.normaliser_tolerance, settings.normaliser_stderrs)
    tolerance = band_top - 1
    low, high = 1 - tolerance, 1 + tolerance
    opening = f"The weights average {value:.4f}"
    cause = ": the propensities are too small, or the policy was fitted on these rows." if value > high else "."
    yield make_rule("normaliser_high", value <= high, "inconclusive", opening + cause, value, high)
    cause = ": the policy takes actions that the log seldom shows, so the lift is understated." if value < low else "."
    yield make_rule("normaliser_low", value >= low, "warning", opening + cause, value, low)
