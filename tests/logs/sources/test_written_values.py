"""A table's values are what a person reads, and those with two meanings get a message."""

import math
from contextlib import ExitStack

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyspark.sql import functions as F

from crm_spark import InvalidDataError
from crm_spark.config.logs import Source
from crm_spark.logs.sources.cell_forms import Forms, form_of
from crm_spark.logs.sources.header import find_header
from crm_spark.logs.sources.number_columns import DecimalHints, TextColumn
from crm_spark.logs.sources.readers import read_table
from crm_spark.logs.sources.written_numbers import with_written_numbers
from crm_spark.logs.table import MALFORMED, POSITION
from crm_spark.logs.values import read_number
from crm_spark.policy.notation import DECIMAL_MARKS, Notation, plain_with, readings_of, unit_of

# Each column's cells, and what they mean.
COLUMNS = {
    "spend": (["1,258.78", "664.20", "1,234"], [1258.78, 664.2, 1234]),
    "rate": (["37%", "33.3 %", "0"], [0.37, 0.333, 0]),
    "owed": (["($12.50)", "\u2212$3", "4.5-"], [-12.5, -3, -4.5]),
    "euros": (["1.258,78 €", "1.234 €", "NA"], [1258.78, 1234, None]),
    "grouped": (["1'234.5", "1\u00a0234", "12,34,567"], [1234.5, 1234, 1234567]),
    "visits": (["1,234,567", "987", "#N/A"], [1234567, 987, None]),
    "age": (["NA", "41", "7"], [None, 41, 7]),
    "member": (["TRUE", "NA", "false"], [True, None, False]),
    "opened": (["Yes", "NA", "No"], ["Yes", None, "No"]),
    "country": (["NA", "DE", "NA"], ["NA", "DE", "NA"]),
    "zip": (["01234", "NA", "99999"], ["01234", "NA", "99999"]),
    "offer": (["10%", "20%", "none of them"], ["10%", "20%", "none of them"]),
    "arm": (["10%", "20%", "10%"], ["10%", "20%", "10%"]),
    "note": (['a, "b"\nc', "d\n\ne", '{"age": 3}'], ['a, "b"\nc', "d\n\ne", '{"age": 3}']),
}
CELLS = pd.DataFrame({name: cells for name, (cells, _) in COLUMNS.items()})
CLEAN = "id,item,p,age\n1,a,0.5,30.5\n2,b,0.25,41\n"
ROWS = [(1, "a", 0.5, 30.5, 0), (2, "b", 0.25, 41.0, 1)]


@pytest.fixture
def read(spark, tmp_path):
    with ExitStack() as cleanup:

        def read(*texts, source=(), **request):
            for index, text in enumerate(texts):
                (tmp_path / f"{index}.csv").write_bytes(text.encode())
            return read_table(spark, Source(path=str(tmp_path), **dict(source)), cleanup, **request)

        yield read


def columns_of(table, *names):
    rows = table.frame.select(*map(table.column, names)).collect()
    return {name: [row[index] for row in rows] for index, name in enumerate(names)}


def test_each_column_of_a_spreadsheet_is_what_a_person_reads(read):
    mixed = CELLS.assign(money=["$5", "5 €", "$6"], share=["37%", "37", "5%"])
    table = read("\ufeff" + mixed.to_csv(index=False, lineterminator="\r\n"), ids=["Arm"])
    assert columns_of(table, *COLUMNS) == {name: values for name, (_, values) in COLUMNS.items()}
    assert table.notations["euros"] == Notation(decimal=",", has_thousands_marks=True, unit="€")
    for name, cause in [("money", r"in \$ and in €"), ("share", "per cents beside bare numbers")]:
        with pytest.raises(InvalidDataError, match=cause):
            table.column(name)


@pytest.mark.slow
def test_text_in_a_frame_is_read_alike_where_it_is_used_as_a_number(spark):
    frame = CELLS.assign(code=["1", "22", "333"], version=["1.1", "1.10", "2"], unused=CELLS["rate"], lone="1,234")
    kept = ["member", "code", "version", "unused"]
    with ExitStack() as cleanup:
        table = read_table(spark, Source(), cleanup, frame, ids=["arm"])
        table = with_written_numbers(table, set(frame) - {"unused"}, spelled=["arm"])
        expected = {name: values for name, (_, values) in COLUMNS.items()} | frame[kept].to_dict("list")
        assert columns_of(table, *expected) == expected
        assert list(table.disputed) == ["lone"]


@pytest.mark.parametrize(
    ("forms", "others", "separator", "declared", "decimal"),
    [
        (["1,111"], [], ",", None, None),
        (["1,111"], [], ",", ".", "."),
        (["1,111"], [], ",", ",", ","),
        (["1,111"], ["0.1"], ",", None, "."),
        (["1,111"], ["0,1"], ";", None, ","),
        (["1,111", "1,111,111"], ["0,1"], ";", None, "."),
        (["$1,111"], [], ",", None, "."),
        (["1.111 €"], [], ",", None, None),
        (["1.111"], [], ",", None, "."),
        (["1.111"], [], "\t", None, "."),
        (["1.111"], [], ";", None, None),
        (["1.111"], ["0,1"], ";", None, ","),
        (["1.111"], ["1,1"], ",", None, None),
    ],
)
def test_a_lone_mark_is_settled_by_the_column_the_file_or_the_config(forms, others, separator, declared, decimal):
    columns = [TextColumn("x", Forms(forms)), TextColumn("other", Forms(others))]
    reading = columns[0].notation(DecimalHints.of(columns, declared, separator))
    if decimal:
        assert reading.decimal == decimal
    else:
        assert reading.check == "ambiguous_number"
        assert "logs.decimal" in reading.remedy


@pytest.mark.parametrize(
    ("text", "lines_above", "separator", "names"),
    [
        (CLEAN, 0, ",", "id item p age"),
        ("December's clicks\n" + CLEAN, 1, ",", "id item p age"),
        ("Clicks, by day, December\n,,,\n" + CLEAN, 2, ",", "id item p age"),
        ("Clicks,,,\nRows:,2,,\n" + CLEAN, 2, ",", "id item p age"),
        ("# Exported: Jan 4, 2027, 10:00\n# By: Ann\n" + CLEAN, 2, ",", "id item p age"),
        ("sep=;\n" + CLEAN.replace(",", ";").replace(".", ","), 1, ";", "id item p age"),
        ("Who,Who,What,What\n" + CLEAN, 1, ",", "id item p age"),
        (CLEAN.replace("id,", "#,"), 0, ",", "# item p age"),
        (CLEAN.replace("id,", ",").replace("age", "P"), 0, ",", "_c0 item p2 P3"),
        ("id,2025,2026\n1,2,3\n", 0, ",", "id 2025 2026"),
        ("city,tier,\nOslo,gold,new\nRome,none,old\n", 0, ",", "city tier _c2"),
        ("id\ttags\n1\ta,b,c\n2\td,e,f\n", 0, "\t", "id tags"),
        ("id,tags\n1,a|b|c\n2,d|e|f\n", 0, ",", "id tags"),
    ],
)
def test_the_header_is_found_below_whatever_is_above_it(text, lines_above, separator, names):
    header = find_header(text.splitlines())
    assert (header.lines_above, header.separator, header.names) == (lines_above, separator, names.split())


def test_files_with_and_without_titles_give_the_clean_rows_in_their_places(read):
    reordered = "Other title\n\nage,p,item,id\n30.5,0.5,a,1\n41,0.25,b,2\n"
    table = read("\ufeffsep=,\n" + CLEAN, "# Exported: today\n# By: Ann\n" + CLEAN, CLEAN, reordered, positions=True)
    rows = table.frame.select(*map(table.column, ["id", "item", "p", "age"]), POSITION, MALFORMED).collect()
    assert sorted(map(tuple, rows)) == sorted([(*row, None) for row in ROWS] * 4)


@pytest.mark.slow
def test_stray_quotes_do_not_swallow_the_rows_between_them(read):
    table = read('id,item,p\n1,"a,0.5\n2,b,0.5\n3,"c,0.5\n4,d,0.5\n')
    assert table.frame.agg(F.count("*"), F.count(MALFORMED)).collect()[0] == (4, 2)


@pytest.mark.slow
def test_a_cells_second_line_is_no_row_even_if_it_has_as_many_commas(read):
    table = read('id,size,note\n1,2,"a\nb, c, d"\n2,3,a pipe of 5"\n')
    assert columns_of(table, "id", "note") == {"id": [1, 2], "note": ["a\nb, c, d", 'a pipe of 5"']}


PIECES = ["1", "0", "25", "234", "000", ",", ".", " ", "'", "\u00a0", "-", "\u2212", "+", "(", ")", "%", "$", "€", "e"]
TEXTS = st.lists(st.sampled_from([*PIECES, "EUR", "R$", "nan", "Inf", "\u0663"]), min_size=1, max_size=6).map("".join)
NUMBERS = st.builds(
    lambda value, digits, marks, frame: frame.format(f"{value:,.{digits}f}".translate(str.maketrans(",.", marks))),
    st.floats(0, 1e9),
    st.integers(0, 4),
    st.sampled_from([",.", ".,", " ,", "'."]),
    st.sampled_from(["{}", "-{}", "({})", "{}-", "{}%", "${}", "$-{}", "({} €)", "({}) €", "CHF {}"]),
)


@settings(max_examples=3, deadline=None, database=None)
@given(st.randoms(use_true_random=True), st.lists(NUMBERS | TEXTS, min_size=100, max_size=100))
def test_spark_and_a_served_model_read_the_same_numbers(spark, random, texts):
    texts = {*texts, *("".join(random.choices(PIECES, k=random.randint(1, 5))) for _ in range(3000))}
    texts = sorted({text.strip(" ") for text in texts})
    text = F.explode(F.split(F.lit("|".join(texts)), r"\|"))
    numbers = [read_number(F.col("text"), mark) for mark in DECIMAL_MARKS]
    rows = spark.range(1).select(text.alias("text")).select("text", form_of(F.col("text")), *numbers).collect()
    assert len(rows) == len(texts)
    for text, form, *found in rows:
        expected = [plain and float(plain) for plain in (plain_with(text, mark) for mark in DECIMAL_MARKS)]
        assert found == expected or all(map(math.isnan, found + expected)), text
        assert readings_of(form).keys() == readings_of(text).keys(), text
        assert unit_of(form) == unit_of(text) or not readings_of(text), text
