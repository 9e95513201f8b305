"""Recording a decision: in the `output` folder, and on the candidate's version in MLflow."""

from mlflow.entities.model_registry import ModelVersion

from crm_spark.estimation.decision import Decision
from crm_spark.findings import without_examples
from crm_spark.report.page import render_review_page
from crm_spark.report.summary import lift_basis, plain_summary
from crm_spark.report.text import version_summary
from crm_spark.results import GateResult
from crm_spark.stages.job import Job
from crm_spark.tracking.decisions import record_decision
from crm_spark.tracking.registry import PinnedModel


def publish_decision(
    job: Job,
    candidate: PinnedModel,
    version: ModelVersion,
    decision: Decision,
    keys: tuple[str, str],
    sketch: list[str],
) -> GateResult:
    """Write a decision to `output` and to MLflow, move `challenger` by its verdict, and return the gate's result.

    `keys` name this attempt and the decision. `sketch` is a sample of hashes of the rows that were judged.
    """
    job.report_progress("Recording the decision")
    attempt, _ = keys
    page = render_review_page(decision, candidate.model.training)
    result = write_decision(job, decision, attempt, page)
    record_decision(job.store, version, decision, keys, sketch, page, version_summary(decision))
    return result


def write_decision(job: Job, decision: Decision, attempt: str, page: str) -> GateResult:
    """Write a decision, without any row's values, and its review page to `output`, and return the gate's result."""
    content = without_examples(decision).model_dump_json(indent=2)
    return GateResult(
        **dict(decision.judgement),
        summary=plain_summary(decision),
        explanation=decision.explanation,
        lift_basis=lift_basis(decision),
        **dict(decision.arms),
        **decision.lineage.model_dump(include={"model_uri", "champion_uri", "earlier_attempts"}),
        decision=job.output.write(f"decisions/{file_stem(decision, attempt)}.json", content.encode()),
        report=job.output.write("report.html", page.encode()),
    )


def file_stem(decision: Decision, attempt: str) -> str:
    """Return the name that a decision's files share: the version's number, and the attempt."""
    version_number = decision.lineage.model_uri.rpartition("/")[2]
    return f"v{version_number}-{attempt}"
