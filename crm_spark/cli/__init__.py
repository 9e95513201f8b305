"""The command line: each command's arguments and help. A command's own code is imported only when it runs."""

import inspect
import io
import json
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

import crm_spark
from crm_spark.errors import ConfigError

from .execution import call_for_terminal, print_result, run_command
from .options import Configs, Details, Example, ExitCode, Force, Format, Json, Overrides, Reason, Since, Until

if TYPE_CHECKING:
    from crm_spark.findings import Record
    from crm_spark.results import InitResult
    from crm_spark.stages.job import Progress

app = typer.Typer(
    help="Learn a better decision policy from logged bandit feedback, and gate it for an online test.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
def init(
    path: Annotated[
        list[str], typer.Argument(help="The log: a file, a folder or a URI. Its other tables may stand beside it.")
    ],
    write: Annotated[
        Path | None, typer.Option("--output", "-o", help="A new file to write, instead of stdout.")
    ] = None,
    table: Annotated[bool, typer.Option("--table", help="PATH is the name of a catalog table.")] = False,
    format: Annotated[str | None, typer.Option(help="By default, from the extension.")] = None,
    option: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="An option of the reader.")] = None,
    decimal: Annotated[str | None, typer.Option(help="The decimal mark of numbers in text.")] = None,
    items: Annotated[str | None, typer.Option(help="A table of the items' features.")] = None,
    feedback_table: Annotated[str | None, typer.Option(help="A table of the outcomes.")] = None,
    context_table: Annotated[str | None, typer.Option(help="A table of more features, such as customers'.")] = None,
    reward: Annotated[str | None, typer.Option(help="The feedback column, if higher is better.")] = None,
    loss: Annotated[str | None, typer.Option(help="The feedback column, if lower is better.")] = None,
    action: Annotated[str | None, typer.Option(help="The column of what was chosen.")] = None,
    as_json: Json = False,
) -> None:
    """Look at a table, and write a commented config for it."""

    def work(progress: "Progress") -> "Record":
        if write and write.exists():
            raise ConfigError(f"{write} exists already. Remove it, or name another file.")
        result = crm_spark.init(
            path, is_table=table, format=format, options=_parse_options(option or ()), decimal=decimal,
            items=items, feedback_table=feedback_table, context_table=context_table, reward=reward, loss=loss,
            action=action, on_progress=progress,
        )  # fmt: skip
        if write:
            write.write_text(result.config, encoding="utf-8")
        return result

    result = call_for_terminal(work, as_json)
    if as_json:
        print_result(result, as_json)
    elif not write:
        print(result.config, end="")
    _print_what_to_check(result, write)


def _parse_options(assignments: Sequence[str]) -> dict[str, str]:
    """Return KEY=VALUE assignments as a mapping."""
    options = {}
    for assignment in assignments:
        key, _, value = assignment.partition("=")
        options[key] = value
    return options


def _print_what_to_check(result: "InitResult", file: Path | None) -> None:
    """Tell the user, on stderr, what `init` noticed, what it guessed about the feedback and which keys it left open."""
    from crm_spark.report.failure import escape_control_codes

    notices = list(result.notices)
    notices += [
        f"Guessed {guess}." for guess in result.guesses if guess.startswith(("reward", "loss", "since", "until"))
    ]
    if result.open_keys:
        notices.append(f"Left for you to choose: {', '.join(result.open_keys)}.")
    notices.append(f"Check each GUESS in {file or 'the config'}.")
    print(escape_control_codes("\n".join(notices)), file=sys.stderr)


def _add_log_command(
    name: str, summary: str, has_verdict: bool = False, has_details: bool = False, section: str = "logs"
) -> None:
    """Add a command that reads a log, with `summary` as its help.

    Its --since and --until set those keys of the config's `section`. With `has_verdict` it also takes --exit-code, and
    with `has_details` --details.
    """

    def command(
        config: Configs,
        overrides: Overrides = None,
        since: Since = None,
        until: Until = None,
        as_json: Json = False,
        exit_code: ExitCode = False,
        with_details: Details = False,
    ) -> None:
        assignments = list(overrides or ())
        if since:
            assignments.append(f"{section}.since={json.dumps(since)}")
        if until:
            assignments.append(f"{section}.until={json.dumps(until)}")
        run_command(name, config, assignments, as_json, exit_code, with_details)

    # Typer makes an option of each parameter in the signature.
    is_offered = {"exit_code": has_verdict, "with_details": has_details}
    signature = inspect.signature(command)
    offered = [parameter for key, parameter in signature.parameters.items() if is_offered.get(key, True)]
    command.__signature__ = signature.replace(parameters=offered)  # type: ignore[attr-defined]
    app.command(name, help=summary)(command)


_add_log_command("validate", "Check the log, report every flaw in it, and give each action's mean.")
_add_log_command("evaluate", "Estimate what other policies would have earned on the log.")
_add_log_command("train", "Train the sweep, log it to MLflow and register the winner.", has_details=True)
_add_log_command(
    "gate",
    "Judge the trained model on the gate fold. A pass makes it the challenger.",
    has_verdict=True,
    has_details=True,
)
_add_log_command("run", "Validate, train and gate.", has_verdict=True, has_details=True)
_add_log_command(
    "advance", "For a scheduler: train, judge, promote, refresh or roll back, as is due.", has_verdict=True
)
_add_log_command("status", "Say whether the champion is healthy, and what it has earned.", has_verdict=True)
_add_log_command(
    "readout", "Read the challenger's online test so far: go, stop or wait.", has_verdict=True, section="online.logs"
)


@app.command()
def register(
    config: Configs,
    policy: Annotated[str, typer.Option(help="An entry of evaluate.policies, or `baseline`: the best single action.")],
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Make a constant, a rule or a foreign model a version that `gate` can judge."""
    run_command("register", config, overrides, as_json, policy=policy)


@app.command()
def promote(
    config: Configs,
    overrides: Overrides = None,
    version: Annotated[
        int | None, typer.Option(min=1, help="The version that is meant; by default the challenger.")
    ] = None,
    force: Force = False,
    reason: Reason = None,
    as_json: Json = False,
    exit_code: ExitCode = False,
) -> None:
    """Make the challenger the champion."""
    run_command("promote", config, overrides, as_json, exit_code, version=version, force=force, reason=reason)


@app.command()
def rollback(
    config: Configs,
    overrides: Overrides = None,
    version: Annotated[int | None, typer.Option(min=1, help="Roll back only if this version is the champion.")] = None,
    force: Force = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Restore the previous champion."""
    run_command("rollback", config, overrides, as_json, version=version, force=force, reason=reason)


@app.command()
def score(config: Configs, overrides: Overrides = None, as_json: Json = False) -> None:
    """Decide on a table of contexts, and write each action with its propensity."""
    run_command("score", config, overrides, as_json)


@app.command()
def export(
    config: Configs,
    path: Annotated[str, typer.Option("--output", "-o", metavar="FILE", help="The file to write, or its URI.")],
    format: Annotated[Format, typer.Option(help="The graph's format.")] = Format.onnx,
    model: Annotated[
        str | None, typer.Option(metavar="URI", help="By default the champion, else the challenger, else the latest.")
    ] = None,
    eligible: Annotated[bool, typer.Option("--eligible", help="Add an input that limits each row's actions.")] = False,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Write a policy as one graph, from raw columns to probabilities, for services without Python."""
    run_command("export", config, overrides, as_json, path=path, format=format.value, model=model, eligible=eligible)


@app.command()
def doctor(config: Configs, overrides: Overrides = None, as_json: Json = False) -> None:
    """Check Java, Spark, the executors, the log, `output` and MLflow, and say what to fix."""
    run_command("doctor", config, overrides, as_json)


@app.command()
def recompute(decision: Annotated[str, typer.Argument(help="A stored decision.")], as_json: Json = False) -> None:
    """Recompute a stored decision from its statistics, without Spark."""
    result = call_for_terminal(lambda progress: crm_spark.recompute(decision), as_json)
    print_result(result, as_json)


@app.command()
def demo(
    example: Annotated[
        Example, typer.Argument(help="A simulated email campaign, or handwritten digits.")
    ] = Example.digits,
    output: Annotated[Path, typer.Option(help="Where to write the log, the config and the results.")] = Path(
        "out/demo"
    ),
    seed: Annotated[int, typer.Option(min=0)] = 0,
    as_json: Json = False,
) -> None:
    """Run everything on a made-up log whose truth is known."""

    def work(progress: "Progress") -> "Record":
        from crm_spark.startup import starting_spark

        with starting_spark("demo", example.value, {}, progress, has_small_log=True, uses_models=True):
            from crm_spark.commands.demo import demo

            progress("Making the log", None)
            return demo(output, seed, progress, example.value)

    result = call_for_terminal(work, as_json)
    print_result(result, as_json)
    if not as_json:
        from crm_spark.report.terminal import show_truth

        show_truth(Console(), result, result.true_logger_reward, result.true_policy_reward)
        print(f"The config is {result.config}. To browse the runs, open http://127.0.0.1:5000 after:")
        print(f"  {_mlflow_ui_command(result.tracking_uri)}")


def _mlflow_ui_command(tracking_uri: str) -> str:
    """Return the shell command that starts MLflow's pages, with this environment's own MLflow if it has one."""
    beside_python = Path(sys.executable).with_name("mlflow")
    program = str(beside_python) if beside_python.exists() else "mlflow"
    return shlex.join([program, "ui", "--backend-store-uri", tracking_uri])


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line on these arguments, by default the process's own, and exit."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a scheduler's locale may have no λ or ±
    app(args=arguments, prog_name="crm-spark")
