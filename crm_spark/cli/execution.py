"""Running a command for the terminal: its progress, its result or error, and its exit code."""

import json
import logging
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from typing import TYPE_CHECKING, Any, NoReturn

import typer
from rich.console import Console

import crm_spark
from crm_spark.errors import ConfigError, CrmSparkError, InvalidDataError
from crm_spark.report.progress import progress_display

if TYPE_CHECKING:
    from crm_spark.findings import Record
    from crm_spark.stages.job import Progress

VERDICT_CODES = {"promote": 0, "reject": 4, "inconclusive": 5, "go": 0, "stop": 4, "wait": 5}
ALARM_CODE = 6
# These always need Spark, and their imports take as long as its start, so the two are done at the same time.
SPARK_COMMANDS = ("validate", "evaluate", "train", "gate", "run", "advance", "status")
# Of those, the ones that always run models on Spark's workers.
MODEL_COMMANDS = ("train", "gate", "run", "advance")


def run_command(
    name: str,
    paths: list[str],
    overrides: list[str] | None,
    as_json: bool,
    exit_code: bool = False,
    with_details: bool = False,
    **arguments: Any,
) -> NoReturn:
    """Load the config, call the function `name` of `crm_spark` with it, print the result and exit.

    The function gets `arguments`, or `on_progress` if there are none. With `exit_code`, a verdict sets the exit code.
    """

    def work(progress: "Progress") -> Any:
        config = crm_spark.load_config(*paths, overrides=overrides or ())
        with ExitStack() as stack:
            if name in SPARK_COMMANDS:
                from crm_spark.startup import is_small_log, starting_spark

                session = starting_spark(
                    name,
                    config.name,
                    config.spark,
                    progress,
                    has_small_log=is_small_log(config.logs.path or ()),
                    uses_models=name in MODEL_COMMANDS,
                )
                stack.enter_context(session)
            command = getattr(crm_spark, name)
            if arguments:
                return command(config, **arguments)
            return command(config, on_progress=progress)

    result = call_for_terminal(work, as_json)
    print_result(result, as_json, with_details)
    raise typer.Exit(_exit_code_of(result, by_verdict=exit_code))


def print_result(result: "Record", as_json: bool, with_details: bool = False) -> None:
    """Print a result to stdout, as one JSON object or in words and tables, `with_details` or without."""
    if as_json:
        print(json.dumps(json.loads(result.model_dump_json()), allow_nan=False))
    else:
        from crm_spark.report.terminal import show_result

        show_result(Console(), result, with_details)


def call_for_terminal(work: Callable[["Progress"], Any], as_json: bool) -> Any:
    """Return the result of `work`, showing its progress and keeping stdout clean. If it fails, say why and exit.

    With CRM_SPARK_DEBUG set, libraries may log and errors keep their tracebacks.
    """
    # A server that goes down during a job then costs one minute, in place of four.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "5")
    is_debug = bool(os.environ.get("CRM_SPARK_DEBUG"))
    if not is_debug:
        _silence_libraries()
    try:
        # Libraries print links and notices, and stdout is for the result alone.
        with redirect_stdout(sys.stderr), progress_display() as progress:
            # spark-submit merges stderr into stdout, where progress would spoil the JSON.
            if as_json and "PYSPARK_GATEWAY_PORT" in os.environ:
                return work(lambda stage, share: None)
            return work(progress)
    except Exception as error:
        if is_debug:
            raise
        _exit_with_error(error, as_json)


def _silence_libraries() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")


def _exit_code_of(result: Any, by_verdict: bool) -> int:
    """Return the exit code of a command that gave a result. Invalid data and a failed check count before a verdict."""
    if not getattr(result, "is_valid", True) or getattr(result, "has_invalid_data", False):
        return InvalidDataError.exit_code
    if not getattr(result, "is_ready", True):
        return CrmSparkError.exit_code
    if not by_verdict:
        return 0
    if hasattr(result, "is_healthy"):  # a night's verdict is routine, and only an alarm needs a person
        return 0 if result.is_healthy else ALARM_CODE
    return VERDICT_CODES[result.verdict]


def _exit_with_error(error: Exception, as_json: bool) -> NoReturn:
    from crm_spark.report.failure import escape_control_codes, format_error

    if isinstance(error, ModuleNotFoundError) and (error.name or "").partition(".")[0] == "pyspark":
        error = ConfigError("This command needs Spark. Install crm-spark[spark], or run it with spark-submit.")
    message, report = format_error(error)
    print(escape_control_codes(f"Error: {message}"), file=sys.stderr)
    if as_json:
        print(json.dumps({"error": message} | report))
    raise typer.Exit(error.exit_code if isinstance(error, CrmSparkError) else 1)
