import numpy as np
import pyarrow as pa
import pytest

from crm_spark import InvalidDataError, evaluate, validate
from tests import worlds

NAN, INF = float("nan"), float("inf")


def spoiled(log, **cells):
    for name, changes in cells.items():
        log[name] = pa.array([changes.get(row, value) for row, value in enumerate(log[name].tolist())])
    return log


def counts(result):
    found = {}
    for finding in result.findings:
        found[finding.check] = found.get(finding.check, 0) + finding.count
    return found


def test_every_flaw_is_counted_and_reported_at_once(spark, configure):
    log = spoiled(
        worlds.shop(100),
        p={0: None, 1: NAN, 2: INF, 3: 0.0, 4: 1.5, 5: -0.69},
        click={5: 7.0, 6: None, 7: NAN},
        item={8: None, 9: " "},
        taste={10: [1.0], 11: [NAN, 0.0], 12: [INF, 0.0], 13: None, 14: [None, 1.0]},
        id={15: None, 17: 16},
        age={18: None},
    )
    result = validate(configure(log, id="id", features=["taste", "age"]), spark)
    assert counts(result) == {
        "propensity_missing": 1,
        "propensity_not_finite": 2,
        "propensity_range": 2,
        "propensity_negative": 1,
        "feedback_missing": 1,
        "feedback_not_finite": 1,
        "feedback_range": 1,
        "action_missing": 2,
        "ragged_feature": 1,
        "feature_not_finite": 4,
        "feature_missing": 1,
        "id_missing": 1,
        "duplicate_id": 1,
    }
    assert (result.rows, result.invalid_rows, result.is_valid) == (100, 17, False)
    negative = next(finding for finding in result.findings if finding.check == "propensity_negative")
    assert negative.examples == ("-0.69 (id 5 in log.parquet)",)
    assert "scale: log" in negative.remedy


def test_missing_features_can_be_allowed_but_infinite_ones_cannot(spark, configure):
    log = spoiled(worlds.shop(50), taste={1: [NAN, 0.0], 2: None, 3: [-INF, 0.0]})
    result = validate(configure(log, features=["taste"], allow_missing=True), spark)
    assert (counts(result), result.invalid_rows) == ({"feature_missing": 2, "feature_not_finite": 1}, 1)


def test_an_absent_column_is_named_with_the_closest(spark, configure):
    log = worlds.shop(5)
    log["prob"] = log.pop("p")
    result = validate(configure(log, features=["ages"]), spark)
    assert counts(validate(configure(worlds.shop(5), categorical=["ages"]), spark)) == {"missing_column": 1}
    assert [finding.check for finding in result.findings] == ["missing_column"] * 2
    assert "no column 'p'" in result.findings[0].message
    assert "'prob'" in result.findings[0].message
    assert "closest are 'age'" in result.findings[1].message


def test_a_column_of_the_wrong_type_is_named(spark, configure):
    (finding,) = validate(configure(worlds.shop(5), action="taste"), spark).findings
    assert (finding.check, "kind: multilabel" in finding.message) == ("column_type", True)


def test_an_empty_log_is_invalid(spark, configure):
    assert counts(validate(configure(worlds.shop(5), where="age < 0"), spark)) == {"empty": 0}


def test_a_deterministic_logger_stops_every_estimate(spark, configure):
    config = configure(worlds.shop(50) | {"p": np.ones(50)}, {"evaluate": {"policies": {"flat": {"uniform": 3}}}})
    with pytest.raises(InvalidDataError, match="deterministic, so nothing can be learned"):
        evaluate(config, spark)


def test_an_action_must_be_among_its_candidates(spark, configure):
    shown = [["hat", "mug"], ["mug"], ["hat", "hat"], None]
    log = {"item": ["hat"] * 4, "shown": shown, "p": [0.5] * 4, "click": [0, 1, 0, 1]}
    result = validate(configure(log, action={"kind": "candidates", "candidates": "shown"}), spark)
    assert counts(result) == {"action_not_offered": 1, "offered_list": 2}


def test_labels_must_be_zeros_and_ones_of_one_length(spark, configure):
    log = {"item": [[0, 1], [1, 1], [0, 2], [1]], "p": [0.5] * 4, "click": [0, 1, 0, 1]}
    assert counts(validate(configure(log, action={"kind": "multilabel"}), spark)) == {
        "action_labels": 1,
        "ragged_action": 1,
    }


def softmax(scores):
    return np.exp(scores) / np.exp(scores).sum(1, keepdims=True)


@pytest.mark.parametrize(
    ("recorded", "flag"), [("acting", None), ("retrained", "propensity_audit"), ("softened", "propensity_shortfall")]
)
def test_the_audit_flags_propensities_from_another_model(spark, configure, recorded, flag):
    rng = np.random.default_rng(0)
    context, weights = rng.normal(size=(20_000, 4)), rng.normal(size=(4, 6))
    models = {"acting": weights, "retrained": weights + rng.normal(size=(4, 6)) / 2, "softened": weights / 3}
    action, _ = worlds.draw(softmax(context @ weights), rng)
    propensity = softmax(context @ models[recorded])[np.arange(20_000), action]
    result = validate(configure({"item": action, "p": propensity, "click": action % 2}), spark)
    assert result.is_valid
    assert flag in counts(result) if flag else not result.findings


def test_the_audit_allows_for_units_that_share_one_draw(spark, configure):
    log = {name: np.repeat(values, 200, axis=0) for name, values in worlds.shop(100).items()}
    assert "propensity_audit" in counts(validate(configure(log), spark))
    assert not validate(configure(log, unit="id"), spark).findings


@pytest.mark.slow
@pytest.mark.parametrize("spell", [int, str])
def test_a_repeated_id_is_found_wherever_it_lies(spark, configure, spell):
    ids = [-(2**63), -65, -64, -1, 0, 31, 32, 63, 64, 2**32, 2**63 - 1]
    for again in (-(2**63), -1, 63, 5):
        log = worlds.shop(len(ids) + 1) | {"id": pa.array([spell(one) for one in (*ids, again)])}
        assert counts(validate(configure(log, id="id"), spark)).get("duplicate_id", 0) == (again in ids)


@pytest.mark.slow
def test_a_sparse_vector_needs_one_index_for_each_value(spark, configure):
    indices = [[1, 2], [0, 3], [1, None, 2], [1, None], [1], [-1, 2]]
    log = worlds.shop(len(indices)) | {"words": pa.array([{"indices": one, "values": [0.5, 0.5]} for one in indices])}
    assert counts(validate(configure(log, features=["words"]), spark))["feature_indices"] == 4
