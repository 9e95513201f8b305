"""Policies with random weights, to serve without training."""

import pandas as pd
import torch

from crm_spark.estimation.plan import Outcome
from crm_spark.policy.models.build import build_network
from crm_spark.policy.policy import Policy
from crm_spark.policy.serving.server import predict
from crm_spark.policy.spec import SLOT, Actions, Feature, Inputs, Page, Spec
from crm_spark.results import SplitRule, Training

AGE = Feature(name="age", kind="number", centres=(40,), scales=(10,), flags_missing=True)
TASTE = Feature(name="taste", kind="list", width=2, centres=(0, 0), scales=(1, 1))
SHOP = Feature(name="shop", kind="category", vocabulary=("1", "2"))
USER = Feature(name="user", kind="category", hash_buckets=97)
WORDS = Feature(name="words", kind="sparse", width=5000, scales=(1,))
SLOTS = Feature(name=SLOT, kind="category", vocabulary=("1", "2", "3"))
FIXED = Actions(kind="fixed", ids=("a", "b", "c"))
ITEM = Inputs(features=(Feature(name="id", kind="category", vocabulary=("x", "y")), AGE))
CANDIDATES = Actions(kind="candidates", offered_column="shown", item_inputs=ITEM)


def random_policy(features=(AGE,), actions=FIXED, exploration=0.06, **extra):
    """Return a small network with random weights, in double precision. `extra` holds other fields of the policy."""
    spec = Spec(inputs=Inputs(features=features), actions=actions, hidden=(8,), exploration=exploration)
    torch.manual_seed(0)
    weights = {name: torch.randn_like(value) / 2 for name, value in build_network(spec).initial_weights(0).items()}
    return Policy(spec, weights, **extra).in_double_precision()


def page_policy(actions=None, page=None, **extra):
    actions = actions or Actions(kind="fixed", ids=tuple("abcde"))
    page = Page(item_kind=actions.kind, slots=SLOTS.vocabulary, **page or {})
    return random_policy((AGE, SLOTS), actions.model_copy(update={"kind": "slate", "page": page}), **extra)


def probabilities(policy, **columns):
    """Return each row's served probabilities, for a frame of these columns."""
    return predict(policy, pd.DataFrame(columns))["probabilities"].tolist()


def untrained():
    """Return the record of training that a model needs beside its policy."""
    outcome = Outcome(name="click", low=0, high=1)
    split = SplitRule(by="hash", key="id", seed=0, select_from=0.6, gate_from=0.7)
    return Training(source="", data_fingerprint=None, split=split, folds={}, outcome=outcome, logged=None, sweep=())
