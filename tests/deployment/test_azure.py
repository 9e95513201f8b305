"""`output` on Azurite, which like a plain Blob account cannot rename."""

import base64
import hashlib
import hmac
import os
import shutil
import socket
import subprocess
from urllib.parse import urlencode

import pytest
from pyarrow.fs import AzureFileSystem

from crm_spark.stages.output import Output
from tests.deployment.services import HOST, Process, free_port, wait_for

pytestmark = pytest.mark.programs

ACCOUNT, KEY = "tests", base64.b64encode(b"only for these tests").decode()


def account_sas():
    token = {"sp": "rwdlac", "ss": "b", "srt": "sco", "st": "", "se": "2100-01-01T00:00:00Z", "sip": "", "spr": ""}
    token["sv"] = "2019-12-12"
    signed = hmac.digest(base64.b64decode(KEY), "\n".join([ACCOUNT, *token.values(), ""]).encode(), hashlib.sha256)
    return urlencode({key: value for key, value in token.items() if value} | {"sig": base64.b64encode(signed)})


@pytest.fixture(scope="module")
def container(tmp_path_factory):
    if not shutil.which("npm"):
        pytest.skip("Azurite comes from npm.")
    folder, port = tmp_path_factory.mktemp("azurite"), free_port()
    subprocess.run(["npm", "install", "--silent", "--prefix", folder, "azurite"], check=True)
    options = ["--blobHost", HOST, "--blobPort", port, "--inMemoryPersistence", "--skipApiVersionCheck"]
    command = [folder / "node_modules/.bin/azurite-blob", *options, "--disableTelemetry"]
    server = Process(command, folder / "server.log", os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"})
    try:
        wait_for(lambda: socket.create_connection((HOST, port)).close() or True, "Azurite", unless=server)
        address = {f"{service}_storage_authority": f"{HOST}:{port}" for service in ("blob", "dfs")}
        plain = {f"{service}_storage_scheme": "http" for service in ("blob", "dfs")}
        AzureFileSystem(ACCOUNT, account_key=KEY, **address, **plain).create_dir("shop")
        yield f"abfs://{ACCOUNT}@{HOST}:{port}/shop/{{}}?enable_tls=false&{account_sas()}"
    finally:
        server.kill()


def test_files_are_written_replaced_and_removed(container):
    output, checkpoint = Output(container.format("out")), f"checkpoints/{'a1' * 12}/driver"
    for content in (b"first", b"second"):
        path = output.write("run.json", content)
    output.write(checkpoint, b"")
    assert (output.read("run.json"), output.read(checkpoint), output.read("absent")) == (b"second", b"", None)
    output.remove_checkpoints()
    assert (output.files_in(""), "sig" in path) == (["run.json"], False)
