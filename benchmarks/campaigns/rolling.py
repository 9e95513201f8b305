"""How often the gate proves a gain over the best single action, in one campaign whose actions were drawn evenly.

python -m benchmarks.campaigns.rolling [--seeds 10] [--resume FILE] [--write]

That runs the product itself. `proof_rates` has a quick ridge learner instead, for `benchmarks.calibration`.
"""

import argparse
import tempfile
from dataclasses import dataclass
from functools import cache, partial
from itertools import combinations, pairwise
from pathlib import Path

import numpy as np
import pandas as pd

import crm_spark
from crm_spark.estimation.betting_stakes import clipped_probability_gain
from crm_spark.estimation.bounds.betting import bucket_of
from crm_spark.estimation.bounds.choosing_controls import place_bets
from crm_spark.estimation.in_memory import compute_statistics
from crm_spark.estimation.lift_bounds import LiftBounds, Standard
from crm_spark.estimation.plan import Plan, comparisons_for
from crm_spark.estimation.rows import Rows
from crm_spark.estimation.rules.base import OWN_ROWS_SHARE
from crm_spark.estimation.statistics import BUCKET, Statistics, merge_in_order
from crm_spark.logs.freezes import EARLIER_SHARES
from tests.simulation.gates import ALPHA, pilot_plan
from tests.simulation.world import Floats, Integers

from ..finished import Finished
from ..pipeline import quiet_session
from ..tables import publish
from .worlds import ACTIONS, WORLDS

ROWS = 60_000
LAST_SHARE = 0.85
POPULATION = 100_000
PENALTY = 1500.0
EVEN = 1 / len(ACTIONS)
PLAN = Plan(comparisons=comparisons_for(1, ("distance",))[1:], betting="aimed", has_exact_propensities=True)


@cache
def _population(name: str) -> tuple[Floats, Integers, Floats]:
    """Return the ridge's inputs for each kind of customer, each customer's kind, and each customer's true rates.

    The inputs are the seven columns that may matter, each cut in two or three, and the products of their pairs.
    """
    world = WORLDS[name]
    people = world.customers(POPULATION, np.random.default_rng(0), Path())
    bins = {column: pd.qcut(people[column], 3, labels=False) for column in ("spend", "days_away", "visits", "age")}
    levels = pd.get_dummies(pd.DataFrame(bins).join(people[["is_member", "channel"]]).astype(str))
    kinds, kind = np.unique(levels.to_numpy(float), axis=0, return_inverse=True)
    pairs = [kinds[:, a] * kinds[:, b] for a, b in combinations(range(kinds.shape[1]), 2)]
    inputs = np.column_stack([np.full(len(kinds), 30.0), kinds, *(0.5 * pair for pair in pairs if pair.any())])
    return inputs, kind.ravel(), world.rates(people)


@dataclass(frozen=True)
class DrawnCampaign:
    """A log's rows: each one's kind of customer, action and reward. Their order is random, as the hash's is."""

    inputs: Floats
    kind: Integers
    action: Integers
    reward: Floats
    bucket: Integers

    def fit(self, end: int) -> Floats:
        """Return the predicted rates, as kinds × actions, from a ridge for each action on the first `end` rows."""
        shape = (len(self.inputs), len(ACTIONS))
        cell = self.kind[:end] * len(ACTIONS) + self.action[:end]
        rows, sales = (
            np.bincount(cell, y, np.prod(shape)).reshape(shape).astype(float) for y in (None, self.reward[:end])
        )

        def ridge(counts: Floats, totals: Floats) -> Floats:
            gram = self.inputs.T @ (counts[:, None] * self.inputs) + PENALTY * np.eye(self.inputs.shape[1])
            return np.asarray(self.inputs @ np.linalg.solve(gram, self.inputs.T @ totals))

        shared = ridge(rows.sum(1), sales.sum(1))
        return np.column_stack([shared + ridge(n, y - n * shared) for n, y in zip(rows.T, sales.T, strict=True)])

    def measure(self, plan: Plan, predicted: Floats, baseline: int, rows: slice) -> Statistics:
        """Return the statistics of acting greedily on the predictions, against the baseline, on these rows."""
        kind = self.kind[rows]
        chosen = predicted.argmax(1)[kind]
        differs = (chosen != baseline) * 1.0
        control = plan.comparisons[0].control
        covered = clipped_probability_gain(np, differs, EVEN, control.reach) if control else None
        inputs = Rows(
            ratio=(self.action[rows] == chosen) / EVEN,
            rewards=(self.reward[rows],),
            champion_ratio=(self.action[rows] == baseline) / EVEN,
            distance=differs,
            expected_reward=predicted.max(1)[kind],
            covered_gains=(covered,),
            covered_losses=(covered,),
        )
        return compute_statistics(plan, inputs, keys={BUCKET: self.bucket[rows]})


def proof_rates(name: str, logs: int, seed: int = 0) -> list[float]:
    """Return the last fit's mean true lift, and the shares of logs in which the gate fold and rolling fits prove one.

    The last figure is the share in which the rolling fits' bound is above the last fit's true lift.
    """
    rng = np.random.default_rng([seed, *name.encode()])
    inputs, kinds, rates = _population(name)
    ends = [round(share * ROWS) for share in (*EARLIER_SHARES, LAST_SHARE, 1)]
    results = []
    for _ in range(logs):
        who = rng.integers(POPULATION, size=ROWS)
        action = rng.integers(len(ACTIONS), size=ROWS)
        reward = (rng.random(ROWS) < rates[who, action]).astype(float)
        log = DrawnCampaign(inputs, kinds[who], action, reward, bucket_of(np, rng.random(ROWS)).astype(int))
        seen = slice(ends[-2])
        baseline = int((np.bincount(action[seen], reward[seen]) / np.bincount(action[seen])).argmax())
        fits = [log.fit(end) for end in ends[:-1]]
        pilot = log.measure(pilot_plan(PLAN, True), fits[0], baseline, slice(round(0.82 * ends[0]), ends[0]))
        plan = place_bets(PLAN, pilot, ROWS - ends[0], ALPHA, ["champion"], has_model=True)
        blocks = [
            log.measure(plan, fit, baseline, slice(*rows)) for fit, rows in zip(fits, pairwise(ends), strict=True)
        ]
        tries = ((blocks[-1], 1), (blocks[-1], OWN_ROWS_SHARE), (merge_in_order(blocks), 1 - OWN_ROWS_SHARE))
        alone, own, rolling = (
            LiftBounds(plan, statistics, plan.comparisons[0], Standard(share * ALPHA)) for statistics, share in tries
        )
        lift = rates[np.arange(POPULATION), fits[-1].argmax(1)[kinds]].mean() - rates.mean(0).max()
        is_proven = own.lower > 0 or (rolling.lower > 0 and (own.estimate.value or 0.0) > 0)
        results.append((lift, alone.lower > 0, is_proven, max(own.lower, rolling.lower) > lift))
    return list(np.mean(results, axis=0))


def run_product(name: str, seed: int) -> list[float]:
    """Return the gain over the best single action that a default run finds, its bound, and the rows judged."""
    world = WORLDS[name]
    rng = np.random.default_rng([seed, *name.encode()])
    people = world.customers(ROWS, rng, Path())
    action = rng.integers(len(ACTIONS), size=ROWS)
    reward = rng.random(ROWS) < world.rates(people)[np.arange(ROWS), action]
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/log.parquet"
        people.assign(action=np.array(ACTIONS)[action], reward=reward * 1).to_parquet(path)
        logs = {"path": path, "features": list(people), "action": "action", "reward": "reward", "allow_missing": True}
        logs["propensity"] = {"uniform": len(ACTIONS)}
        result = crm_spark.run({"name": name, "output": f"{folder}/out", "logs": logs}, quiet_session())
    assert result.baseline_lift is not None and result.policy is not None
    return [result.baseline_lift.value or 0.0, result.baseline_lift.lower or 0.0, result.policy.rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0, help="the design was tried on seeds from 100")
    Finished.add_flag(parser)
    parser.add_argument("--write", action="store_true", help="update the table in the docs")
    arguments = parser.parse_args()
    finished = Finished(arguments.resume)
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    table = []
    for name in ("steps", "interactions"):
        runs = [finished.result(f"{name} {seed}", partial(run_product, name, seed)) for seed in seeds]
        estimates, bounds, _ = np.transpose(runs)
        table.append([name, f"{estimates.mean():.4f}", f"{(bounds > 0).sum()} of {len(runs)}"])
    publish("rolling fits", ["Campaign", "Mean estimate", "Proven"], table, arguments.write)


if __name__ == "__main__":
    main()
