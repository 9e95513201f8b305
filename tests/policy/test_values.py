"""A value means the same however it arrives, and one that cannot be read is an error."""

import io
import json
from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from crm_spark.policy.notation import YES_OR_NO, Notation
from crm_spark.policy.serving.server import predict
from crm_spark.policy.spec import Actions, Feature, Inputs, PolicyError
from tests.policy.policies import AGE, CANDIDATES, FIXED, TASTE, WORDS, probabilities, random_policy

TAGS = Feature(name="tags", kind="named", vocabulary=("1", "sky^now=wet", "x"), scales=(1, 1, 1))
FRACTIONS = st.decimals(-1000, 1000, places=3).filter(lambda value: value % 1)
# Each value with the ways in which a log may spell it, and the types in which a caller may send it.
VALUES = st.one_of(
    FRACTIONS.map(lambda v: ([str(v), f"{v}0", f"{v:E}"], [v, float(v), np.float32(v), float(np.float32(v)), f" {v}"])),
    st.integers(0, 10**6).map(lambda v: ([str(v), f"00{v}", f"{v}.0"], [v, float(v), np.int32(v), Decimal(v), str(v)])),
    st.booleans().map(lambda v: ([str(v), str(v).upper(), str(v).lower()], [v, np.bool_(v), int(v), str(v)])),
    st.dates(date(1990, 1, 1), date(2100, 1, 1)).map(
        lambda v: ([str(v), f"{v:%Y/%m/%d}", f"{v:%d %b %Y}"], [v, pd.Timestamp(v), f"{v}T00:00:00.000"])
    ),
    st.just((["Caf\u00e9", "Cafe\u0301"], ["Caf\u00e9", "Cafe\u0301 "])),
)


def routes(frame):
    """Yield the frames that a service makes of these rows."""
    yield frame
    yield frame.astype(object)
    yield pd.read_csv(io.StringIO(frame.to_csv(index=False)), skip_blank_lines=False)
    yield pd.DataFrame(json.loads(frame.to_json(orient="records", date_format="iso", default_handler=str)))
    yield pd.read_parquet(io.BytesIO(frame.to_parquet()), dtype_backend="pyarrow")


def served(policy, frame):
    return np.concatenate(predict(policy, frame)["probabilities"].tolist())


@given(VALUES, st.data(), st.booleans())
def test_a_category_is_the_same_in_every_spelling_type_and_route(value, data, is_hashed):
    logged, sent = (data.draw(st.sampled_from(options)) for options in value)
    coding = {"hash_buckets": 1009} if is_hashed else {"vocabulary": ("other", logged)}
    policy = random_policy((Feature(name="x", kind="category", **coding),))
    expected = served(policy, pd.DataFrame({"x": [logged, None]}))
    assert expected[:3] != approx(expected[3:])
    for frame in routes(pd.DataFrame({"x": [sent, None], "unused": 1})):
        assert served(policy, frame) == approx(expected, rel=1e-12)


@given(
    st.lists(st.floats(-100, 100, width=16), min_size=3, max_size=3), st.sampled_from([np.float32, float, str, Decimal])
)
def test_numbers_and_lists_are_the_same_in_every_width_and_route(numbers, kind):
    policy = random_policy((AGE, TASTE))
    expected = served(policy, pd.DataFrame({"age": [numbers[0], None], "taste": [numbers[1:], None]}))
    taste = numbers[1:] if kind in (np.float32, Decimal) else list(map(kind, numbers[1:]))
    for frame in routes(pd.DataFrame({"age": [kind(numbers[0]), None], "taste": [taste, None]})):
        assert served(policy, frame) == approx(expected, abs=1e-6)


def test_one_column_may_mix_types():
    policy = random_policy((AGE, Feature(name="shop", kind="category", vocabulary=("1", "2.5", "web"))))
    mixed = probabilities(policy, age=[1, "2.5", "TRUE", ""], shop=[1.0, 2.5, "web", np.nan])
    assert mixed == probabilities(policy, age=[1, 2.5, 1, None], shop=["1", "2.5", "web", None])


def test_a_blank_category_is_itself_beside_a_number():
    policy = random_policy((Feature(name="shop", kind="category", vocabulary=("", "1")),))
    assert probabilities(policy, shop=["", 1]) == probabilities(policy, shop=["", "1"])


@pytest.mark.parametrize(
    "value",
    [
        [("x", 2.0), ("1", 3.0)],
        [["x", 2], [1, 3]],
        [{"key": "x", "value": 2}, {"key": "1", "value": "3"}],
        {"x": np.float32(2), 1: Decimal(3), "sky^now=wet": None},
        {"x": "2.0", "1": 3},
        '{"x": 2, "1": 3}',
        "{'x': 2, 1: 3}",
        "shared | x:2 1:3",
        "0:-1:0.25 tag| x:2 1:3",
    ],
)
def test_every_form_of_a_map_is_the_same(value):
    policy = random_policy((TAGS,))
    expected = probabilities(policy, tags=[{"names": ["x", "1"], "values": [2, 3]}, None])
    assert probabilities(policy, tags=[value, None]) == expected != expected[::-1]


def test_a_map_from_parquet_is_the_same():
    policy, table = random_policy((TAGS,)), pa.table({"tags": pa.array([[("x", 2)]], pa.map_(pa.string(), pa.int32()))})
    for frame in (table.to_pandas(), table.to_pandas(types_mapper=pd.ArrowDtype)):
        assert served(policy, frame) == approx(probabilities(policy, tags=[{"x": 2}])[0])


def test_vowpal_wabbits_prefix_and_tags_are_not_features():
    items = Inputs(features=(TAGS.model_copy(update={"name": "features"}),))
    policy = random_policy(
        (TAGS,), Actions(kind="candidates", offered_column="shown", id_type="int64", item_inputs=items)
    )
    bare = probabilities(policy, tags=["|sky now=wet"], shown=[["| x", "|sky now=wet"]])
    assert probabilities(policy, tags=["shared |sky now=wet"], shown=[["g0| x", "g1|sky now=wet"]]) == bare
    assert probabilities(policy, tags=["|sky now=dry"], shown=[["| x", "|sky now=wet"]]) != bare != [[0.5, 0.5]]


@pytest.mark.parametrize(
    "listed", [[0.0005, 2], np.float32([0.0005, 2]), ("0.00050", "2.0"), "[0.0005, 2]", {2, Decimal("0.0005")}]
)
def test_an_eligible_list_is_the_same_in_every_type(listed):
    actions = FIXED.model_copy(update={"ids": ("1.0E-4", "5.0E-4", "2"), "id_type": "double", "offered_column": "open"})
    policy = random_policy(actions=actions)
    (found,) = probabilities(policy, age=[30], open=[listed])
    assert [found] == probabilities(policy, age=[30], open=[["5.0E-4", "2"]])
    assert found[0] == 0 < min(found[1:])


def test_a_new_candidates_own_feature_does_not_hide_the_item_table():
    policy = random_policy(actions=CANDIDATES, items=pa.table({"id": ["x", "y"], "age": [20.0, 70.0]}))
    spelled_out = [{"id": "x", "age": 20}, {"id": "y", "age": 70}, {"id": "new", "age": 5}]
    assert probabilities(policy, age=[1], shown=[["x", {"id": "y"}, spelled_out[2]]]) == probabilities(
        policy, age=[1], shown=[spelled_out]
    )


def category(*vocabulary, **more):
    return Feature(name="x", kind="category", vocabulary=vocabulary, **more)


def written_as(**notation):
    return AGE.model_copy(update={"notation": Notation(**notation)})


@pytest.mark.parametrize(
    ("feature", "texts", "numbers"),
    [
        (AGE, ["1,258.78", "$40", "1.234", "NA", "Yes"], [1258.78, 40, 1.234, None, 1]),
        (written_as(unit="%"), ["37%", "0.37", "(5 %)"], [0.37, 0.37, -0.05]),
        (written_as(decimal=".", has_thousands_marks=True), ["1,234", "1.234"], [1234, 1.234]),
        (written_as(decimal=",", has_thousands_marks=True, unit="€"), ["1.234", "1,234 €", "2.5"], [1234, 1.234, 2.5]),
    ],
)
def test_a_number_is_read_as_the_log_wrote_it(feature, texts, numbers):
    policy = random_policy((feature,))
    assert probabilities(policy, age=texts) == probabilities(policy, age=numbers)


def test_yes_and_no_are_the_same_as_true_and_zero():
    policy = random_policy((category("No", "Yes", notation=Notation(unit=YES_OR_NO)),))
    expected = probabilities(policy, x=["Yes", "No", None])
    assert len(set(map(tuple, expected))) == 3
    for sent in ([True, False, None], [1.0, 0.0, np.nan], ["1", "N", "NA"]):
        assert probabilities(policy, x=sent) == expected


def test_a_category_that_was_learned_as_a_per_cent_is_found_by_its_number():
    policy = random_policy((category("10%", "20%"),))
    assert probabilities(policy, x=[0.2, 0.1]) == probabilities(policy, x=["20%", "10%"])


def test_text_that_differs_stays_apart():
    first, second, new = probabilities(random_policy((category("007", "7"),)), x=["007", "7", "07"])
    assert first != second != new != first


@pytest.mark.parametrize(
    ("feature", "value", "message"),
    [
        (category("007", "7"), 7, "could be '007' or '7'"),
        (category("DE", "FR"), 3, "training saw values like 'DE'"),
        (category("2026-03-21"), 1774051200000, "training saw values like"),
        (category(str(2**53), str(2**53 + 1)), float(2**53), "Send it as text"),
        (category(hash_buckets=11), float(2**60), "too large to be exact ids"),
        (category("a"), ["a"], "several values"),
        (AGE, "12%", "must be a number"),
        (AGE, "1,234", "may be 1234 or 1.234"),
        (written_as(decimal=","), "1.234", "may be 1.234 or 1234"),
        (written_as(unit="$"), "5 €", "is in €, but the log was in"),
        (AGE, date(2026, 1, 1), "must be a number"),
        (AGE.model_copy(update={"scales": (1,)}), 1e200, "too large"),
        (TASTE, "[1. 2.]", "must be a list"),
        (WORDS, {"indices": [1, None], "values": [1, 2]}, "differ in length"),
        (TAGS, 3, "must be a named"),
        (TAGS, ["x", "y"], "pairs"),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_what_cannot_be_read_is_an_error(feature, value, message):
    with pytest.raises(PolicyError, match=message):
        probabilities(random_policy((feature,)), **{feature.name: [value]})
