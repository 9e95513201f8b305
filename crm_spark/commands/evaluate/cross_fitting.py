"""A reward model for `evaluate`: two of them, each predicting the half of the log that it never saw."""

from dataclasses import replace

from pyspark.sql import functions as F

from crm_spark.config.stages import Fitting
from crm_spark.errors import InvalidDataError
from crm_spark.learning.learners import NetworkLearner
from crm_spark.learning.outcome import best_of
from crm_spark.logs.roles import Log
from crm_spark.logs.split import fold_sizes, in_fold, key_share, with_places
from crm_spark.objectives import REWARD_MODEL
from crm_spark.policy.policy import Policy
from crm_spark.stages.fitting import describe_fold, fit, untrained_policy, worker_count
from crm_spark.stages.job import Job

HELD_OUT_SHARE = 0.15


def with_halves(log: Log) -> Log:
    log = with_places(log, log.settings.features)
    return replace(log, frame=log.frame.withColumn("half", (key_share(log, "half") >= 0.5).cast("long")))


def cross_fit(job: Job, settings: Fitting, log: Log) -> list[Policy]:
    """The model at index h is for the rows whose `half` is h."""
    only = {"train": settings.train.model_copy(update={"objectives": (REWARD_MODEL,)})}
    settings, models = (
        settings.model_copy(update=only | {"policy": settings.policy.model_copy(update={"try_linear": False})}),
        [],
    )
    for half in (0, 1):
        fold = F.when(key_share(log, "held out") < HELD_OUT_SHARE, "select").otherwise("train")
        others = replace(log, frame=log.frame.where(F.col("half") != half).withColumn("fold", fold))
        sizes, train = fold_sizes(others), in_fold(others, "train")
        best = None
        if rows := sizes["train"].rows:
            described, workers = describe_fold(train, rows), worker_count(job, settings.train, rows)
            template, stage = untrained_policy(settings, train, described), f"Fitting reward model {half + 1} of 2"
            learner = NetworkLearner(settings, template, replace(described, workers=workers))
            best = best_of(
                fit(job, settings.train, others, sizes, template, {"network": learner}, workers, stage)[0].reward_models
            )
        if best is None:
            raise InvalidDataError.of(
                "reward_model", "No reward model could be fitted on this log.", "Remove evaluate.reward_model."
            )
        models.append(replace(template, weights=best.weights))
    return models
