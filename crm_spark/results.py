"""What each command returns. `model_dump_json()` of a result is what `--json` prints.

The docstrings here, and the comments beside the fields, are published on the API page.
"""

import datetime
from typing import Literal

from crm_spark.estimation.advice import Advice
from crm_spark.estimation.arms import ArmResults
from crm_spark.estimation.decision import Explanation, Judgement
from crm_spark.estimation.estimators import Estimate
from crm_spark.estimation.online import OnlineVerdict, Readout
from crm_spark.estimation.plan import Outcome
from crm_spark.estimation.rules import Rule, Verdict
from crm_spark.estimation.rules.base import Look
from crm_spark.estimation.statistics import SegmentValue
from crm_spark.estimation.summary import PolicySummary
from crm_spark.findings import Finding, Record

FOLDS = ("train", "select", "gate")
TRAINING_FORMAT_VERSION = 3

# The steps that `advance` can take.
Action = Literal[
    "trained",
    "gathered",
    "challenger",
    "testing",
    "ready",
    "promoted",
    "refreshed",
    "rolled_back",
    "retired",
    "waiting",
]


class InitResult(Record):
    """The config that `init` drafted."""

    config: str  # YAML
    guesses: tuple[str, ...]  # what was guessed about each key, for you to check
    open_keys: tuple[str, ...]  # the config is refused until these are settled
    notices: tuple[str, ...] = ()  # what the table shows that you should know, such as a split that changed


class RowCounts(Record):
    """Where the source's rows went. `found` is the sum of the counts after it."""

    files: int | None = None  # None for a DataFrame or a database
    found: int
    skipped: int = 0  # empty rows, and lines that are not labelled events
    filtered: int = 0  # by `logs.where`
    outside_window: int = 0  # of `since` and `until`, or of `evaluate.partitions`
    immature: int = 0  # too recent for their feedback to be complete
    broken_days: int = 0  # which `advance` leaves out
    quarantined: int = 0  # invalid, and set aside
    other_folds: int = 0  # outside `evaluate.fold`
    used: int


class ValidateResult(ArmResults):
    """What `validate` found in a log, and if it is valid, each action's mean feedback."""

    rows: int | None  # None if an error kept the rows from being counted
    invalid_rows: int | None
    findings: tuple[Finding, ...]
    quarantined_rows: int = 0  # counted in `rows` and `invalid_rows` too
    row_counts: RowCounts | None = None

    @property
    def is_valid(self) -> bool:
        """Whether the log is usable: no finding is an error."""
        return all(finding.severity != "error" for finding in self.findings)


class EvaluatedPolicy(PolicySummary):
    """One policy's estimates from `evaluate`, with what the gate would say of it on these rows. Nothing is promoted."""

    verdict: Verdict
    findings: tuple[Rule, ...]  # the gate's rules, passed and failed
    next_step: Advice
    model_uri: str | None = None  # where the policy is a stored model


class EvaluatedSegment(Record):
    """Each policy's estimates within one segment of the log."""

    key: dict[str, SegmentValue]  # the segment's value of each column
    rows: int
    policies: dict[str, PolicySummary]  # by name


class EvaluateResult(Record):
    """Each policy's estimates, on the whole log and in each segment."""

    rows: int
    rows_scanned: int  # fewer than `rows` where stored statistics were reused
    outcome: Outcome  # the feedback that the estimates are of
    confidence: float
    policies: dict[str, EvaluatedPolicy]  # by name
    segments: tuple[EvaluatedSegment, ...] = ()
    findings: tuple[Finding, ...] = ()
    statistics: str  # the path of the Parquet file of statistics behind the estimates
    row_counts: RowCounts | None = None
    source: str | None = None  # the log's place, and its version if it has one
    summary: tuple[str, ...] = ()  # a plain sentence on each policy
    champion: str | None = None  # the name of the one that the others are compared with


class SplitRule(Record):
    """How a log's rows were divided into the train, select and gate folds.

    A row is placed by its key's hash on [0, 1), or by its time in seconds.
    """

    by: Literal["hash", "time"]
    key: str
    seed: int
    select_from: float  # rows below this are in the train fold
    gate_from: float  # rows from this on are in the gate fold
    columns: tuple[str, ...] = ()  # without an id, those by which a file is known, whatever its name
    select_share: float = 0.0  # in a split by time, the select fold also has this share of the earlier rows, by hash

    @property
    def is_forward(self) -> bool:
        """Whether every row of the gate fold is later than every other row."""
        return self.by == "time" and self.select_share > 0


class SweepRun(Record):
    """One candidate of a sweep: its settings, its S_j check, and its value on the select fold.

    A setting that does not apply to the run is None.
    """

    run_id: str | None = None  # in MLflow
    learner: str = "network"
    objective: str
    translation: float | None = None  # BanditNet's λ
    variance_penalty: float | None = None  # POEM's κ
    clip: float | None = None  # at which training cut the importance weights
    smoothing: float | None = None  # of the log-smoothing objective
    weight_decay: float | None = None
    input_noise: float | None = None  # in standard deviations of the inputs
    embedding_rate: float | None = None  # the share of the full learning rate at which embedding tables move
    model: str | None = None  # for a reward model that is not one network: what it is
    half_life: float | None = None  # in days, of a row's weight, where the model found one in the data
    follows_baseline: bool = False  # then λ is the mean of a translation that differs from row to row
    stiffness: float | None = None  # the strength of a penalty that holds the training S at 1
    revival: float | None = None  # how much gradient is left to a rewarded action whose probability has vanished
    kept_epoch: float  # the epoch whose weights were kept
    normaliser_train: Estimate = Estimate()  # S, the mean importance weight, on the train fold
    normaliser_band: tuple[float, float] | None = None  # the range that the S_j check allows it
    normaliser_select: Estimate = Estimate()  # S on the select fold
    ess_train: float | None = None  # the effective sample size on the train fold
    ess: float | None = None  # this and the next three are on the select fold
    ips: Estimate = Estimate()
    snips: Estimate = Estimate()
    doubly_robust: Estimate = Estimate()
    score: float | None = None  # what runs are ranked by. Higher is better, even for a loss
    failed: bool = False  # training diverged
    discarded: str | None = None  # why the run could not win
    warning: str | None = None
    selected: bool = False  # it won

    @property
    def label(self) -> str:
        """A short name for tables and plots, such as `banditnet λ=0.9`."""
        words = [self.objective]
        if self.translation is not None:
            words.append(f"λ={self.translation:g}")
        if self.variance_penalty is not None:
            words.append(f"κ={self.variance_penalty:g}")
        if self.model:
            words.append(f"({self.model})")
        if self.stiffness:
            words.append("(held at S=1)")
        return " ".join(words)


class Memory(Record):
    """How to recognise the rows that a model was trained on, beside the hashes in its `seen_rows`."""

    columns: tuple[str, ...]  # hashed as the table holds them, whatever their roles
    by_chance: float = 0.0  # about the share of new rows that would match a hash
    # Where rows are too alike for a sample: sums over all of them, of their hashes without and with their folds.
    totals: tuple[int, int] | None = None


class SweepOrigin(Record):
    """The sweep of `advance` whose winner a model is, or is a nightly refit of."""

    run_id: str  # in MLflow, where the winner is stored
    frozen_at: float  # it read the rows before this time, in seconds since 1970
    software_version: str
    is_reward_model: bool  # the winner is the model's reward model too


class Training(Record):
    """The record that is stored with a model: how it was trained, and which rows it has seen."""

    format_version: int = TRAINING_FORMAT_VERSION
    source: str  # the log's place
    data_fingerprint: str | None
    split: SplitRule
    folds: dict[str, int]  # the rows in each
    outcome: Outcome  # the feedback that it was trained on
    logged: float | None  # the logger's mean on the select fold
    sweep: tuple[SweepRun, ...]
    notes: tuple[Finding, ...] = ()
    is_refitted: bool = False  # the winner was fitted again, on the train and select folds together
    memory: Memory | None = None  # format version 1 has none
    choices: int = 1  # a registered policy may have been chosen among so many, on the rows that will judge it
    recipe: str | None = None  # a hash of the settings that shaped it
    frozen_at: float | None = None  # under `advance`, it read the rows before this time, in seconds since 1970
    origin: SweepOrigin | None = None


class TrainResult(Training):
    """What `train` did: its sweep, and the model version that the winner became."""

    run_id: str  # in MLflow
    model_uri: str | None  # None if no model was registered
    tracking_uri: str
    reused: bool = False  # the same config and data had been trained on already
    row_counts: RowCounts | None = None


class LiftBasis(Record):
    """What the lifts in a result's summary and rules are of, and what they are over."""

    outcome: Outcome  # the feedback as it is judged: after any cap, and in money if costs give it a value
    counted: str  # what a mean is over, such as "decisions"
    rival: str  # the policy that the candidate had to beat, in words
    segment_rival: str  # the same for the segments, which are never compared with the best single action
    confidence: float  # of the intervals


class GateResult(ArmResults, Judgement):
    """The gate's judgement of a model version, and where it is stored."""

    summary: tuple[str, ...] = ()  # the plain sentences that open the review page
    explanation: Explanation | None = None
    lift_basis: LiftBasis | None = None
    model_uri: str | None = None
    champion_uri: str | None = None
    earlier_attempts: int = 0  # decisions that had already used some of these rows
    decision: str | None = None  # the stored decision's path
    report: str | None = None  # the review page's path
    row_counts: RowCounts | None = None

    @property
    def has_invalid_data(self) -> bool:
        """Whether the model was rejected because the log is invalid, with no rows judged."""
        return self.verdict == "reject" and self.policy is None


class RunResult(TrainResult, GateResult):
    """What `train` and `gate` return, together."""


class Move(Record):
    """The record of an alias, such as `champion`, moving from one model version to another."""

    alias: str
    before: str | None  # the URI of the version that had it, if any
    after: str | None  # the URI of the version that has it now, if any
    who: str
    when: str  # in ISO 8601
    why: str
    forced: bool = False


class MoveResult(Record):
    """What `promote` or `rollback` did."""

    champion_uri: str | None  # the champion afterwards
    move: Move | None  # None if nothing was changed
    message: str
    verdict: OnlineVerdict = "go"  # `wait` or `stop` where the online test held a promotion back


class ReadoutResult(Readout):
    """One look at an online test."""

    model_uri: str  # the challenger
    champion_uri: str | None
    rows: int
    findings: tuple[Finding, ...] = ()
    row_counts: RowCounts | None = None
    source: str | None = None  # the log's place, and its version if it has one


class AdvanceResult(Record):
    """The step that `advance` took."""

    action: Action
    message: str
    summary: tuple[str, ...] = ()  # during a trial: what the candidate does and gains, and what to do next
    verdict: Verdict | OnlineVerdict | None = None  # the gate's during a trial, and the readout's during a test
    model_uri: str | None = None
    champion_uri: str | None = None
    rows: int = 0  # of evidence so far, or in the online test
    candidate: int | None = None  # its number among those that `advance` has frozen
    alpha: float | None = None  # the candidate's share of the error rate
    looks: tuple[Look, ...] = ()
    findings: tuple[Rule, ...] = ()
    decision: str | None = None  # the stored decision's path
    report: str | None = None  # the review page's path
    readout: ReadoutResult | None = None
    is_healthy: bool = True  # false on an alarm: a broken day, a stalled feed, a flaw in the log, or a harmful champion
    lift: Estimate | None = None  # of the champion over the holdout, as `status` gives it


class ActionStatus(Record):
    """One action in the last week of healthy days."""

    share: float  # of the decisions
    reward: Estimate  # the mean feedback where it was chosen, which is not what it would earn for everyone


class DayStatus(Record):
    """One whole, mature day of a live log."""

    date: datetime.date  # in UTC
    rows: int
    is_healthy: bool
    reward: float  # the mean feedback of all the rows
    champion_reward: float | None  # of the rows that the champion's recipe decided
    holdout_reward: float | None
    shares: dict[str, float]  # of the commonest actions


class StatusResult(Record):
    """Whether the champion is healthy, what it has earned, and how each action is doing."""

    champion: str | None  # its URI
    is_healthy: bool  # no finding is a warning or an error
    summary: tuple[str, ...] = ()  # the plain sentences that open the page
    findings: tuple[Finding, ...]
    outcome: Outcome  # the feedback that the figures are of
    lift: Estimate | None  # of a decision over the holdout's, since the recipe was promoted. Positive is better
    decisions: int  # that the champion's recipe made on the days of that comparison
    actions: dict[str, ActionStatus]  # the 50 commonest, by id
    days: tuple[DayStatus, ...]
    report: str | None = None  # the page's path


class RegisterResult(Record):
    """The model version that `register` made."""

    model_uri: str
    policy: str  # in words
    reused: bool = False  # the same policy had been registered already


class DoctorResult(Record):
    """What `doctor` found: one finding for each check, whose severity is `info` if it passed."""

    findings: tuple[Finding, ...]

    @property
    def is_ready(self) -> bool:
        """Whether no check ended in an error."""
        return all(finding.severity != "error" for finding in self.findings)


class GraphInput(Record):
    """One input of an exported ONNX graph."""

    name: str
    type: Literal["double", "int64", "string"]
    shape: tuple[int | None, ...]  # the rows come first. A dimension that is None may have any length
    missing_text: str | None = None  # what a string input takes for a missing value


class ExportResult(Record):
    """The ONNX graph that `export` wrote, and what a service must send it."""

    model_uri: str
    path: str
    inputs: tuple[GraphInput, ...]
    outputs: tuple[str, ...]
    largest_difference: float  # from the served model's probabilities, on made-up rows
    findings: tuple[Finding, ...] = ()


class ScoreResult(Record):
    """Where `score` wrote its decisions."""

    rows: int
    path: str
    model_uris: tuple[str, ...]  # the versions that decided
    findings: tuple[Finding, ...] = ()  # they count every context that got no decision
