"""`advance`: take the night's step in training, judging, testing, refreshing or withdrawing a policy."""

from collections.abc import Callable
from dataclasses import replace

from crm_spark.config import ConfigSource, load_config
from crm_spark.errors import ConfigError
from crm_spark.estimation.rules.data import failed_rule
from crm_spark.results import AdvanceResult
from crm_spark.stages.job import Data, Progress, Spark, open_job
from crm_spark.tracking.registry import (
    CHALLENGER,
    CHAMPION,
    pin_champion,
    require_challenger,
    uri_or_none,
    version_with_alias,
)

from ..rollback import withdraw_recipe
from .night import Night
from .online_test import follow_online_test
from .refresh import refresh, refresh_under_test
from .states import State, state_of
from .trial import Trials


def advance(
    config: ConfigSource, spark: Spark = None, data: Data = None, *, on_progress: Progress | None = None
) -> AdvanceResult:
    """Check the log's last days, take one step towards a better champion, and return what was done.

    A step trains a candidate, judges it on the whole days since, reads the challenger's online test, promotes it,
    refreshes the champion, or withdraws one that does harm. Call it once a day. Calling it again on the same rows is
    harmless. It needs `logs.time`.
    """
    config = load_config(config)
    if not config.logs.time:
        raise ConfigError("`advance` tells new rows from old by their time. Set logs.time to that column.")
    with open_job(config, spark, data, on_progress, exclusive=True) as job:
        night = Night.begin(job, config)
        result = _with_health(STEPS[state_of(night.situation())](night), night)
        job.output.write_result("advance", result)
        return result


def _withdraw(night: Night) -> AdvanceResult:
    assert night.champion is not None and night.health.harm is not None
    moved = withdraw_recipe(night.job.store, night.health.harm.message)
    return AdvanceResult(action="rolled_back", model_uri=night.champion.uri, message=moved.message)


def _finish_look(night: Night) -> AdvanceResult:
    assert night.open_record is not None
    return _promoted_if_untested(night, Trials(night).publish_look(night.open_record))


def _follow_test(night: Night) -> AdvanceResult:
    if record := night.challengers_record:
        record.save_with(night.job.store, is_closed=True)
    store = night.job.store
    challenger = require_challenger(store)
    result = follow_online_test(night, challenger)
    if not (night.config.advance.refresh and night.config.online):
        return result
    if result.verdict == "wait":
        return refresh_under_test(night, challenger, result)
    # The version that passed the gate is by now weeks old, so it is refreshed before it serves a day.
    promoted = replace(night, champion=pin_champion(store), challenger=None)
    if result.action == "promoted" and state_of(promoted.situation()) == State.PROVEN:
        return result.model_copy(update={"message": f"{result.message} {refresh(promoted).message}"})
    return result


def _resume_trial(night: Night) -> AdvanceResult:
    assert night.open_record is not None
    return _promoted_if_untested(night, Trials(night).resume(night.open_record))


def _promoted_if_untested(night: Night, result: AdvanceResult) -> AdvanceResult:
    """Promote a new challenger at once if neither an online test nor a person comes first, which saves a day."""
    if result.action != "challenger" or night.config.online or not night.config.advance.promote:
        return result
    challenger = version_with_alias(night.job.store, CHALLENGER)
    followed = follow_online_test(night, challenger) if challenger else result
    if followed.action != "promoted":
        return result
    message = f"{result.model_uri} passed on {result.rows:,} rows, and is now the champion."
    return result.model_copy(update={"action": "promoted", "message": message})


STEPS: dict[State, Callable[[Night], AdvanceResult]] = {
    State.HARMFUL: _withdraw,
    State.LOOK_CUT_SHORT: _finish_look,
    State.UNDER_TEST: _follow_test,
    State.PROVEN: refresh,
    State.ON_TRIAL: _resume_trial,
    State.WITHOUT_CANDIDATE: lambda night: Trials(night).begin(),
}


def _with_health(result: AdvanceResult, night: Night) -> AdvanceResult:
    """Return a step's result with the night's alarms, the lift over the holdout, and the champion as it now is."""
    health = night.health
    alarms = [failed_rule(finding) for finding in health.findings if finding.severity != "info"]
    comparison = next(iter(health.comparisons), None)
    update = {
        "champion_uri": uri_or_none(version_with_alias(night.job.store, CHAMPION)),
        "is_healthy": result.is_healthy and health.is_healthy and not any(rule.is_flaw for rule in result.findings),
        "findings": tuple(dict.fromkeys((*alarms, *result.findings))),
        "lift": comparison.lift(night.config.gate.confidence) if comparison else None,
    }
    return result.model_copy(update=update)
