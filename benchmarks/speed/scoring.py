"""Scoring nine policies on Spark, beside one Arrow transfer of the features and the bare forward passes."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack

import pyarrow as pa
import torch
from pyspark.sql import functions as F

from benchmarks.pipeline import quiet_session
from crm_spark import load_config
from crm_spark.config.schema import Split
from crm_spark.config.stages import ReadSettings
from crm_spark.estimation.plan import Plan
from crm_spark.logs.reading import read_log
from crm_spark.logs.split import in_fold, split_by_hash, with_folds
from crm_spark.policy.encoding.batch import Batch, TowerInput, column_as_tensor
from crm_spark.policy.models.build import build_network
from crm_spark.policy.policy import GREEDY_SHARPNESS, Policy
from crm_spark.policy.storage import to_files
from crm_spark.results import FOLDS
from crm_spark.spark.scoring import Scoring, score
from crm_spark.spark.session import sql_settings
from crm_spark.stages.job import SQL_SETTINGS
from crm_spark.stages.measure import model_inputs
from crm_spark.stages.sweep_statistics import measure_sweep

from .logs import write_featured
from .sweep import SPEC, WIDTHS
from .timing import Bench, Table, rate


def beside_bare_passes(bench: Bench) -> Table:
    """Time scoring against the least work that it needs, and return the table of their rates."""
    rows = bench.rows(1_000_000)
    spark = quiet_session()
    network = build_network(SPEC)
    logs = write_featured(bench.folder / "log", rows, WIDTHS[0])
    torch.manual_seed(0)
    spec = SPEC.model_copy(update={"exploration": 0.01})
    shapes = network.initial_weights(0)
    drawn = ({name: torch.randn_like(value) / 10 for name, value in shapes.items()} for _ in range(10))
    *policies, reward_model = (Policy(spec, weights) for weights in drawn)
    stored = [policy.weights for policy in policies]
    width = WIDTHS[0]

    def bare(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            inputs = Batch(TowerInput(column_as_tensor(batch[0].flatten()).view(-1, width)))
            total = sum(float(network(weights, inputs)[0, 0, 0]) for weights in stored)
            yield pa.RecordBatch.from_pydict({"total": [total]})

    with ExitStack() as cleanup, sql_settings(spark, SQL_SETTINGS), torch.no_grad():
        log = read_log(
            spark,
            load_config({"name": "speed", "output": str(bench.folder), "logs": logs}).narrowed_to(ReadSettings),
            cleanup,
        )
        scoring = Scoring(dict(enumerate(map(to_files, policies))), model_inputs(log, policies), double_precision=False)
        named = {str(index): policy for index, policy in enumerate(policies)}
        greedy = Policy(spec, reward_model.weights, GREEDY_SHARPNESS)
        plan = Plan(switch=100, against_reward_model=True)
        folded = in_fold(with_folds(log, split_by_hash(log, Split())), *FOLDS)
        features = log.frame.select(log.table.alias("x"))
        work = {
            "One transfer, and nine forward passes": lambda: features.mapInArrow(bare, "total double").collect(),
            "Scoring nine policies": lambda: score(log.frame, scoring, []).agg(*map(F.sum, scoring.added)).collect(),
            "With a reward model and selection's statistics too": lambda: measure_sweep(
                folded, named, plan, greedy, greedy
            ),
        }
        seconds = bench.seconds(work, warm_up=True)
    spark.stop()
    floor = next(iter(seconds.values()))
    return [["Work", "Rows a second", "Time, as a ratio"]] + [
        [name, rate(rows, taken), f"{taken / floor:.2f}×"] for name, taken in seconds.items()
    ]
