"""Time and memory as the log grows, with the memory that Spark may use held fixed."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from .logs import write_campaign, write_featured, write_pages, write_prices, write_requests, write_scored
from .timing import Bench, Table

# The heap is touched at once, so that the peak shows what grows with the rows and not when Java collects.
HEAP = {"spark.driver.memory": "1g", "spark.driver.extraJavaOptions": "-Xms1g -XX:+AlwaysPreTouch"}
SMALL_SWEEP = {"policy": {"hidden": [32]}, "train": {"epochs": 1, "batch_size": 4096, "workers": 2}}
# Each has its command, the smaller log's rows, and what writes a log and returns its config.
GROWING: dict[str, tuple[str, int, Callable[[Path, int], dict[str, Any]]]] = {
    "`evaluate`": ("evaluate", 10_000_000, write_scored),
    "`run`": ("run", 1_000_000, lambda folder, rows: {"logs": write_featured(folder, rows, 8)} | SMALL_SWEEP),
    "`run`, a campaign": ("run", 300_000, lambda folder, rows: {"logs": write_campaign(folder, rows)}),
    "`run`, pages": ("run", 50_000, lambda folder, rows: {"logs": write_pages(folder, rows)}),
    "`run`, prices": ("run", 100_000, lambda folder, rows: {"logs": write_prices(folder, rows)}),
    "`run`, candidates": ("run", 100_000, lambda folder, rows: {"logs": write_requests(folder, rows)}),
}


def tenfold(bench: Bench) -> Table:
    table = [["Command", "Rows", "Time", "Ratio", "Private memory", "Ratio"]]
    for index, (name, (step, count_at_full_scale, write)) in enumerate(GROWING.items()):
        fewer = bench.rows(count_at_full_scale)
        work = {
            f"{rows:,}": partial(bench.command, step, write(bench.folder / f"{index}-{rows}", rows) | {"spark": HEAP})
            for rows in (fewer, 10 * fewer)
        }
        used = bench.usage(work)
        base = used[f"{fewer:,}"]
        for count, one in used.items():
            time = [f"{one.seconds:.0f} s", f"{one.seconds / base.seconds:.1f}×"]
            memory = [f"{one.private_bytes / 1e9:.2f} GB", f"{one.private_bytes / base.private_bytes:.2f}×"]
            table.append([name, count, *time, *memory])
    return table


def beyond_memory(bench: Bench) -> Table:
    """One run, since it is the memory that counts."""
    rows, folder = bench.rows(8_000_000), bench.folder / "log"
    config = {"logs": write_featured(folder, rows, 256), "spark": HEAP} | SMALL_SWEEP
    size, used = sum(file.stat().st_size for file in folder.iterdir()), bench.command("train", config)
    figures = [f"{size / 1e9:.1f} GB", f"{used.private_bytes / 1e9:.2f} GB", f"{size / used.private_bytes:.1f}×"]
    return [["Rows", "Table", "Private memory", "Ratio", "Time"], [f"{rows:,}", *figures, f"{used.seconds:.0f} s"]]
