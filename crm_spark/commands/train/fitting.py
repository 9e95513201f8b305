"""One fit of the recipe on a log's train and select folds: sweep, choose and refit."""

from dataclasses import dataclass, replace

from crm_spark.config.stages import FitSettings
from crm_spark.learning.sweep import Sweep
from crm_spark.learning.sweep_outcome import SweepOutcome
from crm_spark.logs.log import Log
from crm_spark.logs.split import FoldSize, in_fold
from crm_spark.policy.policy import Policy
from crm_spark.stages.budget import require_room, within_budget
from crm_spark.stages.fitting import Fitter, describe_fold, untrained_policy, worker_count
from crm_spark.stages.job import Job
from crm_spark.tracking.registry import PinnedModel

from .choosing import Choice, choose
from .start_from import template_from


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


def fit_recipe(
    job: Job,
    settings: FitSettings,
    log: Log,
    sizes: dict[str, FoldSize],
    key: str,
    start: PinnedModel | None = None,
    stage: str = "Training",
) -> FittedRecipe:
    """Fit the recipe on the log's train and select folds. Work is checkpointed under `key`.

    A budget is kept by a margin that the units in `sizes["gate"]` can certify. `stage` is shown as progress.
    """
    train = in_fold(log, "train")
    fold = describe_fold(train, sizes["train"].rows)
    template = template_from(settings, start, train, fold) if start else untrained_policy(settings, train, fold)
    require_room(log.costs, template)

    fitter = Fitter(job, settings.train, template, worker_count(job, settings.train, sizes["train"].rows))
    # A stored sweep may be the work of another number of workers, whose default batch and rate were their own.
    sweep = Sweep.of(settings, template, replace(fold, workers=fitter.workers_of(key)))
    outcome = fitter.fit(sweep, log, sizes["select"].rows, stage, key)

    job.report_progress("Scoring the sweep")
    choice = choose(settings.train, log, sizes, template, outcome.candidates)
    policy = choice.policies[choice.winner] if choice.winner else None
    reward_model = choice.predictor.as_policy(template) if choice.predictor else None
    refitted = None
    if choice.winner and settings.train.refit:
        refitted = fitter.refit(choice.winner, in_fold(log, "train", "select"), f"{key}/refit")
    if refitted:
        (policy,) = within_budget(log, [refitted.as_policy(template)], sizes["gate"].units)
        if choice.predictor is choice.winner:
            reward_model = refitted.as_policy(template)
    return FittedRecipe(template, sweep, outcome, choice, policy, reward_model, refitted is not None)
