"""Small simulated logs whose true values are known."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

ITEMS = np.array(["hat", "mug", "pen"])


def write(path, columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    lists = {name: list(values) if getattr(values, "ndim", 1) == 2 else values for name, values in columns.items()}
    pq.write_table(pa.table(lists), path)
    return path


def draw(probabilities, rng):
    action = rng.multinomial(1, probabilities).argmax(1)
    return action, probabilities[np.arange(len(action)), action]


def click_rates(columns):
    """The best item is the hat in France; elsewhere the mug if taste[0] is positive, and else the pen."""
    best = np.where(np.asarray(columns["country"]) == "FR", 0, np.where(np.stack(columns["taste"])[:, 0] > 0, 1, 2))
    return np.where(np.arange(3) == best[:, None], 0.8, 0.1)


def shop(rows, seed=0):
    rng = np.random.default_rng(seed)
    context = {
        "taste": rng.normal(size=(rows, 2)),
        "age": rng.integers(18, 80, rows),
        "country": rng.choice(["DE", "FR", "UK"], rows),
    }
    action, propensity = draw(np.tile([0.5, 0.3, 0.2], (rows, 1)), rng)
    click = (rng.random(rows) < click_rates(context)[np.arange(rows), action]).astype(int)
    return context | {
        "id": np.arange(rows),
        "user": rng.integers(0, max(1, rows // 3), rows),
        "item": ITEMS[action],
        "p": propensity,
        "click": click,
        "p_new": np.array([0.2, 0.3, 0.5])[action],
    }


def of_kind(kind, rows):
    """The shop's log with actions of this kind, and its keys under `logs.action`."""
    log, rng = shop(rows), np.random.default_rng(1)
    shown = [[{"id": item, "price": float(rng.integers(5))} for item in rng.permutation(ITEMS)] for _ in range(rows)]
    columns, keys = {
        "fixed": ({"open": [list(ITEMS)] * rows}, {"eligible": "open"}),
        "multilabel": ({"item": rng.integers(0, 2, (rows, 2)), "p": np.full(rows, 0.25)}, {}),
        "candidates": ({"shown": shown}, {"candidates": "shown"}),
    }[kind]
    return log | columns, {"kind": kind} | keys


def bits(rows, seed=0):
    """Two actions at 0.5 each, and a click where the action equals the context's bit."""
    rng = np.random.default_rng(seed)
    bit, item = rng.integers(0, 2, (2, rows))
    return {"id": np.arange(rows), "bit": bit, "item": item, "p": np.full(rows, 0.5), "click": (item == bit) * 1}
