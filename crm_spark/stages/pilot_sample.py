"""Choosing each plan's control variates and first bets from a pilot sample: rows that will not be bet on."""

from collections.abc import Mapping

from crm_spark.estimation.bounds.betting import FIRST_BUCKET_SHARE
from crm_spark.estimation.bounds.choosing_controls import place_bets
from crm_spark.estimation.plan import Plan, Reference
from crm_spark.estimation.rules.base import PlannedStatistics
from crm_spark.estimation.statistics import merge_cells
from crm_spark.logs.log import Log
from crm_spark.logs.split import betting_bucket

from . import plans
from .control_variates import KnownLogger, controllable_references
from .importance_weights import TargetPolicy
from .measure import measure

# A control is chosen for this error rate whatever the gate's, so that stored statistics serve any.
USUAL_ALPHA = 0.05


class Pilot:
    """A pilot study of some policies on one log.

    `targets` holds the policies by name, and `champions` names the target that each one is compared with, if any.
    """

    def __init__(
        self, log: Log, logger: KnownLogger, targets: Mapping[str, TargetPolicy], champions: Mapping[str, str]
    ) -> None:
        self._log = log
        self._logger = logger
        self._targets = targets
        self._champions = champions

    def aim_from_sample(
        self, rows: Log, planned: Mapping[str, Plan], units: float, has_model: bool = False
    ) -> dict[str, PlannedStatistics]:
        """Scan the pilot `rows`, and return each plan aimed at so many other `units`, with the pilot's statistics.

        With `has_model`, a control may take its level from the reward model.
        """
        references = {name: self._controllable(name) for name in planned}
        pilot_plans = {name: plans.as_pilot(plan, bool(references[name])) for name, plan in planned.items()}
        cells = measure(rows, self._targets, pilot_plans, champion=self._champions)
        results = {}
        for name, plan in planned.items():
            statistics, _ = merge_cells(cell for cell in cells if cell.policy == name)
            aimed = place_bets(plan, statistics, round(units), USUAL_ALPHA, references[name], has_model)
            results[name] = PlannedStatistics(plan=aimed, statistics=statistics)
        return results

    def aim_from_own_rows(self, planned: Mapping[str, Plan], units: float) -> dict[str, Plan]:
        """Return the plans with controls chosen from the judged log itself, for a log with no other fold.

        The first bucket is the pilot, and is not bet on. A plan that can have no control is unchanged, and keeps it.
        """
        skipping = {
            name: plan.model_copy(update={"skips_first_bucket": True})
            for name, plan in planned.items()
            if self._controllable(name)
        }
        if not skipping:
            return dict(planned)
        first_bucket = self._log.where(betting_bucket(self._log) == 0)
        results = self.aim_from_sample(first_bucket, skipping, (1 - FIRST_BUCKET_SHARE) * units)
        return {**planned, **{name: result.plan for name, result in results.items()}}

    def _controllable(self, name: str) -> set[Reference]:
        """Return the references against which the named target can have a control variate."""
        champion = self._targets[self._champions[name]] if name in self._champions else None
        return controllable_references(self._log, self._logger, self._targets[name], champion)
