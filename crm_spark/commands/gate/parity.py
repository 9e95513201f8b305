"""Whether the model that a user loads gives the probabilities that Spark judges."""

import json
from collections.abc import Callable
from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.sql import Column
from pyspark.sql import functions as F

from crm_spark.cluster.arrow import collect_table
from crm_spark.cluster.sampling import decide
from crm_spark.findings import Finding, invalid
from crm_spark.logs.encoding import row_order
from crm_spark.logs.roles import Log
from crm_spark.policy.policy import Policy
from crm_spark.stages.measure import model_inputs

SAMPLE_ROWS = 200
# These are sent one at a time, since a model answers a lone row by other code.
LONE_ROWS = 10
TOLERANCE = 1e-6
ROUTES: dict[str, Callable[[pa.Table], pd.DataFrame]] = {
    "pandas": lambda rows: rows.to_pandas(integer_object_nulls=True),
    "JSON": lambda rows: pd.DataFrame(json.loads(json.dumps(rows.to_pylist(), default=_for_json)), dtype=object),
}


def _for_json(value: date | Decimal) -> str | float:
    return value.isoformat() if isinstance(value, date) else float(value)


def _flat(values: pa.Array) -> np.ndarray:
    return _flat(values.flatten()) if values.type.num_fields else np.asarray(values)


def serving_findings(log: Log, policy: Policy, predict: Callable[[pd.DataFrame], pd.DataFrame]) -> list[Finding]:
    if not (inputs := model_inputs(log, [policy])):
        return []

    def as_in_the_source(alias: str) -> Column:
        column = F.col(alias)
        return F.map_from_arrays(column["names"], column["values"]).alias(alias) if alias in log.table.maps else column

    sample = log.frame.orderBy(row_order(log)).select(*inputs.values()).limit(SAMPLE_ROWS)
    decided = decide(sample, [policy], inputs, None, listed=True)
    rows = collect_table(decided.select(*map(as_in_the_source, inputs.values()), "probabilities"))
    judged, rows = _flat(rows["probabilities"].combine_chunks()), rows.drop_columns("probabilities")
    findings = []
    for route, as_frame in ROUTES.items():
        try:
            frame = as_frame(rows.rename_columns(list(inputs)))
            parts = [*(frame[at : at + 1] for at in range(LONE_ROWS)), frame[LONE_ROWS:]]
            served = [row for part in parts if len(part) for row in predict(part)["probabilities"]]
            gap = np.abs(_flat(pa.array(served)) - judged).max()
            problem = None if gap <= TOLERANCE else f"its probabilities differ from those judged by up to {gap:.3g}."
        except Exception as error:  # the model's own code runs here, and may raise anything
            problem = f"it fails: {str(error)[:300]}"
        if problem:
            remedy = "It would not act as it is judged. Train it again with this release."
            findings.append(invalid("serving_mismatch", f"Given rows of the log through {route}, {problem}", remedy))
    return findings
