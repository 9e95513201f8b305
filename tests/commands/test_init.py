"""`init` on tables as people keep them, whose columns' names say little."""

import json

import numpy as np
import pandas as pd
import pytest
import yaml

from crm_spark import ConfigError, init, load_config, validate
from crm_spark.commands.demo import campaign
from crm_spark.commands.init import survey
from crm_spark.commands.init.column_names import is_sibling
from crm_spark.commands.init.experiment_design import likely_shares
from crm_spark.commands.init.other_tables import join_table
from crm_spark.commands.init.table_roles import sort_tables
from crm_spark.commands.init.yaml_line import ConfigLine
from tests.commands import init_tables as tables
from tests.commands.init_tables import draft, given, survey_of


@pytest.mark.parametrize(
    ("counts", "shares"),
    [
        ((21306, 21387, 21307), ["1/3"] * 3),
        ((191243, 38218, 114623), ["5/9", "1/9", "1/3"]),
        ((353, 147), ["2/3", "1/3"]),
        ((4485, 515), ["9/10", "1/10"]),
        ((84_500, 15_500), [0.845, 0.155]),
    ],
)
def test_a_drafted_design_is_the_simplest_that_fits(counts, shares):
    assert list(likely_shares(dict(zip("abc", counts, strict=False))).values()) == shares


@pytest.mark.slow
def test_roles_are_found_by_the_rows_where_the_names_say_nothing(spark):
    rng = np.random.default_rng(0)
    log = campaign.simulate_experiment(40_000, rng).sort_values("offer", ignore_index=True)
    log = log.rename(columns={"customer_id": "n", "offer": "c1x", "bought": "k", "order_value": "m"})
    log["home"] = log["c1x"].str[:2].str.upper() + (log.index // 2).astype(str)
    log["rare"] = log["k"] * (rng.random(40_000) < 0.02)
    result = init(log, spark, reward="k")
    settings = yaml.safe_load(result.config.replace("# propensity", "propensity"))
    logs = settings["logs"]
    assert (logs["action"], logs["unit"], logs["features"]) == ({"column": "c1x"}, "home", campaign.FEATURES)
    assert (logs["propensity"], result.open_keys) == (
        {"by_action": dict.fromkeys(campaign.OFFERS, "1/3")},
        ("propensity",),
    )
    assert logs["id"] == "n"
    assert settings["gate"] == {"incumbent": {"constant": "No email"}}
    for reason in ("m: it is tied to k", "rare: it is tied to k"):
        assert f"Left out {reason}" in result.config


@pytest.mark.slow
def test_with_a_propensity_column_what_the_logger_read_stays_a_feature(spark):
    rng = np.random.default_rng(0)
    member = rng.integers(0, 2, 20_000)
    treated = rng.random(20_000) < np.where(member, 0.8, 0.3)
    log = campaign.draw_customers(20_000, rng).assign(
        is_member=member, treated=treated * 1, reward=rng.integers(0, 2, 20_000)
    )
    log = log.assign(
        propensity=np.where(treated, np.where(member, 0.8, 0.3), np.where(member, 0.2, 0.7)), q=rng.poisson(1 + treated)
    )
    assert yaml.safe_load(init(log, spark).config)["logs"]["features"] == campaign.FEATURES


@pytest.mark.slow
def test_a_flag_names_its_column_whatever_the_spaces_and_no_column_takes_two_roles(spark):
    log = campaign.simulate_experiment(500, np.random.default_rng(0))
    logs = yaml.safe_load(init(log, spark, action=" Offer", reward="Bought ").config)["logs"]
    assert (logs["action"]["column"], logs["reward"]["column"]) == ("offer", "bought")
    with pytest.raises(ConfigError, match="both the action and its feedback"):
        init(log, spark, action="offer", loss=" offer")


@pytest.mark.slow
def test_only_the_user_can_confirm_that_a_logger_without_times_did_not_learn(spark):
    log = pd.DataFrame({"action": np.arange(200) % 2, "p": np.linspace(0.4, 0.6, 200), "reward": np.arange(200) % 3})
    result = init(log, spark)
    assert "\n  # fixed_logger: true\n" in result.config
    assert (load_config(yaml.safe_load(result.config)).logs.fixed_logger, result.open_keys) == (False, ())
    for shown in (log.assign(p=0.5), log.assign(time=np.arange(200))):
        assert "fixed_logger" not in init(shown, spark).config


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def confirmed(result, tmp_path):
    """Return a draft as a config, with its design confirmed."""
    path = tmp_path / "config.yaml"
    path.write_text(result.config.replace("# propensity:", "propensity:"), encoding="utf-8")
    return load_config(path, {"output": tmp_path / "out"})


@pytest.mark.parametrize(
    ("make", "stated", "roles", "shares", "features"),
    [
        (tables.mobile_game, "d7_retained", {"action": "version", "id": "playerid"}, ["1/2"] * 2, ["install_source"]),
        (tables.advertising, None, {"reward": "conversion"}, ["3/20", "17/20"], ["f0", "f1", "f2", "f3"]),
        (
            tables.grocery,
            "response_att",
            {"action": "group"},
            ["1/4", "3/4"],
            ["age", "response_sms", "response_viber_before"],
        ),
        (tables.public_service_ads, None, {"action": "test group", "id": "user id"}, ["9/10", "1/10"], ["day"]),
        (tables.landing_pages, None, {"unit": "user_id", "time": "timestamp"}, ["1/2"] * 2, ["country"]),
    ],
)
def test_an_experiment_needs_only_its_design_confirmed(rng, make, stated, roles, shares, features):
    log = make(rng)
    logs, text = draft(log, reward=stated)
    named = {key: value["column"] if key in ("action", "reward") else value for key, value in logs.items()}
    assert {key: named[key] for key in roles} == roles
    assert (list(logs["propensity"]["by_action"].values()), logs["features"]) == (shares, features)
    without_a_role = [name for name in log if name not in features and name not in named.values()]
    assert [name for name in without_a_role if f"Left out {name}: " not in text] == []


@pytest.mark.parametrize(
    ("name", "outcome", "are_flags", "expected"),
    [
        ("retention_1", "retention_7", True, True),
        ("revenue_30d", "Revenue7d", False, True),
        ("bought_web", "bought_store", True, True),
        ("revenue_last_30d", "revenue_30d", False, False),
        ("primary_04", "primary_06", True, False),
        ("is_member", "is_buyer", True, False),
    ],
)
def test_the_rewards_siblings_are_told_from_its_history(name, outcome, are_flags, expected):
    assert is_sibling(name, outcome, are_flags) == expected


def test_a_column_that_nearly_gives_the_reward_away_is_left_out(rng):
    log = tables.landing_pages(rng)
    log["k"] = np.where(log["converted"] ^ tables.coin(rng, 0.023, len(log)), "Y", "N")
    log["declined"] = (1 - log["converted"]) * tables.coin(rng, 0.2, len(log))
    _, text = draft(log)
    assert "Left out k: it nearly gives converted away" in text
    assert "Left out declined: it is tied to converted" in text


def test_years_with_another_split_are_strata_and_what_merely_drifts_stays_a_feature(rng):
    logs, text = draft(tables.survey_years(rng))
    treated = {year: shares["1"] for year, shares in logs["propensity"]["by_stratum"].items()}
    assert treated == {str(year): "2/3" if year in (2001, 2007) else "1/2" for year in range(2000, 2008)}
    assert (logs["action"]["column"], logs["reward"]["column"], logs["features"]) == ("w", "y", ["yr_of_poll", "age"])
    assert "in 2001, 2007, and otherwise" in text
    without_years = tables.survey_years(rng).drop(columns=["yr_of_poll", "id", "age"])
    assert draft(without_years, action="w")[0]["propensity"] == {"column": "e", "of_action": "1"}


def test_an_outcome_is_never_the_first_design_offered_as_a_stratum(rng):
    log = tables.landing_pages(rng)
    log["mood"] = np.where(tables.coin(rng, np.where(log["group"] == "control", 1 / 3, 2 / 3)), "glad", "sad")
    logs, text = draft(log)
    assert (logs["propensity"], logs["features"]) == (
        {"by_action": {"control": "1/2", "treatment": "1/2"}},
        ["country"],
    )
    assert "Left out mood: it differs between the actions" in text
    assert "differ by mood, but only if that was known before the draw" in text


@pytest.mark.parametrize("spelling", ["%Y-%m-%d %H:%M:%S", "%d/%m/%Y", "%Y%m%d"])
def test_a_changed_split_is_dated_and_only_a_steady_period_is_drafted(rng, spelling):
    log = tables.ramp(rng)
    logs, text = draft(
        log.assign(seen=pd.to_datetime(log["seen"]).dt.strftime(spelling)).rename(columns={"seen": "dt"})
    )
    assert "The shares changed on 2026-03-09" in text
    assert logs["propensity"] == {"by_action": {"control": "1/4", "new_page": "3/4"}}
    assert (str(logs["since"]), "until" in logs) == ("2026-03-09", False)


def test_the_days_after_a_full_rollout_are_not_the_ones_kept(rng):
    log = tables.ramp(rng)
    logs, _ = draft(log.assign(variant=log["variant"].where(log["seen"] < "2026-03-09", "new_page")))
    assert (logs["propensity"]["by_action"]["new_page"], str(logs["until"])) == ("1/4", "2026-03-09")


def test_a_models_score_is_not_taken_for_the_propensity(rng):
    scores = {"churn_probability": rng.beta(2, 8, 4000), "new_policy_prob": rng.beta(2, 8, 4000)}
    logs, _ = draft(tables.landing_pages(rng).assign(**scores))
    assert ("by_action" in logs["propensity"], logs["features"]) == (True, ["country", "churn_probability"])


@pytest.mark.parametrize(
    ("column", "value"),
    [("event", None), ("event", 0), ("version", None), ("version", "version"), ("reward", "?"), ("reward", 999)],
)
def test_one_bad_row_changes_no_guess_and_is_counted(rng, column, value):
    log = tables.mobile_game(rng)
    log["reward"] = log.pop("d7_retained") * 1
    log["event"] = log.pop("playerid").mask(log.index == 0, 0)
    clean, _ = draft(log)
    spoiled = log[column].astype(str) if isinstance(value, str) else log[column]
    logs, text = draft(log.assign(**{column: spoiled.mask(log.index == 700, value)}))
    assert logs == clean
    assert "quarantine: {max_share: 0.01}" in text


@pytest.mark.parametrize("is_reordered", [False, True])
def test_the_columns_that_score_writes_are_known_under_any_names(rng, is_reordered):
    is_held_out = tables.coin(rng, 0.1, 500)
    log = pd.DataFrame({"device": rng.choice(["phone", "desk"], 500), "banner": rng.choice(["a", "b"], 500), "q": 0.5})
    log = log.assign(by=np.where(is_held_out, "incumbent", "models:/shop/3"))
    log = log.assign(arm=np.where(is_held_out, "holdout", "champion"), click=rng.integers(0, 2, 500))
    if is_reordered:
        log = log.rename(columns={"banner": "item", "q": "propensity"}).sort_index(axis=1)
    logs, text = draft(log)
    decision = (logs["action"]["column"], logs["propensity"]["column"])
    assert decision == (("item", "propensity") if is_reordered else ("banner", "q"))
    assert (logs["logger"], logs["features"], "Left out arm: `score`" in text) == ("by", ["device"], True)


def test_a_lone_table_of_outcomes_names_the_key_for_its_features(rng):
    logs, text = draft(tables.retailer(rng)[0])
    assert (logs["action"]["column"], logs["reward"]["column"], logs["id"]) == ("treatment_flg", "target", "client_id")
    assert (logs["features"], "--context-table, to be joined by client_id" in text) == ([], True)


def test_tables_in_any_order_are_told_apart_and_joined_by_their_values(rng):
    log, clients, orders = tables.retailer(rng)
    log = log.drop(columns="target")
    found, others = sort_tables([given("o", orders), given("c", clients), given("log", log)], {}, None, None)
    assert [table.keys["path"] for table in (found, others["feedback_table"], others["context_table"])] == [
        "log",
        *"oc",
    ]
    logs, _ = draft(log, **{role: join_table(found.survey, table) for role, table in others.items()})
    assert logs["feedback_table"] == {"path": "o", "id": "buyer", "combine": "sum"}
    assert (logs["context_table"], logs["features"]) == ({"path": "c", "id": "client_id"}, ["age", "gender"])
    assert (logs["reward"]["missing"], logs["reward"]["range"]) == (0, [0, orders.groupby("buyer").revenue.sum().max()])
    with pytest.raises(ConfigError, match="c cannot be joined"):
        join_table(survey_of(log), given("c", clients.assign(client_id=tables.codes(rng, len(clients)))))


def test_a_history_of_contexts_is_joined_as_of_each_decision(rng):
    log = tables.landing_pages(rng)
    history = pd.DataFrame({"id": np.arange(4000).repeat(2), "valid_from": ["2026-01-01", "2026-03-08"] * 4000})
    history["plan"] = rng.choice(["free", "paid"], 8000)
    logs, _ = draft(log, context_table=join_table(survey_of(log), given("h", history)))
    assert logs["context_table"] == {"path": "h", "id": "id", "log_id": "user_id", "time": "valid_from"}
    assert logs["features"] == ["country", "plan"]


def test_names_are_quoted_only_where_yaml_would_misread_them():
    odd = ["No", "007", "1e3", "a: b", "a, b", "#x", "x\ny", "", " x", "null", "*", "2026-03-02", "\u2028", "\x00'\""]
    assert yaml.safe_load(str(ConfigLine("features", odd, "a\nguess"))) == {"features": odd}
    assert yaml.safe_load(str(ConfigLine("k", dict.fromkeys(odd, 1), is_open=True))[2:]) == {"k": dict.fromkeys(odd, 1)}
    assert (
        str(ConfigLine("features", ["age", "Past Spend", "größe"])) == "features:\n  - age\n  - Past Spend\n  - größe"
    )


@pytest.mark.slow
@pytest.mark.usefixtures("interpreted_sql")
@pytest.mark.parametrize("name", ["log.jsonl", "log.csv"])
def test_objects_and_free_text_are_features_but_not_what_describes_the_action(spark, tmp_path, rng, name):
    log = tables.bandit(rng)
    if name == "log.csv":
        log.assign(profile=log["profile"].map(json.dumps), offer=log["offer"].map(json.dumps)).to_csv(tmp_path / name)
    else:
        log.to_json(tmp_path / name, orient="records", lines=True)
    result = init(tmp_path / name, spark)
    logs = confirmed(result, tmp_path).logs
    assert (logs.unit, logs.logger, logs.time) == ("who", "build", "timestamp")
    assert logs.features == ("searched", "profile.age", "profile.spend")
    for reason in ("offer.price: it follows from the action", "gap: it follows from the propensity"):
        assert f"Left out {reason}" in result.config


@pytest.mark.slow
@pytest.mark.usefixtures("interpreted_sql")
def test_a_spreadsheet_and_its_customers_go_from_a_draft_to_a_valid_log(spark, tmp_path, rng):
    log = pd.DataFrame({"Customer ID": np.arange(600) + 5000, "Offer": rng.choice(["0%", "12.5%"], 600)})
    log["Converted"] = rng.choice(["Yes", "No"], 600, p=[0.2, 0.8])
    customers = log[["Customer ID"]].assign(**{"Past Spend": [f"{spent:,.2f}" for spent in rng.uniform(1, 2000, 600)]})
    customers["Open Rate"] = [f"{rate}%" for rate in rng.integers(0, 100, 600)]
    log.to_csv(tmp_path / "log.csv", index=False)
    customers.to_csv(tmp_path / "customers.csv", index=False)
    result = init([tmp_path / "customers.csv", tmp_path / "log.csv"], spark)
    (unconfirmed := tmp_path / "draft.yaml").write_text(result.config, encoding="utf-8")
    with pytest.raises(ConfigError, match="under CHOOSE"):
        load_config(unconfirmed)
    config = confirmed(result, tmp_path)
    assert (config.logs.id, config.logs.features) == ("Customer ID", ("Past Spend", "Open Rate"))
    assert (config.logs.propensity.by_action, config.logs.reward.column) == ({"0%": 0.5, "12.5%": 0.5}, "Converted")
    checked = validate(config, spark)
    assert (checked.rows, checked.findings) == (600, ())


@pytest.mark.slow
@pytest.mark.usefixtures("interpreted_sql")
def test_a_sample_decides_the_roles_and_all_rows_the_range_and_the_shares(spark, tmp_path, rng, monkeypatch):
    monkeypatch.setattr(survey, "MOST_ROWS", 2000)
    log = pd.DataFrame({"visitor": np.arange(40_000) // 2, "treated": rng.permutation(40_000) < 18_000})
    log["revenue"] = np.where(log.index == 123, "1,250.50", rng.integers(0, 90, 40_000))
    log.sort_values("treated").to_csv(tmp_path / "log.csv", index=False)
    logs = confirmed(init(tmp_path / "log.csv", spark), tmp_path).logs
    assert (logs.id, logs.unit, logs.reward.range) == (None, "visitor", (0, 1260))
    assert logs.propensity.by_action == {"false": 0.55, "true": 0.45}
