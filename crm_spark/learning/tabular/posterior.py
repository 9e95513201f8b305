"""A Bayesian linear model of the reward: each period's level, a part that all actions share, and each action's own.

It regresses on the logged rewards with no importance weights, so a logger that seldom explores costs it little. How
much each column matters, and how soon old rows are forgotten, are both taken from the data.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import softmax

from .daily_moments import PERIOD_AGES, DailyMoments
from .sample import Floats, Integers
from .steps import Steps

# The variance that a column is expected to explain, as a share of the reward's; and the evidence that this counts as.
USUAL_VARIANCE, USUAL_STRENGTH = 1e-4, 0.5
# An action's own variance for a column is shrunk towards that of all the actions, with this strength.
POOLING_STRENGTH = 2.0
EVIDENCE_ROUNDS = 3
# The half-lives of a row's weight that are tried, in days, and how likely each is beforehand.
HALF_LIVES = np.array([90.0, 25.0, 10.0, 4.5, 2.0])
HALF_LIFE_PRIOR = np.array([0.3, 0.35, 0.22, 0.1, 0.03])
# Each half-life is judged by how it would have predicted the last days, of which an earlier one counts for less.
JUDGED_DAYS, JUDGED_DECAY = 4, 0.75


@dataclass(frozen=True)
class Posterior:
    """The posterior of each action's coefficients on a row's design, in standard deviations of the reward."""

    mean: Floats  # actions × width
    deviations: Floats  # draws × actions × width, of the actions' own parts from their mean
    half_life: float


@dataclass(frozen=True)
class _Solution:
    """The Gaussian posterior under given prior variances. The common part is the shared one and then the levels."""

    common: Floats
    common_covariance: Floats
    own: Floats  # actions × basis
    own_covariances: Floats  # each given the common part
    slopes: Floats  # by how much each action's own part falls as the common part rises

    @property
    def coefficients(self) -> Floats:
        """Each action's whole coefficients, without the levels."""
        return self.own + self.common[: self.own.shape[1]]


@dataclass(frozen=True)
class _Regression:
    """Moments in a basis whose coefficients are independent beforehand, with their prior variances."""

    grams: Floats
    sums: Floats
    groups: Integers  # the coefficients of one group share their variance
    variances: Floats  # (1 + actions) × basis: of the shared part, and then of each action's own

    def solve(self, half_life: float, from_period: int = 0) -> _Solution:
        """Return the posterior from the rows of that period and the earlier ones."""
        ages = PERIOD_AGES[from_period:] - PERIOD_AGES[from_period]
        decay = 0.5 ** (ages / half_life)
        grams = np.tensordot(decay, self.grams[from_period:], 1)
        sums = np.tensordot(decay, self.sums[from_period:], 1)
        by_level = np.einsum("d,dap->apd", decay, self.grams[from_period:, :, 0])
        level_rows = by_level[:, 0].sum(0)
        level_sums = decay * self.sums[from_period:, :, 0].sum(1)

        identity = np.eye(sums.shape[1])
        own_covariances = np.linalg.inv(grams + identity / self.variances[1:, None])
        crossed = np.concatenate([grams, by_level], axis=2)
        slopes = own_covariances @ crossed
        precision = np.block(
            [
                [grams.sum(0) + identity / self.variances[0], by_level.sum(0)],
                [by_level.sum(0).T, np.diag(level_rows + 1)],
            ]
        )
        common_covariance = np.linalg.inv(precision - np.tensordot(crossed, slopes, ([0, 1], [0, 1])))
        common = common_covariance @ (np.append(sums.sum(0), level_sums) - np.tensordot(sums, slopes, 2))
        own = (own_covariances @ sums[..., None])[..., 0] - slopes @ common
        return _Solution(common, common_covariance, own, own_covariances, slopes)

    def with_fitted_variances(self, half_life: float) -> "_Regression":
        """Return the regression with the prior variances of greatest evidence, by MacKay's (1992) updates."""
        regression = self
        members = np.eye(self.groups.max() + 1)[self.groups]
        for _ in range(EVIDENCE_ROUNDS):
            solution = regression.solve(half_life)
            through_common = ((solution.slopes @ solution.common_covariance) * solution.slopes).sum(2)
            own = np.diagonal(solution.own_covariances, axis1=1, axis2=2) + through_common
            basis = own.shape[1]
            remaining = np.vstack([solution.common_covariance.diagonal()[:basis], own])
            squares = np.vstack([solution.common[:basis], solution.own]) ** 2 @ members
            determined = (1 - remaining / regression.variances).clip(0) @ members
            usual = USUAL_STRENGTH * USUAL_VARIANCE
            shared = (squares[0] + usual) / (determined[0] + USUAL_STRENGTH)
            pooled = (squares[1:].sum(0) + usual) / (determined[1:].sum(0) + USUAL_STRENGTH)
            by_action = (squares[1:] + POOLING_STRENGTH * pooled) / (determined[1:] + POOLING_STRENGTH)
            regression = replace(regression, variances=np.vstack([shared, by_action])[:, self.groups])
        return regression

    def likeliest_half_life(self) -> float:
        """Return the posterior's geometric mean of the half-life, by how well each predicts the last days in turn."""
        has_rows = self.grams[:, :, 0, 0].sum(1) > 0
        judged = np.flatnonzero(has_rows)[:-1][:JUDGED_DAYS]
        scores = np.log(HALF_LIFE_PRIOR)
        for rank, period in enumerate(judged):
            predictions = (self.solve(half_life, period + 1).coefficients for half_life in HALF_LIVES)
            scores += JUDGED_DECAY**rank * np.array([self._log_likelihood(period, each) for each in predictions])
        return float(np.exp(softmax(scores) @ np.log(HALF_LIVES)))

    def _log_likelihood(self, period: int, coefficients: Floats) -> float:
        """Return the log-likelihood of a period's rows at their best level, up to a constant."""
        grams = self.grams[period]
        predicted = (grams @ coefficients[..., None])[..., 0]
        residual = (self.sums[period] - predicted)[:, 0].sum()
        fit = (coefficients * (2 * self.sums[period] - predicted)).sum()
        return float(fit + residual**2 / grams[:, 0, 0].sum()) / 2


def fit_posterior(steps: Steps, moments: DailyMoments, draws: int, seed: int) -> Posterior:
    """Return the posterior's mean, at the level of the last week, and so many draws of its error."""
    grams, sums = moments.in_effective_rows()
    basis, groups = steps.basis(grams.sum((0, 1)))
    actions = sums.shape[1]
    first_variances = np.full((1 + actions, len(groups)), 10 * USUAL_VARIANCE)
    regression = _Regression(basis.T @ grams @ basis, sums @ basis, groups, first_variances)
    regression = regression.with_fitted_variances(HALF_LIVES[1])
    half_life = regression.likeliest_half_life()
    solution = regression.with_fitted_variances(half_life).solve(half_life)

    recent_rows = grams[:, :, 0, 0].sum(1) * 0.5 ** (PERIOD_AGES / 7)
    mean = solution.coefficients @ basis.T
    mean[:, 0] += np.average(solution.common[len(groups) :], weights=recent_rows)
    rng = np.random.default_rng(seed)
    common = _root(solution.common_covariance) @ rng.standard_normal((len(solution.common), draws))
    own = _root(solution.own_covariances) @ rng.standard_normal((actions, len(groups), draws))
    deviations = (own - solution.slopes @ common).transpose(2, 0, 1)
    return Posterior(mean, (deviations - deviations.mean(0)) @ basis.T, half_life)


def _root(covariances: Floats) -> Floats:
    """Return the symmetric square root of each covariance matrix, which rounding cannot make fail."""
    values, vectors = np.linalg.eigh(covariances)
    return np.asarray((vectors * np.sqrt(values.clip(0))[..., None, :]) @ vectors.swapaxes(-1, -2))
