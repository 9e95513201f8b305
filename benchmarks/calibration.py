"""How often the gate promotes in simulated worlds whose true lift is known, beside a normal test.

python -m benchmarks.calibration [--tables errors power kinds shops campaigns readout advice watch] [--write]
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

from crm_spark.monitoring.odd_days import find_odd_days
from tests.simulation.advice import go_rate_at_advised_size, go_rate_with_fewer_visits, power_at_rows_needed
from tests.simulation.forward import Schedule, mean_true_lift, shop_rates
from tests.simulation.gates import promotion_rates
from tests.simulation.named_shops import BETTER_SHOPS, NULL_SHOPS
from tests.simulation.named_worlds import BETTER_WORLDS, NULL_WORLDS
from tests.simulation.online_tests import READOUT_WORLDS, readout_rates
from tests.simulation.other_worlds import OTHER_BETTER_WORLDS, OTHER_NULL_WORLDS, SEASONS, OtherWorld, other_rates
from tests.simulation.shop import Shop
from tests.simulation.watching import day, withdrawal_rate
from tests.simulation.world import World

from .campaigns.rolling import proof_rates
from .tables import publish

Table = Iterator[list[str]]  # its header first

# Advice is worked out for each log, which takes longer.
ADVISED_SHARE = 0.15
# The watch looks on each night of a run.
WATCHED_SHARE = 0.1


def _figures(rates: list[float]) -> list[str]:
    return [f"{rate:.3f}" for rate in rates]


def _by_world(
    worlds: Sequence[World | OtherWorld], logs: int, seed: int, rates_of: Callable[..., list[float]] = promotion_rates
) -> Table:
    yield ["World", "Room", "Units", "Normal test", "**`gate`**", "`evaluate`"]
    with ProcessPoolExecutor() as pool:
        for world, rates in zip(worlds, pool.map(partial(rates_of, logs=logs, seed=seed), worlds), strict=True):
            room = f"{world.room:+.2g}" if abs(world.room) > 2e-5 else "0"
            yield [world.name, room, f"{world.units:,}", *_figures(rates)]


def _errors(logs: int, seed: int) -> Table:
    return _by_world(NULL_WORLDS, logs, seed)


def _power(logs: int, seed: int) -> Table:
    return _by_world(BETTER_WORLDS, logs, seed)


def _kinds(logs: int, seed: int) -> Table:
    return _by_world((*OTHER_NULL_WORLDS, *OTHER_BETTER_WORLDS, SEASONS), logs, seed, other_rates)


def _shop_row(case: tuple[Shop, str, Schedule], logs: int, seed: int) -> list[str]:
    shop, title, schedule = case
    lift = f"{mean_true_lift(shop, seed):.4f}" if shop.lift else "0"
    return [shop.name, title, lift, *_figures(list(shop_rates(shop, schedule, logs, seed)))]


def _shops(logs: int, seed: int) -> Table:
    yield ["Shop", "Schedule", "Learned lift", "**Promoted, no better**", "Promoted, better"]
    with ProcessPoolExecutor() as pool:
        yield from pool.map(partial(_shop_row, logs=logs, seed=seed), (*NULL_SHOPS, *BETTER_SHOPS))


def _campaigns(logs: int, seed: int) -> Table:
    yield ["Campaign", "Learned lift", "Gate fold alone", "**Rolling fits**", "Bound above the lift"]
    names = ("steps", "interactions", "alike")
    with ProcessPoolExecutor() as pool:
        for name, (lift, *rates) in zip(
            names, pool.map(partial(proof_rates, logs=logs, seed=seed), names), strict=True
        ):
            yield [name, f"{lift:.4f}", *_figures(rates)]


def _readout(logs: int, seed: int) -> Table:
    yield ["Challenger", "**Go**", "Stop"]
    with ProcessPoolExecutor() as pool:
        rates = pool.map(partial(readout_rates, logs=logs, seed=seed), READOUT_WORLDS)
        for world, (go, stop) in zip(READOUT_WORLDS, rates, strict=True):
            yield [world.name, *_figures([go, stop])]


def _advice(logs: int, seed: int) -> Table:
    yield ["World", "Promoted with `rows_needed`", "Go at the advised size"]
    names = (
        "rare clicks",
        "dense rewards, known logger",
        "revenue, capped, known logger",
        "over a champion",
        "unequal units",
    )
    for world in (better for better in BETTER_WORLDS if better.name in names):
        checks = (power_at_rows_needed, go_rate_at_advised_size)
        yield [world.name, *_figures([check(world, round(ADVISED_SHARE * logs), seed) for check in checks])]
    print("Go where clicks for each unit fall by 4%:", go_rate_with_fewer_visits(NULL_WORLDS[0], logs, seed))


def _watch(logs: int, seed: int) -> Table:
    header = ["Rows a day", "Alarms in 100 healthy nights", "Years with a rollback, at a lift of 0.002", "at 0.005"]
    yield [*header, "Withdrawn within a week, at −0.01", "at −0.02"]
    runs = round(WATCHED_SHARE * logs)
    for rows in (2000, 20_000, 200_000):
        rng = np.random.default_rng(seed)
        alarms = len(find_odd_days({number: day(number, rng, rows=rows) for number in range(logs)}))
        years = (np.full(365, lift) for lift in (0.002, 0.005))
        falls = (np.append(np.full(21, 0.02), np.full(7, lift)) for lift in (-0.01, -0.02))
        rates = [withdrawal_rate(lifts, rows // 20, runs, seed) for lifts in (*years, *falls)]
        yield [f"{rows:,}", f"{100 * alarms / logs:.2f}", *_figures(rates)]


TABLES: dict[str, Callable[[int, int], Table]] = {
    "errors": _errors,
    "power": _power,
    "kinds": _kinds,
    "shops": _shops,
    "campaigns": _campaigns,
    "readout": _readout,
    "advice": _advice,
    "watch": _watch,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--logs", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--write", action="store_true", help="update the tables in the docs")
    arguments = parser.parse_args()
    for name in arguments.tables:
        header, *rows = TABLES[name](arguments.logs, arguments.seed)
        publish(f"calibration {name}", header, rows, arguments.write)


if __name__ == "__main__":
    main()
