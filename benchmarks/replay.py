"""Labelled data replayed as bandit logs, so that any policy's true loss is known.

A data folder holds train.parquet and test.parquet. Features are a `features` list, or `indices` and `values` with the
width in the schema's `n_features`; targets are a `label`, or a `labels` list of 0 and 1.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from crm_spark.policy.encoding.features import as_lists, list_lengths

REPLAYS = 4
LOGGER_SHARE = 0.05
LOGGER_EXPLORATION = 0.05
DENSE_WIDTH = 5000

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Labelled:
    """Features and their true labels."""

    features: Any  # a dense array, or a sparse one past DENSE_WIDTH
    labels: NDArray[np.int64]  # rows, or rows × labels

    @classmethod
    def read(cls, path: Path) -> "Labelled":
        table = pq.read_table(path)
        columns = {name: table[name].combine_chunks() for name in table.column_names}
        labels = _matrix(columns["labels"]) if "labels" in columns else np.asarray(columns["label"])
        if "features" in columns:
            return cls(_matrix(columns["features"]), labels)
        starts = np.append(0, np.cumsum(list_lengths(columns["indices"])))
        entries = (np.array(columns["values"].flatten()), np.array(columns["indices"].flatten()), starts)
        features = sparse.csr_matrix(entries, (len(table), int(table.schema.metadata[b"n_features"])))
        return cls(features if features.shape[1] > DENSE_WIDTH else features.toarray(), labels)

    @property
    def is_multilabel(self) -> bool:
        return self.labels.ndim == 2

    def expected_loss(self, probabilities: Floats) -> float:
        """Return the error rate, or the Hamming loss, of a policy that samples from these probabilities."""
        if self.is_multilabel:
            return float(np.where(self.labels == 1, 1 - probabilities, probabilities).sum(1).mean())
        return float(1 - np.take_along_axis(probabilities, self.labels[:, None], 1).mean())


@dataclass(frozen=True)
class Replay:
    """A bandit log that was made from labelled rows, beside those rows."""

    train: Labelled
    test: Labelled
    unit: NDArray[np.int64]  # each logged row's row in `train`
    action: NDArray[np.int64]
    propensity: Floats
    loss: Floats
    logger_loss: float

    def write(self, path: Path) -> None:
        columns = {
            "id": np.arange(len(self.unit)),
            "unit": self.unit,
            "features": as_column(self.train.features[self.unit]),
            "action": as_column(self.action) if self.train.is_multilabel else self.action,
            "propensity": self.propensity,
            "loss": self.loss,
        }
        pq.write_table(pa.table(columns), path, row_group_size=20_000)

    def logs_config(self, path: Path) -> dict[str, Any]:
        """Return the config's `logs` for the file that `write` made."""
        is_multilabel = self.train.is_multilabel
        return {
            "path": str(path),
            "id": "id",
            "unit": "unit",
            "features": ["features"],
            "action": {"column": "action", "kind": "multilabel" if is_multilabel else "fixed"},
            "propensity": "propensity",
            "loss": {"column": "loss", "range": [0, self.train.labels.shape[1] if is_multilabel else 1]},
        }


def _matrix(lists: pa.Array) -> NDArray[Any]:
    return np.array(lists.flatten()).reshape(len(lists), -1)


def as_column(rows: Any) -> pa.Array:
    """Return a dense matrix as a column of lists, or a sparse one as a column of sparse vectors."""
    if not sparse.issparse(rows):
        return as_lists(np.full(len(rows), rows.shape[1]), pa.array(rows.ravel()))
    indices, values = (as_lists(np.diff(rows.indptr), pa.array(part)) for part in (rows.indices, rows.data))
    return pa.StructArray.from_arrays(
        [np.full(rows.shape[0], rows.shape[1]), indices, values], ["size", "indices", "values"]
    )


def logger_probabilities(taught: Labelled, rows: Any, classes: int) -> Floats:
    """Fit a weak logger on `taught`, and return its probabilities for `rows`."""
    if not taught.is_multilabel:
        model = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=500)).fit(
            taught.features, taught.labels
        )
        softmax = model.predict_proba(rows).astype(float) @ np.eye(classes)[model.classes_]
        return np.asarray((1 - LOGGER_EXPLORATION) * softmax / softmax.sum(1)[:, None] + LOGGER_EXPLORATION / classes)

    # As in the POEM paper, each label has its own regression, whose intercept is penalised like any weight.
    def with_one(features: Any) -> Any:
        return sparse.hstack([sparse.csr_matrix(features), np.ones((features.shape[0], 1))], format="csr")

    marginals = np.tile((taught.labels.sum(0) + 1) / (len(taught.labels) + 2), (rows.shape[0], 1))
    inputs, queries = with_one(taught.features), with_one(rows)
    for label in np.flatnonzero(np.ptp(taught.labels, axis=0)):
        model = LogisticRegression(C=0.1, fit_intercept=False, max_iter=500).fit(inputs, taught.labels[:, label])
        marginals[:, label] = model.predict_proba(queries)[:, 1]
    return np.asarray(marginals)


def replay(folder: Path, seed: int) -> Replay:
    """Return the log of a weak logger, fitted on 5% of the labelled rows, that acts on each training row four times."""
    rng = np.random.default_rng(seed)
    train, test = (Labelled.read(folder / f"{part}.parquet") for part in ("train", "test"))
    rows, classes = len(train.labels), int(train.labels.max()) + 1
    known = rng.choice(rows, int(rows * LOGGER_SHARE), replace=False)
    taught = Labelled(train.features[known], train.labels[known])
    unit = rng.permutation(rows * REPLAYS) % rows
    acting = logger_probabilities(taught, train.features, classes)[unit]
    if train.is_multilabel:
        action = (rng.random(acting.shape) < acting).astype(np.int64)
        propensity = np.abs(1 - action - acting).prod(1)
        loss = np.abs(action - train.labels[unit]).sum(1)
    else:
        action = rng.multinomial(1, acting).argmax(1)
        propensity = acting[np.arange(len(unit)), action]
        loss = action != train.labels[unit]
    logger_loss = test.expected_loss(logger_probabilities(taught, test.features, classes))
    return Replay(train, test, unit, action, propensity, loss.astype(float), logger_loss)
