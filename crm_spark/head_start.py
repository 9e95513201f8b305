"""Starting a command that has its process to itself: local Spark comes up while Python imports the command."""

import gc
import os
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from itertools import accumulate, chain
from pathlib import Path

from pyspark.sql import SparkSession

from crm_spark.cluster.session import spark_session, starts_local_spark
from crm_spark.stages.job import Progress

SMALL_LOG_BYTES = 16 << 20
# On a small log, no query runs long enough to repay Java's optimising compiler, which would keep a core busy.
QUICK_JAVA = "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=256m"
DAEMON = {"spark.python.daemon.module": "crm_spark.cluster.daemon"}


def is_small(paths: Sequence[str]) -> bool:
    """False where the size is not at hand, as for a table, a glob or a remote file."""

    def sizes(path: Path) -> Iterator[int]:
        return chain.from_iterable(map(sizes, path.iterdir())) if path.is_dir() else iter([path.stat().st_size])

    each = chain.from_iterable(sizes(Path(path)) for path in map(os.path.expanduser, paths))
    try:
        return bool(paths) and all(total <= SMALL_LOG_BYTES for total in accumulate(each))
    except OSError:
        return False


@contextmanager
def head_start(
    command: str,
    name: str,
    settings: Mapping[str, str | bool],
    progress: Progress,
    *,
    has_small_log: bool,
    uses_models: bool,
) -> Iterator[None]:
    """Inside, the command finds the session active. A cluster is left to the command, which first checks MLflow."""
    if not starts_local_spark(settings) or SparkSession.getActiveSession():
        yield
        return
    # Only Linux is safe to fork after these imports, and another Python may lack this package.
    preloads = uses_models and sys.platform == "linux"
    preloads &= os.environ.get("PYSPARK_PYTHON", sys.executable) == sys.executable
    if has_small_log:  # not as a Spark setting, which would replace a site's own. The user's flags come later, and win.
        os.environ["SPARK_SUBMIT_OPTS"] = f"{QUICK_JAVA} {os.environ.get('SPARK_SUBMIT_OPTS', '')}"
    progress("Starting Spark", None)
    importing = threading.Thread(target=_import, args=[command], daemon=True)
    importing.start()
    try:
        with spark_session(name, {**(DAEMON if preloads else {}), **settings}, None) as spark:
            if preloads:
                threading.Thread(target=_start_daemon, args=[spark], daemon=True).start()
            importing.join()
            yield
    finally:
        importing.join()  # Python may crash if it exits during an import


def _import(command: str) -> None:
    gc.disable()  # a million new objects, and hardly any garbage
    with suppress(Exception):  # the caller imports it again, and reports that
        import_module(f"crm_spark.commands.{command}")
    gc.freeze()
    gc.enable()


def _start_daemon(spark: SparkSession) -> None:
    with suppress(Exception):  # the command may have ended, and its own first task reports any other failure
        spark.range(1, numPartitions=1).mapInArrow(lambda batches: batches, "id long").collect()
