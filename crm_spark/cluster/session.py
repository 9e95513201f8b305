"""Finding or starting a Spark session, and asking what it can run."""

import atexit
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from pyspark.sql import SparkSession

from crm_spark.errors import ConfigError, CrmSparkError

EXECUTOR_WAIT_SECONDS = 30


def jvm_log_path() -> Path:
    return Path(tempfile.gettempdir()) / f"crm-spark-{os.getpid()}.log"


@contextmanager
def spark_session(name: str, settings: Mapping[str, str | bool], given: SparkSession | None) -> Iterator[SparkSession]:
    """The given or active session, left running; else a new one, stopped afterwards."""
    existing = given or SparkSession.getActiveSession()
    if existing is not None:
        with _this_python(existing):
            yield existing
        return
    spark = start_session(name, settings)
    try:
        with _this_python(spark):
            yield spark
    finally:
        spark.stop()
    with suppress(OSError):  # it is kept only after a failure
        jvm_log_path().unlink()


@contextmanager
def _this_python(spark: SparkSession) -> Iterator[None]:
    """Local workers would otherwise run whichever python3 is on PATH, which may lack this package."""
    if not is_local(spark) or "PYSPARK_PYTHON" in os.environ:
        yield
        return
    context = spark.sparkContext
    before, context.pythonExec = context.pythonExec, sys.executable
    try:
        yield
    finally:
        context.pythonExec = before


def start_session(name: str, settings: Mapping[str, str | bool]) -> SparkSession:
    builder = SparkSession.builder.appName(f"crm_spark {name}")
    # Recording every Column's call site triples the time that it takes to build a wide aggregation.
    options: dict[str, str | bool] = {"spark.python.sql.dataFrameDebugging.enabled": False}
    if {"PYSPARK_GATEWAY_PORT", "SPARK_REMOTE"} & set(os.environ) or "spark.remote" in settings:
        # spark-submit, or a Connect server, owns the JVM and its settings.
        return builder.config(map={**options, **settings}).getOrCreate()

    home = os.environ.get("JAVA_HOME")
    if not shutil.which("java", path=str(Path(home) / "bin") if home else None):
        where = f"under JAVA_HOME ({home})" if home else "on PATH"
        raise CrmSparkError(
            f"Spark needs Java 17, and there is none {where}: `apt install openjdk-17-jre-headless` or "
            "`brew install openjdk@17`."
        )
    if str(settings.get("spark.master", "local")).startswith("local"):
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
        options |= {
            "spark.master": "local[*]",
            "spark.driver.host": "127.0.0.1",
            "spark.driver.bindAddress": "127.0.0.1",
            "spark.driver.memory": "3g",
            "spark.ui.enabled": False,
            "spark.sql.shuffle.partitions": str(2 * (os.cpu_count() or 1)),
        }
    options["spark.ui.showConsoleProgress"] = False
    with _children_write_to(jvm_log_path()):
        return builder.config(map={**options, **settings}).getOrCreate()


@contextmanager
def _children_write_to(path: Path) -> Iterator[None]:
    """Processes started inside keep this file as their stdout and stderr: some JVM output ignores every log setting."""
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with path.open("ab") as log:
        try:
            for descriptor in saved:
                os.dup2(log.fileno(), descriptor)
            yield
        finally:
            for descriptor, original in saved.items():
                os.dup2(original, descriptor)
                os.close(original)


@contextmanager
def sql_settings(spark: SparkSession, settings: Mapping[str, str]) -> Iterator[None]:
    """Apply settings for one job, and give the session back as it was."""
    before = {key: spark.conf.get(key, None) for key in settings}
    for key, value in settings.items():
        spark.conf.set(key, value)
    try:
        yield
    finally:
        with suppress(Exception):  # a dead JVM must not hide the error that killed it
            for key, previous in before.items():
                spark.conf.unset(key) if previous is None else spark.conf.set(key, previous)


def is_local(spark: SparkSession) -> bool:
    master = spark.conf.get("spark.master", None) or ""
    return _is_classic(spark) and master.partition("[")[0] == "local"


def task_slots(spark: SparkSession) -> int | None:
    """How many tasks can run at once, where the session can say."""
    if not _is_classic(spark):
        return None
    context = spark.sparkContext._jsc.sc()
    return int(context.maxNumConcurrentTasks(context.resourceProfileManager().defaultResourceProfile()))


def barrier_obstacle(spark: SparkSession, allow_unencrypted: bool) -> str | None:
    """Why several training workers cannot run here, with the setting to change."""

    def enabled(key: str) -> bool:
        return (spark.conf.get(key, None) or "").lower() == "true"

    if enabled("spark.dynamicAllocation.enabled") and not is_local(spark):
        return "Spark's barrier mode does not run with dynamic allocation: set spark.dynamicAllocation.enabled=false"
    encrypted = [key for key in ("spark.ssl.enabled", "spark.network.crypto.enabled") if enabled(key)]
    if encrypted and not allow_unencrypted:
        return f"{encrypted[0]} is on, but workers exchange gradients in the clear: set train.allow_unencrypted: true"
    return None


def check_workers(spark: SparkSession, workers: int, allow_unencrypted: bool) -> None:
    """Spark itself would retry an oversized barrier job for ten minutes without a word."""
    if workers == 1:
        return
    if obstacle := barrier_obstacle(spark, allow_unencrypted):
        raise ConfigError(f"train.workers is {workers}. {obstacle}, or set train.workers: 1.")
    deadline = time.monotonic() + (0 if is_local(spark) else EXECUTOR_WAIT_SECONDS)
    while (slots := task_slots(spark)) is not None and slots < workers:
        if time.monotonic() >= deadline:
            raise ConfigError(
                f"train.workers is {workers}, but Spark has {slots} task slots and all workers must run at once. "
                "Lower train.workers, or give Spark more cores."
            )
        time.sleep(1)


def stop_barrier_timer_at_exit(spark: SparkSession) -> None:
    """In Spark 3.5, a barrier task leaves a timer thread that keeps a local spark-submit from ever ending."""
    if not (is_local(spark) and spark.version.startswith("3.")):
        return
    jvm = spark.sparkContext._jvm
    assert jvm is not None

    @atexit.register
    def stop() -> None:
        with suppress(Exception):  # the JVM may be gone already
            companion = getattr(getattr(jvm.org.apache.spark, "BarrierTaskContext$"), "MODULE$")
            getattr(companion, "org$apache$spark$BarrierTaskContext$$timer")().cancel()


def _is_classic(spark: SparkSession) -> bool:
    return not type(spark).__module__.startswith("pyspark.sql.connect")
