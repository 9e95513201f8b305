"""The gate's error rates and power in simulated worlds: a quick version of `python -m benchmarks.calibration`."""

from dataclasses import replace

import numpy as np
import pytest

from crm_spark.estimation.bounds.normal import unseen_events_margin
from crm_spark.estimation.decision import judge
from crm_spark.estimation.estimators import Estimators
from crm_spark.estimation.in_memory import compute_statistics
from crm_spark.estimation.plan import Plan
from crm_spark.estimation.robust_lifts import self_normalised_lift
from crm_spark.estimation.rows import Rows
from crm_spark.estimation.rules import Evidence
from crm_spark.estimation.statistics import DAY
from tests.simulation.advice import go_rate_at_advised_size, go_rate_with_fewer_visits, power_at_rows_needed
from tests.simulation.forward import shop_rates
from tests.simulation.gates import gate_evidence, promotes, promotion_rates
from tests.simulation.named_shops import BETTER_SHOPS, NULL_SHOPS, SHORT_RUN, YEAR
from tests.simulation.named_worlds import BETTER_WORLDS, NULL_WORLDS
from tests.simulation.other_worlds import OTHER_BETTER_WORLDS, OTHER_NULL_WORLDS, other_rates
from tests.simulation.world import Kind, World

NULL, BETTER = ({world.name: world for world in worlds} for worlds in (NULL_WORLDS, BETTER_WORLDS))
# A normal test errs far more often than 5% in these.
TRAPS = ("rare bad action", "missing support", "effects that vary by day", "the logger improved on day 10 of 14")


def named(shops):
    return [pytest.param(shop, schedule, id=f"{title}: {shop.name}") for shop, title, schedule in shops]


@pytest.mark.parametrize("name", NULL)
def test_a_policy_that_is_no_better_is_seldom_promoted(name):
    """Of 30 logs, a gate at exactly 5% would promote over 5 once in 300 seeds."""
    normal, ours, _ = promotion_rates(NULL[name], logs=30)
    assert NULL[name].room < 2e-5
    assert ours <= 5 / 30
    assert normal > 0.3 or name not in TRAPS


@pytest.mark.parametrize(("shop", "schedule"), named(case for case in NULL_SHOPS if case[1:] != YEAR))
def test_a_learner_in_a_shop_where_nothing_is_better_is_seldom_promoted(shop, schedule):
    wrongly, _ = shop_rates(shop, schedule, logs=30)
    assert wrongly <= 5 / 30 or shop.correlation > 0.5


@pytest.mark.parametrize(("shop", "schedule"), named(BETTER_SHOPS))
def test_a_learner_that_finds_a_gain_is_mostly_promoted(shop, schedule):
    assert shop_rates(shop, schedule, logs=20)[1] > 0.5


@pytest.mark.parametrize("world", BETTER_WORLDS[:5], ids=lambda world: world.name)
def test_with_the_loggers_distribution_the_gate_has_nearly_a_normal_tests_power(world):
    normal, gate, evaluate = promotion_rates(world, logs=50)
    assert (gate > 0.8 * normal, evaluate > 0.7 * normal) == (True, True)


@pytest.mark.parametrize(
    ("equal", "better"), zip(OTHER_NULL_WORLDS, OTHER_BETTER_WORLDS, strict=True), ids=lambda one: one.name
)
def test_pages_prices_and_balanced_loggers_pass_when_better_and_seldom_otherwise(equal, better):
    assert other_rates(equal, logs=20)[1] <= 4 / 20 < other_rates(better, logs=8)[1]


@pytest.mark.slow
def test_luck_that_was_learned_in_one_week_and_lasts_into_the_next_stays_within_the_error_rate():
    """The limit is 5% and three standard errors."""
    shop, _, run = max((case for case in NULL_SHOPS if case[1:] == SHORT_RUN), key=lambda case: case[0].rows_a_day)
    assert shop_rates(shop, run, logs=4000, seed=101)[0] <= 0.0605


@pytest.mark.slow
def test_a_year_of_days_that_differ_seldom_promotes_an_equal_policy():
    shop, _, year = next(case for case in NULL_SHOPS if case[1:] == YEAR and case[0].correlation)
    assert shop_rates(shop, year, logs=60)[0] <= 0.1


@pytest.mark.parametrize("name", ["rare clicks", "dense rewards, known logger"])
def test_the_advice_comes_true(name):
    assert 0.65 < power_at_rows_needed(BETTER[name], 50) < 0.97
    assert 0.6 < go_rate_at_advised_size(BETTER[name], 40) < 0.97


def test_a_higher_rate_on_fewer_visits_is_no_go():
    assert go_rate_with_fewer_visits(NULL["mild"], 20) == 0


def test_events_that_a_log_may_lack_are_whole_units_where_units_keep_their_action():
    def allowance(sticky):
        world = replace(NULL["rare guardrail, harmed at weight 50"], kinds=(Kind(1.0, 10),), sticky=sticky)
        evidence = gate_evidence(world, 20_000, np.random.default_rng(0))[0]
        return unseen_events_margin(Estimators(evidence.plan, evidence.statistics), 0.05)

    assert allowance(sticky=True) == pytest.approx(np.log(20) * 50 / 20_000)
    assert allowance(sticky=False) < allowance(sticky=True) / 3


def test_days_that_hold_the_same_units_are_no_surer_than_one_of_them():
    world = replace(NULL["mild"], kinds=(Kind(1.0, 1), Kind(0.0, 2)))
    log = world.draw(2000, np.random.default_rng(0))
    plan = world.plan(10).model_copy(update={"by_day": True, "has_exact_propensities": True, "betting": "averaged"})
    again = log.only(np.tile(np.arange(2000), 10))
    statistics = compute_statistics(plan, again.rows(plan), again.unit, {DAY: np.repeat(np.arange(10), 2000)})
    findings = judge(Evidence(plan=plan, settings=world.gate, statistics=statistics)).findings
    lift = Estimators(plan, statistics).lift(plan.comparisons[0])
    (across,) = (rule for rule in findings if rule.check == "lift_across_days")
    assert across.observed == pytest.approx(lift.value - 1.833 * lift.stderr, rel=0.01)  # Student's, on ten days


@pytest.mark.parametrize("name", ["predictable rewards, known logger", "champion as good, known logger", "mild"])
def test_weights_that_are_all_too_large_add_nothing_to_the_reading_for_rounding(name):
    world = replace(NULL[name], understated=0.03)
    evidence = gate_evidence(world, 10**8, np.random.default_rng(0))[0]
    estimators = Estimators(evidence.plan, evidence.statistics)
    for comparison in evidence.plan.comparisons:
        truth = world.lift if comparison.reference == "champion" or not world.champion else None
        found = self_normalised_lift(estimators, comparison).of(evidence.statistics).value
        assert truth is None or found == pytest.approx(truth, abs=3e-4)


def test_an_asymptotic_bound_sees_the_action_that_only_the_latest_logger_lacks():
    world = replace(NULL["a new logger that dropped a bad action"], units=10**7, settings=(("bound", "asymptotic"),))
    assert promotion_rates(world, logs=20)[1] <= 0.2


def test_a_reward_models_levels_do_not_stand_in_for_rows_of_an_unknown_logger():
    evidence, log = gate_evidence(NULL["predictable rewards, known logger"], 20_000, np.random.default_rng(0))
    plan, terms = evidence.plan, []
    for is_known in (None, log.bucket % 2 * 1.0):
        statistics = compute_statistics(plan, replace(log.rows(plan), is_known=is_known), copies=log.copies)
        terms.append(next(iter(self_normalised_lift(Estimators(plan, statistics), plan.comparisons[0]).terms)))
    assert [term.partition(":")[0] for term in terms] == ["controlled", "gain"]


@pytest.mark.parametrize("heaviest", [1.0, 100.0])
def test_rounding_that_brings_a_noisy_actions_weight_to_1_does_not_hide_its_noise(heaviest):
    rng, plan = np.random.default_rng(0), Plan(unit_cap=heaviest)
    action, weight = rng.integers(0, 2, 20_000), np.where(rng.random(20_000) < 0.02, heaviest, 1.0)
    ratio, reward = np.array([0.49, 0.51])[action] / 0.49, (rng.random(20_000) < 0.5) * (1.0 - action)
    statistics = compute_statistics(plan, Rows(ratio=ratio, rewards=(reward,), weight=weight))
    found = self_normalised_lift(Estimators(plan, statistics), plan.comparisons[0]).of(statistics)
    terms = (ratio / np.average(ratio, weights=weight) - 1) * (reward - np.average(reward, weights=ratio * weight))
    noise = np.square(weight * (terms - np.average(terms, weights=weight))).sum() / weight.sum() ** 2
    assert noise <= found.variance <= 10 * noise


def test_exact_propensities_give_back_the_power_that_the_rule_on_rounding_costs_and_the_advice_says_so():
    rounded, exact = BETTER["heavy tail"], BETTER["heavy tail, exact propensities"]
    rng, held_back = np.random.default_rng(0), 0
    for _ in range(20):
        evidence = gate_evidence(rounded, rounded.units, rng)[0]
        plan = evidence.plan.model_copy(update={"has_exact_propensities": exact.is_exact})
        wary, trusting = judge(evidence), judge(evidence.model_copy(update={"plan": plan}))
        is_held_back = (wary.verdict, trusting.verdict) == ("inconclusive", "promote")
        assert ("logs.propensity.exact" in wary.next_step.message) == is_held_back
        held_back += is_held_back
    assert held_back >= 2


def test_rounding_does_not_hide_the_noise_of_a_rare_action_that_the_champion_shares():
    logger = (0.0051, *[0.0149] * 30, *[0.0051] * 40)
    world = World(
        "shared",
        (*logger, 1 - sum(logger)),
        (0.5, *[0.025] * 10, *[0.0125] * 20, *[0.0] * 41),
        (0.8, *[0.7] * 10, *[0.9] * 20, *[0.8] * 40, 0.1),
        10**6,
        champion=(0.5, *[0.0] * 30, *[0.0125] * 40, 0.0),
        decimals=2,
    )
    assert world.lift == pytest.approx(0)
    assert promotion_rates(world, logs=60)[1] <= 2 / 60


def test_rounding_does_not_hide_a_lift_that_falls_on_good_days():
    world = World("days", (1 / 7,) * 7, (0.25, *[0.125] * 6), (0.4,) * 7, 14_000_000, days=14, day_spread=1, decimals=2)
    rng, plan, promoted = np.random.default_rng(0), world.plan(1).model_copy(update={"betting": "averaged"}), 0
    for _ in range(40):
        shifts = 0.08 * rng.normal(size=(14, 1)) * [1 - 0.02 / (0.25 - 1 / 7), *[1] * 6]
        statistics = world.draw(world.units, rng, shifts).statistics(plan)
        promoted += promotes(Evidence(plan=plan, settings=world.gate, statistics=statistics))
    assert promoted <= 5
