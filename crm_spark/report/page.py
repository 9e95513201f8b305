"""The review page: one HTML file with no script and nothing to fetch."""

import base64

from jinja2 import Environment, PackageLoader, StrictUndefined

from crm_spark.estimation.decision import Decision
from crm_spark.results import Training

from . import plots, text


def review_page(decision: Decision, training: Training) -> str:
    environment = Environment(loader=PackageLoader("crm_spark", "report"), autoescape=True, undefined=StrictUndefined)
    for function in (text.number, text.with_error, text.estimates_of, text.segment_name, text.run_status):
        environment.filters[function.__name__] = function
    policy, images = decision.judgement.policy, {"sweep": plots.sweep_plot(training)}
    policy = policy if policy is not None and policy.rows else None
    if policy is not None:
        images |= {
            "lift": plots.lift_plot(policy, decision.evidence.settings.min_lift),
            "weights": plots.weights_plot(policy),
        }
    return environment.get_template("page.html.j2").render(
        judgement=decision.judgement,
        policy=policy,
        lineage=decision.lineage,
        evidence=decision.evidence,
        training=training,
        images={name: "data:image/png;base64," + base64.b64encode(png).decode() for name, png in images.items()},
    )
