"""Numbers and short summaries as text."""

import re

from crm_spark.estimation.decision import Decision
from crm_spark.estimation.estimators import ESTIMATORS, Estimate
from crm_spark.estimation.rules import segment_label
from crm_spark.estimation.statistics import SegmentValue
from crm_spark.estimation.summary import Lift, PolicySummary
from crm_spark.results import RowCounts, SweepRun


def number(value: float | None, figures: int = 4) -> str:
    if value is None:
        return "–"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value + 0.0:.{figures}g}"


def with_error(estimate: Estimate | Lift | None) -> str:
    if estimate is None or estimate.value is None:
        return "–"
    return number(estimate.value) + ("" if estimate.stderr is None else f" ± {number(estimate.stderr, 2)}")


def estimates_of(policy: PolicySummary) -> dict[str, Estimate]:
    found = {one.title: getattr(policy, name, None) for name, one in ESTIMATORS.items()}
    return {title: estimate for title, estimate in found.items() if title and estimate is not None}


def segment_name(key: dict[str, SegmentValue]) -> str:
    return ", ".join(f"{column} = {segment_label(value)}" for column, value in key.items())


def where_rows_went(counts: RowCounts) -> str:
    files = "" if counts.files is None else f" in {counts.files:,} file{'s' * (counts.files != 1)}"
    parts = counts.model_dump(exclude={"files", "found"})
    went = ", ".join(f"{rows:,} {name.replace('_', ' ')}" for name, rows in parts.items() if rows)
    return f"Found {counts.found:,} rows{files}: {went}."


def run_status(run: SweepRun) -> str:
    if run.discarded:
        return f"discarded: {run.discarded}"
    return "; ".join(part for part in ("selected" if run.selected else None, run.warning) if part)


def version_summary(decision: Decision) -> str:
    """Markdown for the model version's description. The advice may name an action, so its marks are escaped."""
    judgement, confidence = decision.judgement, decision.evidence.settings.confidence
    lines = [f"**Verdict: {judgement.verdict}.**"]
    if (policy := judgement.policy) is not None and policy.rows:
        for name, lift in (
            ("logger", policy.lift),
            ("incumbent" if decision.lineage.incumbent else "champion", policy.champion_lift),
        ):
            if lift is not None:
                lines.append(
                    f"Lift over the {name}: {number((lift.controlled or lift).value)}, at least "
                    f"{number(lift.lower)} with {confidence * 100:g}% confidence"
                    f"{' (asymptotic)' * (lift.lower_kind == 'asymptotic')}."
                )
        lines.append(f"{policy.rows:,} gate rows, ESS {number(policy.ess)}.")
    if failed := dict.fromkeys(f"`{rule.check}`" for rule in judgement.findings if not rule.passed):
        lines.append(f"Failed or warned: {', '.join(failed)}.")
    return " ".join([*lines, re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", " ".join(judgement.next_step.message.split()))])


def steadiest(lift: Lift) -> Estimate | Lift:
    """For a headline. The plain lift is mostly noise where the feedback is nearly always good, as with churn."""
    return lift.controlled or (lift if lift.beta_ips.value is None else lift.beta_ips)
