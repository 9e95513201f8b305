"""Identifying the policy that wrote the log. A registered model counts only if it reproduces its rows' propensities."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from pyspark.sql import Column
from pyspark.sql import functions as F

from crm_spark.errors import ConfigError
from crm_spark.findings import Finding, info
from crm_spark.logs.checks.validation import LogProfile
from crm_spark.logs.log import Log
from crm_spark.logs.logger_distribution import stated_logger_distribution

from .control_variates import MAX_LISTED_ACTIONS, KnownLogger, shares_offered_column
from .job import Job
from .measure import has_same_action_space, logged_inputs

if TYPE_CHECKING:
    from crm_spark.policy.policy import Policy

MAX_MODELS = 4
# The relative error allowed in a propensity, which may have been stored in single precision.
PROPENSITY_TOLERANCE = 1e-5
UNIFORM_TOLERANCE = 1e-4
MODEL_VERSION_URI = r"^models:/[^/@]+/\d+$"


def identify_logger(
    job: Job, log: Log, profile: LogProfile, champion: "Policy | None" = None
) -> tuple[KnownLogger, list[Finding]]:
    """Return what is known of the logging policy, and a note on each model that the log wrongly names as its logger.

    Its distribution comes from the log or its design, or else from the registered versions that `logs.logger` names.
    Without `logs.logger`, the champion is tried as the logger of every row.
    """
    if log.balance:  # the mixture is one logger, and only its probability of the logged action is at hand
        return KnownLogger(), []
    label = log.logger_name
    has_logger_column = bool(log.settings.logger)
    log = log.by_slot()
    logger = KnownLogger(stated_logger_distribution(log, profile.shown, profile.design))
    if logger.stated or not log.actions.can_list_logger():
        return logger, []

    candidates = {}
    if has_logger_column:
        candidates = load_logger_models(job, log, _commonest_model_uris(log, label))
    elif champion and _can_decide(log, champion):
        candidates = {"": champion}  # the label of every row
    models, notes = _confirm_loggers(log, label, candidates)
    if not models:
        return logger, notes
    model_index = F.coalesce(*(F.when(label == uri, index) for index, uri in enumerate(models)))
    return replace(logger, models=tuple(models.values()), model=model_index), notes


def _confirm_loggers(
    log: Log, label: Column, candidates: Mapping[str, "Policy"]
) -> tuple[dict[str, "Policy"], list[Finding]]:
    """Return the models that reproduce the propensities of the rows with their label, and a note on each other one.

    A model with too many actions to list is not tried.
    """
    confirmed = {}
    notes = []
    for uri, policy in candidates.items():
        if len(policy.spec.actions.ids) > MAX_LISTED_ACTIONS:
            continue
        if _reproduces_propensities(log.where(label == uri), policy):
            confirmed[uri] = policy
        elif uri:
            message = (
                f"{uri} does not give the propensities of the rows that name it, so the bounds are wider than they "
                "could be."
            )
            notes.append(info("logger_differs", message))
    return confirmed, notes


def uniform_propensity(log: Log, actions: int | None) -> Column:
    """Return the uniform policy's propensity in each row. `actions` is the number that validation counted."""
    log_count = log.actions.log_action_count()
    if log_count is None:
        return F.lit(1 / (actions or math.inf))
    return F.exp(-log_count)


def is_logged_uniformly(log: Log, actions: int | None) -> Column:
    """Return an aggregate that is true if every row has the uniform policy's propensity.

    If every action that was taken had 1 / K, then each of the K had it.
    """
    return F.bool_and(F.abs(uniform_propensity(log, actions) / F.col("propensity") - 1) < UNIFORM_TOLERANCE)


def _commonest_model_uris(log: Log, label: Column) -> list[str]:
    """Return the `MAX_MODELS` registered versions that the most rows name as their logger."""
    uris = log.frame.select(label.alias("uri")).where(F.col("uri").rlike(MODEL_VERSION_URI))
    return [row.uri for row in uris.groupBy("uri").count().orderBy(F.desc("count"), "uri").take(MAX_MODELS)]


def load_logger_models(job: Job, log: Log, names: Sequence[str]) -> dict[str, "Policy"]:
    """Return, by URI, the policies of those loggers that are this package's versions and can decide on this log."""
    models = {}
    for uri in names:
        if not re.match(MODEL_VERSION_URI, uri):
            continue
        from crm_spark.tracking.registry import pin_model  # only now, so that evaluating columns never loads torch

        job.require_package_on_executors()
        with suppress(ConfigError):  # it was deleted, or this package did not store it
            models[uri] = pin_model(job.store, uri).model.policy
    return {uri: policy for uri, policy in models.items() if _can_decide(log, policy)}


def _can_decide(log: Log, policy: "Policy") -> bool:
    """Return whether the policy suits the log's actions, and reads only columns that validation has checked."""
    validated = {log.table.find(name) for name in (*log.settings.features, log.settings.action.offered) if name}
    reads_validated_columns = all(log.table.find(name) in validated for name in policy.spec.columns)
    return (
        has_same_action_space(log, policy)
        and not log.actions.why_unsuitable(policy.spec.actions)
        and reads_validated_columns
        and shares_offered_column(log, policy)
    )


def _reproduces_propensities(log: Log, policy: "Policy") -> bool:
    """Return whether the policy gives every row's action the propensity that was logged."""
    from crm_spark.policy.storage import to_files
    from crm_spark.spark.scoring import Scoring, score

    scored = score(log.frame, Scoring({0: to_files(policy)}, logged_inputs(log, [policy])), ["log_propensity"])
    return scored.where(F.abs(F.col("log_probability0") - F.col("log_propensity")) > PROPENSITY_TOLERANCE).isEmpty()
