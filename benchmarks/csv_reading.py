"""Reading a CSV file of 23 columns, beside Spark's own read with inferred types, in one warm session.

python -m benchmarks.csv_reading [--rows 300000] [--repeats 3]
"""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
from pyspark.sql import DataFrame

from benchmarks.speed.timing import Bench
from benchmarks.tables import publish
from crm_spark.config.logs import Source
from crm_spark.logs.sources.readers import read_table
from crm_spark.spark.session import start_session


def write_log(path: Path, rows: int) -> None:
    random = np.random.default_rng(0)
    columns = {
        "id": np.arange(rows),
        "item": random.choice(["hat", "mug", "none"], rows),
        "city": random.choice(["Oslo", "New York"], rows),
        "at": pd.Timestamp("2026-01-01") + pd.to_timedelta(random.integers(0, 10**7, rows), "s"),
    }
    columns |= {f"x{index}": random.normal(size=rows).round(6) for index in range(13)}
    columns |= {f"n{index}": random.integers(0, 1000, rows) for index in range(6)}
    pd.DataFrame(columns).to_csv(path, index=False)


def scan(frame: DataFrame) -> None:
    frame.write.format("noop").mode("overwrite").save()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=300_000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    spark = start_session("csv", {})
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "log.csv"
        write_log(path, arguments.rows)

        def read_as_a_log() -> None:
            with ExitStack() as cleanup:
                scan(read_table(spark, Source(path=(str(path),)), cleanup, ids=["id"]).frame)

        work = {
            "Spark, with `inferSchema`": lambda: scan(spark.read.csv(str(path), header=True, inferSchema=True)),
            "Typed and cached as a log": read_as_a_log,
        }
        seconds = Bench(Path(folder), arguments.repeats, 1.0).seconds(work, warm_up=True)
    floor = next(iter(seconds.values()))
    rows = [[name, f"{taken:.1f} s", f"{taken / floor:.1f}×"] for name, taken in seconds.items()]
    publish("csv reading", ["Read", "Time", "Ratio"], rows, write=False)


if __name__ == "__main__":
    main()
