import numpy as np
import pyarrow as pa
import pytest
from pytest import approx

from crm_spark.commands.demo import campaign
from crm_spark.learning.explanation import explain
from crm_spark.policy.encoding.features import as_lists
from crm_spark.policy.spec import Feature
from crm_spark.report.tables import rules_table

PEOPLE = campaign.draw_customers(6000, np.random.default_rng(0))


def explained(choose, people=PEOPLE, texts=()):
    def decide(columns, rows):
        offered = as_lists(np.full(rows, 3), pa.array(campaign.OFFERS * rows))
        return offered, 0.99 * np.eye(3)[choose(pa.table(columns).to_pandas())] + 0.01 / 3

    columns = {name: pa.array(people[name].tolist(), from_pandas=True) for name in people}
    return explain(decide, columns, np.ones(len(people)), list(people), is_one_id=True, texts=texts)


def test_a_planted_policy_of_depth_two_is_recovered_and_its_columns_come_first():
    found = explained(lambda people: campaign.buying_rates(people).argmax(1))
    assert {rule.action: rule.when for rule in found.rules} == {
        "Discount": "months_since_order > 6.5",
        "Newsletter": "months_since_order <= 6.5 AND channel = 'web'",
        "No email": "months_since_order <= 6.5 AND channel <> 'web'",
    }
    assert (found.fidelity, sum(rule.share for rule in found.rules)) == approx((1, 1))
    assert found.action_shares == approx({"Discount": 0.5, "Newsletter": 0.25, "No email": 0.25}, abs=0.02)
    assert [name for name, share in found.importances.items() if share] == ["months_since_order", "channel"]


def test_one_action_for_all_is_one_rule_and_no_column_matters():
    found = explained(lambda people: np.zeros(len(people), int))
    assert ([(rule.when, rule.action) for rule in found.rules], sum(found.importances.values())) == (
        [("TRUE", "Discount")],
        0,
    )


@pytest.mark.parametrize("with_young", [True, False])
def test_the_rules_are_sql_that_selects_the_rows_that_they_claim(spark, with_young):
    people = PEOPLE.assign(
        age=PEOPLE["age"].where(PEOPLE.index % 5 > 0), region=PEOPLE["region"].replace("north", "o'neill")
    )
    people = people.rename(columns={"region": "sales region"})
    found = explained(
        lambda one: np.where(
            one["age"].isna() | (with_young & (one["age"] < 30)), 0, 1 + (one["sales region"] == "o'neill")
        ),
        people,
    )
    frame = spark.createDataFrame(
        [(None if np.isnan(age) else age, region) for age, region in people[["age", "sales region"]].to_numpy()],
        ["age", "sales region"],
    )
    assert found.fidelity == 1
    assert [frame.where(rule.when).count() / 6000 for rule in found.rules] == approx(
        [rule.share for rule in found.rules]
    )


def test_rules_on_free_text_name_its_common_words_and_never_a_whole_cell(spark):
    searches = np.array(["A Gift, for Ann Lee", "gifted child", "cheap mug", None] * 100)
    search = Feature(name="last search", kind="words", vocabulary=("cheap", "gift"))
    people = PEOPLE[:400].assign(**{"last search": searches})
    found = explained(lambda one: 1 * (one["last search"] == searches[0]), people, [search])
    conditions = [when for when, *_ in rules_table(found, None).rows]
    assert conditions == ["(`last search` lacks 'gift' OR `last search` IS NULL)", "`last search` has 'gift'"]
    frame = spark.createDataFrame([(text,) for text in searches[:4]], ["last search"])
    assert [frame.where(rule.when).count() for rule in found.rules] == [3, 1]
