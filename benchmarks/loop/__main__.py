"""The share of the attainable gain that the nightly loop takes in eight weeks, from no log.

python -m benchmarks.loop [--seeds 5] [--vw-seeds 1] [--resume FILE] [--write]

Vowpal Wabbit's setting is the best of several in the shop with all changes, on a seed that is not reported.
"""

import argparse
from functools import partial
from typing import Any

import numpy as np

from ..finished import Finished
from ..tables import publish
from .product import ProductLoop
from .vowpal import VW_SETTINGS, vowpal_share
from .worlds import WORLDS, ShopDays

TUNING_SEED = 101


def run_product(name: str, seed: int) -> dict[str, Any]:
    """Return the figures of the product's loop in one shop."""
    outcome = ProductLoop(ShopDays(WORLDS[name], seed), seed).run()
    return vars(outcome) | {"takings": outcome.takings.share}


def run_vowpal(name: str, settings: str, seed: int) -> float:
    """Return Vowpal Wabbit's share in one shop."""
    return vowpal_share(ShopDays(WORLDS[name], seed), settings, seed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--vw-seeds", type=int, default=1)
    Finished.add_flag(parser)
    parser.add_argument("--write", action="store_true", help="update the table in the docs")
    arguments = parser.parse_args()
    finished = Finished(arguments.resume)

    def vowpal(name: str, settings: str, seed: int) -> float:
        return float(finished.result(f"vw {name} {settings} {seed}", partial(run_vowpal, name, settings, seed)))

    ours = {
        name: [finished.result(f"{name} {seed}", partial(run_product, name, seed)) for seed in range(arguments.seeds)]
        for name in WORLDS
    }
    best = max(VW_SETTINGS, key=lambda settings: vowpal("all changes", settings, TUNING_SEED))
    rows = []
    for name, runs in ours.items():
        shares = [run["takings"] for run in runs]
        theirs = np.mean([vowpal(name, best, seed) for seed in range(arguments.vw_seeds)])
        beside = np.mean(shares[: arguments.vw_seeds])
        nights = [run["promoted_on"] for run in runs]
        counts = (sum(run[key] for run in runs) for key in ("alarms", "rollbacks"))
        figures = (f"{np.mean(shares):.2f}", f"{min(shares):.2f}", f"{beside:.2f} : {theirs:.2f}")
        rows.append([name, *figures, f"{min(nights)} to {max(nights)}", *counts])
    headers = ["Shop", "**Share**", "Worst seed", "Ours : VW's", "Day of the promotion", "Alarms", "Rollbacks"]
    publish("loop", headers, rows, arguments.write)
    print("Vowpal Wabbit's best setting:", best)
    print("The launched offer's share:", [round(run["launch_share"], 2) for run in ours["launch and retirement"]])


if __name__ == "__main__":
    main()
