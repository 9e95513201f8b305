"""The array namespace in which a policy's formulas are written, and its backends.

A formula asks `namespace_of` for the backend of its input. So the same lines are differentiated by torch in training,
run by NumPy in the served model, and recorded as a graph by `crm_spark.onnx_export`.
"""

from typing import Any

import numpy as np

from .namespace import Array, ArrayNamespace, EagerNamespace, ServingNamespace
from .numpy_backend import NumpyBackend
from .torch_backend import TorchBackend

__all__ = ["Array", "ArrayNamespace", "ServingNamespace", "eager_namespace_of", "namespace_of", "serving_namespace_of"]

_NUMPY = NumpyBackend()
_TORCH = TorchBackend()


def namespace_of(array: Any) -> ArrayNamespace:
    """Return the backend for a NumPy array, a tensor, or an array that names its own `namespace`."""
    if type(array) is np.ndarray:
        return _NUMPY
    return getattr(array, "namespace", _TORCH)


def eager_namespace_of(array: Any) -> EagerNamespace:
    """Return the backend for a NumPy array or a tensor."""
    return _NUMPY if type(array) is np.ndarray else _TORCH


def serving_namespace_of(array: Any) -> ServingNamespace:
    """Return the backend for an array that is not a tensor."""
    return getattr(array, "namespace", _NUMPY)
