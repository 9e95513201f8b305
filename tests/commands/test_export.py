"""Policies that were really trained, through ONNX Runtime and through their pyfunc."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from pytest import approx

from crm_spark import ConfigError, export, train
from tests import worlds

FEATURES = ["taste", "spend", "country", "town"]


def customers(rows, seed):
    log, rng = worlds.shop(rows, seed), np.random.default_rng(seed)
    log |= {"spend": np.where(rng.random(rows) < 0.2, np.nan, rng.lognormal(3, 2, rows))}
    log |= {"town": rng.integers(100 + 20 * seed, size=rows)}
    return log | {"country": np.where(rng.random(rows) < 0.1, None, log["country"])}


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{"learners": ["trees"]}, {"objectives": ["banditnet", "reward_model"], "translations": [0.7]}]
)
def test_onnx_runtime_gives_the_pyfuncs_probabilities(spark, configure, load_pyfunc, tmp_path, settings):
    config = configure(
        customers(3000, 0), {"train": settings}, id="id", features=FEATURES, categorical=["town"], allow_missing=True
    )
    uri, fresh = train(config, spark).model_uri, customers(2000, 1)
    result = export(config, path=tmp_path / "new/policy.onnx")
    assert (result.model_uri, [one.name for one in result.inputs]) == (uri, FEATURES)
    assert "no gate vouches" in result.findings[0].message

    served = load_pyfunc(uri).predict(pd.DataFrame({name: list(fresh[name]) for name in FEATURES}))
    text = {name: ["" if one is None else str(one) for one in fresh[name]] for name in ("country", "town")}
    inputs = {name: fresh[name] for name in FEATURES} | text
    chances, actions, unknown = onnxruntime.InferenceSession(result.path).run(None, inputs)
    assert chances == approx(np.stack(served["probabilities"]), abs=1e-7)
    assert (list(actions), set(chances.argmax(1))) == (list(served["actions"][0]), {0, 1, 2})
    assert unknown.tolist() == (fresh["town"] >= 100).tolist()


def test_nothing_to_export_and_nowhere_to_write_are_named(configure, tmp_path):
    worlds.write(tmp_path / "log.parquet", worlds.bits(10))
    for name, cause in {"policy.onnx": "no version", "": "must name a file", "log.parquet": "is no ONNX graph"}.items():
        with pytest.raises(ConfigError, match=cause):
            export(configure("log.parquet"), path=tmp_path / name)
