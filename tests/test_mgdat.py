"""The adaptation step as a whole."""

from types import SimpleNamespace

import pytest
import torch

import mgdat
from faster_rcnn import SampledBoxes
from helpers import make_random_batch, make_tiny_detector
from mgdat import MGDAT, Views

LOSS_NAMES = {"pfa": "dis_pix", "imfa": "dis_img", "infa": "dis_ins"}


def make_views(image_count=2, box_count=3):
    batch = make_random_batch(image_count, box_count)
    return Views(batch.images, 255 - batch.images, batch.truth)


def make_method_with_only(module):
    return MGDAT(
        make_tiny_detector(),
        0.1,
        instances="labelled",
        **{name: name == module for name in LOSS_NAMES},
    )


def test_one_pass_over_both_domains_equals_two_passes(deterministic_sampling):
    model = make_tiny_detector()
    source = make_random_batch(2, box_count=4)
    target = make_random_batch(3, box_count=1)
    deterministic_sampling()
    outputs = model(torch.cat([source.images, target.images]), source.truth.cat(target.truth))
    sup, unsup = mgdat.detection_losses(outputs, sources=2)
    expected = mgdat.prefix_keys("sup", model(*source).losses())
    expected |= mgdat.prefix_keys("unsup", model(*target).losses())
    torch.testing.assert_close(sup | unsup, expected)


def test_the_teacher_sees_the_weak_target_and_the_student_both_strong_views():
    student = make_tiny_detector()
    teacher = make_tiny_detector()
    source = make_views()
    target = make_views(box_count=0)
    inputs = {}
    for name, model in (("student", student), ("teacher", teacher)):
        model.backbone.register_forward_pre_hook(
            lambda _, images, name=name: inputs.update({name: images[0]})
        )
    loss, _ = MGDAT(student, 0.1)(student, teacher, source, target, None)
    assert torch.equal(inputs["teacher"], target.weak)
    assert torch.equal(inputs["student"], torch.cat([source.strong, target.strong]))
    loss.backward()
    assert all(weight.grad is None for weight in teacher.parameters())


@pytest.mark.parametrize("module", LOSS_NAMES)
def test_the_grl_negates_the_backbones_gradient_and_not_the_discriminators(module, monkeypatch):
    model = make_tiny_detector()
    method = make_method_with_only(module)
    batches = (make_views(), make_views(box_count=0))

    def compute_gradients():
        torch.manual_seed(1)
        loss = method(model, model, *batches, None)[1][LOSS_NAMES[module]]
        weights = [model.backbone.layers[0][0].conv1.weight, next(method.parameters())]
        return torch.autograd.grad(loss, weights)

    backbone, discriminator = compute_gradients()
    monkeypatch.setattr(mgdat.GRL, "apply", lambda x, strength: x)
    backbone_without_grl, discriminator_without_grl = compute_gradients()
    assert backbone.abs().max() > 0 and discriminator.abs().max() > 0
    assert torch.equal(backbone, -backbone_without_grl)
    assert torch.equal(discriminator, discriminator_without_grl)


@pytest.mark.parametrize("module", LOSS_NAMES)
def test_a_disabled_module_has_no_weights_and_no_loss(module):
    method = make_method_with_only(module)
    loss, log = method(
        make_tiny_detector(), make_tiny_detector(), make_views(), make_views(box_count=0), None
    )
    assert {key.split(".")[0] for key in method.state_dict()} == {module}
    assert [name for name in log if name.startswith("dis")] == [LOSS_NAMES[module]]
    detection = sum(term for name, term in log.items() if name.startswith(("sup", "unsup")))
    assert (loss - detection).item() == pytest.approx(
        0.001 * log[LOSS_NAMES[module]].item(), rel=0.05
    )


def make_fake_pass(maps):
    """Four images of eight RoIs, with the first of each an instance."""
    rois = torch.tensor([8.0, 8, 56, 56]).expand(4, 8, 4)
    detected_mask = torch.arange(8).expand(4, 8) < 1
    logits = torch.stack([torch.where(detected_mask, 3.0, -3.0), torch.zeros(4, 8)], -1)
    positive_mask = detected_mask.roll(1, 1)
    return SimpleNamespace(
        maps=maps, rois=SampledBoxes(rois, positive_mask, detected_mask | True), logits=logits
    )


@pytest.mark.parametrize(
    ("module", "channels"), [(mgdat.PFA, [4, 8]), (mgdat.IMFA, [16]), (mgdat.INFA, [16])]
)
def test_each_discriminator_learns_to_separate_two_easy_domains(module, channels):
    def make_outputs():
        shift = torch.tensor([-1.0, -1, 1, 1]).view(4, 1, 1, 1)
        return make_fake_pass([torch.randn(4, width, 4, 4) / 2 + shift for width in (4, 8, 16)])

    alignment = module(*channels)
    optimizer = torch.optim.Adam(alignment.parameters())
    for _ in range(30):
        optimizer.zero_grad()
        alignment(make_outputs())[0].backward()
        optimizer.step()
    accuracies = [
        x for name, x in alignment(make_outputs())[1].items() if name.startswith("accuracy")
    ]
    assert min(accuracies) > 0.95


@pytest.mark.parametrize(
    ("instances", "cells"), [("detected", slice(3)), ("labelled", slice(5, 8))]
)
def test_infa_pools_the_instances_and_nothing_else(instances, cells):
    f_img = torch.randn(4, 16, 12, 12, requires_grad=True)
    outputs = make_fake_pass([None, None, f_img])
    boxes = torch.tensor([[8.0, 8, 40, 40], [88, 88, 120, 120]] + [[150, 150, 180, 180]] * 6)
    outputs.rois = outputs.rois._replace(boxes=boxes.expand(4, 8, 4))
    mgdat.INFA(16, instances)(outputs)[0].backward()
    has_gradient = f_img.grad.abs().sum(1) > 0
    assert has_gradient[:, cells, cells].all() and has_gradient.sum() == 4 * 9


def test_constant_prediction_has_accuracy_one_half_for_any_instance_counts():
    target_logits = torch.ones(1, 4, 2)
    one, four, none = (torch.arange(4)[None] < count for count in (1, 4, 0))
    assert mgdat.instance_accuracy(target_logits, target_logits, one, four) == 0.5
    assert mgdat.instance_accuracy(-target_logits, -target_logits, four, none) == 0.5
    assert mgdat.instance_accuracy(-target_logits, target_logits, one, four) == 1


@pytest.mark.parametrize("source", [-1e4, 1e4])
@pytest.mark.parametrize("target", [-1e4, 1e4])
def test_extreme_logits_stay_finite(source, target):
    logits = [torch.full((1, 1, 1), value, requires_grad=True) for value in (source, target)]
    mask = torch.ones(1, 1, dtype=bool)
    for loss in (
        mgdat.pixel_loss(*logits, *logits),
        mgdat.image_loss(*logits),
        mgdat.instance_loss(*logits, mask, mask),
    ):
        assert all(value.isfinite().all() for value in (loss, *torch.autograd.grad(loss, logits)))


@pytest.mark.parametrize("image_count", [1, 3])
@pytest.mark.parametrize(("box_count", "threshold"), [(3, 0.1), (3, 0.99), (0, 0.1), (0, 0.99)])
def test_steps_without_labels_or_pseudo_labels_stay_finite(image_count, box_count, threshold):
    student = make_tiny_detector()
    method = MGDAT(student, threshold, instances="labelled")
    source, target = make_views(image_count, box_count), make_views(image_count, 0)
    loss, log = method(student, student, source, target, None)
    loss.backward()
    assert (log["pseudo_labels"] == 0) == (threshold == 0.99)
    assert (log["dis_ins"] == 0) == (box_count == 0 and threshold == 0.99)
    assert all(value.isfinite() for value in log.values())
    assert all(
        weight.grad.isfinite().all() for weight in [*student.parameters(), *method.parameters()]
    )
