"""The array namespace in torch, in which policies are trained, and scored in Spark's tasks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

from ..lazy_torch import Tensor, functional, torch

FEW_ACTIONS = 16


def over_actions(function: Callable[[Tensor, int], Tensor], scores: Tensor) -> Tensor:
    """Apply `torch.softmax` or `torch.log_softmax` along the last axis of members × rows × actions.

    On a CPU it is several times quicker across rows than along a short one, so a few actions are transposed first.
    """
    if scores.is_cpu and scores.shape[-1] <= FEW_ACTIONS:
        return function(scores.mT, -2).mT.contiguous()
    return function(scores, -1)


class TorchBackend:
    """An `ArrayNamespace` whose arrays are tensors, on any device."""

    def sigmoid(self, values: Tensor) -> Tensor:
        return values.sigmoid()

    def log(self, values: Tensor) -> Tensor:
        return values.log()

    def maximum(self, values: Tensor, floor: Tensor | float) -> Tensor:
        return torch.maximum(values, floor) if isinstance(floor, torch.Tensor) else values.clamp(min=floor)

    def minimum(self, values: Tensor, ceiling: Tensor | float) -> Tensor:
        return torch.minimum(values, ceiling) if isinstance(ceiling, torch.Tensor) else values.clamp(max=ceiling)

    def where(self, condition: Tensor, if_true: Any, if_false: Any) -> Tensor:
        return torch.where(condition, if_true, if_false)

    def softmax(self, values: Tensor) -> Tensor:
        return over_actions(torch.softmax, values)

    def max(self, values: Tensor) -> Tensor:
        return values.amax(-1, keepdim=True)

    def mean(self, values: Tensor) -> Tensor:
        return values.mean(-1, keepdim=True)

    def sum(self, values: Tensor, axis: int, keepdims: bool = False) -> Tensor:
        return values.sum(axis, keepdim=keepdims)

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return torch.cat(list(parts), axis)

    def reshape(self, values: Tensor, shape: Sequence[Any]) -> Tensor:
        return values.reshape(shape)

    def stop_gradient(self, values: Tensor) -> Tensor:
        return values.detach()

    def clip(self, values: Tensor, low: Any, high: Any, overwrite: bool = False) -> Tensor:
        return values.clamp(low, high)

    def relu(self, values: Tensor) -> Tensor:
        return values.relu_()

    def constant(self, values: NDArray[Any], like: Tensor) -> Tensor:
        return torch.from_numpy(values).to(like)

    def as_float(self, flags: Tensor, like: Tensor) -> Tensor:
        return flags.to(like.dtype)

    def true_flags(self, shape: tuple[int, ...], like: Tensor) -> Tensor:
        return like.new_ones(shape, dtype=torch.bool)

    def split_last(self, values: Tensor) -> tuple[Tensor, Tensor]:
        others, last = values.split([values.shape[-1] - 1, 1], dim=-1)
        return others, last

    def first_member(self, values: Tensor) -> Tensor:
        return values[0]

    def append_column(self, values: Tensor, column: Tensor) -> Tensor:
        return torch.cat([values, column.to(values.dtype)], dim=-1)

    def append_zeros(self, values: Tensor) -> Tensor:
        return functional.pad(values, (0, 1))

    def sum_of_members(self, values: Tensor, shares: NDArray[Any]) -> Tensor:
        return (values * self.constant(shares, like=values)[:, None, None]).sum(0, keepdim=True)

    def affine(self, values: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        if values.ndim == 2 or len(values) != len(weight):
            values = values.expand(len(weight), -1, -1)
        return torch.baddbmm(bias, values, weight)

    def affine_of_pair(self, first: Tensor, second: Tensor, first_width: int, weight: Tensor, bias: Tensor) -> Tensor:
        return self.affine(torch.cat([first.expand(len(weight), -1, -1), second], dim=2), weight, bias)

    def embedding_bag(self, tables: Tensor, slots: Tensor, amounts: Tensor, starts: Tensor | None) -> Tensor:
        # A stack's tables are copied below, so keep only the rows that are used.
        if len(tables) > 1 and tables.shape[1] > len(slots):
            used, slots = slots.unique(return_inverse=True)
            tables = tables.index_select(1, used)
        members, slot_count, size = tables.shape
        side_by_side = tables.transpose(0, 1).reshape(slot_count, members * size)
        sums = functional.embedding_bag(slots, side_by_side, starts, mode="sum", per_sample_weights=amounts)
        return sums.view(-1, members, size).transpose(0, 1)

    def bucketize(self, values: Tensor, edges: Tensor) -> Tensor:
        return torch.searchsorted(edges, values.T.contiguous()).T

    def sum_of_bins(self, tables: Tensor, bins: Tensor) -> Tensor:
        members, columns, bin_count, size = tables.shape
        side_by_side = tables.permute(1, 2, 0, 3).reshape(-1, members * size)
        sums = functional.embedding_bag(bins + torch.arange(columns) * bin_count, side_by_side, mode="sum")
        return sums.view(-1, members, size).transpose(0, 1)
