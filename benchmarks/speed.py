"""The statistics pass and the sweep, each beside its plain counterpart, as medians of alternating runs.

python -m benchmarks.speed [--rows 40000000] [--write]
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from pyspark.sql import functions as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from crm_spark.cluster.aggregation import Subject, aggregate
from crm_spark.cluster.session import sql_settings
from crm_spark.estimation.plan import Comparison, Plan
from crm_spark.estimation.terms import Rows
from crm_spark.learning.hardware import has_bfloat16
from crm_spark.learning.recipe import Member, Recipe, Schedule
from crm_spark.learning.shard import Shard
from crm_spark.learning.sweep import train_sweep
from crm_spark.policy.encoder import Encoder
from crm_spark.policy.spec import Actions, Feature, Inputs, Spec
from crm_spark.steps.job import SQL_SETTINGS

from .pipeline import quiet_session
from .replay import as_column
from .tables import publish

FILES = 8
INPUTS, HIDDEN, ACTIONS = 64, 128, 16
TRANSLATIONS = np.linspace(0.65, 1.05, 9).tolist()
TRAINING_ROWS, EPOCHS = 100_000, 2


def median_seconds(work: dict[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """The first round warms up, and is not counted."""
    seconds: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(repeats + 1):
        for name, run in work.items():
            started = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - started)
    return {name: statistics.median(found[1:]) for name, found in seconds.items()}


def statistics_pass(folder: Path, rows: int, repeats: int) -> list[list[str]]:
    rng, size = np.random.default_rng(0), rows // FILES
    for index in range(FILES):
        log = {"p": rng.uniform(0.02, 1, size), "p_new": rng.random(size), "reward": (rng.random(size) < 0.3) * 1.0}
        pq.write_table(pa.table(log), folder / f"{index}.parquet")
    spark = quiet_session()
    frame, scored = spark.read.parquet(str(folder)), Rows(F.col("p_new") / F.col("p"), (F.col("reward"),))
    one_bet = Plan(comparisons=(Comparison(bet=0.001),))
    clipped = one_bet.model_copy(update={"clip": 100})
    everything = Plan(clip=100, smoothing=0.001, histogram=True)
    work: dict[str, Callable[[], object]] = {
        "Spark summing the three columns": lambda: frame.agg(*map(F.sum, frame.columns)).collect(),
        "Statistics: one policy, one bet": lambda: aggregate(frame, {"": Subject(one_bet, scored)}),
        "With clipped IPS and the CRM penalty": lambda: aggregate(frame, {"": Subject(clipped, scored)}),
        "With the grid of bets, log smoothing and the histogram too": lambda: aggregate(
            frame, {"": Subject(everything, scored)}
        ),
    }
    with sql_settings(spark, SQL_SETTINGS):
        seconds = median_seconds(work, repeats)
    spark.stop()
    floor = next(iter(seconds.values()))
    return [[name, f"{size * FILES / taken / 1e6:.1f}M", f"{taken / floor:.2f}×"] for name, taken in seconds.items()]


def sweep(folder: Path, batch_size: int, repeats: int) -> list[list[str]]:
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)
    context, action = (
        rng.normal(size=(TRAINING_ROWS, INPUTS)).astype(np.float32),
        rng.integers(0, ACTIONS, TRAINING_ROWS),
    )
    loss = (action != context[:, :ACTIONS].argmax(1)).astype(np.float32)
    ones = np.ones(TRAINING_ROWS, np.float32)

    def one_at_a_time() -> None:
        rows = TensorDataset(*map(torch.from_numpy, (context, action, loss, ones / ACTIONS)))
        for translation in TRANSLATIONS:
            layers = (
                nn.Linear(INPUTS, HIDDEN),
                nn.ReLU(),
                nn.Linear(HIDDEN, HIDDEN),
                nn.ReLU(),
                nn.Linear(HIDDEN, ACTIONS),
            )
            network = nn.Sequential(*layers)
            optimiser = torch.optim.AdamW(network.parameters())
            for _ in range(EPOCHS):
                for x, a, delta, p in DataLoader(rows, batch_size, shuffle=True):
                    optimiser.zero_grad()
                    ((delta - translation) * network(x).softmax(1).gather(1, a[:, None])[:, 0] / p).mean().backward()
                    optimiser.step()

    def stacked(bfloat16: bool) -> None:
        feature = Feature(name="x", kind="list", width=INPUTS, centres=(0,) * INPUTS, scales=(1,) * INPUTS)
        actions = Actions(kind="fixed", ids=tuple(map(str, range(ACTIONS))))
        spec = Spec(inputs=Inputs(features=(feature,)), actions=actions, hidden=(HIDDEN, HIDDEN))
        rows = Encoder(spec).encode({"x": as_column(context)}, TRAINING_ROWS, pa.array(action))
        for name, values in (("log_propensity", np.log(ones / ACTIONS)), ("loss", loss), ("weight", ones)):
            rows = rows.append_column(name, pa.array(values))
        train, held_out = Shard(folder / "train", rows.schema), Shard(folder / "held_out", rows.schema)
        train.append(rows)
        train.seal()
        held_out.seal()
        members = tuple(Member("banditnet", translation, weight_decay=0.01) for translation in TRANSLATIONS)
        train_sweep(spec, Recipe(Schedule(EPOCHS, batch_size, 1e-3, bfloat16=bfloat16), members), train, held_out)

    work: dict[str, Callable[[], object]] = {
        "`DataLoader` loop, one λ at a time": one_at_a_time,
        "Stacked sweep, float32": lambda: stacked(False),
    }
    if has_bfloat16():
        work["Stacked sweep, bfloat16 (the default here)"] = lambda: stacked(True)
    seconds, model_rows = median_seconds(work, repeats), len(TRANSLATIONS) * EPOCHS * TRAINING_ROWS
    plain = next(iter(seconds.values()))
    return [
        [name, f"{batch_size:,}", f"{model_rows / t / 1e3:,.0f}k", f"{plain / t:.1f}×"] for name, t in seconds.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=40_000_000, help="for the statistics pass")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=["statistics", "sweep"])
    parser.add_argument("--write", action="store_true", help="update the tables in the docs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.only != "sweep":
            rows = statistics_pass(Path(folder), arguments.rows, arguments.repeats)
            publish("statistics speed", ["Work", "Rows a second", "Time"], rows, arguments.write)
        if arguments.only != "statistics":
            rows = [row for batch_size in (512, 2048) for row in sweep(Path(folder), batch_size, arguments.repeats)]
            publish("sweep speed", ["Work", "Batch", "Model-rows a second", "Speed"], rows, arguments.write)


if __name__ == "__main__":
    main()
