"""Validation that rides on the scan for statistics, against validation in scans of its own."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from crm_spark import ConfigError, InvalidDataError, evaluate, load_config
from crm_spark.commands.evaluate.scanning import Scanner
from crm_spark.config.stages import Scanning
from crm_spark.estimation.statistics import merge_cells
from crm_spark.logs.checks.riding import FIRST_ROWS
from crm_spark.stages.job import open_job

ROWS = 2 * FIRST_ROWS
POLICIES = {"evaluate": {"policies": {"new": {"column": "p_new"}, "even": {"uniform": 4}}}}


def log_of(**last):
    """Propensities on both sides of every cap of the audit, which they fail. `last` changes the last row."""
    random = np.random.default_rng(0)
    log = pd.DataFrame(
        {
            "action": random.choice(["a", "b", "c"], ROWS),
            "p": random.choice([0.5, 0.25, 0.1, 0.01, 0.001], ROWS, p=[0.5, 0.3, 0.15, 0.04, 0.01]),
            "p_new": random.random(ROWS),
            "reward": random.choice([0, 1, np.nan], ROWS),
            "time": 1.7e9 + np.arange(ROWS) * 20,
            "id": np.arange(ROWS),
        }
    )
    for name, value in last.items():
        log.loc[ROWS - 1, name] = value
    return log


@pytest.fixture
def config_of(tmp_path):
    def written(log, **keys):
        log.to_parquet(path := tmp_path / "log.parquet")
        roles = {"path": str(path), "action": "action", "propensity": "p", "reward": {"column": "reward", "missing": 0}}
        return load_config({"name": "once", "output": str(tmp_path / "out"), "logs": roles | keys} | POLICIES)

    return written


@pytest.mark.parametrize(
    ("last", "keys"),
    [
        pytest.param({"action": "d"}, {}, id="a late action"),
        pytest.param({"action": "d"}, {"propensity": {"uniform": 4}}, id="and a design", marks=pytest.mark.slow),
        pytest.param({}, {"id": "id", "time": "time"}, id="days", marks=pytest.mark.slow),
    ],
)
def test_one_scan_gives_the_findings_and_statistics_of_three(spark, config_of, last, keys):
    config = config_of(log_of(**last), **keys)
    with open_job(config, spark, None, None) as job:
        scanner = Scanner(job, Scanning.of(config))
        once, apart = scanner.check_and_scan(scanner.log), scanner.scan(scanner.log, scanner.check(scanner.log))
    assert {"feedback_filled", "propensity_audit"} <= {one.check for one in apart.findings}
    assert (once.rows, once.plans, once.findings) == (apart.rows, apart.plans, apart.findings)
    ours, theirs = (merge_cells(cell for cell in one.cells if cell.policy == "new")[0] for one in (once, apart))
    assert (ours.means, ours.comoments, ours.sums) == tuple(map(approx, (theirs.means, theirs.comoments, theirs.sums)))
    assert bool(theirs.tables) == ("id" in keys)
    for name, table in theirs.tables.items():
        assert ours.tables[name] == {key: approx(sums) for key, sums in table.items()}


@pytest.mark.slow
def test_a_late_action_can_still_refuse_a_uniform_policy(spark, config_of):
    config = load_config(config_of(log_of(action="d")), {"evaluate": {"policies": {"even": {"uniform": 3}}}})
    with pytest.raises(ConfigError, match="the log shows 4"):
        evaluate(config, spark)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("last", "check"),
    [({"p": 0.0}, "propensity_range"), ({"p_new": None}, "policy_probability"), ({"id": 0}, "duplicate_id")],
)
def test_a_bad_row_far_down_is_refused_and_never_dropped(spark, config_of, last, check):
    with pytest.raises(InvalidDataError) as refusal:
        evaluate(config_of(log_of(**last), id="id"), spark)
    assert [(one.check, one.count) for one in refusal.value.findings if one.severity == "error"] == [(check, 1)]
