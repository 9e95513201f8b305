"""Finding the rivals that break the limits. They earn more by using more, so no policy within them need beat those."""

from pyspark.sql import functions as F

from crm_spark.config.gate import Gate
from crm_spark.estimation.decision import describe_constant_policy
from crm_spark.estimation.plan import Plan, Reference
from crm_spark.estimation.rules import Evidence
from crm_spark.estimation.rules.limits import broken_limits
from crm_spark.estimation.statistics import merge_cells
from crm_spark.findings import Finding, info, warning
from crm_spark.logs.log import Log
from crm_spark.stages import plans
from crm_spark.stages.importance_weights import ColumnPolicy, TargetPolicy
from crm_spark.stages.measure import measure

CHECK = "rival_over_limits"
REFERENCES: tuple[Reference, ...] = ("logger", "champion")


def rivals_over_limits(rows: Log, plan: Plan, in_use: TargetPolicy | None) -> dict[Reference, str]:
    """Return how the "logger" and the "champion" break a limit, for each that these unjudged rows show to do so."""
    if not (rows.costs and rows.costs.has_limits):
        return {}
    rivals: dict[str, TargetPolicy] = {"logger": ColumnPolicy(F.lit(1.0))}
    if in_use is not None:
        rivals["champion"] = in_use
    planned = {name: plans.for_target(plan, rival) for name, rival in rivals.items()}
    cells = measure(rows, rivals, planned)
    found: dict[Reference, str] = {}
    for name in (name for name in REFERENCES if name in rivals):
        statistics, _ = merge_cells(cell for cell in cells if cell.policy == name)
        if broken := broken_limits(Evidence(plan=planned[name], settings=Gate(), statistics=statistics)):
            found[name] = broken[0].message
    return found


def unfair_rival_note(how: str, stand_in: dict[str, float] | None, is_experiment: bool) -> Finding:
    """Return the note that the policy to beat breaks a limit, and that this mix, if any, takes its place."""
    message = f"The {'experiment' if is_experiment else 'current policy'} itself breaks a limit. {how}"
    if stand_in is None:
        return warning(CHECK, message, "For a fair comparison, name a policy within the limits as gate.incumbent.")
    message += f" So the policy to beat is the best random one within the limits: {describe_constant_policy(stand_in)}."
    if is_experiment:
        return info(CHECK, message)
    return warning(CHECK, message, "Keeping the limits may earn less than the current policy does.")
