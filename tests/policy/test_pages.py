"""Pages and ranges as they are served."""

from itertools import permutations

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from crm_spark.policy.actions.assignments import best_pages, draw_page, slot_probabilities
from crm_spark.policy.encoding.batch import Batch
from crm_spark.policy.policy import GREEDY_SHARPNESS
from crm_spark.policy.serving.numpy_runtime import NumpyPolicy
from crm_spark.policy.serving.server import Server, as_served, predict
from crm_spark.policy.serving.single_row import RowDecider
from crm_spark.policy.spec import LENGTH, SHARED, SLOT, Actions, Inputs, Page, PolicyError
from tests.policy.forms import BLEND, ID, TOWN, policy_of
from tests.policy.policies import AGE, CANDIDATES, SLOTS, page_policy, random_policy

EDGES = (5.0, 6.0, 8.0, 9.0, 14.0, 20.0)


def range_policy(edges=EDGES, bandwidth=None, **extra):
    centres = tuple(map(str, np.convolve(edges, [0.5, 0.5], "valid")))
    return random_policy(
        actions=Actions(kind="continuous", ids=centres, id_type="double", edges=edges, bandwidth=bandwidth), **extra
    )


@given(st.integers(0, 999), st.integers(1, 6), st.integers(0, 5), st.sampled_from([0.1, 3, 30, 1000]))
def test_each_slot_is_filled_and_no_item_is_used_more_than_once(seed, slots, spare, sharpness):
    rng = np.random.default_rng(seed)
    scores = (rng.normal(size=(20, 1, slots + spare)) + 0.3 * rng.normal(size=(20, slots, slots + spare))) * sharpness
    found = slot_probabilities(torch.tensor(scores), torch.ones(scores.shape, dtype=torch.bool)).numpy()
    assert found.sum(2) == approx(1, abs=1e-12)
    assert found.min() >= 0 and found.sum(1).max() <= 1 + 1e-12
    for chances in found:
        page = draw_page(chances, rng)
        assert len(set(page)) == slots and chances[np.arange(slots), page].min() > 0


@pytest.mark.parametrize(("items", "sharpness"), [(3, 1), (4, 4), (30, 2)])
def test_drawn_pages_have_the_stated_probability_in_every_slot(items, sharpness):
    rng, draws = np.random.default_rng(0), 8000
    scores = torch.tensor(rng.normal(size=items) + 0.5 * rng.normal(size=(1, 3, items))) * sharpness
    stated = slot_probabilities(scores, torch.ones(scores.shape, dtype=torch.bool))[0].numpy()
    seen = np.eye(items)[[draw_page(stated, rng) for _ in range(draws)]].mean(0)
    assert (np.abs(seen - stated) <= 4.5 * np.sqrt((stated * (1 - stated)).clip(0) / draws) + 2 / draws).all()


def test_the_best_page_is_the_best_of_all_rankings_and_not_the_greedy_one():
    values = np.random.default_rng(0).random((200, 3, 5))
    best = values[:, np.arange(3), list(permutations(range(5), 3))].sum(2).max(1)
    assert (best_pages(values, values >= 0) * values).sum((1, 2)) == approx(best)


@pytest.mark.parametrize("sharpness", [1.0, GREEDY_SHARPNESS])
def test_a_page_keeps_to_the_eligible_items_and_ends_early_when_they_run_out(sharpness):
    eligible = [list("abcde"), list("eca"), list("db")] * 100
    served = predict(page_policy(sharpness=sharpness), pd.DataFrame({"age": 30, "eligible": eligible}), seed=0)
    for allowed, row in zip(eligible, served.itertuples(), strict=True):
        assert len(set(row.action)) == len(row.action) == min(3, len(allowed)) and set(row.action) <= set(allowed)
        assert row.propensity == [
            own[row.actions.index(item)] for item, own in zip(row.action, row.probabilities, strict=True)
        ]
        assert np.sum(row.probabilities, axis=1) == approx(1)


FIVE = Actions(kind="fixed", ids=tuple("abcde"))
PAGES = {
    "fixed": (FIVE, {}, {}),
    "position-based": (FIVE, {}, {"is_position_based": True}),
    "blend": (FIVE, {}, {"blend": BLEND[:2]}),
    "one reward": (FIVE, {"is_rewarded_whole": True}, {}),
    "pools": (FIVE, {"slot_pools": (0, 1, 1), "item_pools": (0, 0, 1, 1, 1)}, {}),
    "eligible": (FIVE.model_copy(update={"offered_column": "shown"}), {}, {}),
    "candidates": (Actions(kind="candidates", offered_column="shown", item_inputs=Inputs(features=(ID,))), {}, {}),
}


@pytest.mark.parametrize("sharpness", [1.0, GREEDY_SHARPNESS])
@pytest.mark.parametrize("name", PAGES)
def test_a_page_is_served_in_numpy_as_in_torch_and_alone_as_in_a_batch(name, sharpness):
    actions, page, more = PAGES[name]
    page = Page(item_kind=actions.kind, slots=SLOTS.vocabulary, **page)
    actions = actions.model_copy(update={"kind": "slate", "page": page})
    policy = policy_of((AGE, TOWN, SLOTS), actions, sharpness=sharpness, **more).in_double_precision()
    lists = [["a", "x", "y", "b", "c"], ["y", "a", "b"], ["x", "c", "d", "e"]]
    rows = [{"age": 20 * place, "town": "town 3", "shown": shown} for place, shown in enumerate(lists)]
    served = as_served(policy)
    assert isinstance(served, NumpyPolicy)
    in_torch, in_numpy = (predict(runtime, pd.DataFrame(rows)) for runtime in (policy, served))
    alone = list(map(RowDecider.of(served), rows))
    for expected, of_batch, quick in zip(in_torch.probabilities, in_numpy.probabilities, alone, strict=True):
        assert np.array(of_batch) == approx(np.array(expected), abs=1e-12)
        assert np.array(quick["probabilities"]) == approx(np.array(expected), abs=1e-12)
        places = list(map(quick["actions"].index, quick["action"]))
        assert len(set(places)) == len(expected)
        assert quick["propensity"] == [
            of_slot[place] for of_slot, place in zip(quick["probabilities"], places, strict=True)
        ]


def test_the_systems_randomness_draws_pages_by_their_probabilities():
    server = Server(page_policy())
    decisions = [server.decide({"age": 30}) for _ in range(3000)]
    seen = np.mean([np.array(one["action"])[:, None] == one["actions"] for one in decisions], 0)
    assert seen == approx(np.array(decisions[0]["probabilities"]), abs=0.055)


def test_slots_with_items_of_their_own_are_drawn_independently():
    policy = page_policy(
        Actions(kind="fixed", ids=tuple("abcdef")),
        {"slot_pools": (0, 1, 2), "item_pools": (0, 0, 1, 1, 2, 2)},
        exploration=1.0,
    )
    pages = predict(policy, pd.DataFrame({"age": [30] * 4000}), seed=0)["action"].map("".join)
    assert pages.value_counts(normalize=True).to_dict() == approx(
        {a + b + c: 1 / 8 for a in "ab" for b in "cd" for c in "ef"}, abs=0.025
    )


def test_a_shorter_page_shares_its_reward_only_among_its_own_slots():
    policy = page_policy()
    columns = {"age": pa.array([30]), SLOT: pa.array(["2"]), SHARED: pa.array([0.4]), LENGTH: pa.array([2])}
    batch = Batch.from_arrow(policy.encoder.encode(columns, 1, pa.array(["a"])), policy.dtype)
    whole = np.array(predict(policy, pd.DataFrame({"age": [30]}))["probabilities"][0])
    assert policy.probabilities(batch, policy.outputs(batch))[0].numpy() == approx(
        0.6 * whole[1] + 0.4 * whole[:2].mean(0)
    )


def test_a_candidate_goes_only_in_the_slot_that_it_names():
    policy = page_policy(CANDIDATES, {"slot_pools": (0, 1, 2), "slot_field": "slot"})
    shown = [{"id": name, "age": 3, "slot": slot} for name, slot in (("x", 3), ("y", 1), ("z", 2))]
    assert predict(policy, pd.DataFrame({"age": [30], "shown": [shown]}))["action"].tolist() == [["y", "z", "x"]]
    with pytest.raises(PolicyError, match="no item for one of its slots"):
        predict(policy, pd.DataFrame({"age": [30], "shown": [shown[:2]]}))


@pytest.mark.parametrize("sharpness", [1.0, GREEDY_SHARPNESS])
@pytest.mark.parametrize("bandwidth", [None, 0.01, 4.0, 100.0])
def test_a_served_value_is_in_range_and_its_density_integrates_to_one(sharpness, bandwidth):
    policy = range_policy(bandwidth=bandwidth, sharpness=sharpness, exploration=0.3)
    served = predict(policy, pd.DataFrame({"age": [30] * 20_000}), seed=0)
    assert served["action"].between(5, 20).all() and served["action"].is_unique
    assert np.sum(served["probabilities"][0]) == approx(1)
    assert (1 / served["propensity"]).mean() == approx(15, rel=0.04)


def test_probabilities_carry_over_to_another_models_cells():
    other = range_policy((4.0, 7.0, 17.0)).spec.actions
    moved = range_policy().encoder.space.realign(torch.tensor([0.1, 0.2, 0.3, 0.0, 0.4], dtype=torch.float64), other)
    assert moved.tolist() == approx([0.2, 0.6])


def test_a_logged_pages_rows_share_the_outputs_that_each_would_have_alone():
    policy, ages = page_policy().in_double_precision(), [30.0, 30.0, 30.0, 41.0, 41.0, 30.0]
    logged = {SLOT: list("123121"), SHARED: [0.0] * 6, LENGTH: [3, 3, 3, 2, 2, 1], "age": ages}
    rows = policy.encoder.encode({name: pa.array(one) for name, one in logged.items()}, 6, pa.array(list("abcdea")))
    together, *alone = (
        policy.outputs(Batch.from_arrow(one, policy.dtype)) for one in (rows, *(rows.slice(at, 1) for at in range(6)))
    )
    torch.testing.assert_close(together, torch.cat(alone, dim=1))
    assert not together[:, 2].equal(together[:, 3])
