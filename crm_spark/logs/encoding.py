"""Fitting the encoder's vocabularies and scales, on the train fold."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import reduce

from pyspark.sql import Column, DataFrame, Row, Window
from pyspark.sql import functions as F
from pyspark.sql import types as T

from crm_spark import limits
from crm_spark.config.schema import PolicySettings
from crm_spark.errors import InvalidDataError
from crm_spark.policy.spec import Feature, Inputs
from crm_spark.spark.concurrent_queries import run_in_background

from .checks.features import width_of
from .free_text import fit_words
from .log import Log
from .served_derivations import served_derivations
from .table import normalised_name
from .values import as_id, shape_of

SAMPLE_ROWS = 200_000
VOCABULARY_LIMIT = 50_000  # a feature with more values is hashed
# A vector stays sparse if it is wider than this, and lists less than this share of its entries.
DENSE_VECTOR_WIDTH = 1024
SPARSE_DENSITY = 0.1
STANDARD_LIMIT = 30.0  # standardised values are clipped to this size
QUANTILE_CELLS = 200_000  # rows × features in the sample for quantiles
# A normal column's first and last deciles lie this many standard deviations apart. A skewed one's lie far fewer.
DECILE_SPREAD = 2.56
SKEW_FACTOR = 1.3


@dataclass(frozen=True)
class RawFeature:
    """A feature's column, before its encoding has been fitted."""

    name: str
    column: Column
    kind: T.DataType
    is_category: bool


def row_identity_hash(log: Log) -> Column:
    """Return a hash that differs from row to row, and is the same under any partitioning."""
    if log.settings.id:
        return F.xxhash64("id")
    if "place" in log.frame.columns:
        return F.col("place")
    names = [*log.settings.features, *filter(None, [log.settings.action.offered])]
    return F.xxhash64(
        *log.roles_among("unit", "time", "weight"), "action", "log_propensity", "outcome0", *map(log.table.alias, names)
    )


def repeatable_sample(log: Log, rows: int, wanted: int) -> DataFrame:
    """Return a repeatable sample of about `wanted` of the log's `rows` rows.

    Where a few units repeat identical rows, a sample may miss them all. All rows are then returned.
    """
    sample = log.frame.where(F.pmod(F.xxhash64(row_identity_hash(log)), F.lit(rows)) < wanted)
    return log.frame if rows <= wanted or sample.isEmpty() else sample


def small_sample(log: Log, rows: int, wanted: int) -> DataFrame:
    """Return `repeatable_sample` for light work. A log that is itself so small takes one task, and no shuffle."""
    return log.frame.coalesce(1) if rows <= wanted else repeatable_sample(log, rows, wanted)


def raw_feature(log: Log, name: str, column: Column, kind: T.DataType) -> RawFeature:
    """Return a column as a feature to fit. It is a category if it is text, or a number in `logs.categorical`."""
    shape = shape_of(kind)
    return RawFeature(name, column, kind, shape == "text" or (shape == "number" and log.is_categorical(name)))


def fit_context_encoding(train: Log, rows: int, settings: PolicySettings) -> Inputs:
    """Return the fitted encoding of the context's features, from a train fold of `rows` rows."""
    table = train.table
    position = table.find(train.settings.action.position or "")
    names = [table.spelling(name) for name in train.settings.features if table.find(name) != position]
    derivations = train.cached_fact("derivations", lambda: served_derivations(train, names))
    texts = {table.spelling(name) for name in train.settings.text}
    raws = [raw_feature(train, name, table.column(name), table.type_of(name)) for name in names if name not in texts]
    numbers = {}
    if settings.standardise:
        numbers = {raw.name: raw.column for raw in raws if shape_of(raw.kind) == "number" and not raw.is_category}
    with run_in_background(train.frame.sparkSession, lambda: _quantiles(train, rows, numbers)) as quantiles:
        fitted = fit_features(train.frame, repeatable_sample(train, rows, SAMPLE_ROWS), raws, settings)
    features = {feature.name: feature for feature in fitted}
    features |= _rescale_skewed(quantiles.result(), features)
    for name in texts.intersection(names):
        features[name] = fit_words(train.frame, name, table.column(name), settings.hash_buckets)
    in_order = []
    for name in names:
        reading = {"derivation": derivations.get(name), "notation": table.notations.get(normalised_name(name))}
        in_order.append(features[name].model_copy(update=reading))
    return checked_inputs([*in_order, *train.actions.derived_features()])


def checked_inputs(features: list[Feature]) -> Inputs:
    """Return the features as a model's inputs, or raise if they make too many dense ones."""
    inputs = Inputs(features=tuple(features))
    limits.refuse_above(
        limits.DENSE_INPUTS, inputs.dense_width, "dense inputs", "Use sparse vectors, or fewer features."
    )
    return inputs


def fit_features(
    frame: DataFrame, sample: DataFrame, raws: list[RawFeature], settings: PolicySettings
) -> list[Feature]:
    """Return each feature's fitted encoding, in order.

    Vocabularies come from every row of `frame`, so that no rare value is lost. Dense scales need only the `sample`.
    """
    features = _fit_categories(frame, [raw for raw in raws if raw.is_category], settings)
    features |= {raw.name: _fit_named(frame, raw, settings) for raw in raws if shape_of(raw.kind) == "named"}
    numeric = [raw for raw in raws if raw.name not in features]
    lists = {raw.name: _measure_list(frame, raw) for raw in numeric if shape_of(raw.kind) != "number"}
    dense_widths = {}
    for raw in numeric:
        width, is_sparse, norm = lists.get(raw.name, (1, False, 1.0))
        if is_sparse:
            limits.refuse_above(limits.SPARSE_WIDTH, width, f"indices in {raw.name!r}", "Hash them into fewer.")
            scale = _rounded(_require_finite(norm, raw)) if settings.standardise else 1.0
            features[raw.name] = Feature(name=raw.name, kind="sparse", width=width, scales=(scale or 1.0,))
        else:
            dense_widths[raw.name] = width
    remedy = "Use sparse vectors, or fewer features."
    limits.refuse_above(limits.DENSE_INPUTS, sum(dense_widths.values()), "dense inputs", remedy)
    dense = [raw for raw in numeric if raw.name in dense_widths]
    features |= _fit_dense(sample, dense, dense_widths, settings.standardise)
    return [features[raw.name] for raw in raws]


def _quantiles(train: Log, rows: int, columns: dict[str, Column]) -> dict[str, list[float]]:
    """Return each column's 10th, 50th, 90th and 99th percentiles in a sample, unless it has no values there."""
    if not columns:
        return {}
    values = [F.nanvl(column.cast("double"), F.lit(None).cast("double")) for column in columns.values()]
    names = list(columns)
    sample = small_sample(train, rows, max(1000, QUANTILE_CELLS // len(columns)))
    entries = sample.select(F.posexplode(F.array(*values)).alias("feature", "value"))
    found = entries.groupBy("feature").agg(F.percentile("value", [0.1, 0.5, 0.9, 0.99])).collect()
    return {names[number]: quantiles for number, quantiles in found if quantiles}


def _rescale_skewed(quantiles: dict[str, list[float]], features: dict[str, Feature]) -> dict[str, Feature]:
    """Return the skewed features, centred on their medians and scaled by the spread of their usual values.

    Where a few large values set a column's standard deviation, its usual values would otherwise all look alike.
    """
    rescaled = {}
    for name, (low, middle, high, top) in quantiles.items():
        feature = features[name]
        usual = ((high - low) or (top - low)) / DECILE_SPREAD
        if 0 < SKEW_FACTOR * usual < feature.scales[0] and top - low != 1:
            update = {"centres": (middle,), "scales": (_rounded(usual),), "is_skewed": True}
            rescaled[feature.name] = feature.model_copy(update=update)
    return rescaled


def _fit_categories(frame: DataFrame, raws: list[RawFeature], settings: PolicySettings) -> dict[str, Feature]:
    """Return each category's encoding: its sorted vocabulary, or hashing if it has too many values."""
    if not raws:
        return {}
    values = F.posexplode(F.array(*(_as_text(raw) for raw in raws))).alias("feature", "value")
    rank = F.row_number().over(Window.partitionBy("feature").orderBy("value"))
    first = (
        frame.select(values).dropna().distinct().withColumn("rank", rank).where(F.col("rank") <= VOCABULARY_LIMIT + 1)
    )
    found = {row[0]: row[1] for row in first.groupBy("feature").agg(F.sort_array(F.collect_list("value"))).collect()}
    features = {}
    for index, raw in enumerate(raws):
        vocabulary = found.get(index, [])
        if len(vocabulary) > VOCABULARY_LIMIT:
            features[raw.name] = Feature(name=raw.name, kind="category", hash_buckets=settings.hash_buckets)
        else:
            features[raw.name] = Feature(name=raw.name, kind="category", vocabulary=tuple(vocabulary))
    return features


def _fit_named(frame: DataFrame, raw: RawFeature, settings: PolicySettings) -> Feature:
    """Return the encoding of a feature that holds named values.

    Each name is scaled by its own typical size, and a long row of names to a length near 1.
    """
    pairs = F.arrays_zip(raw.column["names"].cast("array<string>"), raw.column["values"].cast("array<double>"))
    entries = frame.select(F.inline(pairs).alias("name", "value")).dropna()
    sizes = entries.groupBy("name").agg(F.avg(F.col("value") ** 2).alias("square"))
    found = sizes.orderBy("name").limit(VOCABULARY_LIMIT + 1).collect()
    if len(found) > VOCABULARY_LIMIT:
        feature = Feature(name=raw.name, kind="named", hash_buckets=settings.hash_buckets)
        squares = [entries.agg(F.avg(F.col("value") ** 2)).collect()[0][0]]
    else:
        feature = Feature(name=raw.name, kind="named", vocabulary=tuple(row.name for row in found))
        squares = [row.square for row in found]
    if not settings.standardise:
        return feature.model_copy(update={"scales": (1.0,) * len(squares)})
    length = max(1.0, entries.count() / frame.count()) if feature.slots else 1.0
    scales = tuple(_rounded(math.sqrt(_require_finite(square * length, raw))) or 1.0 for square in squares)
    return feature.model_copy(update={"scales": scales, "limit": STANDARD_LIMIT})


def _as_text(raw: RawFeature) -> Column:
    return raw.column if shape_of(raw.kind) == "text" else as_id(raw.column, raw.kind)


def _measure_list(frame: DataFrame, raw: RawFeature) -> tuple[int, bool, float]:
    """Return a list's or vector's width, whether to keep it sparse, and for a vector its typical Euclidean norm."""
    width = width_of(raw.column, raw.kind)
    if shape_of(raw.kind) == "list":
        assert width is not None
        first = frame.where(width.isNotNull()).select(width).take(1)  # validation has shown that all rows agree
        return max(1, first[0][0] if first else 1), False, 1.0
    values = raw.column["values"].cast("array<double>")
    reach = F.when(raw.column["indices"].isNull(), F.size(values)).otherwise(F.array_max(raw.column["indices"]) + 1)
    squares = F.aggregate(
        values, F.lit(0.0), lambda total, value: total + F.coalesce(F.nanvl(value * value, F.lit(0.0)), F.lit(0.0))
    )
    measures = F.max(reach if width is None else width), F.avg(F.size(values)), F.avg(squares)
    size, entries, square = frame.where(values.isNotNull()).agg(*measures).collect()[0]
    size = max(1, size or 1)
    is_sparse = size > DENSE_VECTOR_WIDTH and entries < SPARSE_DENSITY * size
    return size, is_sparse, math.sqrt(square or 0.0)


def _fit_dense(
    sample: DataFrame, raws: list[RawFeature], widths: dict[str, int], standardise: bool
) -> dict[str, Feature]:
    """Return the encodings of numbers, lists and dense vectors, with a centre and a scale for each entry."""
    if not raws:
        return {}
    value = F.nanvl(F.col("value"), F.lit(None).cast("double"))
    found = (
        reduce(DataFrame.union, _entries(sample, raws))
        .groupBy("feature", "index")
        .agg(
            F.count(F.lit(1)).alias("listed"),
            F.count(value).alias("known"),
            F.avg(value).alias("mean"),
            F.var_pop(value).alias("variance"),
            F.count_if((value != 0) & (value != 1)).alias("others"),
        )
    )
    by_feature: dict[int, dict[int | None, Row]] = defaultdict(dict)
    for row in found.collect():
        by_feature[row.feature][row["index"]] = row
    rows = sample.count() if any(shape_of(raw.kind) == "vector" for raw in raws) else 0

    features = {}
    for number, raw in enumerate(raws):
        entries = by_feature[number]
        absent = entries.pop(None, None)
        # A sparse vector does not list its zeros.
        rows_with_zeros = 0
        if shape_of(raw.kind) == "vector":
            rows_with_zeros = rows - (absent.listed if absent else 0)
        for entry in entries.values():
            if entry.known:
                _require_finite(entry.variance + entry.mean * entry.mean, raw)
        pairs = [(0.0, 1.0)] * widths[raw.name]
        if standardise:
            pairs = [_centre_and_scale(entries.get(index), rows_with_zeros) for index in range(widths[raw.name])]
        centres, scales = zip(*pairs, strict=True)
        features[raw.name] = Feature(
            name=raw.name,
            kind="number" if shape_of(raw.kind) == "number" else "list",
            width=widths[raw.name],
            centres=centres,
            scales=scales,
            limit=STANDARD_LIMIT if standardise else None,
            flags_missing=absent is not None or any(row.known < row.listed for row in entries.values()),
        )
    return features


def _entries(sample: DataFrame, raws: list[RawFeature]) -> list[DataFrame]:
    """Return frames with a row of (feature, index, value) for each number. A null list gives one with a null index."""
    frames = []
    scalars = {number: raw.column.cast("double") for number, raw in enumerate(raws) if shape_of(raw.kind) == "number"}
    if scalars:
        structs = (
            F.struct(F.lit(number).alias("feature"), F.lit(0).alias("index"), column.alias("value"))
            for number, column in scalars.items()
        )
        frames.append(sample.select(F.inline(F.array(*structs))))
    for number, raw in enumerate(raws):
        if shape_of(raw.kind) == "list":
            listed = F.posexplode_outer(raw.column.cast("array<double>")).alias("index", "value")
            frames.append(sample.select(F.lit(number).alias("feature"), listed))
        elif shape_of(raw.kind) == "vector":
            values = raw.column["values"]
            zipped = F.arrays_zip(F.coalesce(raw.column["indices"], F.sequence(F.lit(0), F.size(values) - 1)), values)
            pairs = sample.where(values.isNull() | (F.size(values) > 0)).select(
                F.inline_outer(zipped).alias("index", "value")
            )
            frames.append(pairs.select(F.lit(number).alias("feature"), "index", F.col("value").cast("double")))
    return frames


def _centre_and_scale(entry: Row | None, rows_with_zeros: int) -> tuple[float, float]:
    """Return an entry's mean and standard deviation, rounded, with a scale of 1 for a constant or a 0/1 flag.

    Those of `rows_with_zeros` rows that do not list the entry count as 0.
    """
    if entry is None or not entry.known:
        return 0.0, 1.0
    share = entry.known / (entry.known + max(0, rows_with_zeros - entry.listed))
    mean = share * entry.mean
    spread = math.sqrt(share * entry.variance + share * (1 - share) * entry.mean**2)
    if spread <= 1e-13 * abs(mean):
        return _rounded(mean, 12), 1.0
    # Scaled up, a rare 0/1 flag would drown the other inputs.
    scale = _rounded(spread) if entry.others else 1.0
    return round(mean / scale, 3) * scale, scale


def _require_finite(square: float, raw: RawFeature) -> float:
    """Return a feature's mean square or norm, or raise `InvalidDataError` if it has overflowed."""
    if not math.isfinite(square):
        message = f"{raw.name!r} holds numbers so large that double precision cannot square them."
        raise InvalidDataError.of("feature_too_large", message, "Scale it down, or write null for a placeholder value.")
    return square


def _rounded(value: float, figures: int = 5) -> float:
    """Round to significant figures, so that a sum's order, which follows the partitioning, does not reach the model."""
    return float(f"{value:.{figures}g}")
