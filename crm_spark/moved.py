"""Keeping release 0.1.0's import paths working."""

from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# Each module of 0.1.0 that has gone or lost names, and the modules that have them now.
HOMES = {
    "steps": "",
    "steps.starting": "commands.init", "steps.guessing": "commands.init.guessing commands.init.lines",
    "steps.demo": "commands.demo commands.demo.digits",
    "steps.validation": "commands.validate", "steps.evaluation": "commands.evaluate", "steps.gating": "commands.gate",
    "steps.training": "commands.train", "steps.choosing": "commands.train.choosing", "steps.pipeline": "commands.run",
    "steps.scoring": "commands.score", "steps.review": "commands.recompute", "steps.reading_out": "commands.readout",
    "steps.promotion": "commands.promote commands.rollback", "steps.online": "online_test",
    "steps.reruns": "config.stages", "logs.roles": "logs.reading", "logs.distributions": "logs.values",
    "logs.checks": "logs.checks.rows logs.checks.features",
    "cluster.scoring": "cluster.probabilities", "cluster.deciding": "cluster.sampling",
    "learning.objectives": "learning.losses", "learning.defaults": "objectives.banditnet",
    "policy.distributions": "policy.multilabel",
    "policy.network": "policy.candidates policy.forms",
    "policy.features": "policy.vocabulary",
    "estimation.rules": "estimation.rules.base estimation.rules.data estimation.rules.requirements",
    "estimation.betting": "estimation.controls estimation.fixed_bets estimation.wealth",
    "estimation.terms": "estimation.stakes",
    "steps.measure": "stages.measure stages.weights",
    "cluster.session": "cluster.workers",
}  # fmt: skip
for _old, _new, _names in (
    ("steps", "commands.evaluate", "scanning partitions ledger cross_fitting"),
    ("steps", "stages", "job output fitting targets"),
    ("logs", "logs.sources", "readers files delimited vowpal vowpal.blocks vowpal.events vowpal.reader"),
    ("logs", "logs.checks", "scan drift items leaks propensities quarantine validation"),
):
    HOMES |= {f"{_old}.{name}": f"{_new}.{name}" for name in _names.split()}


class _Loader(SourceFileLoader):
    """Runs what is left of a module, if anything, and looks for other names in their new homes."""

    def exec_module(self, module: ModuleType) -> None:
        if self.path:
            super().exec_module(module)

        def moved(name: str) -> Any:
            homes = HOMES[self.name.removeprefix("crm_spark.")].split(" ") if not name.startswith("__") else ()
            for home in (import_module(f"crm_spark.{home}".rstrip(".")) for home in homes):
                if hasattr(home, name) and not isinstance(getattr(home, name), ModuleType):
                    return getattr(home, name)
            raise AttributeError(f"module {self.name!r} has no attribute {name!r}")

        vars(module)["__getattr__"] = moved


class MovedModules:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith("crm_spark.") or name.removeprefix("crm_spark.") not in HOMES:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.origin is None:
            return ModuleSpec(name, _Loader(name, ""), is_package=True)
        if isinstance(spec.loader, SourceFileLoader):  # not from a zip
            spec.loader = _Loader(name, spec.origin)
        return spec
