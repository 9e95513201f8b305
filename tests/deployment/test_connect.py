"""The job as a Spark Connect client."""

import json
import socket

import pytest

from tests.deployment.conftest import SPARK_HOME
from tests.deployment.services import HOST, free_port, wait_for


def test_a_connect_client_trains_on_two_workers_and_passes_the_gate(start, job):
    if not list(SPARK_HOME.glob("jars/spark-connect_*")):
        pytest.skip("Spark 3.5 ships no Connect server: put its spark-connect jar in pyspark's jars folder.")
    port = free_port()
    settings = {"connect.grpc.binding.address": HOST, "connect.grpc.binding.port": port}
    settings |= {"ui.enabled": "false", "sql.shuffle.partitions": 2}
    options = [word for key, value in settings.items() for word in ("--conf", f"spark.{key}={value}")]
    main = "org.apache.spark.sql.connect.service.SparkConnectServer"
    connect = start("spark-submit", "--master", "local[2]", *options, "--class", main, "spark-internal")
    wait_for(lambda: socket.create_connection((HOST, port)).close() or True, "Spark Connect", unless=connect)

    config = job("connect", epochs=10).config
    process = start("crm-spark", "run", "-c", config, "--json", SPARK_REMOTE=f"sc://{HOST}:{port}", JAVA_HOME="/none")
    code = process.popen.wait(400)
    connect.kill()
    assert code == 0, process.output[-4000:]
    assert json.loads(process.log.read_text())["verdict"] == "promote"
