"""A policy as files: JSON, safetensors and Parquet, with no pickle."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from .policy import Policy
from .spec import PolicyError, Spec

FORMAT_VERSION = 4
WEIGHTS = "weights.safetensors"

PolicyFiles = Mapping[str, bytes]


def to_files(policy: Policy) -> PolicyFiles:
    import safetensors.torch

    description = {"format_version": FORMAT_VERSION, "sharpness": policy.sharpness, "spec": policy.spec.model_dump()}
    description["charges"] = policy.charges
    weights = {name: value.contiguous() for name, value in policy.weights.items()}
    files = {"policy.json": json.dumps(description).encode(), WEIGHTS: safetensors.torch.save(weights)}
    if policy.items is not None:
        sink = pa.BufferOutputStream()
        pq.write_table(policy.items, sink)
        files["items.parquet"] = sink.getvalue().to_pybytes()
    return files | ({"foreign.zip": policy.foreign} if policy.foreign else {})


def from_files(files: PolicyFiles) -> Policy:
    import safetensors.torch

    return replace(outline_of(files), weights=safetensors.torch.load(files[WEIGHTS]))


def outline_of(files: PolicyFiles) -> Policy:
    """All but its weights. It needs no torch."""
    description = json.loads(files["policy.json"])
    if description["format_version"] > FORMAT_VERSION:
        raise PolicyError(
            f"This policy has format version {description['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade crm_spark."
        )
    if description["format_version"] == 1:
        for inputs in (description["spec"]["inputs"], description["spec"]["actions"]["item_inputs"]):
            inputs["features"] = [feature | {"by_meaning": False} for feature in inputs["features"]]
    items = pq.read_table(pa.BufferReader(files["items.parquet"])) if "items.parquet" in files else None
    return Policy(
        Spec.model_validate(description["spec"]),
        {},
        description["sharpness"],
        items,
        charges=tuple(description.get("charges", ())),
        foreign=files.get("foreign.zip", b""),
    )


def save(policy: Policy, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in to_files(policy).items():
        (folder / name).write_bytes(content)


def read(folder: Path) -> PolicyFiles:
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def load(folder: Path) -> Policy:
    return from_files(read(folder))
