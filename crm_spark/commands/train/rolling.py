"""Earlier fits of the recipe, each of which lets the gate judge the rows that follow it."""

import math
from collections.abc import Sequence

from crm_spark.config.stages import FitSettings
from crm_spark.logs.log import Log
from crm_spark.logs.split import FoldSize, fold_sizes, with_folds
from crm_spark.results import SplitRule
from crm_spark.stages.best_single_action import best_single_reward
from crm_spark.stages.job import Job
from crm_spark.tracking.model import Fit

from .choosing import Choice
from .fitting import fit_recipe

# A gain of this many standard errors in the gate fold alone is all but sure to be proven there.
CLEAR_STDERRS = 5.0


def is_gain_clear(choice: Choice, log: Log, sizes: dict[str, FoldSize]) -> bool:
    """Return whether the select fold shows a gain, over the logger and every single action, that needs no more rows.

    The gate fold has no part in this, so its own bound stays exact.
    """
    summary = choice.winner_on_select
    if summary is None or summary.snips.value is None or not sizes["gate"].rows:
        return False
    stderrs = CLEAR_STDERRS * math.sqrt(sizes["select"].rows / sizes["gate"].rows)
    if (summary.lift.value or 0.0) <= stderrs * (summary.lift.stderr or 0.0):
        return False
    outcome = log.outcomes[0]
    margin = stderrs * (summary.snips.stderr or 0.0) / outcome.span
    return bool(outcome.to_reward(summary.snips.value) - margin > best_single_reward(log))


def fit_earlier(
    job: Job, settings: FitSettings, log: Log, rules: Sequence[SplitRule], gate: FoldSize, key: str, is_for_loop: bool
) -> tuple[Fit, ...]:
    """Return a fit under each rule that leaves enough rows for one. `gate` is the model's own fold."""
    fits = []
    for number, rule in enumerate(rules, start=1):
        rows = with_folds(log, rule)
        sizes = fold_sizes(rows) | {"gate": gate}
        if not (sizes["train"].rows and sizes["select"].rows):
            continue
        stage = f"Training earlier fit {number} of {len(rules)}"
        frozen_at = rule.gate_from if is_for_loop else None
        fitted = fit_recipe(job, settings, rows, sizes, f"{key}/earlier{number}", stage=stage, frozen_at=frozen_at)
        if fitted.policy:
            fits.append(Fit(fitted.policy, fitted.reward_model, rule))
    return tuple(fits)
