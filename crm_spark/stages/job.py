"""What every command needs: a session, the log and somewhere to write."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, TypeAlias, cast

import pandas as pd
from pyspark.errors import ArithmeticException, DateTimeException, NumberFormatException
from pyspark.sql import DataFrame, SparkSession

from crm_spark.config import Config
from crm_spark.config.logs import VW_DEFAULTS
from crm_spark.config.schema import RetrySettings
from crm_spark.config.stages import ReadSettings
from crm_spark.errors import ConfigError, CrmSparkError, InvalidDataError
from crm_spark.findings import Finding, warning
from crm_spark.io.credentials import without_credentials, without_secrets
from crm_spark.logs.checks.quarantine import quarantine_bad_rows
from crm_spark.logs.checks.validation import LogProfile, validate_log
from crm_spark.logs.fixed_logger import record_coin
from crm_spark.logs.log import Log
from crm_spark.logs.reading import read_log
from crm_spark.logs.row_counts import count_rows
from crm_spark.logs.sources.readers import describe_source
from crm_spark.logs.split import with_position_keys
from crm_spark.results import ValidateResult
from crm_spark.spark.executors import check_executors
from crm_spark.spark.session import spark_session, sql_settings
from crm_spark.spark.task_errors import policy_error_message

from .output import Output

if TYPE_CHECKING:
    from crm_spark.tracking.store import Store

# Told of each stage as it starts, and of the share of it that is done, where that is known.
Progress = Callable[[str, float | None], None]
# A DataFrame of Spark's or of pandas', in either place, replaces `logs.path`.
Spark: TypeAlias = SparkSession | DataFrame | pd.DataFrame | None
Data: TypeAlias = DataFrame | pd.DataFrame | None

SQL_SETTINGS = {
    "spark.sql.legacy.parquet.nanosAsLong": "true",
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.legacy.timeParserPolicy": "CORRECTED",
    "spark.sql.files.ignoreCorruptFiles": "false",
    "spark.sql.files.ignoreMissingFiles": "false",
    # Past the default of 100 columns, Spark stops compiling the aggregation.
    "spark.sql.codegen.maxFields": "400",
    # The optimiser would copy a filter for every subset of the renamed columns that it reads (SPARK-33152).
    "spark.sql.constraintPropagation.enabled": "false",
}
# Without these a result could be wrong, so a session that keeps other values is refused.
NEEDED_SETTINGS = (
    "spark.sql.session.timeZone",
    "spark.sql.files.ignoreCorruptFiles",
    "spark.sql.files.ignoreMissingFiles",
)


@dataclass
class Job:
    """One run of a command: its Spark session, its log, its MLflow store and its `output` folder.

    The log is read, and the store opened, on first use.
    """

    reading: ReadSettings
    attempts: RetrySettings
    open_store: Callable[[], "Store"]
    spark: SparkSession
    data: Data
    output: Output
    cleanup: ExitStack  # closed when the job ends
    on_progress: Progress | None
    notes: Sequence[Finding] = ()  # about where MLflow keeps its files
    _executors_are_checked: bool = False

    @cached_property
    def log(self) -> Log:
        """The log, not yet validated. With `logs.quarantine`, its invalid rows have been set aside."""
        self.report_progress("Reading the log")
        logs = self.reading.logs
        if logs.format in VW_DEFAULTS:  # Vowpal Wabbit's formats are parsed in Python, on the executors
            self.require_package_on_executors()
        log = read_log(self.spark, self.reading, self.cleanup, self.data)
        if logs.quarantine:
            return quarantine_bad_rows(log, logs.quarantine, self.output)
        return log

    @property
    def has_read_log(self) -> bool:
        """Whether the log has been used."""
        return "log" in vars(self)

    @cached_property
    def store(self) -> "Store":
        """The MLflow experiment and registry."""
        return self.open_store()

    @cached_property
    def splittable_log(self) -> Log:
        """The log, ready to be split into folds: rows with no id or unit are keyed by their place in their file."""
        return with_position_keys(self.log, self.log.settings.features)

    def run_validation(
        self, more_features: Sequence[str] = (), fingerprint: bool = True, also_read: Sequence[str] = ()
    ) -> LogProfile:
        """Validate the log, write validate.json, and return the log's profile. Raise if the log is invalid.

        `more_features` are checked beside `logs.features`, and `also_read` are other columns that a policy reads.
        With `fingerprint`, the profile also has a hash of the rows, by which stored work is found again.
        """
        log = self.splittable_log if fingerprint else self.log
        self.report_progress("Validating")
        features = list(dict.fromkeys([*log.settings.features, *more_features]))
        profile = validate_log(
            log,
            features,
            segments=self.reading.segments,
            fingerprint=fingerprint,
            also_read=also_read,
            takes_census=True,
        ).require_valid()
        if profile.design and log.actions.is_one_choice:
            record_coin(log)
        profile = replace(profile, counts=count_rows(log.table, profile.rows))
        self.output.write_result("validate", profile.result())
        return profile

    @property
    def source(self) -> str:
        """Where the log comes from, with its version once it has been read."""
        place = "a DataFrame" if self.data is not None else describe_source(self.reading.logs)
        if self.has_read_log and self.log.table.version:
            return f"{place} ({self.log.table.version})"
        return place

    def require_unchanged(self) -> None:
        """Raise if a table of the log has changed since it was read. Call it before storing what was learned."""
        if self.has_read_log:
            self.log.table.require_unchanged()

    def report_validation(self, result: ValidateResult) -> ValidateResult:
        """Write a validation's result to MLflow and to `output`, and return it.

        The findings still stand if MLflow is down, so that only adds a warning to them.
        """
        from crm_spark.tracking.runs import log_validation

        try:
            log_validation(self.store, self.source, result)
        except Exception as error:
            message = f"The findings could not be logged to MLflow: {without_credentials(str(error))[:300]}"
            note = warning("not_logged", message)
            result = result.model_copy(update={"findings": (*result.findings, note)})
        self.output.write_result("validate", result)
        return result

    def require_package_on_executors(self) -> None:
        """Raise unless the executors have this version of the package. They are asked once for each job."""
        if not self._executors_are_checked:
            check_executors(self.spark)
            self._executors_are_checked = True

    def require_rows(self, validated: int, found: int) -> None:
        """Raise if a later scan `found` another number of rows than were `validated`."""
        if found != validated:
            raise CrmSparkError(
                f"The log had {validated:,} rows when it was validated, and has {found:,} now. Run again on a source "
                "that stays the same, such as a table version, a closed date window or a checkpointed DataFrame."
            )

    def report_progress(self, name: str, share: float | None = None) -> None:
        """Tell the caller which stage is under way, and what share of it is done if that is known."""
        if self.on_progress is not None:
            self.on_progress(name, share)


def session_and_data(spark: Spark, data: Data) -> tuple[SparkSession | None, Data]:
    """Return the session and the DataFrame among a command's arguments, where a DataFrame may be in either place.

    A Spark DataFrame brings its own session.
    """
    # Told by an attribute, since Spark 3.5's Connect classes do not derive from the classic ones.
    if hasattr(spark, "columns"):
        session = None
        data = cast(Data, spark)
    else:
        session = cast(SparkSession | None, spark)
    if data is None or isinstance(data, pd.DataFrame):
        return session, data
    return data.sparkSession, data


@contextmanager
def open_job(
    config: Config, spark: Spark, data: Data, on_progress: Progress | None, exclusive: bool = False
) -> Iterator[Job]:
    """Yield a command's job, on a session that has this package's SQL settings, and clean up afterwards.

    Commands that register or judge a version set `exclusive`. That locks `output` against other such jobs, and checks
    MLflow before Spark starts.
    """
    given_session, data = session_and_data(spark, data)
    output = Output(config.output)
    announce = on_progress or (lambda stage, share: None)

    @cache
    def open_store() -> "Store":
        from crm_spark.tracking.store import Store

        return Store.open(config)

    with ExitStack() as cleanup:
        notes = []
        if exclusive:
            cleanup.enter_context(output.lock())
            announce("Checking MLflow", None)
            notes = _check_store(open_store())
        if not (given_session or SparkSession.getActiveSession()):
            announce("Starting Spark", None)
        session = cleanup.enter_context(spark_session(config.name, config.spark, given_session))
        cleanup.enter_context(sql_settings(session, SQL_SETTINGS, NEEDED_SETTINGS))
        job = Job(
            reading=config.narrowed_to(ReadSettings),
            attempts=config.train.narrowed_to(RetrySettings),
            open_store=open_store,
            spark=session,
            data=data,
            output=output,
            cleanup=cleanup,
            on_progress=on_progress,
            notes=notes,
        )
        with _explain_errors(job, config):
            yield job


@contextmanager
def _explain_errors(job: Job, config: Config) -> Iterator[None]:
    """Turn an error of the block into one that the user can act on, and that shows none of the config's secrets.

    The findings on an invalid log are also reported to MLflow and to `output`.
    """
    try:
        yield
    except InvalidDataError as error:
        job.report_validation(failed_validation_result(error))
        raise
    except (ArithmeticException, DateTimeException, NumberFormatException) as error:
        reason, _, sql_context = str(error).partition("\n== SQL")
        if not sql_context:
            raise
        sql = sql_context.splitlines()[1].strip()
        raise ConfigError(f"The SQL {sql!r} fails on some rows. Guard it with CASE or NULLIF. {reason}") from None
    except Exception as error:
        if task_message := policy_error_message(error):
            raise ConfigError(without_secrets(task_message, config.model_dump())) from None
        message = without_secrets(str(error), config.model_dump())
        if message == str(error):
            raise
        error_type = type(error) if isinstance(error, CrmSparkError) else RuntimeError
        raise error_type(message) from None


def _check_store(store: "Store") -> list[Finding]:
    """Raise if MLflow cannot take a model, and return any notes about where it keeps its files."""
    from crm_spark.tracking.access import check_artifact_access, check_registry_access

    check_registry_access(store)  # its warning is for `doctor`, since this job will settle it
    return check_artifact_access(store)


def failed_validation_result(error: InvalidDataError) -> ValidateResult:
    """Return the result that `validate` gives for a log that raised this error."""
    return ValidateResult(rows=error.rows, invalid_rows=error.invalid_rows, findings=tuple(error.findings))
