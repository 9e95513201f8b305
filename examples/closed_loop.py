"""Five rounds of serve, log, retrain, gate, online test and promote, on scikit-learn's handwritten digits.

python examples/closed_loop.py FOLDER [--seed 0] [--plot FILE.png]

A request is a shifted, noisy digit, and the reward says only whether the guess was right. Two rounds' logs are
corrupted on their way to training. The labels also give the true loss, which no step sees.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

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

ROUNDS = 5
ROWS = 12_000  # in the first round's log, and in each day of an online test
TEST_DAYS = 4
EXPLORATION = 0.2
FAULTS: dict[int, tuple[str, Callable[[pd.DataFrame], pd.DataFrame]]] = {
    2: ("even guesses always paid", lambda log: log.assign(correct=np.maximum(log["correct"], 1 - log["action"] % 2))),
    4: ("propensities squared", lambda log: log.assign(propensity=log["propensity"] ** 2)),
}


class Traffic:
    def __init__(self, seed: int) -> None:
        self._seed = seed
        self.start_round(0)
        self._pixels, self._digits = load_digits(return_X_y=True)
        few, digits = self.requests(150)
        self._first_model = LogisticRegression(max_iter=500).fit(np.stack(few["pixels"]), digits)
        self._yardstick = self.requests(20_000)

    def start_round(self, number: int) -> None:
        """A round's log then depends on the seed, and not on how long the last online test ran."""
        self._rng, self._served = np.random.default_rng([self._seed, number]), number * 10**7

    def repeatable(self, model: PyFuncModel) -> Policy:
        """For a replay only: a service leaves the seed out."""
        return lambda frame: model.predict(frame, params={"seed": int(self._rng.integers(2**20))})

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

    def serve(self, policy: Policy, rows: int) -> pd.DataFrame:
        frame, digits = self.requests(rows)
        log = frame.join(policy(frame).drop(columns=["actions", "probabilities"], errors="ignore"))
        return log.assign(correct=(log["action"] == digits).astype(int))

    def true_loss(self, policy: Policy) -> float:
        frame, digits = self._yardstick
        served = policy(frame)
        is_right = np.stack(served["actions"]) == digits[:, None]
        return float(1 - (np.stack(served["probabilities"]) * is_right).sum(1).mean())


def one_round(spark: SparkSession, traffic: Traffic, champion: Policy, config: crm_spark.Config, folder: Path) -> str:
    """From a written log to what became of the model that was trained on it."""
    (folder / "test").mkdir()
    places = {"logs": {"path": str(folder / "log.parquet")}, "online": {"logs": {"path": str(folder / "test")}}}
    config = crm_spark.load_config(config, places)
    gated = crm_spark.run(config, spark)
    if gated.verdict != "promote":
        failed = [rule.check for rule in gated.findings if not rule.passed and rule.severity == "error"]
        return f"stopped by the gate ({gated.verdict}: {', '.join(failed)})"
    test = crm_spark.OnlineTest.start(config, logger=champion)
    for day in range(TEST_DAYS):
        traffic.serve(test.decide, ROWS).to_parquet(folder / "test" / f"{day}.parquet")
        if crm_spark.readout(config, spark).verdict != "wait":
            break
    moved = crm_spark.promote(config)
    return "promoted" if moved.move else f"stopped by the online test ({moved.verdict})"


def plot(losses: list[float], outcomes: list[str], path: Path) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot(losses, "o-", color="#1f5fa8")
    for number, loss in enumerate(losses):
        axes.annotate(f"{loss:.3f}", (number, loss), (4, 7), textcoords="offset points")
    labels = [
        "\n".join([f"Round {number}", outcome.partition(" (")[0], *FAULTS.get(number, ())[:1]])
        for number, outcome in enumerate(outcomes, start=1)
    ]
    axes.set_xticks(range(len(losses)), ["First policy", *labels], fontsize=8)
    axes.set(ylabel="The champion's true loss", ylim=(0, 1), xlim=(-0.4, len(losses) - 0.5))
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder for the logs and the registry")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    (home := arguments.folder.resolve()).mkdir(parents=True)
    mlflow.set_tracking_uri(tracking_uri := f"sqlite:///{home / 'mlflow.db'}")
    logs = {"id": "request", "features": ["pixels"], "action": "action", "propensity": "propensity"}
    config = crm_spark.load_config(
        {"name": "digits", "output": str(home), "seed": arguments.seed, "mlflow": {"tracking_uri": tracking_uri}},
        {"logs": logs | {"reward": "correct"}, "online": {"share": 0.5}, "train": {"epochs": 15}},
        {"policy": {"hidden": [128], "exploration": EXPLORATION}},
    )
    local = {"spark.driver.host": "127.0.0.1", "spark.ui.enabled": "false", "spark.sql.shuffle.partitions": "2"}
    spark = SparkSession.builder.master("local[2]").config(map=dict(local)).getOrCreate()
    spark.sparkContext.setLogLevel("ERROR")

    traffic = Traffic(arguments.seed)
    champion: Policy = traffic.first_policy
    losses, outcomes = [traffic.true_loss(champion)], []
    for number in range(1, ROUNDS + 1):
        (folder := home / f"round-{number}").mkdir()
        traffic.start_round(number)
        log = traffic.serve(champion, ROWS * number)
        (FAULTS[number][1](log) if number in FAULTS else log).to_parquet(folder / "log.parquet")
        outcomes.append(one_round(spark, traffic, champion, config, folder))
        if outcomes[-1] == "promoted":
            champion = traffic.repeatable(mlflow.pyfunc.load_model("models:/digits@champion"))
            config = crm_spark.load_config(config, {"train": {"start_from": "models:/digits@champion"}})
        losses.append(traffic.true_loss(champion))
        print(f"Round {number}: {outcomes[-1]}. True loss {losses[-2]:.3f} -> {losses[-1]:.3f}", flush=True)
    (home / "rounds.json").write_text(json.dumps({"true_losses": losses, "outcomes": outcomes}))
    if arguments.plot:
        plot(losses, outcomes, arguments.plot)


if __name__ == "__main__":
    main()
