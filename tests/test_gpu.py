"""Tests that need a GPU. Skipped without one."""

import copy
import os

import numpy as np
import pytest
import torch
from torchvision import ops

import train
from faster_rcnn import PADDING, nms, roi_align
from helpers import (
    TINY_SETTINGS,
    format_flags,
    make_random_batch,
    make_tiny_detector,
    make_tiny_settings,
    read_metrics,
    run_script,
    run_training,
)
from mgdat_kit.inference.batching import Predictor
from mgdat_kit.methods import METHODS
from mgdat_kit.utils import cuda_graphs
from mgdat_kit.utils.device import select_device

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def run_steps(**overrides):
    settings = make_tiny_settings(
        TINY_SETTINGS
        | {"source": "nwpu", "target": "dior", "iterations": 12, "burn_up": 6}
        | overrides
    )
    device = select_device("cuda")
    models = train.Models(settings, 2, device)
    update = train.make_update(models, train.make_optimizer(models))
    pairs = [
        (
            make_random_batch(box_count=step % 4, device=device),
            make_random_batch(box_count=0, device=device),
        )
        for step in range(12)
    ]
    return [update(step, a, b if step > 6 else None) for step, (a, b) in enumerate(pairs, 1)]


@pytest.mark.parametrize(
    "overrides",
    [{"method": m} for m in METHODS if m not in ("source-only", "oracle")] + [{"recipe": "plus"}],
    ids=str,
)
def test_replayed_steps_equal_eager_ones(overrides, monkeypatch):
    # With lr=0, rounding in one step's gradient cannot change the next step's samples.
    replayed = run_steps(lr=0.0, **overrides)
    monkeypatch.setattr(cuda_graphs.CudaGraphRunner, "WARMUP_CALLS", 100)
    eager = run_steps(lr=0.0, **overrides)
    for a, b in zip(replayed, eager, strict=True):
        assert "skipped" not in a
        assert a == pytest.approx(b, rel=0.02, abs=1e-3)


def test_replayed_steps_see_the_updated_weights():
    frozen, learning = run_steps(lr=0.0), run_steps(lr=0.01)
    assert learning[5]["sup_roi_cls"] < 0.95 * frozen[5]["sup_roi_cls"]
    assert learning[11]["sup_rpn_cls"] < 0.95 * frozen[11]["sup_rpn_cls"]


def test_replayed_detection_equals_eager_detection():
    model = make_tiny_detector().cuda()
    images = np.random.default_rng(0).integers(256, size=(48, 64, 64, 3), dtype=np.uint8)
    replayed = dict(Predictor(model, torch.bfloat16)(enumerate(images)))
    for index, detections in Predictor(model, torch.bfloat16)(enumerate(images[40:], 40)):
        assert len(detections.boxes)
        np.testing.assert_allclose(detections.boxes, replayed[index].boxes, atol=0.01)


def test_roi_align_matches_torchvision():
    features = torch.randn(2, 8, 9, 11, device="cuda", requires_grad=True)
    corner = torch.rand(2, 30, 2, device="cuda") * 200 - 40
    rois = torch.cat([corner, corner + torch.rand_like(corner) * 120], 2)
    actual = roi_align(features, rois).flatten(0, 1).permute(0, 3, 1, 2)
    expected = ops.roi_align(features, list(rois), 7, 1 / 16, 2, aligned=True)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    weights = torch.randn_like(expected)
    gradients = [torch.autograd.grad(cells, features, weights) for cells in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=0)


@pytest.mark.parametrize("precision", ["float16", "float32"])
def test_other_precisions_agree_with_bfloat16(precision):
    for a, b in zip(run_steps(precision=precision), run_steps(), strict=True):
        assert a["sup_rpn_cls"] == pytest.approx(b["sup_rpn_cls"], rel=0.05)


def test_a_gpu_run_resumes_on_a_cpu(run_settings):
    run_settings |= {"iterations": 16, "burn_up": 6, "checkpoint_every": 11}
    run_training(run_settings, stop_step=14, device="cuda")
    process = run_script(
        "train.py",
        *format_flags(run_settings),
        "--resume",
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
    )
    assert process.returncode == 0, process.stderr
    assert [row["step"] for row in read_metrics(run_settings["out"])] == list(range(1, 17))


@pytest.mark.parametrize(
    ("count", "keep"), [(0, 5), (30, 100), (128, 128), (3000, 50), (12000, 2000)]
)
@pytest.mark.parametrize("span", [30, 800])
def test_nms_matches_torchvision(count, keep, span):
    # Whole pixels and an irregular threshold, so that no IoU lies within rounding of it.
    corner = torch.randint(span, (3, count + 3, 2)).float()
    boxes = torch.cat([corner, corner + torch.randint(1, 60, corner.shape)], 2)
    scores = torch.linspace(1, 0, count + 3).repeat(3, 1)
    scores[:, count:] = -torch.inf
    for image, kept in enumerate(nms(boxes.cuda(), scores.cuda(), 0.30001, keep).tolist()):
        expected = ops.nms(boxes[image, :count], scores[image, :count], 0.30001)[:keep].tolist()
        assert kept == expected + [PADDING] * (keep - len(expected))


def test_non_finite_replayed_step_does_not_update_the_student():
    device = select_device("cuda")
    models = train.Models(
        make_tiny_settings(TINY_SETTINGS | {"source": "nwpu", "target": "dior"}), 2, device
    )
    update = train.make_update(models, train.make_optimizer(models))
    batch = make_random_batch(device=device)
    for _ in range(5):
        update(1, batch, None)
    before = copy.deepcopy(models.student.state_dict())
    batch.truth.boxes[0, 0, 2] = torch.inf
    assert "skipped" in update(1, batch, None)
    torch.testing.assert_close(models.student.state_dict(), before, rtol=0, atol=0)


def test_trains_uncompiled_without_a_c_compiler(run_settings, tmp_path):
    environment_overrides = {"PATH": "", "CC": "", "TRITON_CACHE_DIR": str(tmp_path / "cache")}
    env = {
        name: value for name, value in (os.environ | environment_overrides).items() if name != "CC"
    }
    process = run_script(
        "train.py", *format_flags(run_settings | {"device": "cuda", "compile": "on"}), env=env
    )
    assert process.returncode == 0 and process.stderr.count("uncompiled") == 1, process.stderr


def test_graphs_of_alternating_shapes_equal_eager_calls():
    runner = cuda_graphs.CudaGraphRunner(lambda values: values.cumsum(0), "on")
    for size in [3, 5] * 8:
        values = torch.rand(size, device="cuda")
        torch.testing.assert_close(runner(values), values.cumsum(0))
    assert len(runner.graphs) == 2


def test_continues_with_random_numbers_after_a_failed_capture(capsys):
    runner = cuda_graphs.CudaGraphRunner(lambda values: (values + torch.rand_like(values)).item())
    results = [runner(torch.ones(1, device="cuda")) for _ in range(8)]
    assert all(1 <= result <= 2 for result in results)
    assert capsys.readouterr().err.count("without graphs") == 1
    torch.cuda.empty_cache()
