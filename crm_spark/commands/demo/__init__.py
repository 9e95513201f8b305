"""`demo`: everything at once, on a made-up log whose truth is known."""

from pathlib import Path

import yaml

from crm_spark.config import load_config
from crm_spark.errors import ConfigError
from crm_spark.results import RunResult
from crm_spark.stages.job import Progress
from crm_spark.tracking.registry import pin
from crm_spark.tracking.store import Store, sqlite_in

from ..run import run
from . import campaign, digits

# Each writes its log, and gives its settings, the logger's true reward, and a function from a policy to its own.
EXAMPLES = {"campaign": campaign.prepare, "digits": digits.prepare}
MARKER = ".demo"


class DemoResult(RunResult):
    config: str
    true_logger_reward: float
    true_policy_reward: float | None


def _claim(output: Path) -> None:
    """Mark a folder as the demo's, unless the demo would replace a user's config or log there."""
    taken = [name for name in ("config.yaml", campaign.LOG, digits.LOG) if (output / name).exists()]
    if taken and not (output / MARKER).exists():
        raise ConfigError(f"{output / taken[0]} exists, and the demo would replace it. Give another --output.")
    output.mkdir(parents=True, exist_ok=True)
    (output / MARKER).touch()


def demo(output: Path, seed: int = 0, on_progress: Progress | None = None, example: str = "digits") -> DemoResult:
    _claim(output)
    settings, true_logger_reward, true_reward = EXAMPLES[example](output, seed)
    places = {"name": example, "output": str(output), "seed": seed}
    settings = places | settings | {"mlflow": {"tracking_uri": sqlite_in(output.resolve())}}
    (output / "config.yaml").write_text(yaml.safe_dump(settings, sort_keys=False), encoding="utf-8")
    config = load_config(output / "config.yaml")
    result = run(config, on_progress=on_progress)
    policy = pin(Store.open(config), result.model_uri).model.policy.in_double_precision() if result.model_uri else None
    reward, path = true_reward(policy) if policy else None, str(output / "config.yaml")
    return DemoResult(**dict(result), config=path, true_logger_reward=true_logger_reward, true_policy_reward=reward)
