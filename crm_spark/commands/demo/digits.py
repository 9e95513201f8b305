"""scikit-learn's handwritten digits, replayed as the log of a mediocre classifier."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

from crm_spark.policy.policy import Policy

from .example import DemoExample

TEST_IMAGES = 400
LOGGER_IMAGES = 60
LOGGER_EXPLORATION = 0.2
LOG = "logs.parquet"
REPLAYS = 8
# Images of 64 pixels need neither the default width nor the default epochs, and someone is waiting.
QUICK_TRAINING = {"policy": {"hidden": [96, 96]}, "train": {"epochs": 20}}


@dataclass(frozen=True)
class HeldOutDigits:
    """The test images, which are not in the log, and the logger's true reward on them."""

    pixels: NDArray[np.float64]  # (images, 64)
    digits: NDArray[np.int64]
    logger_reward: float


def write_log(path: Path, seed: int) -> HeldOutDigits:
    """Write a log that shows only the logger's guess and whether it was right, and return the images left out of it.

    The logger is a logistic regression on a few images, mixed with uniform exploration.
    """
    rng = np.random.default_rng(seed)
    pixels, digits = load_digits(return_X_y=True)
    test, others = np.split(rng.permutation(len(digits)), [TEST_IMAGES])
    logger_training = np.concatenate([others[digits[others] == digit][: LOGGER_IMAGES // 10] for digit in range(10)])
    classifier = LogisticRegression(C=0.5).fit(pixels[logger_training] / 16, digits[logger_training])
    probabilities = (1 - LOGGER_EXPLORATION) * classifier.predict_proba(pixels / 16) + LOGGER_EXPLORATION / 10

    image = rng.permutation(np.repeat(np.setdiff1d(others, logger_training), REPLAYS))
    guess = rng.multinomial(1, probabilities[image]).argmax(1)
    log = {
        "event": np.arange(len(image)),
        "image": image,
        "pixels": list(pixels[image]),
        "guess": guess,
        "propensity": probabilities[image, guess],
        "correct": (guess == digits[image]).astype(np.int8),
    }
    pq.write_table(pa.table(log), path)
    return HeldOutDigits(pixels[test], digits[test], float(probabilities[test, digits[test]].mean()))


def prepare(output: Path, seed: int) -> DemoExample:
    """Write the classifier's log in `output`, and return its settings and its truth."""
    test = write_log(output / LOG, seed)

    def true_reward(policy: Policy) -> float:
        decisions = policy.decide({"pixels": pa.array(list(test.pixels))}, len(test.digits))
        is_right = np.array(decisions["actions"].to_pylist()) == test.digits[:, None]
        return float((np.array(decisions["probabilities"].to_pylist()) * is_right).sum(1).mean())

    logs = {
        "path": str(output / LOG),
        "id": "event",
        "unit": "image",
        "features": ["pixels"],
        "action": "guess",
        "propensity": "propensity",
        "fixed_logger": True,
        "reward": {"column": "correct", "range": [0, 1]},
    }
    return DemoExample({"logs": logs, **QUICK_TRAINING}, test.logger_reward, true_reward)
