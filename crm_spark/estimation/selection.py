"""Which runs of a sweep are discarded, and which of the rest wins."""

from crm_spark.config.schema import Train

from .estimators import Estimate
from .plan import Outcome
from .summary import PolicySummary

NORMALISER_TOLERANCE = 0.026
NORMALISER_STDERRS = 3.0
CAUTION_STDERRS = 2.0


def normaliser_band(normaliser: Estimate, settings: Train) -> tuple[float, float]:
    tolerance = max(NORMALISER_TOLERANCE, NORMALISER_STDERRS * (normaliser.stderr or 0.0))
    return settings.normaliser_band or (1 - tolerance, 1 + tolerance)


def overfitting(train: PolicySummary, settings: Train) -> str | None:
    """The S_j check, on the train fold. Heavy tails make its standard error useless, hence the ESS."""
    (low, high), value = normaliser_band(train.normaliser, settings), train.normaliser.value or 0.0
    if not low <= value <= high:
        return f"training S is {value:.3f}, outside [{low:.3f}, {high:.3f}]"
    if train.ess < settings.min_ess:
        return f"training ESS is {train.ess:.1f}, below {settings.min_ess:g}"
    return None


def selection_score(select: PolicySummary, outcome: Outcome, settings: Train) -> float | None:
    """In the user's units, and higher is better: a loss is negated."""
    estimate = select.snips if settings.selection == "snips" else select.doubly_robust or select.snips
    if estimate.value is None:
        return None
    # The best of many noisy estimates flatters, so a policy must beat the plain reward model by more than their noise.
    noise = (select.lift_over_reward_model or estimate).stderr or 0.0
    caution = CAUTION_STDERRS * noise if settings.selection == "pessimistic" else 0.0
    return (-estimate.value if outcome.is_loss else estimate.value) - caution


def standing(score: float | None, select: PolicySummary, settings: Train) -> tuple[bool, float]:
    """The winner's is highest. SNIPS on a handful of effective rows can be anything, so such runs come last."""
    is_snips = settings.selection == "snips" or select.doubly_robust is None
    return not is_snips or select.ess >= settings.min_ess, score or 0.0
