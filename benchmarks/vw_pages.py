"""Our readers of pages and continuous actions beside the vowpalwabbit package's, on events drawn at random.

python -m benchmarks.vw_pages [--events 500] [--write]
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from crm_spark import load_config
from crm_spark.logs.table import LINE
from crm_spark.stages.job import open_job

from .pipeline import quiet_session
from .tables import publish

SLATES_ACTION = 1
# An event as text, and as DSJSON.
Written = tuple[str, dict[str, Any]]


def _chances(actions: list[int], rng: np.random.Generator) -> tuple[list[int], list[float]]:
    """The chosen one first; and in half of the slots, only that one."""
    kept = len(actions) if rng.random() < 0.5 else 1
    return rng.permutation(actions).tolist()[:kept], rng.dirichlet(np.full(len(actions), 3)).round(7).tolist()[:kept]


def ccb_event(rng: np.random.Generator) -> Written:
    left, outcomes = list(range(rng.integers(3, 7))), []
    lines = ["ccb shared |user age:3", *(f"ccb action |item i{item}" for item in left)]
    context: dict[str, Any] = {"user": {"age": 3}, "_multi": [{"item": {f"i{item}": 1}} for item in left]}
    for _ in range(rng.integers(1, 4)):
        (actions, chances), cost = _chances(left, rng), -float(rng.integers(2))
        others = [f"{action}:{chance}" for action, chance in zip(actions[1:], chances[1:], strict=True)]
        lines.append(f"ccb slot {','.join([f'{actions[0]}:{cost}:{chances[0]}', *others])} |place top")
        outcomes.append({"_label_cost": cost, "_a": actions, "_p": chances})
        left.remove(actions[0])
    return "\n".join(lines), {"c": context | {"_slots": [{"top": 1}] * len(outcomes)}, "_outcomes": outcomes}


def slates_event(rng: np.random.Generator) -> Written:
    sizes, cost = rng.integers(1, 4, rng.integers(1, 4)), -round(rng.random(), 3)
    slots, drawn = np.arange(len(sizes)).repeat(sizes).tolist(), [_chances(list(range(size)), rng) for size in sizes]
    lines = [f"slates shared {cost} |user age:3", *(f"slates action {slot} |item i{n}" for n, slot in enumerate(slots))]
    lines += [f"slates slot {','.join(f'{a}:{p}' for a, p in zip(*one, strict=True))} |place top" for one in drawn]
    context = {
        "_multi": [{"_slot_id": slot, f"i{n}": 1} for n, slot in enumerate(slots)],
        "_slots": [{"top": 1}] * len(sizes),
    }
    return "\n".join(lines), {
        "_label_cost": cost,
        "_outcomes": [{"_a": a, "_p": p} for a, p in drawn],
        "c": {"age": 3} | context,
    }


def cats_event(rng: np.random.Generator) -> Written:
    """A whole number, because the package shows Python only that part of an action."""
    label = {"action": int(rng.integers(1000)), "cost": -round(rng.random(), 6), "pdf_value": round(rng.random(), 6)}
    return f"ca {':'.join(map(str, label.values()))} | age:3", {"_label_ca": label, "c": {"age": 3}}


def _of_ccb(examples: Any) -> list[float]:
    outcomes = [outcome for one in examples if (outcome := one.get_label().outcome)]
    chosen = [one.action_probs[0] for one in outcomes]
    return [*(one.action for one in chosen), *(one.cost for one in outcomes), *(one.score for one in chosen)]


def _of_slates(examples: Any) -> list[float]:
    labels = [one.get_label() for one in examples]
    slots, chosen = (
        [one.slot_id for one in labels if one.type == SLATES_ACTION],
        [one.probabilities[0] for one in labels if one.probabilities],
    )
    return [
        *(slots.index(slot) + one.action for slot, one in enumerate(chosen)),
        labels[0].cost,
        *(one.score for one in chosen),
    ]


def _of_cats(examples: Any) -> list[float]:
    (label,) = (examples[0] if isinstance(examples, list) else examples).get_label().costs
    return [label.action, label.cost, label.pdf_value]


PROBLEMS: dict[str, tuple[str, Callable[[np.random.Generator], Written], Callable[[Any], list[float]]]] = {
    "ccb": ("--ccb_explore_adf", ccb_event, _of_ccb),
    "slates": ("--slates", slates_event, _of_slates),
    "cats": ("--cats 4 --min_value 0 --max_value 1000 --bandwidth 0.1", cats_event, _of_cats),
}


def ours(events: list[str], kind: str) -> list[np.ndarray]:
    with tempfile.TemporaryDirectory() as output:
        (path := Path(output) / "events.txt").write_text(
            ("\n\n" if "\n" in events[0] else "\n").join(events), encoding="utf-8"
        )
        logs = {"path": path, "format": kind} | ({"action": {"range": [0, 1000]}} if kind.endswith("cats") else {})
        with open_job(
            load_config({"name": "files", "output": output, "logs": logs}), quiet_session(), None, None
        ) as job:
            columns = map(job.log.table.column, ("action", "cost", "probability"))
            return [np.hstack(row).astype(float) for row in job.log.frame.orderBy(LINE).select(*columns).collect()]


def main() -> None:
    from vowpalwabbit import Workspace

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=500)
    parser.add_argument("--write", action="store_true", help="update the table in the docs")
    arguments, rng, rows = parser.parse_args(), np.random.default_rng(0), []
    for name, (options, draw, read) in PROBLEMS.items():
        texts, objects = zip(*(draw(rng) for _ in range(arguments.events)), strict=True)
        for kind, events, flag in (
            (f"vw_{name}", list(texts), ""),
            (f"dsjson_{name}", list(map(json.dumps, objects)), "--dsjson"),
        ):
            workspace = Workspace(f"{options} {flag} --quiet")
            found = zip(ours(events, kind), (read(workspace.parse(event)) for event in events), strict=True)
            # Vowpal Wabbit holds numbers in single precision.
            rows.append(
                [f"`{kind}`", len(events), sum(len(a) == len(b) and np.allclose(a, b, 1e-5, 0) for a, b in found)]
            )
    publish("vw pages", ["Format", "Events", "Events that agree"], rows, arguments.write)


if __name__ == "__main__":
    main()
