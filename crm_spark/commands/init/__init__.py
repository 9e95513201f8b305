"""`init`: look at a table, and write a first config for it."""

import os
import re
import textwrap
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from pyspark.sql import DataFrame, SparkSession

from crm_spark.config.logs import VW_DEFAULTS, Source
from crm_spark.errors import ConfigError, InvalidDataError
from crm_spark.io.credentials import without_credentials
from crm_spark.logs.column_survey import ColumnFacts, survey_columns, survey_sample
from crm_spark.logs.sources.readers import format_of, glance_at_table
from crm_spark.logs.sources.vowpal.syntax import EVALUATED
from crm_spark.logs.table import Table, normalised_name
from crm_spark.results import InitResult
from crm_spark.spark.session import cache_for_job, spark_session, sql_settings
from crm_spark.stages.job import NEEDED_SETTINGS, SQL_SETTINGS, Data, Progress, session_and_data

from .column_roles import RoleGuesser
from .fixed_logger import fixed_logger_lines
from .logs_section import LogsDrafter
from .vowpal import sniff_vw_format, vw_lines
from .yaml_line import ConfigLine

# The Open Bandit Dataset keeps its item table under this name, beside each log.
ITEM_FILE = "item_context.csv*"
HEADER = """\
# Check each GUESS, and settle each CHOOSE by removing the # before the right line. Then:
#   crm-spark validate -c THIS_FILE
#   crm-spark run -c THIS_FILE
"""


def init(
    path: str | Path | Data,
    spark: SparkSession | None = None,
    *,
    is_table: bool = False,
    format: str | None = None,
    options: Mapping[str, str] | None = None,
    decimal: str = ".",
    items: str | Path | None = None,
    reward: str | None = None,
    loss: str | None = None,
    action: str | None = None,
    on_progress: Progress | None = None,
) -> InitResult:
    """Look at a table, and return a first config for it, with a comment on every guess. It writes no file.

    `path` is a file or a folder, a DataFrame, or with `is_table` a catalog table's name. `format`, `options` and
    `decimal` say how to read it, as they do under `logs`, and `items` is the path of a table of the items' features.
    Name the `action`, and the `reward` or the `loss`, to leave no guess there.
    """
    if reward and loss:
        raise ConfigError("Give --reward or --loss, not both.")
    if action and normalised_name(action) == normalised_name(reward or loss or ""):
        raise ConfigError(f"{action!r} cannot be both the action and its feedback. Name another column for one.")
    if decimal not in (".", ","):
        raise ConfigError('The decimal mark is "." or ",".')
    spark, data = session_and_data(spark, None if isinstance(path, str | os.PathLike) else path)
    path = "" if data is not None else str(path)
    is_file = bool(path) and not is_table
    if is_file:
        path, items = _find_item_file(path, items)

    # Only what differs from the defaults is written in the config.
    parsing_keys: dict[str, Any] = {}
    if options:
        parsing_keys["options"] = dict(options)
    if decimal != ".":
        parsing_keys["decimal"] = decimal
    place_keys = {"table" if is_table else "path": path, "format": format}
    source_keys = {key: value for key, value in place_keys.items() if value} | parsing_keys
    source = Source.model_validate(source_keys)

    if on_progress is not None:
        on_progress("Looking at the table", None)
    with (
        spark_session("init", {}, spark) as session,
        sql_settings(session, SQL_SETTINGS, NEEDED_SETTINGS),
        ExitStack() as cleanup,
    ):
        file_format = None
        if is_file:
            source, file_format = _detect_format(session, source, is_stated=bool(format))
        table = glance_at_table(session, source, cleanup, data)
        named_columns = {"--reward": reward, "--loss": loss, "--action": action}
        table.require({name: flag for flag, name in named_columns.items() if name})
        table, sample, columns = _survey(table, cleanup)

        incumbent = None
        if file_format in VW_DEFAULTS:
            source_keys["format"] = file_format
            lines = vw_lines(file_format, table, columns)
        else:
            item_keys = _item_table_keys(session, {"path": str(items)} | parsing_keys, cleanup) if items else None
            drafter = LogsDrafter(table, sample, columns)
            lines = drafter.draft(reward, loss, action, item_keys)
            incumbent = drafter.incumbent
        lines += fixed_logger_lines(lines, columns)

    name = _model_name(path)
    source_lines = [ConfigLine(key, value) for key, value in source_keys.items()]
    parts = [ConfigLine("name", name), ConfigLine("output", f"out/{name}"), _section("logs", source_lines + lines)]
    if file_format == "vw" and any(note.check == "eval_layout" for note in table.notes):
        parts.append(ConfigLine("evaluate", {"policies": {"given": {"rule": EVALUATED}}}))
    if incumbent:
        parts.append(_section("gate", [incumbent]))
        lines.append(incumbent)
    return InitResult(
        config=HEADER + "".join(f"{part}\n" for part in parts),
        guesses=tuple(f"{line.key}: {line.guess}" for line in lines if line.guess and not line.is_required_choice),
        open_keys=tuple(dict.fromkeys(line.key for line in lines if line.is_required_choice)),
    )


def _find_item_file(path: str, items: str | Path | None) -> tuple[str, str | Path | None]:
    """Return the paths of the log and of the item table, where the Open Bandit Dataset's item file lies beside it.

    A folder that holds that file and one other CSV file stands for that other file.
    """
    location = Path(path)
    if not location.exists():
        return path, items
    folder = location if location.is_dir() else location.parent
    item_file = next(folder.glob(ITEM_FILE), None)
    if item_file is None or item_file == location:
        return path, items
    if location.is_dir():
        log_files = [file for file in location.glob("*.csv*") if file != item_file]
        if len(log_files) == 1:
            path = str(log_files[0])
    return path, items or item_file


def _detect_format(spark: SparkSession, source: Source, is_stated: bool) -> tuple[Source, str]:
    """Return the source and its format. Unless the user stated one, its first lines may show a Vowpal Wabbit format."""
    file_format = format_of(spark, source)
    if is_stated or file_format not in (*VW_DEFAULTS, "json"):
        return source, file_format
    if vw_format := sniff_vw_format(spark, source):
        return source.model_copy(update={"format": vw_format}), vw_format
    return source, file_format


def _survey(table: Table, cleanup: ExitStack) -> tuple[Table, DataFrame, list[ColumnFacts]]:
    """Return the table without its ambiguous or unreadable columns, a sample of it, and each column's facts."""
    sample = cache_for_job(survey_sample(table), cleanup)
    aliases = {name: alias for name, alias in table.aliases.items() if normalised_name(name) not in table.disputed}
    table = replace(table, disputed={}, aliases=aliases)
    columns = survey_columns(table, sample)
    if not columns or not columns[0].rows:
        raise InvalidDataError.of("empty", "There is no row that can be parsed.", "Check the path and --format.")
    return table, sample, columns


def _item_table_keys(spark: SparkSession, source_keys: dict[str, Any], cleanup: ExitStack) -> dict[str, Any]:
    """Return the keys of `logs.action.items`: where the item table is, and guesses at its id and its features."""
    table = glance_at_table(spark, Source.model_validate(source_keys), cleanup)
    columns = survey_columns(table, survey_sample(table))
    guesser = RoleGuesser(columns)
    id_column = guesser.take("action") or guesser.take("id") or guesser.take_named(columns[0].name)
    assert id_column is not None
    features, _ = guesser.features({})
    return source_keys | {"id": id_column.name, "features": [column.name for column in features]}


def _model_name(path: str) -> str:
    """Return a name for the model, made from the name of the log's file or table."""
    stem = PurePosixPath(without_credentials(path)).name.partition(".")[0]
    return re.sub(r"\W+", "_", stem).strip("_") or "policy"


def _section(key: str, lines: list[ConfigLine]) -> str:
    """Return a section of the config as YAML."""
    body = "\n".join(map(str, lines))
    return f"{key}:\n{textwrap.indent(body, '  ')}"
