"""One fit of the recipe on a log's train and select folds: sweep, choose and refit."""

from dataclasses import dataclass, replace

from pyspark.sql import functions as F

from crm_spark.config.stages import FitSettings
from crm_spark.estimation.days import DAY_SECONDS
from crm_spark.learning.candidate import Candidate
from crm_spark.learning.sweep import Sweep
from crm_spark.learning.sweep_outcome import SweepOutcome
from crm_spark.logs.log import Log
from crm_spark.logs.split import FoldSize, in_fold
from crm_spark.policy.policy import Policy
from crm_spark.stages.exploration import exploring_policy
from crm_spark.stages.fitting import Fitter, describe_fold, even_share, untrained_policy, worker_count
from crm_spark.stages.job import Job
from crm_spark.stages.pricing import Pricing
from crm_spark.tracking.registry import PinnedModel

from .choosing import Choice, choose
from .start_from import template_from

# Under `advance` the winner is chosen on the last days, since a model that has forgotten the others looks bad on them.
CHOOSING_DAYS = 14


@dataclass(frozen=True)
class FittedRecipe:
    """A sweep, its winner, and the policies to store."""

    template: Policy  # untrained
    sweep: Sweep
    outcome: SweepOutcome
    choice: Choice
    policy: Policy | None  # None if every run was discarded
    reward_model: Policy | None
    is_refitted: bool


def before(log: Log, frozen_at: float | None) -> Log:
    """Return the rows before a time, or all of them if there is none."""
    return log if frozen_at is None else log.where(F.col("time") < frozen_at)


def pricing_for(
    settings: FitSettings, log: Log, template: Policy, gate_units: int, is_for_loop: bool
) -> Pricing | None:
    """Return how policies keep the log's limits, or None if they need no prices. Raise if no policy can keep them."""
    return Pricing.of(log, template, gate_units, settings.policy.exploration == "auto", is_for_loop)


def served_policy(
    settings: FitSettings,
    log: Log,
    model: Candidate,
    template: Policy,
    pricing: Pricing | None,
    is_for_loop: bool,
    is_refitted: bool = True,
) -> Policy:
    """Return the policy to store for a model: priced if there are limits, and else in the loop one that explores."""
    if pricing:
        return pricing.for_serving(log, model.as_policy(template), is_refitted)
    if is_for_loop and settings.policy.exploration == "auto":
        return exploring_policy(log, model, template)
    return model.as_policy(template)


def fit_recipe(
    job: Job,
    settings: FitSettings,
    log: Log,
    sizes: dict[str, FoldSize],
    key: str,
    start: PinnedModel | None = None,
    stage: str = "Training",
    frozen_at: float | None = None,
) -> FittedRecipe:
    """Fit the recipe on the log's train and select folds. Work is checkpointed under `key`.

    Limits are kept by a margin that the units in `sizes["gate"]` can certify. `stage` is shown as progress. With
    `frozen_at` the fit is for `advance`: it reads no later row, and the newest count the most.
    """
    is_for_loop = frozen_at is not None
    log = before(log, frozen_at)
    train = in_fold(log, "train")
    fold = describe_fold(train, sizes["train"].rows)
    if start:
        template = template_from(settings, start, train, fold, even_share(settings, is_for_loop))
    else:
        template = untrained_policy(settings, train, fold, is_for_loop)
    pricing = pricing_for(settings, log, template, sizes["gate"].units, is_for_loop)

    fitter = Fitter(job, settings.train, template, worker_count(job, settings.train, sizes["train"].rows), frozen_at)
    # A stored sweep may be the work of another number of workers, whose default batch and rate were their own.
    sweep = Sweep.of(settings, template, replace(fold, workers=fitter.workers_of(key)), is_for_loop)
    outcome = fitter.fit(sweep, log, sizes["select"].rows, stage, key)

    job.report_progress("Scoring the sweep")
    recent = log if frozen_at is None else log.where(F.col("time") >= frozen_at - CHOOSING_DAYS * DAY_SECONDS)
    choice = choose(settings.train, recent, sizes, template, outcome.candidates, pricing)
    policy = choice.policies[choice.winner] if choice.winner else None
    reward_model = choice.predictor.as_policy(template) if choice.predictor else None
    refitted = None
    if choice.winner and settings.train.refit:
        refitted = fitter.refit(choice.winner, in_fold(log, "train", "select"), f"{key}/refit")
    if choice.winner and (refitted or is_for_loop or pricing):
        model = refitted or choice.winner
        policy = served_policy(settings, recent, model, template, pricing, is_for_loop, refitted is not None)
    if refitted and choice.predictor is choice.winner:
        reward_model = refitted.as_policy(template)
    return FittedRecipe(template, sweep, outcome, choice, policy, reward_model, refitted is not None)
