"""Helpers for the processes that torchrun starts. Each also works in a single process."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, distributed, nn

from mgdat_kit.utils.device import select_device
from mgdat_kit.utils.logging import logger

T = TypeVar("T")


@contextmanager
def join_process_group(device: str) -> Iterator[None]:
    """Join the process group if torchrun started this process. `device` is --device."""
    with ExitStack() as stack:
        if "RANK" in os.environ:
            is_cuda = select_device(device).type == "cuda"
            distributed.init_process_group("cpu:gloo,cuda:nccl" if is_cuda else "gloo")
            stack.callback(distributed.destroy_process_group)
            if not is_main_process():
                logger.setLevel(logging.WARNING)  # Every process has the same progress messages.
        yield


def get_world_size() -> int:
    is_initialized = distributed.is_available() and distributed.is_initialized()
    return distributed.get_world_size() if is_initialized else 1


def get_rank() -> int:
    return distributed.get_rank() if get_world_size() > 1 else 0


def is_main_process() -> bool:
    return get_rank() == 0


def all_gather(value: T) -> list[T]:
    """Return every process's picklable `value`, in rank order. Every process must call it."""
    if get_world_size() == 1:
        return [value]
    values: list[Any] = [None] * get_world_size()
    distributed.all_gather_object(values, value)
    return values


def broadcast(value: T) -> T:
    """Return rank 0's picklable `value`. Every process must call it."""
    values = [value]
    if get_world_size() > 1:
        distributed.broadcast_object_list(values)
    return values[0]


def average_in_place(tensors: Sequence[Tensor]) -> None:
    """Replace each of `tensors` with its mean over the processes. Every process must call it."""
    if get_world_size() == 1:
        return
    # In float64, the mean of equal float32 values is exact.
    sums = torch.cat([tensor.double().flatten() for tensor in tensors])
    distributed.all_reduce(sums)
    means = (sums / get_world_size()).split([tensor.numel() for tensor in tensors])
    for tensor, mean in zip(tensors, means, strict=True):
        tensor.copy_(mean.view(tensor.shape))


def wrap_ddp(model: nn.Module) -> nn.Module:
    """Wrap `model` so that its gradients are averaged over the processes."""
    if get_world_size() == 1:
        return model
    # The discriminators are unused during burn-up.
    return nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)


def get_sample_positions(step: int, batch_size: int) -> range:
    """Return this process's positions in the infinite sample stream at `step`, counted from 1."""
    start = ((step - 1) * get_world_size() + get_rank()) * batch_size
    return range(start, start + batch_size)


def seed_step(device: torch.device, seed: int, step: int) -> None:
    """Seed the default generator of `device` from `seed`, this process's rank and `step`."""
    is_cuda = device.type == "cuda"
    generator = torch.cuda.default_generators[device.index] if is_cuda else torch.default_generator
    [step_seed] = np.random.SeedSequence((seed, get_rank(), step)).generate_state(1, np.uint64)
    generator.manual_seed(int(step_seed))
