"""A budget and two limits on shares that all bind: whether the served policy keeps them, and how well it uses them.

python -m benchmarks.campaigns.limits [--seeds 40] [--runs 2] [--worlds steps] [--resume FILE] [--write]

`--runs` go through `run` itself. `--seeds` are far quicker: they fit only the additive model, and then price and
certify it with the product's own code, without Spark. With `--resume`, a run that was stopped goes on from its
checkpoints, which are kept in a folder beside that file.
"""

import argparse
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

import crm_spark
from crm_spark.config.costs import Costs
from crm_spark.estimation.plan import CostPlan, Plan, ShareLimit
from crm_spark.estimation.rows import Rows
from crm_spark.learning.action_limits import ActionLimits
from crm_spark.learning.candidate import with_shape
from crm_spark.learning.engine.hardware import CPU
from crm_spark.learning.engine.shard import Shard
from crm_spark.learning.learners.additive import additive_weights
from crm_spark.learning.tabular.advantages import EFFECTS
from crm_spark.policy.policy import GREEDY_SHARPNESS, Policy
from crm_spark.policy.spec import Actions, Feature, Inputs, Spec
from crm_spark.stages.fitting import ONE_OFF_EXPLORATION
from crm_spark.stages.pricing import SERVED_ROWS, Pricing
from crm_spark.tracking.registry import pin_model
from crm_spark.tracking.store import Store
from tests.simulation.limits import LimitedWorld, certify
from tests.simulation.world import Floats

from ..finished import Finished
from ..pipeline import quiet_session
from ..tables import publish
from .worlds import ACTIONS, WORLDS

ROWS = 300_000
GATE_SHARE = 0.15
TEST_CUSTOMERS = 200_000
CHUNK_ROWS = 10_000
EVEN = 1 / len(ACTIONS)
COUPON = ACTIONS.index("coupon")
# What a coupon pays out if its customer buys, where costs are by row.
PAYOUT = 10.0
MAX_SHARE = {"call": 0.02, "email": 0.2}
BY_ACTION = {"call": 0.5, "coupon": 1.0, "email": 0.02, "nothing": 0.0}
COSTS = {
    "by action": Costs(by_action=BY_ACTION, budget=0.16, max_share=MAX_SHARE),
    "by row": Costs(
        by_action=BY_ACTION | {"coupon": 0.0}, column="paid", range=(0, PAYOUT), budget=0.16, max_share=MAX_SHARE
    ),
}


def simulate(name: str, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the log of an experiment that drew its actions evenly, and new customers."""
    world = WORLDS[name]
    rng = np.random.default_rng([seed, *f"limits {name}".encode()])
    people = world.customers(ROWS, rng, Path())
    action = rng.integers(len(ACTIONS), size=ROWS)
    bought = rng.random(ROWS) < world.rates(people)[np.arange(ROWS), action]
    log = people.assign(action=np.array(ACTIONS)[action], bought=bought * 1, paid=PAYOUT * bought * (action == COUPON))
    return log, world.customers(TEST_CUSTOMERS, rng, Path())


def true_figures(name: str, costs: Costs, others: pd.DataFrame, served: Floats) -> dict[str, Any]:
    """Return the share of each limit that these probabilities truly use, and the share of the gap that they take."""
    rates = WORLDS[name].rates(others)
    each = np.eye(len(ACTIONS))
    spent = np.array([costs.by_action[action] for action in ACTIONS]) + PAYOUT * rates * each[COUPON] * bool(
        costs.column
    )
    shares = [np.broadcast_to(each[ACTIONS.index(action)], rates.shape) for action in costs.max_share]
    world = LimitedWorld(rates, np.array([spent, *shares]), np.array([costs.budget, *costs.max_share.values()]))
    assert (world.optimum[1] > 0).all(), "Every limit should bind."
    return {"used": (world.use_of(served) / world.allowed).tolist(), "gap": world.share_of_gap(served)}


def served_by(policy: Policy, people: pd.DataFrame) -> Floats:
    assert policy.spec.actions.ids == ACTIONS
    policy = policy.in_double_precision()
    chunks = pa.Table.from_pandas(people).to_batches(CHUNK_ROWS)
    listed = [policy.decide({name: rows[name] for name in people}, len(rows))["probabilities"] for rows in chunks]
    return np.asarray(pa.concat_arrays(listed).flatten()).reshape(len(people), -1)


def run_product(name: str, kind: str, seed: int, kept_in: Path | None) -> dict[str, Any]:
    """Return the figures of a default `run`, with no incumbent."""
    log, others = simulate(name, seed)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(kept_in or scratch, f"{name}-{kind}-{seed}".replace(" ", "-")).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / "log.parquet"
        if not path.exists():
            log.rename_axis("id").reset_index().to_parquet(path)
        logs = {"path": path, "id": "id", "features": list(others), "action": "action", "reward": "bought"}
        logs |= {"propensity": {"uniform": len(ACTIONS)}, "allow_missing": True}
        settings = {"name": name, "output": f"{folder}/out", "seed": seed, "logs": logs}
        config = crm_spark.load_config(settings, {"costs": COSTS[kind].model_dump(exclude_unset=True)})
        result = crm_spark.run(config, quiet_session())
        assert result.model_uri is not None
        served = served_by(pin_model(Store.open(config), result.model_uri).model.policy, others)
    figures = {"certified": all(limit.is_kept for limit in result.limits), "verdict": result.verdict}
    winner = [run.label for run in result.sweep if run.selected]
    return true_figures(name, COSTS[kind], others, served) | figures | {"winner": winner}


def _feature(name: str, values: pd.Series) -> Feature:
    if not pd.api.types.is_numeric_dtype(values):
        return Feature(name=name, kind="category", vocabulary=tuple(sorted(values.unique())))
    scaling: dict[str, Any] = {"centres": (values.mean(),), "scales": (values.std(),)}
    return Feature(name=name, kind="number", flags_missing=bool(values.isna().any()), **scaling)


def fit_additive(rows: pa.RecordBatch, features: pd.DataFrame, seed: int) -> Policy:
    """Return the policy of the additive model, fitted on all these rows as a refit is."""
    bought = rows["bought"].to_numpy()
    inputs = Inputs(features=tuple(_feature(str(name), values) for name, values in features.items()))
    rewards: dict[str, Any] = {"reward_mean": bought.mean(), "reward_spread": bought.std()}
    spec = Spec(inputs=inputs, actions=Actions(kind="fixed", ids=ACTIONS), exploration=ONE_OFF_EXPLORATION, **rewards)
    template = Policy(spec, {})
    encoded = template.encoder.encode({name: rows[name] for name in spec.columns}, len(rows), rows["action"])
    lot = np.random.default_rng(seed).random(len(rows))
    for name, values in {"log_propensity": np.log(EVEN), "loss": 1 - bought, "weight": 1, "lot": lot}.items():
        encoded = encoded.append_column(name, pa.array(np.broadcast_to(values, len(rows)).astype(np.float32)))
    with tempfile.TemporaryDirectory() as folder:
        train = Shard(Path(folder, "train"), encoded.schema, CPU)
        train.append(encoded)
        train.seal()
        return Policy(with_shape(spec, EFFECTS), additive_weights(spec, train), GREEDY_SHARPNESS)


def run_quickly(name: str, seed: int) -> dict[str, Any]:
    """Return the figures of the additive model under each of `COSTS`. It learns the same purchases under both."""
    log, others = simulate(name, seed)
    seen, gate = log.iloc[: round((1 - GATE_SHARE) * ROWS)], log.iloc[round((1 - GATE_SHARE) * ROWS) :]
    rows = pa.RecordBatch.from_pandas(seen.assign(weight=1.0))
    model = fit_additive(rows, seen[list(others)], seed)
    results = {}
    for kind, costs in COSTS.items():
        sample = rows.slice(0, SERVED_ROWS)
        plan = CostPlan(highest=max(costs.by_action.values()), budget=costs.budget)
        means: Mapping[str, float] = {}
        if costs.column:
            sample = sample.append_column("cost_over_propensity", pa.array(sample["paid"].to_numpy() / EVEN))
            plan = CostPlan(
                highest=plan.highest + PAYOUT, budget=plan.budget, highest_term=plan.highest + PAYOUT / EVEN
            )
            means = seen.groupby("action")["paid"].mean().to_dict()
        limits = ActionLimits.of(costs, ACTIONS, means)
        pricing = Pricing(limits, ONE_OFF_EXPLORATION, len(gate), "aimed", plan.highest_term or plan.highest)
        charges, _ = pricing.charges(model, sample, {name: name for name in others})
        policy = replace(model, charges=charges)

        on_gate = served_by(policy, gate[list(others)])
        ratio = on_gate[np.arange(len(gate)), gate["action"].map(ACTIONS.index)] / EVEN
        cost = on_gate @ limits.fixed_costs + ratio * gate["paid"].to_numpy() * bool(costs.column)
        shares = tuple(on_gate[:, ACTIONS.index(action)] for action in MAX_SHARE)
        max_shares = tuple(ShareLimit(action=action, limit=limit) for action, limit in MAX_SHARE.items())
        found = certify(
            Plan(costs=plan, max_shares=max_shares, betting="aimed"),
            Rows(ratio, (gate["bought"].to_numpy() * 1.0,), cost=cost, shares=shares),
            np.random.default_rng(seed),
        )
        certified = all(limit.is_kept for limit in found)
        results[kind] = true_figures(name, costs, others, served_by(policy, others)) | {"certified": certified}
    return results


def summary(results: list[dict[str, Any]]) -> list[str]:
    """Return a table's cells for some seeds' figures."""
    used = np.array([result["used"] for result in results])
    gaps = np.array([result["gap"] for result in results])
    return [
        f"{(used <= 1).all(1).sum()} of {len(results)}",
        f"{sum(result['certified'] for result in results)} of {len(results)}",
        ", ".join(f"{share:.0%}" for share in used.mean(0)),
        f"{gaps.mean():.2f} ({gaps.min():.2f} to {gaps.max():.2f})",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=40)
    parser.add_argument("--runs", type=int, default=2)
    parser.add_argument("--first-seed", type=int, default=0, help="the design was tried on seeds from 100")
    parser.add_argument("--worlds", nargs="+", choices=["steps", "interactions"], default=["steps"])
    parser.add_argument("--costs", nargs="+", choices=COSTS, default=list(COSTS))
    Finished.add_flag(parser)
    parser.add_argument("--write", action="store_true", help="update the table in the docs")
    arguments = parser.parse_args()
    finished = Finished(arguments.resume)
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    runs = range(arguments.first_seed, arguments.first_seed + arguments.runs)
    kept_in = arguments.resume and arguments.resume.with_suffix(".runs")
    table = []
    for name in arguments.worlds:
        quick = [finished.result(f"{name} {seed}", partial(run_quickly, name, seed)) for seed in seeds]
        for kind in arguments.costs:
            run = partial(run_product, name, kind, kept_in=kept_in)
            whole = [finished.result(f"run {name} {kind} {seed}", partial(run, seed)) for seed in runs]
            by_way = {"the additive model": [result[kind] for result in quick], "`run`": whole}
            table += [[name, kind, way, *summary(results)] for way, results in by_way.items() if results]
    headers = ["Campaign", "Costs", "Through", "All kept", "All certified", "Used of each", "Share of the gap"]
    publish("limits", headers, table, arguments.write)


if __name__ == "__main__":
    main()
