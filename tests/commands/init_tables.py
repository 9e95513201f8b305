"""Made-up tables in the layouts of well-known public experiments and bandit logs, and drafts of them without Spark."""

import numpy as np
import pandas as pd
import pyarrow as pa
import yaml
from pyspark.sql.pandas.types import from_arrow_type

from crm_spark.commands.init.logs_section import GivenRoles, LogsDrafter
from crm_spark.commands.init.other_tables import GivenTable
from crm_spark.commands.init.sampled_column import sample_column
from crm_spark.commands.init.survey import Survey

MONDAY = pd.Timestamp("2026-03-02")


def survey_of(frame):
    """Return the survey of a frame of numbers and text."""
    types = {field.name: from_arrow_type(field.type) for field in pa.Schema.from_pandas(frame, preserve_index=False)}
    return Survey([sample_column(name, kind, frame[name]) for name, kind in types.items()])


def given(name, frame):
    return GivenTable({"path": name}, survey_of(frame))


def draft(frame, **roles):
    """Return the `logs` section with its first design confirmed, and its text on one line."""
    text = "\n".join(map(str, LogsDrafter(survey_of(frame), GivenRoles(**roles)).draft()))
    logs = yaml.safe_load(text.replace("# propensity:", "propensity:", 1))
    return logs, " ".join(text.replace("#", "").split())


def coin(rng, rate, rows=None):
    return rng.random(rows or len(rate)) < rate


def codes(rng, rows):
    return [f"{number:012x}" for number in rng.integers(0, 1 << 48, rows)]


def times(rng, rows, days=14):
    return (MONDAY + pd.to_timedelta(np.sort(rng.integers(0, days * 86400, rows)), "s")).astype(str)


def mobile_game(rng, rows=2000):
    """As Cookie Cats: a rising id, a version, and retention at two horizons."""
    engagement = rng.random(rows)
    return pd.DataFrame(
        {
            "playerid": np.cumsum(rng.integers(1, 200, rows)),
            "version": rng.choice(["gate_30", "gate_40"], rows),
            "install_source": rng.choice(["store", "ad"], rows),
            "d1_retained": coin(rng, 0.2 + engagement / 2),
            "d7_retained": coin(rng, engagement / 2),
        }
    )


def advertising(rng, rows=40_000):
    """As Criteo's uplift data: an uneven split, a funnel of outcomes, and an exposure that only the treated have."""
    treated = coin(rng, 0.85, rows)
    saw_it = treated & coin(rng, 0.1, rows)
    came = coin(rng, 0.05 + 0.2 * saw_it)
    features = {f"f{index}": rng.normal(size=rows) for index in range(4)}
    return pd.DataFrame(features | {"treatment": treated * 1, "conversion": (came & coin(rng, 0.1, rows)) * 1}).assign(
        came=came * 1, saw_it=saw_it * 1
    )


def grocery(rng, rows=4000):
    """As Lenta: earlier responses stand beside the outcome, and the exercise's own split beside the groups."""
    return pd.DataFrame(
        {
            "age": rng.integers(18, 80, rows),
            "part": rng.choice(["train", "test"], rows),
            "group": rng.choice(["test", "control"], rows, p=[0.75, 0.25]),
            "response_sms": rng.random(rows).round(2),
            "response_att": coin(rng, 0.1, rows) * 1,
            "response_viber_before": coin(rng, 0.1, rows) * 1,
        }
    )


def public_service_ads(rng, rows=5000):
    """As Kaggle's marketing A/B test: a row number, names with spaces, a weekday, and a small control."""
    return pd.DataFrame(
        {
            "_c0": np.arange(rows),
            "user id": 1_000_000 + rng.permutation(2 * rows)[:rows],
            "test group": rng.choice(["ad", "psa"], rows, p=[0.9, 0.1]),
            "converted": coin(rng, 0.03, rows),
            "day": rng.choice(["Monday", "Friday"], rows),
        }
    )


def landing_pages(rng, rows=4000):
    """As Udacity's ab_data: a few users come twice, and the page nearly always follows the group."""
    is_new = coin(rng, 0.5, rows)
    return pd.DataFrame(
        {
            "user_id": np.append(np.arange(rows - 50), np.arange(50)),
            "timestamp": times(rng, rows),
            "group": np.where(is_new, "treatment", "control"),
            "landing_page": np.where(is_new ^ coin(rng, 0.013, rows), "new_page", "old_page"),
            "country": rng.choice(["UK", "US"], rows),
            "converted": coin(rng, 0.12, rows) * 1,
        }
    )


def survey_years(rng, rows=8000):
    """As the welfare question: two years had another split, and ages rise with the years."""
    year = rng.integers(2000, 2008, rows)
    share = np.where(np.isin(year, [2001, 2007]), 2 / 3, 1 / 2)
    asked = coin(rng, share)
    return pd.DataFrame(
        {
            "yr_of_poll": year,
            "id": pd.Series(year).groupby(year).cumcount(),
            "age": rng.integers(20, 24, rows) + 4 * (year == 2007),
            "w": asked * 1,
            "y": coin(rng, 0.4 - 0.3 * asked) * 1,
            "e": share,
        }
    )


def ramp(rng, rows=4000):
    """A test whose new page gets 25% of one week and 75% of the next."""
    at = times(rng, rows)
    is_late = at >= "2026-03-09"
    variant = np.where(coin(rng, np.where(is_late, 0.75, 0.25)), "new_page", "control")
    return pd.DataFrame({"seen": at, "variant": variant, "converted": coin(rng, np.where(is_late, 0.12, 0.08)) * 1})


def bandit(rng, rows=1500):
    """As Eppo's bandit table: objects for the subject and the action, and a gap that follows from the draw."""
    best = rng.integers(0, 3, rows)
    action = (best + rng.choice(3, rows, p=[0.7, 0.15, 0.15])) % 3
    words = ["red shoes", "cheap hat", "blue mug", "gift for", "new pen"]
    return pd.DataFrame(
        {
            "timestamp": times(rng, rows),
            "key": "gifts",
            "who": [f"s{number:05x}" for number in rng.integers(0, rows // 2, rows)],
            "profile": [{"age": int(age), "spend": float(age) * 1.5} for age in rng.integers(18, 80, rows)],
            "searched": [f"{rng.choice(words)} size {size}" for size in rng.integers(0, 200, rows)],
            "action": np.array(["hat", "mug", "pen"])[action],
            "offer": [{"price": (9, 4, 2)[place]} for place in action],
            "build": np.where(np.arange(rows) < rows / 2, "v1", "v2"),
            "action_probability": np.where(action == best, 0.7, 0.15),
            "gap": np.where(action == best, 0, rng.random(rows)),
            "converted": coin(rng, 0.2, rows) * 1,
        }
    )


def retailer(rng, rows=1000):
    """As X5 RetailHero: the experiment, its clients, and here also their orders, in three tables."""
    clients = pd.DataFrame({"client_id": codes(rng, rows), "age": rng.integers(18, 80, rows)})
    clients = clients.assign(gender=rng.choice(["F", "M", "U"], rows), first_issue_date=times(rng, rows))
    log = pd.DataFrame({"client_id": clients["client_id"][::-1].to_numpy(), "treatment_flg": coin(rng, 0.5, rows) * 1})
    orders = pd.DataFrame({"id": np.arange(300), "buyer": rng.choice(log["client_id"], 300)})
    return log.assign(target=coin(rng, 0.6, rows) * 1), clients, orders.assign(revenue=rng.integers(5, 90, 300))
