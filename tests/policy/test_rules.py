"""A served rule gives Spark's answer, however its rows are sent, or is refused."""

import json
import math
import os
import re
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.sql import functions as F

from crm_spark import ConfigError
from crm_spark.config.targets import Target
from crm_spark.logs import sql
from crm_spark.logs.table import Table
from crm_spark.policy import storage
from crm_spark.policy.external.building import external_policy
from crm_spark.policy.external.choosers import rule_values
from crm_spark.policy.serving.server import Server
from crm_spark.policy.spec import Actions, Chooser, PolicyError
from crm_spark.spark.arrow import collect_table
from crm_spark.spark.session import sql_settings
from crm_spark.stages.targets.sql_rule import SqlRule
from tests.policy.rule_maker import BIG, awkward_rows, random_rules

ROWS = awkward_rows(48)
ACTIONS = Actions(kind="fixed", ids=("yes", "no", "unknown"))
AS_JSON = json.loads(json.dumps(ROWS.to_pylist(), default=str))
# Set it to try more rules than CI has time for.
SEEDS = range(int(os.getenv("RULE_SEEDS", "1")))


def without_nan(cell):
    if isinstance(cell, dict):
        return {name: without_nan(value) for name, value in cell.items()}
    return None if cell != cell else cell


@pytest.fixture(scope="module")
def frame(spark, tmp_path_factory):
    """Yield the rows on Spark as a rule is documented to see them, with null for NaN."""
    rows = pa.Table.from_pylist(list(map(without_nan, ROWS.to_pylist())), ROWS.schema)
    path = tmp_path_factory.mktemp("rows") / "rows.parquet"
    pq.write_table(rows.append_column("number", pa.array(range(len(rows)))), path)
    with sql_settings(spark, {"spark.sql.session.timeZone": "UTC"}):
        yield spark.read.parquet(str(path))


@pytest.fixture(scope="module")
def serve(frame):
    """Return a function that compiles a rule to a policy, stores it and loads it again."""
    aliases = {name: f"c{index}" for index, name in enumerate(frame.columns)}
    table = Table(frame.toDF(*aliases.values()), aliases)

    def served(rule):
        policy = SqlRule(None, "mine", Target(rule=rule)).to_servable_policy(table, ACTIONS)
        return storage.from_files(storage.to_files(policy))

    return served


def answers_of(chooser, rows):
    """Return the rule's value by each row's number, for the rows on which it does not fail."""
    answers = {}
    for number, row in enumerate(rows):
        try:
            answers[number] = rule_values(chooser, {name: [cell] for name, cell in row.items()}, 1)[0]
        except PolicyError as error:
            assert "fails on some rows" in str(error)
    return answers


def comparable(value):
    """Return the value in a form that equals Spark's: a time without its zone, and NaN as text."""
    if isinstance(value, datetime):
        return value.replace(tzinfo=None)
    return "NaN" if isinstance(value, float) and math.isnan(value) else value


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("is_ansi", [True, False])
def test_generated_rules_give_sparks_answer_however_rows_are_sent(spark, frame, serve, is_ansi, seed):
    rules = random_rules(2 * seed + int(is_ansi))
    policies = {}
    # Interpreted, since compiling so much Java would take most of the time.
    settings = {"spark.sql.codegen.wholeStage": "false", "spark.sql.codegen.factoryMode": "NO_CODEGEN"}
    with sql_settings(spark, settings | {"spark.sql.ansi.enabled": str(is_ansi).lower()}):
        for rule in rules:
            try:
                policies[rule] = serve(rule)
            except ConfigError as error:
                assert "cannot be served without Spark" in str(error), rule
        from_python = {rule: answers_of(policy.spec.chooser, ROWS.to_pylist()) for rule, policy in policies.items()}
        from_python = {rule: answers for rule, answers in from_python.items() if answers}
        # Spark fails on a whole query, so each rule runs only in the rows where the served rule does not fail.
        guarded = [
            F.expr(f"IF(number IN ({', '.join(map(str, answers))}), {rule}, NULL)")
            for rule, answers in from_python.items()
        ]
        from_spark = collect_table(frame.select(*guarded).toDF(*map(str, range(len(from_python)))))
    assert len(from_python) > 0.9 * len(rules)
    if not is_ansi:
        assert {len(answers) for answers in from_python.values()} == {len(ROWS)}

    as_pandas = ROWS.to_pandas(integer_object_nulls=True)
    for (rule, answers), column in zip(from_python.items(), from_spark.columns, strict=True):
        rows = list(answers)
        chooser = policies[rule].spec.chooser
        expected = list(map(comparable, column.take(rows).to_pylist()))
        assert list(map(comparable, answers.values())) == expected, rule
        assert list(map(comparable, answers_of(chooser, AS_JSON).values())) == expected, rule
        as_arrow = dict(zip(ROWS.column_names, ROWS.take(rows).columns, strict=True))
        assert list(map(comparable, rule_values(chooser, as_arrow, len(rows)))) == expected, rule
        if pa.types.is_boolean(column.type):
            known = [row for row, value in zip(rows, expected, strict=True) if value is not None]
            server = Server(external_policy(Actions(kind="fixed", ids=("false", "true"), id_type="bool"), chooser))
            actions = [value for value in expected if value is not None]
            assert list(server.predict(as_pandas.iloc[known])["action"]) == actions, rule
            assert [server.decide(AS_JSON[row])["action"] for row in known[:8]] == actions[:8], rule


def test_a_64_bit_id_is_matched_exactly_and_one_that_lost_digits_is_refused(serve):
    server = Server(serve(f"IF(account = {BIG}, 'yes', 'no')"))
    accounts = (BIG, BIG - 1, str(BIG))
    assert [server.decide({"account": account})["action"] for account in accounts] == ["yes", "no", "yes"]
    assert list(server.predict(pd.DataFrame({"account": [BIG, BIG - 1]}))["action"]) == ["yes", "no"]
    with pytest.raises(PolicyError, match=r"'mine' cannot read 'account'.*too large to be exact"):
        server.predict(pd.DataFrame({"account": [BIG, None]}))


def test_a_request_is_read_as_the_logs_types(serve):
    server = Server(serve("IF(n > 40 AND price = 0.3 AND day >= '2026-02-01' AND flag, 'yes', 'no')"))
    row = {"n": 40.5, "price": 0.1 + 0.2, "day": date(2026, 2, 1), "flag": 1}
    as_text = {"n": "41", "price": Decimal("0.3"), "day": "2026-02-01T00:30:00", "flag": "true"}
    assert [server.decide(sent)["action"] for sent in (row, as_text, row | {"n": 40.0})] == ["yes", "yes", "no"]
    with pytest.raises(PolicyError, match="'mine' needs values of the type int in 'n'"):
        server.decide(row | {"n": "many"})


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("uuid() > 'a'", "draws at random"),
        ("monotonically_increasing_id() % 2 = 0", "where a row is stored"),
        ("day < current_date", "reads the clock"),
        ("`at` < now( /* no */ )", "reads the clock"),
        ("day < 'today'", "reads the clock"),
        ("unix_timestamp() > n", "reads the clock"),
        ("n > avg(n) OVER ()", "other rows"),
        ("max(n) > 0", "other rows"),
        ("explode(array(n, 1))", "other rows"),
        ("n IN (SELECT id FROM range(3))", "other rows"),
        ("crm_row.n > 0", "not valid SQL"),
        ("n >", "not valid SQL"),
        ("hash(n) > 0", "because of `HASH"),
        ("zip RLIKE '^0'", "because of `REGEXP_LIKE"),
        ("x LIKE '1%'", "cast of `x` from double to string"),
        ("n + 1 || 'a'", "Add parentheses"),
    ],
)
def test_a_rule_that_cannot_be_served_as_spark_runs_it_is_refused_with_the_cause(serve, rule, message):
    with pytest.raises(ConfigError, match=f"(?s)The rule 'mine' .*({message})"):
        serve(rule)


def test_every_function_that_the_guide_lists_is_served(serve):
    calls = {
        "n": "abs sign sqrt round floor ceil ln log log1p log10 exp",
        "n, 2": "coalesce nvl nullif greatest least try_divide pow",
        "flag, 1, 2": "if",
        "zip": "lower upper length trim ltrim rtrim",
        "zip, 2": "substr left right",
        "zip, 'a'": "concat replace instr startswith endswith contains",
        "`at`": "year month day dayofweek hour to_date quarter weekofyear dayofyear weekday minute",
        "`at`, day": "datediff",
        "day, 30": "date_add date_sub",
    }
    guide = (Path(__file__).parents[2] / "docs/guides/features.md").read_text(encoding="utf-8")
    table = guide.partition("| For | Served SQL may use |")[2].partition("\n\n")[0]
    assert set(re.findall("`([a-z][a-z_0-9]+)`", table)) == set(" ".join(calls.values()).split())
    serve(" OR ".join(f"{name}({arguments}) IS NULL" for arguments, names in calls.items() for name in names.split()))


def test_logarithms_powers_and_parts_of_times_give_sparks_answer(frame, serve):
    numbers = [
        "ln(x)",
        "log1p(n)",
        "log10(price)",
        "log(2, share)",
        "log(tiny, x)",
        "exp(x)",
        "pow(x, tiny)",
        "pow(n, 0.5)",
    ]
    times = [f"{part}(`at`)" for part in ("quarter", "weekofyear", "dayofyear", "weekday", "minute")]
    texts = [f"hour(concat(day, '{clock}'))" for clock in ("", " 23:59", "T07:30:00.5Z", " 01:00:00+02:00")]
    rules = [*numbers, *times, *(f"IF(year(day) > 2000, {text}, NULL)" for text in texts)]
    columns = dict(zip(ROWS.column_names, ROWS.columns, strict=True))
    for rule, expected in zip(rules, zip(*frame.selectExpr(*rules).collect(), strict=True), strict=True):
        served = rule_values(serve(rule).spec.chooser, columns, len(ROWS))
        assert [value is None for value in served] == [value is None for value in expected], rule
        assert np.array(served, float) == pytest.approx(np.array(expected, float), rel=1e-12, nan_ok=True), rule


def test_datediff_counts_dates_and_its_form_with_a_unit_is_refused(serve):
    server = Server(serve("IF(DateDiff(`at`, date_sub('2026-02-01 23:00:00', 0)) = 1, 'yes', 'no')"))
    assert server.decide({"at": "2026-02-02T01:00:00"})["action"] == "yes"
    with pytest.raises(ConfigError, match="cannot be served"):
        serve("datediff(DAY, `at`, `at`) = 1")


def test_words_that_only_look_like_the_clock_are_served(serve):
    server = Server(serve("IF(zip = 'today' /* now() */ OR zip = 'rand()', 'yes', 'no')"))
    assert server.decide({"Zip": "today"})["action"] == "yes"
    assert Server(serve("'no' -- reads nothing")).decide({})["action"] == "no"


def test_columns_come_from_the_parser():
    names = ["last offer", "AGE", "click", "user", "x", "lower", "a`b", "zip"]
    rule = "IF(`last offer` = 'click' -- it's no click\n AND age > user.home.size, lower(`a``b`), "
    rule += "transform(zip, x -> x)[0])"
    assert sql.fields_read(rule, names) == [("AGE",), ("a`b",), ("last offer",), ("user", "home", "size"), ("zip",)]
    assert sql.columns_read_as_text("zip LIKE '0%' AND age > '40' AND x IN ('1') AND click = 1", names) == {"zip", "x"}
    assert sql.columns_read_as_text("x IN ('0', '1') OR x BETWEEN '5' AND '12'", names) == set()


def test_a_rule_of_format_version_3_is_judged_as_its_own_code_serves_it():
    chooser = Chooser(rule="IIF(age / 2 > 20, 'yes', 'no')", columns={"age": "number"})
    decided = Server(external_policy(ACTIONS, chooser)).predict(pd.DataFrame({"age": [40, 41]}))
    assert list(decided["action"]) == ["no", "yes"]
