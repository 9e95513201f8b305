"""Progress on stderr: bars on a terminal, and plain lines in a scheduler's log."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn


@contextmanager
def progress_display() -> Iterator[Callable[[str, float | None], None]]:
    if not sys.stderr.isatty():
        yield _lines()
        return
    columns = SpinnerColumn(finished_text="✓"), TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()
    # A descriptor of its own, since stderr's is redirected while the JVM starts.
    with (
        os.fdopen(os.dup(sys.stderr.fileno()), "w") as stream,
        Progress(*columns, console=Console(file=stream)) as bars,
    ):

        def finish() -> None:
            if bars.tasks:
                bars.update(bars.tasks[-1].id, total=1, completed=1)

        def update(stage: str, share: float | None) -> None:
            if not bars.tasks or bars.tasks[-1].description != stage:
                finish()
                bars.add_task(stage, total=None)
            if share is not None:
                bars.update(bars.tasks[-1].id, total=1, completed=min(share, 0.99))

        yield update
        finish()


def _lines() -> Callable[[str, float | None], None]:
    started, last = time.monotonic(), None

    def update(stage: str, share: float | None) -> None:
        nonlocal last
        quarters = int(4 * (share or 0))
        if (stage, quarters) != last:
            last = stage, quarters
            done = f" {25 * quarters}%" if quarters else ""
            print(f"[{time.monotonic() - started:5.0f} s] {stage}{done}", file=sys.stderr, flush=True)

    return update
