"""The `train` step: sweep, check, select, log and register."""

from dataclasses import asdict, replace
from typing import Any

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from crm_spark.config import Config, ConfigSource, load_config
from crm_spark.errors import ConfigError, InvalidDataError
from crm_spark.estimation.estimators import Estimate
from crm_spark.estimation.plan import Outcome, Plan
from crm_spark.estimation.selection import normaliser_band, overfitting, selection_score, standing
from crm_spark.estimation.statistics import Cell, merge_cells
from crm_spark.estimation.summary import PolicySummary, summarise
from crm_spark.findings import Finding
from crm_spark.learning.defaults import TrainFold, recipe_for
from crm_spark.learning.loop import Trained
from crm_spark.learning.recipe import Recipe
from crm_spark.learning.sweep import best_of, without_hidden_layers
from crm_spark.logs.identity import seen_rows
from crm_spark.logs.roles import Log
from crm_spark.logs.split import FoldSize, fold_sizes, in_fold, split_rule, stable_cap, with_folds
from crm_spark.logs.validation import Profile
from crm_spark.policy.policy import GREEDY_SHARPNESS, Policy
from crm_spark.report.plots import sweep_plot
from crm_spark.results import SplitRule, SweepRun, Training, TrainResult
from crm_spark.tracking.model import Model
from crm_spark.tracking.registry import log_model, pin, register
from crm_spark.tracking.runs import log_sweep_run, log_training
from crm_spark.tracking.store import STEP_TAG

from .fitting import describe_fold, fit, read_module, untrained_policy, worker_count
from .job import Job, Progress, open_job
from .measure import measure, require_inputs, typical_reward
from .output import statistics_to_parquet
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
    workers = worker_count(job, sizes["train"].rows)
    _require_rows(sizes, profile)
    fold = describe_fold(in_fold(log, "train"), sizes["train"].rows)
    template = (
        _continued(job, log, rule, fold)
        if config.train.start_from
        else untrained_policy(job, in_fold(log, "train"), fold)
    )
    # A reward model's outputs are no policy's scores, so the warm start first turns them into some.
    is_warm = bool(template.weights) and template.sharpness == 1
    try_linear = not template.weights and "hidden" not in config.policy.model_fields_set
    recipe = recipe_for(config.train, template.spec, fold, config.seed, is_warm, try_linear)

    with job.store.run("train", {STEP_TAG: "train", "data_fingerprint": profile.fingerprint or ""}) as run_id:
        outcome = fit(job, log, sizes["select"].rows, template, recipe, workers, "Training")
        if outcome.is_linear:
            template = replace(template, spec=without_hidden_layers(template.spec))
        baseline = best_of(outcome.reward_models)
        members = [*outcome.policies]
        if "reward_model" in config.train.objectives:
            members.append(baseline or outcome.reward_models[0])
        policies = {str(index): _as_policy(template, one) for index, one in enumerate(members) if not one.diverged}
        reward_model = _as_policy(template, baseline) if baseline else None

        job.stage("Scoring the sweep")
        plan = Plan(
            outcomes=log.outcomes[:1],
            pivot=typical_reward(log),
            unit_cap=stable_cap(max(sizes["train"].largest_unit, sizes["select"].largest_unit))
            if log.is_clustered
            else None,
            switch=config.evaluate.clip if reward_model else None,
            against_reward_model=reward_model is not None,
        )
        cells = _measure_sweep(log, policies, reward_model, plan)
        job.output.write(
            f"statistics/train-{run_id}.parquet", statistics_to_parquet(cells, dict.fromkeys(policies, plan))
        )
        summaries = [
            {name: _summary(cells, str(index), name, plan, config) for name in ("train", "select")}
            for index in range(len(members))
        ]
        runs = [_sweep_run(one, found, log.outcomes[0], config) for one, found in zip(members, summaries, strict=True)]
        kept = [index for index, run in enumerate(runs) if not run.discarded]
        winner = max(
            kept, key=lambda index: standing(runs[index].score, summaries[index]["select"], config.train), default=None
        )

        job.stage("Logging to MLflow")
        for index, member in enumerate(members):
            run = runs[index].model_copy(update={"selected": index == winner})
            runs[index] = run.model_copy(update={"run_id": log_sweep_run(job.store, run_id, run, member.curve)})
        training = Training(
            source=job.source,
            data_fingerprint=profile.fingerprint,
            split=rule,
            folds={name: size.rows for name, size in sizes.items()},
            outcome=log.outcomes[0],
            logged=next((found["select"].logged.value for found in summaries if found["select"].rows), None),
            sweep=tuple(runs),
            notes=(*profile.findings, *_grid_notes(runs)),
        )
        log_training(job.store, run_id, config, training, _settings(recipe, workers), sweep_plot(training))
        seen = seen_rows(log, profile.rows, template.spec.columns)
        for name, policy in policies.items() if config.train.keep_runs else ():
            log_model(job.store, runs[int(name)].run_id or "", Model(policy, None, training, seen))
        model_uri = (
            None
            if winner is None
            else register(job.store, run_id, Model(policies[str(winner)], reward_model, training, seen))
        )
    result = TrainResult(**dict(training), run_id=run_id, model_uri=model_uri, tracking_uri=job.store.public_uri)
    job.output.write_result("train", result)
    return result


def _require_rows(sizes: dict[str, FoldSize], profile: Profile) -> None:
    if not (sizes["train"].rows and sizes["select"].rows):
        counts = ", ".join(f"{size.rows} {name}" for name, size in sizes.items())
        message = f"There are too few rows, or units, to fill the folds: {counts}."
        finding = Finding(check="too_few_rows", severity="error", message=message, remedy="Train on a larger log.")
        raise InvalidDataError([finding, *profile.findings], profile.rows, 0)


def _continued(job: Job, log: Log, rule: SplitRule, fold: TrainFold) -> Policy:
    """The stored policy, with its own encoder and network, as the point that the sweep starts from."""
    start = pin(job.store, job.config.train.start_from or "")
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


def _as_policy(template: Policy, trained: Trained) -> Policy:
    is_greedy = trained.member.objective == "reward_model"
    return replace(template, weights=trained.weights, sharpness=GREEDY_SHARPNESS if is_greedy else 1.0)


def _measure_sweep(log: Log, policies: dict[str, Policy], reward_model: Policy | None, plan: Plan) -> list[Cell]:
    if not policies:
        return []
    return measure(
        replace(in_fold(log, "train", "select"), outcomes=plan.outcomes),
        policies | ({"greedy": reward_model} if reward_model else {}),
        dict.fromkeys(policies, plan),
        greedy="greedy" if reward_model else None,
        reward_models=[reward_model] if reward_model else [],
        group=F.col("fold"),
        double_precision=False,
    )


def _summary(cells: list[Cell], policy: str, fold: str, plan: Plan, config: Config) -> PolicySummary:
    statistics, _ = merge_cells(cell for cell in cells if (cell.policy, cell.group) == (policy, fold))
    return summarise(plan, statistics, config.gate.confidence)


def _sweep_run(trained: Trained, folds: dict[str, PolicySummary], outcome: Outcome, config: Config) -> SweepRun:
    settings: dict[str, Any] = asdict(trained.member) | {"kept_epoch": trained.kept_epoch}
    if trained.diverged:
        return SweepRun(**settings, failed=True, discarded="training diverged: its loss or gradient was not finite")
    train_fold, select = folds["train"], folds["select"]
    problem, score = (
        overfitting(train_fold, config.train),
        selection_score(select, outcome, config.train),
    )
    # Good POEM runs have S well above 1, so only BanditNet is held to the band.
    is_banditnet = trained.member.objective == "banditnet"
    unscored = "it takes none of the select fold's actions" if score is None else None
    return SweepRun(
        **settings,
        normaliser_train=train_fold.normaliser,
        normaliser_band=normaliser_band(train_fold.normaliser, config.train),
        normaliser_select=select.normaliser,
        ess_train=train_fold.ess,
        ess=select.ess,
        ips=select.ips,
        snips=select.snips,
        doubly_robust=select.doubly_robust or Estimate(),
        score=score,
        discarded=(problem if is_banditnet else None) or unscored,
        warning=None if is_banditnet else problem,
    )


def _grid_notes(runs: list[SweepRun]) -> list[Finding]:
    grid = sorted({run.translation for run in runs if run.translation is not None})
    winner = next((run.translation for run in runs if run.selected), None)
    if winner is None or len(grid) < 2 or grid[0] < winner < grid[-1]:
        return []
    message = (
        f"The winner's translation, {winner:g}, is the {'lowest' if winner == grid[0] else 'highest'} of the grid."
    )
    remedy = "One beyond it may do better: see train.translations."
    return [Finding(check="sweep_edge", severity="info", message=message, remedy=remedy)]


def _settings(recipe: Recipe, workers: int) -> dict[str, object]:
    return asdict(recipe.schedule) | {"workers": workers, "warm_start": bool(recipe.warm_starts)}
