"""Scoring a trained sweep on the train and select folds, discarding by the S_j rule, and picking the winner."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from pyspark.sql import functions as F

from crm_spark.config import Config
from crm_spark.estimation.estimators import Estimate
from crm_spark.estimation.plan import Outcome, Plan
from crm_spark.estimation.selection import normaliser_band, overfitting, selection_score, standing
from crm_spark.estimation.statistics import Cell, merge_cells
from crm_spark.estimation.summary import PolicySummary, summarise
from crm_spark.findings import Finding
from crm_spark.learning.loop import Trained
from crm_spark.learning.sweep import SweepOutcome, best_of, without_hidden_layers
from crm_spark.logs.roles import Log
from crm_spark.logs.split import FoldSize, in_fold, stable_cap
from crm_spark.policy.policy import GREEDY_SHARPNESS, Policy
from crm_spark.results import SweepRun

from .measure import measure, typical_reward
from .output import statistics_to_parquet


@dataclass(frozen=True)
class Choice:
    runs: tuple[SweepRun, ...]
    curves: list[list[tuple[int, float]]]
    policies: dict[int, Policy]  # by position in `runs`, without those that diverged
    reward_model: Policy | None
    logged: float | None
    notes: list[Finding]
    statistics: bytes


def choose(config: Config, log: Log, sizes: dict[str, FoldSize], template: Policy, outcome: SweepOutcome) -> Choice:
    if outcome.is_linear:
        template = replace(template, spec=without_hidden_layers(template.spec))
    baseline, members = best_of(outcome.reward_models), [*outcome.policies]
    if "reward_model" in config.train.objectives:
        members.append(baseline or outcome.reward_models[0])
    policies = {index: _as_policy(template, one) for index, one in enumerate(members) if not one.diverged}
    reward_model = _as_policy(template, baseline) if baseline else None
    largest_unit = max(sizes["train"].largest_unit, sizes["select"].largest_unit)
    plan = Plan(
        outcomes=log.outcomes[:1],
        pivot=typical_reward(log),
        unit_cap=stable_cap(largest_unit) if log.is_clustered else None,
        switch=config.evaluate.clip if reward_model else None,
        against_reward_model=reward_model is not None,
    )
    named = {str(index): policy for index, policy in policies.items()}
    cells = _measure_sweep(log, named, reward_model, plan)
    summaries = [
        {name: _summary(cells, str(index), name, plan, config) for name in ("train", "select")}
        for index in range(len(members))
    ]
    runs = [_sweep_run(one, found, log.outcomes[0], config) for one, found in zip(members, summaries, strict=True)]
    kept = [index for index, run in enumerate(runs) if not run.discarded]
    winner = max(
        kept, key=lambda index: standing(runs[index].score, summaries[index]["select"], config.train), default=None
    )
    runs = [run.model_copy(update={"selected": index == winner}) for index, run in enumerate(runs)]
    return Choice(
        runs=tuple(runs),
        curves=[member.curve for member in members],
        policies=policies,
        reward_model=reward_model,
        logged=next((found["select"].logged.value for found in summaries if found["select"].rows), None),
        notes=_grid_notes(runs),
        statistics=statistics_to_parquet(cells, dict.fromkeys(named, plan)),
    )


def _as_policy(template: Policy, trained: Trained) -> Policy:
    is_greedy = trained.member.objective == "reward_model"
    return replace(template, weights=trained.weights, sharpness=GREEDY_SHARPNESS if is_greedy else 1.0)


def _measure_sweep(log: Log, policies: dict[str, Policy], reward_model: Policy | None, plan: Plan) -> list[Cell]:
    if not policies:
        return []
    return measure(
        replace(in_fold(log, "train", "select"), outcomes=plan.outcomes),
        policies | ({"greedy": reward_model} if reward_model else {}),
        dict.fromkeys(policies, plan),
        greedy="greedy" if reward_model else None,
        reward_models=[reward_model] if reward_model else [],
        group=F.col("fold"),
        double_precision=False,
    )


def _summary(cells: list[Cell], policy: str, fold: str, plan: Plan, config: Config) -> PolicySummary:
    statistics, _ = merge_cells(cell for cell in cells if (cell.policy, cell.group) == (policy, fold))
    return summarise(plan, statistics, config.gate.confidence)


def _sweep_run(trained: Trained, folds: dict[str, PolicySummary], outcome: Outcome, config: Config) -> SweepRun:
    settings: dict[str, Any] = asdict(trained.member) | {"kept_epoch": trained.kept_epoch}
    if trained.diverged:
        return SweepRun(**settings, failed=True, discarded="training diverged: its loss or gradient was not finite")
    train_fold, select = folds["train"], folds["select"]
    problem, score = (
        overfitting(train_fold, config.train),
        selection_score(select, outcome, config.train),
    )
    # Good POEM runs have S well above 1, so only BanditNet is held to the band.
    is_banditnet = trained.member.objective == "banditnet"
    unscored = "it takes none of the select fold's actions" if score is None else None
    return SweepRun(
        **settings,
        normaliser_train=train_fold.normaliser,
        normaliser_band=normaliser_band(train_fold.normaliser, config.train),
        normaliser_select=select.normaliser,
        ess_train=train_fold.ess,
        ess=select.ess,
        ips=select.ips,
        snips=select.snips,
        doubly_robust=select.doubly_robust or Estimate(),
        score=score,
        discarded=(problem if is_banditnet else None) or unscored,
        warning=None if is_banditnet else problem,
    )


def _grid_notes(runs: list[SweepRun]) -> list[Finding]:
    grid = sorted({run.translation for run in runs if run.translation is not None})
    winner = next((run.translation for run in runs if run.selected), None)
    if winner is None or len(grid) < 2 or grid[0] < winner < grid[-1]:
        return []
    message = (
        f"The winner's translation, {winner:g}, is the {'lowest' if winner == grid[0] else 'highest'} of the grid."
    )
    remedy = "One beyond it may do better: see train.translations."
    return [Finding(check="sweep_edge", severity="info", message=message, remedy=remedy)]
