"""A fingerprint of a log's rows, by which stored work is found again. It is taken in validation's scan."""

from collections.abc import Mapping, Sequence
from typing import Any

from pyspark.sql import Column
from pyspark.sql import functions as F

from crm_spark.config.stages import digest

from ..log import Log
from ..values import null_safe_hash
from .items import item_fingerprint


def fingerprint_measures(log: Log, features: Sequence[str], gate_columns: Sequence[str]) -> dict[str, Column]:
    """Return aggregates of the rows' hashes, which depend on neither their order nor their partitioning.

    "sum" and "xor" cover what training reads. "gate" also covers the guardrails and `gate_columns`.
    """
    complete = {log.table.alias(name) for name in features if log.is_complete(name)}

    def hash_of(alias: str) -> Column:
        return null_safe_hash(F.col(alias), log.frame.schema[alias].dataType, alias in complete)

    roles = [*log.roles_among("id", "unit", "time", "weight"), "action", "log_propensity", "outcome0"]
    if "place" in log.frame.columns:
        roles.append("place")
    if "row_cost" in log.frame.columns:
        roles.append("row_cost")
    training_hashes = [hash_of(log.table.alias(name)) for name in _training_columns(log, features)]
    training_row = F.xxhash64(*roles, *training_hashes)  # valid roles hold no null

    guardrails = [f"outcome{index}" for index in range(1, len(log.outcomes))]
    gate_hashes = [hash_of(alias) for alias in (*guardrails, *map(log.table.alias, gate_columns))]
    gate_row = F.xxhash64(training_row, *gate_hashes)
    return {
        # The sum tells repeated rows apart, which the exclusive or cancels.
        "sum": F.sum(F.pmod(training_row, F.lit(1 << 24))),
        "gate": F.sum(F.pmod(gate_row, F.lit(1 << 24))),
        "xor": F.bit_xor(training_row),
    }


def training_fingerprint(log: Log, features: Sequence[str], rows: int, measures: Mapping[str, Any]) -> str:
    """Return a text that changes with the values, names or types of what training reads, the item table included.

    `measures` holds the values of `fingerprint_measures`.
    """
    names = (*_training_columns(log, features), log.settings.action.column)
    types = [(log.table.spelling(name), log.table.type_of(name).simpleString()) for name in names]
    fingerprint = f"{rows}-{measures['xor'] % (1 << 64):016x}-{measures['sum']:x}-{digest(types)[:8]}"
    if log.items is not None:
        fingerprint += f"-{item_fingerprint(log)}"
    return fingerprint


def _training_columns(log: Log, features: Sequence[str]) -> list[str]:
    """Return the user's columns that training reads, beyond those that the canonical columns stand for."""
    settings = log.settings
    names = list(features)
    if settings.action.offered:
        names.append(settings.action.offered)
    names += log.actions.extra_columns()
    if settings.balanced and settings.logger:
        names += [settings.logger, *settings.loggers.values()]
    return names
