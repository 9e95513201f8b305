"""The docs say what the code does: their numbers, their examples, their links and the generated page."""

import re
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
import yaml

from crm_spark import load_config
from crm_spark.config import Config
from crm_spark.config.gate import Gate
from crm_spark.config.schema import Split
from crm_spark.config.section import Section
from crm_spark.estimation.decision import judge
from crm_spark.estimation.in_memory import statistics_of
from crm_spark.estimation.plan import Plan
from crm_spark.estimation.rows import Rows
from crm_spark.estimation.rules import Evidence
from scripts import api_reference

ROOT = Path(__file__).parent.parent
PAGES = ["README.md", *sorted(path.relative_to(ROOT).as_posix() for path in (ROOT / "docs").rglob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def example():
    """The concepts page's table, by column: rows, clicks, propensity, the new policy's probability, and weight."""
    lines = re.findall(r"^\| (?:new|returning) \| \w+ \|(.*)\|$", read("docs/concepts.md"), re.MULTILINE)
    return np.array([line.split("|") for line in lines], dtype=float).T


def judged(times):
    rows, clicks, propensity, probability, _ = example()
    ratio = np.repeat(probability / propensity, rows.astype(int))
    reward = np.concatenate([np.arange(count) < clicked for count, clicked in zip(rows, clicks, strict=True)])
    statistics = statistics_of(Plan(), Rows(np.tile(ratio, times), (np.tile(reward * 1.0, times),)))
    return judge(Evidence(plan=Plan(), settings=Gate(), statistics=statistics))


def test_the_worked_example_has_the_products_estimates():
    page, found = read("docs/concepts.md"), judged(1).policy
    rows, clicks, propensity, probability, weight = example()
    assert weight == pytest.approx(probability / propensity)

    def total(counts, power=""):
        return " + ".join(f"{count:g} × {w:g}{power}" for count, w in zip(counts, weight, strict=True))

    for line in (
        f"{found.rows} rows and {clicks.sum():g} clicks, so the logger earns **{found.logged.value:g}**",
        f"IPS = ({total(clicks)}) / {found.rows} = {found.ips.value:g}\n",
        f"S = ({total(rows)}) / {found.rows} = {found.normaliser.value:g}\n",
        f"ESS = {rows @ weight:g}² / ({total(rows, '²')}) = {found.ess:.0f}\n",
        f"lift = {found.ips.value:g} − {found.logged.value:g} = {found.lift.value:g}\n",
    ):
        assert line in page


@pytest.mark.parametrize(("times", "verdict"), [(1, "inconclusive"), (10, "promote")])
def test_the_worked_example_has_the_products_bounds_and_verdicts(times, verdict):
    judgement = judged(times)
    found = judgement.policy
    row = f"| {found.rows:,} | {found.lift.value:g} | {found.ess:.0f} | {found.lift.lower:.3f} | {verdict} |"
    assert judgement.verdict == verdict
    assert row.replace("-", "−") in read("docs/concepts.md")


def test_the_worked_example_has_the_products_defaults():
    page, split, gate = read("docs/concepts.md"), Split(), Gate()
    for fold, share in (("train", 1 - split.select - split.gate), ("select", split.select), ("gate", split.gate)):
        assert f"| {fold} | {share:.0%} |" in page
    assert f"a log of about {round(1000 / split.gate, -2):,.0f}." in page
    assert f"with {gate.confidence:.0%}" in page
    assert f"above {gate.min_lift:g} and the ESS is at least {gate.min_ess:g}." in page


def test_the_api_reference_is_not_stale():
    assert read("docs/reference/api.md") == api_reference.render(), "Run `make docs`."


def anchors(text):
    """As GitHub makes them from the headings, numbering those that repeat."""
    headings = re.findall(r"^#+ (.+)$", FENCED.sub("", text), re.MULTILINE)
    slugs = [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {f"{slug}-{count}" if (count := slugs[:index].count(slug)) else slug for index, slug in enumerate(slugs)}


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
        roles = (
            {}
            if {"format", "propensity"} & set(example.get("logs", {}))
            else {"action": "a", "propensity": "p", "reward": "r"}
        )
        load_config({"name": "docs", "output": "out", "logs": roles}, example)


def keys_under(annotation):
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
