"""`evaluate`'s work on some rows: validate them, freeze each policy's plan, and take its statistics."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from pyspark.sql import Column

from crm_spark.config.stages import ScanSettings
from crm_spark.estimation.plan import Plan
from crm_spark.estimation.statistics import Cell
from crm_spark.findings import Finding
from crm_spark.logs.checks.audit_sums import audit_totals
from crm_spark.logs.checks.policy_inputs import check_policy_inputs
from crm_spark.logs.checks.role_columns import LARGEST
from crm_spark.logs.checks.row_check import RowCheck
from crm_spark.logs.checks.validation import LogProfile, validate_log
from crm_spark.logs.late_feedback import late_feedback_findings
from crm_spark.logs.log import Log
from crm_spark.logs.split import with_row_keys
from crm_spark.logs.table import Table
from crm_spark.logs.values import is_outside_range
from crm_spark.stages import plans
from crm_spark.stages.balanced_ips import balance_if_declared, balance_if_possible
from crm_spark.stages.control_variates import KnownLogger
from crm_spark.stages.importance_weights import ColumnPolicy, TargetPolicy, smoothed_rival_findings
from crm_spark.stages.job import Job
from crm_spark.stages.logging_policy import identify_logger
from crm_spark.stages.measure import measure
from crm_spark.stages.pilot_sample import Pilot
from crm_spark.stages.targets import source_for

# Stored statistics outlive any one row count, so their smoothing is that of this many.
STORED_ROWS = 1_000_000


@dataclass(frozen=True)
class PolicyStatistics:
    """The plans and statistics of `evaluate`'s policies, with the findings on the rows behind them."""

    rows_scanned: int
    plans: dict[str, Plan]
    cells: list[Cell]
    findings: tuple[Finding, ...]
    table: Table  # which knows the rows that were left out
    balanced: "PolicyStatistics | None" = None  # the same policies, under the mixture of their loggers
    shows_design: bool = False  # the propensities never vary, as in an experiment


class Scanner:
    """The policies under `evaluate.policies`, ready to be measured on all of the log or on a part of it."""

    def __init__(self, job: Job, settings: ScanSettings) -> None:
        evaluate = settings.evaluate
        self.job = job
        self.settings = settings
        self.sources = {name: source_for(job, name, target) for name, target in evaluate.policies.items()}
        self.pinned = {name: source.pinned for name, source in self.sources.items() if source.pinned}
        # The user's own predictions: of the logged action's reward, and of each policy's.
        self._logged_reward_column = evaluate.reward_model.column if evaluate.reward_model else None
        self._expected_reward_columns = {
            name: target.expected for name, target in evaluate.policies.items() if target.expected
        }
        self.log = job.log
        for source in self.sources.values():
            self.log = source.prepare_log(self.log)
        self._checks = [check for source in self.sources.values() for check in source.checks(self.log)]
        predictions = [self._logged_reward_column, *self._expected_reward_columns.values()]
        self._checks += [_prediction_check(job.log, name) for name in predictions if name]

    def findings_about(self, findings: Iterable[Finding], name: str) -> tuple[Finding, ...]:
        """Return the findings on the log, on this policy's model, and on the columns that it or the champion reads."""
        subjects = (None, self.sources[name].describe(), name, self.settings.evaluate.champion)
        return tuple(finding for finding in findings if finding.model in subjects)

    def validate(self, log: Log) -> LogProfile:
        """Return the profile of these rows, or raise `InvalidDataError`.

        A feature is checked only if a model will read it.
        """
        self.job.report_progress("Validating")
        features = [name for source in self.sources.values() for name in source.features]
        if self.settings.fitting:
            features += log.settings.features
        profile = validate_log(log, list(dict.fromkeys(features)), self._checks, self.job.reading.segments)
        read_by = {name: source.decision_fields(log.table) for name, source in self.sources.items()}
        return check_policy_inputs(log, profile.require_valid(), read_by)

    def unit_cap(self, log: Log, profile: LogProfile) -> float | None:
        """Return the cap on a unit's total weight that plans for these rows would have."""
        assert profile.sizes is not None
        return plans.unit_cap(log, profile.sizes.largest, self.settings.max_unit_weight)

    def scan(
        self,
        log: Log,
        profile: LogProfile,
        frozen: Mapping[str, Plan | None] | None = None,
        group: Column | None = None,
    ) -> PolicyStatistics:
        """Return the policies' statistics on validated rows, in separate cells for each value of `group`.

        `frozen` limits the scan to the policies in it. It holds the plans of those that already have statistics, and
        None for the others.
        """
        job = self.job
        evaluate = self.settings.evaluate
        late_findings = late_feedback_findings(log) if group is None else []  # a stored partition is only a part
        log = balance_if_declared(job, log, profile.actions)
        targets = {name: source.weights(log.by_slot(), profile.actions) for name, source in self.sources.items()}
        reward_models = []
        if self.settings.fitting:
            from .cross_fitting import cross_fit, with_halves  # it loads torch

            log = with_halves(log)
            reward_models = cross_fit(job, self.settings.fitting, log)

        job.report_progress("Estimating")
        ignores_units = plans.may_ignore_units(log, self.settings.across_days)
        if ignores_units:
            log = log.without_units()
            profile = replace(profile, sizes=audit_totals(log.by_slot())[""].sizes)
        if evaluate.partitions:  # a stored plan outlives these rows, and later ones may have other propensities
            profile = replace(profile, design=None)
        log = with_row_keys(log)
        cap = self.unit_cap(log, profile)
        shared_plan = plans.plan_against_logger(log, cap, ignores_units)
        logger, logger_notes = identify_logger(job, log, profile)
        planned = self._freeze_plans(log, profile, shared_plan, targets, logger, frozen or dict.fromkeys(targets))
        needed = {name: target for name, target in targets.items() if name in planned or name == evaluate.champion}
        rows, group_ratios, planned = self._with_action_groups(log, needed, planned, logger, profile.actions)

        logged_column = self._logged_reward_column
        measure_targets = partial(
            measure,
            champion=evaluate.champion,
            reward_models=reward_models,
            logged_reward=_predicted_reward(log, logged_column) if logged_column else None,
            expected_rewards={
                name: _predicted_reward(log, column) for name, column in self._expected_reward_columns.items()
            },
            group_ratios=group_ratios,
            group=group,
        )
        cells = measure_targets(rows, needed, planned, logger=logger, segments=job.reading.segments)

        balanced = None
        mixed, balance_notes = balance_if_possible(job, log, profile.actions)
        if mixed:
            balanced_plans = {name: plans.for_balanced_estimates(plan) for name, plan in planned.items()}
            balanced_cells = measure_targets(replace(rows, balance=mixed.balance), needed, balanced_plans)
            balanced = PolicyStatistics(profile.rows, balanced_plans, balanced_cells, (), log.table)

        first_policy = next(iter(planned))
        counted = sum(cell.statistics.rows for cell in cells if cell.policy == first_policy and cell.segment is None)
        job.require_rows(profile.rows, counted)
        findings = (
            *profile.findings,
            *plans.unit_cap_findings(cap, self.settings.max_unit_weight),
            *smoothed_rival_findings(targets.get(evaluate.champion or "")),
            *late_findings,
            *logger_notes,
            *balance_notes,
        )
        return PolicyStatistics(profile.rows, planned, cells, findings, log.table, balanced, bool(profile.design))

    def _freeze_plans(
        self,
        log: Log,
        profile: LogProfile,
        shared_plan: Plan,
        targets: Mapping[str, TargetPolicy],
        logger: KnownLogger,
        stored: Mapping[str, Plan | None],
    ) -> dict[str, Plan]:
        """Return a plan for each policy in `stored`: the stored one, or else a new one that a pilot sample tunes."""
        evaluate = self.settings.evaluate

        def draft_plan(name: str) -> Plan:
            target = targets[name]
            champion = None if evaluate.champion == name else targets.get(evaluate.champion or "")
            has_distribution = not isinstance(target, ColumnPolicy) or target.has_full_distribution
            has_model = name in self._expected_reward_columns or (bool(self.settings.fitting) and has_distribution)
            rows = STORED_ROWS if evaluate.partitions else profile.rows
            plan = plans.for_target(plans.with_known_use(shared_plan, log, target), target, champion)
            return plans.with_diagnostics(plans.for_verdict(plan, log, profile), evaluate, rows, has_model)

        champions = {name: evaluate.champion for name in targets if evaluate.champion and name != evaluate.champion}
        assert profile.sizes is not None
        effective_units = profile.sizes.total**2 / profile.sizes.total_squares
        pilot = Pilot(log, logger, targets, champions)
        drafts = {name: draft_plan(name) for name, plan in stored.items() if plan is None}
        new_plans = pilot.aim_from_own_rows(drafts, effective_units)
        return {name: plan or new_plans[name] for name, plan in stored.items()}

    def _with_action_groups(
        self,
        log: Log,
        targets: Mapping[str, TargetPolicy],
        planned: dict[str, Plan],
        logger: KnownLogger,
        actions: int | None,
    ) -> tuple[Log, dict[str, Column], dict[str, Plan]]:
        """Return the rows, each policy's weights over `evaluate.action_groups`, and plans that sum those weights."""
        groups = self.settings.evaluate.action_groups
        if not groups:
            return log, {}, planned
        from crm_spark.stages.marginalised_ips import BIAS_ASSUMPTION, with_group_ratios  # it loads torch

        self.job.require_package_on_executors()
        rows, ratios = with_group_ratios(log, groups.column, targets, logger, actions)
        grouped = {
            name: plans.with_assumptions(planned[name], BIAS_ASSUMPTION).model_copy(update={"has_groups": True})
            for name in ratios
        }
        return rows, ratios, planned | grouped


def _prediction_check(log: Log, name: str) -> RowCheck:
    """Return the check that a column of predicted feedback is finite. Raise if it is absent, or of the wrong type."""
    log.table.require_usable(name, "evaluate", log.actions.feedback_shapes(), "as the feedback is")
    is_bad = log.actions.any_cell(name, lambda _, number: is_outside_range(number, -LARGEST, LARGEST))
    remedy = "Predict the feedback for every row, in its own units."
    return RowCheck("prediction", is_bad, log.table.column(name), f"have no finite {name!r}", remedy)


def _predicted_reward(log: Log, name: str) -> Column:
    """Return a column of predicted feedback as a scaled reward, for the log's rows by slot."""
    reward: Column = log.outcomes[0].to_reward(log.by_slot().actions.number(name))
    return reward
