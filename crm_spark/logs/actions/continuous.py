"""Logs whose action is a number within a declared range, with a density as its propensity."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql.types import DataType

from crm_spark.config.schema import PolicySettings
from crm_spark.errors import ConfigError, InvalidDataError
from crm_spark.estimation.propensity_audit import AuditTotals
from crm_spark.findings import Finding, invalid, warning
from crm_spark.policy.spec import Actions

from ..checks.row_check import RowCheck
from ..column_survey import ColumnFacts
from ..encoding import SAMPLE_ROWS, repeatable_sample
from ..log import Log
from ..values import as_number, is_outside_range, shape_of
from .base import AuditTest, ListedIds, LoggedActions

# A policy chooses among this many cells of the range, and the propensity audit tests this many equal bands.
CELLS = 64
AUDITED_BANDS = 8
# How far to each side a constant or a rule is spread, as a share of the range, unless the config says.
USUAL_BANDWIDTH = 0.05
# A log with fewer different values than these is not continuous at all, or is coarsely rounded.
FEWEST_VALUES = 50
FEW_VALUES = 500
AMOUNTS = re.compile(r"(?i).*(price|bid|dose|dosage|amount|discount|rate|budget|temperature).*")


def rounded_range(column: ColumnFacts) -> list[float]:
    """Return a range for a column: round numbers at or just outside the least and the largest that were seen."""
    least = column.least or 0.0
    most = column.most or 0.0
    step = 10.0 ** math.floor(math.log10(most - least) - 1) if 0 < most - least < math.inf else 1.0
    return [float(f"{end:.12g}") for end in (np.floor(least / step) * step, np.ceil(most / step) * step)]


class LoggedRange(LoggedActions[Log]):
    """A logged number, such as a price or a bid."""

    is_one_id = is_one_choice = False

    @classmethod
    def draft(
        cls, column: ColumnFacts, offered: ColumnFacts | None, items: Mapping[str, Any] | None
    ) -> dict[str, Any] | None:
        if not column or column.shape != "number" or column.distinct <= FEWEST_VALUES or offered or items:
            return None
        if not (column.has_fractions or AMOUNTS.fullmatch(column.name)):
            return None
        return {"range": rounded_range(column)}

    @property
    def _range(self) -> tuple[float, float]:
        assert self.settings.range is not None
        return self.settings.range

    def fit(self, rows: int, settings: PolicySettings) -> tuple[Actions, None]:
        """Cut the range into cells.

        Half of the cells follow the log's own density, so that a skewed bid gets fine ones where it is common.
        """
        low, high = self._range
        shares = np.linspace(0, 1, 4 * CELLS + 1)
        sample = repeatable_sample(self.log, rows, SAMPLE_ROWS)
        quantiles = np.array(sample.agg(F.percentile("action", shares.tolist())).collect()[0][0])
        if quantiles[0] == quantiles[-1]:
            message = f"{self.settings.column!r} is {quantiles[0]:g} in every training row."
            raise InvalidDataError.of("action_not_continuous", message, "Train on a log that explores.")
        # It keeps to the values that the log shows, unless those all but fill the range.
        half_cell = (high - low) / CELLS / 2
        if quantiles[0] - low < half_cell:
            quantiles[0] = low
        if high - quantiles[-1] < half_cell:
            quantiles[-1] = high
        places = (shares + (quantiles - quantiles[0]) / (quantiles[-1] - quantiles[0])) / 2
        edges = np.unique(np.interp(np.linspace(0, 1, CELLS + 1), places, quantiles))
        centres = map(repr, ((edges[1:] + edges[:-1]) / 2).tolist())
        space = self.action_space(ids=centres, id_type="double", edges=edges.tolist(), bandwidth=settings.bandwidth)
        return space, None

    def type_problems(self) -> Iterator[Finding]:
        yield from self.table.expect([self.settings.column], ("number", "text"), "one number a row")

    def columns(self) -> dict[str, Column]:
        return {"action": self.log.number(self.settings.column)}

    def checks(self) -> Iterator[RowCheck]:
        name = self.settings.column
        low, high = self._range
        action = F.col("action")
        raw = self.table.column(name)
        yield RowCheck("action_missing", action.isNull(), raw, f"have no number in {name!r}", "Mend the logger.")
        problem = f"have an action in {name!r} outside its range, [{low:g}, {high:g}]"
        remedy = "Set logs.action.range to the lowest and highest values that the logger could choose."
        yield RowCheck("action_range", action.isNotNull() & is_outside_range(action, low, high), raw, problem, remedy)

    def log_action_count(self) -> Column:
        """Return the logarithm of the range's length, which stands for a number of actions."""
        return F.lit(math.log(self._range[1] - self._range[0]))

    def audit_test(self) -> AuditTest:
        """Return a test for each equal band of the range: the weights of an even draw from that band."""
        ends = np.linspace(*self._range, AUDITED_BANDS + 1).tolist()
        band = F.least(F.floor((F.col("action") - ends[0]) / (ends[1] - ends[0])), F.lit(AUDITED_BANDS - 1))
        labels = F.lit([f"the band from {low:.4g} to {high:.4g}" for low, high in pairwise(ends)])
        return AuditTest(band.cast("int"), labels[F.col("key")], F.exp(-F.col("log_propensity")) / (ends[1] - ends[0]))

    def repeat_test(self) -> tuple[Column, Column]:
        """Return the action's band and its weight, since a number itself never repeats by chance."""
        test = self.audit_test()
        return test.key, test.y

    def audit_findings(self, findings: Sequence[Finding], totals: AuditTotals) -> list[Finding]:
        """Return the audit's findings in terms of densities, and findings on an action with too few values."""
        values, rows = self.log.frame.agg(F.approx_count_distinct("action", 0.02), F.count("action")).collect()[0]
        values_repeat = 10 * values < rows
        message = f"{self.settings.column!r} has only about {values} different values."
        if values_repeat and values < FEWEST_VALUES:
            remedy = "Those have probabilities, and no density: remove `kind: continuous` and `range`."
            return [invalid("action_not_continuous", message, remedy, values)]
        reworded = []
        if values_repeat and values < FEW_VALUES:
            remedy = "Log the value as it was drawn, before it was rounded. Until then, trust SNIPS over IPS."
            reworded.append(warning("action_rounded", message, remedy, values))

        mean = sum(sums[-1][0] for sums in totals.by_label.values()) / len(totals.by_label) / totals.sizes.total
        message = f"Where the propensity is a density, the weights of an even draw average 1. They average {mean:.3g}."
        remedy = (
            f"The propensity must be a density, in 1 / the units of {self.settings.column!r}, and not a probability: "
            f"an even draw over the whole range has {1 / (self._range[1] - self._range[0]):.4g}."
        )
        for finding in findings:
            if finding.check == "propensity_audit" and mean > 1.25:
                return [invalid("propensity_not_a_density", message, remedy, finding.count, finding.examples)]
            if finding.check == "propensity_shortfall":
                partly = " If it is one, each row could draw only from a part of the range, which no policy can leave."
                reworded.append(warning(finding.check, message, remedy + partly, finding.count, finding.examples))
            else:
                reworded.append(finding)
        return reworded

    def is_not_a_distribution(self, listed: Column, ids: ListedIds) -> Column:
        raise ConfigError("A list cannot hold a density. Give the policy's density at the logged value as a `column`.")

    def as_action(self, written: Column, kind: DataType) -> Column:
        if shape_of(kind) not in ("number", "text"):
            raise ConfigError("The action is one number, so a constant or a rule must give one.")
        return as_number(written, kind)

    def is_not_an_action(self, written: Column) -> Column:
        return is_outside_range(written, *self._range)

    def probability_of(self, written: Column, bandwidth: float | None) -> tuple[Column, str]:
        """Return the density at the logged value of an Epanechnikov kernel about the `written` one, and a caveat.

        The kernel is proportional to 1 − u², where u = (value − written) / bandwidth lies in [−1, 1]. It is divided by
        its integral over the range, so that what would fall outside is given to the rest.
        """
        low, high = self._range
        reach = bandwidth or USUAL_BANDWIDTH * (high - low)

        def offset(value: Column) -> Column:
            return F.greatest(F.least((value - written) / reach, F.lit(1.0)), F.lit(-1.0))

        logged = offset(F.col("action"))
        first = offset(F.lit(low))
        last = offset(F.lit(high))
        density = (1 - logged**2) / reach / (last - first - (last**3 - first**3) / 3)
        return density, (
            f"No log can judge one exact value, so a constant or a rule is spread up to {reach:g} to each side of it. "
            "Near the best value, that understates it."
        )
