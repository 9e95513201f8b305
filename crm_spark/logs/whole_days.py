"""Finding where a log's whole days end, from the number of rows on each day."""

import math
from collections.abc import Mapping
from statistics import median

# Rows from the future are taken for a clock's error if they are this few, or this far from all the others.
STRAY_SHARE = 0.01
STRAY_DAYS = 30
# A last day with less of the usual volume, by more than chance, may still be filling.
WHOLE_SHARE = 0.8
USUAL_DAYS = 28


def end_of_whole_days(rows_by_day: Mapping[int, float], today: int) -> int:
    """Return the day after the last whole one. Days are counted from 1970, and there must be at least one.

    A day is whole if a later day has rows. The last is whole if it is before `today`, and has about the usual volume.
    """
    *earlier, last = _without_strays(rows_by_day, today)
    if last >= today:
        return last
    if earlier:
        usual = min(median(rows_by_day[day] for day in earlier[-USUAL_DAYS:]), rows_by_day.get(last - 7, math.inf))
        if rows_by_day[last] < WHOLE_SHARE * usual - 2 * math.sqrt(usual):
            return last
    return last + 1


def _without_strays(rows_by_day: Mapping[int, float], today: int) -> list[int]:
    """Return the days in order, without those after `today` unless the log really runs on, as a simulated one may."""
    days = sorted(rows_by_day)
    past = [day for day in days if day <= today]
    future = days[len(past) :]
    if not (past and future):
        return days
    are_few = sum(rows_by_day[day] for day in future) < STRAY_SHARE * sum(rows_by_day.values())
    are_far = future[0] - past[-1] > STRAY_DAYS
    return past if are_few or are_far else days
