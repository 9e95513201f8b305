"""A name in the config means the text that was typed, and a number what a person reads."""

from datetime import datetime, timezone
from operator import attrgetter

import pytest

from crm_spark import ConfigError, load_config

YAML = """\
name: shop
output: out
logs:
  path: logs.csv
  time: day
  action: item
  propensity: {uniform: 2}
  reward: click
"""
SURPRISES = ["No", "on", "YES", "True", "null", "010", "1.10", "1e3", "1.0e+3", "0x1F", "1_000", "2026-03-14", "12:30"]


@pytest.fixture
def load(tmp_path):
    def load(text=YAML, *overrides):
        (tmp_path / "config.yaml").write_text(text, encoding="utf-8")
        return load_config(tmp_path / "config.yaml", overrides=overrides)

    return load


@pytest.mark.parametrize("name", SURPRISES)
def test_a_name_is_the_text_that_was_typed(load, name):
    text = YAML.replace("{uniform: 2}", f"{{by_action: {{{name}: 1/2, b: 1/2}}}}") + f"  features: [{name}]\n"
    config = load(text + f"gate:\n  protected:\n  - {{column: {name}, values: [{name}], margin: 0}}\n")
    assert list(config.logs.propensity.by_action) == [name, "b"]
    assert config.logs.features == config.gate.protected[0].values == (name,)
    assert type(config.gate.protected[0].column) is str
    assert load(YAML.replace("item", name)).logs.action.column == name

    config = load(YAML, f"logs.reward.column={name}", f"gate.incumbent.uniform=[{name}, b]", f"name={name[:2]}")
    assert (config.logs.reward.column, list(config.gate.incumbent.shares), config.name) == (name, [name, "b"], name[:2])


def test_null_unsets_an_optional_key_and_yes_sets_a_switch(load):
    config = load(
        YAML + "  id: No\n  unit: null\n  options: {header: yes, nullValue: NULL}\ngate:\n",
        "logs.time=~",
        "train.refit=off",
        "online.logs={id: 010, allow_missing: yes}",
    )
    assert (config.logs.id, config.logs.unit, config.logs.time, config.train.refit) == ("No", None, None, False)
    assert config.logs.options == {"header": True, "nullValue": "NULL"}
    assert config.online.logs == {"id": "010", "allow_missing": True}


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("gate.confidence", "95%", 0.95),
        ("policy.exploration", "5 %", 0.05),
        ("policy.exploration", "auto", "auto"),
        ("train.epochs", "1,500", 1500),
        ("train.epochs", "010", 10),
        ("train.epochs", "1e3", 1000),
        ("train.epochs", "1_000", 1000),
        ("gate.min_ess", "1,000", 1000),
        ("gate.min_lift", "0,5", 0.5),
        ("gate.min_lift", "\u22120.5", -0.5),
        ("gate.min_lift", "1.234", 1.234),
        ("costs.by_action", "{a: $0.15, b: 2 €, c: '$1,500'}", {"a": 0.15, "b": 2, "c": 1500}),
        ("logs.reward.range", "[0, 1,000]", (0, 1000)),
        ("logs.reward.range", "[0,100]", (0, 100)),
        ("logs.reward.range", "[$0, $1,250.50]", (0, 1250.5)),
        ("policy.hidden", "[64,128,256]", (64, 128, 256)),
        ("logs.since", "14 Mar 2026", datetime(2026, 3, 14, tzinfo=timezone.utc)),
        ("logs.since", "2026-03-14 09:30:00 +1", datetime(2026, 3, 14, 8, 30, tzinfo=timezone.utc)),
    ],
)
def test_a_number_is_what_a_person_reads(load, key, text, value):
    assert attrgetter(key)(load(YAML, f"{key}={text}")) == value


def test_a_mapping_from_python_may_hold_written_numbers(load):
    shares = {"logs": {"propensity": {"uniform": None, "by_action": {"10%": "25%", "20%": "3/4"}}}}
    assert load_config(load(), shares).logs.propensity.by_action == {"10%": 0.25, "20%": 0.75}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("gate.min_lift=5%", "gate.min_lift: 5% may be a share of today's mean, or percentage points"),
        ("gate.min_ess=1,500", "may be 1500 or 1.500"),
        ("costs.by_action={a: 1,000, b: 0}", "a comma separates"),
        ("costs.by_action={a: 1, a: 2}", "'a' is set twice|not valid YAML"),
        ("train.epochs=12:30", "train.epochs.*12:30"),
        ("logs.since=03/04/2026", "write a day as"),
        ("logs.since=2026-02-30", "write a day as"),
    ],
)
def test_a_value_with_two_meanings_or_none_is_named(load, override, message):
    with pytest.raises(ConfigError, match=message):
        load(YAML, override)


@pytest.mark.parametrize(
    "text",
    [
        YAML.replace(": ", ":\u00a0").replace("{uniform:\u00a0", "{uniform: ").replace("  ", "\u00a0\u00a0"),
        YAML.replace("name: shop", "name:\tshop\t# ours").replace("click", "click\t"),
        YAML.replace("item", "\u201citem\u201d").replace("click", "\u2018click\u2019"),
    ],
    ids=["no-break spaces", "tabs", "curly quotes"],
)
def test_a_config_pasted_from_a_page_is_the_same(load, text):
    assert load(text) == load()
