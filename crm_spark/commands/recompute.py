"""`recompute`: judge a stored decision from its statistics. It needs no JVM, no data and no model."""

import json
import os
from pathlib import Path

from crm_spark.errors import ConfigError, CrmSparkError
from crm_spark.estimation.decision import FORMAT_VERSION, Decision, Judgement


def read_decision(path: str | os.PathLike[str]) -> Decision:
    try:
        stored = json.loads(Path(path).read_bytes())
        if isinstance(stored, dict) and stored.get("format_version", 0) > FORMAT_VERSION:
            raise ConfigError(f"{path} was stored by a later release. Upgrade crm_spark.")
        return Decision.model_validate(stored)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, TypeError):
        raise ConfigError(
            f"{path} is not a decision. Give a file from the `decisions` folder under `output`."
        ) from None


def recompute(path: str | os.PathLike[str]) -> Judgement:
    """The judgement that the stored statistics give. Raises if its verdict is not the stored one."""
    decision = read_decision(path)
    judgement = decision.recompute()
    if judgement.verdict != decision.judgement.verdict:
        raise CrmSparkError(f"{path} says {decision.judgement.verdict}, but its statistics give {judgement.verdict}.")
    return judgement
