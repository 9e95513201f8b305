"""Free text, nested fields and derived features, as a served model encodes them."""

import json
import zlib

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pytest import approx

from crm_spark.onnx_export.checking import check_graph
from crm_spark.onnx_export.model import to_onnx
from crm_spark.policy.encoding.features import FeatureEncoder
from crm_spark.policy.notation import Notation
from crm_spark.policy.serving.numpy_runtime import NumpyPolicy
from crm_spark.policy.serving.server import Server
from crm_spark.policy.serving.single_row import RowDecider
from crm_spark.policy.spec import Derivation, Expression, Feature, Inputs, PolicyError
from tests.policy.policies import AGE, USER, probabilities, random_policy

SEARCH = Feature(name="search", kind="words", vocabulary=("gift", "größe"), hash_buckets=64, scales=(2,))


def column(*path):
    return Expression(op="column", type="double", path=path)


def derived(expression, **fields):
    return AGE.model_copy(update={"derivation": Derivation(expression=expression, **fields)})


def test_a_word_counts_once_whatever_its_case_and_punctuation():
    texts = pa.array(["Gift, gift! GRÖßE", None, "", "red-mug gift"])
    encoded = FeatureEncoder(Inputs(features=(SEARCH,))).encode({"search": texts}, 4)
    assert encoded["dense"].to_pylist() == [[1, 1], [0, 0], [0, 0], [1, 0]]
    assert encoded["slots"].to_pylist() == [[], [], [], sorted(zlib.crc32(word) % 64 for word in (b"red", b"mug"))]
    assert encoded["amounts"].to_pylist()[3] == [0.5, 0.5]


@pytest.mark.parametrize("search", ["a gift for mum", "", None])
def test_the_quick_way_agrees_with_a_batch(search):
    policy = random_policy((USER, derived(column("who", "age")), SEARCH))
    row = {"user": "u1", "who": {"age": 31}, "search": search}
    decision = RowDecider.of(NumpyPolicy.of(policy).in_double_precision())(row)
    assert decision["probabilities"] == approx(probabilities(policy, **{name: [row[name]] for name in row})[0])


@pytest.mark.parametrize(
    ("who", "age"),
    [
        ({"age": 31, "other": [1]}, 31),
        (json.dumps({"Age": "31"}), 31),
        ("{'age': 31, 'vip': None}", 31),
        ([("age", 31.0)], 31),
        ({}, None),
        (None, None),
        ("", None),
    ],
)
def test_an_object_may_come_in_any_form_and_may_lack_the_field(who, age):
    expected = probabilities(random_policy(), age=[age])[0]
    server = Server(random_policy((derived(column("who", "age")),)))
    assert server.decide({"who": who, "age": 99})["probabilities"] == approx(expected)
    assert np.stack(server.predict(pd.DataFrame({"who": [who, who]})).probabilities)[1] == approx(expected)


@pytest.mark.parametrize("who", ['{"age": ', 31, "young"])
def test_what_is_no_object_is_refused_by_name(who):
    with pytest.raises(PolicyError, match=r"Feature 'age' needs an? .*object in 'who'"):
        Server(random_policy((derived(column("who", "age")),))).decide({"who": who})


def test_a_formula_reads_its_inputs_as_the_log_wrote_them():
    ratio = Expression(op="/", type="double", args=(column("spend"), column("orders")))
    notations = {"spend": Notation(decimal=".", has_thousands_marks=True)}
    policy = random_policy((derived(ratio, notations=notations),))
    assert policy.spec.columns == ["spend", "orders"]
    served = probabilities(policy, spend=["1,200", "NA"], orders=[30, 1])
    assert np.array(served) == approx(np.array(probabilities(random_policy(), age=[40, None])))
    with pytest.raises(PolicyError, match="Feature 'age' fails on some rows: it divides by zero"):
        probabilities(policy, spend=[1], orders=[0])


def test_a_graph_takes_a_nested_field_under_its_dotted_name():
    policy = random_policy((derived(column("who", "age")).model_copy(update={"name": "who.age"}),))
    exported = to_onnx(policy, "")
    assert [port.description.name for port in exported.ports] == ["who.age"]
    assert check_graph(policy, exported, eligible=False) < 1e-6
