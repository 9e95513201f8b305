"""Real torch.distributed, in two processes."""

import os
import socket

import torch
import torch.distributed as dist
import torch.multiprocessing


def on_two_ranks(work, folder):
    """What `work(rank, folder)` returns on each rank."""
    torch.multiprocessing.spawn(_as_rank, (work, folder), nprocs=2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def _as_rank(rank, work, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    torch.save(work(rank, folder), folder / f"{rank}.pt")
    dist.destroy_process_group()
