"""`train.start_from`: going on from a stored model."""

from dataclasses import replace

from crm_spark.config.stages import FitSettings
from crm_spark.errors import ConfigError
from crm_spark.logs.log import Log
from crm_spark.objectives.base import TrainFold
from crm_spark.policy.policy import GREEDY_SHARPNESS, Policy
from crm_spark.results import SplitRule
from crm_spark.stages.measure import require_inputs
from crm_spark.tracking.registry import PinnedModel


def template_from(settings: FitSettings, start: PinnedModel, train: Log, fold: TrainFold, exploration: float) -> Policy:
    """Return a stored policy, with its own encoder and network, as the point that the sweep starts from."""
    _require_continuable(start, train)
    policy = start.model.policy
    changes = {
        "reward_mean": 1 - fold.mean_loss,
        "reward_spread": fold.loss_spread,
        "exploration": exploration,
        "blend": (),
        "scale": 1.0,
    }
    # A blend goes on from its first reward model, and a scaled policy as the reward model that it began as.
    weights = {name: value[:1] for name, value in policy.weights.items()}
    sharpness = 1.0 if policy.sharpness == policy.spec.scale == 1 else GREEDY_SHARPNESS
    if policy.spec.form != "layers":  # tables and trees are fitted afresh, so only the encoder goes on
        changes |= {"form": "layers", "hidden": settings.policy.hidden, "draws": 0}
        weights = {}
    spec = policy.spec.model_copy(update=changes)
    return replace(policy, charges=(), spec=spec, weights=weights, sharpness=sharpness)


def require_unseen_gate_fold(start: PinnedModel, rule: SplitRule, is_trial: bool) -> None:
    """Refuse a model that was not trained here, or may have seen this gate fold. None has seen a trial's days."""
    if start.model.policy.spec.chooser:
        raise ConfigError(f"{start.uri} was registered and not trained, so training cannot go on from it.")
    if is_trial and rule.is_forward:
        return
    earlier = start.model.training.split
    if (earlier.by, earlier.key, earlier.seed) != (rule.by, rule.key, rule.seed) or earlier.gate_from > rule.gate_from:
        raise ConfigError(
            f"{start.uri} was trained under another split, so it may have seen this gate fold. Use its `split` "
            "settings and key, or remove train.start_from."
        )


def _require_continuable(start: PinnedModel, train: Log) -> None:
    """Refuse a model that cannot read this log, or lacks one of its actions."""
    policy = start.model.policy
    require_inputs(train, policy, start.uri)
    unknown = train.actions.action_unknown_to(policy.spec.actions)
    if unknown:
        raise ConfigError(f"{start.uri} has no action {unknown!r}. Remove train.start_from to learn it.")
