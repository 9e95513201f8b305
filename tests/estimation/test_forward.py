"""The forward gate's pieces: freezes, the constant bet, the margin over days, the logger's drift and α's shares."""

from dataclasses import replace

import numpy as np
import pytest
from pytest import approx
from scipy import stats

from crm_spark.estimation.bounds.across_days import margin_across_days
from crm_spark.estimation.bounds.betting import lift_lower_bound
from crm_spark.estimation.days import DAY_SECONDS
from crm_spark.estimation.decision import judge
from crm_spark.estimation.in_memory import compute_statistics
from crm_spark.estimation.logger_drift import logger_gains
from crm_spark.estimation.plan import Comparison, Plan
from crm_spark.estimation.rows import Rows
from crm_spark.estimation.rules.base import Look, Trial
from crm_spark.estimation.trials import candidate_alpha, retry_share
from crm_spark.logs.freezes import earlier_freezes, last_freeze
from crm_spark.report.text import format_confidence
from tests.simulation.forward import PLAN, fit, measure
from tests.simulation.gates import gate_evidence
from tests.simulation.named_worlds import BETTER_WORLDS, NULL_WORLDS
from tests.simulation.shop import Shop

NULL, BETTER = ({world.name: world for world in worlds} for worlds in (NULL_WORLDS, BETTER_WORLDS))


def even(days, every=1):
    return dict.fromkeys(range(0, days, every), 100)


@pytest.mark.parametrize(
    ("rows_by_day", "end", "freezes"),
    [
        (even(8), 8, None),
        (even(10), 10, [3]),
        (even(14), 14, [7]),
        (even(28), 28, [7, 14, 21]),
        (even(29), 28, [7, 14, 21]),  # the last day is not whole
        (even(365), 365, [113, 218, 316]),
        (even(84, every=7), 78, [22, 43, 50]),  # a weekly mailing
        ({-(10**6): 1} | even(14), 14, [7]),
        (dict.fromkeys(range(30), 8) | dict.fromkeys(range(3), 20_000), 30, [2]),  # a campaign, and its stragglers
        (dict.fromkeys(range(30), 8) | {0: 60_000}, 30, None),
        ({}, 5, None),
    ],
)
def test_fits_are_frozen_whole_weeks_before_the_end(rows_by_day, end, freezes):
    last = last_freeze(rows_by_day, end, 0.15)
    assert (last and [*earlier_freezes(rows_by_day, end, last), last]) == freezes


def test_the_constant_bets_bound_is_where_its_wealth_is_one_over_alpha():
    rng = np.random.default_rng(0)
    rows = Rows(rng.choice([0.0, 2.0], 20_000), ((rng.random(20_000) < 0.1) * 1.0,))
    plan = Plan(betting="constant", comparisons=(Comparison(stake_variance=0.1),))
    lower = lift_lower_bound(plan, compute_statistics(plan, rows), plan.comparisons[0], 0.05)
    bet = np.sqrt(2 * np.log(20) / (20_000 * 0.1))
    log_wealth = np.log1p(bet * ((rows.ratio - 1) * rows.rewards[0] - lower)).sum()
    assert np.log(20) <= log_wealth < 1.01 * np.log(20)


def test_the_margin_over_equal_days_is_students_with_the_excess_variance_counted_four_times():
    means = np.random.default_rng(0).normal(size=7)
    between = stats.sem(means) ** 2
    for variance, expected in ((between / 2, 2.5 * between), (2 * between, 2 * between)):
        margin = margin_across_days(means, np.ones(7), variance, 0.05, excess_factor=4)
        assert margin == approx(stats.t.ppf(0.95, 6) * expected**0.5)
    assert margin_across_days(means, np.array([100, 1, 1, 1, 1, 1, 1]), between, 0.05, excess_factor=4) == np.inf


@pytest.mark.parametrize("change", [{"learns_from": 5}, {"launch": 5}, {}], ids=str)
def test_the_predicted_gain_of_the_last_logger_is_its_true_gain_whatever_the_days_do(change):
    shop = Shop("", rows_a_day=10**7, lift=0.02, **change)
    history = shop.live(8, np.random.default_rng(0))
    # Every action sells a fifth better on the last day, which is no merit of its logger.
    history.sales[-1] = history.sales[-1] * 1.2
    true_values = np.array([shop.value(logger) for logger in history.loggers[1:]])
    gains = logger_gains(measure(history, PLAN, [fit(history, 0, 1)], 1, 8), outcome=0)
    assert gains == approx(true_values[-1] - true_values, rel=0.3, abs=1e-4)


def test_a_logger_that_improved_lowers_the_bound_by_its_gain_and_the_message_says_so():
    world = replace(BETTER["better than a logger that improved"], units=10**9)
    judgement = judge(gate_evidence(world, world.units, np.random.default_rng(1))[0])
    assert judgement.policy.lift.lower == approx(world.lift, rel=0.03)
    assert "the last day's logger" in next(rule.message for rule in judgement.findings if rule.check == "lift")


@pytest.mark.parametrize(("days", "verdict"), [(1, "inconclusive"), (6, "inconclusive"), (7, "promote")])
def test_a_verdict_needs_a_week_unless_it_is_for_these_days_alone(days, verdict):
    world = replace(BETTER["dense rewards over 14 days, known logger"], days=days)
    evidence, _ = gate_evidence(world, 10**6, np.random.default_rng(0))
    judgement = judge(evidence)
    assert (judgement.verdict, "across_days: false" in judgement.next_step.message) == (verdict, days < 7)
    one_off = evidence.settings.model_copy(update={"across_days": False})
    assert judge(evidence.model_copy(update={"settings": one_off})).verdict == "promote"


def test_earlier_fits_speak_for_the_feedback_but_not_for_a_guardrail_or_a_model_that_gains_nothing():
    world = BETTER["guardrail unharmed"]
    evidence, _ = gate_evidence(world, 200_000, np.random.default_rng(0))

    def failed_with(last_world):
        own = last_world.draw(20_000, np.random.default_rng(1)).statistics(evidence.plan)
        pooled = evidence.model_copy(update={"statistics": evidence.statistics + own, "last_fit": own})
        return {rule.check for rule in judge(pooled).findings if not rule.passed and "_normalised" not in rule.check}

    assert failed_with(world) == set()
    assert failed_with(replace(world, rewards=(0.3, 0.29, 0.3, 0.3))) == {"lift_own"}
    assert failed_with(replace(world, complaints=(0.2, 0.3, 0.2, 0.2))) == {"guardrail"}
    assert failed_with(replace(world, rewards=(0.3, 0.15, 0.3, 0.3))) == {"lift_harm", "lift_own"}


def test_weak_earlier_fits_do_not_hide_a_clear_gain_and_both_tries_share_the_error_rate():
    world = BETTER["guardrail unharmed"]
    own, _ = gate_evidence(world, 60_000, np.random.default_rng(0))

    def judged_after(earlier_world):
        earlier = earlier_world.draw(200_000, np.random.default_rng(1)).statistics(own.plan)
        judgement = judge(own.model_copy(update={"statistics": earlier + own.statistics, "last_fit": own.statistics}))
        return judgement.verdict, judgement.policy.rows, judgement.policy.lift.confidence

    assert judged_after(world) == ("promote", 260_000, 0.96)
    assert judged_after(replace(world, rewards=(0.3, 0.25, 0.3, 0.3))) == ("promote", 60_000, 0.99)


@pytest.mark.parametrize("name", [*BETTER, "heavy tail ", "missing support ", "rounded propensities "])
def test_no_estimate_lies_below_its_own_bound(name):
    world = NULL[name.strip()] if name.endswith(" ") else BETTER[name]
    rng = np.random.default_rng(0)
    for units in (30, 3000):
        policy = judge(gate_evidence(world, units, rng)[0]).policy
        for lift in filter(None, (policy.lift, policy.champion_lift)):
            assert lift.lower <= max(lift.value, -world.highest)


@pytest.mark.parametrize(("days", "needs_a_week"), [(14, True), (3, True), (7, True), (30, True), (14, False)])
def test_the_looks_at_which_a_trial_can_pass_share_its_error_rate(days, needs_a_week):
    trial = Trial(number=1, alpha=0.02, days=days, frozen_at=0, settings_key="")
    first = min(7, days) if needs_a_week else 1
    looks = [(Look(until=day * DAY_SECONDS, rows=0),) for day in range(first, days + 1)]
    spent = sum(trial.model_copy(update={"looks": look}).alpha_of_last_look(needs_a_week) for look in looks)
    assert 0.0195 < spent <= 0.02 + 1e-12


def test_any_years_candidates_share_the_error_rate():
    gaps = np.random.default_rng(0).choice([0.5, 1, 8, 200], 3000, p=[0.3, 0.3, 0.39, 0.01])
    days = gaps.cumsum()
    alphas = np.array([candidate_alpha(number, gap, 0.05) for number, gap in enumerate([30, *gaps[1:]], start=1)])
    assert max(alphas[(days >= start) & (days <= start + 365)].sum() for start in days) <= 0.05


def test_all_retries_together_add_a_fifth_of_the_error_rate():
    assert (retry_share(0), sum(map(retry_share, range(1, 10_000)))) == approx((1, 0.2), abs=1e-4)


@pytest.mark.parametrize(
    ("confidence", "text"),
    [(0.95, "95%"), (0.5, "50%"), (0.995, "99.5%"), (1 - 0.05 / 30, "99.83%"), (0.98424, "98.4%")],
)
def test_a_confidence_is_never_rounded_up(confidence, text):
    assert format_confidence(confidence) == text
