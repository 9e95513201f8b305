"""The policies under `evaluate.policies`, as columns and models, with the checks that their columns need."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pyspark.sql import Column
from pyspark.sql import functions as F

from crm_spark.config.schema import Target
from crm_spark.errors import ConfigError, InvalidDataError
from crm_spark.estimation.terms import MAX_WEIGHT
from crm_spark.findings import Finding
from crm_spark.logs.checks import LARGEST
from crm_spark.logs.distributions import ROUNDING, is_not_a_distribution, position
from crm_spark.logs.identity import in_sample_check
from crm_spark.logs.propensities import log_action_count
from crm_spark.logs.roles import Log, wrong_type
from crm_spark.logs.scan import RowCheck
from crm_spark.logs.values import INFINITY, outside, shape_of

from .job import Job
from .measure import Given, ratio_from_log, require_inputs

if TYPE_CHECKING:
    from crm_spark.policy.policy import Policy
    from crm_spark.tracking.registry import Pinned


@dataclass
class Targets:
    settings: dict[str, Target]
    pinned: dict[str, "Pinned"] = field(default_factory=dict)
    features: list[str] = field(default_factory=list)
    checks: list[RowCheck] = field(default_factory=list)

    @classmethod
    def of(cls, job: Job) -> "Targets":
        evaluate, log = job.config.evaluate, job.log
        targets = cls(dict(evaluate.policies))
        predicted = evaluate.reward_model.column if evaluate.reward_model else None
        numbers = [predicted, *(name for one in evaluate.policies.values() for name in (one.column, one.expected))]
        lists = [one.distribution for one in evaluate.policies.values()]
        log.table.require({name: "evaluate" for name in (*numbers, *lists) if name})
        for names, shapes, wanted in (
            (numbers, {"number", "text"}, "a number"),
            (lists, {"list"}, "a list of numbers"),
        ):
            for name in filter(None, names):
                if shape_of(log.table.type_of(name)) not in shapes:
                    raise InvalidDataError([wrong_type(name, log.table.type_of(name), wanted)])
        for name, target in evaluate.policies.items():
            targets.checks += _column_checks(log, name, target)
            if target.model:
                from crm_spark.tracking.registry import pin

                job.require_package_on_executors()
                pinned = targets.pinned[name] = pin(job.store, target.model)
                targets.features += require_inputs(log, pinned.model.policy, pinned.uri)
                seen, columns = pinned.model.seen_rows, pinned.model.policy.spec.columns
                remedy = "Set evaluate.fold: gate, or choose later rows with logs.where."
                targets.checks.append(in_sample_check(log, seen, columns, pinned.uri, remedy))
        for name in filter(None, [predicted, *(one.expected for one in evaluate.policies.values())]):
            bad, remedy = (
                outside(log.number(name), -LARGEST, LARGEST),
                "Predict the feedback for every row, in its own units.",
            )
            targets.checks.append(
                RowCheck("prediction", bad, log.table.column(name), f"have no finite {name!r}", remedy)
            )
        return targets

    def concerning(self, findings: Iterable[Finding], *names: str | None) -> tuple[Finding, ...]:
        """Those about the log, or about these policies' own models."""
        uris = {None, *(self.pinned[name].uri for name in names if name in self.pinned)}
        return tuple(finding for finding in findings if finding.model in uris)

    def resolve(self, log: Log, actions: int | None) -> dict[str, "Policy | Given"]:
        """`actions` is the number that validation counted, if they are one set for all rows."""
        return {
            name: self.pinned[name].model.policy if target.model else _given(log, name, target, actions)
            for name, target in self.settings.items()
        }


def _given(log: Log, name: str, target: Target, actions: int | None) -> Given:
    if target.distribution:
        listed = log.table.column(target.distribution).cast("array<double>")
        ids = None
        if log.settings.action.kind == "multilabel":
            marginals = F.zip_with(listed, "action", lambda p, chosen: p * chosen + (1 - p) * (1 - chosen))
            logs = F.aggregate(marginals, F.lit(0.0), lambda total, p: total + F.coalesce(F.log(p), F.lit(-INFINITY)))
            return Given(ratio_from_log(logs), distribution=listed)
        if log.settings.action.kind == "fixed":
            ids = target.actions or tuple(map(str, range(log.frame.agg(F.max(F.size(listed))).collect()[0][0] or 0)))
        return Given(_ratio(log, F.get(listed, position(log, target.actions))), distribution=listed, ids=ids)
    if target.column:
        probability = log.number(target.column)
        return Given(ratio_from_log(probability) if target.scale == "log" else _ratio(log, probability))

    log_count = log_action_count(log)
    if log_count is not None:
        if target.uniform is not True:
            raise ConfigError(f"evaluate.policies.{name}: each row has its own actions, so write `uniform: true`.")
        return Given(ratio_from_log(-log_count), uniform=F.exp(-log_count))
    if target.uniform is True and log.settings.action.kind == "fixed":
        raise ConfigError(f"evaluate.policies.{name}: give the number of actions, as in `uniform: {actions or 10}`.")
    count = actions if target.uniform is True else target.uniform
    if count is None or count < (actions or 0):
        raise ConfigError(f"evaluate.policies.{name} is uniform over {count} actions, but the log shows {actions}.")
    return Given(_ratio(log, F.lit(1 / count)), uniform=F.lit(1 / count))


def _ratio(log: Log, probability: Column) -> Column:
    if log.settings.propensity.scale == "log":
        return F.when(probability > 0, ratio_from_log(F.log(probability))).otherwise(0.0)
    return F.least(probability / F.col("propensity"), F.lit(MAX_WEIGHT))


def _column_checks(log: Log, name: str, target: Target) -> Iterator[RowCheck]:
    if target.column:
        low, high = (-INFINITY, ROUNDING) if target.scale == "log" else (0.0, 1 + ROUNDING)
        yield RowCheck(
            "policy_probability",
            outside(log.number(target.column), low, high),
            log.table.column(target.column),
            f"have no valid probability in {target.column!r}",
            f"It must be what {name!r} gives the logged action. For logarithms, set `scale: log` beside it.",
        )
    if target.distribution:
        kind, listed = log.settings.action.kind, log.table.column(target.distribution).cast("array<double>")
        if kind == "candidates" and not log.settings.action.candidates:
            raise ConfigError(
                f"evaluate.policies.{name}: a `distribution` over candidates needs logs.action.candidates."
            )
        yield RowCheck(
            "policy_distribution",
            is_not_a_distribution(log, listed, target.actions),
            listed,
            f"have a {target.distribution!r} that is not a distribution over the actions",
            "Give one probability for each candidate, label or id in `actions` (by default 0, 1, 2…).",
        )
