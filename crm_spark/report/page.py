"""The review page: one HTML file with no script and nothing to fetch."""

import base64

from jinja2 import Environment, PackageLoader, StrictUndefined

from crm_spark.estimation.decision import Decision
from crm_spark.estimation.statistics import DAY
from crm_spark.estimation.summary import PolicySummary
from crm_spark.findings import without_examples
from crm_spark.results import Training

from . import plots, text
from .summary import lift_basis, meaning_of_verdict, plain_summary
from .tables import arm_tables, limits_table, rules_table, segments_table

FILTERS = {
    "confidence": text.format_confidence,
    "number": text.format_number,
    "with_error": text.format_estimate,
    "estimates_by_title": text.estimates_by_title,
    "plain_name": text.plain_name,
    "run_status": text.format_run_status,
}


def render_review_page(decision: Decision, training: Training) -> str:
    """Return the HTML of the review page for a decision, and for the training of the model that it judged.

    The page is stored in MLflow, so its findings quote none of the log's values.
    """
    decision, training = without_examples((decision, training))
    policy = decision.judgement.policy
    if policy is not None and not policy.rows:
        policy = None
    images = _draw_plots(decision, training, policy)
    basis = lift_basis(decision)
    environment = Environment(loader=PackageLoader("crm_spark", "report"), autoescape=True, undefined=StrictUndefined)
    environment.filters.update(FILTERS)
    return environment.get_template("page.html.j2").render(
        judgement=decision.judgement,
        policy=policy,
        summary=plain_summary(decision),
        meaning=meaning_of_verdict(decision.judgement),
        arm_tables=arm_tables(decision.arms),
        rules_table=rules_table(decision.explanation, basis, bool(decision.judgement.limits)),
        limits_table=limits_table(decision.judgement.limits, basis),
        segments_table=segments_table(decision.judgement.segments, basis),
        why_it_won=text.describe_sweep(training),
        explanation=decision.explanation,
        lineage=decision.lineage,
        evidence=decision.evidence,
        training=training,
        images={name: "data:image/png;base64," + base64.b64encode(png).decode() for name, png in images.items()},
    )


def _draw_plots(decision: Decision, training: Training, policy: PolicySummary | None) -> dict[str, bytes]:
    """Return each plot that the decision has figures for, as a PNG, by its name in the template."""
    evidence = decision.evidence
    images = {}
    if training.sweep:
        images["sweep"] = plots.sweep_plot(training)
    if policy is not None:
        images["lift"] = plots.lift_plot(decision)
        images["weights"] = plots.weights_plot(policy)
    fewest_days = 1 if evidence.trial else 2
    if len(evidence.statistics.tables.get(DAY, ())) >= fewest_days:
        images["days"] = plots.days_plot(evidence)
    curve = decision.judgement.budget_curve
    if len(curve) > 1 and evidence.plan.costs:
        images["budget"] = plots.budget_plot(curve, evidence.plan.costs.budget)
    return images
