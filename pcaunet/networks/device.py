"""Where networks run."""

import ctypes
import logging
import os
import platform
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import cast

import torch
from torch import nn

from pcaunet.errors import PcaunetError
from pcaunet.machine import usable_cpus
from pcaunet.plan import Precision

log = logging.getLogger(__name__)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def choose_device(name: str = "auto") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name.startswith("mps"):
        log.warning("pcaunet does not run on Apple's MPS, so it uses the CPU.")
        name = "cpu"
    if name == "cuda":  # Under torchrun, each process has its own.
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise PcaunetError(f"'{name}' is not a device. Use auto, cpu, cuda or cuda:N.") from None
    if device.type == "cpu":
        torch.set_num_threads(min(torch.get_num_threads(), usable_cpus()))
        _keep_freed_memory()
    elif device.type != "cuda":
        raise PcaunetError(f"pcaunet runs on cpu and cuda, not on {name}. Pass --device cpu.")
    elif (device.index or 0) >= torch.cuda.device_count():
        raise PcaunetError(f"torch finds no device {name}. Pass --device cpu, or install a CUDA build of torch.")
    return device


def arithmetic_type(device: torch.device, precision: Precision) -> torch.dtype:
    if precision == "float32":
        return torch.float32
    if device.type == "cuda":
        return torch.float16
    # Emulated, 16 bits would be slower than 32.
    native = torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx512_bf16")
    return torch.bfloat16 if native else torch.float32


def mixed_precision(device: torch.device, precision: Precision) -> AbstractContextManager[object]:
    dtype = arithmetic_type(device, precision)
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)


def compiled(module: nn.Module) -> nn.Module:
    """Where Triton or a C compiler is missing, torch warns and runs the module as it is."""
    import_module("torch._dynamo").config.suppress_errors = True
    return cast(nn.Module, torch.compile(module, dynamic=False))


def _keep_freed_memory() -> None:
    """glibc returns each feature map to the system and faults it in again a moment later; this stops that."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
