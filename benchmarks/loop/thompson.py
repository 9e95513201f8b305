"""A plain Thompson sampler in the same shops: a ridge on binned columns, refitted nightly with no gate or holdout."""

from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd

from .worlds import CATEGORIES, DAYS, NUMBERS, OFFERS, ShopDays, Takings

NOISE = 0.05  # the variance of a sale
SHARED_PENALTY = 100.0


@dataclass(frozen=True)
class ThompsonSettings:
    """How far an offer's own effects are shrunk, how much of a row is kept each day, and how wide the draws are."""

    penalty: float
    kept: float
    spread: float


THOMPSON_SETTINGS = tuple(ThompsonSettings(*each) for each in product((500, 2000), (1.0, 0.93), (1.0, 0.4)))


def thompson_share(shop: ShopDays, settings: ThompsonSettings, seed: int) -> float:
    """Return the share of the attainable gain that it takes under these settings."""
    rng = np.random.default_rng([seed, 5])
    bins = {name: pd.qcut(shop.people[name], 4, labels=False, duplicates="drop") for name in NUMBERS}
    levels = pd.get_dummies(pd.DataFrame(bins).join(shop.people[[*CATEGORIES, "is_member"]]).astype(str))
    design = np.column_stack([np.ones(len(levels)), levels.to_numpy(float)])
    is_device = np.append(False, levels.columns.str.startswith("device"))
    identity = np.eye(design.shape[1])
    grams, sums = np.zeros((len(OFFERS), *identity.shape)), np.zeros((len(OFFERS), len(identity)))
    takings = Takings()
    logs = []
    for day in range(DAYS):
        who, rates = shop.visitors(day)
        offered = shop.offered(day)
        inputs = design[who] * ~(is_device & (day in shop.world.broken_feature))
        shared = np.linalg.solve(grams.sum(0) + SHARED_PENALTY * identity, sums.sum(0))
        covariances = np.linalg.inv(grams + settings.penalty * identity)
        effects = (covariances @ (sums - grams @ shared)[..., None])[..., 0]
        errors = np.sqrt(NOISE * ((inputs @ covariances) * inputs).sum(2)).T
        draws = inputs @ effects.T + settings.spread * errors * rng.standard_normal(errors.shape)
        action = np.where(offered, draws, -np.inf).argmax(1)
        takings.add(rates, offered, action)
        logs.append((inputs, action, shop.logged_sales(day, rates, action, rng)))
        if len(logs) > shop.world.delay:
            inputs, action, sold = logs.pop(0)
            for offer in range(len(OFFERS)):
                rows = inputs[action == offer]
                grams[offer] = settings.kept * grams[offer] + rows.T @ rows
                sums[offer] = settings.kept * sums[offer] + rows.T @ sold[action == offer]
    return takings.share
