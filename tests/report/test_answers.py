"""What an analyst reads in the terminal and on the page, for a campaign whose offer pays only for some customers."""

import io
import re

import numpy as np
import pytest
from rich.console import Console

from crm_spark import load_config
from crm_spark.config.gate import Gate
from crm_spark.config.stages import ReadSettings
from crm_spark.estimation.arms import ArmResults, ArmsBasis, ArmSummary
from crm_spark.estimation.decision import Decision, Explanation, Lineage, PolicyRule, judge
from crm_spark.estimation.estimators import Estimate
from crm_spark.estimation.in_memory import compute_statistics
from crm_spark.estimation.plan import Outcome, Plan, comparisons_for
from crm_spark.estimation.rows import Rows
from crm_spark.estimation.rules import Evidence
from crm_spark.estimation.rules.base import BaselineEvidence, PlannedStatistics
from crm_spark.estimation.weighted_means import NO_LIFT
from crm_spark.findings import warning
from crm_spark.logs.outcomes import judged_outcomes
from crm_spark.report.page import render_review_page
from crm_spark.report.summary import lift_basis, plain_summary
from crm_spark.report.terminal import show_result
from crm_spark.report.text import describe_sweep, format_interval, version_summary
from crm_spark.results import RunResult, SplitRule, SweepRun, Training

COSTS = {"by_action": {"No": 0, "Yes": 4}, "reward_value": 10}
LOGS = {"action": "offer", "propensity": "p", "reward": "purchase"}
(PROFIT,) = judged_outcomes(
    load_config({"name": "shop", "output": "out", "logs": LOGS, "costs": COSTS}).narrowed_to(ReadSettings)
)
JARGON = re.compile(r"λ|\bS\b|ESS|IPS|[Ss]\.e\.|champion|incumbent|in use|logger")
# Each policy's chance of making the offer, to those for whom it does not pay and to those for whom it does.
NOBODY, EVERYONE, AIMED, MISAIMED = (0, 0), (1, 1), (0, 1), (1, 0)


def around(value, margin):
    return Estimate(value=value, stderr=margin / 2, low=value - margin, high=value + margin)


ARMS = ArmResults(
    arms={
        "No": ArmSummary(rows=500, mean=around(0.0073, 0.0007), lift=NO_LIFT, net_mean=around(0.073, 0.007)),
        "Yes": ArmSummary(
            rows=500, mean=around(0.0168, 0.001), lift=around(0.0095, 0.0012), net_lift=around(-0.055, 0.012)
        ),
    },
    arms_basis=ArmsBasis(
        outcome=Outcome(name="purchase"),
        reward_value=10,
        confidence=0.95,
        rows=1000,
        reference="No",
        reference_is="control",
    ),
)
EXPLANATION = Explanation(
    action_shares={"No": 0.5, "Yes": 0.5},
    importances={"keen": 1.0},
    fidelity=1.0,
    rules=(
        PolicyRule(when="keen <= 0.5", action="No", share=0.5, lift=NO_LIFT, rows=70),
        PolicyRule(when="keen > 0.5", action="Yes", share=0.5, lift=around(0.065, 0.03), rows=80),
    ),
)


def sweep_run(value, score, **fields):
    estimate = Estimate(value=value)
    fields = {"objective": "banditnet", "translation": 0.9} | fields
    return SweepRun(kept_epoch=1, score=score, snips=estimate, doubly_robust=estimate, **fields)


def training(*runs):
    return Training(
        source="log",
        data_fingerprint=None,
        split=SplitRule(by="hash", key="id", seed=0, select_from=0.7, gate_from=0.85),
        folds={"train": 700, "select": 150, "gate": 150},
        outcome=PROFIT,
        logged=0.05,
        sweep=runs or (sweep_run(0.1, 0.1, selected=True), sweep_run(0.09, 0.08)),
    )


def decide(policy=AIMED, in_use=NOBODY, best_single=NOBODY, rows=10_000, **fields):
    """Return the decision on a policy. With no policy `in_use`, only the experiment's coin is known."""
    rng = np.random.default_rng(1)
    is_keen, is_offered = rng.integers(0, 2, (2, rows))
    bought = rng.random(rows) < 0.2 + 0.5 * is_keen * is_offered
    rewards = (PROFIT.to_reward(10 * bought - 4 * is_offered),)

    def ratio(chances):
        chance = np.array(chances, float)[is_keen]
        return 2 * np.where(is_offered, chance, 1 - chance)

    def measured(own, rival):
        comparisons = comparisons_for(1, ("distance",) if rival else ())
        plan = Plan(outcomes=(PROFIT,), comparisons=comparisons, has_exact_propensities=True)
        against = rival and {"champion_ratio": ratio(rival), "distance": np.abs(np.subtract(own, rival))[is_keen]}
        statistics = compute_statistics(plan, Rows(ratio(own), rewards, **against or {}))
        return PlannedStatistics(plan=plan, statistics=statistics)

    baseline = best_single and BaselineEvidence(
        shares={"Yes" if best_single == EVERYONE else "No": 1.0},
        own=measured(best_single, None),
        beside=measured(policy, best_single),
        must_be_beaten=in_use is None,
    )
    evidence = Evidence(
        **dict(measured(policy, in_use)),
        settings=Gate(incumbent=in_use and {"rule": "a rule"}),
        baseline=baseline,
        is_logger_random=in_use is None,
        **fields,
    )
    lineage = Lineage(
        name="shop",
        model_uri="models:/shop/1",
        incumbent=in_use and "the rule X",
        source="log",
        folds={"gate": rows},
        decided_at="2026-01-01",
        software_version="0",
    )
    return Decision(lineage=lineage, evidence=evidence, judgement=judge(evidence), explanation=EXPLANATION, arms=ARMS)


def printed(decision, with_details=False):
    result = RunResult(
        **dict(training()) | dict(decision.judgement) | dict(decision.arms),
        summary=plain_summary(decision),
        lift_basis=lift_basis(decision),
        explanation=decision.explanation,
        run_id="1",
        model_uri="models:/shop/1",
        tracking_uri="store",
    )
    console = Console(file=io.StringIO(), width=120)
    show_result(console, result, with_details)
    return re.sub(" +", " ", console.file.getvalue())


FLAW = warning("propensity_audit", "Actions were taken too often.", "Mend the propensities.")


@pytest.mark.parametrize(
    ("settings", "opening", "step"),
    [
        ({}, "not yet for a launch. Verdict: promote.", "test it online against the current policy"),
        ({"rows": 600}, "is good enough. Verdict: inconclusive.", "more logged rows would settle it"),
        ({"policy": MISAIMED, "rows": 60}, "is good enough. Verdict: inconclusive.", "nothing here suggests"),
        ({"policy": MISAIMED}, "falls short. Verdict: reject.", "Keep the current policy: the new one did not pass"),
        ({"data_findings": (FLAW,)}, "data is mended. Verdict: inconclusive.", "trust none of these figures"),
    ],
)
def test_the_verdict_and_three_sentences_come_first_then_arms_then_rules_and_no_jargon(settings, opening, step):
    decision = decide(**settings)
    text = printed(decision)
    lines = [line for line in text.splitlines() if line]
    assert lines[0].endswith(opening)
    assert (tuple(lines[1:4]), step in lines[3]) == (plain_summary(decision), True)
    arm = text.index("Yes 500 1.68% (1.58 to 1.78) +0.95 points (+0.83 to +1.07)")
    assert arm < text.index("-55 (-67 to -43)") < text.index("keen > 0.5 Yes 50% +65 (+35 to +95)")
    assert JARGON.findall(text) == []


def test_the_sweep_is_one_line_unless_the_details_are_asked_for():
    assert [line for line in printed(decide()).splitlines() if "banditnet" in line] == [
        "Of 2 models, 'banditnet' won: it did best on 150 rows set aside for choosing."
    ]
    assert all(word in printed(decide(), with_details=True) for word in ("λ=0.9", "SNIPS", "ESS", "champion_lift"))


@pytest.mark.parametrize(
    ("winner", "other", "why"),
    [
        ((0.10, 0.10), {"value": 0.11, "score": 0.09}, "none beat it by more than chance"),
        ((0.10, 0.09), {"value": 0.11, "score": 0.05}, "once each was marked down for its noise"),
        ((0.10, 0.10), {"value": 0.50, "score": 0.50}, "rest on too few rows"),
        ((0.10, 0.10), {"value": 0.50, "score": 0.50, "discarded": "S is off"}, "the others failed a check"),
    ],
)
def test_the_sweeps_line_says_why_a_run_with_a_lower_estimate_won(winner, other, why):
    assert why in describe_sweep(training(sweep_run(*winner, selected=True), sweep_run(**other)))


def test_money_net_of_costs_is_a_profit_from_which_nothing_more_is_taken():
    decision = decide()
    lift = decision.judgement.policy.champion_lift
    assert plain_summary(decision)[1] == (
        f"In 1,000 decisions, profit comes to {1000 * lift.value:.3g} more than with the current policy, the rule X "
        f"(at least {1000 * lift.lower:.3g} more, with 95% confidence). The actions' costs are already counted in that."
    )


@pytest.mark.parametrize(("last_fit", "is_given"), [(AIMED, False), ((0, 0.5), True)])
def test_the_last_fits_own_gain_is_given_only_where_it_differs_from_the_pooled_one(last_fit, is_given):
    own = decide(last_fit, rows=8000)
    gain = plain_summary(decide(last_fit=own.evidence.statistics))[1]
    assert (f"this last one gives {1000 * own.judgement.policy.champion_lift.value:.3g} more" in gain) == is_given


def test_a_lift_over_a_coin_is_not_shown_as_the_gain_nor_does_it_size_the_online_test():
    decision = decide(in_use=None)
    judgement = decision.judgement
    assert judgement.policy.lift.value > 1.5 * judgement.baseline_lift.value
    assert f"{1000 * judgement.baseline_lift.value:.3g} more" in plain_summary(decision)[1]
    assert f"{1000 * judgement.policy.lift.value:.3g}" not in printed(decision)
    assert f"{judgement.policy.lift.value:.4g}" not in version_summary(decision)
    assert judgement.next_step.online_test == decide().judgement.next_step.online_test


def test_where_only_the_coin_can_be_compared_with_the_summary_says_that_this_is_no_gain():
    gain = plain_summary(decide(NOBODY, in_use=None, best_single=None))[1]
    assert "more than with the experiment's random choice" in gain and "no gain in itself" in gain


@pytest.mark.parametrize(
    ("in_use", "best_single", "offer"),
    [
        (NOBODY, NOBODY, None),  # the current policy is that action, though the config gives it as a rule
        (AIMED, NOBODY, None),  # the current policy is better than it
        (EVERYONE, NOBODY, "Ship that single action"),
        (None, NOBODY, "If that single action is already the current policy, keep it"),
    ],
)
def test_the_best_single_action_is_offered_only_where_it_would_be_a_change_for_the_better(in_use, best_single, offer):
    decision = decide((0.02, 0), in_use, best_single)
    assert decision.judgement.baseline.is_as_good
    for text in (printed(decision), decision.judgement.next_step.message):
        assert text.count("--policy baseline") == bool(offer)
        assert offer is None or offer in text


def test_where_only_a_retrys_stricter_bound_fails_the_advice_is_fresh_rows():
    first = decide(rows=4000)
    retry = decide(rows=4000, alpha_share=1e-4, retry_share=1e-4)
    assert (first.judgement.verdict, retry.judgement.verdict) == ("promote", "inconclusive")
    advice = retry.judgement.next_step
    assert advice.rows_needed.must_be_fresh and 4000 <= advice.rows_needed.more_rows < 20_000
    assert "would have passed as the first" in advice.message
    assert "fresh rows, which no earlier decision has used, would settle it" in plain_summary(retry)[2]


def test_the_page_has_the_arms_and_the_rules_lifts_before_any_estimator():
    page = render_review_page(decide(), training())
    assert page.index("In 1,000 decisions") < page.index("1.68% (1.58") < page.index("+65 (+35") < page.index("SNIPS")
    assert "keen &gt; 0.5" in page


@pytest.mark.parametrize(
    ("estimate", "keys", "text"),
    [
        (around(12345.678, 900), {}, "12,346 (11,446 to 13,246)"),
        (around(0.02, 0.0201), {"scale": -100, "sign": "+"}, "-2.0 (-4.0 to +0.0)"),
        (Estimate(value=0.5), {"scale": 100, "unit": "%"}, "50%"),
        (Estimate(), {}, "–"),
    ],
)
def test_an_interval_has_the_decimals_that_its_width_merits(estimate, keys, text):
    assert format_interval(estimate, **keys) == text
