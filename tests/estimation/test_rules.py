import numpy as np
import pytest
from pytest import approx

from crm_spark.config.gate import Gate
from crm_spark.estimation.decision import judge
from crm_spark.estimation.in_memory import compute_statistics
from crm_spark.estimation.plan import Outcome, Plan, comparisons_for
from crm_spark.estimation.rows import Rows
from crm_spark.estimation.rules import Evidence
from crm_spark.estimation.statistics import SegmentStatistics
from crm_spark.findings import Finding


def coin(rates, count=5000, policy=(0.1, 0.9), seed=0):
    """Return the rows of a uniform logger over two actions."""
    rng = np.random.default_rng(seed)
    action = rng.integers(0, 2, count)
    return Rows(2 * np.array(policy)[action], ((rng.random(count) < np.array(rates)[action]).astype(float),))


def decide(rows, plan=None, unit=None, segments=(), findings=(), **settings):
    plan = plan or Plan()
    statistics = compute_statistics(plan, rows, unit)
    evidence = Evidence(
        plan=plan, settings=Gate(**settings), statistics=statistics, segments=segments, data_findings=findings
    )
    judgement = judge(evidence)
    failed = {rule.check for rule in judgement.findings if not rule.passed}
    return judgement, (judgement.verdict, failed - {f"{check}_normalised" for check in failed})


BETTER, WORSE = coin((0.3, 0.6)), coin((0.6, 0.3))


@pytest.mark.parametrize(
    ("rows", "settings", "expected"),
    [
        (BETTER, {}, ("promote", set())),
        (WORSE, {}, ("reject", {"lift", "lift_harm"})),
        (coin((0.5, 0.5)), {}, ("inconclusive", {"lift"})),
        (BETTER, {"min_lift": 0.11}, ("inconclusive", {"lift"})),
        (BETTER, {"min_ess": 1e4}, ("inconclusive", {"ess"})),
        (WORSE, {"min_ess": 1e4}, ("inconclusive", {"ess", "lift"})),
        (coin((0.5, 0.5), policy=(0.3, 0.9)), {}, ("inconclusive", {"normaliser_high", "lift"})),
        (coin((0.1, 0.9), policy=(0.0, 0.9)), {}, ("promote", {"normaliser_low"})),
        # Half the probability is on an action that the log never shows, which may be the best of all.
        (coin((0.5, 0.5), policy=(0.25, 0.25)), {}, ("inconclusive", {"lift", "normaliser_low"})),
        (Rows(np.array([0.2, 0.2, 0.2, 3.4]), (np.ones(4),)), {}, ("inconclusive", {"ess", "lift"})),
        (Rows(np.array([10.0]), (np.ones(1),)), {}, ("inconclusive", {"ess", "lift", "normaliser_high"})),
        (Rows(np.empty(0), (np.empty(0),)), {}, ("inconclusive", {"ess"})),
    ],
)
def test_verdicts(rows, settings, expected):
    assert decide(rows, **settings)[1] == expected


@pytest.mark.parametrize(
    ("check", "severity", "verdict"),
    [
        ("duplicate_id", "error", "reject"),
        ("propensity_audit", "warning", "inconclusive"),
        ("other", "warning", "promote"),
    ],
)
def test_data_findings_reach_the_verdict(check, severity, verdict):
    assert decide(BETTER, findings=[Finding(check=check, severity=severity, message="")])[1] == (verdict, {check})


def test_a_few_clicks_that_missed_the_heavy_rows_are_no_evidence_of_harm():
    rng, verdicts = np.random.default_rng(0), []
    for _ in range(200):
        ratio = np.where(rng.random(2000) < 0.1, 9.1, 0.1)
        verdicts.append(decide(Rows(ratio, ((rng.random(2000) < 0.005) * 1.0,)))[0].verdict)
    assert verdicts.count("reject") <= 5


def test_a_giant_unit_cannot_hide_its_harm_behind_the_cap():
    harmed = coin((0.9, 0.1))
    rows = Rows(np.append(BETTER.ratio, harmed.ratio), (np.append(BETTER.rewards[0], harmed.rewards[0]),))
    judgement, outcome = decide(rows, Plan(unit_cap=1), np.minimum(np.arange(10_000), 5000), min_ess=0)
    assert outcome == ("inconclusive", {"lift", "lift_uncapped"})
    assert judgement.policy.lift.lower < judgement.policy.lift.value < 0
    assert judgement.policy.capped_share == approx(4999 / 10_000)


@pytest.mark.parametrize(
    ("complaints", "verdict"), [((0.2, 0.2), "promote"), ((0.2, 0.325), "inconclusive"), ((0.1, 0.6), "reject")]
)
def test_a_guardrail_must_hold(complaints, verdict):
    plan = Plan(outcomes=(Outcome(), Outcome(name="complaint", is_loss=True)), comparisons=comparisons_for(2))
    complained = np.random.default_rng(5).random(5000) < np.array(complaints)[(BETTER.ratio > 1).astype(int)]
    rows = Rows(BETTER.ratio, (BETTER.rewards[0], 1.0 - complained))
    assert (
        decide(rows, plan, guardrails=[{"column": "complaint", "kind": "loss", "margin": 0.05}])[0].verdict == verdict
    )


def test_no_complaints_in_a_small_log_prove_no_tiny_margin():
    plan = Plan(outcomes=(Outcome(), Outcome(name="complaint", is_loss=True)), comparisons=comparisons_for(2))
    rows = Rows(BETTER.ratio, (BETTER.rewards[0], np.ones(5000)))
    guardrail = {"column": "complaint", "kind": "loss", "bound": "asymptotic"}
    assert decide(rows, plan, guardrails=[guardrail | {"margin": 1e-5}])[1] == ("inconclusive", {"guardrail"})
    assert decide(rows, plan, guardrails=[guardrail | {"margin": 1e-2}])[1] == ("promote", set())


@pytest.mark.parametrize(("values", "verdict"), [(["DE"], "promote"), (None, "reject"), (["DE", "IT"], "inconclusive")])
def test_every_protected_segment_must_hold(values, verdict):
    segments = [
        SegmentStatistics(key={"country": country}, statistics=compute_statistics(Plan(), rows))
        for country, rows in (("DE", BETTER), ("FR", WORSE))
    ]
    protected = [{"column": "country", "values": values, "margin": 0.01}]
    assert decide(BETTER, segments=segments, protected=protected)[0].verdict == verdict


def three_actions(logger, policy, *outcomes, champion=None, count=5000, seed=0):
    rng = np.random.default_rng(seed)
    action = rng.choice(3, count, p=logger)
    rewards = tuple((rng.random(count) < np.array(rates)[action]).astype(float) for rates in outcomes)
    ratio, other = (np.array(one)[action] / np.array(logger)[action] for one in (policy, champion or logger))
    return Rows(ratio, rewards, champion_ratio=other)


def test_unseen_actions_are_assumed_to_break_a_rare_guardrail():
    plan = Plan(outcomes=(Outcome(), Outcome(name="complaint", is_loss=True)), comparisons=comparisons_for(2))
    rows = three_actions((0.5, 0.5, 0), (0.39, 0.59, 0.02), (0.1, 0.9, 0), (0.99, 0.99, 0))
    guardrail = {"column": "complaint", "kind": "loss", "margin": 0.005, "bound": "asymptotic"}
    judgement, outcome = decide(rows, plan, guardrails=[guardrail])
    assert outcome == ("inconclusive", {"guardrail"})
    assert judgement.next_step.rows_needed is None
    assert "widen the logger's exploration" in judgement.next_step.message


def test_unseen_actions_are_no_evidence_of_harm():
    assert decide(three_actions((0.5, 0.5, 0), (0.48, 0.5, 0.02), (0.6, 0.6, 1)))[0].verdict == "inconclusive"


def test_the_champions_unseen_actions_are_not_discounted():
    plan = Plan(comparisons=comparisons_for(1, ("complement",)))
    rows = three_actions((0.5, 0.5, 0), (0.1, 0.9, 0), (0.1, 0.3, 0.9), champion=(0, 0.5, 0.5))
    assert decide(rows, plan)[0].policy.champion_lift.lower < -0.32  # the true lift


def test_an_inconclusive_verdict_never_asks_for_no_rows():
    advice = [decide(coin((0.5, 0.5), seed=seed))[0].next_step.rows_needed for seed in range(20)]
    assert min(needed.more_rows for needed in advice if needed) >= 1250


@pytest.mark.parametrize("check", ["propensity_audit", "in_sample"])
def test_no_rows_are_asked_for_where_more_cannot_help(check):
    flawed = decide(coin((0.3, 0.32)), findings=[Finding(check=check, severity="warning", message="")])[0]
    same_policy = decide(coin((0.3, 0.6), policy=(0.5, 0.5)))[0]
    assert decide(coin((0.3, 0.32)))[0].next_step.rows_needed is not None
    assert (flawed.next_step.rows_needed, same_policy.next_step.rows_needed) == (None, None)


def test_a_loose_range_names_the_cap_and_the_asymptotic_bound_which_is_then_labelled():
    plan, rows = Plan(outcomes=(Outcome(name="spend", high=10_000),)), Rows(BETTER.ratio, (BETTER.rewards[0] / 1000,))
    (safe, _), (chosen, _) = decide(rows, plan), decide(rows, plan, bound="asymptotic")
    assert (safe.verdict, safe.policy.lift.lower_kind) == ("inconclusive", "finite_sample")
    assert "`logs.reward.cap`" in safe.next_step.message
    assert f"`gate.bound: asymptotic` would put the lift at {chosen.policy.lift.lower:.3g}" in safe.next_step.message
    assert (chosen.verdict, chosen.policy.lift.lower_kind) == ("promote", "asymptotic")
    assert next(rule.bound for rule in chosen.findings if rule.check == "lift") == "asymptotic"


def test_the_advice_asks_for_a_repair_only_where_something_is_broken():
    broken = Finding(check="duplicate_id", severity="error", message="An id is repeated.")
    assert "other features" in decide(WORSE)[0].next_step.message
    assert "Mend" in decide(WORSE, findings=(broken,))[0].next_step.message
