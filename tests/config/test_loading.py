import pytest

from crm_spark import ConfigError, load_config
from crm_spark.io.credentials import redacted, without_credentials

YAML = """\
name: shop
output: out
logs:
  path: logs.csv
  action: item
  propensity: {column: p}
  reward: click
"""


@pytest.fixture
def base(tmp_path):
    (tmp_path / "base.yaml").write_text(YAML)
    return tmp_path / "base.yaml"


def test_later_layers_and_overrides_win_key_by_key(base):
    layer = {"train": {"epochs": 3, "batch_size": 8}}
    config = load_config(
        base, layer, overrides=["train.epochs=5", "logs.reward.range=[0, 9]", "train.learning_rate=1e-3"]
    )
    assert (config.train.epochs, config.train.batch_size, config.train.learning_rate) == (5, 8, 0.001)
    assert (config.logs.reward.column, config.logs.reward.range) == ("click", (0, 9))
    assert load_config(config) == config


def test_spark_settings_keep_their_dots_in_an_override(base):
    config = load_config(base, overrides=["spark.driver.memory=8g"])
    assert config.spark == {"spark.driver.memory": "8g"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_is_the_same(base, tmp_path, encoding):
    (tmp_path / "windows.yaml").write_text(YAML, encoding=encoding, newline="\r\n")
    assert load_config(tmp_path / "windows.yaml") == load_config(base)


def test_problems_are_reported_together(base):
    with pytest.raises(ConfigError) as raised:
        load_config(base, {"train": {"epoch": 3, "workers": 0}, "evaluate": {"policies": {"a": {"colum": "x"}}}})
    for expected in ("train.epoch: unknown key. Did you mean epochs?", "train.workers", "Did you mean column?"):
        assert expected in str(raised.value)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("logs.loss=cost", "set one of reward, loss"),
        ("logs.table=t", "set one of path, table"),
        ("logs.reward.range=[1, 0]", "lowest first"),
        ("logs.features=[Click]", "not known before the decision"),
        ("logs.unit=item", "not known before the decision"),
        ("logs.action.kind=candidates", "needs `candidates`"),
        ("split.by=time", "needs `logs.time`"),
        ("split.gate=0.9", "add up to less than 1"),
        ("gate.confidence=95", "less than 1"),
        ("train.translations=[.nan]", "finite"),
        ("evaluate.champion=old", "must name one of"),
        ("name=a/b", "cannot hold"),
        ("epochs", "key=value"),
    ],
)
def test_a_mistake_is_named(base, override, message):
    with pytest.raises(ConfigError, match=message):
        load_config(base, overrides=[override])


@pytest.mark.parametrize(
    ("text", "message"), [(YAML + "logs: {}\n", "'logs' is set twice"), ("", "key: value"), ("a:\n\tb: 1", "spaces")]
)
def test_a_broken_file_is_named(tmp_path, text, message):
    (tmp_path / "broken.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        load_config(tmp_path / "broken.yaml")


def test_credentials_are_removed():
    assert without_credentials("at postgresql://me:p@ss@db/runs failed") == "at postgresql://db/runs failed"
    assert "abc" not in without_credentials("https://store/logs?sig=abc&x=1")
    assert without_credentials("abfss://container@account/day=1") == "abfss://container@account/day=1"
    assert redacted({"logs": {"options": {"key": "abc"}}}) == {"logs": {"options": {"key": "(hidden)"}}}


def test_columns_that_make_the_same_segments_are_listed_once():
    roles = {"name": "n", "output": "o", "logs": {"action": "a", "propensity": "p", "reward": "r"}}
    config = load_config(roles, {"evaluate": {"segments": ["bit", ["bit", "bit"], ["a", "b"], ["b", "a", "b"]]}})
    assert config.segments == config.evaluate.segments == (("bit",), ("a", "b"))
