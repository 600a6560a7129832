"""Data loading in background threads, overlapped with computation on the device."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only  # torch has no public name for it

T = TypeVar("T")


def pin_arrays(arrays: Any, device: torch.device) -> Any:
    """Convert every array in a nested tuple to a tensor, in pinned memory if `device` is a GPU."""

    def convert(array: np.ndarray) -> Tensor:
        if device.type != "cuda":
            return torch.from_numpy(array)
        with torch.cuda.device(device):
            pinned = torch.empty_like(torch.from_numpy(array), pin_memory=True)
        np.copyto(pinned.numpy(), array)  # Tensor.copy_ would start threads in each worker
        return pinned

    return tree_map_only(np.ndarray, convert, arrays)


def to_device(tensors: Any, device: torch.device) -> Any:
    """Copy every tensor in a nested tuple to `device`, asynchronously."""
    return tree_map_only(Tensor, lambda tensor: tensor.to(device, non_blocking=True), tensors)


def prefetch(
    load: Callable[[Any], T], keys: Iterable[Any], workers: int, depth: int = 2
) -> Iterator[T]:
    """Yield `map(load, keys)`, computed in `workers` threads, up to `depth` items ahead per thread.

    Threads suffice because Pillow releases the GIL while it decodes and resizes.
    """
    if workers == 0:
        yield from map(load, keys)
        return
    with ThreadPoolExecutor(workers) as pool:
        pending: deque[Future[T]] = deque()
        for key in keys:
            pending.append(pool.submit(load, key))
            if len(pending) > depth * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def read_ahead(items: Iterator[T], depth: int) -> Iterator[T]:
    """Yield `items`, which must not be None, computed up to `depth` ahead in one thread."""
    prefetched = prefetch(lambda _: next(items, None), itertools.count(), workers=1, depth=depth)
    yield from iter(lambda: next(prefetched), None)


def get_default_worker_count(device: torch.device) -> int:
    return min(6, os.cpu_count() or 1) if device.type == "cuda" else 1


def prefetch_to_device(
    load: Callable[[int], Any], steps: range, device: torch.device, workers: int
) -> Iterator[Any]:
    """Yield `map(load, steps)` with its arrays as tensors on `device`.

    A negative `workers` selects the default count for `device`.
    """
    workers = workers if workers >= 0 else get_default_worker_count(device)
    for pinned in prefetch(lambda step: pin_arrays(load(step), device), steps, workers):
        yield to_device(pinned, device)
