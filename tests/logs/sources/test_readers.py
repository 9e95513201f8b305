import gzip

import pandas as pd
import pytest
from pyspark.sql import functions as F

from crm_spark import ConfigError, validate
from crm_spark.stages.job import open_job

CLEAN = "id,item,p,click,age\n1,007,0.5,1,30.5\n2,7,0.25,0,41\n3,007,0.5,0,\n"
ROWS = [("1", "007", 0.5, 1.0, 30.5), ("2", "7", 0.25, 0.0, 41.0), ("3", "007", 0.5, 0.0, None)]
FRAME = pd.DataFrame(ROWS, columns=["id", "item", "p", "click", "age"])


def rows_of(spark, config):
    with open_job(config, spark, None, None) as job:
        log = job.log
        found = log.frame.select("id", "action", "propensity", "outcome0", log.table.alias("age")).collect()
    return sorted(map(tuple, found))


def saved(folder, files):
    for name, content in files.items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


@pytest.mark.parametrize(
    ("files", "settings"),
    [
        ({"log.csv.gz": gzip.compress(CLEAN.encode())}, {}),
        ({"log.csv": "\ufeff" + CLEAN.replace("\n", "\r\n").replace("id,item,p", "ID, Item ,P") + ",,,,\r\n\r\n"}, {}),
        (
            {
                "log.csv": '"id","item","p","click","age","a.b-c`d"\n'
                '1,"007",0.5,TRUE,30.5,"x, ""y"""\n2,7,.25,false,41,\n3,007,5e-1,False,,\n'
            },
            {},
        ),
        ({"log.csv": CLEAN.replace(",", ";").replace(".", ",")}, {"options": {"sep": ";"}, "decimal": ","}),
        ({"log.csv": CLEAN.replace(",", ";").replace(".", ",")}, {}),
        ({"log.csv": CLEAN.replace(",", "\t")}, {}),
        ({"log.json": FRAME.to_json(orient="records", indent=2)}, {}),
        ({"log.tsv": CLEAN.replace(",", "\t")}, {}),
        ({"a [1].csv": CLEAN.rpartition("3,007")[0], "b.csv": "Age,click,p,item,id\n,0,0.5,007,3\n"}, {}),
        ({"log.orc": FRAME.to_orc()}, {}),
        ({"log.jsonl": FRAME.to_json(orient="records", lines=True)}, {}),
        ({"log.parquet": FRAME.assign(at=pd.Timestamp("2026-01-01").as_unit("ns")).to_parquet()}, {}),
        ({"log.csv": CLEAN + "4,7,0.5,1,30.25\n"}, {"where": "age is null or age > 30.4"}),
        ({"log.csv": CLEAN + "4,7,0.5,1,unknown\n"}, {"where": "age is null or age != 'unknown'"}),
        ({"log.csv": "December's clicks,,,,\n" + CLEAN.replace("0,\n", "0,NA\n")}, {}),
    ],
    ids=[
        "gzip",
        "spreadsheet",
        "quoted",
        "decimal comma",
        "semicolons unasked",
        "tabs unasked",
        "indented array",
        "tsv",
        "column orders",
        "orc",
        "json lines",
        "nanoseconds",
        "where",
        "text filtered out",
        "title and NA",
    ],
)
def test_an_ordinary_file_gives_the_clean_files_rows(spark, configure, tmp_path, files, settings):
    assert rows_of(spark, configure(saved(tmp_path, files), id="id", **settings)) == ROWS


@pytest.mark.slow
def test_a_catalog_table_gives_the_same_rows(spark, configure):
    spark.createDataFrame(ROWS, list(FRAME)).write.saveAsTable("impressions")
    assert rows_of(spark, configure(None, table="impressions", id="id")) == ROWS


@pytest.mark.parametrize(
    ("text", "check", "hint"),
    [
        ("", "empty", "path"),
        (CLEAN.replace("0.25", "-nan"), "propensity_not_a_number", "plain numbers"),
        ("December's clicks\n", "header", "title"),
        (CLEAN.encode("utf-16"), "header", "UTF-8"),
        (CLEAN.replace("0.25", "0,25"), "malformed_row", "quote"),
        (CLEAN.replace("0.25", '"0,25"'), "propensity_not_a_number", "logs.decimal"),
        (CLEAN + "4,7,0.5,1,unknown\n", "feature_not_a_number", "nullValue"),
    ],
)
def test_an_ambiguous_file_gets_a_message_with_the_fix(spark, configure, tmp_path, text, check, hint):
    result = validate(configure(saved(tmp_path, {"log.csv": text}), id="id", features=["age"]), spark)
    assert not result.is_valid
    assert hint in next(finding.remedy for finding in result.findings if finding.check == check)


def test_empty_rows_are_counted(spark, configure, tmp_path):
    result = validate(configure(saved(tmp_path, {"log.csv": CLEAN + ",,,,\n , ,,,\n"}), id="id"), spark)
    assert (result.rows, [(finding.check, finding.count) for finding in result.findings]) == (3, [("empty_rows", 2)])


@pytest.mark.parametrize(
    ("name", "where", "message"), [("absent.csv", None, "does not exist"), ("log.csv", "agee > 1", "`where`")]
)
def test_a_wrong_path_or_filter_is_a_config_error(spark, configure, tmp_path, name, where, message):
    with pytest.raises(ConfigError, match=message):
        validate(configure(saved(tmp_path, {"log.csv": CLEAN}) / name, where=where), spark)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(F, "collate"), reason="needs Spark 4")
def test_ids_with_a_collation_are_compared_exactly_and_a_warning_says_so(spark, configure):
    rows = spark.sql(
        "SELECT collate(IF(id % 2 = 0, 'Ab', 'ab'), 'UTF8_LCASE') AS who, who AS unused, who AS item, "
        "array(collate('Ab', 'UTF8_LCASE'), collate('ab', 'UTF8_LCASE')) AS open, map(who, 1.5D) AS named, "
        "0.5D AS p, id % 2 AS click FROM range(8)"
    )
    config = configure(None, unit="who", action={"column": "item", "eligible": "open"}, where="who = 'AB'")
    with open_job(config, spark, rows, None) as job:
        assert sorted(map(tuple, job.log.frame.groupBy("unit", "action").count().collect())) == [
            ("Ab", "Ab", 4),
            ("ab", "ab", 4),
        ]
        assert "collate" not in job.log.frame.schema.simpleString()
    findings = validate(config, rows).findings
    assert [one.message.split()[1] for one in findings if one.check == "collation_ignored"] == [
        "'who'",
        "'item'",
        "'open'",
    ]
    assert not [one for one in findings if one.severity == "error"]
