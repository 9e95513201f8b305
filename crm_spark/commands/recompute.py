"""`recompute`: judge a stored decision from its statistics. It needs no JVM, no data and no model."""

import os

from crm_spark.errors import ConfigError, CrmSparkError
from crm_spark.estimation.decision import Decision, Judgement
from crm_spark.io.user_files import read_user_file


def read_decision(path: str | os.PathLike[str]) -> Decision:
    """Read a decision from its JSON file."""
    content = read_user_file(path, "the decision")
    try:
        return Decision.from_json(content, str(path))
    except (ValueError, TypeError, KeyError):
        raise ConfigError(
            f"{path} is not a decision. Give a file from the `decisions` folder under `output`."
        ) from None


def recompute(path: str | os.PathLike[str]) -> Judgement:
    """Judge a stored decision again from its statistics, and raise if the verdict is not the stored one.

    A decision that an earlier release's rules made is returned as it was stored, with a `note` that says so.
    """
    decision = read_decision(path)
    judgement = decision.recompute()
    if judgement.verdict != decision.judgement.verdict:
        raise CrmSparkError(f"{path} says {decision.judgement.verdict}, but its statistics give {judgement.verdict}.")
    return judgement
