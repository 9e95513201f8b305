"""What a policy does, for a reader to check: its actions' shares, the columns that matter, and a few rules."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from crm_spark.estimation.decision import Explanation
from crm_spark.policy.encoding.features import list_lengths
from crm_spark.policy.encoding.vocabulary import as_ids
from crm_spark.policy.spec import Feature

from .surrogate_rules import fit_rules

Columns = Mapping[str, pa.Array]
# Gives each row's ids, and rows × actions probabilities.
Decide = Callable[[Columns, int], tuple[pa.Array, NDArray[np.float64]]]

ACTIONS_SHOWN = 50
SHUFFLED_CELLS = 200_000
FEWEST_ROWS_FOR_RULES = 20


def explain(
    decide: Decide,
    columns: Columns,
    weights: NDArray[np.float64],
    features: list[str],
    is_one_id: bool,
    texts: Sequence[Feature] = (),
) -> Explanation:
    """Return the explanation of a policy on a weighted sample. It has rules only if an action `is_one_id`.

    `texts` are the features that are free text.
    """
    offered, probabilities = decide(columns, len(weights))
    lengths = list_lengths(offered)
    ids = np.asarray(as_ids(offered.flatten()).to_pylist(), dtype=object)
    is_offered = np.arange(probabilities.shape[1]) < lengths[:, None]
    masses = (probabilities * weights[:, None] / weights.sum())[is_offered]
    shares = pd.Series(masses).groupby(ids).sum().nlargest(ACTIONS_SHOWN)
    importances = _permutation_importances(decide, columns, probabilities, features)
    explanation = Explanation(action_shares=shares.to_dict(), importances=importances)
    if not is_one_id or len(weights) < FEWEST_ROWS_FOR_RULES:
        return explanation
    likeliest = ids[np.cumsum(lengths) - lengths + probabilities.argmax(1)]
    if len(set(likeliest)) > ACTIONS_SHOWN:
        return explanation
    rules, fidelity = fit_rules({name: columns[name] for name in features}, likeliest, weights, texts)
    return explanation.model_copy(update={"rules": rules, "fidelity": fidelity})


def _permutation_importances(
    decide: Decide, columns: Columns, probabilities: NDArray[np.float64], features: list[str]
) -> dict[str, float]:
    """Return each feature's share of how far the probabilities move when its column is shuffled, largest first."""
    rows = min(len(probabilities), max(200, SHUFFLED_CELLS // max(1, len(features))), 5000)
    sample = {name: column[:rows] for name, column in columns.items()}
    order = np.random.default_rng(0).permutation(rows)
    changes = {}
    for name in features:
        _, shuffled = decide(sample | {name: sample[name].take(order)}, rows)
        changes[name] = float(np.abs(shuffled - probabilities[:rows, : shuffled.shape[1]]).sum())
    total = sum(changes.values())
    ranked = sorted(changes, key=lambda name: -changes[name])
    return {name: changes[name] / total if total > 1e-9 else 0.0 for name in ranked}
