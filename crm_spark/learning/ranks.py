"""The few collective operations that training needs. A lone worker needs no process group."""

import torch
import torch.distributed as dist
from torch import Tensor


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def add_up(values: Tensor) -> Tensor:
    """Replace `values` by their sum over all ranks."""
    if world_size() > 1:
        dist.all_reduce(values)
    return values


def union(slots: Tensor, size: int) -> Tensor:
    """The sorted slots, out of `size`, that any rank holds."""
    if world_size() == 1:
        return torch.as_tensor(slots.unique())
    held = torch.zeros(size, dtype=torch.uint8)
    held[slots] = 1
    dist.all_reduce(held, dist.ReduceOp.MAX)
    return held.nonzero().squeeze(1)
