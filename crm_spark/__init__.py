"""Learn and gate decision policies from logged bandit feedback.

Each step takes a config (a YAML path, a mapping or a `Config`) and optionally a SparkSession or a DataFrame.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from crm_spark.config import Config, load_config
    from crm_spark.errors import ConfigError, CrmSparkError, InvalidDataError
    from crm_spark.steps.evaluation import evaluate
    from crm_spark.steps.gating import gate
    from crm_spark.steps.online import OnlineTest
    from crm_spark.steps.pipeline import run
    from crm_spark.steps.promotion import promote, rollback
    from crm_spark.steps.reading_out import readout
    from crm_spark.steps.review import recompute
    from crm_spark.steps.scoring import score
    from crm_spark.steps.starting import init
    from crm_spark.steps.training import train
    from crm_spark.steps.validation import validate

__version__ = "0.1.0"
__all__ = [
    "Config", "ConfigError", "CrmSparkError", "InvalidDataError", "OnlineTest", "evaluate", "gate", "init",
    "load_config", "promote", "readout", "recompute", "rollback", "run", "score", "train", "validate",
]  # fmt: skip

# Imported on first use, since Spark, torch and MLflow each take a second or more.
_HOMES = {
    "config": ("Config", "load_config"),
    "errors": ("ConfigError", "CrmSparkError", "InvalidDataError"),
    "steps.evaluation": ("evaluate",),
    "steps.gating": ("gate",),
    "steps.online": ("OnlineTest",),
    "steps.reading_out": ("readout",),
    "steps.promotion": ("promote", "rollback"),
    "steps.scoring": ("score",),
    "steps.pipeline": ("run",),
    "steps.review": ("recompute",),
    "steps.starting": ("init",),
    "steps.training": ("train",),
    "steps.validation": ("validate",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
