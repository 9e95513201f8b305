"""The Spark job that trains. Each task reads its own shard; only weights return to the driver."""

import os
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import torch
import torch.distributed as dist
from pyspark import TaskContext
from pyspark.sql import DataFrame, Row
from pyspark.sql import functions as F

from crm_spark.errors import CrmSparkError
from crm_spark.learning.data import training_on
from crm_spark.learning.engine import ranks
from crm_spark.learning.engine.checkpoints import Checkpoints
from crm_spark.learning.engine.hardware import CPU, own_core
from crm_spark.learning.engine.shard import Shard
from crm_spark.learning.sweep import TrainingJob
from crm_spark.learning.sweep_outcome import SweepOutcome
from crm_spark.objectives import OBJECTIVES
from crm_spark.objectives.base import Objective
from crm_spark.policy.policy import Policy
from crm_spark.policy.spec import PolicyError
from crm_spark.policy.storage import PolicyFiles, from_files, to_files

from .arrow import map_in_arrow, raw_columns, slice_batches
from .barrier import process_group
from .gpus import claim_gpu
from .session import is_local, task_slots
from .workers import LOST_WORKER_PATTERN, LostWorkerError, cancel_if_slots_are_lost, stop_barrier_timer_at_exit

FEEDBACK_COLUMNS = ("log_propensity", "loss", "weight", "lot", "age")
PIECE_BYTES = 1 << 24
# The kinds of error that a rank may report, with the likeliest cause first.
ERRORS = ("refusal", "failure", "lost")
RESULT_SCHEMA = pa.schema([("kind", pa.string()), ("details", pa.string()), ("weights", pa.binary())])


class _ResultRow(NamedTuple):
    """One of `ERRORS` with its message, or a "piece" of the outcome's bytes with its offset."""

    kind: str
    details: str
    weights: bytes = b""


@dataclass(frozen=True)
class _TrainingTask:
    """What each rank runs on its partition."""

    template: PolicyFiles  # its weights, if it has any, are where training starts
    training: TrainingJob
    objectives: Mapping[str, Objective]  # the driver's table, to which a program may have added
    inputs: Mapping[str, str]
    workers: int
    checkpoints: Checkpoints | None
    on_gpus: bool = False
    is_local: bool = False
    threads: int | None = None
    progress_file: Path | None = None

    def __call__(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for row in self._join_and_train(batches):
            yield pa.RecordBatch.from_pylist([row._asdict()], RESULT_SCHEMA)

    def _join_and_train(self, batches: Iterable[pa.RecordBatch]) -> list[_ResultRow]:
        """Claim this task's threads and device, join the other ranks, and train."""
        context = TaskContext.get()
        assert context is not None
        with ExitStack() as stack:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(self.threads or context.cpus())
            try:
                device = claim_gpu(self.workers, self.is_local) if self.on_gpus else CPU
            except PolicyError as error:
                return [_ResultRow("refusal", str(error))]
            if self.is_local and device == CPU:
                stack.enter_context(own_core(context.partitionId(), self.workers))
            # A failure up to here is raised, since only Spark can end ranks that wait for this one to join them.
            stack.enter_context(process_group(self.workers, self.on_gpus))
            return self._train_or_report(batches, device)

    def _train_or_report(self, batches: Iterable[pa.RecordBatch], device: torch.device) -> list[_ResultRow]:
        """Train, and return an error as a row. Raised, it would reach the driver as another rank's lost connection."""
        try:
            with tempfile.TemporaryDirectory(dir=_scratch_folder()) as folder:
                return self._train(batches, Path(folder), device)
        except Exception as error:
            if self.on_gpus and self.workers > 1:
                raise  # NCCL may not notice that a rank has left, so Spark must end the others
            if isinstance(error, PolicyError):
                return [_ResultRow("refusal", str(error))]
            if isinstance(error, dist.DistError) or "/gloo/transport/" in str(error):
                return [_ResultRow("lost", str(error))]
            return [_ResultRow("failure", traceback.format_exc())]

    def _train(self, batches: Iterable[pa.RecordBatch], folder: Path, device: torch.device) -> list[_ResultRow]:
        """Run the training job on this rank's rows. Rank 0 returns the outcome, in pieces that fit in a row."""
        OBJECTIVES.update(self.objectives)
        template = from_files(self.template)
        train, held_out = self._spill(batches, template, folder, device)
        ranks.all_sum(torch.zeros(1))  # on the CPU, since NCCL cannot wait this long for the slowest shard
        with training_on(train, held_out, template.weights, self._report_progress, self.checkpoints) as data:
            outcome = self.training.run(data)
        if ranks.rank() != 0:
            return []
        content = outcome.to_bytes()
        offsets = range(0, len(content), PIECE_BYTES)
        return [_ResultRow("piece", str(offset), content[offset : offset + PIECE_BYTES]) for offset in offsets]

    def _spill(
        self, batches: Iterable[pa.RecordBatch], template: Policy, folder: Path, device: torch.device
    ) -> tuple[Shard, Shard]:
        """Encode this rank's rows, and return them as a train shard and a held-out shard."""
        schema = template.encoder.schema()
        for name in FEEDBACK_COLUMNS:
            schema = schema.append(pa.field(name, pa.float32()))
        train = Shard(folder / "train.arrow", schema, device)
        held_out = Shard(folder / "held_out.arrow", schema, device)
        for rows in slice_batches(batches, [template], self.inputs):
            encoded = template.encoder.encode(raw_columns(rows, self.inputs), len(rows), rows["action"])
            feedback = [rows[name] for name in FEEDBACK_COLUMNS]
            logged = pa.RecordBatch.from_arrays([*encoded.columns, *feedback], schema=schema)
            train.append(logged.filter(pc.invert(rows["held_out"])))
            held_out.append(logged.filter(rows["held_out"]))
        train.seal()
        held_out.seal()
        return train, held_out

    def _report_progress(self, share: float) -> None:
        if self.progress_file is not None and ranks.rank() == 0:
            self.progress_file.write_text(f"{share:.4f}")


def _scratch_folder() -> str | None:
    """Return the executor's own scratch disk, which Spark cleans up even if the task is killed."""
    return os.environ.get("SPARK_LOCAL_DIRS", "").split(",")[0] or None


def train_on_spark(
    frame: DataFrame,
    template: Policy,
    training: TrainingJob,
    inputs: Mapping[str, str],
    workers: int,
    on_progress: Callable[[float], None] = lambda share: None,
    checkpoints: Checkpoints | None = None,
    on_gpus: bool = False,
) -> SweepOutcome:
    """Run a training job on so many ranks, as one barrier stage, and return its outcome.

    `frame` holds the inputs, `action`, the feedback columns, `held_out`, and `order`: a hash of the row.
    Among the feedback columns, `lot` is a hash on [0, 1) that a unit's rows share, and `age` is in days.
    """
    feedback = [F.col(name).cast("float") for name in FEEDBACK_COLUMNS]
    # Sorting by a hash shuffles a time-ordered log, and makes the result independent of the source's partitioning.
    shards = (
        frame.select(*dict.fromkeys(inputs.values()), "action", *feedback, "held_out", "order")
        .repartition(workers, "order")
        .sortWithinPartitions("order")
    )
    if workers > 1:
        stop_barrier_timer_at_exit(frame.sparkSession)
    task = _TrainingTask(to_files(template), training, OBJECTIVES, inputs, workers, checkpoints, on_gpus)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as watcher:
        progress_file = Path(folder) / "progress"
        if is_local(frame.sparkSession):
            threads = max(1, min(4, (task_slots(frame.sparkSession) or 1) // workers))
            task = replace(task, is_local=True, threads=threads, progress_file=progress_file)
        finished = threading.Event()
        watcher.submit(_relay_progress, progress_file, finished, on_progress)
        try:
            schema = "kind string, details string, weights binary"
            with cancel_if_slots_are_lost(frame.sparkSession, workers):
                rows = map_in_arrow(shards, lambda batches: task(batches), schema, barrier=workers > 1).collect()
        except Exception as error:
            lost = next(filter(LOST_WORKER_PATTERN.search, str(error).splitlines()), None)
            if lost:
                raise LostWorkerError(lost.strip()[-400:]) from error
            raise
        finally:
            finished.set()
    _raise_reported_error(rows)
    pieces = sorted(rows, key=lambda row: int(row.details))
    return SweepOutcome.from_bytes(b"".join(row.weights for row in pieces), training.learners)


def _raise_reported_error(rows: list[Row]) -> None:
    errors = [row for row in rows if row.kind in ERRORS]
    if not errors:
        return
    cause = min(errors, key=lambda row: ERRORS.index(row.kind))
    if cause.kind == "lost":
        raise LostWorkerError(cause.details)
    raise CrmSparkError(f"Training failed on a worker. {cause.details}")


def _relay_progress(progress_file: Path, finished: threading.Event, on_progress: Callable[[float], None]) -> None:
    """Pass on the share that a local rank 0 writes to a file, until the job has finished."""
    while not finished.wait(0.25):
        text = progress_file.read_text() if progress_file.exists() else ""
        if text:
            on_progress(float(text))
