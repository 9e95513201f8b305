"""Vowpal Wabbit in the same shops. It learns each night from the day's log, with no gate and no holdout."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from .worlds import CATEGORIES, DAYS, NUMBERS, OFFERS, ShopDays, Takings

VW_SETTINGS = (
    "--epsilon 0.05",
    "--epsilon 0.1 -l 0.002 --power_t 0",
    "--epsilon 0.2 -l 0.01",
    "--squarecb -l 0.002 --power_t 0 --gamma_scale 1000 --gamma_exponent 0",
    "--squarecb -l 0.01 --gamma_scale 1",
    "--squarecb -l 0.02 --gamma_scale 500 --gamma_exponent 0",
)


def _shared_lines(people: pd.DataFrame, everyone: pd.DataFrame) -> list[str]:
    """Return each customer's line, with the numbers standardised, since that suits it best."""
    numbers, usual = (frame[list(NUMBERS)].assign(spend=np.log(frame["spend"])) for frame in (people, everyone))
    numbers = ((numbers - usual.mean()) / usual.std()).round(2)
    line = "shared |c one member=" + people["is_member"].astype(str)
    for name in NUMBERS:
        line += f" {name}:" + numbers[name].astype(str)
    for name in CATEGORIES:
        line += f" {name}=" + people[name]
    return list(line + "\n")


def vowpal_share(shop: ShopDays, settings: str, seed: int) -> float:
    """Return the share of the attainable gain that it takes under these settings."""
    from vowpalwabbit import Workspace

    rng = np.random.default_rng([seed, 3])
    shared = _shared_lines(shop.people, shop.people)
    takings = Takings()
    logs = []
    with tempfile.TemporaryDirectory() as folder:
        model, data, answers = (Path(folder) / name for name in ("model", "data", "answers"))

        def call(text: str, *options: str) -> None:
            data.write_text(text)
            start = ["-i", str(model)] if model.exists() else ["--cb_explore_adf", "-q", "ca", *settings.split()]
            Workspace(arg_list=[*start, "-d", str(data), "--quiet", *options]).finish()

        for day in range(DAYS):
            who, rates = shop.visitors(day)
            offered = shop.offered(day)
            described = [shared[person] for person in who]
            if day in shop.world.broken_feature:
                described = _shared_lines(shop.contexts(day, who), shop.people)
            lines = [f"|a {offer}\n" for offer in OFFERS[offered]]
            probabilities = np.full((len(who), len(lines)), 1 / len(lines))
            if model.exists():
                listed = "".join(lines) + "\n"
                call("".join(line + listed for line in described), "-t", "-p", str(answers))
                pairs = np.array(answers.read_text().replace(":", " ").replace(",", " ").split(), float)
                places, shares = pairs.reshape(len(who), len(lines), 2).transpose(2, 0, 1)
                np.put_along_axis(probabilities, places.astype(int), shares / shares.sum(1, keepdims=True), 1)
            place = (probabilities.cumsum(1)[:, :-1] < rng.random((len(who), 1))).sum(1)
            action = np.flatnonzero(offered)[place]
            takings.add(rates, offered, action)
            sold = shop.logged_sales(day, rates, action, rng)
            around = [("".join(lines[:at]), "".join(lines[at:]) + "\n") for at in range(len(lines))]
            rows = zip(described, place, sold, probabilities[np.arange(len(who)), place], strict=True)
            logs.append("".join(f"{line}{around[at][0]}0:{-int(y)}:{p:.5f} {around[at][1]}" for line, at, y, p in rows))
            if len(logs) > shop.world.delay:
                call(logs.pop(0), "-f", str(model))
    return takings.share
