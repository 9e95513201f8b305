"""Walks every key of the config. A stage is given its settings and nothing else, so equal settings mean equal work."""

from typing import get_args

import pytest
import yaml
from pydantic import BaseModel

from crm_spark import Config, load_config
from crm_spark.config.costs import Costs
from crm_spark.config.loading import redacted_yaml
from crm_spark.config.stages import GateSettings, ReadSettings, ScanSettings, SweepSettings
from crm_spark.config.targets import Target

FULL = {
    "name": "shop",
    "output": "out",
    "logs": {
        "path": "logs.csv",
        "options": {"sep": ";", "nullValue": "n/a", "password": "hunter2"},
        "id": "id",
        "time": "at",
        "since": "2026-01-01",
        "features": ["age"],
        "action": {"column": "item", "kind": "candidates", "items": {"path": "items.csv", "id": "sku"}},
        "propensity": "p",
        "reward": "click",
        "maturity": "1d",
        "feedback_table": {"path": "clicks", "id": "id"},
        "context_table": {"path": "clients", "id": "client"},
        "quarantine": {"max_share": 0.1},
    },
    "gate": {
        "guardrails": [{"column": "spam", "kind": "loss", "margin": 0}],
        "protected": [{"column": "sex", "margin": 0}],
    },
    "evaluate": {
        "policies": {"mine": {"column": "q"}},
        "partitions": "day",
        "fold": "gate",
        "reward_model": {"fit": True},
    },
    "online": {},
    "spark": {"spark.hadoop.secret": "hunter2"},
}
SOURCE = ("path", "table", "format", "options", "decimal")
# These choose rows. Training and the gate know the rows by their fingerprint.
WHICH_ROWS = (
    *(f"{place}.{key}" for place in ("logs", "logs.action.items") for key in SOURCE),
    *(
        f"logs.{key}"
        for key in ("where", "since", "until", "maturity", "quarantine", "feedback_table", "context_table")
    ),
)
ELSEWHERE = (
    "output",
    "mlflow",
    "spark",
    "online.logs",
    "online.arm",
    "online.model",
    "advance",
    "score",
    "train.retries",
    "train.allow_unencrypted",
)
UNREAD = {
    "train": (*ELSEWHERE, *WHICH_ROWS, "gate", "evaluate", "online", "logs.fixed_logger"),
    # It is given the model, whose training fixed the split.
    "gate": (
        *ELSEWHERE, *WHICH_ROWS, "name", "seed", "split", "policy", "train", "gate.model", "evaluate.policies",
        "evaluate.champion", "evaluate.reward_model", "evaluate.fold", "evaluate.partitions", "evaluate.action_groups",
    ),
    # The gate's rules are applied to the statistics afterwards.
    "evaluate": (
        *ELSEWHERE, "name", "gate.guardrails.margin", "gate.guardrails.bound", "gate.protected.values",
        "gate.protected.margin", "gate.confidence", "gate.min_lift", "gate.min_ess", "gate.normaliser_tolerance",
        "gate.normaliser_stderrs", "gate.model", "gate.power", "gate.detectable_lift", "gate.bound", "gate.held_out",
        "online",
    ),
}  # fmt: skip
KEYS = {
    "train": lambda config: SweepSettings.of(config).key(),
    "gate": lambda config: GateSettings.of(config).key(),
    "evaluate": lambda config: ScanSettings.of(config).key(config.narrowed_to(ReadSettings).key()),
}


def full():
    """With keys that no one valid config has together."""
    config = load_config(FULL)
    gate = config.gate.model_copy(update={"incumbent": Target(constant="hat")})
    return config.model_copy(update={"costs": Costs(by_action={"hat": 1}), "gate": gate})


def section_in(annotation):
    if isinstance(annotation, type) and not get_args(annotation) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(section_in, get_args(annotation))), None)


def changes(value, path=""):
    """For every key under this one, its path and this value with only that key changed."""
    if isinstance(value, BaseModel):
        for name in type(value).model_fields:
            for key, changed in changes(getattr(value, name), f"{path}.{name}".lstrip(".")):
                yield key, value.model_copy(update={name: changed})
    elif isinstance(value, tuple) and value and isinstance(value[0], BaseModel):
        yield from ((key, (changed,)) for key, changed in changes(value[0], path))
    elif isinstance(value, dict) and isinstance(first := next(iter(value.values()), None), BaseModel):
        yield from ((key, dict.fromkeys(value, changed)) for key, changed in changes(first, path))
    elif isinstance(value, tuple):
        yield path, (*value, ("x",) if path == "evaluate.segments" else "x")
    else:
        yield path, not value if isinstance(value, bool) else "fixed" if path == "logs.action.kind" else "x"


def schema_keys(section, path=""):
    for name, field in section.model_fields.items():
        yield f"{path}{name}"
        yield from schema_keys(inner, f"{path}{name}.") if (inner := section_in(field.annotation)) else ()


def is_under(key, prefixes):
    return any(key == prefix or key.startswith(f"{prefix}.") for prefix in prefixes)


# Each needs a whole section or a file, so the tests below change them.
BY_HAND = ("policy.module", "logs.loss")
CHANGES = {key: config for key, config in changes(full()) if key not in BY_HAND}


def test_the_walk_reaches_every_key():
    missed = {
        key for key in schema_keys(Config) if not any(is_under(one, [key]) or is_under(key, [one]) for one in CHANGES)
    }
    assert {key for key in missed if not is_under(key, BY_HAND)} == set()


@pytest.mark.filterwarnings("ignore:Pydantic serializer")
@pytest.mark.parametrize("stage", KEYS)
def test_a_key_changes_with_all_that_its_stage_reads_and_with_nothing_else(stage):
    before, wrong = KEYS[stage](full()), []
    for key, config in CHANGES.items():
        if stage == "evaluate" and key.endswith(("expected", "reward_model.column")):
            continue  # refused on their own
        if (KEYS[stage](config) == before) != is_under(key, UNREAD[stage]):
            wrong.append(key)
    assert wrong == []


def test_the_training_key_sees_the_feedbacks_sense_a_modules_source_and_whether_hidden_was_set(tmp_path):
    def key(*layers):
        return KEYS["train"](load_config(FULL, {"logs": {"action": {"kind": "fixed", "items": None}}}, *layers))

    module = {"policy": {"module": {"file": str(tmp_path / "net.py"), "name": "Net"}}}
    keys = [key(), key({"logs": {"reward": None, "loss": "click"}}), key({"policy": {"hidden": [256, 256]}})]
    for source in ("a = 1", "a = 2"):
        (tmp_path / "net.py").write_text(source)
        keys.append(key(module))
    assert len(set(keys)) == 5


@pytest.mark.parametrize("policy", [{}, {"hidden": [256, 256]}])
def test_the_logged_config_trains_the_same_model_from_the_same_rows_and_holds_no_secret(policy):
    config = load_config(FULL, {"policy": policy})
    logged = load_config(yaml.safe_load(redacted_yaml(config)))
    assert "hunter2" not in redacted_yaml(config)
    assert (KEYS["train"](logged), KEYS["gate"](logged)) == (KEYS["train"](config), KEYS["gate"](config))
    assert (logged.logs.options, logged.logs.since, logged.spark) == (
        {"sep": ";", "nullValue": "n/a"},
        config.logs.since,
        {},
    )
