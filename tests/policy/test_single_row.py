"""The quick way for one row, against the general way."""

from collections import Counter
from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from crm_spark.onnx_export.checking import made_up_rows
from crm_spark.policy.serving import row_frames
from crm_spark.policy.serving.requests import as_frame
from crm_spark.policy.serving.server import Server, as_served, predict
from crm_spark.policy.serving.single_row import RowDecider
from crm_spark.policy.spec import Actions, Feature, PolicyError
from tests.policy.forms import BLEND, CATALOGUE, HASHED_IDS, PLAIN, POLICIES, SPEND, TABLE, policy_of
from tests.policy.policies import AGE, SHOP, TASTE, USER

QUICK = [name for name, form in POLICIES.items() if getattr(form.get("actions"), "kind", "") != "candidates"]


def quick_policy(name):
    return policy_of(**{"features": (*PLAIN, TASTE, USER)} | POLICIES[name]).in_double_precision()


@pytest.mark.parametrize("name", QUICK)
def test_each_form_gives_the_general_answer(name):
    policy = quick_policy(name)
    rows = made_up_rows(policy, eligible=policy.spec.actions.kind == "fixed" and name != "layers")
    general = predict(policy, as_frame(policy.spec, rows))
    quick = list(map(RowDecider.of(as_served(policy)), rows))
    assert np.array([row["probabilities"] for row in quick]) == approx(np.stack(general["probabilities"]), abs=1e-12)
    assert (list(quick[0]), quick[0]["actions"]) == (list(general), general["actions"][0])


STOCK = Actions(kind="candidates", offered_column="shown", item_inputs=CATALOGUE.item_inputs)
SHOWN = [["x", "y"], ["z", "x", "unknown"], ["y"], ["y", "z", "x"]]


@pytest.mark.parametrize("actions", [STOCK, CATALOGUE, HASHED_IDS], ids=["listed", "catalogue", "hashed"])
@pytest.mark.parametrize("blend", [(), BLEND], ids=["alone", "blend"])
def test_candidates_that_are_known_by_their_ids_give_the_general_answer(actions, blend):
    policy = policy_of((AGE,), actions, TABLE, blend=blend).in_double_precision()
    rows = [{"age": 20 + 9 * place, "shown": shown} for place, shown in enumerate(SHOWN)]
    general = predict(policy, pd.DataFrame(rows))
    decide = RowDecider.of(as_served(policy))
    for quick, expected in zip(map(decide, rows), general.itertuples(), strict=True):
        assert quick["actions"] == expected.actions
        assert quick["probabilities"] == approx(expected.probabilities, abs=1e-12)
        assert quick["propensity"] == quick["probabilities"][quick["actions"].index(quick["action"])]


@pytest.mark.parametrize(
    "row",
    [{"shown": shown} for shown in (["x", "x"], [], ["x", None], [{"id": "x", "spend": 3}], [1], None)]
    + [{"shown": ["x", "y"], "eligible": ["x"]}],
    ids=str,
)
def test_other_candidates_go_the_general_way(row):
    assert RowDecider.of(as_served(policy_of((), STOCK, TABLE)))(row) is None


def test_a_new_candidate_that_is_to_be_tried_goes_the_general_way():
    decide = RowDecider.of(as_served(policy_of((), STOCK, TABLE)), tries_new_actions=True)
    assert decide({"shown": ["x", "y"]})
    assert decide({"shown": ["x", "z"]}) is None


PRICE = Feature(name="price", kind="category", vocabulary=("9.90", "07", "7", "true", "2026-01-02", str(2**53 + 1)))
MIXED = policy_of((AGE, SPEND, TASTE, SHOP, PRICE, USER)).in_double_precision()
SERVER = Server(MIXED)
USUAL = {"age": 30, "spend": 2.5, "taste": [1.0, 2.0], "shop": "1", "price": "7", "user": "ann"}
VALUES = [None, np.nan, np.inf, 1e300, 0, 1, 7, 7.0, 9.9, True, 2**53 + 1, 2.0**53, 2**70, "", " ", "1", "9.9"]
VALUES += ["x", "nan", pd.NA, np.float32(9.9), np.float16(0.1), np.int64(2), Decimal("9.9"), date(2026, 1, 2)]
VALUES += [[], [1], [1, None], ["1", 2], [1, 2, 3], [[1], [2]], ["a"], ["a", "gone"], ["gone"], ["a", None], "[1, 2]"]
VALUES += [np.array([1, 2]), np.array([0.1, 0.2], np.float32), np.array([0.1, 0.2], np.float16), {"values": [1, 2]}]


def outcome(decide):
    """Return the rounded probabilities, or the message with which they are refused."""
    try:
        return np.round(decide(), 10).tolist()
    except PolicyError as error:
        return str(error)


@settings(max_examples=400)
@given(st.sampled_from([*USUAL, "eligible"]), st.sampled_from(VALUES))
def test_any_value_gives_the_general_answer_or_its_refusal(name, value):
    row = USUAL | {name: value}
    loose = as_frame(MIXED.spec, [row])
    assert outcome(lambda: SERVER.decide(row)["probabilities"]) == outcome(
        lambda: predict(MIXED, loose)["probabilities"][0]
    )
    typed = loose.infer_objects()
    quick, general = SERVER.predict, lambda frame: predict(MIXED, frame)
    assert outcome(lambda: quick(typed)["probabilities"][0]) == outcome(lambda: general(typed)["probabilities"][0])


@pytest.fixture(params=["this pandas", "before pandas 3"])
def either_pandas(request, monkeypatch):
    if request.param == "before pandas 3":
        monkeypatch.setattr(row_frames, "create_dataframe_from_blocks", None)


@pytest.mark.parametrize("spend", [0.1, 2.5, 4100])
def test_a_half_precision_column_means_what_it_does_in_a_batch(spend):
    frame = pd.DataFrame([USUAL | {"age": spend, "spend": spend}]).astype({"age": np.float16, "spend": np.float16})
    assert SERVER.predict(frame)["probabilities"][0] == approx(predict(MIXED, frame)["probabilities"][0], abs=1e-12)


@pytest.mark.usefixtures("either_pandas")
@pytest.mark.parametrize("name", ["labels", "prices"])
def test_a_lone_rows_action_has_the_type_of_a_batchs(name):
    policy = quick_policy(name)
    frame = as_frame(policy.spec, made_up_rows(policy, eligible=False)[:1])
    pd.testing.assert_series_equal(Server(policy).predict(frame).dtypes, predict(policy, frame).dtypes)


@pytest.mark.usefixtures("either_pandas")
def test_a_lone_row_keeps_its_index_its_types_and_its_seed():
    frame = pd.DataFrame([USUAL], ["first"])
    ours, general = SERVER.predict(frame), predict(MIXED, frame)
    assert (ours.dtypes.to_dict(), list(ours.index)) == (general.dtypes.to_dict(), ["first"])
    assert all(SERVER.predict(frame, seed).equals(predict(as_served(MIXED), frame, seed)) for seed in range(5))


@pytest.mark.usefixtures("either_pandas")
def test_one_answer_can_be_edited_without_changing_the_next():
    first = SERVER.predict(pd.DataFrame([USUAL | {"eligible": ["a"]}]))
    first.loc[0, "action"], first.columns.name = "edited", "edited"
    second = SERVER.predict(pd.DataFrame([USUAL | {"eligible": ["a"]}]))
    assert (second["action"][0], second.columns.name) == ("a", None)


@pytest.mark.parametrize("name", ["layers", "blend", "labels", "prices"])
def test_an_action_is_drawn_as_often_as_its_propensity_says(name):
    policy = quick_policy(name)
    decide = RowDecider.of(as_served(policy))
    row = made_up_rows(policy, eligible=False)[0] | {"open": ["a", "c"]}
    edges = np.array(policy.spec.actions.edges)
    draws = 3000
    counts = Counter()
    chances = {}
    for decision in (decide(row) for _ in range(draws)):
        key = str(decision["action"])
        width = 1
        if len(edges):  # half a cell, since the draw must be even within one
            halves = np.interp(np.arange(0, len(edges) - 0.9, 0.5), np.arange(len(edges)), edges)
            key = np.searchsorted(halves, decision["action"], "right") - 1
            width = np.diff(halves)[key]
        counts[key] += 1
        chances[key] = decision["propensity"] * width
    assert 0.99 < sum(chances.values()) < 1 + 1e-9
    for key, chance in chances.items():
        assert counts[key] == approx(draws * chance, abs=6 * np.sqrt(draws * chance) + 3)
