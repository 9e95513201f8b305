"""The check for features that the action has moved, and that therefore came after it.

What was known before the decision cannot change how often an action is drawn, beyond what the propensity says. So the
propensity audit must also hold among the rows that have any one level of a feature.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import IntegralType

from crm_spark.estimation.propensity_audit import overrepresented_actions
from crm_spark.findings import Finding, warning

from ..log import Log
from ..values import shape_of
from .audit_sums import audit_totals

# Rows × features. A larger log is sampled.
MOST_CELLS = 2_000_000
# Text is hashed into this many levels.
TEXT_LEVELS = 16
# Under one hash, a column's only two words would share their level one time in 16.
TEXT_HASHES = 3
# Features × actions. It bounds what the driver receives.
MOST_TESTS = 5000


def moved_features(
    log: Log, features: Sequence[str], rows: int, actions: int, measures: Mapping[str, Any]
) -> list[str]:
    """Return the features within whose levels the actions are drawn otherwise than the propensities say.

    `actions` is the number of tests in the log's own audit, and `measures` holds the values of `leak_measures`.
    """
    scalars = {
        index: name for index, name in enumerate(features) if shape_of(log.table.type_of(name)) in ("number", "text")
    }
    if not scalars or len(scalars) * actions > MOST_TESTS:
        return []
    exploded = replace(log, frame=_sample_by_level(log, scalars, rows, measures))
    by_label = audit_totals(exploded, F.col("level"), len(scalars) * TEXT_HASHES * (TEXT_LEVELS + 1))
    failed = [label for label, totals in by_label.items() if overrepresented_actions(totals, len(by_label) * actions)]
    return sorted({features[int(label.split()[0])] for label in failed})


def _sample_by_level(log: Log, scalars: Mapping[int, str], rows: int, measures: Mapping[str, Any]) -> DataFrame:
    """Return a sample of the rows, each repeated with a `level` for every way to cut these features, given by index.

    A level is the feature's index, the number of the cut, and unless the value is null its part, with spaces between.
    """
    labels = []
    for index, name in scalars.items():
        for number, level in enumerate(_levels(log, name, measures.get(f"mean{index}"))):
            labels.append(F.concat_ws(" ", F.lit(f"{index} {number}"), level))

    sample = log.frame
    if rows * len(scalars) > MOST_CELLS:
        sample = sample.sample(fraction=MOST_CELLS / rows / len(scalars), seed=0)
    if log.settings.unit:  # now, while each is one row, and not once for every feature
        sample = sample.repartition("unit")
    return sample.withColumn("level", F.explode(F.array(*labels)))


def _levels(log: Log, name: str, mean: float | None) -> list[Column]:
    """Return ways to cut a feature into a few levels: text by hashes, and a number into 0, low and high.

    A whole number may name something, such as a year or a shop, so it is also cut by its remainder.
    """
    column = log.table.column(name)
    kind = log.table.type_of(name)
    if shape_of(kind) == "text":
        hashes = (F.pmod(F.xxhash64(column, F.lit(salt)), F.lit(TEXT_LEVELS)) for salt in range(TEXT_HASHES))
        return [F.when(column.isNotNull(), level) for level in hashes]
    value = column.cast("double")
    rounded_mean = float(f"{mean or 0:.6g}")
    by_size = F.when(value == 0, 0).when(value <= rounded_mean, 1).when(~F.isnan(value) & value.isNotNull(), 2)
    return [by_size, F.pmod(column, F.lit(TEXT_LEVELS))] if isinstance(kind, IntegralType) else [by_size]


def after_action_findings(moved: Sequence[str], cure: str) -> list[Finding]:
    """Return the finding on these features, if there are any. `cure` says how to stop reading them."""
    if not moved:
        return []
    message = (
        f"The actions differ in {', '.join(map(repr, moved[:10]))} by more than the propensities allow, which nothing "
        "that was known before the decision can cause."
    )
    remedy = (
        f"{cure} If the logger read it, the propensities must show that, as `by_stratum` does. The gate promotes "
        "nothing on this log."
    )
    return [warning("feature_after_action", message, remedy, len(moved))]
