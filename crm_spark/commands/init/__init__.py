"""`init`: look at a table, and write a first config for it."""

import os
import re
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import Any

from pyspark.sql import SparkSession

from crm_spark.config.logs import VW_DEFAULTS, Source
from crm_spark.errors import ConfigError
from crm_spark.io.credentials import without_credentials
from crm_spark.logs.sources.readers import columns_of, format_of, glance_at_table
from crm_spark.logs.sources.vowpal.syntax import EVALUATED
from crm_spark.logs.table import normalised_name
from crm_spark.results import InitResult
from crm_spark.spark.session import spark_session, sql_settings
from crm_spark.stages.job import NEEDED_SETTINGS, SQL_SETTINGS, Data, Progress, session_and_data

from .fixed_logger import fixed_logger_lines
from .logs_section import GivenRoles, LogsDrafter
from .other_tables import GivenTable, item_table_keys, join_table
from .survey import survey_table
from .table_roles import sort_tables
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
    path: str | Path | Sequence[str | Path] | Data,
    spark: SparkSession | None = None,
    *,
    is_table: bool = False,
    format: str | None = None,
    options: Mapping[str, str] | None = None,
    decimal: str | None = None,
    items: str | Path | None = None,
    feedback_table: str | Path | None = None,
    context_table: str | Path | None = None,
    reward: str | None = None,
    loss: str | None = None,
    action: str | None = None,
    on_progress: Progress | None = None,
) -> InitResult:
    """Look at a table, and return a first config for it, with a comment on every guess. It writes no file.

    `path` is a file or a folder, a DataFrame, or with `is_table` a catalog table's name. `format`, `options` and
    `decimal` say how to read it, as they do under `logs`. `feedback_table`, `context_table` and `items` are tables of
    the outcomes, of more features and of the items' features. Given a list as `path`, it guesses which table is which.
    Name the `action`, and the `reward` or the `loss`, to leave no guess there.
    """
    if reward and loss:
        raise ConfigError("Give --reward or --loss, not both.")
    if action and normalised_name(action) == normalised_name(reward or loss or ""):
        raise ConfigError(f"{action!r} cannot be both the action and its feedback. Name another column for one.")
    if decimal not in (None, ".", ","):
        raise ConfigError('The decimal mark is "." or ",".')
    places = [str(path)] if isinstance(path, str | os.PathLike) else []
    if isinstance(path, Sequence) and not places:
        places = [str(place) for place in path]
    spark, data = session_and_data(spark, None if isinstance(path, Sequence | os.PathLike) else path)
    if len(places) == 1 and not is_table:
        places[0], items = _find_item_file(places[0], items)

    # Only what differs from the defaults is written in the config.
    parsing = {"options": dict(options or {}), "decimal": decimal}
    parsing_keys = {key: value for key, value in parsing.items() if value}

    def keys_of(place: str | list[str], file_format: str | None = None) -> dict[str, Any]:
        keys = {"table" if is_table else "path": place, "format": file_format}
        return {key: value for key, value in keys.items() if value} | parsing_keys

    if on_progress is not None:
        on_progress("Looking at the table", None)
    with (
        spark_session("init", {}, spark) as session,
        sql_settings(session, SQL_SETTINGS, NEEDED_SETTINGS),
        ExitStack() as cleanup,
    ):

        def look_at(keys: dict[str, Any], frame: Data | None = None) -> GivenTable:
            if "path" in keys and "format" not in keys:
                keys = keys | _detected_vw_format(session, Source.model_validate(keys))
            return GivenTable(keys, survey_table(session, Source.model_validate(keys), cleanup, frame))

        if len(places) > 1 and not is_table:
            groups = _grouped_by_columns(session, {place: keys_of(place, format) for place in places}, cleanup)
            tables = [look_at(keys_of(group, format)) for group in groups]
        else:
            tables = [look_at(keys_of(place, format), data) for place in places or [""]]
        stated = {"feedback_table": feedback_table, "context_table": context_table}
        others = {role: look_at(keys_of(str(place))) for role, place in stated.items() if place}
        if items:
            others["items"] = look_at({"path": str(items)} | parsing_keys)
        log, others = sort_tables(tables, others, action, reward or loss)

        incumbent = None
        file_format = log.keys.get("format", "").lower()
        if file_format in VW_DEFAULTS:
            if others:
                raise ConfigError("`init` joins no table to a Vowpal Wabbit log. Draft it alone, and add the keys.")
            lines = vw_lines(file_format, log.survey)
        else:
            drafter = LogsDrafter(log.survey, _given_roles(log, others, action, reward, loss))
            lines = drafter.draft()
            incumbent = drafter.incumbent
        lines += fixed_logger_lines(lines, log.survey.columns)

    place = log.keys.get("path") or log.keys.get("table") or ""
    name = _model_name(place if isinstance(place, str) else place[0])
    source_lines = [ConfigLine(key, value) for key, value in log.keys.items()]
    parts = [ConfigLine("name", name), ConfigLine("output", f"out/{name}"), _section("logs", source_lines + lines)]
    if file_format == "vw" and any(note.check == "eval_layout" for note in log.survey.notes):
        parts.append(ConfigLine("evaluate", {"policies": {"given": {"rule": EVALUATED}}}))
    if incumbent:
        parts.append(_section("gate", [incumbent]))
        lines.append(incumbent)
    return InitResult(
        config=HEADER + "".join(f"{part}\n" for part in parts),
        guesses=tuple(f"{line.key}: {line.guess}" for line in lines if line.guess and not line.is_required_choice),
        open_keys=tuple(dict.fromkeys(line.key for line in lines if line.is_required_choice)),
        notices=tuple(notice for line in lines for notice in line.notices),
    )


def _given_roles(
    log: GivenTable, others: Mapping[str, GivenTable], action: str | None, reward: str | None, loss: str | None
) -> GivenRoles:
    """Return what the user said of the log, with its other tables joined. Raise if a named column is absent."""
    outcomes = others.get("feedback_table")
    contexts = others.get("context_table")
    log.survey.require({action: "--action"} if action else {})
    (outcomes or log).survey.require(
        {name: flag for flag, name in {"--reward": reward, "--loss": loss}.items() if name}
    )
    return GivenRoles(
        action=action,
        reward=reward,
        loss=loss,
        items=item_table_keys(others["items"]) if "items" in others else None,
        feedback_table=join_table(log.survey, outcomes, is_by_decision=True) if outcomes else None,
        context_table=join_table(log.survey, contexts) if contexts else None,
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


def _detected_vw_format(spark: SparkSession, source: Source) -> dict[str, str]:
    """Return the key `format` if the source's extension or its first lines show one of Vowpal Wabbit's."""
    file_format = format_of(spark, source)
    if file_format in (*VW_DEFAULTS, "json"):
        file_format = sniff_vw_format(spark, source) or file_format
    return {"format": file_format} if file_format in VW_DEFAULTS else {}


def _grouped_by_columns(
    spark: SparkSession, keys_by_path: Mapping[str, dict[str, Any]], cleanup: ExitStack
) -> list[str | list[str]]:
    """Return the paths, with those that have the same columns in one list, since they are parts of one table."""
    groups: dict[frozenset[str], list[str]] = {}
    for path, keys in keys_by_path.items():
        source = Source.model_validate(keys)
        names = columns_of(spark, source) or glance_at_table(spark, source, cleanup).aliases
        groups.setdefault(frozenset(map(normalised_name, names)), []).append(path)
    return [paths if len(paths) > 1 else paths[0] for paths in groups.values()]


def _model_name(path: str) -> str:
    """Return a name for the model, made from the name of the log's file or table."""
    stem = PurePosixPath(without_credentials(path)).name.partition(".")[0]
    return re.sub(r"\W+", "_", stem).strip("_") or "policy"


def _section(key: str, lines: list[ConfigLine]) -> str:
    """Return a section of the config as YAML."""
    body = "\n".join(map(str, lines))
    return f"{key}:\n{textwrap.indent(body, '  ')}"
