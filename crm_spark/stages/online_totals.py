"""Adding up an online test's log by unit and by day, with the reward model's predictions where they can be had."""

from dataclasses import replace
from typing import TYPE_CHECKING

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from crm_spark.errors import ConfigError, InvalidDataError
from crm_spark.estimation.days import DAY_SECONDS
from crm_spark.estimation.online_lifts import OnlineTotals, ReadoutDesign, online_terms
from crm_spark.logs.log import Log
from crm_spark.policy.serving.arms import CHALLENGER_ARM

from .job import Job
from .measure import model_inputs, require_inputs

if TYPE_CHECKING:
    from crm_spark.tracking.model import Model

PREDICTION = "expected0"


def log_day() -> Column:
    """Return each row's day in UTC, counted from 1970."""
    return F.floor(F.col("time") / DAY_SECONDS)


def with_predictions(job: Job, log: Log, arm: str, challenger: "Model") -> Log | None:
    """Return the log with the reward that the challenger's model expects of its own policy in each row, in either arm.

    Only the columns that `online_totals` reads are kept. Return None if that model cannot predict on this log: on a
    page, it would predict one slot, and without times, no row of a unit is known to come before its arm could act.
    """
    from crm_spark.policy.storage import to_files
    from crm_spark.spark.scoring import Scoring, score

    reward_model = challenger.reward_model
    is_of_pages = "slot" in log.by_slot().frame.columns
    lacks_order = log.settings.unit and not log.settings.time
    if reward_model is None or challenger.training.outcome != log.outcomes[0] or is_of_pages or lacks_order:
        return None
    policies = [challenger.policy, reward_model]
    try:
        for policy in policies:
            require_inputs(log, policy, "the challenger")
    except (ConfigError, InvalidDataError):
        return None
    job.require_package_on_executors()
    scoring = Scoring({0: to_files(challenger.policy)}, model_inputs(log, policies), [to_files(reward_model)])
    outcomes = [f"outcome{index}" for index in range(len(log.outcomes))]
    return replace(
        log, frame=score(log.frame, scoring, [*log.roles_among("unit", "time"), log.table.alias(arm), *outcomes])
    )


def online_totals(log: Log, arm: str, design: ReadoutDesign) -> OnlineTotals:
    """Return the sums that a readout needs, from one query. `arm` names the log's column of arms.

    The sum "mixed" counts the units that have rows in both arms, and "unordered" those whose first row cannot be told.
    """
    names = [f"outcome{index}" for index in range(len(design.outcomes))]
    prediction = F.lit(design.baselines[0])
    if design.has_predictions:
        prediction = F.greatest(F.lit(0.0), F.least(F.lit(1.0), F.nanvl(F.col(PREDICTION), prediction)))
    time = F.col("time") if log.settings.time else F.lit(0.0)
    cells = log.frame.select(
        *log.roles_among("unit"),
        *names,
        time.alias("time"),
        (log.table.column(arm).cast("string") == CHALLENGER_ARM).cast("double").alias("treated"),
        prediction.alias("q"),
    ).withColumn("day", log_day())
    if log.settings.unit:
        cells = _by_unit_and_day(cells, names)
    else:
        cells = cells.withColumns({"rows": F.lit(1.0), "unit_rows": F.lit(1.0)})

    totals = [F.col(name) for name in names]
    if design.is_capped:
        # Each of a unit's days gives up the same share of its total, so that the days still add up.
        cap = max(-design.outcomes[0].low, design.outcomes[0].high)
        totals[0] = totals[0] * cap / F.greatest(F.abs("unit_total"), F.lit(cap))
    treated = F.col("treated")
    terms, wealths = online_terms(F, design, treated, totals, F.col("rows"), F.col("unit_rows"), F.col("q"))
    if log.settings.unit:
        wealths |= {"mixed": F.ceil(treated) - F.floor(treated), "unordered": F.col("is_unordered").cast("double")}
        wealths = {name: F.when(F.col("day").isNull(), term).otherwise(0.0) for name, term in wealths.items()}
    terms |= wealths
    by_day = cells.groupBy("day").agg(*(F.sum(term).alias(name) for name, term in terms.items())).orderBy("day")
    sums = {row["day"]: row.asDict() for row in by_day.collect()}
    whole = sums.pop(None, None) or {name: sum(day[name] for day in sums.values()) for name in terms}
    return OnlineTotals(whole, list(sums.values()))


def _by_unit_and_day(rows: DataFrame, outcomes: list[str]) -> DataFrame:
    """Return each unit's totals on each of its days, and on all of them where `day` is null.

    A unit's prediction is that of its first row, since its later features may depend on what its arm showed it.
    """
    cells = rows.withColumn("day", F.explode(F.array("day", F.lit(None)))).groupBy("unit", "day")
    totals = cells.agg(
        *(F.sum(name).alias(name) for name in outcomes),
        F.count("treated").cast("double").alias("rows"),
        F.avg("treated").alias("treated"),
        F.min(F.struct("time", "q"))["q"].alias("q"),
        (-F.min(F.struct("time", (-F.col("q")).alias("q")))["q"]).alias("highest_q"),
    )

    def of_whole_unit(name: str) -> Column:
        return F.max(F.when(F.col("day").isNull(), F.col(name))).over(Window.partitionBy("unit"))

    totals = totals.withColumn("is_unordered", F.col("highest_q") - F.col("q") > 1e-9)
    whole = {"unit_rows": "rows", "unit_total": "outcome0", "treated": "treated", "q": "q"}
    return totals.withColumns({name: of_whole_unit(source) for name, source in whole.items()})
