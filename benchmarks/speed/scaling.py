"""Time and memory as the log grows, with the memory that Spark may use held fixed."""

from functools import partial

from .logs import write_featured, write_scored
from .timing import Bench, Table

# The heap is touched at once, so that the peak shows what grows with the rows and not when Java collects.
HEAP = {"spark.driver.memory": "1g", "spark.driver.extraJavaOptions": "-Xms1g -XX:+AlwaysPreTouch"}
SMALL_SWEEP = {"policy": {"hidden": [32]}, "train": {"epochs": 1, "batch_size": 4096, "workers": 2}}


def tenfold(bench: Bench) -> Table:
    table = [["Command", "Rows", "Time", "Ratio", "Private memory", "Ratio"]]
    for step, fewer in (("evaluate", bench.rows(10_000_000)), ("run", bench.rows(1_000_000))):
        work = {}
        for rows in (fewer, 10 * fewer):
            folder = bench.folder / f"{step}{rows}"
            is_scored = step == "evaluate"
            config = (
                write_scored(folder, rows) if is_scored else {"logs": write_featured(folder, rows, 8)} | SMALL_SWEEP
            )
            work[f"{rows:,}"] = partial(bench.command, step, config | {"spark": HEAP})
        used = bench.usage(work)
        base = used[f"{fewer:,}"]
        for count, one in used.items():
            time = [f"{one.seconds:.0f} s", f"{one.seconds / base.seconds:.1f}×"]
            memory = [f"{one.private_bytes / 1e9:.2f} GB", f"{one.private_bytes / base.private_bytes:.2f}×"]
            table.append([f"`{step}`", count, *time, *memory])
    return table


def beyond_memory(bench: Bench) -> Table:
    """One run, since it is the memory that counts."""
    rows, folder = bench.rows(8_000_000), bench.folder / "log"
    config = {"logs": write_featured(folder, rows, 256), "spark": HEAP} | SMALL_SWEEP
    size, used = sum(file.stat().st_size for file in folder.iterdir()), bench.command("train", config)
    figures = [f"{size / 1e9:.1f} GB", f"{used.private_bytes / 1e9:.2f} GB", f"{size / used.private_bytes:.1f}×"]
    return [["Rows", "Table", "Private memory", "Ratio", "Time"], [f"{rows:,}", *figures, f"{used.seconds:.0f} s"]]
