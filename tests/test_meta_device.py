"""Each method's step on the meta device, which stands in for a GPU.

Meta tensors have shapes but no values, so whatever would synchronize with a GPU raises an
exception: `item`, `nonzero`, boolean indexing, and control flow on a tensor. NMS is exempt.
"""

import contextlib

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import faster_rcnn
from helpers import make_random_batch, make_tiny_detector, make_tiny_models
from mgdat_kit.methods import METHODS
from mgdat_kit.modeling.tta import detect_with_tta

ADAPTIVE_METHODS = [name for name, method in METHODS.items() if method.module]


class RejectHostTensors(TorchDispatchMode):
    """Raises an exception if an operation reads or creates a CPU tensor, other than a scalar.

    On a GPU, that is a device mismatch or a copy, which a CUDA graph cannot capture.
    """

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        outputs = operation(*args, **kwargs or {})
        for value in tree_leaves([args, kwargs, outputs]):
            if isinstance(value, torch.Tensor) and value.is_cpu and value.dim():
                raise RuntimeError(f"{operation} uses a CPU tensor")
        return outputs


class RejectHostData(TorchFunctionMode):
    """Raises an exception if a tensor is built from Python data, which on meta is no operation."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        has_list_index = function.__name__ in ("__getitem__", "__setitem__") and any(
            isinstance(index, list) for index in tree_leaves(args[1], lambda x: isinstance(x, list))
        )
        if has_list_index or function.__name__ in ("tensor", "as_tensor", "new_tensor"):
            raise RuntimeError(f"{function.__name__} copies data from the host")
        return function(*args, **kwargs or {})


@faster_rcnn.nms.register_fake
def nms_meta(boxes, scores, iou_threshold, top_n):
    return boxes.new_empty((len(boxes), top_n), dtype=torch.long)


@pytest.fixture(autouse=True)
def disable_autocast(monkeypatch):
    """torch.autocast rejects the meta device, even with enabled=False."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())


@pytest.mark.parametrize(
    "overrides", [*({"method": name} for name in ADAPTIVE_METHODS), {"recipe": "plus"}], ids=str
)
def test_step_stays_on_the_device(overrides):
    models = make_tiny_models(**overrides).to("meta")
    source, target = make_random_batch(device="meta"), make_random_batch(device="meta")
    with RejectHostTensors(), RejectHostData():
        loss, log = models(source, target, torch.zeros((), device="meta"))
        loss.backward()
    assert all(value.is_meta for value in log.values())
    assert models.student.head.fc1.weight.grad.is_meta


def test_detection_with_tta_stays_on_the_device():
    model, images = make_tiny_detector().to("meta"), make_random_batch(device="meta").images
    with RejectHostTensors(), RejectHostData():
        detections = detect_with_tta(
            model, images, (1, 2), 0.05, faster_rcnn.get_image_sizes(images)
        )
    assert detections.boxes.is_meta


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x.sum().item(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x[torch.arange(2)],
        lambda x: x[..., [0, 2]],
        lambda x: x + torch.ones(3).to(x.device),
        lambda x: x + torch.tensor([1, 2, 3], device=x.device),
        lambda x: x + x.new_tensor([1, 2, 3]),
    ],
)
def test_synchronization_or_host_tensor_is_detected(fault):
    with pytest.raises(RuntimeError), RejectHostTensors(), RejectHostData():
        fault(torch.zeros(3, device="meta"))
