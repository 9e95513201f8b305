"""Speed and scale, as medians of side-by-side runs.

python -m benchmarks.speed [--only evaluate sweep ...] [--repeats 3] [--scale 1] [--write]
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.tables import publish

from . import decisions, evaluation, latency, race, scaling, scoring, small, sweep
from .timing import Bench

PARTS = {
    "evaluate": evaluation.beside_spark_and_peers,
    "small": small.beside_starting_spark,
    "sweep": sweep.on_one_core,
    "workers": sweep.on_two_workers,
    "scoring": scoring.beside_bare_passes,
    "race": race.against_vowpal_wabbit,
    "scaling": scaling.tenfold,
    "memory": scaling.beyond_memory,
    "latency": latency.one_decision,
    "decisions": decisions.by_kind_of_action,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every row count")
    parser.add_argument("--write", action="store_true", help="update the tables in the docs")
    arguments = parser.parse_args()
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as folder:
            headers, *rows = PARTS[name](Bench(Path(folder), arguments.repeats, arguments.scale))
        publish(name, headers, rows, arguments.write)


if __name__ == "__main__":
    main()
