"""A shop that starts with no log: `Decider` chooses each visitor's offer, and `advance` runs each night.

python examples/closed_loop.py FOLDER [--seed 0] [--days 16] [--plot FILE.png]

An offer is launched on day 9. On day 11, an upstream job capitalises the devices. The true rates, which no step sees,
say how much of the attainable gain each day took.
"""

import argparse
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from pyspark.sql import SparkSession

import crm_spark

FIRST_DAY = pd.Timestamp("2026-03-01", tz="UTC")
VISITS_A_DAY, CUSTOMERS = 6000, 30_000
OFFERS = ["none", "shipping", "discount", "bundle"]  # the last is launched
LAUNCH_DAY, BROKEN_DAY = 9, 11


def visits(day: int, rng: np.random.Generator) -> pd.DataFrame:
    """Return a day's visits. A customer has the same age and device on each."""
    customer = rng.integers(CUSTOMERS, size=VISITS_A_DAY)
    return pd.DataFrame(
        {
            "visit": day * VISITS_A_DAY + np.arange(VISITS_A_DAY),
            "customer": customer,
            "time": FIRST_DAY + pd.to_timedelta(day + rng.random(VISITS_A_DAY), "D").floor("s"),
            "age": 18 + customer * 7 % 55,
            "device": np.array(["phone", "desktop", "tablet"])[customer % 3],
            "basket": rng.lognormal(3.5, 0.7, VISITS_A_DAY).round(2),
            "eligible": [OFFERS if day >= LAUNCH_DAY else OFFERS[:-1]] * VISITS_A_DAY,
        }
    )


def true_rates(frame: pd.DataFrame) -> pd.DataFrame:
    """Return each visit's chance of a sale under each offer that is eligible."""
    rates = pd.DataFrame(
        {
            "none": 0.03 + 0.07 * (frame["age"] > 50),
            "shipping": 0.03 + 0.07 * (frame["device"] == "phone"),
            "discount": 0.03 + 0.07 * (frame["basket"] < 30),
            "bundle": 0.02 + 0.14 * (frame["device"] == "tablet"),
        }
    )
    return rates[frame["eligible"][0]]


def plot(nights: list[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes = figure.subplots()
    days = [night["day"] for night in nights]
    axes.plot(days, [night["share_of_gain"] for night in nights], "o-", color="#1f5fa8")
    axes.axvline(LAUNCH_DAY, color="#1a7f4b", ls="--", label="an offer is launched")
    axes.axvline(BROKEN_DAY, color="#b3261e", ls="--", label="a feature breaks")
    axes.set_xticks(days, [f"{night['action']} {night['day']}" for night in nights], fontsize=8, rotation=90)
    axes.set(ylabel="Share of the attainable gain", xlabel="Each day, and the step of its night")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder for the log and the registry")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--days", type=int, default=16)
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    home = arguments.folder.resolve()
    (home / "log").mkdir(parents=True)
    logs = {
        "path": str(home / "log"),
        "id": "visit",
        "unit": "customer",
        "time": "time",
        "features": ["age", "device", "basket"],
        "action": {"column": "offer", "eligible": "eligible"},
        "propensity": "propensity",
        "reward": "sale",
    }
    loop = {"gate": {"incumbent": {"uniform": True}}, "advance": {"promote": True}}
    config = crm_spark.load_config({"name": "shop", "output": str(home / "out"), "logs": logs}, loop)
    local = {"spark.driver.host": "127.0.0.1", "spark.ui.enabled": "false", "spark.sql.shuffle.partitions": "2"}
    local["spark.ui.showConsoleProgress"] = os.environ["MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR"] = "false"
    spark = SparkSession.builder.master("local[2]").config(map=dict(local)).getOrCreate()
    spark.sparkContext.setLogLevel("ERROR")

    rng = np.random.default_rng(arguments.seed)
    decider = crm_spark.Decider(config)
    nights = []
    for day in range(arguments.days):
        frame = visits(day, rng)
        rates = true_rates(frame)
        if day == BROKEN_DAY:
            frame["device"] = frame["device"].str.capitalize()
        log: pd.DataFrame = decider.decide(frame, seed=int(rng.integers(2**32)))  # a live shop gives no seed
        rate = rates.to_numpy()[np.arange(len(log)), rates.columns.get_indexer(log["offer"])]
        log.assign(sale=1 * (rng.random(len(log)) < rate)).to_parquet(home / "log" / f"{day}.parquet")

        step = crm_spark.advance(config, spark)
        even = rates.to_numpy().mean()
        share = float((rate.mean() - even) / (rates.max(axis=1).mean() - even))
        alarms = [] if step.is_healthy else [finding.message for finding in step.findings if not finding.passed]
        nights.append({"day": day, "action": step.action, "share_of_gain": share, "alarms": alarms})
        print(f"Day {day} took {share:.0%} of the attainable gain. {step.message}", *alarms, flush=True)
    (home / "nights.json").write_text(json.dumps(nights))
    status = crm_spark.status(config, spark)
    print(*status.summary, f"See {status.report}.")
    if arguments.plot:
        plot(nights, arguments.plot)


if __name__ == "__main__":
    main()
