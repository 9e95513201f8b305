"""The propensity audit over runs of days, on simulated sums."""

import numpy as np
import pytest

from crm_spark.commands.init.experiment_design import day_of_changed_shares
from crm_spark.estimation.audit_by_time import audit_periods
from crm_spark.estimation.propensity_audit import CAPS, AuditTotals, UnitSizes


def day_totals(counts, declared):
    """Return the audit's sums for a day with these counts of each action."""
    by_label = {}
    for action, (count, share) in enumerate(zip(counts, declared, strict=True)):
        capped = np.minimum(1 / share, CAPS)
        by_label[f"action {action}"] = (count * np.stack([capped, capped**2, capped], axis=1)).tolist()
    sizes = UnitSizes(total=sum(counts), total_squares=sum(counts), largest=1)
    return AuditTotals(sizes=sizes, largest_y=1 / min(declared), by_label=by_label)


def simulate(rng, rows, shares_by_day, declared):
    counts = [rng.multinomial(rows, shares) for shares in shares_by_day]
    return {f"day {day}": day_totals(count, declared) for day, count in enumerate(counts)}


@pytest.mark.parametrize("declared", [(0.5, 0.5), (0.9, 0.09, 0.01)])
def test_a_steady_split_raises_no_alarm(declared):
    rng = np.random.default_rng(0)
    assert not any(audit_periods(simulate(rng, 200, [declared] * 14, declared)) for _ in range(200))


def test_a_small_lasting_change_is_found_and_dated_although_no_single_day_shows_it():
    rng = np.random.default_rng(0)
    shares = [(0.45, 0.55)] * 14 + [(0.55, 0.45)] * 14
    found = [audit_periods(simulate(rng, 400, shares, (0.5, 0.5))) for _ in range(50)]
    assert all(found)
    assert sum(findings[0].examples[-1] == "the clearest change is on day 14" for findings in found) >= 40


def test_one_bad_day_in_a_long_log_is_named():
    shares = [(0.5, 0.5)] * 100
    shares[40] = (0.8, 0.2)
    (finding,) = audit_periods(simulate(np.random.default_rng(0), 400, shares, (0.5, 0.5)))
    assert finding.examples[0].endswith(" on day 40")


def test_init_dates_a_step_in_the_shares_and_nothing_else():
    rng = np.random.default_rng(0)

    def counts(shares):
        drawn = [rng.multinomial(500, (share, 1 - share)) for share in shares]
        return {(day, "ab"[action]): count for day, row in enumerate(drawn) for action, count in enumerate(row)}

    assert day_of_changed_shares(counts([0.1] * 3 + [0.5] * 9)) == 3
    assert {day_of_changed_shares(counts([0.3] * 12)) for _ in range(50)} == {None}
