"""Failures whose message is meant for the user, each with its exit code."""

from collections.abc import Sequence

from crm_spark.findings import Finding, invalid


class CrmSparkError(Exception):
    exit_code = 1


class ConfigError(CrmSparkError):
    exit_code = 2


class InvalidDataError(CrmSparkError):
    exit_code = 3

    def __init__(self, findings: Sequence[Finding], rows: int | None = None, invalid_rows: int | None = None) -> None:
        super().__init__("\n".join(str(finding) for finding in findings if finding.severity == "error"))
        self.findings, self.rows, self.invalid_rows = list(findings), rows, invalid_rows

    @classmethod
    def of(cls, check: str, message: str, remedy: str) -> "InvalidDataError":
        return cls([invalid(check, message, remedy)])
