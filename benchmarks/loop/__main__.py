"""The share of the attainable gain that the nightly loop takes in eight weeks, from no log.

python -m benchmarks.loop [--seeds 5] [--resume FILE] [--write]

Each peer's setting is the best of several in the shop with all changes, on a seed that is not reported.
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..finished import Finished
from ..tables import publish
from .product import ProductLoop
from .thompson import THOMPSON_SETTINGS, thompson_share
from .vowpal import VW_SETTINGS, vowpal_share
from .worlds import DAYS, WORLDS, ShopDays

TUNING_SEED = 101


def run_product(name: str, seed: int) -> dict[str, Any]:
    """Return the figures of the product's loop in one shop."""
    outcome = ProductLoop(ShopDays(WORLDS[name], seed), seed).run()
    return vars(outcome) | {"takings": outcome.takings.share}


def run_peer(share_of: Callable[[ShopDays, Any, int], float], name: str, settings: object, seed: int) -> float:
    """Return a peer's share in one shop."""
    return share_of(ShopDays(WORLDS[name], seed), settings, seed)


def best_shares(
    finished: Finished, share_of: Callable[[ShopDays, Any, int], float], grid: Sequence[object], seeds: int
) -> dict[str, float]:
    """Return a peer's mean share in each shop, at the best setting of its grid."""

    def share(name: str, settings: object, seed: int) -> float:
        return float(finished.result(f"{name} {settings} {seed}", partial(run_peer, share_of, name, settings, seed)))

    best = max(grid, key=lambda settings: share("all changes", settings, TUNING_SEED))
    print("The best setting:", best)
    by_seed = [[share(name, best, seed) for name in WORLDS] for seed in range(seeds)]
    return dict(zip(WORLDS, np.mean(by_seed, axis=0), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    Finished.add_flag(parser)
    parser.add_argument("--write", action="store_true", help="update the table in the docs")
    arguments = parser.parse_args()
    finished = Finished(arguments.resume)
    seeds = range(arguments.seeds)
    ours = {
        name: [finished.result(f"{name} {seed}", partial(run_product, name, seed)) for seed in seeds] for name in WORLDS
    }
    thompson = best_shares(finished, thompson_share, THOMPSON_SETTINGS, len(seeds))
    vowpal = best_shares(finished, vowpal_share, VW_SETTINGS, len(seeds))
    rows = []
    for name, runs in ours.items():
        shares = [run["takings"] for run in runs]
        figures = (f"{share:.2f}" for share in (np.mean(shares), min(shares), vowpal[name], thompson[name]))
        nights = [run["promoted_on"] or DAYS for run in runs]
        bad_days = WORLDS[name].bad_days
        false_alarms = sum(len(set(run["alarms"]) - bad_days) for run in runs)
        missed = sum(len(bad_days - set(run["alarms"])) for run in runs)
        rollbacks = sum(run["rollbacks"] for run in runs)
        rows.append([name, *figures, f"{min(nights)} to {max(nights)}", false_alarms, missed, rollbacks])
    headers = ["Shop", "**crm_spark**", "Its worst seed", "VW", "Thompson", "Promoted on day"]
    publish("loop", [*headers, "False alarms", "Bad days missed", "Rollbacks"], rows, arguments.write)
    print("The launched offer's share:", [round(run["launch_share"], 2) for run in ours["launch and retirement"]])


if __name__ == "__main__":
    main()
