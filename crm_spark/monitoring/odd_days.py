"""Finding the days on which a log's inputs or rewards are broken, by comparing each with the healthy days before it."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations

import numpy as np

from crm_spark.estimation.days import WEEK_DAYS, date_of
from crm_spark.estimation.outliers import differs_from_usual
from crm_spark.estimation.rows import Array
from crm_spark.findings import Finding, info, warning

# A day is compared with the healthy ones among so many before it. A change that outlasts them is the new normal.
REFERENCE_DAYS = 14
MISSING_BIN = "missing"
# A column is broken if this share of its values are of a kind that was at least `RARITY` times rarer on every day.
NEW_SHARE, RARITY = 0.05, 10.0
# Or if this share of its values would have to change to give any healthy day's, beyond how far those days lie apart.
MOVED_SHARE = 0.15
FEWEST_ROWS = 100
# A column with this share in one bin on each day, such as the month, describes the day and not the row.
CALENDAR_SHARE = 0.99
# The factor by which the odds of a reward may leave the range of the like days, given at least so many of those.
# With none, or until its weekday has been seen, only the last factor holds.
ODDS_FACTORS = ((WEEK_DAYS, 1.35), (2, 1.6), (1, 2.0))
UNLIKE_FACTOR = 3.0
ACTION_FACTOR = 1.5  # further, for one action's reward
# A fault moves the explored actions' log-odds as far as all the others. New tastes move them by less than this share.
FOLLOWED_SHARE = 2 / 3
# Two days had a like logger if their mean propensities differ by no more than this share.
LIKE_PROPENSITY = 0.2
REMEDY = (
    "No model learns from that day. Mend its rows, and it counts again. If the change is meant, set logs.since to its "
    f"first day, or wait {REFERENCE_DAYS} days."
)

Histogram = Mapping[str, float]  # rows by bin


@dataclass(frozen=True)
class RewardSums:
    """Some rows' number, and the sums of their rewards on [0, 1] and of those squared."""

    rows: float = 0.0
    total: float = 0.0
    squares: float = 0.0

    def __add__(self, other: "RewardSums") -> "RewardSums":
        return RewardSums(self.rows + other.rows, self.total + other.total, self.squares + other.squares)

    @property
    def mean(self) -> float:
        """The mean reward, or 0 for no rows."""
        return self.total / self.rows if self.rows else 0.0


@dataclass(frozen=True)
class RewardsByChoice:
    """The rewards of all the rows, and of those whose action the logger did not favour."""

    every: RewardSums = RewardSums()
    explored: RewardSums = RewardSums()

    def __add__(self, other: "RewardsByChoice") -> "RewardsByChoice":
        return RewardsByChoice(self.every + other.every, self.explored + other.explored)


@dataclass(frozen=True)
class DayProfile:
    """What one day's rows look like. A day whose feedback is not complete has no rewards."""

    inputs: Mapping[str, Histogram] = field(default_factory=dict)  # by column
    rewards: Mapping[str, RewardsByChoice] = field(default_factory=dict)  # by action
    mean_propensity: float = 0.0
    actions: Histogram = field(default_factory=dict)

    @property
    def all_rewards(self) -> RewardsByChoice:
        """The rewards of all the actions together."""
        return sum(self.rewards.values(), RewardsByChoice())


def find_odd_days(profiles: Mapping[int, DayProfile], known: Collection[int] | None = None) -> dict[int, list[Finding]]:
    """Return the findings on each broken day.

    `known` are the days that an earlier look found to be broken. Its verdicts stand on the oldest days, since those
    that they were compared with may have left the log.
    """
    odd: dict[int, list[Finding]] = {}
    first_judged = min(profiles, default=0)
    if known is not None:
        first_judged = min(first_judged + REFERENCE_DAYS, max(profiles, default=0) + 1 - REFERENCE_DAYS)
        for day in (day for day in known if day < first_judged):
            odd[day] = [warning("odd_day", f"{date_of(day)} was found to be broken.", REMEDY)]
    for day in sorted(day for day in profiles if day >= first_judged):
        if findings := _findings(day, profiles[day], _References.of(day, profiles, odd)):
            odd[day] = findings
    return odd


@dataclass(frozen=True)
class _References:
    """The days that one is compared with, in order, and those among them that are of its own weekday."""

    days: Sequence[DayProfile]
    same_weekday: Sequence[DayProfile]

    @classmethod
    def of(cls, day: int, profiles: Mapping[int, DayProfile], odd: Collection[int]) -> "_References":
        """Take the healthy days, and that of a week ago if its oddness did not last, since it may be weekly."""
        before = [other for other in range(day - REFERENCE_DAYS, day) if other in profiles]
        taken = {other for other in before if other not in odd}
        if max(taken, default=0) > day - WEEK_DAYS and day - WEEK_DAYS in before:
            taken.add(day - WEEK_DAYS)
        weekly = [profiles[other] for other in sorted(taken) if (day - other) % WEEK_DAYS == 0]
        return cls([profiles[other] for other in sorted(taken)], weekly)


def _findings(day: int, profile: DayProfile, references: _References) -> list[Finding]:
    return [*_input_findings(day, profile, references), *_reward_findings(day, profile, references)]


def notes_on_actions(profiles: Mapping[int, DayProfile], odd: Collection[int]) -> list[Finding]:
    """Return a note if the last day's actions are shared out unlike any healthy day's before it.

    It is no alarm, since a promotion, a test, a launch and new tastes all do that too.
    """
    last = max(profiles, default=0)
    usual = [profiles[day].actions for day in range(last - REFERENCE_DAYS, last) if day in profiles and day not in odd]
    if not (usual and _change_of_values(profiles[last].actions, usual)):
        return []
    message = f"On {date_of(last)}, the actions' shares were unlike those of the days before."
    return [info("shifted_actions", message, "Unless the champion or the offers changed, check how it is served.")]


def _input_findings(day: int, profile: DayProfile, references: _References) -> list[Finding]:
    findings = []
    for column, histogram in profile.inputs.items():
        usual = [other.inputs[column] for other in references.days if column in other.inputs]
        if change := _change_of_values(histogram, usual, bool(references.same_weekday)):
            findings.append(warning("broken_feature", f"On {date_of(day)}, {change.format(repr(column))}.", REMEDY))
    return findings


def _change_of_values(histogram: Histogram, references: Sequence[Histogram], knows_weekday: bool = True) -> str | None:
    """Return how a column's values differ from those of every healthy day, as words around `{}`, or else None.

    A mere shift may be the weekday's own, so it counts only if the references show that weekday.
    """
    references = [other for other in references if sum(other.values()) >= FEWEST_ROWS]
    rows = sum(histogram.values())
    if rows < FEWEST_ROWS or not references:
        return None
    bins = list({MISSING_BIN: 0, **{name: 0 for counts in (histogram, *references) for name in counts}})
    counts = np.array([[other.get(name, 0.0) for name in bins] for other in (histogram, *references)])
    shares, *others = counts / counts.sum(1, keepdims=True)
    usual = np.array(others)
    least = 1 / counts[1:].sum()
    is_new = _is_new(shares, usual, least)
    if is_new[0] and shares[0] >= NEW_SHARE:
        return f"{{}} is missing in {shares[0]:.0%} of the rows"
    if len(usual) < 2 or (usual.max(1) >= CALENDAR_SHARE).all():
        return None
    usually_new = max(own[_is_new(own, np.delete(usual, at, 0), least)].sum() for at, own in enumerate(usual))
    if shares[is_new].sum() >= NEW_SHARE + 2 * usually_new:
        return f"{{}} has values in {shares[is_new].sum():.0%} of the rows that the days before did not"
    apart = max(_distance(one, other) for one, other in combinations(usual, 2))
    moved = min(_distance(shares, other) for other in usual)
    by_chance = np.sqrt(shares * (1 - shares) / rows).sum()
    if knows_weekday and moved > MOVED_SHARE + apart + by_chance:
        return f"the values of {{}} have shifted in {moved:.0%} of the rows or more"
    return None


def _is_new(shares: Array, usual: Array, least: float) -> Array:
    """Return which bins are far fuller than on any of the usual days, where a share counts as at least `least`."""
    return shares > RARITY * np.maximum(usual.max(0), least)


def _distance(shares: Array, others: Array) -> float:
    """Return the total variation between two distributions: the share of the rows that would have to change bins."""
    return float(np.abs(shares - others).sum() / 2)


def _reward_findings(day: int, profile: DayProfile, compared: _References) -> list[Finding]:
    """Return a warning if the day's rewards left the usual range, or one action's rose far above it.

    A new champion or new tastes also move the mean reward, but hardly that of the actions which were only explored.
    """
    references = [other for other in compared.days if other.rewards]
    weekly = [other.all_rewards for other in compared.same_weekday if other.rewards]
    if not (profile.rewards and references):
        return []
    is_alike = partial(math.isclose, profile.mean_propensity, rel_tol=LIKE_PROPENSITY)
    alike = [other for other in references if is_alike(other.mean_propensity)]
    factor = next((factor for days, factor in ODDS_FACTORS if weekly and len(alike) >= days), UNLIKE_FACTOR)
    references = alike[-WEEK_DAYS:] or references
    usual = [other.all_rewards for other in references]
    tests = 2 + len(profile.rewards)
    for direction, word in ((1, "better"), (-1, "worse")):
        is_weekly = any(_explains(other, profile.all_rewards, factor, direction) for other in weekly)
        if not is_weekly and _has_moved(profile.all_rewards, usual, factor, direction, tests):
            return [_reward_warning(day, f"the feedback is far {word} than on the days before, whatever the action")]
    for action, rewards in profile.rewards.items():
        own = [other.rewards[action] for other in references if action in other.rewards]
        is_far_above_all = _odds(rewards.every.mean) > factor * max(_odds(other.every.mean) for other in usual)
        if own and is_far_above_all and _has_moved(rewards, own, factor * ACTION_FACTOR, 1, tests):
            return [_reward_warning(day, "one action's feedback is far better than on the days before")]
    return []


def _explains(earlier: RewardsByChoice, rewards: RewardsByChoice, factor: float, direction: int) -> bool:
    """Return whether an earlier day's explored rewards, which hardly depend on its logger, lay about as far out."""
    return (_odds(rewards.explored.mean) / _odds(earlier.explored.mean)) ** direction <= math.sqrt(factor)


def _reward_warning(day: int, change: str) -> Finding:
    return warning("corrupted_feedback", f"On {date_of(day)}, {change}.", REMEDY)


def _odds(mean: float) -> float:
    return (mean + 1e-9) / (1 - mean + 1e-9)


def _has_moved(
    rewards: RewardsByChoice, usual: Sequence[RewardsByChoice], factor: float, direction: int, tests: int
) -> bool:
    """Return whether the rewards lie beyond every usual day's by an odds factor, and the explored ones follow."""
    nearest = max((other.every for other in usual), key=lambda sums: direction * sums.mean)
    if not _is_beyond(rewards.every, nearest, factor, direction, tests):
        return False
    pooled = sum(usual, RewardsByChoice())
    move = (_odds(rewards.every.mean) / _odds(pooled.every.mean)) ** direction
    return _is_beyond(rewards.explored, pooled.explored, move**FOLLOWED_SHARE, direction, 1)


def _is_beyond(sums: RewardSums, usual: RewardSums, factor: float, direction: int, tests: int) -> bool:
    """Return whether the odds of a mean reward lie beyond the usual by this factor, and by more than chance."""
    if not (sums.rows and usual.rows) or (_odds(sums.mean) / _odds(usual.mean)) ** direction <= factor:
        return False
    both = sums + usual
    # Rewards that fill little of their range vary less than events of the same mean.
    spread = (both.squares / both.rows - both.mean**2) / max(both.mean * (1 - both.mean), 1e-12)
    rows = sums.rows * usual.rows / both.rows / min(1.0, max(spread, 1e-6))
    return differs_from_usual(rows, sums.mean, max(usual.mean, both.mean / RARITY), tests)
