"""The table of the kinds of action. It names their classes, so that reading a config loads neither torch nor Spark."""

from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .space import ActionSpace
    from .spec import Actions


@dataclass(frozen=True)
class Kind:
    space: str  # its `ActionSpace`, as module:class
    logged: str  # its `LoggedActions`
    keys: tuple[str, ...] = ()  # those under `logs.action` that go with it
    needs_one_of: tuple[str, ...] = ()
    refuses: tuple[str, ...] = ()  # other keys of the config
    needs_features: bool = True
    is_fixed_set: bool = False  # so that a design, a cost or a foreign model can name each action


KINDS = {
    "fixed": Kind(
        ".fixed:FixedSpace", "crm_spark.logs.actions.fixed:LoggedFixed", keys=("eligible",), is_fixed_set=True
    ),
    "multilabel": Kind(
        ".multilabel:LabelSpace",
        "crm_spark.logs.actions.multilabel:LoggedLabels",
        refuses=("logs.propensity.distribution",),
    ),
    "candidates": Kind(
        ".candidates:CandidateSpace",
        "crm_spark.logs.actions.candidates:LoggedCandidates",
        keys=("candidates", "features", "items"),
        needs_one_of=("candidates", "items"),
        refuses=("policy.module",),
        needs_features=False,
    ),
}


def resolve(reference: str) -> Any:
    module, _, name = reference.partition(":")
    return getattr(import_module(module, __package__), name)


def space_of(actions: "Actions") -> "type[ActionSpace]":
    space: type[ActionSpace] = resolve(actions.space or KINDS[actions.kind].space)
    return space
