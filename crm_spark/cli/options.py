"""The types of the command line's options."""

from enum import Enum
from typing import Annotated

import typer


class Example(str, Enum):
    """The logs that `demo` can make."""

    campaign = "campaign"
    digits = "digits"


class Format(str, Enum):
    """The formats that `export` can write."""

    onnx = "onnx"


# Text, since a Path would drop a slash from s3://.
Configs = Annotated[
    list[str],
    typer.Option("--config", "-c", metavar="PATH", help="A YAML config, or its URI. Later ones override earlier ones."),
]
Overrides = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override one config key.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
Details = Annotated[
    bool, typer.Option("--details", help="Also print the sweep, every estimator's figure and the gate's rules.")
]
ExitCode = Annotated[
    bool, typer.Option("--exit-code", help="Exit 4 on reject or stop, 5 on inconclusive or wait, and 6 on an alarm.")
]
Since = Annotated[str | None, typer.Option(metavar="DATE", help="Read rows from this date or time on, by logs.time.")]
Until = Annotated[str | None, typer.Option(metavar="DATE", help="Read rows before this date or time.")]
Force = Annotated[bool, typer.Option("--force", help="Skip the checks. It needs --reason.")]
Reason = Annotated[str | None, typer.Option(help="Why, for the record.")]
