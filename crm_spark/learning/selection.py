"""The selector: how the candidates of all model families are ranked. It takes four steps, in this order.

On the workers, by the held-out rows:

1. `choose_base` picks the reward model that policies and blends are built on.
2. `Leaderboard.shortlist` drops the reward models that the base has beaten.

On the driver, by each candidate's statistics on the select fold:

3. `favourite` names the reward model that every other candidate has to beat.
4. `standing` ranks the candidates that pass the S_j check by their `selection_score`, and the highest wins.

A family that is not named here is shortlisted, and ranked by steps 3 and 4 like any other.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, partial

from crm_spark.config.schema import LearningSettings
from crm_spark.estimation.plan import Outcome
from crm_spark.estimation.summary import PolicySummary
from crm_spark.objectives import OBJECTIVES

from .candidate import Candidate
from .engine.shard import Shard
from .held_out import has_clearly_better_effects, predicts_clearly_better

ADDITIVE = "additive"
BAYESIAN = "bayesian"
BILINEAR = "bilinear"
BLEND = "blend"
LINEAR = "linear"
NARROW_NETWORK = "narrow network"
NETWORK = "network"
POLICY = "policy"
POSITION_BASED = "position-based"
SHORT_LINEAR = "short linear"
SINGLE_ACTION = "single action"
TREES = "trees"
VOTING_BLEND = "blend with policies"

# The families that may be the base on a table whose feedback is mostly noise, and those that may on any other log.
NOISY_TABLE_BASES = (ADDITIVE, NARROW_NETWORK, SHORT_LINEAR, POSITION_BASED)
OTHER_BASES = (NETWORK, LINEAR, BILINEAR)
# Where squared errors cannot tell reward models apart, the family that comes first here is the favourite.
PREFERENCE = (BAYESIAN, TREES, ADDITIVE, VOTING_BLEND)
# A candidate must beat the favourite by this many standard errors, since the best of many noisy estimates flatters.
CAUTION_STDERRS = 2.0


def best_of(candidates: Iterable[Candidate]) -> Candidate | None:
    """Return the first candidate with the highest held-out score, or None if all of them diverged."""
    sound = [candidate for candidate in candidates if not candidate.diverged]
    return max(sound, key=lambda candidate: candidate.held_out_score or 0.0, default=None)


def reward_models_of(candidates: Sequence[Candidate], *families: str) -> list[Candidate]:
    """Return the reward models of these families, family by family."""
    return [model for family in families for model in candidates if model.family == family and model.is_reward_model]


def is_noisy_table(candidates: Sequence[Candidate]) -> bool:
    """Return whether the additive model and the narrow network were both fitted, and both found mostly noise."""
    probes = reward_models_of(candidates, ADDITIVE, NARROW_NETWORK)
    return len(probes) == 2 and all(model.diverged or model.finds_only_noise for model in probes)


def choose_base(models: Sequence[Candidate], held_out: Shard) -> Candidate | None:
    """Return the reward model that policies and blends are built on, or None if there is no sound one.

    On a noisy table it is the additive model, unless for pages or a range a linear model or the narrow network clearly
    beats it. On any other log it is the network or linear model with the lowest error, unless that fails to beat a
    bilinear one clearly.
    """
    if is_noisy_table(models):
        additive, network, *linear = reward_models_of(models, *NOISY_TABLE_BASES)
        if not linear:
            return additive
        challenger = network if has_clearly_better_effects(network, linear[0], held_out) else linear[0]
        return challenger if has_clearly_better_effects(challenger, additive, held_out) else additive
    best = best_of(reward_models_of(models, NETWORK, LINEAR))
    bilinear = best_of(reward_models_of(models, BILINEAR))
    # `best` was stopped and chosen on the held-out rows, which flatters it.
    if best and bilinear and not predicts_clearly_better(best, bilinear, held_out):
        return bilinear
    return best


class Leaderboard:
    """The candidates of a sweep so far, by which each learner tells whether it could win, and what to build on."""

    def __init__(self, held_out: Shard) -> None:
        self.candidates: list[Candidate] = []
        self._choose_base = cache(partial(choose_base, held_out=held_out))

    def reward_models(self, *families: str) -> list[Candidate]:
        """Return the reward models of these families."""
        return reward_models_of(self.candidates, *families)

    def finds_only_noise(self, family: str) -> bool:
        """Return whether this family was fitted, and its best reward model explains little of the feedback."""
        best = best_of(self.reward_models(family))
        return best is not None and best.finds_only_noise

    @property
    def is_noisy_table(self) -> bool:
        """Whether the log is a table whose feedback is mostly noise, as a campaign's is."""
        return is_noisy_table(self.candidates)

    @property
    def base(self) -> Candidate | None:
        """The reward model that policies and blends are built on. All ranks must ask together."""
        return self._choose_base(tuple(self.reward_models(*NOISY_TABLE_BASES, *OTHER_BASES)))

    def shortlist(self) -> list[Candidate]:
        """Return the candidates that go on to be scored on the select fold, with the policies first."""
        base = self.base
        listed = [candidate for candidate in self.candidates if not candidate.is_warm_start]
        if not self.is_noisy_table:
            contenders = self.reward_models(*OTHER_BASES, BLEND)
            # A blend exists only where it beats the base. If all diverged, one stays so that the result says so.
            kept = best_of(self.reward_models(BLEND)) or base or next(iter(contenders), None)
            beaten = {*self.reward_models(*NOISY_TABLE_BASES), *contenders} - {kept}
            listed = [candidate for candidate in listed if candidate not in beaten]
        elif base and base.family != ADDITIVE:
            listed[listed.index(base)] = replace(base, beats_additive=True)
        return sorted(listed, key=lambda candidate: candidate.is_reward_model)


def may_be_served(shortlist: Sequence[Candidate], settings: LearningSettings) -> list[Candidate]:
    """Return the shortlist without the reward models that were fitted only for its policies to build on."""
    if any(OBJECTIVES[objective].is_reward_model for objective in settings.objectives):
        return list(shortlist)
    with_policies = {candidate.learner.config_name for candidate in shortlist if not candidate.is_reward_model}
    return [
        candidate
        for candidate in shortlist
        if not candidate.is_reward_model or candidate.learner.config_name not in with_policies
    ]


def favourite(candidates: Iterable[Candidate]) -> Candidate | None:
    """Return the reward model to beat, or None if there is no sound one.

    It has the lowest held-out error among those that explain the feedback. Where all find mostly noise, that error
    says little of the decisions. Then one that clearly beat the additive model is first, and then `PREFERENCE`.
    """

    def rank(model: Candidate) -> tuple[bool, float, bool, list[bool]]:
        score = 0.0 if model.finds_only_noise else model.held_out_score or 0.0
        preference = [model.family == family for family in PREFERENCE]
        return not model.finds_only_noise, score, model.beats_additive, preference

    sound = [candidate for candidate in candidates if candidate.is_reward_model and not candidate.diverged]
    return max(sound, key=rank, default=None)


def selection_score(select: PolicySummary, outcome: Outcome, settings: LearningSettings) -> float | None:
    """Return a candidate's score on the select fold, in the user's units, with a loss negated so that higher is better.

    By default it is the doubly robust value, less `CAUTION_STDERRS` standard errors of its lift over the favourite.
    """
    estimate = select.snips if _is_scored_by_snips(select, settings) else select.doubly_robust
    if estimate is None or estimate.value is None:
        return None
    value = -estimate.value if outcome.is_loss else estimate.value
    if settings.selection != "pessimistic":
        return value
    return value - CAUTION_STDERRS * ((select.lift_over_reward_model or estimate).stderr or 0.0)


def standing(score: float | None, select: PolicySummary, settings: LearningSettings) -> tuple[bool, float]:
    """Return the key by which the winner is highest.

    SNIPS on a handful of effective rows can be anything, so a score that rests on that comes after all others.
    """
    is_reliable = not _is_scored_by_snips(select, settings) or select.ess >= settings.min_ess
    return is_reliable, score or 0.0


def _is_scored_by_snips(select: PolicySummary, settings: LearningSettings) -> bool:
    return settings.selection == "snips" or select.doubly_robust is None
