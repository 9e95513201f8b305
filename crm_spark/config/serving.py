"""The `online`, `advance` and `score` sections: what happens to a model after the gate."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from .logs import Source
from .section import Section, Text

# Where a log names the model that decided.
MODEL_COLUMN = "model_uri"


class OnlineDesign(Section):
    """The keys of `online` that the test's advised size depends on."""

    share: Annotated[float, Field(ge=0.001, le=0.999)] = 0.5
    looks: PositiveInt = 30  # of a test that has units, and is not judged by weeks
    min_lift: float = 0.0
    total_cap: PositiveFloat | None = None


class Online(OnlineDesign):
    """The `online` section: the online test's design, and the log that it writes."""

    logs: dict[str, Any] = {}  # the keys of `logs` that differ for the test's log
    arm: Text = "arm"
    model: Text | None = MODEL_COLUMN


class Advance(Section):
    """The `advance` section: how long each step may take, what may happen without a person, and the holdout."""

    days: Annotated[int, Field(ge=3, le=365)] = 14
    test_days: Annotated[int, Field(ge=1, le=365)] = 28  # rounded up to whole weeks, with `gate.across_days`
    promote: bool = False
    refresh: bool = True  # refit a proven recipe on each night's new rows
    holdout: Annotated[float, Field(ge=0, le=0.5)] = 0.05  # of the units, which keep the incumbent
    window_days: Annotated[int, Field(ge=3, le=3650)] = 56

    @property
    def days_read(self) -> int:
        """How many of the log's last days are read: `window_days`, or more if a trial needs that."""
        return max(self.window_days, 2 * self.days)


class Score(Source):
    """The `score` section: the contexts to decide for, the model that decides, and where the decisions go."""

    where: Text | None = None
    model: Text | None = None
    online_test: bool = False
    output: Text | None = None
    mode: Literal["error", "append", "overwrite"] = "error"
