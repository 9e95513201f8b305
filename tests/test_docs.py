"""The docs say what the code does: their numbers, their examples, their links and the generated page."""

import inspect
import re
from collections import Counter
from importlib import import_module
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
import yaml

import crm_spark
from crm_spark import load_config
from crm_spark.config import Config
from crm_spark.config.gate import Gate
from crm_spark.config.schema import Split
from crm_spark.config.section import Section
from crm_spark.estimation.decision import judge
from crm_spark.estimation.in_memory import compute_statistics
from crm_spark.estimation.plan import Plan
from crm_spark.estimation.rows import Rows
from crm_spark.estimation.rules import Evidence
from crm_spark.logs.freezes import EARLIER_SHARES
from scripts import api_reference

ROOT = Path(__file__).parent.parent
PAGES = ["README.md", *sorted(path.relative_to(ROOT).as_posix() for path in (ROOT / "docs").rglob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def example():
    """Return the columns of the concepts page's table: rows, clicks, propensity, new probability and weight."""
    lines = re.findall(r"^\| (?:new|returning) \| \w+ \|(.*)\|$", read("docs/concepts.md"), re.MULTILINE)
    return np.array([line.split("|") for line in lines], dtype=float).T


def judged(times):
    """Return the gate's judgement of the concepts page's log, repeated that many times."""
    rows, clicks, propensity, probability, _ = example()
    ratio = np.repeat(probability / propensity, rows.astype(int))
    reward = np.concatenate([np.arange(count) < clicked for count, clicked in zip(rows, clicks, strict=True)])
    statistics = compute_statistics(Plan(), Rows(np.tile(ratio, times), (np.tile(reward * 1.0, times),)))
    return judge(Evidence(plan=Plan(), settings=Gate(), statistics=statistics))


def test_the_worked_example_has_the_products_estimates():
    page = read("docs/concepts.md")
    policy = judged(1).policy
    rows, clicks, propensity, probability, weight = example()
    assert weight == pytest.approx(probability / propensity)

    def total(counts, power=""):
        return " + ".join(f"{count:g} × {w:g}{power}" for count, w in zip(counts, weight, strict=True))

    for line in (
        f"{policy.rows} rows and {clicks.sum():g} clicks, so the logger earns **{policy.logged.value:g}**",
        f"IPS = ({total(clicks)}) / {policy.rows} = {policy.ips.value:g}\n",
        f"S = ({total(rows)}) / {policy.rows} = {policy.normaliser.value:g}\n",
        f"ESS = {rows @ weight:g}² / ({total(rows, '²')}) = {policy.ess:.0f}\n",
        f"lift = {policy.ips.value:g} − {policy.logged.value:g} = {policy.lift.ips.value:g}\n",
    ):
        assert line in page


@pytest.mark.parametrize(("times", "verdict"), [(1, "inconclusive"), (10, "promote")])
def test_the_worked_example_has_the_products_bounds_and_verdicts(times, verdict):
    judgement = judged(times)
    policy = judgement.policy
    row = f"| {policy.rows:,} | {policy.lift.value:g} | {policy.ess:.0f} | {policy.lift.lower:.3f} | {verdict} |"
    assert judgement.verdict == verdict
    assert row.replace("-", "−") in read("docs/concepts.md")


def test_the_worked_example_has_the_products_defaults():
    page = " ".join(read("docs/concepts.md").split())
    split = Split()
    gate = Gate()
    for fold, share in (("train", 1 - split.select - split.gate), ("select", split.select), ("gate", split.gate)):
        assert f"| {fold} | {share:.0%} |" in page
    assert f"about {1 - EARLIER_SHARES[0]:.0%} of the rows judge it" in page
    assert f"with {gate.confidence:.0%}" in page
    assert f"above {gate.min_lift:g} and the ESS is at least {gate.min_ess:g}." in page


def test_the_api_reference_is_not_stale():
    assert read("docs/reference/api.md") == api_reference.render(), "Run `make docs`."


def test_the_api_reference_has_every_public_name_and_every_field_of_a_result():
    page = read("docs/reference/api.md")
    assert [name for name in crm_spark.__all__ if f"### crm_spark.{name}\n" not in page] == []
    for module, types in re.findall(r"^### (\S+)\n\n(#### .*?)(?=^### |\Z)", page, re.MULTILINE | re.DOTALL):
        for entry in types.split("#### ")[1:]:
            result_type = getattr(import_module(module), entry.split()[0])
            if isinstance(result_type, type):
                own_fields = set(result_type.model_fields) & set(inspect.get_annotations(result_type))
                assert [field for field in own_fields if f"`{field}`" not in entry] == []


def anchors(text):
    """Return the anchors that GitHub makes from the headings, numbering those that repeat."""
    seen = Counter()
    names = set()
    for heading in re.findall(r"^#+ (.+)$", FENCED.sub("", text), re.MULTILINE):
        slug = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        names.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
        seen[slug] += 1
    return names


def links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", FENCED.sub("", read(page))) if ":" not in link]


@pytest.mark.parametrize("page", PAGES)
def test_every_relative_link_and_anchor_resolves(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = (ROOT / page).parent / path if path else ROOT / page
        return target.exists() and (not anchor or anchor in anchors(read(target)))

    assert [link for link in links(page) if not resolves(link)] == []


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) <= set(links("README.md"))


@pytest.mark.parametrize("page", [page for page in PAGES if "```yaml" in read(page)])
def test_every_yaml_example_is_part_of_a_valid_config(page):
    for example in (yaml.safe_load(text) for language, text in FENCED.findall(read(page)) if language == "yaml"):
        roles = {"action": "a", "propensity": "p", "reward": "r"}
        if {"format", "propensity"} & set(example.get("logs", {})):
            roles = {}
        load_config({"name": "docs", "output": "out", "logs": roles}, example)


def keys_under(annotation):
    """Return the config keys that a type holds, at any depth."""
    if not get_args(annotation) and isinstance(annotation, type) and issubclass(annotation, Section):
        fields = annotation.model_fields
        return set(fields).union(*(keys_under(field.annotation) for field in fields.values()))
    return set().union(*map(keys_under, get_args(annotation)))


def test_the_config_reference_names_every_key():
    code = re.findall(r"`([^`]+)`", FENCED.sub("", read("docs/reference/config.md")))
    assert keys_under(Config) - set(re.findall(r"\w+", " ".join(code))) == set()


def test_the_architecture_page_names_only_paths_that_exist():
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", read("docs/architecture.md"))
    assert [path for path in paths if not ((ROOT / path).exists() or (ROOT / "crm_spark" / path).exists())] == []
