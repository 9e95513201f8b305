"""`score`: decide on a table of contexts, and write what becomes the next log once feedback is joined."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime, timezone

import pyarrow as pa
from pyspark.errors import AnalysisException
from pyspark.sql import Column, Observation
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_type

from crm_spark.cluster.paths import for_spark, under
from crm_spark.cluster.sampling import Arms, decide
from crm_spark.config import Config, ConfigSource, load_config
from crm_spark.config.logs import Logs, Source
from crm_spark.config.serving import Online, Score
from crm_spark.credentials import without_credentials
from crm_spark.errors import ConfigError, InvalidDataError
from crm_spark.logs.actions.base import ids_in
from crm_spark.logs.checks.features import feature_checks
from crm_spark.logs.checks.scan import malformed_checks, scan
from crm_spark.logs.roles import logged_actions
from crm_spark.logs.sources.readers import read_table
from crm_spark.logs.table import Table, normalised
from crm_spark.logs.values import as_id
from crm_spark.online_test import LOGGER, unit_column
from crm_spark.policy.arms import CHALLENGER_ARM, CONTROL_ARM
from crm_spark.policy.kinds import KINDS
from crm_spark.policy.vocabulary import Vocabulary
from crm_spark.results import ScoreResult
from crm_spark.stages.job import Data, Job, Progress, Spark, open_job
from crm_spark.stages.targets import source_for
from crm_spark.tracking.registry import CHALLENGER, CHAMPION, Pinned, holder, pin


def score(
    config: ConfigSource, spark: Spark = None, data: Data = None, *, on_progress: Progress | None = None
) -> ScoreResult:
    """Rows come from `score.path` or `score.table`, else from the log. Each run draws afresh."""
    config = load_config(config)
    with open_job(config, spark, data, on_progress) as job:
        settings, name = config.score, f"scores/{datetime.now(timezone.utc):%Y%m%dT%H%M%S%f}"
        path = settings.output or job.output.path(name)
        destination = for_spark(job.spark, path) if settings.output else under(job.spark, job.output, name)
        job.stage("Loading the models")
        uris = [settings.model or f"models:/{job.store.name}@{CHAMPION}"]
        uris += [f"models:/{job.store.name}@{CHALLENGER}"] if settings.online_test else []
        in_use = (
            config.gate.incumbent
            if settings.online_test and not (settings.model or holder(job.store, CHAMPION))
            else None
        )
        pinned = [pin(job.store, uri) for uri in uris[bool(in_use) :]]
        if len({one.uri for one in pinned}) < len(pinned):
            raise ConfigError(f"{pinned[0].uri} would be in both arms. Remove score.online_test.")
        _require_alike(config.logs, pinned, bool(in_use))
        job.require_package_on_executors()
        table = _contexts(job, settings, pinned)
        if in_use:
            source = source_for(job, "gate.incumbent", in_use)
            source.require_served_alike(table, control := source.served(table, pinned[0].model.policy.spec.actions))
            pinned.insert(0, Pinned(LOGGER, replace(pinned[0].model, policy=control)))

        job.stage("Deciding")
        inputs = {name: table.alias(name) for one in pinned for name in one.model.policy.spec.columns}
        share = (config.online or Online()).share
        arms = Arms(table.alias(unit_column(config)), pinned[1].uri, share) if settings.online_test else None
        policies, listed = [one.model.policy for one in pinned], bool(config.logs.propensity.distribution)
        kind, actions = logged_actions(config.logs), policies[0].spec.actions
        decided = decide(
            kind.contexts_in(table, config.logs, actions).select(*table.aliases.values()),
            policies,
            inputs,
            arms,
            listed,
        )
        counted = Observation()
        decided, parts = kind.as_logged(decided, config.logs, actions)
        rows = decided.select(*_log_columns(config, table, pinned, parts)).observe(
            counted, F.count(F.lit(1)).alias("rows")
        )
        try:
            rows.write.parquet(destination, settings.mode)
        except AnalysisException as error:
            if "already exists" not in str(error):
                raise
            raise ConfigError(f"{path} exists. Name another score.output, or set score.mode.") from None
        result = ScoreResult(
            rows=counted.get["rows"], path=without_credentials(path), model_uris=tuple(one.uri for one in pinned)
        )
        job.output.write_result("score", result)
        return result


def _require_alike(logs: Logs, pinned: list[Pinned], serves_incumbent: bool) -> None:
    """What is written must be one log, of the config's kind."""
    kind, pages = KINDS[logs.action.kind], [one.model.policy.spec.actions.page for one in pinned]
    if serves_incumbent and not kind.is_fixed_set:
        raise ConfigError(
            "gate.incumbent can be served only for a fixed set of actions. Use `OnlineTest` with a `logger`."
        )
    for one, page in zip(pinned, pages, strict=True):
        if bool(page) != bool(kind.item_kinds):
            raise ConfigError(f"{one.uri} {'fills' if page else 'does not fill'} a page, unlike logs.action.")
    if len({page and page.slots for page in pages}) > 1:
        raise ConfigError(f"{pinned[0].uri} and {pinned[1].uri} fill different slots, so they cannot share a test.")


def _contexts(job: Job, settings: Score, pinned: list[Pinned]) -> Table:
    logs = job.reading.logs
    is_own = bool(settings.path or settings.table)
    source: Source = settings if is_own else logs
    features = [feature for one in pinned for feature in one.model.policy.spec.features]
    ids = [name for name in (logs.id, logs.unit, logs.action.offered) if name]
    ids += [feature.name for feature in features if feature.kind == "category"]
    table = read_table(
        job.spark, source, job.cleanup, job.data, settings.where or (None if is_own else logs.where), ids
    )
    table.require({name: one.uri for one in pinned for name in one.model.policy.spec.columns})
    checks = [
        check
        for name in dict.fromkeys(feature.name for feature in features)
        for check in feature_checks(name, table.column(name), table.type_of(name), logs.allow_missing)
        if check.severity == "error"
    ]
    found = scan(table.frame, [*checks, *malformed_checks(table.frame)], [], {})
    if found.errors:
        raise InvalidDataError(found.findings, found.rows, found.invalid_rows)
    return table


def _log_columns(config: Config, table: Table, pinned: list[Pinned], parts: Mapping[str, Column]) -> list[Column]:
    """Under the names that `logs` gives them. Feedback already in the table was for another action, so it goes."""
    logs, online, model = config.logs, config.online or Online(), F.col("model")
    is_listed = pinned[0].model.policy.spec.actions.page and not parts
    logarithm = F.transform("propensity", lambda one: F.log(one)) if is_listed else F.log("propensity")
    added = {
        **parts,
        logs.action.column: F.col("action"),
        logs.propensity.logged_column: logarithm if logs.propensity.scale == "log" else F.col("propensity"),
        online.model or "model_uri": F.lit([one.uri for one in pinned])[model.cast("int")],
    }
    if parts and logs.id and table.find(logs.id):  # each row needs an id of its own
        added[logs.id] = F.concat_ws("/", table.ids(logs.id), *parts.values())
    if logs.propensity.of_action and not config.score.online_test:
        is_it = _is_action(logs.propensity.of_action, pinned[0])
        added[logs.propensity.logged_column] = F.when(is_it, F.col("propensity")).otherwise(1 - F.col("propensity"))
    if config.score.online_test:
        added[online.arm] = F.when(model == 1, CHALLENGER_ARM).otherwise(CONTROL_ARM)
    if logs.propensity.distribution:
        added |= _distribution(logs, table, pinned)
    stale = [
        *added,
        online.arm,
        logs.weight,
        logs.propensity.unused,
        *logs.loggers.values(),
        logs.feedback.column,
        *(one.column for one in config.gate.guardrails),
    ]
    gone = {normalised(name) for name in stale if name}
    kept = [F.col(alias).alias(name) for name, alias in table.aliases.items() if normalised(name) not in gone]
    return [*kept, *(column.alias(name) for name, column in added.items())]


def _is_action(action: str, pinned: Pinned) -> Column:
    """By its meaning, since the config may say 1 where the model says true."""
    ids, kind = pinned.model.policy.spec.actions.ids, from_arrow_type(pinned.model.policy.output_types()["action"])
    if (position := Vocabulary(ids, "action").positions(pa.array([action]))[0]) < 0:
        raise ConfigError(f"logs.propensity.of_action is {action!r}, which is none of {list(ids[:10])}.")
    return as_id(F.col("action"), kind) == F.lit(ids[int(position)])


def _distribution(logs: Logs, table: Table, pinned: list[Pinned]) -> dict[str, Column]:
    """In the order in which `logs.propensity` will read it, which need not be the policy's."""
    name, ids, probabilities = logs.propensity.distribution or "", logs.propensity.actions, F.col("probabilities")
    if isinstance(ids, str) and normalised(ids) != normalised(logs.action.offered or ""):
        return {name: probabilities, ids: F.col("actions")}
    if logs.action.candidates:
        return {name: probabilities} | ({} if isinstance(ids, str) else {"actions": F.col("actions")})
    own = sorted({action for one in pinned for action in one.model.policy.spec.actions.ids})
    if isinstance(ids, str):
        order = ids_in(table, ids, logs.action.id_field)
    else:
        listed = ids or tuple(map(str, range(max(int(action) if action.isdigit() else 0 for action in own) + 1)))
        if unlisted := [action for action in own if action not in listed]:
            raise ConfigError(
                f"logs.propensity.actions must list every action of the model, and lacks {unlisted[0]!r}."
            )
        order = F.lit(list(listed))
    kind = from_arrow_type(pinned[0].model.policy.output_types()["actions"].value_type)
    by_id = F.map_from_arrays(F.transform("actions", lambda action: as_id(action, kind)), probabilities)
    in_order = F.transform(order, lambda action: F.coalesce(F.try_element_at(by_id, action), F.lit(0.0)))
    return {name: in_order} | ({} if isinstance(ids, str) else {"actions": order})
