"""Scoring a sweep's candidates on the train and select folds, for the S_j check and the selector to pick the winner."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from crm_spark.config.schema import LearningSettings
from crm_spark.estimation.estimators import Estimate, t_quantile
from crm_spark.estimation.normaliser_band import normaliser_band
from crm_spark.estimation.plan import Outcome, Plan
from crm_spark.estimation.statistics import Cell, merge_cells
from crm_spark.estimation.summary import PolicySummary, summarise
from crm_spark.findings import Finding, info
from crm_spark.learning.candidate import Candidate
from crm_spark.learning.selection import favourite, may_be_served, selection_score, standing
from crm_spark.learning.sj_check import sj_failure
from crm_spark.logs.log import Log
from crm_spark.logs.split import FoldSize, in_fold
from crm_spark.policy.policy import Policy
from crm_spark.results import SweepRun
from crm_spark.stages import plans
from crm_spark.stages.output import statistics_to_parquet
from crm_spark.stages.pricing import Pricing
from crm_spark.stages.sweep_statistics import measure_sweep


@dataclass(frozen=True)
class Choice:
    """The scored runs of a sweep, and its winner."""

    runs: dict[Candidate, SweepRun]
    policies: dict[Candidate, Policy]  # priced to keep the limits. A candidate that diverged has none
    winner: Candidate | None
    predictor: Candidate | None  # the reward model of the doubly robust estimates, which is stored with the winner
    logged: float | None  # the select fold's mean feedback
    winner_on_select: PolicySummary | None
    statistics: bytes  # as Parquet


def choose(
    settings: LearningSettings,
    log: Log,
    sizes: dict[str, FoldSize],
    template: Policy,
    shortlist: list[Candidate],
    pricing: Pricing | None,
) -> Choice:
    """Score the shortlist in one pass over the train and select folds, and return the runs with their winner."""
    candidates = may_be_served(shortlist, settings)
    # Votes sharpen a blend's choice, and spoil its predictions.
    predictor = favourite(model for model in shortlist if not any(part.votes for part in model.spec.blend))
    reward_model = predictor.as_policy(template) if predictor else None
    sound = [candidate for candidate in candidates if not candidate.diverged]
    unpriced = [candidate.as_policy(template) for candidate in sound]
    priced = pricing.for_comparison(log, unpriced) if pricing else unpriced
    policies = dict(zip(sound, priced, strict=True))
    # Priced like the rest, so that under limits it is still the one to beat.
    rival = favourite(candidates)
    greedy = policies[rival] if rival else reward_model

    log = replace(log, outcomes=log.outcomes[:1], costs=None)
    plan = plans.plan_against_logger(
        log, plans.unit_cap(log, max(sizes["train"].largest_unit, sizes["select"].largest_unit))
    )
    if reward_model:
        plan = plans.against_reward_model(plan)
    names = {candidate: str(index) for index, candidate in enumerate(candidates)}
    named = {names[candidate]: policy for candidate, policy in policies.items()}
    cells = measure_sweep(in_fold(log, "train", "select"), named, plan, greedy, reward_model) if named else []

    on_train = {candidate: _summary(cells, name, "train", plan) for candidate, name in names.items()}
    on_select = {candidate: _summary(cells, name, "select", plan) for candidate, name in names.items()}
    runs = {
        candidate: _sweep_run(candidate, on_train[candidate], on_select[candidate], log.outcomes[0], settings)
        for candidate in candidates
    }
    kept = [candidate for candidate, run in runs.items() if not run.discarded]
    winner = max(kept, key=lambda model: standing(runs[model].score, on_select[model], settings), default=None)
    if winner:
        runs[winner] = runs[winner].model_copy(update={"selected": True})
    logged = next((summary.logged.value for summary in on_select.values() if summary.rows), None)
    statistics = statistics_to_parquet(cells, dict.fromkeys(named, plan))
    return Choice(runs, policies, winner, predictor, logged, on_select[winner] if winner else None, statistics)


def _summary(cells: list[Cell], policy: str, fold: str, plan: Plan) -> PolicySummary:
    statistics, _ = merge_cells(cell for cell in cells if (cell.policy, cell.group) == (policy, fold))
    return summarise(plan, statistics)


def _sweep_run(
    candidate: Candidate, train: PolicySummary, select: PolicySummary, outcome: Outcome, settings: LearningSettings
) -> SweepRun:
    """Return a candidate's record: its settings, its S_j check and its score."""
    fields: dict[str, Any] = asdict(candidate.member)
    fields |= {"learner": candidate.learner.config_name, "kept_epoch": candidate.kept_epoch}
    if candidate.diverged:
        return SweepRun(**fields, failed=True, discarded="training diverged: its loss or gradient was not finite")
    fields["discarded" if candidate.member.traits.held_to_band else "warning"] = sj_failure(train, settings)
    score = selection_score(select, outcome, settings)
    if score is None and not fields.get("discarded"):
        fields["discarded"] = "it takes none of the select fold's actions"
    return SweepRun(
        **fields,
        normaliser_train=train.normaliser,
        normaliser_band=normaliser_band(train.normaliser.stderr, settings.normaliser_band),
        normaliser_select=select.normaliser,
        ess_train=train.ess,
        ess=select.ess,
        ips=select.ips,
        snips=select.snips,
        doubly_robust=select.doubly_robust or Estimate(),
        score=score,
    )


def at_confidence(run: SweepRun, confidence: float, sizes: dict[str, FoldSize]) -> SweepRun:
    """Return the run with its intervals at another confidence, so that changing that needs no new training."""
    restated = {}
    for name, estimate in run:
        if isinstance(estimate, Estimate) and estimate.value is not None and estimate.stderr is not None:
            fold = "train" if name.endswith("train") else "select"
            margin = estimate.stderr * t_quantile((1 + confidence) / 2, sizes[fold].units)
            interval = {"low": estimate.value - margin, "high": estimate.value + margin}
            restated[name] = estimate.model_copy(update=interval)
    return run.model_copy(update=restated)


def grid_edge_notes(runs: tuple[SweepRun, ...]) -> list[Finding]:
    """Return a note if the winner's translation is the lowest or the highest that was tried."""
    grid = sorted({run.translation for run in runs if run.translation is not None and not run.stiffness})
    winner = next((run.translation for run in runs if run.selected), None)
    if winner is None or len(grid) < 2 or grid[0] < winner < grid[-1]:
        return []
    edge = "lowest" if winner == grid[0] else "highest"
    message = f"The winner's translation, {winner:g}, is the {edge} of the grid."
    return [info("sweep_edge", message, "One beyond it may do better: see train.translations.")]
