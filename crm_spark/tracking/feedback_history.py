"""Keeping the daily totals by which `advance` measures feedback's delay, in a registered model's tags."""

from collections.abc import Sequence
from itertools import count, takewhile

from .registry import model_tags
from .store import Store

HISTORY_TAG = "feedback_history_{}"  # one for each outcome, since a tag is short


def read_histories(store: Store) -> list[str]:
    """Return the stored history of each outcome, as JSON."""
    tags = model_tags(store) or {}
    return [tags[name] for name in takewhile(tags.__contains__, map(HISTORY_TAG.format, count()))]


def write_histories(store: Store, histories: Sequence[str]) -> None:
    """Store the history of each outcome. Create the registered model if it has no version yet."""
    tags = model_tags(store)
    if tags is None:
        store.client.create_registered_model(store.name)
    for index, history in enumerate(histories):
        name = HISTORY_TAG.format(index)
        if (tags or {}).get(name) != history:
            store.client.set_registered_model_tag(store.name, name, history)
