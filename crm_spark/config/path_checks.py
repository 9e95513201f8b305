"""Checking, from the config alone, that what a job writes stays apart from what it reads."""

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from crm_spark.errors import ConfigError
from crm_spark.io.credentials import public_uri
from crm_spark.io.locations import Uri
from crm_spark.io.overlaps import is_within, names_below, overlaps

from .schema import Config

# Each is a JSON file under `output`.
RESULTS = (
    "advance", "baseline", "doctor", "evaluate", "export", "gate", "model", "promote", "readout", "register",
    "rollback", "run", "score", "train", "validate",
)  # fmt: skip
# What the commands write under `output`, other than tables.
OUTPUT_ENTRIES = (
    *(f"{name}.json" for name in RESULTS),
    "report.html", "checkpoints", "decisions", "statistics", "mlartifacts", "mlflow.db",
)  # fmt: skip
# The folders of tables under `output`.
SCORES = "scores"
QUARANTINE = "quarantine"

Sources = dict[str, Mapping[str, Any]]  # the sections that may name a table to read, by their dotted keys


def require_outputs_apart(config: Config, config_files: Sequence[str]) -> None:
    """Raise if `output` or the quarantine would be written over or into a table that is read, or a config file."""
    inputs = [*_paths_of(_sources(config)), *(("the config", file) for file in config_files)]
    for key, path in inputs:
        for entry in OUTPUT_ENTRIES:
            if overlaps(path, _join(config.output, entry)):
                raise ConfigError(
                    f"The job writes {entry} under `output`, and that overlaps {key}, {public_uri(path)}. Give "
                    "`output` a folder of its own."
                )
    if quarantine := _quarantine_table(config):
        _require_no_overlap(config, quarantine, "logs.quarantine.path", inputs)


def require_score_apart(config: Config) -> None:
    """Raise if `score.output` would damage a source, or what other jobs write."""
    place = config.score.output
    if place is None:
        return
    _require_no_overlap(config, place, "score.output", list(_paths_of(sources_spared_by_score(config))))
    _require_sources_stay_readable(config, place)
    _require_no_other_table_inside(config, place)


def sources_spared_by_score(config: Config) -> Sources:
    """Return the sources that `score.output` must stay out of: its contexts, and for an overwrite every other too."""
    sources = _sources(config)
    if config.score.mode == "overwrite":
        return sources
    key = "score" if config.score.path or config.score.table else "logs"
    return {key: sources[key]}


def _require_no_overlap(config: Config, place: str, key: str, inputs: Sequence[tuple[str, str]]) -> None:
    """Raise if the table that `key` writes at `place` overlaps one of the (key, path) `inputs`, or `output`'s files."""
    outputs = [("`output`", _join(config.output, name)) for name in OUTPUT_ENTRIES]
    for other_key, path in (*inputs, *outputs):
        if overlaps(path, place):
            raise ConfigError(
                f"{key} would write to {public_uri(place)}, which overlaps {other_key}, {public_uri(path)}. Name a "
                "folder of its own."
            )


def _require_sources_stay_readable(config: Config, place: str) -> None:
    """Raise if `score.output` would put a subfolder in a source that is neither a partition nor hidden from Spark."""
    for key, section in _sources(config).items():
        if "recursivefilelookup" in map(str.lower, section.get("options") or ()):
            continue
        for _, path in _paths_of({key: section}):
            subfolders = names_below(place, path) or ()
            if any("=" not in name and name[0] not in "_." for name in subfolders):
                raise ConfigError(
                    f"score.output lies inside {key}.path, which Spark could then not read. Name a folder of its own, "
                    "or a partition such as day=2026-03-01."
                )


def _require_no_other_table_inside(config: Config, place: str) -> None:
    """Raise if `score.output` holds the quarantine, or would overwrite the folder of earlier scores."""
    tables = [_quarantine_table(config), _join(config.output, QUARANTINE)]
    if config.score.mode == "overwrite":
        tables.append(_join(config.output, SCORES))
    for table in tables:
        if table and is_within(table, place):
            raise ConfigError(
                f"score.output holds {public_uri(table)}, which other jobs write. Name a folder of its own."
            )


def _sources(config: Config) -> Sources:
    """Return each section that may name a table to read."""
    return {
        **_with_nested_sources("logs", config.logs.model_dump()),
        **_with_nested_sources("score", config.score.model_dump()),
        **_with_nested_sources("online.logs", config.online.logs if config.online else {}),
    }


def _with_nested_sources(key: str, section: Mapping[str, Any]) -> Sources:
    sources = {key: section}
    for name in ("feedback_table", "context_table", "action", "items"):
        nested = section.get(name)
        if isinstance(nested, Mapping):
            sources |= _with_nested_sources(f"{key}.{name}", nested)
    return sources


def _paths_of(sources: Sources) -> Iterator[tuple[str, str]]:
    """Yield the key and the path or glob of everything that these sources read, narrowed by any `pathGlobFilter`."""
    for key, section in sources.items():
        paths = section.get("path") or ()
        if isinstance(paths, str):
            paths = [paths]
        options = section.get("options") or {}
        file_glob = next((str(value) for name, value in options.items() if name.lower() == "pathglobfilter"), None)
        for path in map(str, paths):
            yield f"{key}.path", _join(path, file_glob) if file_glob else path


def _quarantine_table(config: Config) -> str | None:
    """Return where quarantined rows are written, or None if there is no quarantine."""
    quarantine = config.logs.quarantine
    if quarantine is None:
        return None
    return _join(quarantine.path or _join(config.output, QUARANTINE), "rows")


def _join(folder: str, name: str) -> str:
    """Return the location of an entry in a folder, without the options of the folder's URI."""
    if uri := Uri.parse(folder):
        folder = folder.removesuffix(uri.options)
    return posixpath.join(folder, name)
