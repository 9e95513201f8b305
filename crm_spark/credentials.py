"""Keeping credentials out of messages, reports and MLflow."""

import re
from typing import Any

IN_URI = re.compile(r"(?<=://)[^/@\s]*:[^/\s]*@|(?<=[?;&])(?=[\w.-]+=)[^\s'\"]*")
# These sections take any key, so no list of secret names could be complete.
OPEN_SECTIONS = ("options", "spark")


def without_credentials(text: str) -> str:
    """Drops `user:password@` and the query from URIs."""
    return re.sub(r"\b[a-z][\w+.:-]*://\S+", lambda uri: IN_URI.sub("", uri[0]), text)


def redacted(settings: Any) -> Any:
    if isinstance(settings, dict):
        return {
            key: dict.fromkeys(value, "(hidden)")
            if key in OPEN_SECTIONS and isinstance(value, dict)
            else redacted(value)
            for key, value in settings.items()
        }
    if isinstance(settings, list):
        return [redacted(value) for value in settings]
    return without_credentials(settings) if isinstance(settings, str) else settings
