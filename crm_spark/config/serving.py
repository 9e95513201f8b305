"""The `online` and `score` sections: what happens to a model after the gate."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from .logs import Source
from .section import Section, Text


class Online(Section):
    logs: dict[str, Any] = {}  # the keys of `logs` that differ for the test's log
    share: Annotated[float, Field(ge=0.001, le=0.999)] = 0.5
    arm: Text = "arm"
    model: Text | None = "model_uri"
    looks: PositiveInt = 30
    min_lift: float = 0.0


class Score(Source):
    where: Text | None = None
    model: Text | None = None
    online_test: bool = False
    output: Text | None = None
    mode: Literal["error", "append", "overwrite"] = "error"
