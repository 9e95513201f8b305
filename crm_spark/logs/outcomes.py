"""What a log measures after each decision: the feedback, the guardrails and the costs."""

from crm_spark.config.costs import Costs
from crm_spark.config.stages import ReadSettings
from crm_spark.estimation.plan import Outcome

from .table import Table


def declared_outcomes(settings: ReadSettings) -> tuple[Outcome, ...]:
    """Return the feedback and then the guardrails, as their columns hold them."""
    logs = settings.logs
    low, high = logs.feedback.range
    outcomes = [Outcome(name=logs.feedback.column, low=low, high=high, is_loss=logs.loss is not None)]
    for guardrail in settings.guardrails:
        low, high = guardrail.range
        outcomes.append(Outcome(name=guardrail.column, low=low, high=high, is_loss=guardrail.kind == "loss"))
    return tuple(outcomes)


def judged_outcomes(settings: ReadSettings) -> tuple[Outcome, ...]:
    """Return the feedback and then the guardrails, as they are judged: the feedback may be capped, and net of costs."""
    feedback, *guardrails = declared_outcomes(settings)
    name = feedback.name
    low = feedback.low
    high = feedback.high
    reward = settings.logs.reward
    if reward and reward.cap is not None:
        name = f"{name} capped at {reward.cap:g}"
        high = reward.cap
    costs = settings.costs
    if costs and costs.reward_value:
        row_low, row_high = row_cost_range(costs, feedback) or (0.0, 0.0)
        least = min(costs.by_action.values(), default=0.0) + row_low
        most = max(costs.by_action.values(), default=0.0) + row_high
        signed_costs = [cost if feedback.is_loss else -cost for cost in (least, most)]
        name = f"{name} in money, {'plus' if feedback.is_loss else 'net of'} costs"
        low = costs.reward_value * low + min(signed_costs)
        high = costs.reward_value * high + max(signed_costs)
    return (Outcome(name=name, low=low, high=high, is_loss=feedback.is_loss), *guardrails)


def cost_columns(settings: ReadSettings) -> list[str]:
    """Return the columns that hold each row's cost, in the log or in its table of feedback."""
    costs = settings.costs
    return [costs.column] if costs and costs.column else []


def row_cost_range(costs: Costs, feedback: Outcome) -> tuple[float, float] | None:
    """Return the range that `costs.column` must lie in, or None if there is no such column or it needs no range.

    The net value needs one. By default, a row then costs no more than its feedback can be worth.
    """
    if costs.range or not (costs.column and costs.reward_value):
        return costs.range
    return 0.0, costs.reward_value * max(abs(feedback.low), abs(feedback.high))


def costs_as_spelled(table: Table, settings: ReadSettings) -> Costs | None:
    """Return the config's costs, with the actions spelled as the log spells them."""
    costs = settings.costs
    if costs is None:
        return None
    action = settings.logs.action.column
    by_action = table.respell_keys(action, costs.by_action)
    return costs.model_copy(update={"by_action": by_action, "max_share": table.respell_keys(action, costs.max_share)})
