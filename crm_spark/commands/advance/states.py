"""The states of the nightly loop. Each call of `advance` finds its state, and takes that one's step."""

from dataclasses import dataclass
from enum import Enum


class State(Enum):
    """Where the loop stands, with the step that is taken there."""

    HARMFUL = "withdraw the champion's recipe"
    LOOK_CUT_SHORT = "finish recording the look that made the challenger"
    UNDER_TEST = "read the challenger's online test, and promote, withdraw or refit it"
    PROVEN = "refit the champion's recipe on the new rows"
    ON_TRIAL = "judge the candidate on the days since it was frozen"
    WITHOUT_CANDIDATE = "train a candidate, and begin its trial"


@dataclass(frozen=True)
class Situation:
    """The facts, from the registry, the log and the config, that decide the state."""

    may_promote: bool = False
    may_refresh: bool = True
    is_champion_harmful: bool = False  # it is proven worse than the holdout
    is_recipe_proven: bool = False  # the champion was trained under today's settings
    has_challenger: bool = False  # one that passed the gate, and is not the champion
    is_look_unpublished: bool = False  # the call that passed the challenger was cut short
    has_open_trial: bool = False


def state_of(situation: Situation) -> State:
    """Return the state that a situation is in."""
    if situation.is_champion_harmful and situation.may_promote:
        return State.HARMFUL
    if situation.has_challenger:
        return State.LOOK_CUT_SHORT if situation.is_look_unpublished else State.UNDER_TEST
    if situation.is_recipe_proven and situation.may_refresh:
        return State.PROVEN
    return State.ON_TRIAL if situation.has_open_trial else State.WITHOUT_CANDIDATE
