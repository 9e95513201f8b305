"""Events from the blocks that Spark cuts a file into.

An event of several lines may span blocks, and no block knows its first line's number. So each block gives the
events inside it, and one `edge`: its line count, and the lines before its first blank line and after its last.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from crm_spark import limits

from .events import OF_SEVERAL_LINES, parse
from .syntax import Event

Line = tuple[str, int, str]  # file, the block's first byte, text

# Past this an event is refused anyway, so a file without blank lines cannot fill the memory.
MOST_LINES = limits.CANDIDATES_PER_ROW + limits.SLOTS + 2


def read_blocks(kind: str, lines: Iterable[Line]) -> Iterator[Event]:
    """Lines are numbered from 1 within their block."""
    for (file, block), numbered in groupby(lines, key=lambda line: line[:2]):
        place, count, start = {"file": file, "block": block}, 0, 1
        head: list[str] | None = None
        pending: list[str] = []
        for count, (*_, text) in enumerate(numbered, start=1):
            text = text.removeprefix("\ufeff")
            if kind not in OF_SEVERAL_LINES:
                if text.strip():
                    yield parse(kind, [text], count) | place
            elif text.strip():
                if len(pending) < MOST_LINES:
                    pending.append(text)
            else:
                if head is None:
                    head = pending
                elif pending:
                    yield _parse_event(kind, pending, start) | place
                pending, start = [], count + 1
        yield place | {"edge": {"lines": count, "head": head, "tail": pending, "tail_line": start}}


def join_edges(edges: Iterable[dict[str, Any]], kind: str = "vw_adf") -> Iterator[Event]:
    """The events that touch a block's ends, from edges sorted by file and block. Lines count from the file's start."""
    for file, blocks in groupby(edges, key=lambda row: row["file"]):
        before, start = 0, 1
        pending: list[str] = []
        for edge in (row["edge"] for row in blocks):
            if edge["head"] is not None:
                if pending or edge["head"]:
                    yield _parse_event(kind, [*pending, *edge["head"]], start) | {"file": file}
                pending, start = [], before + edge["tail_line"]
            pending, before = [*pending, *edge["tail"]][:MOST_LINES], before + edge["lines"]
        if pending:
            yield _parse_event(kind, pending, start) | {"file": file}


def _parse_event(kind: str, lines: list[str], first_line: int) -> Event:
    event = parse(kind, lines[:MOST_LINES], first_line)
    if len(lines) >= MOST_LINES and "skipped" in event:  # its label may be among the lines that were cut
        return {
            "problem": f"more than {limits.CANDIDATES_PER_ROW:,} candidates, which is the limit",
            "line": first_line,
        }
    return event
