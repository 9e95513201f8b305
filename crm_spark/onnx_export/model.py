"""Recording a whole policy as a graph, by running its own formulas on the graph's values."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import add
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from crm_spark.policy.arrays import ServingNamespace
from crm_spark.policy.encoding.batch import Batch
from crm_spark.policy.models.build import torch_only_part
from crm_spark.policy.policy import Policy
from crm_spark.policy.serving.numpy_runtime import NumpyPolicy

from .backend import OnnxBackend
from .columns import EncodedRows, encode_features, join_features
from .graph import Graph, NotExportableError, Value
from .offered_actions import OFFERS, Offer
from .ports import Port, Ports

GRAPH_FORMAT_VERSION = 1
BACKEND: ServingNamespace = OnnxBackend()


@dataclass(frozen=True)
class Exported:
    """A serialised ONNX model, and its inputs."""

    content: bytes
    ports: Sequence[Port]

    @cached_property
    def session(self) -> Any:
        """A session of ONNX Runtime that runs it on one thread."""
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        options.intra_op_num_threads = 1
        return onnxruntime.InferenceSession(self.content, options, ["CPUExecutionProvider"])

    @property
    def outputs(self) -> list[str]:
        """The names of its outputs."""
        return [output.name for output in self.session.get_outputs()]

    def run(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, NDArray[Any]]:
        """Return each of its outputs for these raw rows."""
        inputs = {port.description.name: port.fill(rows) for port in self.ports}
        return dict(zip(self.outputs, self.session.run(None, inputs), strict=True))


def to_onnx(policy: Policy, model_uri: str, eligible: bool = False) -> Exported:
    """Record a policy as one graph, from raw columns to probabilities. Raise `NotExportableError` if none can hold it.

    With `eligible`, the graph has one more input, which lists the actions that each row may take.
    """
    spec = policy.spec
    obstacle = "a registered constant, rule or foreign model" if spec.chooser else torch_only_part(spec)
    if obstacle:
        raise NotExportableError(obstacle)
    if type(policy.encoder.space) not in OFFERS:
        raise NotExportableError(f"a policy of `kind: {spec.actions.kind}`")
    for feature in spec.features:
        if feature.kind == "words":
            raise NotExportableError(f"the free text {feature.name!r}")
        if feature.derivation and feature.derivation.expression.op != "column":
            raise NotExportableError(f"the derived feature {feature.name!r}")

    graph = Graph(BACKEND)
    ports = Ports(graph)
    features = encode_features(spec.features, ports)
    offer = OFFERS[type(policy.encoder.space)](policy, ports, eligible)
    zeros = _zero_for_each_row(ports)
    rows = join_features(spec.features, features, zeros)

    # A graph cannot raise, so a row that Python would refuse has no probabilities.
    is_refused = reduce(add, [*rows.faults, *offer.faults] or [zeros]) > 0.0
    if offer.allowed:
        is_refused = is_refused | ~offer.allowed.any()
    probabilities = is_refused.choose(np.nan, _record_probabilities(policy, rows, offer))

    has_own_candidates = offer.items is not None and spec.actions.offered_column is not None
    ids = () if has_own_candidates else spec.actions.ids
    edges = spec.actions.edges
    graph.add_output("probabilities", probabilities, "double", ["rows", len(ids) or "candidates"])
    if ids:
        graph.add_output("actions", graph.constant(np.array(ids, object)), "string", [len(ids)])
    if edges:
        graph.add_output("edges", graph.constant(np.array(edges, float)), "double", [len(edges)])
    unknown = reduce(add, [*rows.unknown, *offer.unknown] or [zeros]).apply("Squeeze", [1]).astype("int64")
    graph.add_output("unknown_values", unknown, "int64", ["rows"])
    metadata = {
        "model_uri": model_uri,
        "kind": spec.actions.kind,
        "actions": json.dumps(ids),
        "crm_spark_format_version": str(GRAPH_FORMAT_VERSION),
    }
    return Exported(graph.to_bytes(metadata), ports.added)


def _record_probabilities(policy: Policy, rows: EncodedRows, offer: Offer) -> Any:
    allowed: Any = offer.allowed
    batch = Batch(rows.inputs, offer.items, allowed, grid=offer.grid)
    recorded = NumpyPolicy.of(policy)
    return recorded.probabilities(batch, recorded.outputs(batch))


def _zero_for_each_row(ports: Ports) -> Value:
    """Return rows × 1 zeros, with as many rows as the first input has."""
    if not ports.added:
        raise NotExportableError("a policy that reads no column")
    graph = ports.graph
    rows = Value(graph, ports.added[0].description.name).length(0)
    return graph.constant(0.0).apply("Expand", graph.concat([rows, [1]]))
