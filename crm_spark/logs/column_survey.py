"""What `init` learns of a column from a sample of its table, from which each kind of action drafts its keys."""

from dataclasses import dataclass

from pyspark.sql import types as T

from .values import Shape


@dataclass(frozen=True)
class ColumnFacts:
    """One column's type, and a summary of its values in a sample of `rows` rows, of which `known` are not null."""

    name: str
    kind: T.DataType
    shape: Shape | None
    rows: int
    known: int
    distinct: int
    least: float | None
    most: float | None
    has_fractions: bool = False
    holds_flags: bool = False  # a list of nothing but 0 and 1
    holds_lists: bool = False  # also as text

    @property
    def is_unique(self) -> bool:
        """Whether every row has a value, and nearly all of them differ."""
        return self.known == self.rows and self.distinct >= 0.95 * self.rows

    @property
    def is_constant(self) -> bool:
        """Whether every row has the same number or text."""
        return self.shape in ("number", "text") and self.distinct <= 1 and self.known == self.rows
