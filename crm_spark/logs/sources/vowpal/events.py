"""One event's text to one row. Values are passed on as written, for validation to judge."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from crm_spark import limits
from crm_spark.policy.named import from_json, from_text, number_in
from crm_spark.policy.spec import PolicyError

Event = dict[str, Any]
Label = tuple[str, float | None, float | None]  # action, cost, probability

UNLABELLED = "have no label"
OTHER_PROBLEMS = ("_slots", "_outcomes", "_label_ca")
OTHER_MODES = {"ccb": "slots", "slates": "a slate", "ca": "a continuous action"}
# A tag that starts with "save", and no features, tells Vowpal Wabbit to write its model.
SAVE_COMMAND = re.compile(r"\s*'?save[^\s|]*(\|\s*)?")


class FormatError(ValueError):
    """`line` counts from the event's first."""

    def __init__(self, problem: str, line: int = 0) -> None:
        super().__init__(problem)
        self.line = line


def _split(line: str) -> tuple[list[str], str]:
    """The label's tokens without the tag, and the features."""
    head, bar, features = line.partition("|")
    if head.lstrip().startswith("#") and (not bar or len(head.split()) > 1 or head[-1].isspace()):
        raise FormatError("Vowpal Wabbit's text has no comments, and would read this one as a label. Remove the line")
    if (mode := next(iter(head.split()), "")) in OTHER_MODES and head != mode:
        raise FormatError(f"`{mode}` marks {OTHER_MODES[mode]}, which this format does not hold")
    if SAVE_COMMAND.fullmatch(line):
        raise FormatError("a `save` command inside an event. Put a blank line before and after it")
    if not bar:
        raise FormatError("there is no | before the features")
    tokens = head.split()
    if tokens and (tokens[-1].startswith("'") or not head[-1].isspace()):
        tag = tokens.pop()
        # Vowpal Wabbit would take it for a tag, and skip the event without a word.
        if tag.lower() == "shared" or (tag.count(":") == 2 and None not in map(number_in, tag.split(":"))):
            raise FormatError(f"put a space between {tag[:30]!r} and the |")
    return tokens, bar + features


def _label(token: str) -> Label:
    action, *written = token.split(":")
    numbers = [number_in(text) for text in written]
    if len(numbers) > 2 or None in numbers:
        raise FormatError(f"the label {token[:40]!r} is not action:cost:probability")
    cost, probability = [*numbers, None, None][:2]
    return action, cost, probability


def _observed(labels: Sequence[Label]) -> int | None:
    """The one with a probability. A cost without one is still an event, so that validation names what it lacks."""
    taken = [index for index, label in enumerate(labels) if label[2]]
    if len(taken) > 1:
        raise FormatError("several actions have a probability, so it is unclear which was taken")
    costed = [index for index, label in enumerate(labels) if label[1] is not None]
    return next(iter(taken or costed), None)


def parse_cb(lines: Sequence[str]) -> Event:
    tokens, features = _split(lines[0])
    labels = [_label(token) for token in tokens]
    for action, *_ in labels:
        if not (action.isascii() and action.isdigit() and 0 < len(action.lstrip("0")) < 10):
            raise FormatError(f"actions are 1, 2, 3…, not {action[:20]!r}. For events of several lines, use vw_adf")
    if (taken := _observed(labels)) is None:
        return {"skipped": UNLABELLED}
    action, cost, probability = labels[taken]
    eligible = [int(label[0]) for label in labels] if len(labels) > 1 else None
    event = {"action": int(action), "cost": cost, "probability": probability}
    return event | {"eligible": eligible, "features": from_text(features)}


def parse_adf(lines: Sequence[str]) -> Event:
    event: Event = {"features": from_text(""), "candidates": []}
    for number, line in enumerate(lines):
        try:
            tokens, features = _split(line)
            if tokens[:1] == ["shared"]:
                if number:
                    raise FormatError("`shared` must start its event. Put a blank line before it")
                event["features"] = from_text(features)
                continue
            # Read as a candidate, a mistyped `shared` line would cost the event its context.
            if not number and tokens and ":" not in tokens[0] and number_in(tokens[0]) is None:
                raise FormatError(f"{tokens[0][:30]!r} is neither `shared` nor a label. A tag must touch the |")
            labels = [_label(token) for token in tokens]
            if (taken := _observed(labels)) is not None:
                if "action" in event:
                    raise FormatError("a second label in one event. If each line is an event, use format: vw")
                event |= {"action": len(event["candidates"]), "cost": labels[taken][1], "probability": labels[taken][2]}
            event["candidates"].append({"id": len(event["candidates"]), "features": from_text(features)})
        except (FormatError, PolicyError) as error:
            raise FormatError(str(error), number) from None
    return _with_candidates(event) if "action" in event else {"skipped": UNLABELLED}


def _with_candidates(event: Event) -> Event:
    if len(event["candidates"]) > limits.CANDIDATES_PER_ROW:
        raise FormatError(f"more than {limits.CANDIDATES_PER_ROW:,} candidates, which is the limit")
    if len(event["candidates"]) == 1 and 0 < (event["probability"] or 0) < 0.999:
        raise FormatError("a lone candidate with a probability below 1. If each line is an event, use format: vw")
    return event


def parse_dsjson(lines: Sequence[str]) -> Event:
    if not lines[0].lstrip().startswith("{"):
        if "_label_cost" in lines[0]:  # Vowpal Wabbit would skip it, and lose an event
            raise FormatError("an event that does not start its line with {. Write one JSON object on each line")
        return {"skipped": "are lines that do not start with {"}
    try:
        logged = json.loads(lines[0])
    except (ValueError, RecursionError) as error:
        raise FormatError(f"not one JSON object on one line: {error}") from None
    if "c" not in logged:
        if "_label_cost" in logged:
            raise FormatError("a labelled event without its context, `c`")
        return {"skipped": "are not decisions, but rewards or checkpoints"}
    context = logged["c"]
    if not isinstance(context, dict):
        raise FormatError("the context, `c`, is not an object")
    if other := next((key for key in OTHER_PROBLEMS if key in logged or key in context), None):
        raise FormatError(f"`{other}` marks slots or a continuous action, which are not supported")
    if logged.get("_skipLearn"):
        return {"skipped": "are marked _skipLearn"}
    if "_label_cost" not in logged and "_label_probability" not in logged:
        return {"skipped": UNLABELLED}

    offered, index = context.get("_multi"), logged.get("_labelIndex")
    if not isinstance(offered, list) or not all(isinstance(one, dict) for one in offered):
        raise FormatError("`c._multi` is not a list of candidates")
    if type(index) is not int or not 0 <= index < len(offered):
        raise FormatError(f"`_labelIndex` is not a position, from 0, among the {len(offered)} candidates")
    dropped = _number(logged, "pdrop") or 0.0
    if not 0 <= dropped < 1:
        raise FormatError("`pdrop` is not in [0, 1)")
    event = {
        "action": index,
        "cost": _number(logged, "_label_cost"),
        "probability": _number(logged, "_label_probability"),
        "features": from_json(context),
        "candidates": [{"id": position, "features": from_json(one)} for position, one in enumerate(offered)],
        "weight": 1 / (1 - dropped),
        "probabilities": _by_candidate(logged.get("a"), logged.get("p"), len(offered)),
    }
    texts = {"event_id": logged.get("EventId"), "timestamp": logged.get("Timestamp")}
    return _with_candidates(event | {name: None if text is None else str(text) for name, text in texts.items()})


def _by_candidate(ranked: Any, probabilities: Any, count: int) -> list[float] | None:
    """`p` follows `a`, which numbers the candidates in order of rank, from 1 or from 0."""
    if not (
        isinstance(ranked, list) and isinstance(probabilities, list) and len(ranked) == len(probabilities) == count
    ):
        return None
    if not all(type(one) in (int, float) for one in (*ranked, *probabilities)):
        return None
    if sorted(ranked) not in (list(range(count)), list(range(1, count + 1))):
        return None
    return [float(probability) for _, probability in sorted(zip(ranked, probabilities, strict=True))]


def _number(logged: dict[str, Any], key: str) -> float | None:
    value = logged.get(key)
    if value is None:
        return None
    if type(value) not in (int, float):
        raise FormatError(f"`{key}` is not a number")
    return float(value)


PARSERS: dict[str, Callable[[Sequence[str]], Event]] = {"vw": parse_cb, "vw_adf": parse_adf, "dsjson": parse_dsjson}


def parse(kind: str, lines: Sequence[str], first_line: int) -> Event:
    """A row of the event's columns, or with `skipped` or `problem` saying why there are none."""
    try:
        for number, line in enumerate(lines):
            if len(line) > limits.LINE_CHARACTERS:
                raise FormatError(f"longer than {limits.LINE_CHARACTERS:,} characters, which is the limit", number)
            if "\ufffd" in line or "\0" in line:
                raise FormatError("not UTF-8 text. Save the file as UTF-8", number)
        if all(map(SAVE_COMMAND.fullmatch, lines)):
            return {"skipped": "are `save` commands", "line": first_line}
        return PARSERS[kind](lines) | {"line": first_line}
    except (FormatError, PolicyError, OverflowError, RecursionError) as error:
        return {"problem": str(error), "line": first_line + getattr(error, "line", 0)}
