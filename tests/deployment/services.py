"""Real servers on loopback, started from an installed wheel and stopped afterwards."""

import os
import signal
import socket
import subprocess
import time
import urllib.request
from contextlib import suppress
from http.client import HTTPException
from json import JSONDecodeError
from pathlib import Path

import psutil

HOST = "127.0.0.1"
# With the checkout on its path, pip takes the package for installed, and a job imports the source.
VARIABLES = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYSPARK_PYTHON")}


def free_port():
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def wait_for(find, what, seconds=240, unless=None):
    """`unless` is a process whose end means that it will never come.

    A server that is still starting may refuse, cut an answer short, or send its home page instead of JSON.
    """
    deadline = time.monotonic() + seconds
    while True:
        with suppress(OSError, HTTPException, JSONDecodeError, psutil.Error):
            if found := find():
                return found
        assert unless is None or unless.popen.poll() is None, f"It ended before {what}:\n{unless.output[-3000:]}"
        assert time.monotonic() < deadline, f"Gave up waiting for {what}."
        time.sleep(0.05)


def fetch(url, body=None):
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30) as response:
        return response.read()


class Process:
    def __init__(self, arguments, log: Path, environment):
        self.log = log
        with log.open("wb") as stream, log.with_suffix(".err").open("wb") as errors:
            self.popen = subprocess.Popen(
                list(map(str, arguments)), cwd=log.parent, env=environment, stdout=stream, stderr=errors,
                start_new_session=True,
            )  # fmt: skip

    @property
    def output(self):
        return self.log.with_suffix(".err").read_text(errors="replace") + self.log.read_text(errors="replace")

    def descendants(self, containing):
        found = []
        for child in psutil.Process(self.popen.pid).children(recursive=True):
            with suppress(psutil.Error):
                found += [child] if containing in " ".join(child.cmdline()) else []
        return found

    def kill(self):
        """With its descendants, since PySpark's daemons leave the process group."""
        if self.popen.poll() is None:
            for child in self.descendants(""):
                with suppress(psutil.Error):
                    child.kill()
        with suppress(ProcessLookupError):
            os.killpg(self.popen.pid, signal.SIGKILL)
        self.popen.wait()


class MlflowServer:
    def __init__(self, start, folder):
        self._start, self._folder, self._port = start, folder, free_port()
        self.uri = f"http://{HOST}:{self._port}"

    def start(self):
        store = ["--backend-store-uri", f"sqlite:///{self._folder}/mlflow.db"]
        store += ["--artifacts-destination", self._folder / "artifacts"]
        self.process = self._start("mlflow", "server", "--host", HOST, "--port", self._port, "--workers", 1, *store)
        wait_for(lambda: fetch(f"{self.uri}/health"), "the MLflow server", unless=self.process)
