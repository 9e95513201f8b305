"""scikit-learn's handwritten digits, replayed as the log of a mediocre classifier."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

from crm_spark.policy.policy import Policy

TEST_IMAGES = 400
LOGGER_IMAGES = 60
LOGGER_EXPLORATION = 0.2
LOG = "logs.parquet"
REPLAYS = 8
# Images of 64 pixels need neither the default width nor the default epochs, and someone is waiting.
QUICK = {"policy": {"hidden": [96, 96]}, "train": {"epochs": 20}}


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


def prepare(output: Path, seed: int) -> tuple[dict[str, Any], float, Callable[[Policy], float]]:
    truth = write_log(output / LOG, seed)

    def true_reward(policy: Policy) -> float:
        served = policy.decide({"pixels": pa.array(list(truth.pixels))}, len(truth.digits))
        is_right = np.array(served["actions"].to_pylist()) == truth.digits[:, None]
        return float((np.array(served["probabilities"].to_pylist()) * is_right).sum(1).mean())

    logs = {
        "path": str(output / LOG),
        "id": "event",
        "unit": "image",
        "features": ["pixels"],
        "action": "guess",
    }
    roles = {"propensity": "propensity", "reward": {"column": "correct", "range": [0, 1]}}
    return {"logs": logs | roles} | QUICK, truth.logger_reward, true_reward
