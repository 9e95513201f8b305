"""`register`: make a constant, a rule or a foreign model a version that `gate` can judge."""

import json
from dataclasses import replace

from crm_spark import limits
from crm_spark.config import Config, ConfigSource, load_config
from crm_spark.config.schema import PolicySettings
from crm_spark.config.stages import digest
from crm_spark.config.targets import Target
from crm_spark.errors import ConfigError, InvalidDataError
from crm_spark.logs.checks.policy_inputs import check_policy_inputs
from crm_spark.logs.checks.row_check import run_checks
from crm_spark.logs.checks.validation import LogProfile
from crm_spark.logs.log import Log
from crm_spark.logs.split import fold_sizes, split_by_hash, with_folds
from crm_spark.policy.policy import Policy
from crm_spark.policy.spec import PolicyError
from crm_spark.results import RegisterResult, Training
from crm_spark.stages.job import Data, Job, Progress, Spark, open_job
from crm_spark.stages.splitting import choose_splits
from crm_spark.stages.targets import source_for
from crm_spark.stages.targets.base import WeightSource
from crm_spark.stages.targets.input_columns import with_least_digits
from crm_spark.tracking import registry
from crm_spark.tracking.model import Model
from crm_spark.tracking.store import STEP_TAG

BASELINE = "baseline"
PILOT_SHARE = 0.3
# MLflow cuts a parameter's value at 6,000 characters.
MAX_DESCRIPTION_LENGTH = 5000


def register(
    config: ConfigSource, spark: Spark = None, data: Data = None, *, policy: str, on_progress: Progress | None = None
) -> RegisterResult:
    """Register a constant, a rule or a foreign model as a version that `gate` can judge.

    `policy` names an entry of `evaluate.policies`, or is "baseline": the best single action of the last gate.
    """
    config = load_config(config)
    with open_job(config, spark, data, on_progress, exclusive=True) as job:
        source = source_for(job, policy, _find_target(job, config, policy))
        log, profile = _validate(job, source, policy)
        is_baseline = policy not in config.evaluate.policies
        job.report_progress("Registering")
        # By default it acts exactly as written.
        served = _build_served_policy(job, source, policy, log, profile).with_exploration(config.policy.even_share(0.0))
        model = Model(served, None, _training_record(job, config, log, profile, is_baseline))
        job.require_unchanged()
        result = _register_once(job, model, source.describe())
        job.output.remember_model(result.model_uri)
        job.output.write_result("register", result)
        return result


def _find_target(job: Job, config: Config, name: str) -> Target:
    """Return the policy of this name in `evaluate.policies`, or else the last gate's best single action."""
    if name in config.evaluate.policies:
        return config.evaluate.policies[name]
    if name != BASELINE:
        known = ", ".join([*config.evaluate.policies, BASELINE])
        raise ConfigError(f"--policy must name an entry of evaluate.policies, or the last gate's baseline: {known}.")
    baseline = job.output.read("baseline.json")
    if baseline is None:
        raise ConfigError("No gate under `output` has found a best single action yet. Run `crm-spark run` first.")
    return Target(constant=json.loads(baseline))


def _validate(job: Job, source: WeightSource, name: str) -> tuple[Log, LogProfile]:
    """Check the log and the policy's inputs, write the findings, and return the log with its profile."""
    profile = job.run_validation()
    log = source.prepare_log(job.splittable_log)
    scanned = run_checks(log.frame, source.checks(log), [], {})
    if scanned.errors:
        raise InvalidDataError(scanned.findings, scanned.rows, scanned.invalid_rows)
    if source.pinned:
        raise ConfigError(f"{source.pinned.uri} is a version already. Name it in gate.model.")
    profile = check_policy_inputs(log, profile, {name: source.decision_fields(log.table)})
    job.output.write_result("validate", profile.result())
    return log, profile


def _build_served_policy(job: Job, source: WeightSource, name: str, log: Log, profile: LogProfile) -> Policy:
    """Return the policy in a form that runs without Spark. Raise if it would then act otherwise on the log."""
    try:
        source.weights(log.by_slot(), profile.actions)  # refuses an action that the log never shows
        actions = log.actions.fit(profile.rows, PolicySettings())[0]
        served = source.to_servable_policy(log.table, actions)
    except PolicyError as error:
        raise ConfigError(f"{name}: {error}") from None
    served = with_least_digits(served, log.table)
    job.require_package_on_executors()
    source_columns = log.frame.select(*log.table.aliases.values(), *log.table.structs.values())
    source.require_served_alike(replace(log.table, frame=source_columns), served)
    return served


def _training_record(job: Job, config: Config, log: Log, profile: LogProfile, is_baseline: bool) -> Training:
    """Return the record that a trained model would have, which tells the gate how to split the log.

    Nothing is trained, so most rows judge. The rest size the bets, and find the best single action. The baseline was
    chosen on some of the judged rows, so its error rate is divided among the actions.
    """
    if config.split.by == "time":
        rule = choose_splits(job, log, config.split).last
    else:
        rule = split_by_hash(log, config.split)
        rule = rule.model_copy(update={"select_from": PILOT_SHARE / 2, "gate_from": PILOT_SHARE})
    sizes = fold_sizes(with_folds(log, rule))
    return Training(
        source=job.source,
        data_fingerprint=profile.fingerprint,
        split=rule,
        folds={fold: size.rows for fold, size in sizes.items()},
        outcome=log.outcomes[0],
        logged=None,
        sweep=(),
        choices=(profile.actions or limits.FIXED_ACTIONS) if is_baseline else 1,
    )


def _register_once(job: Job, model: Model, description: str) -> RegisterResult:
    """Register the model, unless the same policy with the same split is a version already."""
    store = job.store
    key = digest(registry.PinnedModel("", model).digest, model.training.split.model_dump(), model.training.choices)
    if earlier := registry.versions_with_key(store, key):
        return RegisterResult(model_uri=registry.version_uri(earlier[0]), policy=description, reused=True)
    with store.run("register", {STEP_TAG: "train", registry.TRAINING_KEY_TAG: key}) as run_id:
        store.log(run_id, {"policy": description[:MAX_DESCRIPTION_LENGTH], "source": job.source})
        uri = registry.register_model(store, run_id, model, key)
    if uri is None:  # another job came first
        uri = registry.version_uri(registry.versions_with_key(store, key)[0])
    return RegisterResult(model_uri=uri, policy=description, reused=False)
