"""`recompute`: judge a stored decision from its statistics. It needs no JVM, no data and no model."""

import os
from pathlib import Path

from crm_spark.errors import ConfigError, CrmSparkError
from crm_spark.estimation.decision import Decision, Judgement


def read_decision(path: str | os.PathLike[str]) -> Decision:
    try:
        return Decision.from_json(Path(path).read_bytes(), str(path))
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, TypeError, KeyError):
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
