"""What one call of `advance` works on: the last, healthy days of the log, and the registry as it stood."""

import time
from dataclasses import dataclass

from mlflow.entities.model_registry import ModelVersion

from crm_spark.config import Config
from crm_spark.config.stages import FitSettings, SweepSettings
from crm_spark.estimation.days import DAY_SECONDS
from crm_spark.logs.checks.validation import LogProfile
from crm_spark.monitoring.health import Health, last_days
from crm_spark.stages.job import Job
from crm_spark.stages.mature_days import record_feedback_totals
from crm_spark.tracking.loop import add_lag, is_refresh, write_broken_days
from crm_spark.tracking.model import Model
from crm_spark.tracking.registry import CHALLENGER, CHAMPION, PinnedModel, pin_champion, version_with_alias
from crm_spark.tracking.trials import TrialRecord

from ..status import health_of
from ..train import Trainer
from ..train.refit import refit
from .states import Situation


@dataclass(frozen=True)
class Night:
    """One call's job and config, with what it found before it changed anything."""

    job: Job
    config: Config
    health: Health
    champion: PinnedModel | None
    challenger: ModelVersion | None  # None if the champion has that alias too
    record: TrialRecord | None

    @classmethod
    def begin(cls, job: Job, config: Config) -> "Night":
        """Check the log's last days, and narrow the job's log to the healthy ones among them."""
        job.log = last_days(job.log, config.advance.days_read)
        champion = version_with_alias(job.store, CHAMPION)
        health = health_of(job, config, champion)
        if record_feedback_totals(job):
            write_broken_days(job.store, health.broken_days)
        for lag in health.lags:
            add_lag(job.store, lag.check, lag.end, lag.days)
        job.log = health.healthy_rows(job.log)
        challenger = version_with_alias(job.store, CHALLENGER)
        if challenger and champion and challenger.version == champion.version:
            challenger = None
        return cls(job, config, health, pin_champion(job.store), challenger, TrialRecord.read(job.store))

    @property
    def open_record(self) -> TrialRecord | None:
        """The record of the trial that is under way, if there is one."""
        return self.record if self.record and not self.record.is_closed else None

    @property
    def challengers_record(self) -> TrialRecord | None:
        """The open trial's record, if its candidate has become the challenger."""
        record = self.open_record
        return record if record and self.challenger and record.run_id == self.challenger.run_id else None

    @property
    def clock_limit(self) -> float:
        """The latest time that can be sound. A stored one beyond it came from future rows that are now gone."""
        return max(self.health.days.until, time.time()) + DAY_SECONDS

    def has_todays_recipe(self, model: Model) -> bool:
        """Return whether the model was trained under the config's settings."""
        return model.training.recipe == FitSettings.of(self.config).recipe_key

    def situation(self) -> Situation:
        """Return the facts that decide this call's step."""
        record = self.challengers_record
        return Situation(
            may_promote=self.config.advance.promote,
            may_refresh=self.config.advance.refresh,
            is_champion_harmful=self.health.harm is not None,
            is_recipe_proven=self.champion is not None and self.has_todays_recipe(self.champion.model),
            has_challenger=self.challenger is not None and not is_refresh(self.challenger),
            is_look_unpublished=bool(record and not record.is_published and record.decision(self.job.store).is_current),
            has_open_trial=self.open_record is not None,
        )

    def fit_again(self, previous: Model, profile: LogProfile) -> str | None:
        """Fit a model's recipe on the days so far, by a refit or else a sweep, and return the new version's URI.

        Return None if every run of the sweep was discarded.
        """
        until = self.health.days.until
        uri = refit(self.job, SweepSettings.of(self.config), profile, previous, until)
        return uri or Trainer.of(self.config).train(self.job, profile, frozen_at=until, may_roll=False).model_uri

    def waiting_message(self, opening: str) -> str:
        """Return the opening sentence, and then why the log's last days do not count yet."""
        notes = (finding for finding in self.health.days.findings if finding.severity == "info")
        return " ".join([opening, *map(str, notes)])
