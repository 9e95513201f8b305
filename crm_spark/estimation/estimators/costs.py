"""What a policy spends on a decision. Where its whole distribution is known, that needs no weights."""

from ..rows import Term
from .base import Estimator

SPENT = Term("cost", lambda xp, plan, rows: rows.cost)
COST = Estimator(None, (SPENT,), lambda sample: sample.estimate(sample.statistics.mean({SPENT: 1})), "costs")
