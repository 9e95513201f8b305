"""Logs of pages that have a row for each slot, with a column that says which slot it is."""

from collections.abc import Iterable, Iterator, Sequence

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from crm_spark.config.logs import Roles
from crm_spark.errors import ConfigError
from crm_spark.estimation.propensity_audit import AuditTotals
from crm_spark.findings import Finding, invalid, warning
from crm_spark.policy.encoding.vocabulary import NUMBER, meaning_of
from crm_spark.policy.spec import Actions

from ..checks.row_check import EXAMPLES, RowCheck
from ..table import Table, quoted_column
from ..values import null_safe_hash
from .pages import LoggedPages


def _slots_as_logged(actions: Actions) -> list[int] | list[str]:
    """Return the page's slots as a position column would hold them: as integers if they are all digits."""
    assert actions.page is not None
    slots = actions.page.slots
    return [*map(int, slots)] if "".join(slots).isdecimal() else [*slots]


def _context_hash(frame: DataFrame, columns: Sequence[str]) -> Column:
    return F.xxhash64(F.lit(0), *(null_safe_hash(F.col(name), frame.schema[name].dataType) for name in columns))


def _has_whole_pages(slots: DataFrame) -> bool:
    """Return whether every `slot` has as many rows, as it hardly would if rows were sampled one by one."""
    return slots.groupBy("slot").count().select("count").distinct().count() == 1


def _beyond_first_slot(counts: DataFrame, keys: list[str], first: str) -> DataFrame:
    """Return each `slot` whose `count` exceeds that of the first slot with the same keys, and by what `excess`."""
    in_first = F.sum(F.when(F.col("slot") == first, F.col("count")).otherwise(0)).over(Window.partitionBy(*keys))
    return counts.withColumn("excess", F.col("count") - in_first).where(F.col("excess") > 0)


class LoggedPositions(LoggedPages):
    """A logged slot of a page."""

    is_row_a_draw = False

    @property
    def _slot_column(self) -> str:
        return self.settings.position or ""

    def placements(self) -> DataFrame:
        ids = self.table.ids
        return self.log.every_row.select(ids(self._slot_column).alias("slot"), ids(self.settings.column).alias("item"))

    def ordered_slots(self, slots: Iterable[str]) -> tuple[str, ...]:
        if self.settings.slots:
            return tuple(dict.fromkeys(self.table.spell(self._slot_column, self.settings.slots)))
        names = sorted(slots)
        if not all(map(NUMBER.fullmatch, names)):
            raise ConfigError(
                f"A page is served as a list, and {self._slot_column!r} does not show its slots' order: {names[:10]}. "
                "List them in logs.action.slots, the first one first."
            )
        return tuple(sorted(names, key=meaning_of))

    def fits_slots(self, slots: tuple[str, ...]) -> bool:
        return set(self.layout.slots) <= set(slots)

    def extra_columns(self) -> list[str]:
        return [self._slot_column]

    def type_problems(self) -> Iterator[Finding]:
        yield from super().type_problems()
        yield from self.table.expect([self._slot_column], ("number", "text"), "one slot a row")

    def columns(self) -> dict[str, Column]:
        return super().columns() | {"slot": self.table.ids(self._slot_column), "shared": F.lit(0.0), "length": F.lit(1)}

    def checks(self) -> Iterator[RowCheck]:
        yield from super().checks()
        bad = F.col("slot").isNull()
        remedy = "Mend the logger."
        if self.settings.slots:
            bad |= ~F.col("slot").isin(*self.ordered_slots(()))
            remedy = "Mend the logger, or logs.action.slots."
        problem = f"have no slot in {self._slot_column!r}"
        yield RowCheck("position_missing", bad, self.table.column(self._slot_column), problem, remedy)
        if self.settings.slot_field:
            bad = self.is_in_another_slot(F.col("action"), F.col("slot"))
            problem = "have an item of another slot"
            yield RowCheck("action_not_offered", bad, F.col("action"), problem, "Check logs.action.slot_field.")

    def assumptions(self) -> tuple[str, ...]:
        if self.log.settings.unit:
            return super().assumptions()
        return (
            *super().assumptions(),
            "The slots of one page are independent rows, since logs.unit names neither the page nor its visitor.",
        )

    def audit_findings(self, findings: Sequence[Finding], totals: AuditTotals) -> list[Finding]:
        findings = super().audit_findings(findings, totals)
        if self.log.settings.unit:
            findings += self._repeated_item_findings()
        return findings

    def _repeated_item_findings(self) -> Iterator[Finding]:
        """Yield an error if a page shows an item twice. The units are pages if none of them has a slot twice."""
        rows = F.count("slot")
        slots = F.size(F.collect_set("slot"))
        items = F.size(F.collect_set("action"))
        units = self.log.frame.groupBy("unit").agg(
            (slots < rows).alias("repeats_a_slot"), (items < rows).alias("repeats")
        )
        some_unit_repeats_a_slot, pages = units.agg(F.max("repeats_a_slot"), F.count_if("repeats")).collect()[0]
        if pages and not some_unit_repeats_a_slot:
            examples = [f"page {row.unit[:80]}" for row in units.where("repeats").orderBy("unit").take(EXAMPLES)]
            remedy = "A page shows distinct items. If they may repeat, remove `position` and list it as a feature."
            yield invalid("item_repeated", f"{pages:,} of the pages show an item twice.", remedy, pages, examples)

    def why_unservable(self, inputs: Sequence[str]) -> str | None:
        """Return a reason if the slots of a page differ in their inputs, since a page is served from one request."""
        frame = self.log.frame
        has_units = bool(self.log.settings.unit)
        if not (has_units or _has_whole_pages(frame.select("slot"))):
            return None
        unit = F.col("unit") if has_units else F.lit("all")
        rows = frame.select(unit.alias("unit"), "slot", _context_hash(frame, inputs).alias("context"))
        counts = rows.groupBy("unit", "context", "slot").count()
        first = self.layout.slots[0]
        by_slot = counts.groupBy("unit", "slot").agg(F.sum("count").alias("count"))
        # A unit is partial if it lacks some page's first slot, and torn if it lacks one with the same inputs.
        partial = _beyond_first_slot(by_slot, ["unit"], first).select("unit").distinct()
        torn = _beyond_first_slot(counts, ["unit", "context"], first).select("unit").distinct()
        torn_units = torn.join(partial, "unit", "left_anti").count()
        if not torn_units:
            return None
        # Where rows were sampled, a visitor's slots may come from several pages, and many visitors then look partial.
        if torn_units <= 2 * partial.count() and not by_slot.where(F.col("count") > 1).isEmpty():
            return None
        return "a feature or the list of items differs between the slots of a page"

    @classmethod
    def contexts_to_score(
        cls, table: Table, settings: Roles, actions: Actions, inputs: Sequence[str]
    ) -> tuple[DataFrame, list[Finding]]:
        """Return a row for each page to decide, and a finding on rows of later slots that match no page.

        A row without a position is a page. In a table of slots, the first slot's row stands for its page.
        """
        assert actions.page is not None
        name = settings.action.position or ""
        first = actions.page.slots[0]
        if not table.find(name):
            return table.frame, []
        slot = F.coalesce(table.ids(name), F.lit(first))
        unit = table.find(settings.unit or "")
        context = _context_hash(table.frame, [*inputs, unit] if unit else inputs)
        counts = table.frame.groupBy(context.alias("context"), slot.alias("slot")).count()
        strays = _beyond_first_slot(counts, ["context"], first).agg(F.sum("excess")).collect()[0][0]
        pages = table.frame.where(slot == first)
        if not strays:
            return pages, []
        message = f"{strays:,} rows of later slots match no row of slot {first} in their features and unit."
        remedy = f"A page is decided from one context. Give a row for each page, with no {name!r}."
        if unit or _has_whole_pages(table.frame.select(slot.alias("slot"))):
            return pages, [invalid("page_context", message, remedy, strays)]
        return pages, [warning("page_context", message, remedy, strays)]

    @classmethod
    def count_decisions(cls, written: DataFrame, rows: int, settings: Roles, actions: Actions) -> int:
        return written.where(quoted_column(settings.action.position or "") == _slots_as_logged(actions)[0]).count()

    @classmethod
    def context_id(cls, written_id: Column) -> Column:
        return F.regexp_replace(written_id, "/[^/]*$", "")

    @classmethod
    def as_logged(cls, decided: DataFrame, settings: Roles, actions: Actions) -> tuple[DataFrame, dict[str, Column]]:
        slots = F.lit(_slots_as_logged(actions))
        rows = decided.select("*", F.posexplode("action").alias("place", "item"))
        rows = rows.withColumns({"action": F.col("item"), "propensity": F.get("propensity", "place")})
        return rows, {settings.action.position or "": F.get(slots, "place")}
