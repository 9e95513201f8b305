"""The check for feedback that failed to join, because its table spells a decision's id in another way."""

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from crm_spark.findings import Finding, warning

from .row_check import EXAMPLES

# Other ids may tell upper case from lower.
HEXADECIMAL = r"^[0-9a-fA-F-]{16,}$"


def misspelt_id_findings(decisions: DataFrame, strays: DataFrame) -> list[Finding]:
    """Return a warning if some `strays`, the feedback with no match, are of `decisions` after all. Both have an `id`.

    Feedback for decisions outside the log does no harm. Feedback that was lost does, if one action's page loses it.
    """
    known = decisions.select(_plain_spelling(F.col("id")).alias("plain"))
    misspelt = strays.withColumn("plain", _plain_spelling(F.col("id"))).join(known, "plain", "left_semi")
    count = misspelt.count()
    if not count:
        return []
    message = f"{count:,} ids with feedback are in the log under another spelling, so their feedback was not joined."
    remedy = "Spell the ids alike in both tables: mind quotes, spaces, case, leading zeros and a trailing .0."
    examples = [row.id[:80] for row in misspelt.orderBy("id").take(EXAMPLES)]
    return [warning("feedback_id_spelling", message, remedy, count, examples)]


def _plain_spelling(written: Column) -> Column:
    """Return an id without quotes, spaces, leading zeros or a trailing .0, and a UUID in one case without hyphens."""
    bare = F.regexp_replace(written, r"""^[\s"'{]+|[\s"'}]+$""", "")
    number = F.regexp_replace(bare, r"^0*(\d+)(\.0+)?$", "$1")
    return F.when(number.rlike(HEXADECIMAL), F.lower(F.translate(number, "-", ""))).otherwise(number)
