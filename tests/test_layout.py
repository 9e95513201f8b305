"""The rules of the architecture that import-linter cannot see."""

import ast
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import grimp
import typer

import crm_spark
from crm_spark.cli import app
from crm_spark.objectives import OBJECTIVES
from crm_spark.policy.actions.kinds import KINDS

PACKAGE = Path(crm_spark.__file__).parent
TREES = {
    path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text(encoding="utf-8")) for path in PACKAGE.rglob("*.py")
}


def files_with(is_wanted):
    return {name for name, tree in TREES.items() if any(map(is_wanted, ast.walk(tree)))}


def test_each_command_has_a_module_of_its_name():
    modules = {path.stem for path in (PACKAGE / "commands").iterdir() if not path.name.startswith("_")}
    assert set(typer.main.get_command(app).commands) == modules


def test_nothing_compares_with_the_name_of_a_kind_or_an_objective():
    def names_one(node):
        operands = [node.left, *node.comparators] if isinstance(node, ast.Compare) else []
        parts = [part for operand in operands for part in getattr(operand, "elts", [operand])]
        return any(isinstance(part, ast.Constant) and part.value in {*KINDS, *OBJECTIVES} for part in parts)

    assert files_with(names_one) == set()


def test_one_module_builds_plans():
    assert files_with(lambda node: isinstance(node, ast.Call) and ast.unparse(node.func) == "Plan") == {
        "stages/plans.py"
    }


def test_the_stages_never_see_the_whole_config():
    seeing = files_with(lambda node: isinstance(node, ast.Name) and node.id == "Config")
    entrances = {"live/incumbent.py", "live/lineup.py", "online_test.py", "stages/job.py", "tracking/store.py"}
    assert {name for name in seeing if not name.startswith(("commands/", "config/"))} == entrances


def test_no_modules_import_each_other_in_a_circle_even_for_types():
    graph = grimp.build_graph("crm_spark", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(TREES)


def test_no_class_name_has_two_meanings():
    names = Counter(node.name for tree in TREES.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
