"""Tree ensembles on the actions' effects, stacked with the additive model by how well each predicts unseen rows."""

from dataclasses import replace
from itertools import product

import numpy as np
import torch
from lightgbm import Dataset

from crm_spark.errors import ConfigError
from crm_spark.objectives import REWARD_MODEL
from crm_spark.policy.models.network import Weights
from crm_spark.policy.models.trees import tree_values

from ..candidate import Candidate
from ..data import TrainingData
from ..engine import ranks
from ..engine.checkpoints import State, pack, unpack, with_prefix, without_prefix
from ..engine.hardware import CPU
from ..held_out import with_held_out_score
from ..recipe import Member
from ..selection import TREES, Leaderboard
from ..tabular.advantages import EFFECTS, Advantages
from ..tabular.backfitting import Additive
from ..tabular.forests import FORESTS, concatenate_trees, grow_forest, to_dataset
from ..tabular.pair_effects import pair_effects
from ..tabular.sample import FOLDS, BinnedSample, Floats, Integers, why_not_a_table
from .base import Learner

# By default, trees are grown for up to this many actions.
USUAL_ACTIONS = 12
# The shares that a component of the stack may have.
SHARES = (0.0, 0.15, 0.3, 0.5, 0.75, 1.0)
# The prior: the chance that no component finds anything, and how far from 1 the shares' sum may be.
CHANCE_OF_NOTHING, SUM_SPREAD = 0.4, 0.3
# Folds share most of their rows, so their evidence is less than it seems.
EVIDENCE_SHARE = 0.5
LEAST_SHARE = 0.03


class TreeLearner(Learner):
    """A stack whose components are the additive model and each of `FORESTS`, on top of the effects of column pairs."""

    family = TREES
    config_name = "trees"
    effort = 1.0

    def suits(self, is_requested: bool) -> bool:
        """Return whether the log has plain columns and few actions or, if trees are requested, can be read."""
        needed = why_not_a_table(self.spec)
        if is_requested:
            if needed:
                raise ConfigError(f"train.learners: trees need {needed}.")
            return True
        is_plain = all(feature.is_plain for feature in self.spec.inputs.features)
        has_few_actions = len(self.spec.actions.ids) <= USUAL_ACTIONS
        return self.recipe.allows_any_reward_model and is_plain and has_few_actions and not needed

    def fit(self, data: TrainingData, board: Leaderboard) -> list[Candidate]:
        return [self._fit(data)]

    def refit(self, candidate: Candidate, data: TrainingData) -> Candidate:
        return self._fit(data)

    def _fit(self, data: TrainingData) -> Candidate:
        """Fit the pairs' effects and then each fold's components, stack them, and score the result."""
        with CPU:
            advantages = Advantages.of(self.spec, BinnedSample.of(self.spec, data.train))
            pair_trees, explained = pair_effects(advantages)
            advantages = replace(advantages, scores=advantages.scores - explained)
            del explained  # it is as large as the scores
            folds = _fit_folds(advantages, self.recipe.schedule.seed, data)
            weights = _stack_folds(advantages, folds, pair_trees)
            model = Candidate(self, Member(REWARD_MODEL, model=self.family), weights, EFFECTS)
            return with_held_out_score(model, data.held_out)


def _fit_folds(advantages: Advantages, seed: int, data: TrainingData) -> list[State]:
    """Return each fold's models, going on from a checkpoint if there is one. The ranks take the folds in turn."""
    folds: list[State] = []
    stored = data.checkpoints.load("trees") if data.checkpoints else None
    if stored:
        tensors, details = stored
        folds = [without_prefix(str(fold), tensors) for fold in range(details["folds"])]
    dataset = to_dataset(_tree_inputs(advantages, slice(None)), advantages.sample.weight)
    while len(folds) < FOLDS:
        fold = len(folds) + ranks.rank()
        packed = pack(_fit_fold(advantages, dataset, fold, seed), {}) if fold < FOLDS else b""
        folds += [unpack(content)[0] for content in ranks.all_gather(packed) if content]
        if data.checkpoints:
            state: State = {}
            for index, models in enumerate(folds):
                state |= with_prefix(str(index), models)
            data.checkpoints.save("trees", state, {"folds": len(folds)})
        data.on_progress(len(folds) / FOLDS)
    return folds


def _tree_inputs(advantages: Advantages, rows: slice | Integers) -> np.ndarray:
    """Return the rows' dense inputs, and then their base rate, since effects often grow with it."""
    return np.column_stack([advantages.sample.dense[rows], advantages.level[rows].astype(np.float32)])


def _fit_fold(advantages: Advantages, dataset: Dataset, fold: int, seed: int) -> State:
    """Return every component's model from the other folds, and the `products` by which this fold judges them."""
    sample = advantages.sample
    seen = np.flatnonzero(sample.fold != fold)
    unseen = np.flatnonzero(sample.fold == fold)
    if len(seen) < 2 or not len(unseen):
        components = 1 + len(FORESTS)
        return {"products": torch.zeros(components, components + 1, dtype=torch.float64)}

    additive = advantages.fit_effects(seen)
    arrays = [additive.mean, *additive.tables]
    state = with_prefix("additive", {str(index): torch.from_numpy(array) for index, array in enumerate(arrays)})
    predictions = [additive.predict(sample.columns, unseen)]

    seen_rows = dataset.subset(seen.tolist()).construct()
    inputs = torch.from_numpy(_tree_inputs(advantages, unseen))
    relevance = np.full(inputs.shape[1], 0.6)
    for column, chance in zip(sample.columns, np.maximum(additive.relevance, 0.8 * advantages.moves_base), strict=True):
        relevance[column.inputs] = chance
    for index, forest in enumerate(FORESTS.values()):
        forest_seed = (seed % 10**4 * FOLDS + fold) * 1000 + 100 * index
        trees = grow_forest(forest, seen_rows, advantages.scores[seen], sample.weight[seen], relevance, forest_seed)
        state |= with_prefix(f"forest{index}", trees)
        values = tree_values(trees, inputs, len(advantages.means)).numpy() if trees else 0 * predictions[0]
        predictions.append(values.astype(float))
    products = _products(predictions, advantages.scores[unseen], sample.weight[unseen])
    return state | {"products": torch.from_numpy(products)}


def _products(predictions: list[Floats], scores: Floats, weights: Floats) -> Floats:
    """Return each component's weighted inner product with every component, and then with the scores."""
    # Only the differences between actions, and between rows, are judged.
    centred = np.array([values - values.mean(1, keepdims=True) for values in predictions])
    weighted = (centred - centred.mean(1, keepdims=True)) * weights[:, None] ** 0.5
    with_scores = np.concatenate([weighted, [scores * weights[:, None] ** 0.5]])
    return np.asarray(np.einsum("ira,jra->ij", weighted, with_scores))


def shares_by_evidence(products: Floats, noise: float) -> Floats:
    """Return the posterior mean of each component's share, over the grid `SHARES` and under Gaussian noise.

    `products` holds each component's out-of-fold inner product with every component, and then with the scores.
    """
    options = np.array(list(product(SHARES, repeat=len(products))))
    prior = np.exp(-(((options.sum(1) - 1) / SUM_SPREAD) ** 2) / 2)
    prior *= (1 - CHANCE_OF_NOTHING) / prior.sum()
    prior[0] += CHANCE_OF_NOTHING
    fit = (options @ products[:, -1] - np.einsum("oi,ij,oj->o", options, products[:, :-1], options) / 2) / noise
    chances = prior * np.exp(EVIDENCE_SHARE * (fit - fit.max()))
    shares = chances @ options / chances.sum()
    return np.where(shares < LEAST_SHARE, 0.0, shares)


def _stack_folds(advantages: Advantages, folds: list[State], pair_trees: Weights) -> Weights:
    """Return the weights of the whole stack. The folds' models are averaged, so every row has a part in the result."""
    fitted = [fold for fold in folds if len(fold) > 1]
    if not fitted:
        return advantages.to_weights(None)
    scores = advantages.scores
    total_square = float(advantages.sample.weight**2 @ np.square(scores).sum(1))
    noise = total_square / len(scores) / max(1, scores.shape[1] - 1) + 1e-300
    products = np.sum([fold["products"].numpy() for fold in folds], axis=0)
    additive_share, *forest_shares = shares_by_evidence(products, noise) / len(fitted)

    mean, *tables = (
        additive_share * np.sum([fold[f"additive/{index}"].numpy() for fold in fitted], axis=0)
        for index in range(1 + len(advantages.sample.columns))
    )
    forests = []
    for index, share in enumerate(forest_shares):
        for fold in fitted:
            trees = without_prefix(f"forest{index}", fold)
            if share and trees:
                forests.append(trees | {"trees.leaves": trees["trees.leaves"] * float(share)})
    return advantages.to_weights(Additive(mean, tables, np.empty(0))) | concatenate_trees([*forests, pair_trees])
