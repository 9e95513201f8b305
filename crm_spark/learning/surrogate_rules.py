"""A few SQL rules that imitate a policy, from a small decision tree on its likeliest actions."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from sklearn.tree import DecisionTreeClassifier

from crm_spark.estimation.decision import RULE_KEYWORDS, PolicyRule
from crm_spark.policy.encoding.features import list_lengths
from crm_spark.policy.encoding.words import SEPARATOR, word_positions
from crm_spark.policy.spec import Feature

VALUES_TRIED, ENTRIES_TRIED = 20, 256
MOST_RULES = 8
# One more rule must match the policy on this much more of the rows.
LEAST_GAIN = 0.01

TreePath = list[tuple[int, bool]]  # each node on the way, and whether the way goes left from it


@dataclass(frozen=True)
class _TreeInput:
    """A number to compare with a threshold; or, with a `value`, whether the column has that value, or that word."""

    subject: str  # in SQL
    numbers: NDArray[np.float64]
    value: str | None = None  # in SQL
    is_word: bool = False


def fit_rules(
    columns: Mapping[str, pa.Array],
    actions: NDArray[np.object_],
    weights: NDArray[np.float64],
    texts: Sequence[Feature] = (),
) -> tuple[tuple[PolicyRule, ...], float]:
    """Return the rules of the smallest tree that is about as faithful as any, and its fidelity on unseen rows.

    Of the features that are `texts` it reads only the common words, since a whole cell is somebody's own writing.
    """
    text_of = {feature.name: feature for feature in texts}
    inputs: list[_TreeInput] = []
    for name, column in columns.items():
        inputs += _word_inputs(text_of[name], column) if name in text_of else _tree_inputs(name, column)
    matrix = np.column_stack([tree_input.numbers for tree_input in inputs] or [np.zeros(len(actions))])
    is_seen = np.arange(len(actions)) % 3 > 0
    seen = [matrix[is_seen], actions[is_seen], weights[is_seen]]

    def grow(leaves: int) -> DecisionTreeClassifier:
        size = {"max_leaf_nodes": leaves} if leaves > 1 else {"min_samples_split": len(actions)}
        return DecisionTreeClassifier(**size, min_samples_leaf=0.01, random_state=0).fit(*seen)

    trees = [grow(leaves) for leaves in range(1, MOST_RULES + 1)]
    tree = max(trees, key=lambda tree: tree.score(*seen) - LEAST_GAIN * tree.get_n_leaves())
    nodes = tree.tree_
    # Not `decision_path`, which in scikit-learn 1.3 sends missing values the wrong way.
    shares = np.bincount(tree.apply(matrix), weights / weights.sum(), nodes.node_count)

    def rules_under(node: int, path: TreePath) -> list[PolicyRule]:
        when = _condition(tree, inputs, path)
        if nodes.children_left[node] < 0:
            return [PolicyRule(when=when, action=tree.classes_[nodes.value[node].argmax()], share=shares[node])]
        below = [
            *rules_under(nodes.children_left[node], [*path, (node, True)]),
            *rules_under(nodes.children_right[node], [*path, (node, False)]),
        ]
        if len({rule.action for rule in below}) > 1:
            return below
        return [PolicyRule(when=when, action=below[0].action, share=sum(rule.share for rule in below))]

    rules = sorted(rules_under(0, []), key=lambda rule: -rule.share)
    return tuple(rules), float(tree.score(matrix[~is_seen], actions[~is_seen], weights[~is_seen]))


def _tree_inputs(name: str, column: pa.Array) -> Iterator[_TreeInput]:
    """Yield what a tree may split on in a column: its commonest values, its number, or its list's entries."""
    kind = column.type
    subject = _sql_name(name)
    if pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_boolean(kind):
        values = pd.Series(column.to_pylist(), dtype=object)
        for value in values.value_counts().index[:VALUES_TRIED]:
            has_value = np.where(values.isna(), np.nan, values == value).astype(float)
            yield _TreeInput(subject, has_value, _sql_literal(value))
    elif not kind.num_fields and not pa.types.is_temporal(kind):
        yield _TreeInput(subject, _as_floats(column))
    elif hasattr(kind, "value_type") and len(set(list_lengths(column))) == 1 and not kind.value_type.num_fields:
        entries = _as_floats(column.flatten()).reshape(len(column), -1)
        for index in range(min(entries.shape[1], ENTRIES_TRIED)):
            yield _TreeInput(f"{subject}[{index}]", entries[:, index])


def _word_inputs(feature: Feature, column: pa.Array) -> Iterator[_TreeInput]:
    """Yield, for each word of a text feature's vocabulary, whether a row has it."""
    rows, positions = word_positions(feature, column)
    for position, word in enumerate(feature.vocabulary):
        has_word = np.where(np.asarray(column.is_null()), np.nan, 0.0)
        has_word[rows[positions == position]] = 1.0
        yield _TreeInput(_sql_name(feature.name), has_word, _sql_literal(word), is_word=True)


def _as_floats(values: pa.Array) -> NDArray[np.float64]:
    return np.asarray(values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)).clip(-1e30, 1e30)


def _sql_name(name: str) -> str:
    is_plain = name.isidentifier() and name.isascii() and name.upper() not in RULE_KEYWORDS
    return name if is_plain else "`" + name.replace("`", "``") + "`"


def _sql_literal(value: bool | str) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return "'" + value.replace("\\", "\\\\").replace("'", "\\'") + "'"


def _condition(tree: DecisionTreeClassifier, inputs: list[_TreeInput], path: TreePath) -> str:
    """Return the SQL condition that is true of the rows that take this path."""
    nodes = tree.tree_
    parts: dict[tuple[int, bool], str] = {}
    for node, is_left in path:
        index = nodes.feature[node]
        takes_missing = nodes.missing_go_to_left[node] == is_left
        # A later split of the same input on the same side is the tighter one.
        parts[index, is_left] = _comparison(inputs[index], nodes.threshold[node], is_left, takes_missing)
    return " AND ".join(parts.values()) or "TRUE"


def _comparison(tree_input: _TreeInput, threshold: float, is_left: bool, takes_missing: bool) -> str:
    """Return one side of a split in SQL."""
    subject = tree_input.subject
    if math.isinf(threshold):
        return f"{subject} IS NOT NULL" if is_left else f"{subject} IS NULL"
    if tree_input.is_word:
        words = f"split(lower({subject}), {_sql_literal(SEPARATOR)})"
        comparison = f"{'NOT ' if is_left else ''}array_contains({words}, {tree_input.value})"
    elif tree_input.value:
        comparison = f"{subject} {'<>' if is_left else '='} {tree_input.value}"
    else:
        comparison = f"{subject} {'<=' if is_left else '>'} {_short_threshold(tree_input.numbers, threshold)}"
    if takes_missing and np.isnan(tree_input.numbers).any():
        return f"({comparison} OR {subject} IS NULL)"
    return comparison


def _short_threshold(numbers: NDArray[np.float64], threshold: float) -> str:
    """Return the shortest number that divides nearly the same rows."""
    for figures in range(2, 13):
        spelling = f"{float(f'{threshold:.{figures}g}'):.12g}"
        if np.mean((numbers <= float(spelling)) != (numbers <= threshold)) < 0.002:
            return spelling
    return repr(threshold)
