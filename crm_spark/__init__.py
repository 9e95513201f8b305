"""Learn and gate decision policies from logged bandit feedback.

Each command is a function that takes a config (a YAML path, a mapping or a `Config`), and optionally a SparkSession or
a DataFrame.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from crm_spark.version import __version__ as __version__

if TYPE_CHECKING:
    from crm_spark.commands.advance import advance
    from crm_spark.commands.doctor import doctor
    from crm_spark.commands.evaluate import evaluate
    from crm_spark.commands.export import export
    from crm_spark.commands.gate import gate
    from crm_spark.commands.init import init
    from crm_spark.commands.promote import promote
    from crm_spark.commands.readout import readout
    from crm_spark.commands.recompute import recompute
    from crm_spark.commands.register import register
    from crm_spark.commands.rollback import rollback
    from crm_spark.commands.run import run
    from crm_spark.commands.score import score
    from crm_spark.commands.status import status
    from crm_spark.commands.train import train
    from crm_spark.commands.validate import validate
    from crm_spark.config import Config, load_config
    from crm_spark.errors import ConfigError, CrmSparkError, InvalidDataError
    from crm_spark.live.decider import Decider
    from crm_spark.online_test import OnlineTest

__all__ = [
    "Config", "ConfigError", "CrmSparkError", "Decider", "InvalidDataError", "OnlineTest", "advance", "doctor",
    "evaluate", "export", "gate", "init", "load_config", "promote", "readout", "recompute", "register", "rollback",
    "run", "score", "status", "train", "validate",
]  # fmt: skip

# The module of each public name that is not a command.
_MODULES = {
    "Config": "config",
    "load_config": "config",
    "ConfigError": "errors",
    "CrmSparkError": "errors",
    "Decider": "live.decider",
    "InvalidDataError": "errors",
    "OnlineTest": "online_test",
}


def __getattr__(name: str) -> Any:
    """Import a public name on its first use, since Spark, torch and MLflow each take a second or more to load."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = _MODULES.get(name, f"commands.{name}")
    return getattr(import_module(f"{__name__}.{module}"), name)
