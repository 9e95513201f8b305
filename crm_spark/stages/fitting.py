"""From a log with folds to fitted candidates. `train` and `evaluate`'s reward model both go this way."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from safetensors import SafetensorError

from crm_spark.config.schema import LearningSettings
from crm_spark.config.stages import FitSettings
from crm_spark.errors import ConfigError, CrmSparkError
from crm_spark.estimation.days import DAY_SECONDS
from crm_spark.findings import Finding, info, warning
from crm_spark.learning.candidate import Candidate
from crm_spark.learning.engine.checkpoints import Checkpoints, unpack
from crm_spark.learning.sweep import Refit, TrainingJob
from crm_spark.learning.sweep_outcome import SweepOutcome
from crm_spark.logs.encoding import fit_context_encoding, row_identity_hash, small_sample
from crm_spark.logs.log import Log
from crm_spark.logs.split import in_fold
from crm_spark.objectives.base import TrainFold
from crm_spark.policy.models.build import build_network
from crm_spark.policy.policy import Policy
from crm_spark.policy.spec import PolicyError, Spec, UserModule
from crm_spark.spark.concurrent_queries import run_in_background
from crm_spark.spark.session import is_local, read_spark_setting, task_slots
from crm_spark.spark.training import train_on_spark
from crm_spark.spark.workers import (
    LostWorkerError,
    barrier_obstacle,
    check_workers,
    slots_if_too_few,
    why_encryption_forbids_workers,
    why_no_barriers,
)

from .job import Job
from .measure import logged_inputs
from .output import CHECKPOINTS

GPU_SHARE = "spark.task.resource.gpu.amount"
ROWS_PER_DEFAULT_WORKER = 10_000
MAX_DEFAULT_WORKERS = 8
# Early stopping reads at most about this many rows of the select fold at each check.
HELD_OUT_ROWS = 200_000
PERCENTILE_ROWS = 20_000
# The even shares of `policy.exploration: auto`.
ONE_OFF_EXPLORATION, LOOP_EXPLORATION = 0.01, 0.02
# Under `advance` a row's weight halves in this many days, unless the learner finds a half-life of its own.
HALF_LIFE_DAYS = 14
LOTS = 1 << 24  # as many as single precision tells apart


def lone_worker_notes(spark: SparkSession, workers: int | None, allow_unencrypted: bool) -> list[Finding]:
    """Return a note on why training has one worker, where it might have had more."""
    reason = why_no_barriers(spark)
    remedy = "That costs only time. Several workers need a cluster of fixed size."
    if reason is None and workers is None:
        reason = why_encryption_forbids_workers(spark, allow_unencrypted)
        remedy = "That costs only time. For several workers, set train.allow_unencrypted: true."
    if reason is None or workers == 1:
        return []
    note = warning if workers else info
    return [note("one_worker", f"Training uses one worker: {reason}.", remedy)]


def worker_count(job: Job, settings: LearningSettings, rows: int) -> int:
    """Return how many ranks train on so many rows, or refuse a number that the session cannot run."""
    if why_no_barriers(job.spark):
        return 1
    on_gpus = settings.device == "cuda"
    gpu_share = float(read_spark_setting(job.spark, GPU_SHARE) or 1) if on_gpus else 1
    if gpu_share < 1 and settings.workers != 1:
        raise ConfigError(
            f"{GPU_SHARE} is {gpu_share:g}, but workers cannot share a GPU. Set it, or train.workers, to 1."
        )
    if settings.workers is not None:
        check_workers(job.spark, settings.workers, job.attempts.allow_unencrypted)
        return settings.workers
    if barrier_obstacle(job.spark, job.attempts.allow_unencrypted):
        return 1
    if on_gpus and is_local(job.spark):  # a local session's slots count its cores, and say nothing of its GPUs
        return 1
    return max(1, min(task_slots(job.spark) or 1, MAX_DEFAULT_WORKERS, rows // ROWS_PER_DEFAULT_WORKER))


def describe_fold(train: Log, rows: int) -> TrainFold:
    """Measure the train fold's losses and propensities. A page counts as a row for each slot."""
    slots = train.by_slot()
    if slots is not train:
        rows = slots.frame.count()
    loss = 1 - slots.rewards[0]
    weight = slots.row_weight
    moments = [F.sum(loss * weight) / F.sum(weight), F.max(loss), F.stddev_pop(loss), F.avg(loss)]
    deciles = F.percentile("log_propensity", [0.1, 0.9])
    with run_in_background(
        slots.frame.sparkSession, lambda: small_sample(slots, rows, PERCENTILE_ROWS).agg(deciles).collect()
    ) as of_propensities:
        mean, worst, spread, unweighted_mean = slots.frame.agg(*moments).collect()[0]
    if abs(mean - unweighted_mean) > 1e-12:
        spread = math.sqrt(slots.frame.agg(F.sum((loss - mean) ** 2 * weight) / F.sum(weight)).collect()[0][0])
    low, high = of_propensities.result()[0][0]
    # Rounded, so that the order of a sum, which follows the partitioning, does not reach the model.
    mean, spread, ratio = (float(f"{value:.9g}") for value in (mean, spread, math.exp(min(high - low, 20))))
    return TrainFold(rows, mean, spread, worst, float(f"{ratio:.3g}"))


def even_share(settings: FitSettings, is_for_loop: bool) -> float:
    """Return the share of a trained policy's probability that is spread evenly over the actions."""
    return settings.policy.even_share(LOOP_EXPLORATION if is_for_loop else ONE_OFF_EXPLORATION)


def untrained_policy(fitting: FitSettings, train: Log, fold: TrainFold, is_for_loop: bool = False) -> Policy:
    """Return a policy with no weights, whose encoder and actions are fitted on the train fold."""
    settings = fitting.policy
    module = None
    if settings.module:
        source = fitting.module_source or ""
        module = UserModule(source=source, class_name=settings.module.name, arguments=settings.module.arguments)
    actions, items = train.actions.fit(fold.rows, settings)
    spec = Spec(
        inputs=fit_context_encoding(train, fold.rows, settings),
        actions=actions,
        hidden=settings.hidden,
        embedding_size=settings.embedding_size,
        module=module,
        exploration=even_share(fitting, is_for_loop),
        reward_mean=1 - fold.mean_loss,
        reward_spread=fold.loss_spread,
    )
    if spec.module is not None and spec.inputs.slots:
        wide = ", ".join(repr(feature.name) for feature in spec.inputs.features if feature.slots)
        raise ConfigError(f"policy.module takes dense inputs only, but these are sparse or have many values: {wide}.")
    try:
        build_network(spec)
    except PolicyError as error:
        raise ConfigError(str(error)) from None
    return Policy(spec, {}, items=items)


@dataclass(frozen=True)
class Fitter:
    """Runs training jobs on Spark for one untrained policy, and tries again where a worker is lost."""

    job: Job
    settings: LearningSettings
    template: Policy
    workers: int
    frozen_at: float | None = None  # under `advance`, the time from which a row's age is counted

    def fit(
        self, training: TrainingJob, log: Log, select_rows: int, stage: str, key: str | None = None
    ) -> SweepOutcome:
        """Train on the log's train fold, stopping early by its select fold. `stage` is shown as progress.

        With a `key`, the work is checkpointed under it, and what an earlier attempt did is never done again.
        """
        log = replace(log, frame=_with_training_columns(log, select_rows)).for_weights()
        frame = log.frame.withColumns({"loss": 1 - log.rewards[0]} | _weight_and_age(log, self.frozen_at))
        if "slot" in frame.columns:
            frame = frame.withColumn("order", F.xxhash64("order", "slot"))
        self.job.report_progress(stage)
        if key is None:
            return self._train_with_retries(training, log, frame, stage, None)
        with suppress(SafetensorError):  # there is none, or it was cut short
            finished = SweepOutcome.from_bytes(self.job.output.read(_finished_path(key)) or b"", training.learners)
            return replace(finished, was_stored=True)
        checkpoints = Checkpoints(self.job.output, f"{CHECKPOINTS}/{key}")
        outcome = replace(self._train_with_retries(training, log, frame, stage, checkpoints), workers=self.workers)
        self.job.output.write(_finished_path(key), outcome.to_bytes())
        return outcome

    def refit(self, candidate: Candidate, log: Log, key: str | None = None) -> Candidate | None:
        """Return the candidate fitted on all of this log's rows, or None if it diverges or fails the S_j check."""
        log = replace(log, frame=log.frame.withColumn("fold", F.lit("train")))
        (refitted,) = self.fit(Refit(candidate), log, 0, "Refitting", key).candidates
        return None if refitted.diverged else refitted

    def workers_of(self, key: str) -> int:
        """Return how many workers the sweep under `key` has: those that finished it, if an earlier attempt did."""
        with suppress(SafetensorError):
            _, details = unpack(self.job.output.read(_finished_path(key)) or b"")
            return int(details["workers"])
        return self.workers

    def _train_with_retries(
        self, training: TrainingJob, log: Log, frame: DataFrame, stage: str, checkpoints: Checkpoints | None
    ) -> SweepOutcome:
        """Run the training job on Spark, and again from its checkpoints each time that it loses a worker."""
        inputs = logged_inputs(log, [self.template])
        on_progress = partial(self.job.report_progress, stage)
        on_gpus = self.settings.device == "cuda"
        retries = 0
        while True:
            try:
                return train_on_spark(
                    frame, self.template, training, inputs, self.workers, on_progress, checkpoints, on_gpus
                )
            except LostWorkerError as error:
                retries += 1
                self._require_retry_possible(retries, error)

    def _require_retry_possible(self, retry: int, error: LostWorkerError) -> None:
        """Raise if the retries are used up or too few task slots are left, and otherwise announce this retry."""
        allowed = self.job.attempts.retries
        if retry > allowed:
            raise LostWorkerError(
                f"Training lost a worker, and train.retries is used up. Check the executors' memory, and that they "
                f"reach each other on any port. Then run again, which goes on from the last checkpoint. {error}"
            ) from error
        self.job.report_progress(f"A worker was lost: retry {retry} of {allowed}")
        slots = slots_if_too_few(self.job.spark, self.workers)
        if slots is not None:
            raise CrmSparkError(
                f"An executor was lost, which leaves {slots} task slots for {self.workers} workers. Run again once it "
                "is replaced, which goes on from the last checkpoint."
            ) from error


def _finished_path(key: str) -> str:
    return f"{CHECKPOINTS}/{key}/finished.safetensors"


def _with_training_columns(log: Log, select_rows: int) -> DataFrame:
    """Return the train fold and a bounded sample of the select fold, with `order`, `lot` and `held_out`."""
    identity = F.col("unit") if log.settings.unit else row_identity_hash(log)
    lot = F.pmod(F.xxhash64(F.lit("lot"), identity), F.lit(LOTS)) / LOTS
    columns = {"order": row_identity_hash(log), "lot": lot, "held_out": F.col("fold") == "select"}
    frame = in_fold(log, "train", "select").frame.withColumns(columns)
    if select_rows <= HELD_OUT_ROWS:
        return frame
    return frame.where(~F.col("held_out") | (F.pmod(F.xxhash64("order"), F.lit(select_rows)) < HELD_OUT_ROWS))


def _weight_and_age(log: Log, frozen_at: float | None) -> dict[str, Column]:
    """Return each row's `age` in whole days, and its `weight`, which falls with that.

    The weights average 1, since training compares errors with the rewards' variance.
    """
    age = F.lit(0)
    weight = log.row_weight
    if frozen_at is not None:
        age = F.ceil((frozen_at - F.col("time")) / DAY_SECONDS) - 1
        weight *= F.pow(0.5, age / HALF_LIFE_DAYS)
    is_even = frozen_at is None and not log.settings.weight
    mean = None if is_even else log.frame.agg(F.avg(weight)).collect()[0][0]
    return {"age": age, "weight": weight / float(f"{mean or 1:.6g}")}
