"""The `train` step: sweep, check, select, log and register."""

from dataclasses import asdict, replace

from mlflow.exceptions import MlflowException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from crm_spark.config import Config, ConfigSource, load_config
from crm_spark.errors import ConfigError, CrmSparkError, InvalidDataError
from crm_spark.findings import Finding
from crm_spark.learning.defaults import TrainFold, recipe_for
from crm_spark.learning.sweep import SweepOutcome
from crm_spark.logs.identity import seen_rows
from crm_spark.logs.roles import Log
from crm_spark.logs.split import FoldSize, fold_sizes, in_fold, split_rule, with_folds
from crm_spark.logs.validation import Profile
from crm_spark.policy.policy import Policy
from crm_spark.report.plots import sweep_plot
from crm_spark.results import SplitRule, Training, TrainResult
from crm_spark.tracking.model import Model
from crm_spark.tracking.registry import Pinned, log_model, pin, register
from crm_spark.tracking.runs import TRAINING_KEY_TAG, earlier_training, log_sweep_run, log_training
from crm_spark.tracking.store import STEP_TAG

from .choosing import Choice, choose
from .fitting import CHECKPOINTS, describe_fold, fit, read_module, untrained_policy, worker_count
from .job import Job, Progress, open_job
from .measure import require_inputs
from .reruns import training_key
from .validation import checked


def train(
    config: ConfigSource,
    spark: SparkSession | DataFrame | None = None,
    data: DataFrame | None = None,
    *,
    on_progress: Progress | None = None,
) -> TrainResult:
    """Train the sweep and register its winner. The gate fold is not used."""
    with open_job(trainable(config), spark, data, on_progress) as job:
        return train_job(job, checked(job))


def trainable(source: ConfigSource) -> Config:
    config = load_config(source)
    if not config.logs.features and config.logs.action.kind != "candidates":
        raise ConfigError("logs.features: training needs the columns that the policy may look at.")
    if config.policy.module:
        read_module(config.policy.module)
    return config


def train_job(job: Job, profile: Profile) -> TrainResult:
    config = job.config
    job.stage("Splitting, and fitting the encoder")
    rule = split_rule(job.log, config.split)
    log = with_folds(job.log, rule)
    sizes = fold_sizes(log)
    job.require_rows(profile.rows, sum(size.rows for size in sizes.values()))
    start = pin(job.store, config.train.start_from) if config.train.start_from else None
    module = read_module(config.policy.module).source if config.policy.module else None
    key = training_key(
        config, profile, rule.model_dump(), [size.rows for size in sizes.values()], start and start.uri, module
    )

    earlier = earlier_training(job.store, key)
    job.store.close_abandoned_runs()
    run_id, model_uri, training = earlier or _train_afresh(job, log, profile, rule, sizes, start, key)
    job.output.remove(CHECKPOINTS)
    result = TrainResult(
        **dict(training),
        run_id=run_id,
        model_uri=model_uri,
        tracking_uri=job.store.public_uri,
        reused=earlier is not None,
    )
    job.output.write_result("train", result)
    return result


def _train_afresh(
    job: Job, log: Log, profile: Profile, rule: SplitRule, sizes: dict[str, FoldSize], start: Pinned | None, key: str
) -> tuple[str, str | None, Training]:
    config = job.config
    workers = worker_count(job, sizes["train"].rows)
    _require_rows(sizes, profile)
    job.require_package_on_executors()
    fold = describe_fold(in_fold(log, "train"), sizes["train"].rows)
    template = _continued(job, start, log, rule, fold) if start else untrained_policy(job, in_fold(log, "train"), fold)
    # A reward model's outputs are no policy's scores, so the warm start first turns them into some.
    is_warm = bool(template.weights) and template.sharpness == 1
    try_linear = not template.weights and "hidden" not in config.policy.model_fields_set
    recipe = recipe_for(config.train, template.spec, fold, config.seed, is_warm, try_linear)
    outcome = fit(job, log, sizes["select"].rows, template, recipe, workers, "Training", key)

    job.stage("Scoring the sweep")
    choice = choose(config, log, sizes, template, outcome)
    seen = seen_rows(log, profile.rows, template.spec.columns)
    training = Training(
        source=job.source,
        data_fingerprint=profile.fingerprint,
        split=rule,
        folds={name: size.rows for name, size in sizes.items()},
        outcome=log.outcomes[0],
        logged=choice.logged,
        sweep=choice.runs,
        notes=(*profile.findings, *choice.notes, *_resumption(outcome)),
    )
    settings = asdict(recipe.schedule) | {
        "workers": workers,
        "warm_start": bool(recipe.warm_starts),
        "linear": outcome.is_linear,
    }
    job.stage("Logging to MLflow")
    try:
        return _record(job, choice, training, settings, seen, key)
    except (MlflowException, OSError) as error:
        raise CrmSparkError(
            f"MLflow failed. The trained sweep is kept under `output`, so run again once it is back. {error}"
        ) from error


def _record(
    job: Job, choice: Choice, training: Training, settings: dict[str, object], seen: tuple[int, ...], key: str
) -> tuple[str, str | None, Training]:
    """The version comes last, so that a rerun which finds one can trust the rest."""
    store, tags = (
        job.store,
        {STEP_TAG: "train", TRAINING_KEY_TAG: key, "data_fingerprint": training.data_fingerprint or ""},
    )
    with store.run("train", tags) as run_id:
        job.output.write(f"statistics/train-{run_id}.parquet", choice.statistics)
        ids = [log_sweep_run(store, run_id, run, curve) for run, curve in zip(choice.runs, choice.curves, strict=True)]
        runs = tuple(run.model_copy(update={"run_id": child}) for run, child in zip(choice.runs, ids, strict=True))
        training = training.model_copy(update={"sweep": runs})
        log_training(store, run_id, job.config, training, settings, sweep_plot(training))
        for index, policy in choice.policies.items() if job.config.train.keep_runs else ():
            log_model(store, ids[index], Model(policy, None, training, seen))
        winner = next((choice.policies[index] for index, run in enumerate(runs) if run.selected), None)
        uri = register(store, run_id, Model(winner, choice.reward_model, training, seen)) if winner else None
        return run_id, uri, training


def _resumption(outcome: SweepOutcome) -> list[Finding]:
    if not (outcome.resumed_epochs or outcome.was_stored):
        return []
    done = "the whole sweep" if outcome.was_stored else f"{outcome.resumed_epochs} epochs"
    return [
        Finding(check="resumed", severity="info", message=f"Training went on from an attempt that had finished {done}.")
    ]


def _require_rows(sizes: dict[str, FoldSize], profile: Profile) -> None:
    if not (sizes["train"].rows and sizes["select"].rows):
        counts = ", ".join(f"{size.rows} {name}" for name, size in sizes.items())
        message = f"There are too few rows, or units, to fill the folds: {counts}."
        finding = Finding(check="too_few_rows", severity="error", message=message, remedy="Train on a larger log.")
        raise InvalidDataError([finding, *profile.findings], profile.rows, 0)


def _continued(job: Job, start: Pinned, log: Log, rule: SplitRule, fold: TrainFold) -> Policy:
    """The stored policy, with its own encoder and network, as the point that the sweep starts from."""
    policy, earlier = start.model.policy, start.model.training.split
    require_inputs(log, policy, start.uri)
    if (earlier.by, earlier.key, earlier.seed) != (rule.by, rule.key, rule.seed) or earlier.gate_from > rule.gate_from:
        raise ConfigError(
            f"{start.uri} was trained under another split, so it may have seen this gate fold. Use its `split` "
            "settings and key, or remove train.start_from."
        )
    if policy.spec.actions.kind == "fixed":
        unknown = in_fold(log, "train").frame.select("action").where(~F.col("action").isin(*policy.spec.actions.ids))
        if found := unknown.limit(1).collect():
            raise ConfigError(f"{start.uri} has no action {found[0].action!r}. Remove train.start_from to learn it.")
    update = {
        "exploration": job.config.policy.exploration,
        "reward_mean": 1 - fold.mean_loss,
        "reward_spread": fold.loss_spread,
    }
    return replace(policy, spec=policy.spec.model_copy(update=update))
