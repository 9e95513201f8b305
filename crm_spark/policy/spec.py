"""The description of a policy that is stored as policy.json: everything about it except its weights."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from .notation import Notation

FeatureKind = Literal["number", "list", "sparse", "category", "named", "words"]
IdType = Literal["string", "int64", "double", "bool"]
ModelOutput = Literal["labels", "positions", "probabilities", "scores", "uplift"]
ColumnKind = Literal["number", "integer", "boolean", "float32", "text", "date", "timestamp", "other"]

ONE_HOT_LIMIT = 64
# Named features often hold measurements, which one shared embedding would blur.
DENSE_NAMES_LIMIT = 256
# Inputs that only a logged row of a page has: its slot, which is also a feature; the share of its weight that comes
# from the item's being anywhere on the page; and how many slots that page had.
SLOT, SHARED, LENGTH = "crm slot", "crm shared", "crm length"


class PolicyError(ValueError):
    """The error of a policy that cannot be loaded, or cannot decide on the rows that it was given."""


class Frozen(BaseModel):
    """An immutable record that refuses unknown fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=())


class Expression(Frozen):
    """A part of compiled SQL: a "column", a "literal", or an operation on `args`."""

    op: str
    type: str  # as Spark names it
    args: tuple["Expression", ...] = ()
    path: tuple[str, ...] = ()  # of a column: its name, then the names of struct fields
    value: str | None = None  # of a literal, as Spark prints it

    @property
    def paths(self) -> dict[tuple[str, ...], str]:
        """The type of each column or struct field that it reads, by its path."""
        if self.op == "column":
            return {self.path: self.type}
        return {path: kind for argument in self.args for path, kind in argument.paths.items()}


class Derivation(Frozen):
    """How a feature is worked out from the raw columns: as a field of an object, or by SQL."""

    expression: Expression
    is_ansi: bool = True  # the mode of the Spark that compiled it
    notations: dict[str, Notation] = {}  # of the columns that the log did not write as programs do


class Feature(Frozen):
    """The encoding of one raw column as dense inputs, or as slots in the embedding table."""

    name: str
    kind: FeatureKind
    width: int = 1
    centres: tuple[float, ...] = ()
    scales: tuple[float, ...] = ()
    limit: float | None = None  # in scales from the centre: one wild value must not saturate the network
    flags_missing: bool = False
    is_skewed: bool = False  # its standardised value goes through asinh, which keeps the order and tames the tail
    vocabulary: tuple[str, ...] = ()
    hash_buckets: int = 0
    by_meaning: bool = True  # a model of format version 1 matches values by their spelling alone
    notation: Notation | None = None  # how the log wrote the column, if not as programs do
    derivation: Derivation | None = None

    @property
    def columns(self) -> list[str]:
        """The raw columns that it is read from."""
        if self.derivation is None:
            return [self.name]
        return [path[0] for path in self.derivation.expression.paths]

    @property
    def is_plain(self) -> bool:
        """Whether a table's cell holds it: it is one number, a category or free text."""
        return self.kind in ("number", "category", "words")

    @property
    def is_numeric(self) -> bool:
        """Whether it is a number or a list of numbers, which are standardised."""
        return self.kind in ("number", "list")

    @property
    def slots(self) -> int:
        """The number of rows that it has in the embedding table, or 0 if it is dense."""
        if self.kind == "sparse":
            return self.width
        if self.hash_buckets or self.kind == "words":
            return self.hash_buckets
        limit = DENSE_NAMES_LIMIT if self.kind == "named" else ONE_HOT_LIMIT
        return len(self.vocabulary) if len(self.vocabulary) > limit else 0

    @property
    def dense_width(self) -> int:
        """The number of dense inputs that it takes, or 0 if it is embedded. Free text has both."""
        if self.kind == "words":
            return len(self.vocabulary)
        if self.slots:
            return 0
        if self.kind in ("category", "named"):
            return len(self.vocabulary)
        return self.width + 1 if self.flags_missing else self.width


class Inputs(Frozen):
    """The features that one tower reads, in the order of its inputs."""

    features: tuple[Feature, ...] = ()

    @property
    def dense_width(self) -> int:
        """The number of dense inputs. It is never 0, so that a policy without any needs no path of its own."""
        return max(1, sum(feature.dense_width for feature in self.features))

    @property
    def slots(self) -> int:
        """The number of rows in the embedding table."""
        return sum(feature.slots for feature in self.features)


class Page(Frozen):
    """The slots of a page, which are filled together, with distinct items."""

    item_kind: str
    slots: tuple[str, ...]
    # Where not every item may go in every slot: a slot takes the items of its own pool.
    slot_pools: tuple[int, ...] = ()
    item_pools: tuple[int, ...] = ()  # follow the actions' ids
    slot_field: str | None = None  # of a candidate, in place of `item_pools`
    is_rewarded_whole: bool = False  # it was learned from random rankings with one reward each


class Actions(Frozen):
    """The actions that a policy chooses among, and where a row lists those on offer."""

    kind: str
    space: str | None = None  # for a kind that is defined outside this package: where its class is
    ids: tuple[str, ...] = ()  # the fixed set; for multi-label, the labels' positions
    id_type: IdType = "string"  # in which ids are served
    offered_column: str | None = None  # each row's eligible actions, or its candidates
    id_field: str = "id"
    item_inputs: Inputs = Inputs()
    page: Page | None = None
    edges: tuple[float, ...] = ()  # of the cells of a range, whose centres are the ids
    bandwidth: float | None = None


class UserModule(Frozen):
    """A user's `torch.nn.Module`: its file's source, its class, and the arguments that build it."""

    source: str
    class_name: str
    arguments: dict[str, Any] = {}


class Chooser(Frozen):
    """A policy that was not trained here: fixed `shares`, a SQL `rule`, or a model that gives this `output`."""

    name: str = ""  # in the config
    shares: tuple[float, ...] = ()  # follow the actions' ids
    rule: str | None = None
    compiled: Expression | None = None  # a rule of format version 3 has none
    is_ansi: bool = True  # the mode of the Spark that the rule was compiled by
    output: ModelOutput | None = None
    output_ids: tuple[str, ...] = ()  # those that the model's columns or positions follow
    # The headers of its answer that are read; with none, all are. Format version 3 did not record them.
    output_columns: tuple[str, ...] | None = None
    columns: dict[str, ColumnKind] = {}
    # For text that holds codes: a whole number with at least this many digits has lost no leading zero.
    least_digits: dict[str, int] = {}

    @property
    def title(self) -> str:
        """Its name at the start of a message."""
        if self.rule:
            return f"The rule {self.name or self.rule!r}"
        return f"The model {self.name!r}" if self.name else "The foreign model"


class BlendPart(Frozen):
    """One of the members that a blend averages."""

    share: float
    votes: bool = False  # it is a policy, so its log-probabilities are added to the reward models' mean


class Spec(Frozen):
    """A policy's features, its actions, the form of its model and how it explores."""

    inputs: Inputs
    actions: Actions
    hidden: tuple[int, ...] = ()
    embedding_size: int = 32
    module: UserModule | None = None
    chooser: Chooser | None = None
    # `effects` has a table for each column, and maybe trees. `steps` is linear in cuts of the columns.
    form: Literal["layers", "effects", "steps"] = "layers"
    draws: int = 0  # from a posterior, which are the members of a `steps` model and vote for the action
    is_position_based: bool = False  # a reward is how often its slot is seen, times what its item earns if seen
    blend: tuple[BlendPart, ...] = ()
    scale: float = 1.0  # of the outputs, for a policy that began as a reward model
    exploration: float = 0.0
    # The logged rewards' mean and spread, on [0, 1]: a reward model starts from them.
    reward_mean: float = 0.5
    reward_spread: float = 0.5

    @property
    def for_one_slot(self) -> "Spec":
        """The spec of a model of one slot of its page, with the same weights. Without pages, it is this spec."""
        page = self.actions.page
        if page is None:
            return self
        actions = self.actions.model_copy(update={"kind": page.item_kind, "page": None})
        return self.model_copy(update={"actions": actions})

    @property
    def features(self) -> list[Feature]:
        """The features that come from a request, which leave out a page's slot."""
        return [feature for feature in self.inputs.features if feature.name != SLOT]

    @property
    def without_derivations(self) -> "Spec":
        """The spec of the same model, for rows in which every feature is already a column."""
        features = tuple(feature.model_copy(update={"derivation": None}) for feature in self.inputs.features)
        return self.model_copy(update={"inputs": Inputs(features=features)})

    @property
    def derived_from(self) -> dict[tuple[str, ...], str]:
        """The type of each column or struct field from which a feature is worked out, by its path."""
        derivations = (feature.derivation for feature in self.features if feature.derivation)
        return {path: kind for derivation in derivations for path, kind in derivation.expression.paths.items()}

    @property
    def columns(self) -> list[str]:
        """The raw columns that a decision needs."""
        names = [name for feature in self.features for name in feature.columns]
        if self.chooser:
            names += self.chooser.columns
        if self.actions.offered_column:
            names.append(self.actions.offered_column)
        return list(dict.fromkeys(names))
