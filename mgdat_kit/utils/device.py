"""Device selection, mixed precision and the memory allocator."""

import ctypes
import os
import platform
from typing import Any

import torch
from torch import Tensor

from mgdat_kit.utils.errors import InputError


def select_device(name: str = "auto") -> torch.device:
    """Resolve "cpu", "cuda" or "auto". Under torchrun, each process gets its own GPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    if name != "cuda":
        raise InputError(
            f"the device must be auto, cpu or cuda, not {name!r}. "
            "Select a GPU with CUDA_VISIBLE_DEVICES"
        )
    if not torch.cuda.is_available():
        raise InputError("--device cuda needs a GPU, but PyTorch finds none. Pass --device cpu")
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cuda", torch.cuda.current_device())


def select_dtype(device: torch.device, precision: str = "auto") -> torch.dtype:
    """Resolve `precision`: the name of a dtype, or "auto" for the fastest native one."""
    if precision != "auto":
        return getattr(torch, precision)
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Autocast to `dtype`, without the weight cache, which is stale in a replayed CUDA graph."""
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)


def configure_allocator() -> None:
    """Make glibc reuse freed memory. By default, each large tensor causes new page faults."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, -1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def release_freed_memory() -> None:
    """Return the memory that glibc keeps for reuse to the operating system."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class MixedPrecision:
    """Autocast and loss scaling for a training step. Only float16 needs loss scaling."""

    def __init__(self, device: torch.device, precision: str) -> None:
        self.device, self.dtype = device, select_dtype(device, precision)
        self.scaler = torch.amp.GradScaler(device.type, 1024, enabled=self.dtype == torch.float16)

    def autocast(self) -> torch.autocast:
        return autocast(self.device, self.dtype)

    def scale_loss(self, loss: Tensor) -> Tensor:
        # 0 * inf is NaN, so a non-finite loss makes the gradient non-finite in every process.
        return self.scaler.scale(loss * (1 + 0 * loss.detach()))

    def unscale(self, optimizer: torch.optim.Optimizer) -> None:
        self.scaler.unscale_(optimizer)
        self.scaler.update()


def to_floats(log: dict[str, Tensor]) -> dict[str, Any]:
    """Copy the scalars of `log` to the host, with one device synchronization."""
    return dict(zip(log, torch.stack(list(log.values())).tolist(), strict=True))
