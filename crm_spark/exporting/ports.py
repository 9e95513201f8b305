"""A graph's inputs, and the raw values that go into each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from crm_spark.results import GraphInput

from .graph import Graph, Value

Kind = Literal["double", "int64", "string"]
PADDING = {"double": np.nan, "int64": 0, "string": ""}


@dataclass(frozen=True)
class Port:
    described: GraphInput
    take: Callable[[Mapping[str, Any]], Any]  # from one row, in which None is missing

    def filled(self, rows: Sequence[Mapping[str, Any]]) -> NDArray[Any]:
        kind, depth = self.described.type, len(self.described.shape)
        cells = list(_cells([self.take(row) for row in rows], depth, ()))
        ends = np.max([place for place, _ in cells] or [[0] * depth], axis=0) + 1
        shape = [length or end for length, end in zip(self.described.shape[1:], ends[1:], strict=True)]
        array = np.full((len(rows), *shape), PADDING[kind], object if kind == "string" else kind)
        for place, value in cells:
            array[place] = str(value) if kind == "string" else value
        return array


def _cells(values: Any, depth: int, place: tuple[int, ...]) -> list[tuple[tuple[int, ...], Any]]:
    if values is None or not depth:
        return [] if values is None else [(place, values)]
    return [cell for at, value in enumerate(values) for cell in _cells(value, depth - 1, (*place, at))]


@dataclass
class Ports:
    """`within` is the column of candidates, if these inputs have a value for each."""

    graph: Graph
    within: str | None = None
    made: list[Port] = field(default_factory=list)

    def add(self, column: str, kind: Kind, *lengths: int | None, part: str | None = None) -> Value:
        """Candidates come as rows of their own."""
        name = ".".join(filter(None, (self.within, column, part)))

        def take(row: Mapping[str, Any]) -> Any:
            return row.get(column) if part is None or row.get(column) is None else row[column][part]

        def take_each(row: Mapping[str, Any]) -> Any:
            return list(map(take, row[self.within or ""]))

        outer = ["rows", "candidates"] if self.within else ["rows"]
        value = self.graph.input(name, kind, [*outer, *(length or f"{column} entries" for length in lengths)])
        described = GraphInput(name=name, type=kind, shape=(*[None] * len(outer), *lengths))
        self.made.append(Port(described, take_each if self.within else take))
        if not self.within:
            return value
        return value.shaped(value.length(0) * value.length(1), *(value.length(2) for _ in lengths))
