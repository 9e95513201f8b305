"""The time of one decision for each kind of action, beside a bare network in NumPy."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from statistics import median
from timeit import repeat
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from threadpoolctl import threadpool_limits

from crm_spark.policy.models.build import build_network
from crm_spark.policy.policy import GREEDY_SHARPNESS, Policy
from crm_spark.policy.serving.server import Server
from crm_spark.policy.spec import SLOT, Actions, Feature, Inputs, Page, Spec

from .timing import Bench, Table

CALLS, WARM_UP = 1000, 100
ITEMS, CANDIDATES = 10_000, 100
IDS = tuple(f"item {number}" for number in range(ITEMS))
NUMBERS = tuple(Feature(name=f"x{number}", kind="number", centres=(0,), scales=(1,), limit=30) for number in range(12))
SLOTS = Feature(name=SLOT, kind="category", vocabulary=("1", "2", "3"))


def random_policy(actions: Actions, features: tuple[Feature, ...] = NUMBERS, **settings: Any) -> Policy:
    """Return a policy with two hidden layers and random weights. `settings` are other fields of its spec."""
    spec = Spec(inputs=Inputs(features=features), actions=actions, hidden=(64, 64), exploration=0.01, **settings)
    torch.manual_seed(0)
    start = build_network(spec).initial_weights(0)
    return Policy(spec, {name: torch.randn_like(weight) / 8 for name, weight in start.items()})


def bare_network(rows: int) -> Callable[[], object]:
    """Return a call of a 32-64-16 network and its softmax on so many rows."""
    rng = np.random.default_rng(0)
    inputs, first, second = (rng.normal(size=shape) / 8 for shape in ((rows, 32), (32, 64), (64, 16)))

    def call() -> object:
        scores = np.maximum(inputs @ first, 0) @ second
        shares = np.exp(scores - scores.max(1, keepdims=True))
        return shares / shares.sum(1, keepdims=True)

    return call


def by_kind_of_action(bench: Bench) -> Table:
    """Return the table of each kind's median time, and its ratio to its floor, from calls that take turns."""
    item_inputs = Inputs(features=(Feature(name="id", kind="category", vocabulary=IDS), NUMBERS[0]))
    candidates = Actions(kind="candidates", offered_column="shown", item_inputs=item_inputs)
    items = pa.table({"id": IDS, "x0": np.linspace(-1, 1, ITEMS)})
    page = Actions(kind="slate", ids=IDS[:12], page=Page(item_kind="fixed", slots=SLOTS.vocabulary))
    by_position = random_policy(page, (*NUMBERS, SLOTS), is_position_based=True)
    policies = {
        "One of 16 actions": (random_policy(Actions(kind="fixed", ids=IDS[:16])), 1),
        f"{CANDIDATES} candidates from an item table": (replace(random_policy(candidates), items=items), CANDIDATES),
        "Three slots from 12 items": (random_policy(page, (*NUMBERS, SLOTS)), 1),
        "The same, by a position-based reward model": (replace(by_position, sharpness=GREEDY_SHARPNESS), 1),
    }
    row = {feature.name: 0.3 for feature in NUMBERS} | {"shown": list(IDS[:: ITEMS // CANDIDATES])}
    calls: dict[object, Callable[[], object]] = {rows: bare_network(rows) for rows in (1, CANDIDATES)}
    calls |= {name: partial(Server(policy).decide, row) for name, (policy, _) in policies.items()}
    seconds: dict[object, list[float]] = {name: [] for name in calls}
    with threadpool_limits(1):
        for _, (name, call) in product(range(bench.repeats), calls.items()):
            seconds[name] += repeat(call, repeat=WARM_UP + CALLS, number=1)[WARM_UP:]
    table = [["Decision", "p50", "Its floor", "Over the floor"]]
    for name, (_, rows) in policies.items():
        ours = median(seconds[name])
        floor = median(seconds[rows])
        table.append([name, f"{ours * 1e6:,.0f} µs", f"{floor * 1e6:,.0f} µs", f"{ours / floor:.1f}×"])
    return table
