import logging
import os
import sqlite3
from pathlib import Path

import pytest
from hypothesis import settings
from sqlalchemy import Engine, event

from tests import spark_settings

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR"] = "false"
# So that Spark's workers can import what a test defines.
os.environ["PYTHONPATH"] = os.pathsep.join(
    [str(Path(__file__).parent.parent), *filter(None, [os.getenv("PYTHONPATH")])]
)
# Training takes a thread for each core. By default these spin while they wait for one whose core another test has.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.pop("MLFLOW_TRACKING_URI", None)
os.environ["SPARK_SUBMIT_OPTS"] = f"{spark_settings.JAVA_FLAGS} {os.getenv('SPARK_SUBMIT_OPTS', '')}"
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

SHORT_TESTS = ("tests/logs/", "tests/policy/", "tests/spark/")


def pytest_collection_modifyitems(items):
    """Put the files of few, long tests first, so that two processes finish at about the same time.

    It matters to `make test-slow`, where xdist hands the files out in this order.
    """
    items.sort(key=lambda item: item.nodeid.startswith(SHORT_TESTS))


@event.listens_for(Engine, "connect")
def _do_not_wait_for_the_disk(connection, record):
    if isinstance(connection, sqlite3.Connection):
        connection.execute("PRAGMA synchronous = OFF")


@pytest.fixture(autouse=True)
def _logging_is_on():
    """Undo the command line's silencing of the libraries, which would last beyond its own test."""
    logging.disable(logging.NOTSET)


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    from crm_spark.spark.session import start_session

    warehouse = {"spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse"))}
    session = start_session("tests", spark_settings.SESSION | warehouse)
    yield session
    session.stop()


@pytest.fixture(scope="module")
def interpreted_sql(spark):
    """Make Spark interpret a file's queries, which is quicker than compiling them where logs are tiny."""
    from crm_spark.spark.session import sql_settings

    with sql_settings(spark, spark_settings.INTERPRETED):
        yield


@pytest.fixture(scope="session")
def tracking_uri(tmp_path_factory):
    """Return one real store for all tests, since creating its tables takes seconds."""
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


@pytest.fixture(scope="session")
def configure(tmp_path_factory, tracking_uri):
    """Return a function that makes a config with its own name and output, for a log like `worlds.shop`."""
    from crm_spark import load_config
    from tests.worlds import write

    def build(log, *layers, **logs):
        folder = tmp_path_factory.mktemp("job")
        path = write(folder / "log.parquet", log) if isinstance(log, dict) else log
        base = {
            "name": folder.name,
            "output": str(folder / "out"),
            "logs": {"path": path and str(path), "action": "item", "propensity": "p", "reward": "click"},
            "split": {"rolling": False},
            "policy": {"hidden": [16]},
            "train": {"epochs": 8, "learning_rate": 0.02, "workers": 1, "input_noise": 0, "weight_decay": 0.1}
            | {"refit": False},
            "mlflow": {"tracking_uri": tracking_uri},
        }
        return load_config(base, {"logs": logs}, *layers)

    return build


@pytest.fixture(scope="session")
def client(tracking_uri):
    import mlflow

    return mlflow.MlflowClient(tracking_uri, tracking_uri)


@pytest.fixture(scope="session")
def load_pyfunc(client):
    import mlflow

    def load(uri):
        name, version = uri.split("/")[1:]
        return mlflow.pyfunc.load_model(client.get_model_version_download_uri(name, version))

    return load
