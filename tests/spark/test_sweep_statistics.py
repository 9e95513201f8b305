from contextlib import ExitStack

import numpy as np
import pytest
import torch
from pyspark.sql import functions as F
from pytest import approx

from crm_spark.config.stages import FitSettings, ReadSettings
from crm_spark.estimation.statistics import merge_cells
from crm_spark.logs.reading import read_log
from crm_spark.logs.split import split_by_hash, with_folds
from crm_spark.objectives.base import TrainFold
from crm_spark.policy.models.build import build_network
from crm_spark.policy.policy import GREEDY_SHARPNESS, Policy
from crm_spark.stages import plans, sweep_statistics
from crm_spark.stages.fitting import untrained_policy
from crm_spark.stages.measure import measure
from tests import worlds


@pytest.mark.parametrize(
    ("is_rich", "has_units"),
    [(False, False), *(pytest.param(True, one, marks=pytest.mark.slow) for one in (False, True))],
)
def test_sums_taken_by_the_scoring_task_equal_sparks(spark, configure, is_rich, has_units):
    """A rich log has weights or units, a loss, a reward model, and more rows than are summed at a time."""
    rows = 4 * sweep_statistics.SUMMED_ROWS if is_rich else 500
    keys = {"weight": "kept", "reward": None, "loss": {"column": "click", "range": [-1, 3]}} if is_rich else {}
    keys |= {"weight": None, "unit": "visitor"} if has_units else {}
    more = {"kept": 1 + np.arange(rows) % 3, "visitor": np.random.default_rng(0).integers(rows // 40 + 1, size=rows)}
    config = configure(worlds.shop(rows) | more, id="id", features=["country"], **keys)
    assert_equal_sums(spark, config, rows, is_rich, 100.0 if has_units else 3.0)


@pytest.mark.slow
def test_a_pages_sums_equal_sparks(spark, configure):
    log = worlds.shop(15_000) | worlds.pages(15_000, first=(0.4, 0.25, 0.15, 0.1, 0.1), seed=1)
    config = configure(log, id="id", features=["taste", "age", "country"], action={"kind": "slate"})
    # The two ways batch the rows differently, in float32.
    assert_equal_sums(spark, config, 15_000, is_rich=True, largest_unit=1.0, tolerance=1e-6)


def assert_equal_sums(spark, config, rows, is_rich, largest_unit, tolerance=1e-9):
    log = read_log(spark, config.narrowed_to(ReadSettings), ExitStack())
    log = with_folds(log, split_by_hash(log, config.split))
    spec = untrained_policy(FitSettings.of(config), log, TrainFold(rows, 0.6, 0.5, 1.0, 2.0)).spec
    torch.manual_seed(0)
    shapes = build_network(spec).initial_weights(0)
    a, b, c = ({name: torch.randn_like(one) for name, one in shapes.items()} for _ in range(3))
    policies, model = (
        {"a": Policy(spec, a), "b": Policy(spec, b)},
        Policy(spec, c, GREEDY_SHARPNESS) if is_rich else None,
    )
    plan = plans.plan_against_logger(log, plans.unit_cap(log, largest_unit))
    plan = plans.against_reward_model(plan) if model else plan

    ours = sweep_statistics.measure_sweep(log, policies, plan, model, model)
    against = {"greedy": "greedy", "reward_models": [model]} if model else {}
    targets, planned = policies | ({"greedy": model} if model else {}), dict.fromkeys(policies, plan)
    sparks = measure(log, targets, planned, group=F.col("fold"), double_precision=False, **against)
    places = {(cell.policy, cell.group) for cell in sparks}
    assert len(places) == 6
    for place in places:
        one, other = (merge_cells(c for c in cells if (c.policy, c.group) == place)[0] for cells in (ours, sparks))
        for name, value in other:
            assert getattr(one, name) == approx(value, rel=tolerance, abs=tolerance), name
