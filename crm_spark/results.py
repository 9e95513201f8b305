"""What each step returns. `model_dump_json()` of a result is what `--json` prints."""

from typing import Literal

from crm_spark.estimation.advice import Advice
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
TRAINING_FORMAT_VERSION = 2

Action = Literal["trained", "gathered", "challenger", "testing", "ready", "promoted", "retired", "waiting"]


class InitResult(Record):
    """A drafted config."""

    config: str  # YAML
    guesses: tuple[str, ...]
    open_keys: tuple[str, ...]  # the config is refused until these are settled


class RowCounts(Record):
    """Where the source's rows went. `found` is the sum of the counts after it."""

    files: int | None = None  # None for a DataFrame or a database
    found: int
    skipped: int = 0  # empty rows, and lines that are not labelled events
    filtered: int = 0  # by `logs.where`
    outside_window: int = 0  # of `since` and `until`, or of `evaluate.partitions`
    immature: int = 0
    quarantined: int = 0
    other_folds: int = 0  # than `evaluate.fold`
    used: int


class ValidateResult(Record):
    """What `validate` found. The log is usable if `is_valid`."""

    rows: int | None
    invalid_rows: int | None
    findings: tuple[Finding, ...]
    quarantined_rows: int = 0  # counted in `rows` and `invalid_rows` too
    row_counts: RowCounts | None = None

    @property
    def is_valid(self) -> bool:
        return all(finding.severity != "error" for finding in self.findings)


class EvaluatedPolicy(PolicySummary):
    """With what the gate would say of it on these rows. Nothing is promoted."""

    verdict: Verdict
    findings: tuple[Rule, ...]
    next_step: Advice
    model_uri: str | None = None


class EvaluatedSegment(Record):
    key: dict[str, SegmentValue]
    rows: int
    policies: dict[str, PolicySummary]


class EvaluateResult(Record):
    """Each policy's estimates, on the whole log and in each segment."""

    rows: int
    rows_scanned: int
    outcome: Outcome
    confidence: float
    policies: dict[str, EvaluatedPolicy]
    segments: tuple[EvaluatedSegment, ...] = ()
    findings: tuple[Finding, ...] = ()
    statistics: str
    row_counts: RowCounts | None = None
    source: str | None = None  # the log's place, and its version if it has one


class SplitRule(Record):
    """A row is in the train fold below `select_from`, and in the gate fold from `gate_from`: of its key's hash on
    [0, 1), or of its time in seconds.
    """

    by: Literal["hash", "time"]
    key: str
    seed: int
    select_from: float
    gate_from: float
    columns: tuple[str, ...] = ()  # without an id, those by which a file is known, whatever its name


class SweepRun(Record):
    """One run of a sweep, with its S_j check and its value on the select fold."""

    run_id: str | None = None
    learner: str = "network"
    objective: str
    translation: float | None = None
    variance_penalty: float | None = None
    clip: float | None = None
    smoothing: float | None = None
    weight_decay: float | None = None
    input_noise: float | None = None
    embedding_rate: float | None = None
    model: str | None = None  # for a reward model that is not one network: what it is
    follows_baseline: bool = False  # then λ is the mean of a translation that differs from row to row
    stiffness: float | None = None
    revival: float | None = None
    kept_epoch: float
    normaliser_train: Estimate = Estimate()
    normaliser_band: tuple[float, float] | None = None
    normaliser_select: Estimate = Estimate()
    ess_train: float | None = None
    ess: float | None = None
    ips: Estimate = Estimate()
    snips: Estimate = Estimate()
    doubly_robust: Estimate = Estimate()
    score: float | None = None
    failed: bool = False
    discarded: str | None = None
    warning: str | None = None
    selected: bool = False

    @property
    def label(self) -> str:
        settings = (("λ", self.translation), ("κ", self.variance_penalty))
        words = [self.objective, *(f"{name}={value:g}" for name, value in settings if value is not None)]
        return " ".join([*words, *(f"({one})" for one in (self.model, self.stiffness and "held at S=1") if one)])


class Memory(Record):
    """How to recognise the rows that a model was trained on, beside the hashes in its `seen_rows`."""

    columns: tuple[str, ...]  # hashed as the table holds them, whatever their roles
    by_chance: float = 0.0  # about the share of new rows that would match a hash
    # Where rows are too alike for a sample: sums over all of them, of their hashes without and with their folds.
    totals: tuple[int, int] | None = None


class Training(Record):
    """Stored with a model: how it was trained, and which rows it has seen."""

    format_version: int = TRAINING_FORMAT_VERSION
    source: str
    data_fingerprint: str | None
    split: SplitRule
    folds: dict[str, int]
    outcome: Outcome
    logged: float | None  # the logger's mean on the select fold
    sweep: tuple[SweepRun, ...]
    notes: tuple[Finding, ...] = ()
    is_refitted: bool = False  # the winner was fitted again, on the train and select folds together
    memory: Memory | None = None  # format version 1 has none


class TrainResult(Training):
    """A sweep, and the version that its winner became."""

    run_id: str
    model_uri: str | None
    tracking_uri: str
    reused: bool = False  # the same config and data had been trained on already
    row_counts: RowCounts | None = None


class GateResult(Judgement):
    """A judgement, with where it is stored."""

    summary: tuple[str, ...] = ()  # the plain sentences that open the review page
    explanation: Explanation | None = None
    model_uri: str | None = None
    champion_uri: str | None = None
    earlier_attempts: int = 0
    decision: str | None = None  # the stored decision's path
    report: str | None = None  # the review page's
    row_counts: RowCounts | None = None

    @property
    def has_invalid_data(self) -> bool:
        return self.verdict == "reject" and self.policy is None


class RunResult(TrainResult, GateResult):
    """What `train` and `gate` return, together."""


class Move(Record):
    alias: str
    before: str | None
    after: str | None
    who: str
    when: str
    why: str
    forced: bool = False


class MoveResult(Record):
    """What `promote` or `rollback` did."""

    champion_uri: str | None
    move: Move | None  # None if nothing was changed
    message: str
    verdict: OnlineVerdict = "go"


class ReadoutResult(Readout):
    """One look at an online test."""

    model_uri: str
    champion_uri: str | None
    rows: int
    findings: tuple[Finding, ...] = ()
    row_counts: RowCounts | None = None
    source: str | None = None  # the log's place, and its version if it has one


class AdvanceResult(Record):
    """The step that `advance` took."""

    action: Action
    message: str
    verdict: Verdict | OnlineVerdict | None = None  # the gate's during a trial, and the readout's during a test
    model_uri: str | None = None
    champion_uri: str | None = None
    rows: int = 0  # of evidence so far, or in the online test
    candidate: int | None = None  # its number among those that `advance` has frozen
    alpha: float | None = None  # its share of the error rate
    looks: tuple[Look, ...] = ()
    findings: tuple[Rule, ...] = ()
    decision: str | None = None
    report: str | None = None
    readout: ReadoutResult | None = None


class RegisterResult(Record):
    """The version that `register` made."""

    model_uri: str
    policy: str  # in words
    reused: bool = False


class DoctorResult(Record):
    """One finding for each check: `info` if it passed."""

    findings: tuple[Finding, ...]

    @property
    def is_ready(self) -> bool:
        return all(finding.severity != "error" for finding in self.findings)


class GraphInput(Record):
    """One input of an exported graph. A dimension that is None may have any length."""

    name: str
    type: Literal["double", "int64", "string"]
    shape: tuple[int | None, ...]
    missing_text: str | None = None  # what a string input takes for a missing value


class ExportResult(Record):
    """What `export` wrote, and what a service must send it."""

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
    model_uris: tuple[str, ...]
    findings: tuple[Finding, ...] = ()  # they count every context that got no decision
