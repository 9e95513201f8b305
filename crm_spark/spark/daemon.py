"""Spark's Python daemon, which first imports what every forked worker needs. `spark.python.daemon.module` names it."""

import gc
import sys
from contextlib import redirect_stdout
from importlib import import_module

from pyspark.daemon import manager

PRELOADED = (
    "pyspark.worker",
    "crm_spark.spark.training",
    "sympy",  # torch imports it at the first gradient step
    "crm_spark.learning.explanation",
    "crm_spark.stages.sweep_statistics",
    "crm_spark.stages.pricing",
    "crm_spark.stages.explain",
)

if __name__ == "__main__":
    gc.disable()
    with redirect_stdout(sys.stderr):  # Java reads the daemon's port from stdout
        for name in PRELOADED:
            import_module(name)
    gc.freeze()  # a worker collects after every task, which would walk all of torch
    gc.enable()
    manager()
