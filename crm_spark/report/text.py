"""Numbers and short summaries as text, for the terminal, the review page and MLflow."""

import math
import re

from crm_spark.estimation.advice import name_of_baseline
from crm_spark.estimation.decision import Decision
from crm_spark.estimation.estimators import ESTIMATORS, Estimate
from crm_spark.estimation.plan import Outcome
from crm_spark.estimation.rules import segment_label
from crm_spark.estimation.statistics import SegmentValue
from crm_spark.estimation.summary import Lift, PolicySummary
from crm_spark.results import RowCounts, SweepRun, Training

MISSING = "–"
# Gains are given for so many decisions, since that of one is mostly zeros.
PER = 1000
# How `logs.outcomes` ends the name of feedback that costs have turned into money, and the usual word for each.
MONEY = {" in money, net of costs": "profit", " in money, plus costs": "total cost"}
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


def format_interval(estimate: Estimate | Lift | None, scale: float = 1.0, unit: str = "", sign: str = "") -> str:
    """Format a scaled estimate as "1.68% (1.58 to 1.78)", to the decimals that its interval's width merits.

    `unit` follows the value. With `sign` "+", positive numbers have that sign.
    """
    if estimate is None or estimate.value is None:
        return MISSING
    value = scale * estimate.value
    if estimate.low is None or estimate.high is None or estimate.low == estimate.high:
        return f"{value + 0.0:{sign}.3g}{unit}"
    low, high = sorted((scale * estimate.low, scale * estimate.high))
    decimals = max(0, 1 - math.floor(math.log10(high - low)))
    value_text, low_text, high_text = (
        f"{round(number, decimals) + 0.0:{sign},.{decimals}f}" for number in (value, low, high)
    )
    return f"{value_text}{unit} ({low_text} to {high_text})"


def is_money(outcome: Outcome) -> bool:
    """Return whether an outcome is the feedback's value in money, with the actions' costs."""
    return outcome.name.endswith(tuple(MONEY))


def plain_name(outcome: Outcome) -> str:
    """Return an outcome's name, or the usual word for it if it is money."""
    return next((word for ending, word in MONEY.items() if outcome.name.endswith(ending)), outcome.name)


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


def describe_sweep(training: Training) -> str:
    """Return a sentence on how many models were tried, which won, and why."""
    tried = len(training.sweep)
    winner = next((run for run in training.sweep if run.selected), None)
    if winner is None:
        return f"No model was chosen: {'the only one' if tried == 1 else f'all {tried}'} that it tried failed a check."
    name = repr(winner.model or winner.objective.replace("_", " "))
    if tried == 1:
        return f"One model was tried: {name}."
    return f"Of {tried} models, {name} won: {_why_it_won(winner, training)}."


def _why_it_won(winner: SweepRun, training: Training) -> str:
    """Return the step of `learning.selection` that decided the sweep, as far as the runs' records show it."""
    others = [run for run in training.sweep if not (run.selected or run.discarded)]
    if not others:
        return "the others failed a check"

    def estimates(run: SweepRun) -> list[float]:
        sign = -1 if training.outcome.is_loss else 1
        return [sign * one.value for one in (run.doubly_robust, run.snips) if one.value is not None] or [-math.inf]

    rows = f"on {training.folds['select']:,} rows set aside for choosing"
    if any((run.score or 0.0) > (winner.score or 0.0) for run in others):
        return "those that scored higher rest on too few rows"
    # A score is an estimate, less a margin for the noise in its lift over the favourite.
    has_margins = any(run.score not in estimates(run) for run in (winner, *others))
    if not has_margins or all(estimates(run)[0] <= estimates(winner)[0] for run in others):
        return f"it did best {rows}"
    if winner.score in estimates(winner):
        return f"it was the favourite beforehand, and none beat it by more than chance {rows}"
    return f"it did best {rows}, once each was marked down for its noise"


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


def lifts_by_rival(decision: Decision) -> dict[str, Lift]:
    """Return the candidate's lifts by the names of what they are over, the one that matters most first.

    The lift over the logger is left out where that was only an experiment, since beating one is no gain.
    """
    evidence = decision.evidence
    judgement = decision.judgement
    assert judgement.policy is not None
    lifts = {}
    if judgement.policy.champion_lift:
        lifts[evidence.name_of("champion")] = judgement.policy.champion_lift
    is_logger_judged = any(rule.check == "lift" for rule in judgement.findings)
    is_replaced = evidence.is_logger_random and judgement.baseline_lift
    if (is_logger_judged or not lifts) and not is_replaced:
        lifts[evidence.name_of("logger")] = judgement.policy.lift
    if judgement.baseline_lift and not (evidence.baseline and evidence.baseline.is_rival):
        lifts[name_of_baseline(evidence)] = judgement.baseline_lift
    return lifts


def version_summary(decision: Decision) -> str:
    """Return a paragraph of Markdown on a decision, for the model version's description in MLflow."""
    judgement = decision.judgement
    policy = judgement.policy
    sentences = [f"**Verdict: {judgement.verdict}.**"]
    if policy is not None and policy.rows:
        sentences += [_describe_lift(lift, reference) for reference, lift in lifts_by_rival(decision).items()]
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
        f"Lift over {reference}: {format_number(lift.value)}, at least {format_number(lift.lower)} with "
        f"{format_confidence(lift.confidence)} confidence{caveat}."
    )
