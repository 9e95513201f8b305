"""The loop without Spark: the product's own learner, served policy, arms, gate rules and checks on each day.

The Bayesian model stands for each sweep's winner, the delay of the outcomes is known, and there is no online test.
"""

from dataclasses import dataclass, field
from functools import reduce
from operator import add

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from crm_spark.config.gate import Gate
from crm_spark.config.serving import Advance
from crm_spark.estimation.betting_stakes import clipped_probability_gain
from crm_spark.estimation.bounds.choosing_controls import place_bets
from crm_spark.estimation.days import DAY_SECONDS
from crm_spark.estimation.in_memory import compute_statistics
from crm_spark.estimation.plan import Plan
from crm_spark.estimation.rows import Rows
from crm_spark.estimation.rules import Evidence
from crm_spark.estimation.rules.base import Look, Trial
from crm_spark.estimation.statistics import DAY, Statistics, merge
from crm_spark.estimation.trials import MAX_ACCRUED_DAYS, candidate_alpha
from crm_spark.learning.learners.thompson import ThompsonLearner
from crm_spark.learning.recipe import Recipe, Schedule
from crm_spark.learning.tabular.daily_moments import PERIOD_AGES, DailyMoments
from crm_spark.learning.tabular.steps import Steps
from crm_spark.monitoring.holdout import ALL_DAYS, WINDOWS, ArmSums, HoldoutComparison
from crm_spark.monitoring.odd_days import DayProfile, RewardsByChoice, RewardSums, find_odd_days
from crm_spark.policy.encoding.batch import Batch
from crm_spark.policy.policy import Policy
from crm_spark.policy.serving.arms import HOLDOUT_ARM, in_share
from crm_spark.policy.serving.new_actions import decide_with_new_actions
from crm_spark.policy.spec import Actions, Feature, Inputs, Spec
from crm_spark.stages.fitting import LOOP_EXPLORATION
from tests.simulation.gates import ALPHA, pilot_plan, promotes

from .worlds import CATEGORIES, DAYS, FEATURES, OFFERS, Floats, ShopDays, Takings

PLAN = Plan(betting="constant", by_day=True)
SETTINGS = Advance()
USUAL_RATE = 0.055
EXPLORED_BELOW = 0.25  # as `monitoring` finds it for seven offers


@dataclass(frozen=True)
class LoggedDay:
    """One day's rows, with their sums for the learner and for the check on the rewards."""

    number: int
    who: NDArray[np.int64]
    offered: NDArray[np.bool_]
    action: NDArray[np.int64]
    propensity: Floats
    reward: Floats
    by_champion: NDArray[np.bool_]
    moments: tuple[Floats, Floats]
    devices: dict[str, float]  # rows by value

    @property
    def profile(self) -> DayProfile:
        """Its devices, and its rewards by action."""

        def sums(rows: NDArray[np.bool_]) -> RewardSums:
            sales = float(self.reward[rows].sum())
            return RewardSums(float(rows.sum()), sales, sales)

        is_explored = self.propensity <= EXPLORED_BELOW
        taken = {str(offer): self.action == offer for offer in np.flatnonzero(self.offered)}
        rewards = {offer: RewardsByChoice(sums(rows), sums(rows & is_explored)) for offer, rows in taken.items()}
        return DayProfile({"device": self.devices}, rewards, float(self.propensity.mean()))


@dataclass
class LoopOutcome:
    """What became of one shop."""

    takings: Takings = field(default_factory=Takings)
    promoted_on: int | None = None  # the first night that gave a champion
    alarms: list[int] = field(default_factory=list)  # the days that were taken for broken
    rollbacks: int = 0
    launch_share: float | None = None  # of those for whom the new offer is best, on the tenth day after its launch


def _encoding(people: pd.DataFrame) -> Inputs:
    """Return the features' encoding, as training finds it. The spend is the one skewed column."""

    def feature(name: str) -> Feature:
        if name in CATEGORIES:
            return Feature(name=name, kind="category", vocabulary=tuple(sorted(CATEGORIES[name])))
        values = people[name]
        low, middle, high = values.quantile([0.1, 0.5, 0.9])
        centre, scale = (middle, (high - low) / 2.56) if name == "spend" else (values.mean(), values.std())
        scale = 1.0 if values.max() == 1 else scale
        return Feature(
            name=name, kind="number", centres=(centre,), scales=(scale,), limit=30, is_skewed=name == "spend"
        )

    return Inputs(features=tuple(map(feature, FEATURES)))


class ProductLoop:
    """A shop that is served by `advance` with its defaults, from no log."""

    def __init__(self, shop: ShopDays, seed: int) -> None:
        self._shop = shop
        self._rng = np.random.default_rng([seed, 2])
        self._spec = Spec(
            inputs=_encoding(shop.people),
            actions=Actions(kind="fixed", ids=tuple(OFFERS), offered_column="eligible"),
            exploration=LOOP_EXPLORATION,
            reward_mean=USUAL_RATE,
            reward_spread=(USUAL_RATE * (1 - USUAL_RATE)) ** 0.5,
        )
        steps = Steps.of(self._spec)
        assert steps is not None
        self._steps = steps
        self._is_held_out = in_share(pa.array(range(len(shop.people))), HOLDOUT_ARM, SETTINGS.holdout)
        self._days: list[LoggedDay] = []
        self._profiles: dict[int, DayProfile] = {}
        self._fit: Policy | None = None  # the latest
        self._champion: Policy | None = None
        self._trial: Trial | None = None
        self._plan = PLAN
        self._evidence: list[Statistics] = []
        self.outcome = LoopOutcome()

    def run(self) -> LoopOutcome:
        """Serve each day, and take each night's step."""
        for number in range(DAYS):
            self._days.append(self._serve(number))
            if mature := self._days[: max(0, number + 1 - self._shop.world.delay)]:
                self._advance(number, mature)
        return self.outcome

    def _columns(self, number: int, who: NDArray[np.int64], offered: NDArray[np.bool_]) -> dict[str, pa.Array]:
        rows = pa.Table.from_pandas(self._shop.contexts(number, who)).combine_chunks().to_batches()[0]
        eligible = pa.array([OFFERS[offered].tolist()]).take(np.zeros(len(who), int))
        return {name: rows[name] for name in FEATURES} | {"eligible": eligible}

    def _serve(self, number: int) -> LoggedDay:
        who, rates = self._shop.visitors(number)
        offered = self._shop.offered(number)
        columns = self._columns(number, who, offered)
        action = self._rng.choice(np.flatnonzero(offered), len(who))
        propensity = np.full(len(who), 1 / offered.sum())
        by_champion = ~self._is_held_out[who] & (self._champion is not None)
        if self._champion:
            decided = decide_with_new_actions(self._champion, columns, len(who), int(self._rng.integers(2**32)))
            chosen = pc.index_in(decided["action"], pa.array(OFFERS)).to_numpy()
            action = np.where(by_champion, chosen, action)
            propensity = np.where(by_champion, decided["propensity"].to_numpy(), propensity)
        self.outcome.takings.add(rates, offered, action)
        if number == self._shop.world.launch + 10:
            is_suited = np.where(offered, rates, 0).argmax(1) == len(OFFERS) - 1
            self.outcome.launch_share = float(np.mean(action[is_suited] == len(OFFERS) - 1))

        reward = self._shop.logged_sales(number, rates, action, self._rng)
        dense = Batch.from_arrow(Policy(self._spec, {}).encoder.encode(columns, len(who))).context.dense.numpy()
        sums = DailyMoments.zeros(len(OFFERS), self._steps.width)
        scaled = (reward - USUAL_RATE) / self._spec.reward_spread
        sums.add(self._steps.design(dense), np.zeros(len(who)), action, scaled, np.ones(len(who)))
        moments = (sums.grams[0].copy(), sums.sums[0].copy())
        devices = columns["device"].to_pandas().value_counts().to_dict()
        return LoggedDay(number, who, offered, action, propensity, reward, by_champion, moments, devices)

    def _advance(self, night: int, days: list[LoggedDay]) -> None:
        newest = days[-1]
        self._profiles[newest.number] = newest.profile
        odd = find_odd_days(self._profiles)
        days = [day for day in days if day.number not in odd]
        if newest.number in odd:
            self.outcome.alarms.append(newest.number)
        elif self._champion and self._is_harmful(days):
            self._champion = None
            self.outcome.rollbacks += 1
        elif self._champion:
            self._champion = self._refit(days)
        elif self._passes(days):
            self._champion = self._fit
            self.outcome.promoted_on = self.outcome.promoted_on or night

    def _refit(self, days: list[LoggedDay]) -> Policy:
        """Return the exploring policy that is fitted on these days, over the offers that they show."""
        known = reduce(add, (day.offered for day in days))
        moments = DailyMoments.zeros(int(known.sum()), self._steps.width)
        for day in days[-SETTINGS.window_days :]:
            period = np.searchsorted(PERIOD_AGES[1:], days[-1].number - day.number, "right")
            moments.grams[period] += day.moments[0][known]
            moments.sums[period] += day.moments[1][known]
            moments.squared_weights[period] += len(day.who)
        actions = self._spec.actions.model_copy(update={"ids": tuple(OFFERS[known])})
        spec = self._spec.model_copy(update={"actions": actions})
        draws = ThompsonLearner(spec, Recipe(Schedule(1, 1, 1.0))).from_moments(self._steps, moments).draws
        assert draws is not None
        return draws.as_policy(Policy(spec, {}))

    def _passes(self, days: list[LoggedDay]) -> bool:
        """Judge the newest day under the night before's fit, and refit, or begin a trial."""
        newest = days[-1]
        until = (newest.number + 1) * DAY_SECONDS
        trial = self._trial
        if trial is None or not trial.days_left:
            self._fit = self._refit(days)
            number = trial.number + 1 if trial else 1
            alpha = candidate_alpha(number, SETTINGS.days + 1 if trial else MAX_ACCRUED_DAYS, ALPHA)
            self._trial = Trial(number=number, alpha=alpha, days=SETTINGS.days, frozen_at=until, settings_key="")
            pilot = self._measure(pilot_plan(PLAN, True), newest)
            self._plan = place_bets(PLAN, pilot, sum(len(day.who) for day in days), ALPHA, ["logger"])
            self._evidence = []
            return False
        self._evidence.append(self._measure(self._plan, newest))
        self._trial = trial.model_copy(update={"looks": (Look(until=until, rows=0),)})
        if promotes(Evidence(plan=self._plan, settings=Gate(), statistics=merge(self._evidence), trial=self._trial)):
            self._trial = self._trial.model_copy(update={"days": 0})
            return True
        self._fit = self._refit(days)
        return False

    def _measure(self, plan: Plan, day: LoggedDay) -> Statistics:
        """Return the latest fit's statistics on a day of even draws."""
        assert self._fit is not None
        columns = self._columns(day.number, day.who, day.offered)
        batch, outputs, _ = self._fit.forward_raw_columns(columns, len(day.who))
        probabilities = np.zeros((len(day.who), len(OFFERS)))
        probabilities[:, : len(self._fit.spec.actions.ids)] = self._fit.probabilities(batch, outputs)
        control = plan.comparisons[0].control
        logger = day.offered / day.offered.sum()
        covered = clipped_probability_gain(np, probabilities, logger, control.reach + 1).sum(1) if control else None
        ratio = probabilities[np.arange(len(day.who)), day.action] / day.propensity
        rows = Rows(ratio=ratio, rewards=(day.reward,), propensity=day.propensity, covered_gains=(covered,))
        return compute_statistics(plan, rows, keys={DAY: np.full(len(ratio), day.number)} if plan.by_day else {})

    def _is_harmful(self, days: list[LoggedDay]) -> bool:
        days = [day for day in days if day.by_champion.any()]
        if not days:
            return False

        def arm_sums(window: int, is_champion: bool) -> ArmSums:
            who = np.concatenate([day.who[day.by_champion == is_champion] for day in days[-window:]])
            reward = np.concatenate([day.reward[day.by_champion == is_champion] for day in days[-window:]])
            n, y = np.bincount(who), np.bincount(who, reward)
            return ArmSums(*map(float, (np.count_nonzero(n), n.sum(), y.sum(), n @ n, n @ y, y @ y)))

        windows = {window: (arm_sums(window, True), arm_sums(window, False)) for window in (*WINDOWS, ALL_DAYS)}
        lifts = tuple(
            (day.reward[day.by_champion].mean() - day.reward[~day.by_champion].mean(), float((~day.by_champion).sum()))
            for day in days
        )
        return HoldoutComparison(PLAN.outcomes[0], windows, lifts).harm() is not None
