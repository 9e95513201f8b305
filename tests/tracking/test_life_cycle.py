"""Random sequences of the commands, on a real store, against a small state machine of the registry."""

import random
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pytest

from crm_spark import ConfigError, CrmSparkError, gate, load_config, promote, readout, rollback, train
from tests import worlds

pytestmark = pytest.mark.slow


@dataclass
class Version:
    verdict: str = "not_gated"
    against: int | None = None  # the champion of its latest decision
    rules: str | None = None  # under which that was made
    online: tuple | None = None  # the champion of its latest readout, and that verdict
    previous: int | None = None
    rolled_back: bool = False


@dataclass
class Machine:
    versions: dict = field(default_factory=dict)
    challenger: int | None = None
    champion: int | None = None

    def train(self):
        self.versions[len(self.versions) + 1] = Version()

    def gate(self, number, rules, verdict):
        version, reigns = self.versions[number], number == self.champion
        if not (reigns and version.rules == rules):  # else its decision stands
            version.verdict, version.rules, version.against = verdict, rules, None if reigns else self.champion
        if version.verdict != "promote":
            self.challenger = None if self.challenger == number else self.challenger
        elif not (reigns or version.rolled_back):
            self.challenger = number

    def readout(self, verdict):
        if self.challenger not in (None, self.champion):
            self.versions[self.challenger].online = self.champion, verdict

    def promote(self, number, force):
        version = self.versions[number]
        has_passed = (version.verdict, version.against, version.rolled_back) == ("promote", self.champion, False)
        is_due = has_passed and number == self.challenger and version.online == (self.champion, "go")
        if number != self.champion and (force or is_due):
            version.previous, version.rolled_back, self.champion = self.champion, False, number

    def rollback(self, force):
        if self.champion is None:
            return
        version = self.versions[self.champion]
        previous = self.versions.get(version.previous)
        if force or (previous and not previous.rolled_back):
            self.challenger = None if self.challenger == self.champion else self.challenger
            version.rolled_back, self.champion = True, version.previous
            if previous:
                previous.rolled_back = False


# Every version here is far better than the logger and about as good as the others, so the rules fix the verdict.
RULES = {
    "promote": {"gate": {"min_lift": -0.5}},
    "inconclusive": {"gate": {"min_lift": -0.5, "min_ess": 1e6}},
    "reject": {"gate": {"min_lift": 0.9}},
    "invalid": {"logs": {"reward": {"range": [0, 0.5]}}},
}


@pytest.mark.parametrize("seed", [0, 1])
def test_the_registry_follows_the_state_machine(spark, configure, client, tmp_path, seed):
    rng, machine = random.Random(seed), Machine()
    config = configure(
        worlds.bits(2000),
        {"train": {"objectives": "reward_model", "epochs": 3}, "online": {"model": None}},
        id="id",
        features="bit",
    )

    def read_out(verdict):
        log = pd.DataFrame(worlds.bits(600)).assign(arm=["challenger", "control"] * 300)
        log.assign(click=np.where(log["arm"] == "challenger", verdict == "go", verdict != "go") * 1).to_parquet(
            tmp_path / "test.parquet"
        )
        assert (
            readout(load_config(config, {"online": {"logs": {"path": tmp_path / "test.parquet"}}}), spark).verdict
            == verdict
        )

    def step():
        number, force = rng.randint(1, max(1, len(machine.versions))), rng.random() < 0.3
        choice = rng.choices(
            ["train", "gate", "readout", "promote", "rollback"], [len(machine.versions) < 3, 3, 2, 4, 2]
        )[0]
        if choice == "train" or not machine.versions:
            machine.train()
            train(load_config(config, {"seed": len(machine.versions)}), spark)
        elif choice == "gate":
            rules = rng.choice(["promote", "promote", "promote", *RULES])
            machine.gate(number, rules, "reject" if rules == "invalid" else rules)
            gate(load_config(config, RULES[rules], {"gate": {"model": f"models:/{config.name}/{number}"}}), spark)
        elif choice == "readout":
            machine.readout(verdict := rng.choice(["go", "go", "stop"]))
            read_out(verdict)
        elif choice == "promote":
            machine.promote(number := number if force else machine.challenger or number, force)
            promote(config, version=number, force=force, reason="A test.")
        else:
            machine.rollback(force)
            rollback(config, force=force, reason="A test.")

    for _ in range(30):
        try:
            step()
        except CrmSparkError as error:  # a refusal changes nothing, which the machine has foreseen
            assert "Traceback" not in str(error)
        aliases = {alias: int(number) for alias, number in client.get_registered_model(config.name).aliases.items()}
        assert (aliases.get("challenger"), aliases.get("champion")) == (machine.challenger, machine.champion)
        tags = {number: client.get_model_version(config.name, number).tags for number in machine.versions}
        assert {number: (one["verdict"], "rolled_back" in one) for number, one in tags.items()} == {
            number: (one.verdict, one.rolled_back) for number, one in machine.versions.items()
        }


def test_a_model_that_is_not_ours_cannot_be_forced_in(configure, client, tmp_path):
    config = configure("log.parquet")
    (tmp_path / "MLmodel").write_text("flavors: {}")
    client.create_registered_model(config.name)
    client.create_model_version(config.name, str(tmp_path))
    with pytest.raises(ConfigError, match="not trained by crm_spark"):
        promote(config, version=1, force=True, reason="A test.")
    assert client.get_registered_model(config.name).aliases == {}
