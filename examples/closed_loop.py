"""Days of serving and logging, with one call of `advance` each night, on scikit-learn's handwritten digits.

python examples/closed_loop.py FOLDER [--seed 0] [--days 12] [--plot FILE.png]

A request is a shifted, noisy digit, and the reward says only whether the guess was right. One day's rewards are
corrupted on their way to the log. The labels also give the true loss, which no step sees.
"""

import argparse
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlflow
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from mlflow.pyfunc import PyFuncModel
from numpy.typing import NDArray
from pyspark.sql import SparkSession
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

import crm_spark

Policy = Callable[[pd.DataFrame], pd.DataFrame]

FIRST_DAY = pd.Timestamp("2026-03-01", tz="UTC")
ROWS_A_DAY, HISTORY_DAYS, WINDOW_DAYS = 8000, 3, 3
EXPLORATION = 0.2
BROKEN_DAY = 7  # on which even guesses are always paid


class Traffic:
    def __init__(self, seed: int) -> None:
        self._seed = seed
        self.start_day(0)
        self._pixels, self._digits = load_digits(return_X_y=True)
        few, digits = self.requests(150)
        self._first_model = LogisticRegression(max_iter=500).fit(np.stack(few["pixels"]), digits)
        self._yardstick = self.requests(20_000)

    def start_day(self, number: int) -> None:
        """A day's requests then depend on the seed, and not on what was served before."""
        self._rng, self._served = np.random.default_rng([self._seed, number]), number * 10**7

    def repeatable(self, model: PyFuncModel) -> Policy:
        """For a replay only: a service leaves the seed out."""
        return lambda frame: model.predict(frame[["pixels"]], params={"seed": int(self._rng.integers(2**20))})

    def requests(self, rows: int) -> tuple[pd.DataFrame, NDArray[np.int64]]:
        image, shifts = self._rng.integers(len(self._digits), size=rows), self._rng.integers(-1, 2, (rows, 2))
        moved = [
            np.roll(self._pixels[i].reshape(8, 8), by, (0, 1)).ravel() for i, by in zip(image, shifts, strict=True)
        ]
        pixels = np.array(moved) / 16 + self._rng.normal(0, 0.2, (rows, 64))
        self._served += rows
        ids = np.arange(self._served - rows, self._served)
        return pd.DataFrame({"request": ids, "pixels": list(pixels)}), self._digits[image]

    def first_policy(self, frame: pd.DataFrame) -> pd.DataFrame:
        listed = (1 - EXPLORATION) * self._first_model.predict_proba(np.stack(frame["pixels"])) + EXPLORATION / 10
        action = self._rng.multinomial(1, listed).argmax(1)
        decided = {"action": action, "propensity": listed[np.arange(len(frame)), action], "probabilities": list(listed)}
        return pd.DataFrame(decided | {"actions": [range(10)] * len(frame)}, index=frame.index)

    def serve(self, policy: Policy, day: int) -> pd.DataFrame:
        self.start_day(day + 1)
        frame, digits = self.requests(ROWS_A_DAY)
        log = frame.join(policy(frame).drop(columns=["actions", "probabilities"], errors="ignore"))
        is_paid = (log["action"] == digits) | ((log["action"] % 2 == 0) & (day == BROKEN_DAY))
        return log.assign(correct=is_paid.astype(int), time=FIRST_DAY + pd.Timedelta(days=day, hours=12))

    def true_loss(self, policy: Policy) -> float:
        frame, digits = self._yardstick
        served = policy(frame)
        is_right = np.stack(served["actions"]) == digits[:, None]
        return float(1 - (np.stack(served["probabilities"]) * is_right).sum(1).mean())


def plot(nights: list[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes, days = figure.subplots(), [night["day"] for night in nights]
    axes.plot(days, [night["true_loss"] for night in nights], "o-", color="#1f5fa8", drawstyle="steps-post")
    axes.axvline(BROKEN_DAY, color="#b3261e", ls="--", label="corrupted rewards")
    axes.set_xticks(days, [f"Day {night['day']}\n{night['action']}" for night in nights], fontsize=8)
    axes.set(ylabel="The champion's true loss", ylim=(0, 1))
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder for the logs and the registry")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--days", type=int, default=12)
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    (home := arguments.folder.resolve()).mkdir(parents=True)
    mlflow.set_tracking_uri(tracking_uri := f"sqlite:///{home / 'mlflow.db'}")
    for folder in ("log", "tests"):
        (home / folder).mkdir()
    logs = {"id": "request", "time": "time", "features": ["pixels"], "action": "action", "propensity": "propensity"}
    config = crm_spark.load_config(
        {
            "name": "digits",
            "output": str(home / "out"),
            "seed": arguments.seed,
            "mlflow": {"tracking_uri": tracking_uri},
        },
        {
            "logs": logs | {"path": str(home / "log"), "reward": "correct"},
            "online": {"logs": {"path": str(home / "tests")}},
        },
        {
            "policy": {"hidden": [128], "exploration": EXPLORATION},
            "train": {"epochs": 15},
            "gate": {"across_days": False},
            "advance": {"promote": True, "days": 3},
        },
    )
    local = {"spark.driver.host": "127.0.0.1", "spark.ui.enabled": "false", "spark.sql.shuffle.partitions": "2"}
    local["spark.ui.showConsoleProgress"] = os.environ["MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR"] = "false"
    spark = SparkSession.builder.master("local[2]").config(map=dict(local)).getOrCreate()
    spark.sparkContext.setLogLevel("ERROR")

    traffic = Traffic(arguments.seed)
    champion: Policy = traffic.first_policy
    serving, nights = champion, list[dict[str, Any]]()
    for day in range(arguments.days):
        log = traffic.serve(serving, day)
        log.drop(columns=["arm", "model_uri"], errors="ignore").to_parquet(home / "log" / f"{day}.parquet")
        if "arm" in log:
            log.to_parquet(home / "tests" / f"{day}.parquet")
        if day < HISTORY_DAYS - 1:
            continue

        since = FIRST_DAY + pd.Timedelta(days=day + 1 - WINDOW_DAYS)
        step = crm_spark.advance(crm_spark.load_config(config, {"logs": {"since": since.isoformat()}}), spark)
        if step.action == "promoted":
            champion = traffic.repeatable(mlflow.pyfunc.load_model("models:/digits@champion"))
        is_testing = step.action in ("challenger", "testing")
        serving = crm_spark.OnlineTest.start(config, logger=champion).decide if is_testing else champion
        nights.append({"day": day, "action": step.action, "true_loss": traffic.true_loss(champion)})
        print(f"Day {day}: {step.message} The champion's true loss is {nights[-1]['true_loss']:.3f}.", flush=True)
    (home / "nights.json").write_text(json.dumps(nights))
    if arguments.plot:
        plot(nights, arguments.plot)


if __name__ == "__main__":
    main()
