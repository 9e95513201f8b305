"""Keys by which a rerun finds its own earlier work. They change with whatever could change the result."""

import hashlib
import json

from crm_spark import __version__
from crm_spark.config import Config
from crm_spark.logs.validation import Profile

# These only say which rows to read, and the fingerprint covers the rows. Their credentials may also change.
WHICH_ROWS = {
    "path",
    "table",
    "format",
    "options",
    "decimal",
    "where",
    "since",
    "until",
    "maturity",
    "quarantine",
    "feedback_table",
}


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:24]


def _reading(config: Config, profile: Profile) -> object:
    logs = config.logs.model_dump(exclude=WHICH_ROWS)
    logs["action"]["items"] = {
        key: value for key, value in (logs["action"]["items"] or {}).items() if key not in WHICH_ROWS
    }
    return __version__, config.name, logs, profile.fingerprint


def training_key(config: Config, profile: Profile, *more: object) -> str:
    settings = (
        config.model_dump(include={"seed", "split", "policy"}),
        config.train.model_dump(exclude={"retries", "allow_unencrypted"}),
    )
    return digest(
        _reading(config, profile), settings, "hidden" in config.policy.model_fields_set, config.evaluate.clip, more
    )


def decision_key(config: Config, profile: Profile, model_uri: str, sketch: list[str]) -> str:
    """Without the champion, which the caller compares: a version that has become it keeps its decision."""
    shown = config.evaluate.model_dump(include={"segments", "clip", "switch", "smoothing"})
    rules = config.gate.model_dump(exclude={"model"})
    return digest(_reading(config, profile), profile.segment_fingerprint, rules, shown, model_uri, sketch)
