"""Findings in the terminal."""

from rich.console import Console

from crm_spark.findings import invalid, warning
from crm_spark.report.printing import show_findings


def test_a_warning_for_each_column_is_cut_short_and_no_error_is():
    console = Console(width=200)
    findings = [make("feature_missing", f"Column {number}.") for make in (warning, invalid) for number in range(10)]
    with console.capture() as capture:
        show_findings(console, findings)
    printed = capture.get()
    assert (printed.count("warning ("), printed.count("error (")) == (3, 10)
    assert "7 more of feature_missing" in printed
