"""ONNX Runtime against the served model, without Spark."""

from dataclasses import replace

import numpy as np
import onnx
import pyarrow as pa
import pytest
import torch

from crm_spark import ConfigError, CrmSparkError
from crm_spark.exporting.checking import checked, largest_difference, made_up_rows
from crm_spark.exporting.model import to_onnx
from crm_spark.policy.forms import build_network
from crm_spark.policy.outside import constant_policy
from crm_spark.policy.policy import Policy
from crm_spark.policy.spec import Actions, Feature, Inputs, Page, Part, Spec, UserModule
from tests.policy.policies import AGE, CANDIDATES, FIXED, SHOP, TASTE, USER, WORDS

SPEND = Feature(name="spend", kind="number", centres=(3,), scales=(2,), is_skewed=True, limit=2.5)
TOWN = Feature(name="town", kind="category", vocabulary=tuple(f"town {n}" for n in range(70)))
TAGS = Feature(name="tags", kind="named", vocabulary=("x", "y", "z"), scales=(1, 2, 3), limit=0.5)
NAMES = Feature(name="names", kind="named", vocabulary=tuple(map(str, range(300))), scales=(2,) * 300)
PLAIN = (AGE, SPEND, SHOP, TOWN)
EVERY = (*PLAIN, TASTE, WORDS, TAGS, NAMES)
PRICES = Actions(kind="continuous", ids=("1.5", "2.5", "4", "6"), id_type="double", edges=(1, 2, 3, 5, 7))
ID = Feature(name="id", kind="category", vocabulary=("x", "y"))
TABLE = pa.table({"id": ["x", "y", "z"], "spend": [1.0, None, 9.0], "town": ["town 3", "town 9", None]})
STOCKED = Actions(kind="candidates", offered_column="shown", item_inputs=Inputs(features=(ID, SPEND, TOWN, TASTE)))
CATALOGUE = Actions(kind="candidates", ids=("x", "y", "z"), item_inputs=Inputs(features=(ID, SPEND, TOWN)))
HASHED_IDS = CATALOGUE.model_copy(update={"item_inputs": Inputs(features=(USER.model_copy(update={"name": "id"}),))})
BLEND = (Part(share=0.7), Part(share=0.3), Part(share=0.2, votes=True))


def policy_of(features=EVERY, actions=FIXED, items=None, sharpness=1.0, charges=(), **more):
    more = {
        "hidden": (8, 4),
        "exploration": 0.06,
        "reward_mean": 0.1,
        "reward_spread": 0.05,
        "embedding_size": 4,
    } | more
    spec = Spec(inputs=Inputs(features=features), actions=actions, **more)
    torch.manual_seed(0)
    shapes = {name: value.shape[1:] for name, value in build_network(spec).initial_weights(0).items()}
    weights = {name: torch.randn(len(spec.blend) or 1, *shape) / 2 for name, shape in shapes.items()}
    if spec.form == "effects":
        weights = effects_of(spec)
    return Policy(spec, weights, sharpness, items, charges=charges)


def effects_of(spec):
    columns, width = spec.inputs.dense_width, 4
    edges = torch.randn(1, columns, 5).sort().values
    edges[:, :, -1], edges[:, 1, :4] = torch.inf, torch.tensor([-1.0, 0, 0, 1])  # a flag sits on an edge
    weights = {
        "buffer.edges": edges,
        "steps": torch.randn(1, columns, 6, width) / 99,
        "bias": torch.randn(1, 1, width) / 99,
    }
    weights |= {"context.table": torch.randn(1, spec.inputs.slots, width) / 99}
    weights |= {"buffer.means": torch.randn(1, 1, len(spec.actions.ids)) / 50}
    weights |= {"buffer.curves": torch.randn(1, 3, 4)} if spec.actions.edges else {}
    trees = {"columns": torch.randint(columns + 1, (9, 7)), "thresholds": torch.randn(9, 7).round()}
    trees |= {"leaves": torch.randn(9, 8) / 50, "actions": torch.randint(3, (9,))}
    return weights | {f"trees.{name}": part[None] for name, part in trees.items()}


POLICIES = {
    "layers": {},
    "linear": {"hidden": ()},
    "one column": {"features": (TOWN,)},
    "greedy": {"sharpness": 3.0, "scale": 0.5},
    "blend": {"blend": BLEND, "actions": FIXED.model_copy(update={"offered_column": "open"})},
    "budget": {"charges": (0.0, 0.3, 0.1)},
    "greedy budget": {"charges": (0.0, 0.1, 0.2), "sharpness": 3.0},
    "trees": {"features": PLAIN, "form": "effects"},
    "greedy trees": {"features": PLAIN, "form": "effects", "sharpness": 3.0},
    "labels": {"actions": Actions(kind="multilabel", ids=("0", "1")), "sharpness": 3.0},
    "prices": {"actions": PRICES},
    "greedy prices": {"actions": PRICES.model_copy(update={"bandwidth": 1.0}), "sharpness": 3.0},
    "price trees": {"features": PLAIN, "actions": PRICES, "form": "effects", "sharpness": 3.0},
    "candidates": {"actions": CANDIDATES},
    "candidates alone": {"features": (), "actions": CANDIDATES, "hidden": ()},
    "item table": {"actions": STOCKED, "items": TABLE, "blend": BLEND},
    "catalogue": {"actions": CATALOGUE, "items": TABLE},
    "hashed catalogue": {"actions": HASHED_IDS, "items": TABLE},
}


@pytest.mark.parametrize("name", POLICIES)
def test_the_graph_gives_the_served_probabilities(name):
    policy = policy_of(**POLICIES[name])
    exported, rows = to_onnx(policy, "models:/m/1"), made_up_rows(policy, eligible=False)
    onnx.checker.check_model(exported.content, full_check=True)
    assert largest_difference(policy, exported, rows) < 1e-9
    assert largest_difference(policy, exported, rows[:1]) < 1e-9
    assert exported.run(rows)["probabilities"].std(0).max() > 0.005  # the rows matter, so agreement is no accident


@pytest.mark.parametrize("name", ["layers", "catalogue"])
def test_a_request_may_limit_the_actions(name):
    policy = policy_of(**POLICIES[name])
    exported, rows = to_onnx(policy, "", eligible=True), made_up_rows(policy, eligible=True)
    assert largest_difference(policy, exported, rows) < 1e-9
    assert [*(exported.run(rows)["probabilities"] > 0).sum(1)] == [len(row["eligible"]) for row in rows]


def test_other_spellings_match_and_new_values_are_counted():
    flag = Feature(name="flag", kind="category", vocabulary=("false", "true"))
    policy = policy_of((SHOP, flag))
    pairs = [("1.0", "True"), ("2.00", "0"), ("3", "true"), ("3", "perhaps"), (None, None)]
    rows, exported = [{"shop": shop, "flag": flag} for shop, flag in pairs], to_onnx(policy, "")
    assert largest_difference(policy, exported, rows) < 1e-9
    assert exported.run(rows)["unknown_values"].tolist() == [0, 0, 1, 2, 0]


def test_a_new_candidate_and_a_wild_value_are_treated_as_python_treats_them():
    policy = policy_of((SPEND, WORDS), STOCKED, TABLE)
    shown = [{"id": "new", "taste": [1.0, None]}, {"id": "z", "taste": None}]
    rows = [
        {"spend": spend, "words": {"indices": [3, 3, 9999], "values": [1, 2, 5]}, "shown": shown}
        for spend in (1e300, -1e300, 3)
    ]
    assert largest_difference(policy, exported := to_onnx(policy, ""), rows) < 1e-9
    assert exported.run(rows)["unknown_values"].tolist() == [1, 1, 1]


def test_a_row_that_python_refuses_has_no_probabilities():
    exported = to_onnx(policy_of((AGE,)), "", eligible=True)
    cases = [(np.inf, ["a"]), (1e300, ["a"]), (30, ["gone"]), (30, []), (30, ["a"])]
    found = exported.run([{"age": age, "eligible": listed} for age, listed in cases])["probabilities"]
    assert np.isnan(found[:4]).all()
    assert found[4].tolist() == pytest.approx([1, 0, 0])


PAGE = FIXED.model_copy(update={"kind": "slate", "page": Page(item_kind="fixed", slots=("1", "2"))})
MODULE = UserModule(source="from torch.nn import Linear", class_name="Linear")


@pytest.mark.parametrize(
    ("policy", "named"),
    [
        (Policy(Spec(inputs=Inputs(features=(AGE, USER)), actions=FIXED), {}), "'user', which has so many values"),
        (Policy(Spec(inputs=Inputs(features=(AGE,)), actions=PAGE), {}), "kind: slate"),
        (Policy(Spec(inputs=Inputs(features=(AGE,)), actions=FIXED, module=MODULE), {}), "Linear from policy.module"),
        (constant_policy(FIXED, {"a": 1}), "registered constant"),
        (policy_of((AGE.model_copy(update={"name": "actions"}),)), "a column named 'actions'"),
    ],
)
def test_what_cannot_be_exported_is_named(policy, named):
    with pytest.raises(ConfigError, match=named):
        to_onnx(policy, "")


def test_a_graph_that_disagrees_is_refused():
    policy = policy_of()
    with pytest.raises(CrmSparkError, match="differ from the model's"):
        checked(replace(policy, sharpness=1.001), to_onnx(policy, ""), eligible=False)
