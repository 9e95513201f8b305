"""Turning a constant, a rule or a foreign model's answers into each row's probabilities of the actions."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..encoding.values import UNREADABLE, RawColumn, read_ids
from ..encoding.vocabulary import Vocabulary
from ..spec import Chooser, PolicyError
from . import foreign, sql_rule, sqlite_rule
from .chooser_inputs import read_field, read_table

SUM_TOLERANCE = 1e-4


def chooser_probabilities(
    chooser: Chooser, archive: bytes, ids: Vocabulary, columns: Mapping[str, RawColumn], rows: int
) -> NDArray[np.float64]:
    """Return the chooser's probabilities of the actions `ids`, of the shape (rows, actions).

    `archive` is the zipped foreign model, if the chooser is one. An error names the policy and the cause.
    """
    if chooser.shares or not rows:
        return np.tile(chooser.shares or np.zeros(len(ids.ids)), (rows, 1))
    try:
        if absent := [name for name in chooser.columns if name not in columns]:
            raise PolicyError(f"needs the column {absent[0]!r}; it was given {sorted(columns)}.")
        if chooser.rule:
            return _one_hot(rule_values(chooser, columns, rows), ids)
        answers = foreign.checked_answers(chooser, archive, read_table(chooser, columns))
        return _probabilities_from_answers(chooser, answers, ids)
    except PolicyError as error:
        raise PolicyError(f"{chooser.title} {error}") from error.__cause__


def rule_values(chooser: Chooser, columns: Mapping[str, RawColumn], rows: int) -> list[Any]:
    """Return the value of the chooser's rule in each row."""
    if chooser.compiled is None:
        return sqlite_rule.evaluate(chooser.rule or "", read_table(chooser, columns), rows)
    cells = {
        path: read_field(path, kind, columns[path[0]], chooser.least_digits.get(".".join(path)))
        for path, kind in chooser.compiled.paths.items()
    }
    return sql_rule.evaluate(chooser.compiled, cells, rows, chooser.is_ansi)


def are_probabilities(values: NDArray[Any]) -> bool:
    """Return whether each row of a matrix is a distribution."""
    return bool((values >= 0).all() and np.allclose(values.sum(1), 1, atol=SUM_TOLERANCE))


def _probabilities_from_answers(chooser: Chooser, values: foreign.Answers, ids: Vocabulary) -> NDArray[np.float64]:
    """Return the probabilities of the actions that a foreign model's answers mean, by `chooser.output`."""
    if chooser.output == "labels":
        return _one_hot(values.tolist(), ids)
    positions = ids.positions(pa.array(chooser.output_ids, pa.string()))
    if (positions < 0).any():
        raise PolicyError(
            f"lists the action {chooser.output_ids[int(positions.argmin())]!r}, which is not among these."
        )
    probabilities = np.zeros((len(values), len(ids.ids)))
    if chooser.output == "probabilities":
        if not are_probabilities(values):
            raise PolicyError("gives probabilities that do not sum to 1. If they are scores, set `output: scores`.")
        probabilities[:, positions] = values
        return probabilities
    if chooser.output == "scores":
        values = values.argmax(1)
    elif chooser.output == "uplift":
        values = values > 0
    elif not np.isin(values, np.arange(len(positions))).all():
        raise PolicyError(f"gives a position other than 0 to {len(positions) - 1} on some rows.")
    probabilities[np.arange(len(values)), positions[values.astype(np.int64)]] = 1
    return probabilities


def _one_hot(labels: list[Any], ids: Vocabulary) -> NDArray[np.float64]:
    """Return probabilities of 1 for the action that each row's label names, and of 0 for the others."""
    # What it chose is not quoted, since that may be a row's own value.
    problem = f"chooses null, or none of the actions {ids.ids[:10].to_pylist()}, on some rows."
    try:
        positions = ids.positions(read_ids(labels))
    except UNREADABLE:
        raise PolicyError(problem) from None
    if (positions < 0).any():
        raise PolicyError(problem)
    probabilities = np.zeros((len(labels), len(ids.ids)))
    probabilities[np.arange(len(labels)), positions] = 1
    return probabilities
