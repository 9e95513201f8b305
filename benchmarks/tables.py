"""Benchmark tables as Markdown, printed and optionally written into the docs."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"


def publish(name: str, headers: Sequence[str], rows: Iterable[Sequence[object]], write: bool) -> None:
    """`write` replaces the table that follows the line `<!-- table: NAME -->` in the docs."""
    lines = [headers, ["---"] * len(headers), *rows]
    table = "".join("| " + " | ".join(map(str, line)) + " |\n" for line in lines)
    print(f"{name}\n\n{table}", flush=True)
    if not write:
        return
    marked = re.compile(rf"(<!-- table: {re.escape(name)} -->\n)(?:\|.*\n)*")
    pages = [page for page in DOCS.glob("*.md") if marked.search(page.read_text(encoding="utf-8"))]
    if not pages:
        raise SystemExit(f"No page under docs/ has the line <!-- table: {name} -->.")
    for page in pages:
        page.write_text(marked.sub(lambda found: found[1] + table, page.read_text(encoding="utf-8")), encoding="utf-8")
