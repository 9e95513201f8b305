"""Whole processes on small logs, where a user waits at the terminal."""

import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path

from .evaluation import SUM
from .logs import write_campaign
from .timing import Bench, Table, python

FIRST_RELEASE = "5a9bd4f"


def beside_starting_spark(bench: Bench) -> Table:
    logs = write_campaign(bench.folder / "log", bench.rows(60_000))
    seconds = bench.seconds(
        {
            "Starting Spark, and summing the file": partial(python, "-c", SUM, logs["path"]),
            "`validate`": partial(bench.command, "validate", {"logs": logs}),
            "`run`, with defaults": partial(bench.command, "run", {"logs": logs}),
        }
    )
    floor = next(iter(seconds.values()))
    return [["Work", "Time", "Ratio"]] + [
        [name, f"{one:.0f} s", f"{one / floor:.1f}×"] for name, one in seconds.items()
    ]


def demo_beside_the_first_release(bench: Bench) -> Table:
    """It needs the git history. A process takes the package from the folder that it starts in."""
    subprocess.run(["git", "archive", "--output", archive := bench.folder / "first.tar", FIRST_RELEASE], check=True)
    shutil.unpack_archive(archive, first := bench.folder / "first")

    def demo(folder: Path | None) -> None:
        python("-m", "crm_spark", "demo", "--output", tempfile.mkdtemp(dir=bench.folder), folder=folder)

    before, now = bench.seconds({"before": partial(demo, first), "now": partial(demo, None)}).values()
    rows = {"Release 0.1.0": before, "Today": now}
    return [["`demo`", "Time", "Ratio"]] + [
        [name, f"{one:.0f} s", f"{one / before:.2f}×"] for name, one in rows.items()
    ]
