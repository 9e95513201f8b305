"""What a user's Spark SQL expression reads, and whether its value depends on anything but its own row."""

from collections.abc import Callable, Collection, Iterator
from itertools import groupby, pairwise

import sqlglot
from pyspark.errors import AnalysisException, ParseException
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from sqlglot import exp
from sqlglot.errors import SqlglotError
from sqlglot.tokenizer_core import Token, TokenType

from crm_spark.errors import ConfigError

from .table import Path
from .values import shape_of

# Spark's grammar. sqlglot's "spark" would read CAST as TRY_CAST.
DIALECT = "databricks"
STRINGS = (TokenType.STRING, TokenType.RAW_STRING)
# Spark calls these deterministic, since it fixes them for the length of a query.
SESSION_FUNCTIONS = frozenset(
    {"now", "curdate", "curtime", "getdate", "localtime", "localtimestamp", "user", "session_user"}
)
# sqlglot would rewrite these to their form with a unit, which counts 24 hours where they count dates.
ON_DAYS = ("datediff", "date_diff", "date_add", "dateadd", "date_sub")
AS_WRITTEN = "crm_as_written_"
RELATIVE_DAYS = ("now", "today", "yesterday", "tomorrow")
TEXT_FUNCTIONS = (
    exp.Like, exp.ILike, exp.RegexpLike, exp.Lower, exp.Upper, exp.Length, exp.Substring, exp.Trim, exp.Left,
    exp.Right, exp.Replace, exp.StrPosition, exp.StartsWith, exp.EndsWith, exp.Contains,
)  # fmt: skip
ORDERINGS = (exp.LT, exp.LTE, exp.GT, exp.GTE, exp.Between)
MATCHES = (exp.EQ, exp.NEQ, exp.NullSafeEQ, exp.NullSafeNEQ, exp.In, exp.Coalesce, exp.Nullif)


class SqlError(ConfigError):
    """The SQL cannot be used. The message completes a sentence that begins with its name."""


def parse(sql: str) -> exp.Expr:
    """Return the expression's tree.

    A string or a suffixed number becomes a `Var` that holds it as it was written, so that only Spark ever decides what
    it means. A string's `Var` also has its text, under `meta["text"]`.
    """
    try:
        literals = list(_literals(sql))
        masked = sql
        edits = [(start, end, f" '{index}' ") for index, (start, end, _) in enumerate(literals)]
        edits += [(start, start, AS_WRITTEN) for start in _calls_on_days(sql)]
        for start, end, mask in sorted(edits, reverse=True):
            masked = f"{masked[:start]}{mask}{masked[end:]}"
        tree = exp.Paren(this=sqlglot.parse_one(masked, read=DIALECT).unalias())
    except (SqlglotError, RecursionError) as error:
        raise SqlError(f"is not valid SQL: {str(error).splitlines()[0]}") from None
    for call in tree.find_all(exp.Anonymous):
        if call.name.startswith(AS_WRITTEN):
            call.set("this", call.name.removeprefix(AS_WRITTEN))
    written = {str(index): literal for index, literal in enumerate(literals)}
    for node in list(tree.find_all(exp.Literal)):
        if node.is_string and node.name in written:
            start, end, text = written[node.name]
            node.replace(exp.Var(this=sql[start:end])).meta["text"] = text
    return tree


def _calls_on_days(sql: str) -> Iterator[int]:
    """Yield where each call of a function in `ON_DAYS` with two arguments starts."""
    tokens = sqlglot.tokenize(sql, read=DIALECT)
    for index, (name, opening) in enumerate(pairwise(tokens)):
        if name.token_type == TokenType.VAR and name.text.lower() in ON_DAYS and opening.text == "(":
            depth = commas = 0
            for token in tokens[index + 1 :]:
                if token.token_type == TokenType.L_PAREN:
                    depth += 1
                elif token.token_type == TokenType.R_PAREN:
                    depth -= 1
                elif depth == 1 and token.token_type == TokenType.COMMA:
                    commas += 1
                if not depth:
                    break
            if commas == 1:
                yield name.start


def _literals(sql: str) -> Iterator[tuple[int, int, str | None]]:
    """Yield the start, the end and the text of each string or suffixed number. Adjacent strings are one."""

    def literal_of(token: Token) -> int:
        return -1 if token.token_type in STRINGS else token.start  # 1L is three tokens in one place

    for key, group in groupby(sqlglot.tokenize(sql, read=DIALECT), literal_of):
        tokens = list(group)
        if key < 0:
            yield tokens[0].start, tokens[-1].end + 1, "".join(token.text for token in tokens)
        elif len(tokens) > 1 and tokens[0].token_type == TokenType.NUMBER:
            yield tokens[0].start, tokens[-1].end + 1, None


def as_sql(node: exp.Expr) -> str:
    """Return the text of a part of a parsed expression."""
    return node.sql(DIALECT, comments=False)


def path_of(node: exp.Expr, names: Collection[str]) -> Path | None:
    """Return the column or struct field that a node refers to, with the column spelled as in `names`."""
    if isinstance(node, exp.Dot):
        outer = path_of(node.this, names)
        return outer and (*outer, node.name)
    if not isinstance(node, exp.Column):
        return None
    first, *fields = (part.name for part in node.parts)
    alike = [name for name in names if name.lower() == first.lower()]
    if not alike:
        return None
    return (first if first in alike else alike[0], *fields)


def fields_read(sql: str, names: Collection[str]) -> list[Path]:
    """Return the columns among `names`, or the struct fields within them, that the expression reads."""
    outermost = (node for node in parse(sql).find_all(exp.Column, exp.Dot) if not _has_field_taken(node))
    paths = (path_of(node, names) for node in outermost)
    return sorted({path for path in paths if path})


def _has_field_taken(node: exp.Expr) -> bool:
    return isinstance(node.parent, exp.Dot) and node.arg_key == "this"


def columns_read(sql: str, names: Collection[str]) -> list[str]:
    """Return those of `names` that the expression reads, in their own order."""
    read = {path[0] for path in fields_read(sql, names)}
    return [name for name in names if name in read]


def absent_columns(sql: str, names: Collection[str]) -> list[str]:
    """Return the columns that the expression reads, outside any subquery or lambda, and that `names` lacks."""
    nodes = (node for node in parse(sql).find_all(exp.Column) if not node.find_ancestor(exp.Query, exp.Lambda))
    return [node.parts[0].name for node in nodes if not path_of(node, names)]


def conditions_of(where: str) -> list[str]:
    """Return the conditions between a filter's ANDs. A lone condition stays as the user wrote it."""
    conjuncts = list(_conjuncts(parse(where)))
    if len(conjuncts) == 1:
        return [where]
    return [as_sql(conjunct) for conjunct in conjuncts]


def _conjuncts(node: exp.Expr) -> Iterator[exp.Expr]:
    """Yield the parts of an expression that must all hold, however they are put in parentheses."""
    node = node.unnest()
    if isinstance(node, exp.And):
        for part in node.flatten():
            yield from _conjuncts(part)
    else:
        yield node


def columns_read_as_text(sql: str, names: Collection[str]) -> set[str]:
    """Return those of `names` that the expression matches with a string, or passes to a function of text.

    One that it also orders as a number, as in `visits > '5'`, is not among them.
    """
    as_text = set()
    as_numbers = set()
    for node in parse(sql).find_all(exp.Column):
        path = path_of(node, names)
        if path and len(path) == 1:
            if _is_used_as_text(node):
                as_text.add(path[0])
            elif isinstance(node.parent, ORDERINGS):
                as_numbers.add(path[0])
    return as_text - as_numbers


def _is_used_as_text(node: exp.Expr) -> bool:
    parent = node.parent
    if isinstance(parent, exp.Paren):
        return _is_used_as_text(parent)
    if isinstance(parent, TEXT_FUNCTIONS):
        return node.arg_key == "this"
    if isinstance(parent, exp.Case) and node.arg_key == "this":
        return any(_text_of(branch.this) is not None for branch in parent.args["ifs"])
    if parent is None:
        return False
    texts = [text for text in map(_text_of, parent.iter_expressions()) if text is not None]
    if isinstance(parent, exp.Predicate) and not isinstance(parent, MATCHES):
        return any(text[:1].isalpha() for text in texts)  # `age > '40'` orders numbers
    return isinstance(parent, MATCHES) and bool(texts)


def _text_of(node: exp.Expr) -> str | None:
    """Return the text of a string literal, or None for any other node."""
    text: str | None = node.unnest().meta.get("text")
    return text


def why_unstable(sql: str, frame: DataFrame) -> str | None:
    """Return why a row's value may differ between two runs, or None if the row's own cells decide it.

    `frame` has the columns under the names that the expression uses. Raise `SqlError` if it is not valid there.
    """
    tree = parse(sql)
    if tree.find(exp.Query, exp.Window):
        return "depends on other rows"
    try:
        value = F.expr(sql)
        _ = frame.select(value).schema
    except (AnalysisException, ParseException) as error:
        raise SqlError(f"is not valid SQL: {str(error).strip().splitlines()[0]}") from None
    if any(_reads_session(node, frame) for node in tree.walk()):
        return "reads the clock or the session"
    # Spark allows no aggregate or generator in a filter, and nothing non-deterministic in an aggregate.
    if not _is_allowed(lambda: frame.where(value.isNull())):
        return "depends on other rows"
    if not _is_allowed(lambda: frame.select(F.count(value))):
        return "draws at random, or depends on where a row is stored"
    return None


def _is_allowed(query: Callable[[], DataFrame]) -> bool:
    """Return whether Spark's analyser accepts the query, without running it."""
    try:
        _ = query().select(F.lit(0)).schema  # Spark Connect would give a filter's schema without analysing it
    except AnalysisException:
        return False
    return True


def _reads_session(node: exp.Expr, frame: DataFrame) -> bool:
    """Return whether a node reads the clock or the session: such a function, a variable, or a time like 'today'."""
    if isinstance(node, exp.Func):
        name = (node.name if isinstance(node, exp.Anonymous) else node.sql_name()).lower()
        return name in SESSION_FUNCTIONS or name.startswith("current_")
    if isinstance(node, exp.Column):  # a name that is no column, and yet has a value, is a variable
        return path_of(node, frame.columns) is None and _is_allowed(lambda: frame.select(F.expr(as_sql(node))))
    words = (node.meta.get("text") or "").lower().split() if isinstance(node, exp.Var) else []
    if not (words and words[0] in RELATIVE_DAYS and node.parent):
        return False
    return any(_is_time(operand, frame) for operand in (node.parent, *node.parent.iter_expressions()))


def _is_time(node: exp.Expr, frame: DataFrame) -> bool:
    try:
        return shape_of(frame.select(F.expr(as_sql(node))).schema[0].dataType) == "time"
    except (AnalysisException, ParseException):
        return False
