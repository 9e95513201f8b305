"""Lines, tables and findings for the terminal, in which the user's text stays text."""

from collections import Counter
from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from crm_spark.estimation.rules import Rule
from crm_spark.findings import Finding

from .failure import escape_control_codes
from .tables import TextTable

SHOWN_OF_A_CHECK = 3
# For severities and verdicts.
COLOURS = {
    "error": "red",
    "reject": "red",
    "stop": "red",
    "warning": "yellow",
    "inconclusive": "yellow",
    "wait": "yellow",
    "promote": "green",
    "go": "green",
}


def _literal(text: str, style: str = "") -> Text:
    """Wrap text that may be the user's, so that no markup is read from it and no control code is passed on."""
    return Text(escape_control_codes(text), style=style)


def print_line(console: Console, text: str = "", style: str = "") -> None:
    """Print text as it is. On a terminal it breaks between words, and in a file not at all."""
    console.print(_literal(text, style), soft_wrap=not console.is_terminal)


def print_table(console: Console, table: TextTable) -> None:
    """Print a table between its title and its notes. A cell that is a severity or a verdict takes its colour."""
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for header in table.headers:
        grid.add_column(_literal(header), overflow="fold")
    for row in table.rows:
        grid.add_row(*(_literal(cell, COLOURS.get(cell, "")) for cell in row))
    print_heading(console, table.title)
    console.print(grid)
    if table.notes:
        print_line(console, " ".join(table.notes), "dim")


def print_heading(console: Console, title: str) -> None:
    """Print a blank line, and then a section's title."""
    print_line(console)
    print_line(console, title, "bold")


def show_findings(console: Console, findings: Iterable[Finding]) -> None:
    """Print each finding with its severity, and the name under which the docs list its check.

    A wide table may get one warning for each column, so only the first few of a name are printed, and every error.
    """
    counts = Counter[str]()
    for finding in findings:
        if finding.severity != "error":
            counts[finding.check] += 1
        if finding.severity == "error" or counts[finding.check] <= SHOWN_OF_A_CHECK:
            print_line(console, f"{finding.severity} ({finding.check}): {finding}", COLOURS.get(finding.severity, ""))
    for check, count in counts.items():
        if count > SHOWN_OF_A_CHECK:
            print_line(console, f"There are {count - SHOWN_OF_A_CHECK:,} more of {check}, which --json lists.", "dim")


def show_failed_rules(console: Console, rules: Iterable[Rule]) -> None:
    """Print each rule that failed. Those about the data come first, as the findings that they are."""
    failed = [rule for rule in rules if not rule.passed]
    show_findings(console, (rule for rule in failed if rule.limit is None))
    for rule in failed:
        if rule.limit is not None:
            print_line(console, str(rule), COLOURS[rule.on_failure])


def show_verdict(console: Console, verdict: str, meaning: str = "") -> None:
    """Print a verdict in its colour. What it means comes first, since "promote" alone sounds like a launch."""
    print_line(console, f"{meaning} Verdict: {verdict}.".lstrip(), f"bold {COLOURS[verdict]}")
