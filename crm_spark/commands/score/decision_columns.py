"""Which of a log's columns belong to a decision, and so cannot exist before it."""

from crm_spark.config import Config
from crm_spark.config.serving import MODEL_COLUMN


def decision_columns(config: Config) -> list[str]:
    """Return the columns that describe a decision, or what came of it. Those of an earlier one must not be copied."""
    logs = config.logs
    evaluate = config.evaluate
    names = [
        logs.action.column,
        logs.propensity.logged_column,
        logs.propensity.distribution,
        logs.propensity.unused,
        logs.feedback.column,
        config.costs.column if config.costs else None,
        logs.weight,
        logs.logger,
        *logs.loggers.values(),
        *(guardrail.column for guardrail in config.gate.guardrails),
        *(target.column for target in (*evaluate.policies.values(), config.gate.incumbent) if target),
    ]
    if evaluate.reward_model:
        names.append(evaluate.reward_model.column)
    if evaluate.action_groups:
        names.append(evaluate.action_groups.column)
    names.append(MODEL_COLUMN)
    if config.online:
        names += [config.online.arm, config.online.model]
    return [name for name in names if name]
