"""A reward model for `evaluate`: two of them, each predicting the half of the log that it never saw."""

from dataclasses import replace

from pyspark.sql import functions as F

from crm_spark.errors import InvalidDataError
from crm_spark.learning.defaults import reward_models_for, schedule_for
from crm_spark.learning.recipe import Recipe
from crm_spark.learning.sweep import best_of
from crm_spark.logs.roles import Log
from crm_spark.logs.split import fold_sizes, in_fold, key_share
from crm_spark.policy.policy import Policy

from .fitting import describe_fold, fit, untrained_policy, worker_count
from .job import Job

HELD_OUT_SHARE = 0.15


def with_halves(log: Log) -> Log:
    return replace(log, frame=log.frame.withColumn("half", (key_share(log, "half") >= 0.5).cast("long")))


def cross_fit(job: Job, log: Log) -> list[Policy]:
    """The model at index h is for the rows whose `half` is h."""
    models = []
    for half in (0, 1):
        fold = F.when(key_share(log, "held out") < HELD_OUT_SHARE, "select").otherwise("train")
        others = replace(log, frame=log.frame.where(F.col("half") != half).withColumn("fold", fold))
        sizes, train = fold_sizes(others), in_fold(others, "train")
        best = None
        if rows := sizes["train"].rows:
            template = untrained_policy(job, train, describe_fold(train, rows))
            schedule = schedule_for(job.config.train, template.spec, rows, job.config.seed)
            recipe = Recipe(schedule, reward_models=reward_models_for(job.config.train, template.spec))
            stage = f"Fitting reward model {half + 1} of 2"
            best = best_of(
                fit(job, others, sizes["select"].rows, template, recipe, worker_count(job, rows), stage).reward_models
            )
        if best is None:
            raise InvalidDataError.of(
                "reward_model", "No reward model could be fitted on this log.", "Remove evaluate.reward_model."
            )
        models.append(replace(template, weights=best.weights))
    return models
