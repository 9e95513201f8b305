"""Queries that do not depend on each other, at the same time. One is then planned and compiled while another runs."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from pyspark import inheritable_thread_target
from pyspark.sql import SparkSession

from .session import is_classic

Result = TypeVar("Result")


@contextmanager
def meanwhile(spark: SparkSession, work: Callable[[], Result]) -> Iterator["Future[Result]"]:
    """`work` runs in the caller's job group, and has ended when the block has. Only `result()` raises its error."""
    # A classic session of Spark 3.5 has no tags to inherit, and is not taken as an argument.
    inheriting: Any = inheritable_thread_target
    if not (is_classic(spark) and spark.version.startswith("3.")):
        inheriting = inheritable_thread_target(spark)
    with ThreadPoolExecutor(1) as thread:
        yield thread.submit(inheriting(work))
