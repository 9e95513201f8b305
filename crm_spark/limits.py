"""Sizes past which a job is refused at once, rather than left to run out of memory."""

from crm_spark.errors import InvalidDataError

DENSE_INPUTS = 50_000
SPARSE_WIDTH = 1 << 22
NESTED_FIELDS = 2_000
FIXED_ACTIONS = 20_000
RULE_ACTIONS = 100
LABELS = 5_000
SLOTS = 32
CANDIDATES_PER_ROW = 10_000
ITEMS = 1_000_000
LINE_CHARACTERS = 1 << 24
SEGMENTS = 10_000
TABLE_PARTITIONS = 20_000
SWEEP_RUNS = 64
SWEEP_WEIGHTS = 200_000_000


def refuse_above(limit: int, count: float, what: str, remedy: str) -> None:
    """Raise `InvalidDataError` if `count` exceeds `limit`. `what` names the things counted, in the plural."""
    if count > limit:
        raise InvalidDataError.of("limit", f"There are more than {limit:,} {what}, which is the limit.", remedy)
