"""The shops that `run` and `advance` are tried in, each with its schedule."""

from dataclasses import replace
from functools import partial

from .forward import Schedule, nightly_runs, one_run, trials
from .late_feedback import late_run, late_trial
from .shop import Shop

_calm = Shop("calm days")
_rough = Shop("days 10%", day_spread=0.1)
_alike = replace(_rough, name="days 10%, ρ = 0.5", correlation=0.5)
_busy = replace(_alike, name="days 10%, ρ = 0.5, 50,000 rows a day", rows_a_day=50_000)
_cut = replace(_rough, name="days 10% that UTC cuts", utc_cuts_days=True)
_lasting = replace(_rough, name="days 10%, ρ = 0.8", correlation=0.8)
_imitator = Shop("a nightly logger and a learner that both imitate", learns_from=1, imitates=True)
_launch = Shop("the logger launches a better action on day 26", lift=0.012, launch=25)
_caught_up = Shop("the logger learns as much from day 25", lift=0.02, learns_from=24, exploration=0.2)
_sooner = Shop("one of two actions only sells sooner", actions=2, delays=(2.0, 3.0))
_partly_late = Shop("30% of one action's sales come a week late", actions=2, delays=(0.01, 7.0), late_share=0.3)
_returning = Shop("returning users", users=20_000)
_nightly = Shop("a nightly logger, lift 0.03", lift=0.03, learns_from=1)

RUN: tuple[str, Schedule] = ("`run`", one_run)
SHORT_RUN: tuple[str, Schedule] = ("`run` on 14 days", partial(one_run, days=14))
MONTH: tuple[str, Schedule] = ("`run` on 30 nights", nightly_runs)
TRIAL: tuple[str, Schedule] = ("one trial", trials)
LATE_RUN: tuple[str, Schedule] = (RUN[0], late_run)
LATE_TRIAL: tuple[str, Schedule] = (TRIAL[0], late_trial)
YEAR: tuple[str, Schedule] = ("a year of `advance`", partial(trials, nights=365))

# A policy that is learned here is seldom or never better than the last logger.
NULL_SHOPS = (
    *((shop, *RUN) for shop in (_calm, _imitator, _returning, _launch, _caught_up, _rough, _alike, _busy, _lasting)),
    *((shop, *SHORT_RUN) for shop in (_alike, _busy)),
    *((shop, *MONTH) for shop in (_calm, _alike, _busy)),
    *((shop, *TRIAL) for shop in (_imitator, _returning, _alike)),
    *((shop, *schedule) for shop in (_sooner, _partly_late) for schedule in (LATE_RUN, LATE_TRIAL)),
    *((shop, *YEAR) for shop in (_calm, _rough, _cut, _alike, _busy)),
)
BETTER_SHOPS = (
    (Shop("lift 0.012", lift=0.012), *RUN),
    (Shop("lift 0.012, days 10%", lift=0.012, day_spread=0.1), *RUN),
    (replace(_returning, name="returning users, lift 0.0075", lift=0.0075), *TRIAL),
    (replace(_returning, name="returning users, lift 0.012", lift=0.012), *TRIAL),
    (_nightly, *TRIAL),
    (_nightly, *RUN),
)
