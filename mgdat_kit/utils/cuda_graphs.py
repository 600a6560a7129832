"""CUDA graphs. At batch size 2, a GPU otherwise spends most of its time waiting for Python."""

import functools
import gc
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only  # torch has no public name for these

import faster_rcnn
from mgdat_kit.utils.distributed import get_world_size
from mgdat_kit.utils.logging import logger

active_capture: ContextVar["CapturedGraph | None"] = ContextVar("active_capture", default=None)


def flatten_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def can_capture(inputs: tuple[Any, ...]) -> bool:
    return flatten_tensors(inputs)[0].is_cuda and get_world_size() == 1


class CudaGraphRunner:
    """Calls `function`. On a GPU, replays one CUDA graph for each input shape that recurs.

    `mode` is --cuda-graphs: if a capture fails, "on" raises and "auto" continues without graphs.
    The graphs share their memory, so a call may overwrite the tensors that earlier calls returned.
    """

    WARMUP_CALLS = 3  # for each shape, before it is captured
    MAX_GRAPHS = 32

    def __init__(self, function: Callable[..., Any], mode: str = "auto") -> None:
        self.function, self.mode = function, mode
        self.call_counts = Counter[Hashable]()
        self.graphs: dict[Hashable, CapturedGraph] = {}

    def __call__(self, *inputs: Any) -> Any:
        if self.mode == "off" or not can_capture(inputs):
            return self.function(*inputs)
        leaves = tree_leaves(inputs)
        signature = tuple(leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in leaves)
        if signature in self.graphs:
            return self.graphs[signature].replay(inputs)
        self.call_counts[signature] += 1
        if self.call_counts[signature] <= self.WARMUP_CALLS or len(self.graphs) == self.MAX_GRAPHS:
            return self.function(*inputs)
        try:
            graph = CapturedGraph(self.function, inputs, next(iter(self.graphs.values()), None))
        except RuntimeError as error:
            if self.mode == "on":
                raise
            cause = str(error).partition("\n")[0]
            logger.warning(f"CUDA graph capture failed; continuing without graphs ({cause})")
            self.mode, self.graphs = "off", {}
            return self.function(*inputs)
        self.graphs[signature] = graph
        return graph.outputs


class CapturedGraph:
    """One call of `function`, as CUDA graphs. NMS synchronizes, so it runs between them.

    Uses the memory pool and the stream of `sibling`, if given.
    """

    pool: Any
    stream: torch.cuda.Stream

    def __init__(
        self, function: Callable[..., Any], inputs: tuple[Any, ...], sibling: "CapturedGraph | None"
    ) -> None:
        self.inputs = tree_map_only(Tensor, Tensor.clone, inputs)
        self.segments: list[Callable[[], Any]] = []
        self.pool = sibling.pool if sibling else torch.cuda.graph_pool_handle()
        self.stream = sibling.stream if sibling else torch.cuda.Stream()
        gc.collect()  # destroying an unreachable graph during the capture would invalidate it
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        token = active_capture.set(self)
        with torch.cuda.stream(self.stream):
            try:
                self.begin_graph()
                self.outputs = function(*self.inputs)
                self.end_graph()
            except RuntimeError:
                self.abort_graph()
                raise
            finally:
                active_capture.reset(token)
        torch.cuda.synchronize()

    def begin_graph(self) -> None:
        self.graph = torch.cuda.CUDAGraph()
        self.graph.capture_begin(self.pool, capture_error_mode="thread_local")

    def end_graph(self) -> None:
        self.graph.capture_end()
        self.graph.replay()  # a capture executes nothing, and later segments need the results
        self.segments.append(self.graph.replay)

    def abort_graph(self) -> None:
        with suppress(RuntimeError):  # an invalidated capture raises again as it ends
            self.graph.capture_end()
        # Only a capture that ends normally takes the random generator out of capture mode.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")
        torch.zeros(1, device="cuda")
        graph.capture_end()

    def call_between_graphs(self, function: Callable[[], Tensor]) -> Tensor:
        """Call `function` outside the graphs, now and in each replay."""
        self.end_graph()
        result = function()
        self.segments.append(lambda: result.copy_(function()))
        self.begin_graph()
        return result

    def replay(self, inputs: tuple[Any, ...]) -> Any:
        pairs = zip(flatten_tensors(self.inputs), flatten_tensors(inputs), strict=True)
        for static_input, tensor in pairs:
            static_input.copy_(tensor)
        for segment in self.segments:
            segment()
        return self.outputs


@functools.cache
def get_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(8)


@functools.cache
def get_cuda_stream(device: torch.device, thread_id: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@faster_rcnn.nms.register_kernel("cuda")
def nms_cuda(boxes: Tensor, scores: Tensor, iou_threshold: float, max_output_size: int) -> Tensor:
    """Run each image's NMS on its own stream, since one image uses little of a GPU."""

    def run_on_own_stream(boxes: Tensor, scores: Tensor) -> Tensor:
        with torch.cuda.stream(stream := get_cuda_stream(boxes.device, threading.get_ident())):
            kept = faster_rcnn.nms_single_image(boxes, scores, iou_threshold, max_output_size)
        stream.synchronize()
        return kept

    def run_on_all_images() -> Tensor:
        torch.cuda.current_stream().synchronize()
        return torch.stack(list(get_thread_pool().map(run_on_own_stream, boxes, scores)))

    capture = active_capture.get()
    return capture.call_between_graphs(run_on_all_images) if capture else run_on_all_images()
