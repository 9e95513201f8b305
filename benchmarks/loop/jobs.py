"""One shop of `benchmarks.loop` through Spark: `score` decides each day, and `advance` runs each night.

python -m benchmarks.loop.jobs FOLDER [--world "all changes"] [--seed 0] [--write]

It takes up a run that FOLDER holds.
"""

import argparse
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import crm_spark
from crm_spark.config import Config

from ..finished import Finished
from ..pipeline import quiet_session
from ..tables import publish
from .worlds import DAYS, FEATURES, OFFERS, WORLDS, ShopDays, Takings

FIRST_DAY = pd.Timestamp("2026-03-01 12:00", tz="UTC")


def _config(folder: Path) -> Config:
    logs = {
        "path": str(folder / "log"),
        "id": "visit",
        "unit": "customer",
        "time": "time",
        "features": list(FEATURES),
        "action": {"column": "offer", "eligible": "eligible"},
        "propensity": "propensity",
        "reward": "sale",
    }
    loop = {"gate": {"incumbent": {"uniform": True}}, "advance": {"promote": True}}
    return crm_spark.load_config({"name": "shop", "output": str(folder / "out"), "logs": logs}, loop)


def _serve(config: Config, shop: ShopDays, day: int, seed: int) -> dict[str, float]:
    """Decide and log one day, and return its true gain over an even draw, and the best policy's."""
    who, rates = shop.visitors(day)
    offered = shop.offered(day)
    contexts = shop.contexts(day, who).assign(
        visit=day * len(who) + np.arange(len(who)),
        customer=who,
        time=FIRST_DAY + pd.Timedelta(days=day),
        eligible=[OFFERS[offered].tolist()] * len(who),
    )
    log = pd.read_parquet(crm_spark.score(config, quiet_session(), contexts).path).sort_values("visit")
    action = pd.Index(OFFERS).get_indexer(log["offer"])
    sales = shop.logged_sales(day, rates, action, np.random.default_rng([seed, 4, day]))
    log.assign(sale=sales.astype(int)).to_parquet(Path(config.output).with_name("log") / f"{day}.parquet", index=False)
    takings = Takings()
    takings.add(rates, offered, action)
    return {"gained": takings.gained[0], "attainable": takings.attainable[0]}


def _advance(config: Config) -> dict[str, Any]:
    started = time.monotonic()
    result = crm_spark.advance(config, quiet_session())
    alarms = [] if result.is_healthy else [str(finding.message) for finding in result.findings if not finding.passed]
    return {"action": result.action, "alarms": alarms, "seconds": round(time.monotonic() - started)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--world", default="all changes", choices=[name for name in WORLDS if not WORLDS[name].delay])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--write", action="store_true", help="update the table in the docs")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    (folder / "log").mkdir(parents=True, exist_ok=True)
    config = _config(folder)
    shop = ShopDays(WORLDS[arguments.world], arguments.seed)
    finished = Finished(folder / "finished.json")

    days, nights = [], []
    for day in range(DAYS):
        days.append(finished.result(f"day {day}", partial(_serve, config, shop, day, arguments.seed)))
        nights.append(finished.result(f"night {day}", partial(_advance, config)))
    share = sum(day["gained"] for day in days) / sum(day["attainable"] for day in days)
    actions = [night["action"] for night in nights]
    counts = (actions.count("refreshed"), sum(bool(night["alarms"]) for night in nights), actions.count("rolled_back"))
    promoted_on = actions.index("promoted") if "promoted" in actions else "none"
    headers = ["Shop, through Spark", "**Share**", "Day of the promotion", "Refreshes", "Alarms", "Rollbacks"]
    publish("loop jobs", headers, [[arguments.world, f"{share:.2f}", promoted_on, *counts]], arguments.write)


if __name__ == "__main__":
    main()
