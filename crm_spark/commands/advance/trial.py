"""A recipe's trial: fitted, then judged on all the days since and refitted nightly, until it passes or is retired."""

from dataclasses import dataclass

from pyspark.sql import functions as F

from crm_spark.config import Config
from crm_spark.config.stages import GateSettings, digest
from crm_spark.estimation.days import DAY_SECONDS
from crm_spark.estimation.decision import Decision, judge
from crm_spark.estimation.rules import Evidence
from crm_spark.estimation.rules.base import Look, Trial
from crm_spark.estimation.trials import MAX_ACCRUED_DAYS, candidate_alpha, retirement_reason
from crm_spark.findings import Finding
from crm_spark.logs.checks.fresh_draws import has_fresh_draws
from crm_spark.logs.log import Log
from crm_spark.logs.split import fold_sizes, in_fold
from crm_spark.report.summary import plain_summary
from crm_spark.results import Action, AdvanceResult
from crm_spark.stages.explain import explanation_of, with_rule_lifts
from crm_spark.stages.job import Job
from crm_spark.stages.mature_days import MatureDays
from crm_spark.stages.measure import breaks_weight_floor
from crm_spark.tracking.registry import (
    CHAMPION,
    find_version,
    load_with_own_code,
    pin_model,
    version_uri,
    version_with_alias,
)
from crm_spark.tracking.trials import TrialRecord, mark_retired

from ..gate.evidence import Rivals, measure_evidence, plan_evidence
from ..gate.inputs import GateInputs, pin_candidate
from ..gate.recording import publish_decision
from ..gate.serving_parity import CHECK as SERVING_CHECK
from ..gate.serving_parity import serving_findings
from ..train import Trainer
from .night import Night

EARLIER_RULES = "An earlier release judged it, by other rules."
# The findings of the freeze that are about the candidate and its plan. The others are found afresh at each look.
LASTING_CHECKS = (SERVING_CHECK, "unit_cap_assumed", "unit_cap_raised", "rival_over_limits")


def _trial_of(decision: Decision) -> Trial:
    assert decision.evidence.trial is not None
    return decision.evidence.trial


@dataclass(frozen=True)
class Trials:
    """The steps of a candidate's trial, for one call of `advance`."""

    night: Night

    @property
    def job(self) -> Job:
        """The call's job."""
        return self.night.job

    @property
    def config(self) -> Config:
        """The call's config."""
        return self.night.config

    @property
    def _settings(self) -> GateSettings:
        return GateSettings.of(self.config)

    @property
    def _settings_key(self) -> str:
        """A hash of the gate's settings. It omits defaults, so that an upgrade which adds a key ends no trial."""
        return digest(self._settings.model_dump(mode="json", exclude={"online"}, exclude_defaults=True))

    def begin(self) -> AdvanceResult:
        """Train a candidate on the whole days so far, and begin its trial. Wait if none is new since the last one's."""
        job = self.job
        trainer = Trainer.of(self.config)
        last = self.night.record.decision(job.store) if self.night.record else None
        previous = _trial_of(last) if last else None
        profile = job.run_validation()
        days = self.night.health.days
        has_new_day = not job.log.frame.where(F.col("time") < days.until).isEmpty()
        if previous and last and last.is_current and previous.frozen_at <= self.night.clock_limit:
            has_new_day &= days.until > previous.frozen_at
        if not has_new_day:
            message = self.night.waiting_message("There is no new, whole day to train the next candidate on.")
            return AdvanceResult(action="waiting", message=message)

        # Later candidates would learn nothing from the earlier fits that the trials before them have not shown.
        uri = trainer.train(job, profile, frozen_at=days.until, may_roll=previous is None).model_uri
        if uri is None:
            return AdvanceResult(action="waiting", message="Every run of the sweep was discarded: see train.json.")
        inputs = GateInputs.load(job, self._settings, uri, profile)
        if inputs.is_champion:
            return AdvanceResult(action="waiting", model_uri=uri, message=f"These rows gave the champion, {uri}.")
        return self._freeze(inputs, self._next_trial(previous, days.until, uri))

    def _next_trial(self, previous: Trial | None, until: float, uri: str) -> Trial:
        """Return the terms of the trial that follows `previous`, for a candidate that is frozen at `until`."""
        number = previous.number + 1 if previous else 1
        days_waited = max(0.0, until - previous.frozen_at) / DAY_SECONDS if previous else MAX_ACCRUED_DAYS
        return Trial(
            number=number,
            alpha=candidate_alpha(number, days_waited, 1 - self._settings.gate.confidence),
            days=self.config.advance.days,
            frozen_at=until,
            settings_key=self._settings_key,
            first_uri=uri,
        )

    def _freeze(self, inputs: GateInputs, trial: Trial) -> AdvanceResult:
        """Fix the plan of a new candidate's trial, and record it as a first look with no rows."""
        log = inputs.log
        policy = inputs.candidate.model.policy
        sizes = fold_sizes(log)
        rivals, notes = inputs.rivals()
        planned = plan_evidence(self._settings, log, sizes, rivals, inputs.profile, sizes["train"].units)
        serving = serving_findings(log, policy, load_with_own_code(inputs.job.store, inputs.version).predict)
        findings = (*inputs.profile.findings, *serving, *notes, *planned.data_findings)
        # A logger that runs day after day is the policy in use, even if it is a coin.
        baseline = planned.baseline and planned.baseline.model_copy(update={"must_be_beaten": False})
        update = {"trial": trial, "data_findings": findings, "shares_days": False, "baseline": baseline}
        planned = planned.model_copy(update=update | {"is_logger_random": False})
        frozen = Decision(
            lineage=inputs.lineage({name: size.rows for name, size in sizes.items()}, 0),
            evidence=planned,
            judgement=judge(planned),
            explanation=explanation_of(log, policy),
        )
        return self._record(self._with_look(frozen, planned, MatureDays(trial.frozen_at), inputs))

    def resume(self, record: TrialRecord) -> AdvanceResult:
        """Judge an open trial again if there is a new day, or finish its last look, or retire it, or wait."""
        decision = record.decision(self.job.store)
        trial = _trial_of(decision)
        uri = decision.lineage.model_uri
        if why := self._why_void(decision):
            return self._retire(record, decision, why)
        if (
            not record.is_published
            or decision.judgement.verdict == "promote"
            or retirement_reason(trial, decision.judgement)
        ):
            return self.publish_look(record)

        *forerunners, latest = (trial.first_uri or uri, *trial.refits)
        inputs = GateInputs.load(self.job, self._settings, latest)
        if self.config.advance.refresh and not self.night.has_todays_recipe(inputs.candidate.model):
            return self._retire(record, decision, "The training's settings have changed since it was frozen.")
        days = self.night.health.days
        last_look = trial.looks[-1]
        if last_look.until > self.night.clock_limit:
            return self._retire(record, decision, "It read rows from the future, which the log no longer has.")
        if days.until <= last_look.until:
            message = self.night.waiting_message(f"{uri} is waiting for a new, whole day.")
            return self._result("waiting", decision, message)

        plan = decision.evidence.plan
        if breaks_weight_floor(inputs.log, plan):
            why = "The pages' numbers of slots or items have changed since it was frozen."
            return self._retire(record, decision, why)
        if plan.ignores_units and not has_fresh_draws(inputs.log):
            return self._retire(record, decision, "The logger has begun to repeat a unit's action since it was frozen.")
        rivals, notes = inputs.rivals([pin_model(self.job.store, uri).model for uri in forerunners])
        evidence = self._measure(decision, inputs, rivals, notes)
        judged = self._with_look(decision, evidence, days, inputs)
        if judged.judgement.verdict == "promote" and forerunners:
            judged = self._with_look(*self._checked_as_itself(decision, evidence, inputs), days, inputs)
        if judged.judgement.verdict == "promote":  # only now is the explanation surely of the latest fit
            explanation = with_rule_lifts(judged.explanation, self._own_rows(inputs, trial), evidence, rivals.in_use)
            judged = judged.model_copy(update={"explanation": explanation})
        return self._record(self._with_refit(judged, inputs))

    def _checked_as_itself(self, before: Decision, evidence: Evidence, inputs: GateInputs) -> tuple[Decision, Evidence]:
        """Add a refit's own explanation to the decision, and the check of how it is served to the evidence."""
        policy = inputs.candidate.model.policy
        serving = serving_findings(inputs.log, policy, load_with_own_code(self.job.store, inputs.version).predict)
        return (
            before.model_copy(update={"explanation": explanation_of(inputs.log, policy)}),
            evidence.model_copy(update={"data_findings": (*evidence.data_findings, *serving)}),
        )

    def _with_refit(self, decision: Decision, inputs: GateInputs) -> Decision:
        """Refit a candidate whose trial goes on, and return the decision with the new version in its last look.

        Where a unit keeps its action, the judged rows are not simply the later ones, and the candidate stays as it is.
        """
        trial = _trial_of(decision)
        is_over = decision.judgement.verdict == "promote" or retirement_reason(trial, decision.judgement)
        if is_over or not (self.config.advance.refresh and inputs.split.is_forward):
            return decision
        look = trial.looks[-1].model_copy(
            update={"refit_uri": self.night.fit_again(inputs.candidate.model, inputs.profile)}
        )
        trial = trial.model_copy(update={"looks": (*trial.looks[:-1], look)})
        return decision.model_copy(update={"evidence": decision.evidence.model_copy(update={"trial": trial})})

    def _measure(self, decision: Decision, inputs: GateInputs, rivals: Rivals, notes: list[Finding]) -> Evidence:
        """Return the evidence of every whole day since the freeze, as the log and the rival now stand."""
        before = decision.evidence
        days = self.night.health.days
        frozen_at = _trial_of(decision).frozen_at
        mature = inputs.log.where(F.col("time") < days.until)
        rows = self._own_rows(inputs, _trial_of(decision))
        evidence, _ = measure_evidence(before, self._settings, mature, rows, rivals)
        lasting = (finding for finding in before.data_findings if finding.check in LASTING_CHECKS)
        findings = (*inputs.findings(days), *notes, *lasting)
        return evidence.model_copy(
            update={"data_findings": findings, "days": inputs.days_between(frozen_at, days.until)}
        )

    def _own_rows(self, inputs: GateInputs, trial: Trial) -> Log:
        """Return the rows of the trial's whole days that the latest fit never read."""
        time = F.col("time")
        return in_fold(inputs.log, "gate").where((time >= trial.frozen_at) & (time < self.night.health.days.until))

    def _why_void(self, decision: Decision) -> str | None:
        """Return what has changed since the candidate was frozen that ends its trial, or None if nothing has."""
        champion = version_with_alias(self.job.store, CHAMPION)
        champion_uri = version_uri(champion) if champion else None
        if not decision.is_current:
            return EARLIER_RULES
        trial = _trial_of(decision)
        if not all(find_version(self.job.store, uri) for uri in (trial.first_uri or "", *trial.refits)):
            return "Its version was deleted."
        if champion_uri != decision.lineage.champion_uri:
            return "The champion has changed since it was frozen."
        if trial.settings_key != self._settings_key:
            return "The gate's settings, or the columns' roles, have changed since it was frozen."
        return None

    def _with_look(self, before: Decision, evidence: Evidence, days: MatureDays, inputs: GateInputs) -> Decision:
        """Return the decision that follows from judging the evidence as the trial's look at these days."""
        trial = _trial_of(before)

        def with_look(look: Look) -> Evidence:
            return evidence.model_copy(update={"trial": trial.model_copy(update={"looks": (*trial.looks, look)})})

        look = Look(until=days.until, rows=evidence.statistics.rows, days_waiting=days.days_waiting)
        judgement = judge(with_look(look))
        if judgement.policy and look.rows:
            lift = judgement.policy.champion_lift or judgement.policy.lift
            lower = lift.lower if evidence.has_enough_days else None
            look = look.model_copy(update={"lift": lift.value, "lower": lower})
        lineage = inputs.lineage(before.lineage.folds | {"gate": evidence.own_statistics.rows}, 0)
        return before.model_copy(update={"evidence": with_look(look), "judgement": judgement, "lineage": lineage})

    def _record(self, decision: Decision) -> AdvanceResult:
        """Store a decision as the trial's latest look, and publish it."""
        self.job.require_unchanged()
        trial = _trial_of(decision)
        attempt = digest(decision.lineage.model_uri, trial.number, trial.looks[-1].until)
        # From here on the look has happened, and whatever is cut short is finished by the next call.
        record = TrialRecord.record_look(self.job.store, decision, attempt)
        return self.publish_look(record)

    def publish_look(self, record: TrialRecord) -> AdvanceResult:
        """Record the latest look as a gate decision, unless that is done, and close the trial if the look ends it."""
        store = self.job.store
        decision = record.decision(store)
        trial = _trial_of(decision)
        uri = decision.lineage.model_uri
        gate_fields = {}
        if not record.is_published:
            candidate, version = pin_candidate(self.job, uri)
            gated = publish_decision(self.job, candidate, version, decision, (record.attempt, record.attempt), [])
            gate_fields = {"decision": gated.decision, "report": gated.report, "findings": gated.findings}
        has_passed = decision.judgement.verdict == "promote"
        record = record.save_with(store, is_published=True, is_closed=has_passed)

        rows = decision.evidence.statistics.rows
        if has_passed:
            result = self._result("challenger", decision, f"{uri} passed on {rows:,} rows, and is now the challenger.")
        elif why := retirement_reason(trial, decision.judgement):
            result = self._retire(record, decision, why)
        elif len(trial.looks) == 1:
            message = f"{uri} was trained. New rows will add to its evidence, for up to {trial.days} days."
            result = self._result("trained", decision, message)
        else:
            result = self._result("gathered", decision, f"{uri} has {rows:,} rows of evidence, and has not passed yet.")
        return result.model_copy(update=gate_fields)

    def _retire(self, record: TrialRecord, decision: Decision, why: str) -> AdvanceResult:
        """Close the trial, and mark its candidate as retired unless that has become the champion."""
        champion = version_with_alias(self.job.store, CHAMPION)
        uri = decision.lineage.model_uri
        if champion is None or version_uri(champion) != uri:
            mark_retired(self.job.store, uri, why)
        record.save_with(self.job.store, is_closed=True)
        return self._result("retired", decision, f"The trial of {uri} is over. {why}")

    @staticmethod
    def _result(action: Action, decision: Decision, message: str) -> AdvanceResult:
        trial = _trial_of(decision)
        return AdvanceResult(
            action=action,
            message=message,
            summary=plain_summary(decision) if decision.evidence.statistics.rows else (),
            verdict=decision.judgement.verdict,
            model_uri=decision.lineage.model_uri,
            rows=decision.evidence.statistics.rows,
            candidate=trial.number,
            alpha=trial.alpha,
            looks=trial.looks,
        )
