"""Loading what the gate judges: the candidate, the champion or the incumbent, and the validated log."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from typing import Any

from mlflow.entities.model_registry import ModelVersion
from pyspark.sql import functions as F

from crm_spark.config.stages import GateSettings
from crm_spark.config.targets import Target
from crm_spark.errors import ConfigError, InvalidDataError
from crm_spark.estimation.days import DAY_SECONDS
from crm_spark.estimation.decision import Lineage
from crm_spark.findings import Finding, warning
from crm_spark.logs.checks.policy_inputs import check_policy_inputs
from crm_spark.logs.checks.row_check import run_checks
from crm_spark.logs.checks.validation import LogProfile
from crm_spark.logs.design import declared_action_count
from crm_spark.logs.late_feedback import late_feedback_findings
from crm_spark.logs.log import Log
from crm_spark.logs.split import has_key_of, with_folds
from crm_spark.results import SplitRule
from crm_spark.stages.balanced_ips import balance_if_declared
from crm_spark.stages.importance_weights import TargetPolicy, smoothed_rival_findings
from crm_spark.stages.job import Job
from crm_spark.stages.logging_policy import identify_logger
from crm_spark.stages.mature_days import MatureDays
from crm_spark.stages.measure import require_inputs
from crm_spark.stages.targets import source_for
from crm_spark.stages.targets.base import WeightSource
from crm_spark.stages.targets.input_columns import fields_chosen_by
from crm_spark.stages.targets.model import prepare_log_for
from crm_spark.tracking.model import Fit, Model
from crm_spark.tracking.registry import PinnedModel, pin_champion, pin_model
from crm_spark.version import __version__

from .evidence import Rivals

OVER_A_MIXTURE = warning(
    "over_a_mixture",
    "With logs.balanced, the lift is over the mixture of the loggers, and the best of them may do better than that.",
    "Name the policy in use as gate.incumbent, or make it the champion.",
)


def pin_candidate(job: Job, model_uri: str) -> tuple[PinnedModel, ModelVersion]:
    """Return the candidate's model and its registry version. Raise unless it is a version of this config's model."""
    job.report_progress("Loading the models")
    candidate = pin_model(job.store, model_uri)
    name = job.store.name
    if candidate.version is None or candidate.version.name != name:
        raise ConfigError(f"gate.model must be a version of {name!r}, such as models:/{name}/1.")
    return candidate, candidate.version


def lineage_of(job: Job, candidate: PinnedModel, **fields: Any) -> Lineage:
    """Return the record of which model was judged, on which log and when. `fields` are its other fields."""
    return Lineage(
        name=job.store.name,
        model_uri=candidate.uri,
        run_id=candidate.version.run_id if candidate.version else None,
        source=job.source,
        decided_at=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        software_version=__version__,
        **fields,
    )


def _judged_split(log: Log, candidate: PinnedModel, champion: PinnedModel | None) -> SplitRule:
    """Return the candidate's split, or if only the champion was trained, the one that keeps that off its own rows."""
    if candidate.model.policy.spec.chooser and champion and not champion.model.policy.spec.chooser:
        split = champion.model.training.split
        if has_key_of(log, split):
            return split
    return candidate.model.training.split


@dataclass(frozen=True)
class GateInputs:
    """What a decision is about: the candidate, the policy that it must beat, and the validated log."""

    job: Job
    candidate: PinnedModel
    version: ModelVersion  # the candidate's
    champion: PinnedModel | None
    is_champion: bool  # whether the candidate is the champion itself, in which case `champion` is None
    incumbent: WeightSource | None  # `gate.incumbent`, while no champion has replaced it
    split: SplitRule
    log: Log  # with the folds of `split`
    profile: LogProfile

    @classmethod
    def load(cls, job: Job, settings: GateSettings, model_uri: str, profile: LogProfile | None = None) -> "GateInputs":
        """Load the policies, validate the log for what they read, and split it as the candidate's training did.

        A `profile` from this job saves validating again, unless a policy reads more than `logs.features`.
        """
        candidate, version = pin_candidate(job, model_uri)
        champion = pin_champion(job.store)
        is_champion = champion is not None and champion.uri == candidate.uri
        if is_champion:
            champion = None
        models = [candidate, champion] if champion else [candidate]

        log = job.splittable_log
        features: list[str] = []
        other_columns: list[str] = []
        fields_by_policy = {}
        for pinned in models:
            policy = pinned.model.policy
            features += require_inputs(job.log, policy, pinned.uri)
            if policy.spec.chooser:
                other_columns += policy.spec.columns
            fields_by_policy[pinned.uri] = fields_chosen_by(policy.spec.chooser)

        incumbent = None
        if settings.gate.incumbent and not champion:
            incumbent = source_for(job, "gate.incumbent", _as_served(settings.gate.incumbent, log, candidate))
            log = incumbent.prepare_log(log)
            features += incumbent.features
            other_columns += incumbent.columns_read(log.table)
            fields_by_policy[incumbent.name] = incumbent.decision_fields(log.table)

        if profile is None or not {*features, *other_columns} <= set(settings.roles.features):
            profile = job.run_validation(features, also_read=other_columns)
        for pinned in models:
            log = prepare_log_for(log, pinned)
        profile = check_policy_inputs(log, profile, fields_by_policy)
        job.report_progress("Judging")
        split = _judged_split(log, candidate, champion)
        log = balance_if_declared(job, with_folds(log, split), profile.actions)
        return cls(job, candidate, version, champion, is_champion, incumbent, split, log, profile)

    @property
    def champion_uri(self) -> str | None:
        """The URI of the champion that the candidate must beat, if there is one."""
        return self.champion.uri if self.champion else None

    def rivals(self, forerunners: Sequence[Model] = ()) -> tuple[Rivals, list[Finding]]:
        """Return the policies to measure, and notes on what limits their comparison. This may scan the log.

        `forerunners` are the fits of a trial that came before the candidate, which is their last nightly refit.
        """
        self.job.require_package_on_executors()
        champion = self.champion.model.policy if self.champion else None
        logger, logger_notes = identify_logger(self.job, self.log, self.profile, champion)
        in_use = champion or self._incumbent_weights()
        notes = [*logger_notes, *smoothed_rival_findings(in_use)]
        if self.log.balance and not in_use:
            notes.append(OVER_A_MIXTURE)
        return Rivals(self._fits(forerunners), in_use, logger, 1 + len(forerunners)), notes

    def _fits(self, forerunners: Sequence[Model]) -> tuple[Fit, ...]:
        """Return the fits that are judged, with their reward models if those predict on this log's scale.

        A trained champion may have read the earlier fits' rows, and would look too good on them.
        """
        model = self.candidate.model
        fits = [Fit(other.policy, other.reward_model, other.training.split) for other in forerunners]
        fits.append(Fit(model.policy, model.reward_model, self.split))
        if self.champion is None or self.champion.model.policy.spec.chooser:
            fits = [*next(iter(forerunners), model).earlier_fits, *fits]
        if model.training.outcome != self.log.outcomes[0]:
            fits = [replace(fit, reward_model=None) for fit in fits]
        return tuple(fits)

    def findings(self, days: MatureDays | None) -> tuple[Finding, ...]:
        """Return the findings on the log, and on its feedback's delay: for the `days` that count, or else for all."""
        late = late_feedback_findings(self.job.log) if days is None else days.findings
        return (*self.profile.findings, *late)

    def days_between(self, start: float, end: float) -> int:
        """Return the number of whole days from one time to another that the log covers."""
        first = self.log.frame.agg(F.min("time")).collect()[0][0]
        return max(0, int(end // DAY_SECONDS - max(start, first) // DAY_SECONDS))

    def _incumbent_weights(self) -> TargetPolicy | None:
        """Return the incumbent's weights, or None if there is none. Raise if some row fails its checks."""
        if self.incumbent is None:
            return None
        if checks := self.incumbent.checks(self.log):
            scanned = run_checks(self.log.frame, checks, [], {})
            if scanned.errors:
                raise InvalidDataError(scanned.findings, scanned.rows, scanned.invalid_rows)
        return self.incumbent.weights(self.log.by_slot(), self.profile.actions)

    def lineage(self, folds: dict[str, int], attempts: int) -> Lineage:
        """Return a decision's lineage, given each fold's rows and the number of earlier decisions on the gate's."""
        return lineage_of(
            self.job,
            self.candidate,
            champion_uri=self.champion_uri,
            data_fingerprint=self.profile.fingerprint,
            folds=folds,
            earlier_attempts=attempts,
            incumbent=self.incumbent.describe() if self.incumbent else None,
        )


def _as_served(incumbent: Target, log: Log, candidate: PinnedModel) -> Target:
    """Return the incumbent. If that is an even draw and nothing lists the actions, it is over the model's."""
    if incumbent.uniform is not True or log.actions.log_action_count() is not None or declared_action_count(log):
        return incumbent
    return incumbent.model_copy(update={"uniform": len(candidate.model.policy.spec.actions.ids) or True})
