"""A default `run` on a small campaign, as a whole process, beside the least that any Spark program takes."""

from functools import partial

from benchmarks.campaigns.worlds import campaign

from .evaluation import SUM
from .timing import Bench, Table, python


def beside_starting_spark(bench: Bench) -> Table:
    made, path = campaign("steps", bench.rows(60_000), 0, bench.folder), str(bench.folder / "log.parquet")
    made.log.rename_axis("id").reset_index().to_parquet(path)
    roles = {role: role for role in ("id", "action", "propensity", "reward")}
    logs = {"path": path, "features": list(made.others), **roles}
    seconds = bench.seconds(
        {
            "Starting Spark, and summing the file": partial(python, "-c", SUM, path),
            "`validate`": partial(bench.command, "validate", {"logs": logs}),
            "`run`, with defaults": partial(bench.command, "run", {"logs": logs}),
        }
    )
    floor = next(iter(seconds.values()))
    return [["Work", "Time", "Ratio"]] + [
        [name, f"{one:.0f} s", f"{one / floor:.1f}×"] for name, one in seconds.items()
    ]
