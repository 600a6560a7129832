"""Compilation with torch.compile, and mixed precision."""

import functools

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import mgdat
from faster_rcnn import Matcher
from helpers import CPU, ZERO_PROGRESS, extract_losses, make_random_batch, make_tiny_models
from mgdat_kit.modeling import compilation
from mgdat_kit.utils.device import autocast


def compute_losses_and_gradient(models, source, target, dtype=torch.float32):
    models.zero_grad()
    torch.manual_seed(1)
    with autocast(CPU, dtype):
        loss, log = models(source, target, ZERO_PROGRESS)
    loss.backward()
    gradient = torch.cat([weight.grad.flatten() for weight in models.student.parameters()])
    return extract_losses(log), gradient


def test_bfloat16_losses_are_within_2_percent_and_the_gradient_within_3(monkeypatch):
    models = make_tiny_models(size=128)
    source, target = make_random_batch(size=128), make_random_batch(size=128)
    # Rounding reorders proposals of nearly equal score, so both passes get the same ones.
    boxes, labels = make_random_batch(4, 20, 128, 20).truth
    monkeypatch.setattr(models.student.rpn, "propose", lambda *_: (boxes, labels >= 0))
    monkeypatch.setattr(mgdat, "pseudo_labels", lambda *_: target.truth)
    expected, expected_gradient = compute_losses_and_gradient(models, source, target)
    losses, gradient = compute_losses_and_gradient(models, source, target, torch.bfloat16)
    assert losses != expected
    assert losses == pytest.approx(expected, rel=0.02, abs=1e-3)
    assert (gradient - expected_gradient).norm() < 0.03 * expected_gradient.norm()


def test_compiled_step_equals_eager_and_new_box_counts_do_not_recompile(monkeypatch):
    models = make_tiny_models()
    target = make_random_batch(box_count=0)
    sources = [make_random_batch(box_count=count, rows=count) for count in (3, 30)]
    eager_results = [compute_losses_and_gradient(models, source, target) for source in sources]

    counter = CompileCounterWithBackend("eager")
    compile_strictly = functools.partial(torch.compile, backend=counter, fullgraph=True)
    monkeypatch.setattr(torch, "compile", compile_strictly)  # A graph break raises an exception.
    compilation.compile_modules(models)
    graph_counts = []
    for source, (expected, expected_gradient) in zip(sources, eager_results, strict=True):
        losses, gradient = compute_losses_and_gradient(models, source, target)
        assert losses == pytest.approx(expected, rel=1e-4)
        torch.testing.assert_close(gradient, expected_gradient, atol=1e-4, rtol=1e-3)
        graph_counts.append(counter.frame_count)
    assert 10 < graph_counts[0] == graph_counts[1]


def test_matcher_compiles_without_a_graph_break():
    boxes, gt = make_random_batch(rows=20).truth.boxes, make_random_batch(2, 290, rows=300).truth
    compiled = torch.compile(Matcher(), backend="eager", fullgraph=True, dynamic=False)
    torch.testing.assert_close(compiled(boxes, gt), Matcher()(boxes, gt))


@pytest.mark.parametrize(
    ("mode", "device", "total_steps", "has_triton", "expected"),
    [
        ("on", "cpu", 1, False, True),
        ("on", "cuda", 1, False, False),
        ("off", "cuda", 24_000, True, False),
        ("auto", "cpu", 24_000, True, False),
        ("auto", "cuda", 4_000, True, False),
        ("auto", "cuda", 24_000, True, True),
    ],
)
def test_should_compile(monkeypatch, mode, device, total_steps, has_triton, expected):
    monkeypatch.setattr(compilation, "has_triton", lambda: has_triton)
    assert compilation.should_compile(mode, torch.device(device), total_steps) == expected
