import mlflow
import pytest


@pytest.fixture(scope="session")
def client(tracking_uri):
    return mlflow.MlflowClient(tracking_uri, tracking_uri)


@pytest.fixture(scope="session")
def load_pyfunc(client):
    def load(uri):
        name, version = uri.split("/")[1:]
        return mlflow.pyfunc.load_model(client.get_model_version_download_uri(name, version))

    return load
