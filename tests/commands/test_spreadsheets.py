"""A log as a spreadsheet saves it gives the clean log's results, and a model that takes the same cells."""

import mlflow
import numpy as np
import pandas as pd
import pytest
from pytest import approx

from crm_spark import load_config, score, train, validate
from crm_spark.stages.job import open_job

FEATURES = ["Past Spend", "Open Rate", "Age", "Member"]
ROLES = {"id": "ID", "action": "Promotion", "propensity": "Chance", "reward": "Converted", "features": FEATURES}


def clean_log(rows):
    random = np.random.default_rng(0)
    log = pd.DataFrame({"ID": range(rows), "Promotion": random.choice(["Yes", "No"], rows), "Chance": 0.5})
    log["Past Spend"] = random.integers(0, 200_000, rows) / 100
    log["Open Rate"] = random.integers(0, 100, rows) / 100
    log["Age"] = np.where(random.random(rows) < 0.1, np.nan, random.integers(18, 80, rows))
    log["Member"] = random.random(rows) < 0.5
    taste = log["Past Spend"] / 2000 + log["Open Rate"] + log["Member"] > 1.5
    return log.assign(Converted=(log["Promotion"] == "Yes") == taste)


def as_people_write(log):
    words = {True: "Yes", False: "No"}.get
    formats = {"Chance": "{:.0%}".format, "Past Spend": "${:,.2f}".format, "Open Rate": "{:.0%}".format}
    formats |= {"Age": lambda age: "NA" if np.isnan(age) else f"{age:.0f}", "Member": words, "Converted": words}
    return log.assign(**{name: log[name].map(write) for name, write in formats.items()})


@pytest.mark.slow
@pytest.mark.parametrize("form", ["csv", "jsonl"])
def test_the_values_are_those_of_the_clean_log(spark, configure, tmp_path, form):
    clean = clean_log(200)
    written = as_people_write(clean)
    text = written.to_csv(index=False) if form == "csv" else written.to_json(orient="records", lines=True)
    (tmp_path / f"log.{form}").write_text(text)
    config = configure(tmp_path / f"log.{form}", **ROLES, where="`Open Rate` != '0%' AND Member = 'Yes'")
    with open_job(config, spark, None, None) as job:
        numbers = map(job.log.table.column, FEATURES[:3])
        rows = job.log.frame.select("action", "propensity", "outcome0", *numbers).collect()
    kept = clean[(clean["Open Rate"] > 0) & clean["Member"]][["Promotion", "Chance", "Converted", *FEATURES[:3]]]
    assert list(map(list, rows)) == kept.astype(object).where(kept.notna(), None).to_numpy().tolist()


@pytest.mark.slow
def test_a_model_decides_alike_on_the_cells_and_on_their_numbers(spark, configure, tmp_path, tracking_uri):
    clean = clean_log(600)
    written = as_people_write(clean)
    (tmp_path / "log.csv").write_text("Campaign of May\n" + written.to_csv(index=False))
    config = configure(tmp_path / "log.csv", {"train": {"learners": ["network"]}}, **ROLES)
    assert validate(config, spark).is_valid
    uri = train(config, spark).model_uri
    mlflow.set_tracking_uri(tracking_uri)
    model = mlflow.pyfunc.load_model(uri)

    expected = np.stack(model.predict(clean[FEATURES])["probabilities"])
    assert expected[:, 0].std() > 0.1
    assert np.stack(model.predict(written[FEATURES])["probabilities"]) == approx(expected)
    for row in range(5):
        decided = model.unwrap_python_model().decide(written[FEATURES].iloc[row].to_dict())
        assert decided["probabilities"] == approx(expected[row], abs=1e-6)
    scored = pd.read_parquet(score(load_config(config, {"score": {"model": uri}}), spark).path).sort_values("ID")
    chosen = (scored["Promotion"] == "Yes").to_numpy(int)
    assert scored["Chance"].to_numpy() == approx(expected[range(len(chosen)), chosen], abs=1e-6)


@pytest.mark.slow
def test_a_nested_number_is_read_too_and_digits_as_text_get_a_note(spark, configure):
    written = as_people_write(clean_log(20))
    log = written.assign(user=[{"rate": rate} for rate in written["Open Rate"]], shop=written["ID"].astype(str))
    with open_job(configure(None, **ROLES | {"features": ["user", "shop"]}), spark, log, None) as job:
        table = job.log.table
        rates = [row[0] for row in table.frame.select(table.column("user.rate")).collect()]
    assert rates == clean_log(20)["Open Rate"].tolist()
    assert [(note.check, "'shop'" in note.message) for note in table.notes] == [("numbers_as_text", True)]


@pytest.mark.slow
def test_a_row_of_totals_is_named_and_an_accent_may_be_decomposed(spark, configure, tmp_path):
    (tmp_path / "log.csv").write_text("cafe\u0301,item,p,click\na,x,0.5,1\nb,y,0.5,0\nTotal,,1,1\n", encoding="utf-8")
    findings = validate(configure(tmp_path / "log.csv", features=["caf\u00e9"]), spark).findings
    assert (findings[0].check, findings[0].count) == ("totals_row", 1)
