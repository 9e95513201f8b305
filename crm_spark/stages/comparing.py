"""A sweep's statistics on each fold. Where rows are independent, the task that scores them also adds them up."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark import TaskContext
from pyspark.sql import functions as F

from crm_spark.cluster.arrow import map_in_arrow
from crm_spark.cluster.probabilities import Scoring, scored
from crm_spark.errors import CrmSparkError
from crm_spark.estimation.in_memory import statistics_of
from crm_spark.estimation.plan import Plan
from crm_spark.estimation.rows import Array, Rows
from crm_spark.estimation.statistics import Cell, Statistics, merge
from crm_spark.estimation.terms import MAX_WEIGHT
from crm_spark.logs.roles import Log
from crm_spark.policy.policy import Policy
from crm_spark.policy.storage import to_files

from .measure import logged_inputs, measure

# Fewer rows at a time would spend their time on NumPy's calls, and more would leave the cache.
SUMMED_ROWS = 30_000


def measure_sweep(
    log: Log, policies: Mapping[str, Policy], plan: Plan, greedy: Policy | None, reward_model: Policy | None
) -> list[Cell]:
    """One cell per policy, fold and partition. `greedy` is the policy to beat, if there is a reward model."""
    targets, reward_models = dict(policies), [reward_model] if reward_model else []
    targets |= {"greedy": greedy} if greedy and reward_model else {}
    rows = log.for_weights()
    if rows.settings.unit or "place_on_page" in rows.frame.columns:  # only Spark can bring a unit's rows together
        return measure(
            log,
            targets,
            dict.fromkeys(policies, plan),
            greedy="greedy" if reward_model else None,
            reward_models=reward_models,
            group=F.col("fold"),
            double_precision=False,
        )
    scoring = Scoring(
        dict(enumerate(map(to_files, targets.values()))),
        logged_inputs(rows, [*targets.values(), *reward_models]),
        list(map(to_files, reward_models)),
        double_precision=False,
    )
    logged = {"reward": rows.rewards[0], "log_propensity": F.col("log_propensity")}
    logged |= {"weight": F.col("weight")} if rows.settings.weight else {}
    frame = rows.frame.select(
        "fold", *dict.fromkeys(scoring.read), *(column.alias(name) for name, column in logged.items())
    )
    task = _Task(scoring, plan, tuple(policies), tuple(logged))
    schema = "policy string, fold string, part long, statistics string"
    found = sorted(map_in_arrow(frame, lambda batches: task(batches), schema).collect())
    if broken := [row.policy for row in found if row.statistics is None]:
        raise CrmSparkError(f"The statistics of {broken[0]!r} are not finite. Did the log change after validation?")
    return [Cell(row.policy, row.fold, row.part, None, Statistics.model_validate_json(row.statistics)) for row in found]


@dataclass(frozen=True)
class _Task:
    scoring: Scoring  # of the policies, and then of the greedy one
    plan: Plan
    policies: tuple[str, ...]
    logged: tuple[str, ...]

    def __call__(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        totals = defaultdict[tuple[str, str], Statistics](Statistics)
        for fold, columns in self._by_fold(batches):
            for index, name in enumerate(self.policies):
                more = statistics_of(self.plan, self._rows(columns, index))
                totals[name, fold] = merge([totals[name, fold], more])
        context = TaskContext.get()
        assert context is not None
        for (name, fold), total in totals.items():
            is_finite = all(map(math.isfinite, [*total.means.values(), *total.comoments.values()]))
            texts = pa.array([total.model_dump_json() if is_finite else None], pa.string())
            yield pa.record_batch(
                [[name], [fold], [context.partitionId()], texts], ["policy", "fold", "part", "statistics"]
            )

    def _by_fold(self, batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[str, dict[str, Array]]]:
        waiting = defaultdict[str, list[Array]](list)
        names = [*self.logged, *self.scoring.added]
        for batch, scores in scored(batches, self.scoring):
            columns = [batch[name].to_numpy(zero_copy_only=False) for name in self.logged]
            table = np.array([*columns, *(scores[name].numpy() for name in self.scoring.added)], float)
            for fold in pc.unique(batch["fold"]).to_pylist():
                waiting[fold].append(table.compress(np.asarray(pc.equal(batch["fold"], fold)), axis=1))
                if sum(part.shape[1] for part in waiting[fold]) >= SUMMED_ROWS:
                    yield fold, dict(zip(names, np.hstack(waiting.pop(fold)), strict=True))
        yield from ((fold, dict(zip(names, np.hstack(parts), strict=True))) for fold, parts in waiting.items())

    def _rows(self, columns: Mapping[str, Array], index: int) -> Rows:
        def ratio(index: int) -> Array:
            logarithm = columns[f"log_probability{index}"] - columns["log_propensity"]
            return np.exp(np.minimum(logarithm, math.log(MAX_WEIGHT)))

        greedy = len(self.policies)
        return Rows(
            ratio=ratio(index),
            rewards=(columns["reward"],),
            weight=columns.get("weight"),
            expected_reward=columns.get(f"expected{index}"),
            logged_reward=columns.get("logged_reward"),
            greedy_ratio=ratio(greedy) if greedy in self.scoring.targets else None,
            greedy_expected_reward=columns.get(f"expected{greedy}"),
        )
