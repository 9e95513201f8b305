"""Drafting the `logs` section for a log in one of Vowpal Wabbit's formats."""

from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from crm_spark.config.logs import VW_DEFAULTS, Source
from crm_spark.logs.actions.continuous import rounded_range
from crm_spark.logs.sources.readers import spark_paths_of
from crm_spark.logs.sources.vowpal.syntax import detect_format
from crm_spark.policy.actions.kinds import KINDS

from .feedback import feedback_range
from .survey import Survey
from .yaml_line import ConfigLine

SNIFFED_LINES = 20
SNIFFED_CHARACTERS = 1 << 20


def sniff_vw_format(spark: SparkSession, source: Source) -> str | None:
    """Return the format that the source's first lines show, if any. Pages and numbers have no file extension."""
    lines = spark.read.text(spark_paths_of(spark, source)).select(F.substring("value", 1, SNIFFED_CHARACTERS))
    return detect_format([row[0].removeprefix("\ufeff") for row in lines.take(SNIFFED_LINES)])


def vw_lines(vw_format: str, survey: Survey) -> list[ConfigLine]:
    """Return the lines of `logs`. The format fixes the roles, so only the ranges and optional columns are left."""
    defaults = VW_DEFAULTS[vw_format]
    facts = {column.name: column for column in survey.columns}
    cost = survey.with_extremes(facts["cost"])
    lines = [ConfigLine("loss", {"range": feedback_range(cost)}, "it must hold every cost that is possible")]
    if KINDS[defaults["action"].get("kind", "fixed")].has_density:
        note = "it must hold every value that the logger could choose"
        lines.append(ConfigLine("action", {"range": rounded_range(survey.with_extremes(facts["action"]))}, note))
    complete = {column.name for column in survey.columns if column.known == column.rows}
    if "event_id" in complete:
        lines.append(ConfigLine("id", "event_id"))
    if "timestamp" in complete:
        lines.append(ConfigLine("time", "timestamp"))
    if "probabilities" in complete:
        lines.append(ConfigLine("propensity", defaults["propensity"] | {"distribution": "probabilities"}))
    if any(note.check == "eligible_unused" for note in survey.notes):
        lines.append(ConfigLine("action", {"eligible": "eligible"}))
    return lines
