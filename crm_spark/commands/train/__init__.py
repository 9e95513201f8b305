"""`train`: sweep, check, select, log and register."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

from crm_spark.config import Config, ConfigSource, load_config
from crm_spark.config.loading import redacted_yaml
from crm_spark.config.stages import SweepSettings
from crm_spark.errors import CrmSparkError, InvalidDataError
from crm_spark.estimation.days import date_of, day_of
from crm_spark.findings import Finding, info, invalid
from crm_spark.learning.learners import require_known_learners
from crm_spark.learning.sweep import Sweep
from crm_spark.learning.sweep_outcome import SweepOutcome
from crm_spark.logs.checks.validation import LogProfile
from crm_spark.logs.log import Log
from crm_spark.logs.row_sketches import sketch_training_rows
from crm_spark.logs.sources.changes import find_source_change
from crm_spark.logs.split import BY_FILE_NAME, BY_PLACE, FoldSize, fold_sizes, with_folds
from crm_spark.report.plots import sweep_plot
from crm_spark.results import SweepOrigin, Training, TrainResult
from crm_spark.spark.concurrent_queries import run_in_background
from crm_spark.stages.balanced_ips import balance_if_declared
from crm_spark.stages.fitting import lone_worker_notes
from crm_spark.stages.job import Data, Job, Progress, Spark, open_job
from crm_spark.stages.splitting import Splits, choose_splits
from crm_spark.tracking.model import Fit, Model
from crm_spark.tracking.registry import TRAINING_KEY_TAG, PinnedModel, log_model, pin_model, register_model
from crm_spark.tracking.runs import find_earlier_training, log_sweep_run, log_training, log_winner
from crm_spark.tracking.store import STEP_TAG
from crm_spark.version import __version__

from .choosing import at_confidence, grid_edge_notes
from .fitting import FittedRecipe, fit_recipe
from .rolling import fit_earlier, is_gain_clear
from .start_from import require_unseen_gate_fold

# The other notes are about the log, which is checked afresh when a training is reused.
OWN_NOTES = ("sweep_edge", "resumed", "one_worker")


def train(
    config: ConfigSource, spark: Spark = None, data: Data = None, *, on_progress: Progress | None = None
) -> TrainResult:
    """Train the sweep and register its winner. The gate fold is not used."""
    config = load_config(config)
    trainer = Trainer.of(config)
    with open_job(config, spark, data, on_progress, exclusive=True) as job:
        return trainer.train(job, job.run_validation())


@dataclass(frozen=True)
class Trainer:
    """Trains a sweep on a checked log, and registers its winner."""

    settings: SweepSettings
    # These two reach the record, and not the model.
    logged_config: str
    confidence: float

    @classmethod
    def of(cls, config: Config) -> "Trainer":
        """Return the trainer of a config, or refuse its settings before any Spark work."""
        require_known_learners(config.train.learners)
        return cls(SweepSettings.of(config), redacted_yaml(config), config.gate.confidence)

    def train(
        self, job: Job, profile: LogProfile, frozen_at: float | None = None, may_roll: bool = True
    ) -> TrainResult:
        """Train and register, or find the version that the same settings gave on the same rows.

        With `frozen_at`, the model is for a trial on the days from then on. Without `may_roll`, it has no earlier fits.
        """
        job.report_progress("Splitting, and fitting the encoder")
        start_from = self.settings.fitting.train.start_from
        start = pin_model(job.store, start_from) if start_from else None
        splits = self._choose_splits(job, start, frozen_at)
        if not (may_roll and self.settings.split.rolling):
            splits = replace(splits, earlier=())
        log = with_folds(job.splittable_log, splits.last)
        sizes = fold_sizes(log)
        job.require_rows(profile.rows, sum(size.rows for size in sizes.values()))
        rules = [rule.model_dump() for rule in (*splits.earlier, splits.last)]
        fold_rows = [size.rows for size in sizes.values()]
        key = self.settings.key(profile.fingerprint, rules, fold_rows, start and start.digest, frozen_at)

        earlier = find_earlier_training(job.store, key)
        job.store.close_abandoned_runs()
        with _forgetting_work_on_other_rows(job):
            run_id, uri, training = earlier or self._train_afresh(job, log, profile, splits, sizes, start, key)
        job.output.remove_checkpoints()
        sweep = tuple(at_confidence(run, self.confidence, sizes) for run in training.sweep)
        notes = (*profile.findings, *job.notes, *(note for note in training.notes if note.check in OWN_NOTES))
        fields: dict[str, Any] = dict(training) | {"sweep": sweep, "notes": notes, "row_counts": profile.counts}
        result = TrainResult(
            **fields, run_id=run_id, model_uri=uri, tracking_uri=job.store.public_uri, reused=bool(earlier)
        )
        job.output.write_result("train", result)
        job.output.remember_model(uri)
        return result

    def _choose_splits(self, job: Job, start: PinnedModel | None, frozen_at: float | None) -> Splits:
        """Return the log's splits. Going on from a stored model keeps its kind, and allows no earlier fits."""
        settings = self.settings.split
        if start is None:
            return choose_splits(job, job.splittable_log, settings, frozen_at)
        stored = start.model.training.split
        if settings.by == "auto":
            settings = settings.model_copy(update={"by": stored.by})
        rule = choose_splits(job, job.splittable_log, settings, frozen_at).last
        if rule.key == BY_PLACE and stored.key in (BY_PLACE, BY_FILE_NAME):
            rule = rule.model_copy(update=stored.model_dump(include={"key", "columns"}))
        require_unseen_gate_fold(start, rule, is_trial=frozen_at is not None)
        return Splits(rule, frozen_at=frozen_at)

    def _train_afresh(
        self,
        job: Job,
        log: Log,
        profile: LogProfile,
        splits: Splits,
        sizes: dict[str, FoldSize],
        start: PinnedModel | None,
        key: str,
    ) -> tuple[str, str | None, Training]:
        """Sweep, choose, refit and record. Return the MLflow run's id, the version's URI and the training's record."""
        log = balance_if_declared(job, log, profile.actions)
        settings = self.settings.fitting
        _require_rows(sizes, profile)
        job.require_package_on_executors()
        is_for_loop = splits.frozen_at is not None
        # A trial's rows are yet to come, so the select fold stands in for them in the limits' margins.
        certified = sizes | {"gate": sizes["select"]} if is_for_loop else sizes
        fitted = fit_recipe(job, settings, log, certified, key, start, frozen_at=splits.frozen_at)
        choice = fitted.choice
        outcome = fitted.outcome
        inputs = fitted.template.spec.columns
        with run_in_background(job.spark, lambda: sketch_training_rows(log, profile.rows, inputs)) as remembered:
            needs_earlier_fits = bool(fitted.policy and splits.earlier)
            if needs_earlier_fits and self.settings.split.rolling == "auto":
                needs_earlier_fits = not is_gain_clear(choice, log, certified)
        memory, seen_rows = remembered.result()
        earlier_fits: tuple[Fit, ...] = ()
        if needs_earlier_fits:
            earlier_fits = fit_earlier(job, settings, log, splits.earlier, certified["gate"], key, is_for_loop)

        runs = tuple(choice.runs.values())
        training = Training(
            source=job.source,
            data_fingerprint=profile.fingerprint,
            split=splits.last,
            folds={name: size.rows for name, size in sizes.items()},
            outcome=log.outcomes[0],
            logged=choice.logged,
            sweep=runs,
            is_refitted=fitted.is_refitted,
            memory=memory,
            recipe=settings.recipe_key,
            frozen_at=splits.frozen_at,
            notes=(
                *profile.findings,
                *grid_edge_notes(runs),
                *_resumption_notes(outcome),
                *lone_worker_notes(job.spark, settings.train.workers, job.attempts.allow_unencrypted),
            ),
        )
        job.report_progress("Logging to MLflow")
        job.require_unchanged()
        try:
            return self._record(job, fitted, training, seen_rows, earlier_fits, key)
        except CrmSparkError:
            raise
        except Exception as error:  # each database's and object store's library has errors of its own
            raise CrmSparkError(
                f"MLflow failed. The trained sweep is kept under `output`, so run again once it is back. {error}"
            ) from error

    def _record(
        self,
        job: Job,
        fitted: FittedRecipe,
        training: Training,
        seen_rows: tuple[int, ...],
        earlier_fits: tuple[Fit, ...],
        key: str,
    ) -> tuple[str, str | None, Training]:
        """Log the sweep to MLflow, and register the winner last, so that a rerun which finds it can trust the rest."""
        store = job.store
        choice = fitted.choice
        parameters = _parameters(fitted.sweep, fitted.outcome)
        tags = {STEP_TAG: "train", TRAINING_KEY_TAG: key, "data_fingerprint": training.data_fingerprint or ""}
        frozen_at = training.frozen_at
        with store.run("train" if frozen_at is None else f"sweep to {date_of(day_of(frozen_at))}", tags) as run_id:
            if frozen_at is not None and choice.winner:
                log_winner(store, run_id, fitted.template.spec, SweepOutcome([choice.winner]).to_bytes())
                origin = SweepOrigin(
                    run_id=run_id,
                    frozen_at=frozen_at,
                    software_version=__version__,
                    is_reward_model=choice.predictor is choice.winner,
                )
                training = training.model_copy(update={"origin": origin})
            job.output.write(f"statistics/train-{run_id}.parquet", choice.statistics)
            child_ids = {
                candidate: log_sweep_run(store, run_id, run, list(candidate.curve))
                for candidate, run in choice.runs.items()
            }
            runs = [run.model_copy(update={"run_id": child_ids[candidate]}) for candidate, run in choice.runs.items()]
            training = training.model_copy(update={"sweep": tuple(runs)})
            log_training(store, run_id, self.logged_config, training, parameters, sweep_plot(training))
            if self.settings.fitting.train.keep_runs:
                for candidate, its_policy in choice.policies.items():
                    log_model(store, child_ids[candidate], Model(its_policy, None, training, seen_rows))
            if fitted.policy is None:
                return run_id, None, training
            model = Model(fitted.policy, fitted.reward_model, training, seen_rows, earlier_fits)
            uri = register_model(store, run_id, model, key)
            if uri is None:
                raise CrmSparkError("Another job has just registered this same training. Run again to reuse it.")
            return run_id, uri, training


def _parameters(sweep: Sweep, outcome: SweepOutcome) -> dict[str, object]:
    """Return the sweep's parameters for MLflow. The schedule is among them if any run took gradient steps."""
    parameters: dict[str, object] = {"workers": outcome.workers}
    if any(model.curve for candidate in outcome.candidates for model in candidate.with_dependencies()):
        parameters |= asdict(sweep.recipe.schedule)
        parameters |= {"warm_start": bool(sweep.recipe.warm_starts), "linear": outcome.is_linear}
    return parameters


@contextmanager
def _forgetting_work_on_other_rows(job: Job) -> Iterator[None]:
    """Remove the checkpoints of a training that failed on a changed log.

    A compaction keeps the rows and so the key, and the next attempt would resume from what this one misread.
    """
    try:
        yield
    except Exception:
        if find_source_change(job.require_unchanged):
            job.output.remove_checkpoints()
        raise


def _resumption_notes(outcome: SweepOutcome) -> list[Finding]:
    """Return a note if training went on from an earlier attempt's checkpoints."""
    if not (outcome.resumed_epochs or outcome.was_stored):
        return []
    done = "the whole sweep" if outcome.was_stored else f"{outcome.resumed_epochs} epochs"
    return [info("resumed", f"Training went on from an attempt that had finished {done}.")]


def _require_rows(sizes: dict[str, FoldSize], profile: LogProfile) -> None:
    if not (sizes["train"].rows and sizes["select"].rows):
        counts = ", ".join(f"{size.rows} {name}" for name, size in sizes.items())
        message = f"There are too few rows, or units, to fill the folds: {counts}."
        finding = invalid("too_few_rows", message, "Train on a larger log.")
        raise InvalidDataError([finding, *profile.findings], profile.rows, 0)
