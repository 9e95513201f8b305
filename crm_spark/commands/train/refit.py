"""The nightly refit: the winner of the last sweep, fitted again on the log as it now stands."""

from crm_spark.config.stages import SweepSettings
from crm_spark.estimation.days import DAY_SECONDS, WEEK_DAYS, date_of, day_of
from crm_spark.learning.sweep import Sweep
from crm_spark.learning.sweep_outcome import SweepOutcome
from crm_spark.logs.checks.validation import LogProfile
from crm_spark.logs.row_sketches import sketch_training_rows
from crm_spark.logs.split import fold_sizes, in_fold, with_folds
from crm_spark.policy.policy import Policy
from crm_spark.policy.spec import Actions
from crm_spark.stages.balanced_ips import balance_if_declared
from crm_spark.stages.fitting import Fitter, describe_fold, worker_count
from crm_spark.stages.job import Job
from crm_spark.tracking.model import Model
from crm_spark.tracking.registry import TRAINING_KEY_TAG, register_model
from crm_spark.tracking.runs import find_earlier_training, read_winner
from crm_spark.tracking.store import STEP_TAG
from crm_spark.version import __version__

from .fitting import before, pricing_for, served_policy

# A sweep is due once the candidates' ids that it did not know are this share of those that it did.
NEW_IDS_SHARE = 0.05


def refit(job: Job, settings: SweepSettings, profile: LogProfile, previous: Model, frozen_at: float) -> str | None:
    """Refit a model of `advance` on the rows before `frozen_at`, register it, and return its URI.

    Return None where a full sweep is due: a week after the last, for a new action or range of rewards, or if the
    refit fails.
    """
    fitting = settings.fitting
    origin = previous.training.origin
    if origin is None or origin.software_version != __version__ or fitting.train.start_from:
        return None
    if not 0 < frozen_at - origin.frozen_at < WEEK_DAYS * DAY_SECONDS:
        return None
    split = previous.training.split
    if split.is_forward:
        split = split.model_copy(update={"select_from": frozen_at, "gate_from": frozen_at})
    key = settings.key(profile.fingerprint, origin.run_id, frozen_at)
    if earlier := find_earlier_training(job.store, key):
        return earlier[1]

    log = balance_if_declared(job, with_folds(job.splittable_log, split), profile.actions)
    rows = before(in_fold(log, "train", "select"), frozen_at)
    spec, content = read_winner(job.store, origin.run_id)
    if rows.actions.action_unknown_to(spec.actions) or previous.training.outcome != log.outcomes[0]:
        return None
    job.require_package_on_executors()
    sizes = fold_sizes(log)
    count = sizes["train"].rows + sizes["select"].rows
    items = None
    if spec.actions.item_inputs.features:
        actions, items = rows.actions.fit(count, fitting.policy)
        if _has_new_candidates(actions, spec.actions):
            return None
    template = Policy(spec, {}, items=items)
    pricing = pricing_for(fitting, log, template, sizes["select"].units, is_for_loop=True)
    learners = Sweep.of(fitting, template, describe_fold(rows, count), is_for_loop=True).learners
    (winner,) = SweepOutcome.from_bytes(content, learners).candidates
    fitter = Fitter(job, fitting.train, template, worker_count(job, fitting.train, count), frozen_at)
    refitted = fitter.refit(winner, rows)
    if refitted is None:
        return None

    policy = served_policy(fitting, log, refitted, template, pricing, is_for_loop=True)
    reward_model = refitted.as_policy(template) if origin.is_reward_model else previous.reward_model
    memory, seen_rows = sketch_training_rows(log, profile.rows, spec.columns)
    facts = {"source": job.source, "data_fingerprint": profile.fingerprint, "split": split, "memory": memory}
    folds = {name: size.rows for name, size in sizes.items()}
    training = previous.training.model_copy(
        update=facts | {"folds": folds, "notes": profile.findings, "is_refitted": True, "frozen_at": frozen_at}
    )
    job.require_unchanged()
    job.store.close_abandoned_runs()
    tags = {STEP_TAG: "train", TRAINING_KEY_TAG: key, "sweep_run": origin.run_id}
    with job.store.run(f"refit to {date_of(day_of(frozen_at))}", tags) as run_id:
        job.store.log(run_id, {"source": job.source}, {"rows_train": count, "half_life": refitted.member.half_life})
        job.store.log_record(run_id, training, "training.json")
        return register_model(job.store, run_id, Model(policy, reward_model, training, seen_rows), key)


def _has_new_candidates(now: Actions, swept: Actions) -> bool:
    """Return whether the catalogue has changed since the sweep, or many candidates have ids that it did not learn."""

    def learned_ids(actions: Actions) -> set[str]:
        features = actions.item_inputs.features
        return {one for feature in features if feature.name == actions.id_field for one in feature.vocabulary}

    known = learned_ids(swept)
    return now.ids != swept.ids or len(learned_ids(now) - known) > NEW_IDS_SHARE * len(known)
