"""Numbers and short summaries as text, for the terminal, the review page and MLflow."""

import math
import re

from crm_spark.estimation.decision import Decision
from crm_spark.estimation.estimators import ESTIMATORS, Estimate
from crm_spark.estimation.rules import segment_label
from crm_spark.estimation.statistics import SegmentValue
from crm_spark.estimation.summary import Lift, PolicySummary
from crm_spark.results import RowCounts, SweepRun

MISSING = "–"
ASCII_PUNCTUATION = re.compile(r"([!-/:-@\[-`{-~])")


def format_number(value: float | None, figures: int = 4) -> str:
    """Format a number to so many significant figures, or from 1,000 up as a whole number with separators."""
    if value is None:
        return MISSING
    if 1000 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value + 0.0:.{figures}g}"  # adding 0.0 drops the sign of −0.0


def format_estimate(estimate: Estimate | Lift | None) -> str:
    """Format an estimate as "value ± standard error", or as much of that as is known."""
    if estimate is None or estimate.value is None:
        return MISSING
    if estimate.stderr is None:
        return format_number(estimate.value)
    return f"{format_number(estimate.value)} ± {format_number(estimate.stderr, 2)}"


def format_segment(key: dict[str, SegmentValue]) -> str:
    """Format a segment's key, as in "country = fr, new = true"."""
    return ", ".join(f"{column} = {segment_label(value)}" for column, value in key.items())


def format_row_counts(counts: RowCounts) -> str:
    """Return a sentence on how many rows were found, and where they went."""
    files = ""
    if counts.files is not None:
        noun = "file" if counts.files == 1 else "files"
        files = f" in {counts.files:,} {noun}"
    by_fate = counts.model_dump(exclude={"files", "found"})
    fates = ", ".join(f"{rows:,} {fate.replace('_', ' ')}" for fate, rows in by_fate.items() if rows)
    return f"Found {counts.found:,} rows{files}: {fates}."


def format_run_status(run: SweepRun) -> str:
    """Return why a run was discarded; or else whether it was selected, and its warning. It may be empty."""
    if run.discarded:
        return f"discarded: {run.discarded}"
    parts = []
    if run.selected:
        parts.append("selected")
    if run.warning:
        parts.append(run.warning)
    return "; ".join(parts)


def estimates_by_title(policy: PolicySummary) -> dict[str, Estimate]:
    """Return the summary's estimates of the policy's value, by their estimators' titles."""
    estimates = {}
    for name, estimator in ESTIMATORS.items():
        estimate = getattr(policy, name, None)
        if estimator.title and estimate is not None:
            estimates[estimator.title] = estimate
    return estimates


def format_confidence(confidence: float | None) -> str:
    """Format a bound's confidence as a percentage, with two figures of its error rate, rounded towards caution."""
    if confidence is None:  # a decision of format version 1 or 2 does not record it
        return "the bound"
    error = 100 * (1 - confidence)
    decimals = max(0, 1 - math.floor(math.log10(error)))
    return f"{math.floor(round(100 * confidence * 10**decimals, 6)) / 10**decimals:.12g}%"


def version_summary(decision: Decision) -> str:
    """Return a paragraph of Markdown on a decision, for the model version's description in MLflow."""
    judgement = decision.judgement
    policy = judgement.policy
    sentences = [f"**Verdict: {judgement.verdict}.**"]
    if policy is not None and policy.rows:
        rival = "incumbent" if decision.lineage.incumbent else "champion"
        lifts = {"logger": policy.lift, rival: policy.champion_lift, "best single action": judgement.baseline_lift}
        sentences += [_describe_lift(lift, reference) for reference, lift in lifts.items() if lift]
        sentences.append(f"{policy.rows:,} rows were judged, with an ESS of {format_number(policy.ess)} rows.")
    if own := judgement.last_fit:
        sentences.append(
            f"Those figures are of several fits of its recipe. This version's own {own.rows:,} rows give a lift of "
            f"{format_estimate(own.champion_lift or own.lift)}, with an ESS of {format_number(own.ess)} rows."
        )
    if failed := dict.fromkeys(f"`{rule.check}`" for rule in judgement.findings if not rule.passed):
        sentences.append(f"Failed or warned: {', '.join(failed)}.")
    # The advice may name an action, which is the user's text, so its punctuation is escaped.
    advice = " ".join(judgement.next_step.message.split())
    sentences.append(ASCII_PUNCTUATION.sub(r"\\\1", advice))
    return " ".join(sentences)


def _describe_lift(lift: Lift, reference: str) -> str:
    caveat = " (asymptotic)" if lift.lower_kind == "asymptotic" else ""
    return (
        f"Lift over the {reference}: {format_number(lift.value)}, at least {format_number(lift.lower)} with "
        f"{format_confidence(lift.confidence)} confidence{caveat}."
    )
