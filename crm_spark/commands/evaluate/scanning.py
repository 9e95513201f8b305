"""`evaluate`'s pass over some rows: check them, freeze each policy's plan, and take its statistics."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import reduce

from pyspark.sql import Column

from crm_spark.config.stages import Scanning
from crm_spark.estimation.plan import Plan
from crm_spark.estimation.statistics import Cell
from crm_spark.findings import Finding
from crm_spark.logs.checks.rows import LARGEST
from crm_spark.logs.checks.scan import RowCheck
from crm_spark.logs.checks.validation import Profile, validate_log
from crm_spark.logs.roles import Log
from crm_spark.logs.table import Table
from crm_spark.logs.values import outside
from crm_spark.stages import plans
from crm_spark.stages.job import Job
from crm_spark.stages.loggers import logger_of
from crm_spark.stages.measure import measure
from crm_spark.stages.piloting import Pilot
from crm_spark.stages.targets import source_for
from crm_spark.stages.weights import Given

# Stored statistics outlive any one row count, so their smoothing is that of this many.
STORED_ROWS = 1_000_000


@dataclass(frozen=True)
class Scanned:
    rows: int
    plans: dict[str, Plan]
    cells: list[Cell]
    findings: tuple[Finding, ...]
    table: Table  # which knows the rows that were left out


class Scanner:
    def __init__(self, job: Job, settings: Scanning) -> None:
        self.job, self.settings, evaluate = job, settings, settings.evaluate
        self.sources = {name: source_for(job, name, target) for name, target in evaluate.policies.items()}
        self.pinned = {name: source.pinned for name, source in self.sources.items() if source.pinned}
        self._predicted = evaluate.reward_model.column if evaluate.reward_model else None
        self._expected = {name: target.expected for name, target in evaluate.policies.items() if target.expected}
        self.log = reduce(lambda log, source: source.prepared(log), self.sources.values(), job.log)
        self._checks = [check for source in self.sources.values() for check in source.checks(self.log)]
        for name in filter(None, [self._predicted, *self._expected.values()]):
            number = job.log.number(job.log.table.usable(name, "evaluate", ("number", "text"), "a number"))
            bad, remedy = outside(number, -LARGEST, LARGEST), "Predict the feedback for every row, in its own units."
            self._checks.append(
                RowCheck("prediction", bad, job.log.table.column(name), f"have no finite {name!r}", remedy)
            )

    def concerning(self, findings: Iterable[Finding], name: str) -> tuple[Finding, ...]:
        """Those about the log, or about this policy's own model."""
        uris = (None, self.pinned[name].uri if name in self.pinned else None)
        return tuple(finding for finding in findings if finding.model in uris)

    def check(self, log: Log) -> Profile:
        """Features are checked only where a model will read them."""
        self.job.stage("Validating")
        features = [name for source in self.sources.values() for name in source.features]
        features += log.settings.features if self.settings.fitting else ()
        return validate_log(log, list(dict.fromkeys(features)), self._checks, self.job.reading.segments).or_raise()

    def unit_cap(self, log: Log, profile: Profile) -> float | None:
        assert profile.sizes is not None
        return plans.unit_cap(log, profile.sizes.largest, self.settings.max_unit_weight)

    def scan(
        self, log: Log, profile: Profile, frozen: Mapping[str, Plan | None] | None = None, group: Column | None = None
    ) -> Scanned:
        """`frozen` limits the scan to these policies, and holds the plans of those that already have statistics."""
        job, evaluate, outcome, reward_models = self.job, self.settings.evaluate, log.outcomes[0], []
        targets = {name: source.weights(log, profile.actions) for name, source in self.sources.items()}
        if self.settings.fitting:
            from .cross_fitting import cross_fit, with_halves

            log = with_halves(log)
            reward_models = cross_fit(job, self.settings.fitting, log)
        job.stage("Estimating")
        shared = plans.plan_for(log, self.unit_cap(log, profile))

        def plan_for(name: str) -> Plan:
            target, champion = (
                targets[name],
                None if evaluate.champion == name else targets.get(evaluate.champion or ""),
            )
            is_whole = not isinstance(target, Given) or target.uniform is not None or target.distribution is not None
            has_model = name in self._expected or (bool(reward_models) and is_whole)
            rows = STORED_ROWS if evaluate.partitions else profile.rows
            own = plans.for_target(plans.with_known_cost(shared, log, target), target, champion)
            return plans.with_diagnostics(plans.for_a_verdict(own, log, profile.segments), evaluate, rows, has_model)

        stored, (logger, notes) = frozen or dict.fromkeys(targets), logger_of(job, log, profile.shown)
        champions = {name: evaluate.champion for name in targets if evaluate.champion and name != evaluate.champion}
        assert profile.sizes is not None
        fresh = Pilot(log, logger, targets, champions).within(
            {name: plan_for(name) for name, plan in stored.items() if plan is None},
            profile.rows,
            profile.sizes.total**2 / profile.sizes.total_squares,
        )
        planned = {name: plan or fresh[name] for name, plan in stored.items()}
        cells = measure(
            log,
            {name: target for name, target in targets.items() if name in planned or name == evaluate.champion},
            planned,
            champion=evaluate.champion,
            reward_models=reward_models,
            logged_reward=outcome.to_reward(log.number(self._predicted)) if self._predicted else None,
            expected_rewards={name: outcome.to_reward(log.number(column)) for name, column in self._expected.items()},
            group=group,
            segments=job.reading.segments,
            logger=logger,
        )
        first = next(iter(planned))
        job.require_rows(profile.rows, sum(c.statistics.rows for c in cells if c.policy == first and c.segment is None))
        assumed = plans.cap_assumption(shared.unit_cap, self.settings.max_unit_weight)
        return Scanned(profile.rows, planned, cells, (*profile.findings, *assumed, *notes), log.table)
