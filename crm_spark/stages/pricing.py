"""Holding policies to the budget and the limits on shares, by prices that are found outside the gate fold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column
from pyspark.sql import functions as F

from crm_spark.errors import ConfigError
from crm_spark.estimation.plan import Betting
from crm_spark.learning.action_limits import NEW_ACTIONS_BUDGET, ActionLimits, costs_of
from crm_spark.learning.limit_prices import Charges, LoggedCosts, Margin, Spending
from crm_spark.logs.log import Log
from crm_spark.logs.split import in_fold
from crm_spark.policy.policy import Policy
from crm_spark.spark.arrow import raw_columns, slice_batches

from .logged_costs import action_limits, cost_plan, require_known_actions, rows_like_the_next
from .select_sample import on_select_sample

# The policy that is served is priced on more rows than those that only compete with it.
SERVED_ROWS, COMPARED_ROWS, CURVE_ROWS = 250_000, 50_000, 20_000
CURVE_POINTS = 8
# A sample's use may exceed a limit by this share of it through rounding alone.
TOLERANCE = 1e-3


@dataclass(frozen=True)
class Pricing:
    """The limits that one fit's policies must keep, and what the gate will have to certify them with."""

    limits: ActionLimits
    exploration: float
    gate_units: int
    betting: Betting
    highest_cost: float  # that one row counts for in the budget's bound
    budget_reserve: float = 0.0

    @classmethod
    def of(cls, log: Log, template: Policy, gate_units: int, is_auto: bool, is_for_loop: bool) -> "Pricing | None":
        """Return the pricing for this untrained policy, or None if there is no limit that it could break.

        With `is_auto`, it explores less if the limits need that. Raise if they cannot all be kept.
        """
        if not (log.costs and log.costs.has_limits):
            return None
        ids = template.spec.actions.ids
        require_known_actions(log, ids)
        if log.costs.by_action:
            costs_of(ids, log.costs.by_action)  # which refuses an action without a cost
        seen = in_fold(log, "train", "select")
        limits = action_limits(seen, ids)
        plan = cost_plan(seen)
        if not (len(limits.limited) or (plan and plan.budget and plan.budget < plan.highest)):
            return None
        exploration = template.spec.exploration
        if is_auto:
            exploration = limits.affordable_exploration(exploration)
        limits.require_room(exploration)
        highest_cost = (plan.highest_term or plan.highest) if plan else 0.0
        betting: Betting = "averaged" if log.settings.time else "aimed"
        return cls(limits, exploration, gate_units, betting, highest_cost, NEW_ACTIONS_BUDGET * is_for_loop)

    def for_comparison(self, log: Log, policies: Sequence[Policy]) -> list[Policy]:
        """Return a sweep's policies with the charges that keep the limits on the select fold."""
        return self._priced(log, policies, COMPARED_ROWS, ("select",))

    def for_serving(self, log: Log, policy: Policy, is_refitted: bool) -> Policy:
        """Return a policy with the charges that keep the limits, by a margin that the gate can certify.

        The train fold adds rows where the model has seen both folds, and so scores their rows alike.
        """
        folds = ("train", "select") if is_refitted else ("select",)
        return self._priced(rows_like_the_next(in_fold(log, *folds)), [policy], SERVED_ROWS, folds)[0]

    def charges(self, policy: Policy, sample: pa.RecordBatch, inputs: Mapping[str, str]) -> tuple[Charges, list[float]]:
        """Return the charges for a policy that already has this `exploration`, and its use of each limit under them."""
        units = pc.count_distinct(sample["unit"]).as_py() if "unit" in sample.schema.names else len(sample)
        margin = Margin(self.gate_units, units, self.betting, self.highest_cost, self.budget_reserve)
        spending = _spending(self.limits, policy, sample, inputs, margin)
        charges = spending.charges_within(self.limits.budget)
        return charges, spending.use(charges).tolist()

    def _priced(self, log: Log, policies: Sequence[Policy], rows: int, folds: Sequence[str]) -> list[Policy]:
        if not policies:
            return []
        policies = [policy.with_exploration(self.exploration) for policy in policies]
        found = on_select_sample(log, policies, rows, self.charges, _sample_columns(log), folds)
        if found is None:
            raise ConfigError("The select fold has no recent rows on which to find the prices that keep `costs`.")
        for _, use in found:
            self._require_kept(use)
        return [replace(policy, charges=tuple(charges)) for policy, (charges, _) in zip(policies, found, strict=True)]

    def _require_kept(self, use: Sequence[float]) -> None:
        """Raise if a limit is broken even at its highest price, as when some rows are eligible for nothing else."""
        for index, (used, allowed) in enumerate(zip(use, self.limits.allowed, strict=True)):
            if used > (1 + TOLERANCE) * allowed:
                raise ConfigError(
                    f"No price keeps {self.limits.key_of(index)}: the least use is {used:.4g}, and the limit is "
                    f"{allowed:g}. Raise the limits, or make every row eligible for an action that uses none of them."
                )


def along_the_curve(log: Log, reward_model: Policy | None) -> list[Policy]:
    """Return the reward model's policy at several levels of spending, from the least to what it would choose.

    Each keeps the limits on shares.
    """
    if reward_model is None or not (log.costs and log.costs.has_cost):
        return []
    limits = action_limits(in_fold(log, "train", "select"), reward_model.spec.actions.ids)

    def find_charges(policy: Policy, sample: pa.RecordBatch, inputs: Mapping[str, str]) -> list[Charges]:
        return _spending(limits, policy, sample, inputs).charges_along_curve(CURVE_POINTS)

    (levels,) = on_select_sample(log, [reward_model], CURVE_ROWS, find_charges, _sample_columns(log)) or [[]]
    return [replace(reward_model, charges=tuple(charges)) for charges in levels]


def _sample_columns(log: Log) -> list[Column]:
    """Return what pricing reads of each row, beside the policy's inputs and the row's weight."""
    columns = [F.col(role) for role in log.roles_among("unit")]
    if log.costs and log.costs.column:
        over_propensity = F.col("row_cost") / F.greatest("propensity", F.lit(1e-50))
        columns += [F.col("action"), over_propensity.alias("cost_over_propensity")]
    return columns


def _spending(
    limits: ActionLimits,
    policy: Policy,
    sample: pa.RecordBatch,
    inputs: Mapping[str, str],
    margin: Margin | None = None,
) -> Spending:
    parts = [
        policy.forward_raw_columns(raw_columns(rows, inputs), len(rows))[:2]
        for rows in slice_batches([sample], [policy], inputs)
    ]
    logged = None
    if "cost_over_propensity" in sample.schema.names:
        actions = policy.encoder.space.vocabulary.positions(sample["action"])
        logged = LoggedCosts(actions, sample["cost_over_propensity"].to_numpy())
    return Spending(policy, parts, sample["weight"].to_numpy(), limits, margin, logged)
