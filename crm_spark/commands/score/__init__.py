"""`score`: decide on a table of contexts, and write what becomes the next log once feedback is joined."""

from crm_spark.config import ConfigSource, load_config
from crm_spark.config.path_checks import require_score_apart
from crm_spark.findings import info
from crm_spark.io.credentials import public_uri
from crm_spark.results import ScoreResult
from crm_spark.stages.job import Data, Progress, Spark, open_job

from .contexts import check_contexts, read_contexts
from .models import read_lineup, served_arms
from .writing import decide_and_publish, mark_finished, named_destination, publish_under_output

NO_CHAMPION = info("no_champion", "There is no champion, so the incumbent decided.")


def score(
    config: ConfigSource, spark: Spark = None, data: Data = None, *, on_progress: Progress | None = None
) -> ScoreResult:
    """Decide for each context, as the served model would. The decisions appear whole or not at all.

    Contexts come from `score.path` or `score.table`, else from the log. Each run draws afresh, but a retry never gives
    a context a second decision. Where `advance` runs, it also serves the holdout, any test, and the incumbent while
    there is no champion.
    """
    config = load_config(config)
    require_score_apart(config)
    with open_job(config, spark, data, on_progress) as job:
        destination = named_destination(job, config)

        job.report_progress("Loading the models")
        lineup = read_lineup(job, config)
        job.require_package_on_executors()
        table, notes = read_contexts(job, config, [pinned.model.policy.spec for pinned in lineup.models])
        if destination:
            destination.require_apart_from(table.whole)
        models = served_arms(job, config, lineup, table)
        specs = {served.arm.uri: served.policy.spec for served in models}
        if not lineup.models:
            notes.append(NO_CHAMPION)
        has_old_times = job.data is None and not (config.score.path or config.score.table)
        contexts = check_contexts(config, table, specs, notes, has_old_times)

        job.report_progress("Deciding")
        if destination:
            path = public_uri(config.score.output or "")
            rows, findings = decide_and_publish(config, contexts, models, destination)
        else:
            path, rows, findings = publish_under_output(job, config, contexts, models)
        uris = tuple(served.arm.uri for served in models)
        result = ScoreResult(rows=rows, path=path, model_uris=uris, findings=(*contexts.findings, *findings))
        job.output.write_result("score", result)
        if not destination:
            mark_finished(job)
        return result
