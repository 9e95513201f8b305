"""Running compiled SQL, of a rule or a derived feature, without Spark.

It goes row by row, in Python's exact integers and decimals, and computes a branch only in the rows that take it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from decimal import localcontext
from typing import Any

from ..spec import Expression, PolicyError
from .sql_functions import DIVISIONS, FUNCTIONS, sort_key
from .sql_types import EXACT, SqlValueError, cast, fit_to_type, is_numeric, read_literal

Field = tuple[str, ...]  # a column's name, then the names of struct fields within it
Evaluator = Callable[[int], Any]  # from a row's number to its value


def evaluate(expression: Expression, cells: Mapping[Field, Sequence[Any]], rows: int, is_ansi: bool) -> list[Any]:
    """Return the expression's value in each row.

    `cells` holds the values of each of its `paths`. Without `is_ansi`, bad arithmetic gives null or wraps around.
    """
    with localcontext(EXACT):
        try:
            return list(map(_build_evaluator(expression, cells, is_ansi), range(rows)))
        except (ValueError, ArithmeticError) as error:
            raise PolicyError(f"fails on some rows: {error}. Guard it with CASE or NULLIF.") from None


def _build_evaluator(node: Expression, cells: Mapping[Field, Sequence[Any]], is_ansi: bool) -> Evaluator:
    """Return a function that gives the node's value in a row."""
    if node.op == "column":
        return cells[node.path].__getitem__
    if node.op == "literal":
        value = read_literal(node.value, node.type)
        return lambda row: value
    arguments = [_build_evaluator(argument, cells, is_ansi) for argument in node.args]
    if special_form := SPECIAL_FORMS.get(node.op):
        return lambda row: special_form(arguments, row)
    return _build_call(node, arguments, is_ansi)


def _build_call(node: Expression, arguments: list[Evaluator], is_ansi: bool) -> Evaluator:
    """Return the evaluator of an ordinary function, which is null as soon as one of its arguments is."""
    function = _function_of(node)
    direction = -1 if node.op in DIVISIONS else 1

    def call(row: int) -> Any:
        values = []
        for argument in arguments[::direction]:
            value = argument(row)
            if value is None:
                return None
            values.append(value)
        try:
            return function(*values[::direction])
        except SqlValueError as error:
            if is_ansi:
                raise
            return error.fallback

    return call


def _function_of(node: Expression) -> Callable[..., Any]:
    """Return the Python function for the node's operation, whose result is of the node's type."""
    kind = node.type
    if node.op == "cast":
        source = node.args[0].type
        return lambda value: cast(value, source, kind)
    function = FUNCTIONS[node.op]
    if not is_numeric(kind):
        return function

    def fitted(*values: Any) -> Any:
        result = function(*values)
        return None if result is None else fit_to_type(result, kind)

    return fitted


def _connective(decisive: bool) -> Callable[[list[Evaluator], int], bool | None]:
    """Return SQL's three-valued OR if one true argument decides the result, and its AND if one false argument does."""

    def connect(arguments: list[Evaluator], row: int) -> bool | None:
        result: bool | None = not decisive
        for argument in arguments:
            value = argument(row)
            if value is None:
                result = None
            elif value == decisive:
                return decisive
        return result

    return connect


def _case(arguments: list[Evaluator], row: int) -> Any:
    """Return the value of a CASE. The arguments are pairs of a condition and a result, and then the default."""
    for index in range(0, len(arguments) - 1, 2):
        if arguments[index](row):
            return arguments[index + 1](row)
    return arguments[-1](row)


def _in(arguments: list[Evaluator], row: int) -> bool | None:
    """Return whether the first argument equals one of the others, or null if a null leaves that open."""
    value = arguments[0](row)
    if value is None:
        return None
    result: bool | None = False
    for argument in arguments[1:]:
        option = argument(row)
        if option is None:
            result = None
        elif option == value or (option != option and value != value):  # in Spark, NaN equals NaN
            return True
    return result


def _non_null_values(arguments: list[Evaluator], row: int) -> Iterator[Any]:
    """Yield the arguments' values that are not null, computing each only when it is asked for."""
    for argument in arguments:
        value = argument(row)
        if value is not None:
            yield value


# The operations that may have a value although an argument is null, and so compute their own arguments.
SPECIAL_FORMS: dict[str, Callable[[list[Evaluator], int], Any]] = {
    "and": _connective(False),
    "or": _connective(True),
    "case": _case,
    "in": _in,
    "isnull": lambda arguments, row: arguments[0](row) is None,
    "<=>": lambda arguments, row: sort_key(arguments[0](row)) == sort_key(arguments[1](row)),
    "coalesce": lambda arguments, row: next(_non_null_values(arguments, row), None),
    "greatest": lambda arguments, row: max(_non_null_values(arguments, row), key=sort_key, default=None),
    "least": lambda arguments, row: min(_non_null_values(arguments, row), key=sort_key, default=None),
}
