"""Joining the tasks of a barrier stage into one torch.distributed group."""

import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch.distributed as dist
from pyspark import BarrierTaskContext

RENDEZVOUS_TIMEOUT = timedelta(minutes=2)
# Long, because the first collective waits for the slowest rank to finish reading its shard.
COLLECTIVE_TIMEOUT = timedelta(hours=2)


@contextmanager
def process_group(workers: int, on_gpus: bool = False) -> Iterator[None]:
    if workers == 1:
        yield
        return
    context = BarrierTaskContext.get()
    rank, hosts = (
        context.partitionId(),
        [task.address.rpartition(":")[0].strip("[]") for task in context.getTaskInfos()],
    )
    if len(hosts) != workers:
        raise RuntimeError(f"Spark started {len(hosts)} training tasks instead of {workers}.")
    family, *_, address = socket.getaddrinfo(hosts[0], 0, type=socket.SOCK_STREAM)[0]
    if ipaddress.ip_address(address[0]).is_loopback:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))

    # Rank 0 keeps its socket open from the moment the port is chosen, so nothing else can take it.
    listener = socket.create_server((str(address[0]), 0), family=family) if rank == 0 else None
    port = int(context.allGather(str(listener.getsockname()[1]) if listener else "")[0])
    descriptor = listener.detach() if listener else None
    # In torch 2.4, the libuv store cannot take over an open socket.
    store = dist.TCPStore(  # type: ignore[attr-defined]
        hosts[0], port, workers, rank == 0, RENDEZVOUS_TIMEOUT, master_listen_fd=descriptor, use_libuv=False
    )
    backend = "cpu:gloo,cuda:nccl" if on_gpus else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=workers, timeout=COLLECTIVE_TIMEOUT)
    try:
        yield
    finally:
        # Python workers are reused, and closing our connections is what tells the other ranks of a failure.
        dist.destroy_process_group()
