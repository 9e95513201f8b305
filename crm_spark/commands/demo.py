"""`demo`: scikit-learn's handwritten digits, replayed as the log of a mediocre classifier."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

from crm_spark.config import load_config
from crm_spark.results import RunResult
from crm_spark.stages.job import Progress
from crm_spark.tracking.registry import pin
from crm_spark.tracking.store import Store, sqlite_in

from .run import run

TEST_IMAGES = 400
LOGGER_IMAGES = 60
LOGGER_EXPLORATION = 0.2
REPLAYS = 8


class DemoResult(RunResult):
    config: str
    true_logger_reward: float
    true_policy_reward: float | None


@dataclass(frozen=True)
class Truth:
    pixels: NDArray[np.float64]
    digits: NDArray[np.int64]
    logger_reward: float


def write_log(path: Path, seed: int) -> Truth:
    """The log shows only the logger's guess and whether it was right. The test images stay out of it."""
    rng = np.random.default_rng(seed)
    pixels, digits = load_digits(return_X_y=True)
    order = rng.permutation(len(digits))
    test, known = order[:TEST_IMAGES], order[TEST_IMAGES:]
    taught = np.concatenate([known[digits[known] == digit][: LOGGER_IMAGES // 10] for digit in range(10)])
    logger = LogisticRegression(C=0.5).fit(pixels[taught] / 16, digits[taught]).predict_proba(pixels / 16)
    logger = (1 - LOGGER_EXPLORATION) * logger + LOGGER_EXPLORATION / 10

    image = rng.permutation(np.repeat(np.setdiff1d(known, taught), REPLAYS))
    guess = rng.multinomial(1, logger[image]).argmax(1)
    log = {"event": np.arange(len(image)), "image": image, "pixels": list(pixels[image]), "guess": guess}
    log |= {"propensity": logger[image, guess], "correct": (guess == digits[image]).astype(np.int8)}
    pq.write_table(pa.table(log), path)
    return Truth(pixels[test], digits[test], float(logger[test, digits[test]].mean()))


def demo(output: Path, seed: int = 0, on_progress: Progress | None = None) -> DemoResult:
    output.mkdir(parents=True, exist_ok=True)
    truth = write_log(output / "logs.parquet", seed)
    settings = {
        "name": "digits",
        "output": str(output),
        "seed": seed,
        "logs": {
            "path": str(output / "logs.parquet"),
            "id": "event",
            "unit": "image",
            "features": ["pixels"],
            "action": {"column": "guess"},
            "propensity": {"column": "propensity"},
            "reward": {"column": "correct", "range": [0, 1]},
        },
        "train": {"epochs": 40},
        "mlflow": {"tracking_uri": sqlite_in(output.resolve())},
    }
    (output / "config.yaml").write_text(yaml.safe_dump(settings, sort_keys=False), encoding="utf-8")
    config = load_config(output / "config.yaml")
    result, reward = run(config, on_progress=on_progress), None
    if result.model_uri is not None:
        policy = pin(Store.open(config), result.model_uri).model.policy.in_double_precision()
        served = policy.decide({"pixels": pa.array(list(truth.pixels))}, len(truth.digits))
        is_right = np.array(served["actions"].to_pylist()) == truth.digits[:, None]
        reward = float((np.array(served["probabilities"].to_pylist()) * is_right).sum(1).mean())
    return DemoResult(
        **dict(result),
        config=str(output / "config.yaml"),
        true_logger_reward=truth.logger_reward,
        true_policy_reward=reward,
    )
