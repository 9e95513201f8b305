"""Loading YAML files, mappings and `key=value` overrides into one validated config."""

import difflib
import io
import os
from collections.abc import Mapping, Sequence
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from crm_spark.errors import ConfigError
from crm_spark.io.credentials import FREE_FORM_SECTIONS, HIDDEN, redacted, without_credentials
from crm_spark.io.user_files import read_user_file

from .path_checks import require_outputs_apart
from .schema import Config
from .typed_values import as_meant
from .yaml_text import TextKeepingLoader, with_plain_spaces

ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str]

# What to write for a required key that `init` may leave open.
HOW_TO_SET = {
    "logs.action": "name the column of what was chosen.",
    "logs.propensity": "say how likely each action was: name its column, or give the experiment's design, "
    "such as {by_action: {control: 1/2, mail: 1/2}}.",
}


def load_config(*sources: ConfigSource, overrides: Sequence[str] = ()) -> Config:
    """Merge YAML files, mappings and configs into one validated `Config`.

    Later sources win key by key, and `overrides` such as "train.epochs=5" win over all.
    """
    merged: dict[str, Any] = {}
    for layer in [*map(_as_mapping, sources), *map(_parse_override, overrides)]:
        merged = _merge(merged, layer)
    try:
        config = Config.model_validate(merged)
    except ValidationError as error:
        problems = "\n".join(f"  {_explain(problem)}" for problem in error.errors())
        raise ConfigError(f"The config is not valid:\n{problems}") from None
    config_files = [os.fspath(source) for source in sources if isinstance(source, str | os.PathLike)]
    require_outputs_apart(config, config_files)
    return config


def redacted_yaml(config: Config) -> str:
    """Return the config as YAML with its credentials hidden, fit to be logged."""
    return yaml.safe_dump(redacted(config.model_dump(mode="json")), sort_keys=False)


def _as_mapping(source: ConfigSource) -> Mapping[str, Any]:
    """Return the keys that a source sets."""
    if isinstance(source, Config):
        return source.model_dump(exclude_unset=True)
    if isinstance(source, Mapping):
        return as_meant(source)
    return as_meant(_read_yaml(source))


def _read_yaml(path: str | os.PathLike[str]) -> dict[str, Any]:
    stream = io.BytesIO(with_plain_spaces(read_user_file(path, "the config")))
    name = without_credentials(os.fspath(path))
    stream.name = name  # for YAML's own messages
    try:
        content = yaml.load(stream, TextKeepingLoader)
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"The config {name} is not valid UTF-8 YAML, indented with spaces: {error}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"The config {name} must hold `key: value` lines, such as `name: homepage`.")
    return content


def _parse_override(assignment: str) -> dict[str, Any]:
    """Return the nested mapping that an assignment such as "train.epochs=5" stands for."""
    path, equals, text = assignment.partition("=")
    if not equals or not path.strip():
        raise ConfigError(f"--set takes key=value, such as train.epochs=5, not {assignment!r}.")
    try:
        value = yaml.load(text, TextKeepingLoader)
    except (yaml.YAMLError, ValueError):  # its message would repeat the value, which may be a password
        raise ConfigError(f"The value of --set {path} is not valid YAML; put it in quotes.") from None
    first, *rest = path.strip().split(".")
    if first == "spark" and rest:  # its settings have dots in their names, and all begin with "spark."
        rest = ["spark." + ".".join(rest).removeprefix("spark.")]
    for key in reversed(rest):
        value = {key: value}
    return as_meant({first: value})


def _merge(base: Mapping[str, Any], layer: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` with the keys of `layer` laid over it. Nested sections are merged, and other values replaced."""
    merged = dict(base)
    for key, value in layer.items():
        if isinstance(value, str) and value == HIDDEN:  # from a logged config: the credential is the user's to add
            continue
        if isinstance(value, Mapping):
            merged[key] = _merge(_as_section(key, merged.get(key)), value)
        elif isinstance(value, os.PathLike):
            merged[key] = os.fspath(value)
        else:
            merged[key] = value
    return merged


def _as_section(key: str, value: Any) -> Mapping[str, Any]:
    """Return a key's value as a section to merge into, with a shorthand such as `action: item` spelled out."""
    if isinstance(value, str):
        return {"window" if key == "maturity" else "column": value}
    return value if isinstance(value, Mapping) else {}


def _explain(problem: ErrorDetails) -> str:
    """Return one of pydantic's errors as a line that names the key and says how to mend it."""
    location = problem["loc"]
    key = ".".join(map(str, location)) or "config"
    if problem["type"] == "extra_forbidden":
        known = _sibling_keys(location)
        if close := difflib.get_close_matches(str(location[-1]), known, n=1):
            return f"{key}: unknown key. Did you mean {close[0]}?"
        return f"{key}: unknown key. Known keys: {', '.join(known)}."
    if problem["type"] == "missing" and key in HOW_TO_SET:
        return f"{key}: {HOW_TO_SET[key]} In a draft from `init`, check the line under CHOOSE and remove its #."
    if problem["type"] == "missing":
        return f"{key}: this key is required."
    if problem["type"] == "value_error":
        return f"{key}: {problem['msg'].removeprefix('Value error, ')}."
    may_be_secret = set(location) & set(FREE_FORM_SECTIONS)
    value = HIDDEN if may_be_secret else repr(redacted(problem["input"]))
    return f"{key}: {problem['msg'].replace('tuple', 'list')}, not {value}."


def _sibling_keys(location: Sequence[int | str]) -> list[str]:
    """Return the valid keys of the section in which the key at `location` was written."""
    section: type[BaseModel] = Config
    for key in location[:-1]:
        if key in section.model_fields:
            section = _section_in(section.model_fields[str(key)].annotation) or section
    return list(section.model_fields)


def _section_in(annotation: Any) -> type[BaseModel] | None:
    """Return the section class within a field's annotation, such as `Costs` in `Costs | None`."""
    if not get_args(annotation) and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)
