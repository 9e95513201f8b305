"""Lines, tables and findings for the terminal, in which the user's text stays text."""

from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from crm_spark.estimation.rules import Rule
from crm_spark.findings import Finding

from .failure import escape_control_codes
from .tables import TextTable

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
    """Print each finding with its severity, and the name under which the docs list its check."""
    for finding in findings:
        print_line(console, f"{finding.severity} ({finding.check}): {finding}", COLOURS.get(finding.severity, ""))


def show_failed_rules(console: Console, rules: Iterable[Rule]) -> None:
    """Print each rule that failed. One about the data is printed as the finding that it is."""
    for rule in rules:
        if rule.limit is None and not rule.passed:
            show_findings(console, [rule])
        elif not rule.passed:
            print_line(console, str(rule), COLOURS[rule.on_failure])


def show_verdict(console: Console, verdict: str, meaning: str = "") -> None:
    """Print a verdict in its colour. What it means comes first, since "promote" alone sounds like a launch."""
    print_line(console, f"{meaning} Verdict: {verdict}.".lstrip(), f"bold {COLOURS[verdict]}")
