"""The review page: one HTML file with no script and nothing to fetch."""

import base64

from jinja2 import Environment, PackageLoader, StrictUndefined

from crm_spark.estimation.decision import Decision
from crm_spark.estimation.statistics import DAY
from crm_spark.findings import without_examples
from crm_spark.results import Training

from . import plots, text
from .summary import plain_summary


def review_page(decision: Decision, training: Training) -> str:
    decision, training = without_examples((decision, training))
    environment = Environment(loader=PackageLoader("crm_spark", "report"), autoescape=True, undefined=StrictUndefined)
    for function in (text.number, text.with_error, text.estimates_of, text.segment_name, text.run_status):
        environment.filters[function.__name__] = function
    policy, images = decision.judgement.policy, {"sweep": plots.sweep_plot(training)} if training.sweep else {}
    policy = policy if policy is not None and policy.rows else None
    if policy is not None:
        images |= {
            "lift": plots.lift_plot(decision),
            "weights": plots.weights_plot(policy),
        }
    if len(decision.evidence.statistics.tables.get(DAY, ())) > (not decision.evidence.trial):
        images["days"] = plots.days_plot(decision.evidence)
    if len(curve := decision.judgement.budget_curve) > 1 and (costs := decision.evidence.plan.costs):
        images["budget"] = plots.budget_plot(curve, costs.budget)
    return environment.get_template("page.html.j2").render(
        judgement=decision.judgement,
        policy=policy,
        summary=plain_summary(decision),
        explanation=decision.explanation,
        lineage=decision.lineage,
        evidence=decision.evidence,
        training=training,
        images={name: "data:image/png;base64," + base64.b64encode(png).decode() for name, png in images.items()},
    )
