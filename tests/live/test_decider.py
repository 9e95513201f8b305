"""Deciding by the aliases without Spark: the first day, the holdout, a test, and an action that is launched."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from crm_spark import ConfigError, Decider, load_config
from crm_spark.commands.advance.states import Situation, State, state_of
from crm_spark.estimation.plan import Plan
from crm_spark.policy.external.building import constant_policy
from crm_spark.policy.policy import GREEDY_SHARPNESS
from crm_spark.policy.serving.server import Server
from crm_spark.policy.spec import Actions, Feature, Inputs
from crm_spark.results import SplitRule, Training
from crm_spark.tracking.loop import line_of, mark_refresh, write_broken_days
from crm_spark.tracking.model import Model
from crm_spark.tracking.registry import find_version, load_with_own_code, register_model, version_with_alias
from crm_spark.tracking.store import Store
from tests.policy.forms import AGE, policy_of
from tests.policy.policies import CANDIDATES, page_policy, random_policy

ROWS = 4000
ACTIONS = Actions(kind="fixed", ids=("a", "b", "c"), offered_column="open")
ROLES = {"id": "id", "unit": "user", "time": "at", "action": {"column": "item", "eligible": "open"}}


def contexts(*offered):
    return pd.DataFrame({"user": np.arange(ROWS) // 2, "age": 30.0, "open": [list(offered)] * ROWS}, index=[7] * ROWS)


def shares(values):
    return values.value_counts(normalize=True).to_dict()


def register(config, action, alias):
    store = Store.open(config)
    split = SplitRule(by="hash", key="", seed=0, select_from=0, gate_from=0)
    training = Training(
        source="", data_fingerprint=None, split=split, folds={}, outcome=Plan().outcomes[0], logged=None, sweep=()
    )
    model = Model(constant_policy(ACTIONS, {action: 1.0}).with_exploration(0.03), None, training)
    with store.run("test", {}) as run_id:
        uri = register_model(store, run_id, model, action)
    store.client.set_registered_model_alias(store.name, alias, uri.rpartition("/")[2])
    return uri


@pytest.mark.parametrize(
    ("incumbent", "propensities"),
    [
        ({"uniform": True}, dict.fromkeys("abcd", 0.25)),
        ({"constant": "a"}, {"a": 0.85} | dict.fromkeys("bcd", 0.05)),
        ({"uniform": ["a", "b"]}, {"a": 0.45, "b": 0.45, "c": 0.05, "d": 0.05}),
    ],
    ids=str,
)
def test_with_no_log_the_incumbent_is_served_and_explores(configure, incumbent, propensities):
    decider = Decider(configure(None, {"gate": {"incumbent": incumbent}}, **ROLES))
    log = decider.decide(contexts(*"abcd"))
    assert list(log) == ["user", "age", "open", "id", "at", "item", "p", "arm", "model_uri"]
    assert log["p"].tolist() == approx(log["item"].map(propensities).tolist())
    assert shares(log["item"]) == approx(propensities, abs=0.03)
    assert (log["id"].is_unique, set(log["arm"]), list(log.index)) == (True, {"incumbent"}, [7] * ROWS)
    assert list(decider.decide({"user": 1, "open": ["a", "b"]})) == ["id", "at", "user", "open", *list(log)[-4:]]
    assert list(decider.decide(contexts("a")[:0])) == list(log)


def test_a_nested_id_and_unit_are_read_and_not_made_up(configure):
    roles = ROLES | {"id": "event.id", "unit": "event.user"}
    decider = Decider(configure(None, {"gate": {"incumbent": {"uniform": True}}}, **roles))
    row = {"event": {"id": 1, "user": "u"}, "open": ["a", "b"]}
    assert "event.id" not in {*decider.decide(row), *decider.decide(pd.DataFrame([row]))}
    with pytest.raises(ConfigError, match=r"need the column 'event\.user'"):
        decider.decide(row | {"event": {"id": 1}})


def test_a_seed_fixes_the_draws_and_without_one_they_are_fresh(configure):
    decider = Decider(configure(None, {"gate": {"incumbent": {"uniform": True}}}, **ROLES))

    def of_a_frame(seed):
        return decider.decide(contexts(*"abcd"), seed)["item"].tolist()

    def of_rows(seed):
        return [decider.decide({"user": 1, "open": list("abcd")}, seed and seed + row)["item"] for row in range(20)]

    for drawn in (of_a_frame, of_rows):
        assert drawn(1) == drawn(1) != drawn(100)
        assert drawn(None) != drawn(None)


def test_an_empty_registry_is_refused_unless_the_config_names_an_incumbent(configure):
    with pytest.raises(ConfigError, match=r"set gate\.incumbent"):
        Decider(configure(None, **ROLES))
    with pytest.raises(ConfigError, match="No model knows the actions"):
        Decider(configure(None, {"gate": {"incumbent": {"constant": "a"}}}, time="at")).decide({"age": 1})


def test_it_follows_the_aliases_and_keeps_each_unit_in_its_arm(configure):
    config = configure(None, {"online": {}}, **ROLES)
    champion = register(config, "a", "champion")
    decider = Decider(config, check_seconds=0)
    one_off = decider.decide(contexts(*"abcd"))
    assert (set(one_off["model_uri"]), "d" in set(one_off["item"])) == ({champion}, False)

    write_broken_days(Store.open(config), [])
    looping = decider.decide(contexts(*"abcd"))
    assert shares(looping["arm"]) == approx({"champion": 0.95, "holdout": 0.05}, abs=0.015)
    assert looping[looping["arm"] == "holdout"]["p"].to_numpy() == approx(0.25)
    served = looping[looping["arm"] == "champion"]
    expected = {"a": 0.75 * 0.98, "b": 0.0075, "c": 0.0075, "d": 0.25}
    assert served["p"].tolist() == approx(served["item"].map(expected).tolist())
    assert shares(served["item"]) == approx(expected, abs=0.03)

    challenger = register(config, "b", "challenger")
    testing = decider.decide(contexts(*"abc"))
    assert dict(zip(testing["arm"], testing["model_uri"], strict=True)) == {
        "control": champion,
        "challenger": challenger,
        "holdout": "holdout",
    }
    assert testing.groupby("user")["arm"].nunique().max() == 1
    assert ((testing["arm"] == "holdout") == (looping["arm"] == "holdout")).all()
    lone_rows = [decider.decide({"user": user, "open": ["a", "b"]})["arm"] for user in range(40)]
    assert lone_rows == testing["arm"][:80:2].tolist()
    assert set(Decider(load_config(config, {"advance": {"holdout": 0}})).decide(contexts("a"))["arm"]) == {
        "control",
        "challenger",
    }


def test_the_incumbent_may_name_an_action_that_the_champion_lacks_and_a_budget_limits_both(configure):
    """An even draw of "a" and "d" would cost 4.5, so the holdout is cut to the budget."""
    costs = {"by_action": {"a": 0, "b": 1, "c": 1, "d": 9}, "budget": 2.7}
    config = configure(None, {"gate": {"incumbent": {"uniform": ["a", "d"]}}, "costs": costs}, **ROLES)
    register(config, "a", "champion")
    write_broken_days(Store.open(config), [])
    log = Decider(config).decide(contexts(*"abcd")).query("item == 'd'")
    assert dict(zip(log["arm"], log["p"], strict=True)) == approx({"holdout": 2.7 / 9, "champion": 0.05 * 2.7 / 9})


def test_a_restored_champions_line_leaves_out_the_recipe_that_was_withdrawn(configure):
    store = Store.open(config := configure(None, **ROLES))

    def version(number):
        return find_version(store, f"models:/{config.name}/{number}")

    register(config, "a", "champion")
    for _ in range(4):
        store.client.create_model_version(config.name, version(1).source, version(1).run_id)
    for refresh, champion in ((2, 1), (5, 2)):
        mark_refresh(store, version(refresh), version(champion), "")
    assert [line_of(version(number)) for number in (3, 5)] == [[[3, 3]], [[1, 2], [5, 5]]]


@pytest.mark.parametrize("eligible", [None, ["a", "new"], ["a", "b"]], ids=str)
def test_a_new_action_has_an_even_share_of_what_every_list_allows(eligible):
    policy = policy_of((AGE,), ACTIONS)
    row = {"age": 30.0, "open": ["a", "b", "new", "newer"], "eligible": eligible}
    allowed = set(eligible or row["open"])
    trying, plain = Server(policy, most_for_new=1.0), Server(policy).decide(row)
    for answer in (trying.decide(row), trying.predict(pd.DataFrame([row] * 2)).iloc[0]):
        given = dict(zip(answer["actions"], answer["probabilities"], strict=True))
        new = dict.fromkeys(allowed - set("ab"), 1 / len(allowed))
        known = {action: p * (1 - sum(new.values())) for action, p in zip("abc", plain["probabilities"], strict=True)}
        assert {action: p for action, p in given.items() if p} == approx({a: p for a, p in (known | new).items() if p})
        assert answer["propensity"] == given[answer["action"]]


def given(policy, tries_new_actions, **row):
    """Return the actions on offer and their probabilities, as slots × actions, after checking the draws by them."""
    answers = Server(policy, most_for_new=1.0 * tries_new_actions).predict(
        pd.DataFrame([{"age": 30.0} | row] * 1500), 0
    )
    ids, probabilities = answers["actions"][0], np.atleast_2d(answers["probabilities"][0])
    drawn = np.array(answers["action"].tolist()).reshape(len(answers), -1, 1) == np.array(ids)
    assert drawn.mean(0) == approx(probabilities, abs=0.05) and drawn.sum(1).max() == 1
    assert np.ravel(answers["propensity"].tolist()) == approx((drawn * probabilities).sum(2).ravel())
    return ids, probabilities


@pytest.mark.parametrize("known", ["abcde", "ab"])
def test_a_new_item_has_an_even_share_of_each_slot_that_a_page_can_fill(known):
    ids, probabilities = given(page_policy(sharpness=GREEDY_SHARPNESS), True, eligible=[*known, "new"])
    assert ids[-1] == "new" and probabilities[:, -1] == approx([1 / (len(known) + 1)] * min(3, len(known)))


@pytest.mark.parametrize("count", [1, 2, 12])
@pytest.mark.parametrize("build", [partial(random_policy, (AGE,)), page_policy], ids=["one choice", "a page"])
def test_new_candidates_are_raised_to_an_even_share_but_not_by_more_than_a_tenth(build, count):
    known = tuple("abcdefghijklmn")
    items = Inputs(features=(Feature(name="id", kind="category", vocabulary=known), AGE))
    policy = build(CANDIDATES.model_copy(update={"item_inputs": items}), exploration=0.0, sharpness=GREEDY_SHARPNESS)
    ids = [*known, *(f"new {number}" for number in range(count))]
    shown = [{"id": name, "age": 10 + 3 * place} for place, name in enumerate(ids)]
    (_, own), (_, raised) = (given(policy, tries, shown=shown) for tries in (False, True))
    is_passed_over = (own.sum(0) < 1e-6) & ~np.isin(ids, known)
    assert is_passed_over.any()
    assert raised[:, is_passed_over] == approx(min(1 / len(ids), 0.1 / is_passed_over.sum()), rel=0.15)
    assert (raised >= 0.9 * own - 1e-9).all()
    assert given(policy, True, shown=shown[:5])[1] == approx(given(policy, False, shown=shown[:5])[1])


def test_a_loaded_model_names_its_version_in_every_answer(configure):
    config = configure(None, **ROLES)
    register(config, "a", "challenger")
    uri = register(config, "b", "champion")
    store = Store.open(config)
    model = load_with_own_code(store, version_with_alias(store, "champion"))
    assert model.unwrap_python_model().decide({"open": ["a", "b"]})["model_uri"] == uri == f"models:/{config.name}/2"
    assert [set(model.predict(contexts("a")[["open"]][:rows])["model_uri"]) for rows in (1, 2)] == [{uri}] * 2


@pytest.mark.parametrize(
    ("facts", "state"),
    [
        ({}, State.WITHOUT_CANDIDATE),
        ({"has_open_trial": True}, State.ON_TRIAL),
        ({"has_challenger": True, "is_recipe_proven": True}, State.UNDER_TEST),
        ({"has_challenger": True, "is_look_unpublished": True}, State.LOOK_CUT_SHORT),
        ({"is_recipe_proven": True, "has_open_trial": True}, State.PROVEN),
        ({"is_recipe_proven": True, "may_refresh": False}, State.WITHOUT_CANDIDATE),
        ({"is_recipe_proven": True, "is_champion_harmful": True}, State.PROVEN),
        ({"has_challenger": True, "is_champion_harmful": True, "may_promote": True}, State.HARMFUL),
    ],
)
def test_each_situation_has_one_state(facts, state):
    assert state_of(Situation(**facts)) == state
