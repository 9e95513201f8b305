"""Adding up a live log by arm and by day: the champion's rows, the holdout's, and each action's."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from pyspark.sql import Column
from pyspark.sql import functions as F

from crm_spark.estimation.days import WEEK_DAYS, date_of
from crm_spark.estimation.estimators import Estimate, t_quantile
from crm_spark.logs.daily_totals import day_column
from crm_spark.logs.log import Log
from crm_spark.policy.serving.arms import CHAMPION_ARM, HOLDOUT_ARM
from crm_spark.results import ActionStatus, DayStatus

from .holdout import ALL_DAYS, WINDOWS, ArmSums, HoldoutComparison

ARMS = (CHAMPION_ARM, HOLDOUT_ARM)
MOST_ACTIONS = 50


@dataclass(frozen=True)
class ChampionLine:
    """The versions of a registered model that one recipe's champions have been, and the column that names them."""

    column: str
    name: str
    runs: Sequence[Sequence[int]]  # the first and last of each unbroken run of numbers

    def arm_of_rows(self, log: Log) -> Column:
        """Return which of `ARMS` each row is in, or null for neither."""
        if not log.table.find(self.column):
            return F.lit(None).cast("string")
        uri = F.col(log.table.find(self.column) or "").cast("string")
        digits = F.regexp_extract(uri, rf"^models:/{re.escape(self.name)}/(\d{{1,9}})$", 1)
        number = F.when(digits != "", digits.cast("int"))
        is_champion = F.array_max(F.array(*(number.between(first, last) for first, last in self.runs)))
        return F.when(uri == HOLDOUT_ARM, HOLDOUT_ARM).when(is_champion, CHAMPION_ARM)


@dataclass(frozen=True)
class ArmTotals:
    """For each day and arm, the weight of its rows and then each outcome's total on [0, 1]. None is any other arm."""

    log: Log
    arm: Column
    by_day: dict[int, dict[str | None, list[float]]]

    @classmethod
    def of(cls, log: Log, line: ChampionLine | None) -> "ArmTotals":
        """Add up the log, without the rows whose outcomes are invalid."""
        for reward in log.rewards:
            log = log.where(reward.between(0, 1))
        arm = line.arm_of_rows(log) if line else F.lit(None).cast("string")
        weight = log.row_weight
        grouped = log.frame.groupBy(day_column().alias("day"), arm.alias("arm"))
        by_day = defaultdict[int, dict[str | None, list[float]]](dict)
        for day, name, *totals in grouped.agg(F.sum(weight), *(F.sum(weight * r) for r in log.rewards)).collect():
            if day is not None and totals[0]:
                by_day[day][name] = totals
        return cls(log, arm, dict(sorted(by_day.items())))

    def comparisons(self) -> list[HoldoutComparison]:
        """Return each outcome's comparison of the arms, or none if no day has both."""
        days = [day for day, arms in self.by_day.items() if set(ARMS) <= set(arms)]
        if not days:
            return []
        sums = self._unit_sums(days)
        comparisons = []
        for index, outcome in enumerate(self.log.outcomes):
            windows = {
                window: (sums[CHAMPION_ARM, window][index], sums[HOLDOUT_ARM, window][index])
                for window in (*WINDOWS, ALL_DAYS)
            }
            pairs = ([self.by_day[day][arm] for arm in ARMS] for day in days)
            lifts = tuple((one[1 + index] / one[0] - other[1 + index] / other[0], other[0]) for one, other in pairs)
            comparisons.append(HoldoutComparison(outcome, windows, lifts))
        return comparisons

    def _unit_sums(self, days: list[int]) -> dict[tuple[str, int], list[ArmSums]]:
        """Return each outcome's sums over units, for each arm and each window of the last of these days."""
        log = self.log
        day = day_column()
        windows = [F.when(day >= days[-window:][0], window) for window in (*WINDOWS, ALL_DAYS)]
        totals = {"n": log.row_weight} | {f"y{index}": log.row_weight * r for index, r in enumerate(log.rewards)}
        units = log.frame.where(day.isin(days) & self.arm.isNotNull()).select(
            self.arm.alias("arm"),
            F.explode(F.array_compact(F.array(*windows))).alias("window"),
            *log.roles_among("unit"),
            *(total.alias(name) for name, total in totals.items()),
        )
        if log.settings.unit:
            units = units.groupBy("arm", "window", "unit").agg(*(F.sum(name).alias(name) for name in totals))
        n, *outcomes = map(F.col, totals)
        sums = [F.array(F.count(n), F.sum(n), F.sum(y), F.sum(n * n), F.sum(n * y), F.sum(y * y)) for y in outcomes]
        rows = units.groupBy("arm", "window").agg(*sums).collect()
        return {(arm, window): [ArmSums(*each) for each in by_outcome] for arm, window, *by_outcome in rows}

    def day_status(self, day: int, is_healthy: bool, shares: dict[str, float]) -> DayStatus:
        """Return one day's figures, in the feedback's own units."""
        arms = self.by_day[day]
        outcome = self.log.outcomes[0]
        means = {arm: outcome.from_reward(totals[1] / totals[0]) for arm, totals in arms.items()}
        rows = sum(totals[0] for totals in arms.values())
        return DayStatus(
            date=date_of(day),
            rows=round(rows),
            is_healthy=is_healthy,
            reward=outcome.from_reward(sum(totals[1] for totals in arms.values()) / rows),
            champion_reward=means.get(CHAMPION_ARM),
            holdout_reward=means.get(HOLDOUT_ARM),
            shares=shares,
        )


def action_figures(
    log: Log, healthy_days: list[int], confidence: float
) -> tuple[dict[str, ActionStatus], dict[int, dict[str, float]]]:
    """Return how the commonest actions did on the last week of the healthy days, and each one's share of every day."""
    log = log.by_slot()
    if not log.actions.is_one_id or log.actions.has_density:
        return {}, {}
    rows = log.frame.select(day_column().alias("day"), "action", log.rewards[0].alias("r"), log.row_weight.alias("w"))
    rows = rows.where(F.col("r").between(0, 1)).dropna()
    commonest = rows.groupBy("action").count().orderBy(F.desc("count"), "action").take(MOST_ACTIONS)
    r, w = F.col("r"), F.col("w")
    listed = F.when(F.col("action").isin([row.action for row in commonest]), F.col("action")).alias("listed")
    sums = [F.count(r), F.sum(w), F.sum(w * r), F.sum(w * w), F.sum(w * w * r), F.sum(w * w * r * r)]
    cells = rows.groupBy("day", listed).agg(*sums).orderBy("day", "listed").collect()

    day_rows = defaultdict[int, float](float)
    for day, _, _, weight, *_ in cells:
        day_rows[day] += weight
    week = healthy_days[-WEEK_DAYS:]
    shares = defaultdict[int, dict[str, float]](dict)
    weekly = defaultdict[str, list[list[float]]](list)
    for day, action, *totals in cells:
        if action is not None:
            shares[day][action] = totals[1] / day_rows[day]
            weekly[action] += [totals] * (day in week)
    week_rows = sum(day_rows[day] for day in week)
    by_action = {action: ArmSums(*map(sum, zip(*days, strict=True))) for action, days in weekly.items() if days}
    statuses = {
        action: ActionStatus(share=totals.n / week_rows, reward=_mean_feedback(log, totals, confidence))
        for action, totals in sorted(by_action.items(), key=lambda item: -item[1].n)
    }
    return statuses, shares


def _mean_feedback(log: Log, sums: ArmSums, confidence: float) -> Estimate:
    outcome = log.outcomes[0]
    value = outcome.from_reward(sums.mean)
    stderr = outcome.span * sums.variance**0.5
    margin = stderr * t_quantile((1 + confidence) / 2, round(sums.units))
    return Estimate(value=value, stderr=stderr, variance=stderr**2, low=value - margin, high=value + margin)
