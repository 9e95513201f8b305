"""Batches in NumPy and in torch, against each other and against a separate reference."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from crm_spark.onnx_export.checking import made_up_rows
from crm_spark.policy import storage
from crm_spark.policy.actions.fixed import FixedSpace
from crm_spark.policy.external.building import constant_policy
from crm_spark.policy.serving.numpy_runtime import NumpyPolicy, needs_torch
from crm_spark.policy.serving.ranking import Ranker
from crm_spark.policy.serving.requests import as_frame
from crm_spark.policy.serving.server import as_served, predict
from crm_spark.policy.spec import PolicyError
from tests.policy.forms import BLEND, POLICIES, policy_of
from tests.policy.policies import CANDIDATES, FIXED, page_policy
from tests.policy.reference import probabilities_of

WITHOUT_TORCH = """
import json, pathlib, sys
from crm_spark.policy.serving import ranking, requests, server as serving
answers = {}
for folder in pathlib.Path(sys.argv[1]).iterdir():
    policy, rows = serving.load(folder / "policy"), json.loads((folder / "rows.json").read_text())
    server = serving.Server(policy, ranking.Ranker(policy))
    batch = server.predict(requests.as_frame(policy.spec, rows), top_k=int(folder.name not in ("labels", "page")))
    answers[folder.name] = [server.decide(rows[0])["probabilities"], batch["probabilities"][1]]
assert "torch" not in sys.modules
print(json.dumps(answers))
"""


def flat(column):
    return np.concatenate(column.tolist())


@pytest.mark.parametrize("name", POLICIES)
def test_each_form_gives_the_references_probabilities_in_torch_and_in_numpy(name):
    policy = policy_of(**POLICIES[name])
    rows = made_up_rows(policy, eligible=name in ("linear", "open blend", "catalogue"))[:30]
    expected = np.concatenate([probabilities_of(policy, row) for row in rows])
    for runtime in (policy.in_double_precision(), as_served(policy)):
        assert flat(predict(runtime, as_frame(policy.spec, rows))["probabilities"]) == approx(expected, abs=1e-11)
        alone = predict(runtime, as_frame(policy.spec, rows[:1]))["probabilities"][0]
        assert alone == approx(expected[: len(alone)], abs=1e-11)


@pytest.mark.parametrize("name", POLICIES)
def test_each_form_gives_torchs_probabilities_and_ranking(name):
    policy = policy_of(**POLICIES[name]).in_double_precision()
    rows = made_up_rows(policy, eligible=policy.spec.actions.kind in ("fixed", "candidates")) * 3
    frame = as_frame(policy.spec, rows)
    served = as_served(policy)
    top_k = 0 if name == "labels" else 2
    in_numpy, in_torch = (predict(runtime, frame, 0, top_k, Ranker(runtime, 1, 5)) for runtime in (served, policy))
    assert isinstance(served, NumpyPolicy)
    assert in_numpy["propensity"].to_numpy() == approx(
        in_torch["propensity"].to_numpy(), abs=1e-12
    )  # one seed, one draw
    assert flat(in_numpy["probabilities"]) == approx(flat(in_torch["probabilities"]), abs=1e-12)
    assert (in_numpy.dtypes.to_dict(), in_numpy["actions"].tolist()) == (
        in_torch.dtypes.to_dict(),
        in_torch["actions"].tolist(),
    )
    if top_k:
        assert in_numpy["ranking"].tolist() == in_torch["ranking"].tolist()
        assert flat(in_numpy["expected_rewards"]) == approx(flat(in_torch["expected_rewards"]), abs=1e-12)


@pytest.mark.parametrize("name", ["blend", "item table"])
def test_a_batch_is_drawn_by_its_propensities(name):
    policy = policy_of(**POLICIES[name])
    served = predict(as_served(policy), as_frame(policy.spec, made_up_rows(policy, eligible=False) * 25), np.int64(1))
    places = [ids.index(action) for ids, action in zip(served["actions"], served["action"], strict=True)]
    assert served["propensity"].tolist() == [row[at] for row, at in zip(served["probabilities"], places, strict=True)]
    assert np.mean(np.equal(places, 0)) == approx(np.mean([row[0] for row in served["probabilities"]]), abs=0.025)


@pytest.mark.parametrize("serve", [as_served, lambda policy: policy.in_double_precision()])
def test_a_blend_votes_among_the_eligible_as_if_the_others_were_not_listed(serve):
    policy = serve(policy_of((), CANDIDATES, blend=BLEND))
    x, y, z = ({"id": name, "age": age} for name, age in zip("xyz", (20, 50, 70), strict=True))
    frame = pd.DataFrame({"shown": [[x, y, z], [x, z]], "eligible": [["z", "x"], None]})
    limited, fewer = predict(policy, frame)["probabilities"]
    assert limited == approx(np.insert(fewer, 1, 0), abs=1e-12)


def test_labels_have_no_ranking_and_broken_weights_no_decision():
    policy = policy_of(**POLICIES["labels"])
    frame = as_frame(policy.spec, made_up_rows(policy, eligible=False))
    with pytest.raises(PolicyError, match="no rank"):
        predict(as_served(policy), frame, top_k=1)
    with pytest.raises(PolicyError, match="not finite"):
        predict(as_served(replace(policy, weights={k: v * np.nan for k, v in policy.weights.items()})), frame)


class OwnSpace(FixedSpace):
    pass


def test_a_subclass_of_a_kind_is_served_by_torch_unless_it_says_otherwise(monkeypatch):
    policy = policy_of(actions=FIXED.model_copy(update={"space": f"{__name__}:OwnSpace"}))
    assert needs_torch(policy)
    monkeypatch.setattr(OwnSpace, "runs_on_any_backend", True)
    assert not needs_torch(policy)


def test_every_form_is_served_without_importing_torch(tmp_path):
    expected = {}
    policies = {name: policy_of(**form) for name, form in POLICIES.items()}
    policies |= {"page": page_policy(), "constant": constant_policy(FIXED, {"a": 0.25, "c": 0.75})}
    for name, policy in policies.items():
        rows = made_up_rows(policy, eligible=False)[:2]
        storage.save(policy, tmp_path / name / "policy")
        (tmp_path / name / "rows.json").write_text(json.dumps(rows))
        expected[name] = flat(predict(policy.in_double_precision(), as_frame(policy.spec, rows))["probabilities"])
    answers = json.loads(subprocess.check_output([sys.executable, "-c", WITHOUT_TORCH, tmp_path]))
    assert {name: np.concatenate(rows) for name, rows in answers.items()} == {
        name: approx(values, abs=1e-12) for name, values in expected.items()
    }
