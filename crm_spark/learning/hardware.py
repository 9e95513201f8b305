"""What training needs to know of, and to set on, the device that it runs on."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

CPU = torch.device("cpu")


def has_bfloat16(device: torch.device = CPU) -> bool:
    """Whether it multiplies bfloat16 natively. Emulation is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    probes = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")
    return any(getattr(torch.cpu, probe, bool)() for probe in probes)


@contextmanager
def computing_on(device: torch.device) -> Iterator[None]:
    """New tensors are made on `device`."""
    # A confident policy's gradients underflow, and Intel processors take a slow path for every subnormal number.
    torch.set_flush_denormal(True)
    try:
        with nullcontext() if device == CPU else device:  # as a context, a device adds a Python call to every operation
            yield
    finally:
        torch.set_flush_denormal(False)
