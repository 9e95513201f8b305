"""Sharing the error rate among tries: a year's candidates under `advance`, and retries of the gate on the same rows."""

from .decision import Judgement
from .rules.base import Trial

# Of α, this share goes to the candidates in turn, as 1/2, 1/6, 1/12… The rest accrues with time, so that it never ends.
SHARE_BY_NUMBER = 0.75
# The most days for which the rest accrues between two candidates.
MAX_ACCRUED_DAYS = 30
# The first decision on some rows has the whole of α, and all later ones together this share of it.
SHARE_FOR_RETRIES = 0.2


def candidate_alpha(number: int, days_since_last: float, alpha: float) -> float:
    """Return the error rate of candidate j = `number`: α (0.75 / (j (j + 1)) + 0.25 min(d, 30) / 395).

    d is the days since the last candidate was frozen. The first terms sum to 0.75 α over all j, and the candidates of
    any 365 days accrue 395 days at most. So by a union bound, a year's candidates err with probability at most α.
    """
    accrued = min(days_since_last, MAX_ACCRUED_DAYS) / (365 + MAX_ACCRUED_DAYS)
    return alpha * (SHARE_BY_NUMBER / (number * (number + 1)) + (1 - SHARE_BY_NUMBER) * accrued)


def retry_share(earlier_attempts: int) -> float:
    """Return the share of α for a decision whose rows so many earlier ones have used: 1, 1/10, 1/30 and so on."""
    if not earlier_attempts:
        return 1.0
    return SHARE_FOR_RETRIES / (earlier_attempts * (earlier_attempts + 1))


def retirement_reason(trial: Trial, judgement: Judgement) -> str | None:
    """Return why the candidate should be retired, or None if it has passed or still may.

    A reject ends a trial at once, and any other failure when its days run out.
    """
    failed = [rule for rule in judgement.findings if not rule.passed and rule.on_failure != "warning"]
    for rule in failed:
        if rule.on_failure == "reject":
            return rule.message
    if failed and not trial.days_left:
        return f"It did not pass in {trial.days} days. {failed[0].message}"
    return None
