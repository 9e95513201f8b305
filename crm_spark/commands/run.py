"""`run`: validate, train and gate, on one reading of the log."""

from crm_spark.config import ConfigSource, load_config
from crm_spark.config.stages import GateSettings
from crm_spark.results import RunResult
from crm_spark.stages.arms import measure_arms
from crm_spark.stages.job import Data, Progress, Spark, open_job

from .gate import gate_job
from .train import Trainer


def run(
    config: ConfigSource, spark: Spark = None, data: Data = None, *, on_progress: Progress | None = None
) -> RunResult:
    """Validate the log, train a policy on it, and judge that policy, all on one reading of the log.

    The policy is registered as a new version, which becomes the challenger if it passes the gate.
    """
    config = load_config(config)
    trainer = Trainer.of(config)
    with open_job(config, spark, data, on_progress, exclusive=True) as job:
        job.require_package_on_executors()
        profile = job.run_validation()
        trained = trainer.train(job, profile)
        gated = gate_job(job, GateSettings.of(config), trained.model_uri, profile)
        # The gate has none if there was no model to judge, or if it reused a decision that was stored without them.
        arms = {} if gated.arms else dict(measure_arms(job, profile, config.gate))
        result = RunResult(**dict(trained) | dict(gated) | arms)
        job.output.write_result("run", result)
        return result
