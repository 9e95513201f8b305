"""Compiling a rule or a derived feature to an `Expression`, which `policy.external.sql_rule` runs without Spark.

sqlglot gives the rule's structure, and Spark gives each part's type and each literal's value. What is added here are
the casts that Spark would insert. Whatever cannot be given Spark's meaning exactly is refused by name.
"""

from collections.abc import Iterator, Sequence

from pyspark.errors import PySparkException
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from sqlglot import exp

from crm_spark.policy.external.sql_types import (
    FLOATS,
    INTEGER_BITS,
    TIMES,
    can_cast,
    digits_of,
    is_decimal,
    is_exact,
    is_numeric,
    is_scalar,
    read_literal,
)
from crm_spark.policy.spec import Expression

from .sql import SqlError, as_sql, parse, path_of

MAX_DECIMAL_DIGITS = 38
# Python's stack, and pydantic's, must hold the tree wherever it is served.
MAX_DEPTH = 100
COMPARISONS: dict[type[exp.Expr], str] = {
    exp.EQ: "=", exp.NEQ: "!=", exp.LT: "<", exp.LTE: "<=", exp.GT: ">", exp.GTE: ">=", exp.NullSafeEQ: "<=>",
}  # fmt: skip
# Their arguments are cast to the type of their result.
ARITHMETIC: dict[type[exp.Expr], str] = {
    exp.Add: "+", exp.Sub: "-", exp.Mul: "*", exp.Div: "/", exp.Mod: "%", exp.IntDiv: "div", exp.Neg: "negative",
    exp.Abs: "abs", exp.Sign: "sign", exp.Sqrt: "sqrt",
}  # fmt: skip
# They return one of their arguments, and each is cast to the type of the result.
CHOICES: dict[type[exp.Expr], str] = {exp.Coalesce: "coalesce", exp.Greatest: "greatest", exp.Least: "least"}
TEXT = {"this": "string"}
TWO_TEXTS = TEXT | {"expression": "string"}
TWO_DOUBLES = {"this": "double", "expression": "double"}
# A function's name in `policy.sql_functions`, and the type of each argument under sqlglot's name for it.
SIGNATURES: dict[type[exp.Expr], tuple[str, dict[str, str]]] = {
    exp.Not: ("not", {"this": "boolean"}),
    exp.Lower: ("lower", TEXT),
    exp.Upper: ("upper", TEXT),
    exp.Length: ("length", TEXT),
    exp.Substring: ("substring", TEXT | {"start": "int", "length": "int"}),
    exp.Left: ("left", TEXT | {"expression": "int"}),
    exp.Right: ("right", TEXT | {"expression": "int"}),
    exp.Trim: ("trim", TWO_TEXTS),
    exp.DPipe: ("concat", TWO_TEXTS),
    exp.Replace: ("replace", TWO_TEXTS | {"replacement": "string"}),
    exp.StrPosition: ("instr", TEXT | {"substr": "string"}),
    exp.StartsWith: ("startswith", TWO_TEXTS),
    exp.EndsWith: ("endswith", TWO_TEXTS),
    exp.Contains: ("contains", TWO_TEXTS),
    exp.Year: ("year", {"this": "date"}),
    exp.Month: ("month", {"this": "date"}),
    exp.Day: ("day", {"this": "date"}),
    exp.DayOfMonth: ("day", {"this": "date"}),
    exp.DayOfWeek: ("dayofweek", {"this": "date"}),
    exp.Hour: ("hour", {"this": "timestamp"}),
    exp.Minute: ("minute", {"this": "timestamp"}),
    exp.Quarter: ("quarter", {"this": "date"}),
    exp.DayOfYear: ("dayofyear", {"this": "date"}),
    exp.WeekOfYear: ("weekofyear", {"this": "date"}),
    exp.Ln: ("ln", {"this": "double"}),
    exp.Log: ("log", TWO_DOUBLES),
    exp.Exp: ("exp", {"this": "double"}),
    exp.Pow: ("pow", TWO_DOUBLES),
}
# The same, for those that `logs.sql.parse` leaves as they were written: the name, and the types of its arguments.
AS_WRITTEN = {
    "datediff": ("datediff", "date", "date"),
    "date_diff": ("datediff", "date", "date"),
    "date_add": ("date_add", "date", "int"),
    "date_sub": ("date_sub", "date", "int"),
    "weekday": ("weekday", "date"),
    "log1p": ("log1p", "double"),
}
CASE_CHANGES = ("lower", "upper")
TRIMS = {"LEADING": "ltrim", "TRAILING": "rtrim"}
PREDICATES = (*COMPARISONS, exp.NullSafeNEQ, exp.In, exp.Between, exp.Is, exp.Like, exp.ILike, exp.Escape)
NULL = Expression(op="literal", type="void", value="NULL")
ZERO = Expression(op="literal", type="int", value="0")


def compile_rule(sql: str, frame: DataFrame, is_ansi: bool) -> Expression:
    """Return the rule as a typed tree, or raise `SqlError` if it cannot be served without Spark.

    `frame` has the columns that it reads, under their own names. `is_ansi` is whether Spark is in ANSI mode.
    """
    tree = parse(sql)
    try:
        expression = _RuleCompiler(tree, frame, is_ansi).compile(tree)
        if _depth(expression) <= MAX_DEPTH:
            values = _values_of(frame, set(_literals_in(expression)))
            return _with_values(expression, values)
    except RecursionError:
        pass
    except PySparkException as error:
        raise SqlError(f"cannot be served without Spark: {str(error).strip().splitlines()[0]}") from None
    raise SqlError(f"cannot be served without Spark: it is nested over {MAX_DEPTH} deep. Use CASE, or parentheses.")


def _unsupported(what: str, remedy: str = "Write it otherwise, or compute that as a column upstream.") -> SqlError:
    """Return the error for a rule whose part `what` cannot be given Spark's meaning."""
    return SqlError(f"cannot be served without Spark, because of {what}. {remedy}")


def _call(op: str, kind: str, *args: Expression) -> Expression:
    """Return the expression that applies `op` to the arguments, and whose result has the type `kind`."""
    if op in CASE_CHANGES and args[0].op in CASE_CHANGES and args[0].paths:
        args = args[0].args  # as Spark's optimiser does, although lower(upper('ß')) is not lower('ß')
    return Expression(op=op, type=kind, args=args)


def _negated(test: Expression) -> Expression:
    return _call("not", "boolean", test)


def _is_literal(node: exp.Expr) -> bool:
    if isinstance(node, exp.Neg | exp.Cast):  # -2147483648 is an int, and DATE '…' parses as a cast
        return _is_literal(node.this)
    return isinstance(node, exp.Literal | exp.Boolean | exp.Null) or (isinstance(node, exp.Var) and "text" in node.meta)


def _has_a_type(node: exp.Expr) -> bool:
    """Return whether a node is an expression on its own, and not only a part of one."""
    if isinstance(node, exp.If):
        return not isinstance(node.parent, exp.Case) or node.arg_key != "ifs"
    if isinstance(node, exp.Anonymous):
        return node.name.lower() in (*AS_WRITTEN, "try_divide")
    kinds = (exp.Column, exp.Dot, exp.Case, exp.Cast, exp.Round, exp.Floor, exp.Ceil, exp.Nullif, exp.SafeDivide)
    return _is_literal(node) or isinstance(node, kinds) or type(node) in {*ARITHMETIC, *CHOICES, *SIGNATURES}


class _RuleCompiler:
    """A translator from the sqlglot nodes of one rule to `Expression`s. It asks Spark once for every part's type."""

    def __init__(self, tree: exp.Expr, frame: DataFrame, is_ansi: bool) -> None:
        if scope := tree.find(exp.Lambda):  # its parts have no types outside it
            raise _unsupported(f"`{as_sql(scope.parent or scope)}`")
        self._frame = frame
        self._is_ansi = is_ansi
        parts = list(dict.fromkeys(as_sql(node) for node in tree.walk() if _has_a_type(node)))
        fields = frame.selectExpr(*parts).schema.fields
        self._types = {part: field.dataType.simpleString() for part, field in zip(parts, fields, strict=True)}

    def _type(self, node: exp.Expr) -> str:
        """Return the type that Spark gives a node. Raise unless it is a scalar."""
        kind = self._types[as_sql(node)]
        if not is_scalar(kind):
            raise _unsupported(f"`{as_sql(node)}`, whose type is {kind[:60]}")
        return kind

    def compile(self, node: exp.Expr) -> Expression:
        """Return a node as an expression. A literal holds its SQL, until `_with_values` gives it its value."""
        node = node.unnest()
        node_class = type(node)
        _require_unambiguous(node)
        if _is_literal(node):
            return Expression(op="literal", type=self._type(node), value=as_sql(node))
        if path := path_of(node, self._frame.columns):
            return self._column(node, path)
        if isinstance(node, exp.And | exp.Or):
            return _call(node.key, "boolean", *(self._compile_as(operand, "boolean") for operand in node.flatten()))
        if isinstance(node, PREDICATES):
            return self._predicate(node)
        if isinstance(node, exp.Case | exp.If):
            return self._case(node)
        if node_class in ARITHMETIC:
            return self._arithmetic(ARITHMETIC[node_class], node)
        if node_class in CHOICES:
            kind = self._type(node)
            options = [self._compile_as(option, kind) for option in (node.this, *node.expressions)]
            return _call(CHOICES[node_class], kind, *options)
        if node_class in SIGNATURES:
            return self._function(node, *SIGNATURES[node_class])
        return self._special_form(node)

    def _compile_as(self, node: exp.Expr, kind: str) -> Expression:
        """Compile a node, with the implicit cast to `kind` that Spark would insert."""
        return _implicit_cast(self.compile(node), kind)

    def _column(self, node: exp.Expr, path: tuple[str, ...]) -> Expression:
        """Compile a column or a struct's field, spelling each field's name as the schema does."""
        names = [path[0]]
        data_type = self._frame.schema[path[0]].dataType
        for name in path[1:]:
            matches = [field for field in getattr(data_type, "fields", ()) if field.name.lower() == name.lower()]
            if not matches:
                raise _unsupported(f"`{as_sql(node)}`, which is no field of a struct")
            names.append(matches[0].name)
            data_type = matches[0].dataType
        return Expression(op="column", type=self._type(node), path=tuple(names))

    def _function(self, node: exp.Expr, name: str, signature: dict[str, str]) -> Expression:
        """Compile a call of a function in `SIGNATURES`."""
        if any(argument.arg_key not in signature for argument in node.iter_expressions()):
            raise _unsupported(f"`{as_sql(node)}`")
        arguments = [self._compile_as(node.args[key], kind) for key, kind in signature.items() if node.args.get(key)]
        name = TRIMS.get(node.args.get("position") or "", name)
        return _call(name, self._type(node), *arguments)

    def _arithmetic(self, op: str, node: exp.Expr) -> Expression:
        """Compile arithmetic on numbers. Raise for arithmetic on dates and times."""
        kind = self._type(node)
        operands = [self.compile(operand) for operand in node.iter_expressions()]
        if not is_numeric(kind) or any(operand.type in TIMES for operand in operands):
            raise _unsupported(f"`{as_sql(node)}`, which is not arithmetic on numbers")

        def cast_if_needed(operand: Expression) -> Expression:
            if is_exact(kind) and is_exact(operand.type):  # these need no common type: only the result is rounded
                return operand
            return _cast(operand, kind)

        return _call(op, kind, *map(cast_if_needed, operands))

    def _case(self, node: exp.Case | exp.If) -> Expression:
        """Compile CASE or IF. The arguments are each branch's condition and value, and then the default."""
        kind = self._type(node)
        subject = node.this if isinstance(node, exp.Case) else None
        arguments = []
        for branch in node.args.get("ifs") or [node]:
            if subject:
                condition = self._comparison("=", subject, branch.this)
            else:
                condition = self._compile_as(branch.this, "boolean")
            arguments += [condition, self._compile_as(branch.args["true"], kind)]
        default = node.args.get("default") or node.args.get("false")
        arguments.append(self._compile_as(default, kind) if default else NULL)
        return _call("case", kind, *arguments)

    def _predicate(self, node: exp.Expr) -> Expression:
        """Compile a comparison, IN, BETWEEN, IS or LIKE."""
        if type(node) in COMPARISONS:
            return self._comparison(COMPARISONS[type(node)], node.this, node.expression)
        if isinstance(node, exp.NullSafeNEQ):
            return _negated(self._comparison("<=>", node.this, node.expression))
        if isinstance(node, exp.In):
            return self._comparison("in", node.this, *node.expressions)
        if isinstance(node, exp.Between):
            above = self._comparison(">=", node.this, node.args["low"])
            below = self._comparison("<=", node.this, node.args["high"])
            return _call("and", "boolean", above, below)
        if isinstance(node, exp.Is):
            if isinstance(node.expression, exp.Null):
                test = _call("isnull", "boolean", self.compile(node.this))
            else:
                test = self._comparison("<=>", node.this, node.expression)
            return _negated(test) if node.args.get("negate") else test
        if isinstance(node, exp.Escape):
            return self._like(node.this, escape=node.expression)
        return self._like(node)

    def _like(self, node: exp.Expr, escape: exp.Expr | None = None) -> Expression:
        """Compile LIKE or ILIKE, with its ESCAPE character if it has one."""
        arguments = [self._compile_as(text, "string") for text in (node.this, node.expression)]
        if isinstance(node, exp.ILike):
            arguments = [_call("lower", "string", text) for text in arguments]
        if escape is not None:
            arguments.append(self.compile(escape))
        test = _call("like", "boolean", *arguments)
        return _negated(test) if node.args.get("negate") else test

    def _comparison(self, op: str, *nodes: exp.Expr) -> Expression:
        """Compile a comparison of the nodes, in the type in which Spark would compare them."""
        operands = [self.compile(node) for node in nodes]
        kinds = sorted({operand.type for operand in operands} - {"void"})
        if len(kinds) > 1 and not _are_compared_exactly(kinds):
            common = _common_type(kinds, self._is_ansi, is_list=op == "in")
            if not common:
                raise _unsupported(f"a comparison of `{as_sql(nodes[0])}` between {' and '.join(kinds)}", "Cast them.")
            operands = [_implicit_cast(operand, common) for operand in operands]
        return _call(op, "boolean", *operands)

    def _special_form(self, node: exp.Expr) -> Expression:
        """Compile a cast, or a function that needs a translation of its own. Raise for any other node."""
        arguments = list(node.iter_expressions())
        name = node.name.lower() if isinstance(node, exp.Anonymous) else None
        if type(node) is exp.Cast:
            return _cast(self.compile(node.this), self._type(node))
        if isinstance(node, exp.TsOrDsToDate) and len(arguments) == 1:
            return self._compile_as(node.this, "date")
        if isinstance(node, exp.Concat):
            return _call("concat", "string", *(self._compile_as(argument, "string") for argument in arguments))
        if name in ("isnull", "isnotnull"):
            is_null = _call("isnull", "boolean", self.compile(arguments[0]))
            return is_null if name == "isnull" else _negated(is_null)
        if name in AS_WRITTEN:
            op, *kinds = AS_WRITTEN[name]
            return _call(op, self._type(node), *map(self._compile_as, arguments, kinds))
        if isinstance(node, exp.SafeDivide) or name == "try_divide":  # sqlglot 30.0 does not know it
            quotient = self._arithmetic("/", node)
            divides_by_zero = _call("=", "boolean", quotient.args[1], ZERO)
            return _call("case", quotient.type, divides_by_zero, NULL, quotient)
        if isinstance(node, exp.Nullif):
            kind = self._type(node)
            return _call("case", kind, self._comparison("=", *arguments), NULL, self._compile_as(node.this, kind))
        if isinstance(node, exp.Round) or (isinstance(node, exp.Floor | exp.Ceil) and len(arguments) == 1):
            return self._rounding(node)
        raise _unsupported(f"`{as_sql(node)}`")

    def _rounding(self, node: exp.Expr) -> Expression:
        """Compile ROUND, FLOOR or CEIL."""
        number = self.compile(node.this)
        places = [self._compile_as(child, "int") for child in node.iter_expressions() if child is not node.this]
        kind = self._type(node)
        if not is_numeric(number.type):
            number = _cast(number, "double")
        return _call(node.key, kind, number, *places)


def _require_unambiguous(node: exp.Expr) -> None:
    """Raise for the few chains of operators that sqlglot may group otherwise than Spark does."""
    ambiguous: tuple[type[exp.Expr], ...] = ()
    if isinstance(node, PREDICATES) and not isinstance(node, exp.Escape):
        ambiguous = (*PREDICATES, exp.Not)
    elif isinstance(node, exp.DPipe):
        ambiguous = (exp.Add, exp.Sub)
    operands = [child for child in node.iter_expressions() if child.arg_key != "expressions"]
    if any(isinstance(operand, ambiguous) for operand in operands):
        raise _unsupported(f"`{as_sql(node)}`, whose operators can be grouped in two ways", "Add parentheses.")


def _are_compared_exactly(kinds: Sequence[str]) -> bool:
    """Return whether these are integers and decimals that all fit in one of Spark's decimals, without rounding."""
    if not all(map(is_exact, kinds)):
        return False
    whole_digits, fraction_digits = zip(*map(digits_of, kinds), strict=True)
    return bool(max(whole_digits) + max(fraction_digits) <= MAX_DECIMAL_DIGITS)


def _common_type(kinds: Sequence[str], is_ansi: bool, is_list: bool) -> str | None:
    """Return the type in which Spark compares values of these types, or None if unknown. `is_list` is for IN."""
    if all(kind in TIMES for kind in kinds):
        return "timestamp"
    if all(map(is_numeric, kinds)) and any(kind in FLOATS for kind in kinds):
        is_single_precision = not is_ansi and all(kind == "float" or kind in INTEGER_BITS for kind in kinds)
        return "float" if is_single_precision else "double"
    if "string" not in kinds:
        numbers = [kind for kind in kinds if kind != "boolean"]  # only without ANSI mode is `flag = 1` valid
        return numbers[0] if len(numbers) == 1 and is_numeric(numbers[0]) else None
    if is_list and not is_ansi:
        return "string"
    non_strings = [kind for kind in kinds if kind != "string"]
    if len(non_strings) > 1:
        return None
    other = non_strings[0]
    if is_ansi and is_numeric(other):
        return "bigint" if other in INTEGER_BITS else "double"
    return "double" if is_decimal(other) else other


def _implicit_cast(value: Expression, kind: str) -> Expression:
    """Return `value` after an implicit cast to `kind`.

    A cast to a wider integer is left out. It is not needed, and would cut off a fraction that a request sent.
    """
    is_wider = value.type in INTEGER_BITS and INTEGER_BITS.get(kind, 0) > INTEGER_BITS[value.type]
    return value if is_wider else _cast(value, kind)


def _cast(value: Expression, kind: str) -> Expression:
    """Return `value` cast to `kind`. A literal's cast is left to Spark, and others must be ones that can be served."""
    if value.type in (kind, "void"):
        return value
    if value.op == "literal":
        return Expression(op="literal", type=kind, value=f"CAST({value.value} AS {kind})")
    if not can_cast(value.type, kind):
        of_column = f" of `{'.'.join(value.path)}`" if value.path else ""
        raise _unsupported(f"a cast{of_column} from {value.type} to {kind}")
    return _call("cast", kind, value)


def _depth(node: Expression) -> int:
    return 1 + max(map(_depth, node.args), default=0)


def _literals_in(node: Expression) -> Iterator[tuple[str, str]]:
    """Yield the SQL and the type of each literal in the tree."""
    if node.op == "literal":
        yield node.value or "", node.type
    for argument in node.args:
        yield from _literals_in(argument)


def _values_of(frame: DataFrame, literals: set[tuple[str, str]]) -> dict[str, str | None]:
    """Return the text that Spark prints for each literal, by the literal's SQL."""
    if not literals:
        return {}
    listed = sorted(literals)
    printed = [_as_text(sql, kind) for sql, kind in listed]
    texts = frame.sparkSession.sql("VALUES (0)").select(F.expr(f"array({', '.join(printed)})")).collect()[0][0]
    for (sql, kind), text in zip(listed, texts, strict=True):
        try:
            read_literal(text, kind)
        except (ValueError, ArithmeticError):
            raise _unsupported(f"`{sql}`, which Python cannot hold") from None
    return {sql: text for (sql, _), text in zip(listed, texts, strict=True)}


def _as_text(sql: str, kind: str) -> str:
    """Return the SQL that prints a literal. A float is printed as a double, which shows its exact value."""
    if kind == "float":
        sql = f"CAST({sql} AS double)"
    return f"CAST({sql} AS string)"


def _with_values(node: Expression, values: dict[str, str | None]) -> Expression:
    """Return the tree with each literal's SQL replaced by its value."""
    if node.op == "literal":
        return node.model_copy(update={"value": values[node.value or ""]})
    return node.model_copy(update={"args": tuple(_with_values(argument, values) for argument in node.args)})
