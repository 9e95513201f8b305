"""Keeping credentials out of messages, reports and MLflow."""

import re
from typing import Any

IN_URI = re.compile(r"(?<=://)[^/@\s]*:[^/\s]*@|(?<=[?;&])(?=[\w.-]+=)[^\s'\"]*")
SECRET_KEY = re.compile(r"(?i)pass|pwd|secret|token|credential|key")
# These sections take any key, so no list of secret names could be complete.
OPEN_SECTIONS = ("options", "spark")
HIDDEN = "(hidden)"
# Those that say how a file is parsed. A logged config needs them to give the same model again.
HARMLESS = re.compile(
    r"(?i)sep|delimiter|header|quote|escape|comment|encoding|charset|(null|nan|empty)Value|(posi|nega)tiveInf|multiLine"
    r"|lineSep|locale|timeZone|mode|ignore\w+|allow\w+|\w+Format|\w+RebaseMode|recursiveFileLookup|pathGlobFilter"
    r"|modified(Before|After)|mergeSchema|primitivesAsString|prefersDecimal|unescapedQuoteHandling|\w+AsOf"
)


def without_credentials(text: str) -> str:
    """Drops `user:password@` and the query from URIs."""
    return re.sub(r"\b[a-z][\w+.:-]*://\S+", lambda uri: IN_URI.sub("", uri[0]), text)


def redacted(settings: Any) -> Any:
    if isinstance(settings, dict):
        return {
            key: {name: given if HARMLESS.fullmatch(name) else HIDDEN for name, given in value.items()}
            if key in OPEN_SECTIONS and isinstance(value, dict)
            else redacted(value)
            for key, value in settings.items()
        }
    if isinstance(settings, list):
        return [redacted(value) for value in settings]
    return without_credentials(settings) if isinstance(settings, str) else settings


def secrets_in(settings: Any) -> list[str]:
    """The values of reader options and Spark settings whose keys suggest a credential."""
    if not isinstance(settings, dict):
        return []
    given = [pair for key in OPEN_SECTIONS if isinstance(settings.get(key), dict) for pair in settings[key].items()]
    own = [value for key, value in given if isinstance(value, str) and len(value) > 3 and SECRET_KEY.search(key)]
    return own + [secret for value in settings.values() for secret in secrets_in(value)]


def without_secrets(message: str, settings: Any) -> str:
    """A source's own messages may repeat its options."""
    for secret in secrets_in(settings):
        message = message.replace(secret, HIDDEN)
    return message
