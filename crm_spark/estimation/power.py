"""Power analysis for the gate: how many times more rows a failed lift needs, and which true lift to assume.

These figures are only advice. No verdict rests on them.
"""

import math
from dataclasses import replace

from scipy.special import ndtri

from .betting_stakes import stake_name
from .bounds.betting import expected_gap
from .bounds.normal import unseen_events_margin
from .estimators import Estimators
from .estimators.base import REWARD, lift_terms
from .normaliser_band import unseen_share
from .robust_lifts import self_normalised_lift
from .rules import Evidence, Requirement

# Without a promising estimate, rows are counted for a lift of this share of the room that the logger leaves.
DEFAULT_RELATIVE_LIFT = 0.1
# A factor of this or more means that no number of rows would do.
MAX_GROWTH = 1e9


def assumed_lift(required: Requirement, evidence: Evidence) -> float:
    """Return the true lift to plan for: a sober estimate, or for the feedback, any `gate.detectable_lift`."""
    settings = evidence.settings
    if required.is_main and settings.detectable_lift:
        return settings.detectable_lift

    # The estimate with no baseline follows a few huge weights, so the more sober of the two is believed.
    estimators = required.bounds.estimators
    no_baseline = estimators.controlled_lift(required.bounds.comparison, baseline=0.0)
    best_baseline = estimators.controlled_lift(required.bounds.comparison)
    is_far_noisier = (no_baseline.stderr or 0.0) > 2 * (best_baseline.stderr or 0.0)
    if is_far_noisier and estimators.usable_ess() >= settings.min_ess:
        estimate = best_baseline.value or 0.0
    else:
        estimate = min(no_baseline.value or 0.0, best_baseline.value or 0.0)

    # Where the estimate does not clear the limit, hope for more, but never for a lift that these rows rule out.
    highest_plausible = best_baseline.high or 0.0
    if not required.is_main:
        return estimate if estimate > required.limit else min(0.0, highest_plausible)
    logged = estimators.logged_reward()
    modest_lift = DEFAULT_RELATIVE_LIFT * min(logged, 1 - logged) * evidence.plan.outcomes[0].span
    hoped_for = required.limit + min(modest_lift, no_baseline.stderr or 0.0)
    return max(estimate, min(hoped_for, highest_plausible))


def growth_needed(required: Requirement, lift: float, evidence: Evidence) -> float:
    """Return the factor g on the rows at which the bound clears its limit with the wanted power, given the true `lift`.

    It is the least g, in steps of 5%, for which lift − limit ≥ gap(g) + Φ⁻¹(power) × stderr / √g, where the gap is how
    far the bound falls below the estimate. That is the usual formula for a sample size, with the bound's own gap.
    """
    bounds = required.bounds
    statistics = bounds.statistics
    comparison = bounds.comparison
    estimators = bounds.estimators
    alpha = evidence.alpha
    span = bounds.span

    baseline = None if required.bounds.is_asymptotic else 0.0
    observed_stderr = estimators.controlled_lift(comparison, baseline).stderr or 0.0
    inflation = _noise_inflation(required, estimators, observed_stderr / span)
    stderr = observed_stderr * inflation
    stake_variance = statistics.stake_variance(stake_name(comparison)) * inflation**2
    stake_to_lift = span * comparison.max_row_loss * statistics.units / statistics.sums.get("share", statistics.units)
    betting = bounds.plan.betting
    if betting == "aimed" and not bounds.plan.aims_bets(bounds.standard.is_segment):
        betting = "averaged"

    # More rows of the same logger will not show the unseen actions, so the bound keeps losing their reward.
    lift -= span * unseen_share(statistics) * estimators.logged_reward(comparison.outcome) + bounds.logger_gain

    def shortfall(growth: float) -> float:
        if required.bounds.is_asymptotic:
            gap = ndtri(1 - alpha) * stderr / math.sqrt(growth)
            if comparison.outcome:
                gap += span * unseen_events_margin(estimators, alpha) / growth
        else:
            gap = stake_to_lift * expected_gap(stake_variance, statistics.units * growth, alpha, betting)
        return float(gap + ndtri(evidence.settings.power) * stderr / math.sqrt(growth) - (lift - required.limit))

    growth = _growth_for_snips_bound(required, lift, evidence)
    while shortfall(growth) > 0 and growth < MAX_GROWTH:
        growth *= 1.05
    return growth


def _growth_for_snips_bound(required: Requirement, lift: float, evidence: Evidence) -> float:
    """Return the factor on the rows, at least 1, that the normal bound on the self-normalised lift needs.

    That bound must pass too where propensities may be rounded, and it can be the noisier one. The factor is
    variance × ((Φ⁻¹(1 − α) + Φ⁻¹(power)) / (lift − limit))².
    """
    if evidence.plan.has_exact_propensities or lift <= required.limit:
        return 1.0
    snips = self_normalised_lift(required.bounds.estimators, required.bounds.comparison)
    # This widening comes of S being off 1 by chance, which more rows mend.
    if required.bounds.comparison.reference == "logger" and not unseen_share(required.bounds.statistics):
        snips = replace(snips, widening=1.0)
    variance = snips.of(required.bounds.statistics).variance or 0.0
    stderrs = ndtri(1 - evidence.alpha) + ndtri(evidence.settings.power)
    return max(1.0, float(variance * (stderrs / (lift - required.limit)) ** 2))


def _noise_inflation(required: Requirement, estimators: Estimators, stderr: float) -> float:
    """Return the factor, at least 1, that raises a lift's `stderr` on [0, 1] to what typical rewards would give.

    A small log may lack any reward on its heaviest rows, and so look calmer than it is. The typical noise is that of
    weights and rewards that are independent of each other.
    """
    statistics = required.bounds.statistics
    comparison = required.bounds.comparison
    control = comparison.control
    if comparison.outcome or "size" in statistics.means or (control and control.levels) or not stderr:
        return 1.0
    _, weight = lift_terms(comparison)
    mean_weight_variance = statistics.mean({weight: 1}).variance or 0.0
    reward_variance = (statistics.mean({REWARD: 1}).variance or 0.0) * statistics.units
    is_centred = control is not None or required.bounds.is_asymptotic
    mean_reward = 0.0 if is_centred else estimators.logged_reward()
    return max(1.0, math.sqrt(mean_weight_variance * (reward_variance + mean_reward**2)) / stderr)
