"""Write docs/reference/api.md from the package's signatures, docstrings and comments: `make docs`.

It lists `crm_spark.__all__`, and every class and type alias of the package that their annotations lead to. It reads
the source and imports none of it, so it needs neither Spark nor torch, and sees the comments beside the fields.
"""

import ast
import io
import re
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "reference" / "api.md"
PACKAGE = "crm_spark"
SIGNATURE_WIDTH = 100
# The config's keys have a page of their own, so its sections are not followed from here.
ELSEWHERE = {"Config": "[Config and commands](config.md#keys) lists its keys."}

INTRODUCTION = """\
<!-- Written by `make docs` from the docstrings. Edit those, not this page. -->

# Python API

Every command but `demo` is also a function of the package, which returns the result that the command prints.

```python
import crm_spark

result = crm_spark.run("homepage.yaml", spark)
print(result.verdict, result.policy.lift.lower)
```

A `config` is a YAML path, a mapping or a `Config`. A SparkSession that is given, or already active, is left running.
A DataFrame, given as `spark` or as `data`, replaces `logs.path`. A result's fields are the keys that `--json` prints.
"""


@dataclass(frozen=True)
class Module:
    name: str
    package: str  # where its relative imports start
    tree: ast.Module
    trailing: dict[int, str]  # comments after code, by line
    alone: dict[int, str]  # comments on a line of their own

    def comment_on(self, node: ast.stmt) -> str:
        """The comments directly above a statement, and those on its own lines."""
        first = node.lineno
        while first - 1 in self.alone:
            first -= 1
        above = [self.alone[line] for line in range(first, node.lineno)]
        beside = [self.trailing.get(line) for line in range(node.lineno, (node.end_lineno or node.lineno) + 1)]
        return " ".join(filter(None, [*above, *beside]))


@dataclass(frozen=True)
class Definition:
    name: str
    module: Module
    node: ast.FunctionDef | ast.ClassDef | ast.Assign


@cache
def read_module(name: str) -> Module:
    path = ROOT.joinpath(*name.split("."))
    is_package = path.is_dir() and (path / "__init__.py").exists()
    source = (path / "__init__.py" if is_package else path.with_suffix(".py")).read_text(encoding="utf-8")
    trailing: dict[int, str] = {}
    alone: dict[int, str] = {}
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type == tokenize.COMMENT:
            text = re.sub(r"#\s*(noqa|type:|fmt:)[^#]*", "", token.string).strip("# ")
            (alone if token.line.lstrip().startswith("#") else trailing)[token.start[0]] = text
    return Module(name, name if is_package else name.rpartition(".")[0], ast.parse(source), trailing, alone)


def find(module: Module, name: str) -> Definition | None:
    """Where the package defines what `name` means in this module. None for other libraries' names."""
    for statement in module.tree.body:
        for node in statement.body if isinstance(statement, ast.If) else [statement]:  # if TYPE_CHECKING
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name:
                return Definition(name, module, node)
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
                return Definition(name, module, node)
            for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                if (alias.asname or alias.name) == name and (home := _home(module, node)):
                    return find(home, alias.name)
    return None


def _home(module: Module, node: ast.AST) -> Module | None:
    assert isinstance(node, ast.ImportFrom)
    start = module.package.rsplit(".", node.level - 1)[0] if node.level else None
    name = ".".join(filter(None, [start, node.module]))
    return read_module(name) if name.partition(".")[0] == PACKAGE else None


def exported() -> list[Definition]:
    package = read_module(PACKAGE)
    names = find(package, "__all__")
    assert names is not None and isinstance(names.node, ast.Assign)
    found = {name: find(package, name) for name in ast.literal_eval(names.node.value)}
    if missing := [name for name, one in found.items() if one is None]:
        raise SystemExit(f"{PACKAGE}/__init__.py exports {missing[0]}, but does not import it under TYPE_CHECKING.")
    return [one for one in found.values() if one]


def unquoted(annotation: ast.expr) -> ast.expr:
    if isinstance(annotation, ast.Constant) and isinstance(annotation.value, str):
        return ast.parse(annotation.value, mode="eval").body
    return annotation


def source_of(expression: ast.expr) -> str:
    return ast.unparse(expression).replace("'", '"')


def decorators(function: ast.FunctionDef) -> set[str]:
    return {ast.unparse(one) for one in function.decorator_list}


def is_property(function: ast.FunctionDef) -> bool:
    return bool(decorators(function) & {"property", "cached_property"})


def signature(function: ast.FunctionDef, name: str) -> str:
    """As it is called: without `self` or `cls`, and with one parameter a line if it is long."""

    def parameter(argument: ast.arg, default: ast.expr | None = None, stars: str = "") -> str:
        annotation = f": {source_of(unquoted(argument.annotation))}" if argument.annotation else ""
        return f"{stars}{argument.arg}{annotation}" + (f" = {source_of(default)}" if default else "")

    given = function.args
    positional = [*given.posonlyargs, *given.args]
    defaults = [*[None] * (len(positional) - len(given.defaults)), *given.defaults]
    parts = [parameter(*pair) for pair in zip(positional, defaults, strict=True) if pair[0].arg not in ("self", "cls")]
    parts += [parameter(given.vararg, stars="*")] if given.vararg else ["*"] * bool(given.kwonlyargs)
    parts += [parameter(*pair) for pair in zip(given.kwonlyargs, given.kw_defaults, strict=True)]
    parts += [parameter(given.kwarg, stars="**")] if given.kwarg else []
    returns = f" -> {source_of(unquoted(function.returns))}" if function.returns else ""
    text = f"def {name}({', '.join(parts)}){returns}"
    if len(text) > SIGNATURE_WIDTH:
        text = "\n".join([f"def {name}(", *(f"    {part}," for part in parts), f"){returns}"])
    return f"```python\n{text}\n```"


def table(headers: list[str], rows: list[list[str]]) -> str:
    lines = [headers, ["---"] * len(headers), *rows]
    return "\n".join(
        "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in line) + " |" for line in lines
    )


class Page:
    """Linking to a definition also puts it on the page."""

    def __init__(self) -> None:
        self._listed = {one.name: one for one in exported()}
        self._exported = set(self._listed)

    def render(self) -> str:
        sections: dict[str, dict[str, str]] = {"Functions": {}, "Classes": {}, "Results": {}, "Type aliases": {}}
        done: set[str] = set()
        while waiting := [one for name, one in self._listed.items() if name not in done]:
            for one in waiting:
                done.add(one.name)
                section, blocks = self._describe(one)
                sections[section][one.name] = "\n\n".join(filter(None, [f"### `{self._title(one)}`", *blocks]))
        parts = [INTRODUCTION.rstrip()]
        for title, entries in sections.items():
            parts += [f"## {title}", *(entries[name] for name in sorted(entries))]
        return "\n\n".join(parts) + "\n"

    def _title(self, one: Definition) -> str:
        """With the package's name, which also keeps the anchor of `readout` apart from that of `Readout`."""
        return f"{PACKAGE}.{one.name}" if one.name in self._exported else one.name

    def _link(self, module: Module, name: str) -> str | None:
        if (one := find(module, name)) is None:
            return None
        if (other := self._listed.setdefault(one.name, one)).module.name != one.module.name:
            raise SystemExit(f"{one.module.name} and {other.module.name} both have a public {name}. Rename one.")
        return f"[`{one.name}`](#{self._title(one).replace('.', '').lower()})"

    def _links(self, module: Module, *annotations: ast.expr | None) -> str:
        trees = [unquoted(one) for one in annotations if one]
        names = dict.fromkeys(node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name))
        return ", ".join(filter(None, (self._link(module, name) for name in names)))

    def _describe(self, one: Definition) -> tuple[str, list[str]]:
        module, node = one.module, one.node
        if isinstance(node, ast.FunctionDef):
            return "Functions", self._function(module, node)
        if isinstance(node, ast.ClassDef):
            return "Classes" if one.name in self._exported else "Results", list(self._class(one, node))
        links = self._links(module, node.value)
        code = f"```python\n{one.name} = {source_of(node.value)}\n```"
        return "Type aliases", [code, module.comment_on(node), links and f"See {links}."]

    def _function(self, module: Module, node: ast.FunctionDef) -> list[str]:
        arguments = [one.annotation for one in ast.walk(node.args) if isinstance(one, ast.arg)]
        links = {"Takes": self._links(module, *arguments), "Returns": self._links(module, node.returns)}
        types = " ".join(f"{verb} {listed}." for verb, listed in links.items() if listed)
        return [signature(node, node.name), ast.get_docstring(node) or "", types]

    def _class(self, one: Definition, node: ast.ClassDef) -> Iterator[str]:
        module, is_exported = one.module, one.name in self._exported
        yield ast.get_docstring(node) or ""
        if one.name in ELSEWHERE:
            yield ELSEWHERE[one.name]
            return
        bases = self._links(module, *node.bases)
        facts = [] if is_exported else [f"Defined in `{module.name}`."]
        yield " ".join([*facts, f"Extends {bases}."] if bases else facts)

        methods = [part for part in node.body if isinstance(part, ast.FunctionDef) and not part.name.startswith("_")]
        # A class that a constructor of its own builds, such as `OnlineTest.start`, keeps its fields to itself.
        is_opaque = is_exported and any("classmethod" in decorators(method) for method in methods)
        rows = [] if is_opaque else list(self._fields(module, node))
        rows += [
            [f"`{part.name}`", self._type(module, part.returns), f"Not in the JSON. {ast.get_docstring(part) or ''}"]
            for part in filter(is_property, methods)
        ]
        if rows:
            yield table(["Field", "Type", "Notes"], rows)
        for method in methods:
            if not is_property(method) and is_exported and ast.get_docstring(method):
                yield f"#### `{one.name}.{method.name}`"
                yield from self._function(module, method)

    def _fields(self, module: Module, node: ast.ClassDef) -> Iterator[list[str]]:
        for part in node.body:
            if isinstance(part, ast.AnnAssign) and not (name := ast.unparse(part.target)).startswith("_"):
                note = module.comment_on(part)
                yield [f"`{name}`", self._type(module, part.annotation), note[:1].upper() + note[1:]]

    def _type(self, module: Module, annotation: ast.expr | None) -> str:
        if annotation is None:
            return ""
        # Names outside quotes become links where they can. The text between them stays code.
        pieces, code = [], ""
        for token in re.split(r'("[^"]*"|\w+)', source_of(unquoted(annotation))):
            if token.isidentifier() and (link := self._link(module, token)):
                pieces += [code, link]
                code = ""
            else:
                code += token
        return "".join(
            piece if index % 2 else re.sub(r"\S(.*\S)?", r"`\g<0>`", piece)
            for index, piece in enumerate([*pieces, code])
        )


def render() -> str:
    return Page().render()


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
