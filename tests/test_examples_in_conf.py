"""The configs that the guides to pages, prices, loggers and catalogues point to."""

from pathlib import Path

import numpy as np
import pytest

from crm_spark import evaluate, load_config, run
from tests import worlds

CONF = Path(__file__).parent.parent / "conf"
pytestmark = pytest.mark.slow


@pytest.fixture
def config_for(tmp_path, tracking_uri):
    def build(name, log, *layers):
        logs = {"path": worlds.write(tmp_path / "log.parquet", log)}
        own = {
            "name": f"conf_{name}",
            "output": tmp_path / "out",
            "mlflow": {"tracking_uri": tracking_uri},
            "logs": logs,
        }
        return load_config(CONF / f"{name}.yaml", own, *layers)

    return build


@pytest.mark.parametrize(
    ("name", "log", "names"),
    [
        ("pages", worlds.pages(5000), {"id": "page_id", "item": "items", "p": "propensities", "click": "clicks"}),
        ("prices", worlds.prices(5000), {"id": "offer_id", "item": "price", "p": "density", "click": "paid"}),
    ],
    ids=["pages", "prices"],
)
def test_a_policy_is_trained_and_judged(spark, config_for, name, log, names):
    columns = {new: log[old] for old, new in names.items()}
    columns |= {"device": np.where(log.get("is_rich", log["id"] % 2), "desktop", "phone"), "visits": log["id"] % 7}
    quick = {"train": {"epochs": 3, "objectives": "reward_model", "learners": "network", "refit": False}}
    result = run(config_for(name, columns, quick), spark)
    assert result.policy.snips.value > result.policy.logged.value


def test_the_loggers_are_balanced(spark, config_for):
    log = worlds.two_loggers()
    findings = evaluate(config_for("loggers", log | {"logged_by": log["by"]}), spark).findings
    assert [one.check for one in findings] == ["loggers_balanced"]


def test_the_catalogue_gets_marginalised_estimates(spark, config_for, tmp_path):
    rng = np.random.default_rng(0)
    shown, logger = rng.random((1000, 300)).argsort()[:, :12], rng.dirichlet(np.ones(12), 1000)
    place, p = worlds.draw(logger, rng)
    item = shown[np.arange(1000), place]
    log = {"item": item, "shown": shown, "p": p, "probabilities": logger, "click": rng.integers(0, 2, 1000)}
    items = worlds.write(tmp_path / "items.parquet", {"sku": np.arange(300), "category": np.arange(300) % 4})
    found = evaluate(config_for("catalogue", log, {"logs": {"action": {"items": {"path": items}}}}), spark).policies[
        "even"
    ]
    is_alike = shown % 4 == item[:, None] % 4
    assert found.marginalised_ips.value == pytest.approx(
        np.mean(is_alike.mean(1) / (logger * is_alike).sum(1) * log["click"])
    )
