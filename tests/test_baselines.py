"""The baselines' own losses, against hand-computed values."""

from math import e, log, pi
from types import SimpleNamespace

import pytest
import torch
from pytest import approx

import mgdat
from faster_rcnn import PADDING, BatchDetections
from helpers import (
    ZERO_PROGRESS,
    extract_losses,
    make_random_batch,
    make_tiny_detector,
    make_tiny_models,
    probabilities_to_logits,
    run_training,
)
from mgdat_kit import baselines


def make_detections(*rows):
    """One image's (x1, y1, x2, y2, label, score)."""
    table = torch.tensor([rows], dtype=torch.float32)
    return BatchDetections(table[..., :4], table[..., 4].long(), table[..., 5], None)


def compute_losses_with_zero_weights(method):
    """With zero weights, every discriminator outputs 0.5, and ConfMix's sigmas are 0.5."""
    models = make_tiny_models(method=method)
    for weight in models.method.parameters():
        weight.data *= not weight.requires_grad
    losses = extract_losses(
        models(make_random_batch(), make_random_batch(box_count=0), ZERO_PROGRESS)[1]
    )
    return {name: loss for name, loss in losses.items() if not name.startswith("sup_r")}


def test_domain_loss():
    loss = mgdat.domain_loss(probabilities_to_logits(0.2, 0.4), probabilities_to_logits(0.9))
    assert loss.item() == approx(-(log(0.8) + log(0.6)) / 2 - log(0.9))


def test_da_faster_consistency():
    image = probabilities_to_logits([0.2, 0.6])  # The mean is 0.4.
    rois = probabilities_to_logits([0.5, 0.1, 0.9])
    loss = baselines.consistency_loss(image, rois, torch.tensor([[True, True, False]]))
    assert loss.item() == approx((0.1 + 0.3) / 2)


def test_da_faster_has_no_pseudo_labels():
    expected = {"dis_img": 2 * log(2), "dis_ins": 2 * log(2), "dis_consistency": 0}
    assert compute_losses_with_zero_weights("da-faster") == approx(expected)


def test_adaptive_teacher_does_not_regress_to_pseudo_labels():
    losses = compute_losses_with_zero_weights("adaptive-teacher")
    assert losses.keys() == {"unsup_rpn_cls", "unsup_roi_cls", "dis_img"}
    assert losses["dis_img"] == approx(2 * log(2))


def test_rfa_net_trains_only_the_rpn_on_pseudo_labels():
    losses = compute_losses_with_zero_weights("rfa-net")
    assert losses.keys() == {"unsup_rpn_cls", "unsup_rpn_reg", "dis_pix", "dis_img"}
    assert losses["dis_pix"] == approx(0.25 * 2 * 0.5**2)
    assert losses["dis_img"] == approx(0.5 * 2 * 0.5**5 * log(2))


def test_rfa_net_least_squares():
    loss = baselines.least_squares_loss(
        probabilities_to_logits(0.2, 0.4), probabilities_to_logits(0.9)
    )
    assert loss.item() == approx((0.2**2 + 0.4**2) / 2 + 0.1**2)


def test_rfa_net_one_multiplicative_update():
    x = torch.tensor([[[1.0, 2], [3, 4]]])
    # From ones: codes = (1 + 3, 2 + 4) / 2 = (2, 3); bases = (1*2 + 2*3, 3*2 + 4*3) / 13.
    product = baselines.approximate_low_rank(
        x, torch.ones(2, 1), torch.ones(1, 2), num_iterations=1
    )
    assert product.flatten().tolist() == approx(
        [8 / 13 * 2, 8 / 13 * 3, 18 / 13 * 2, 18 / 13 * 3], rel=1e-5
    )


def test_rfa_nets_labeller_is_the_student_at_the_end_of_burn_up(run_settings):
    student_state = run_training(run_settings, stop_step=3, method="rfa-net")["student"]
    state = run_training(run_settings, resume=True, method="rfa-net")["method"]
    assert all(torch.equal(state[f"labeller.{key}"], value) for key, value in student_state.items())


def test_confmix_shift():
    assert baselines.compute_confidence_shift(torch.tensor([0, 0.2])).tolist() == approx(
        [0, 2 / (1 + 1 / e) - 1]
    )


def test_confmix_gaussian_likelihood():
    errors, sigmas = torch.tensor([[[0.5, 0, 0, -1], [9, 9, 9, 9]]]), torch.full((1, 2, 4), 0.5)
    loss = baselines.gaussian_nll_loss(
        errors, sigmas, torch.tensor([[True, False]]), torch.tensor([[True, True]])
    )
    assert loss.item() == approx(((1 + 0 + 0 + 4) / 2 / 4 + log(0.5) + log(2 * pi) / 2) / 2)


def test_confmix_confidence():
    method = baselines.ConfMix(make_tiny_detector(), 0.25, 1)
    detections = make_detections((0, 0, 1, 1, 0, 0.9), (0, 0, 1, 1, 1, 0.4))
    method.sigma_head[0].bias.data.zero_()  # sigma is 0.5
    pseudo_labels = method.predict_pseudo_labels(
        SimpleNamespace(detect=lambda *_: detections._replace(box_features=torch.zeros(1, 2, 16))),
        None,
        0.8,
    )
    assert pseudo_labels.scores[0].tolist() == approx(
        [0.9 * (1 - 0.8 * 0.5), 0.4 * (1 - 0.8 * 0.5)]
    )
    assert pseudo_labels.labels.tolist() == [[0, PADDING]]


def test_confmix_pastes_the_most_confident_quadrant():
    source = make_detections(
        (30, 10, 60, 20, 0, 0.9), (60, 10, 70, 20, 0, 0.9), (30, 60, 60, 70, 1, 0.3)
    )
    target = make_detections(
        (45, 10, 75, 20, 1, 0.8), (10, 10, 20, 20, 0, 0.9), (10, 30, 20, 40, 0, 0.3)
    )
    images, (boxes, labels) = baselines.mix_quadrants(
        torch.zeros(1, 3, 100, 100), torch.ones(1, 3, 100, 100), source, target
    )
    # The upper right's mean confidence is 0.8, the upper left's (0.9 + 0.3) / 2.
    assert images[..., :50, 50:].all() and images.sum() == 3 * 50 * 50
    assert labels.tolist() == [[0, PADDING, 1, 1, PADDING, PADDING]]
    assert boxes[labels != PADDING].tolist() == [
        [30, 10, 50, 20],
        [30, 60, 60, 70],
        [50, 10, 75, 20],
    ]


@pytest.mark.parametrize("method", ["da-faster", "adaptive-teacher", "rfa-net", "confmix"])
def test_every_weight_of_a_baseline_gets_a_finite_gradient(method):
    models = make_tiny_models(method=method)
    models(make_random_batch(), make_random_batch(box_count=0), ZERO_PROGRESS)[0].backward()
    assert all(
        weight.grad.isfinite().all() and weight.grad.any()
        for weight in models.parameters()
        if weight.requires_grad
    )
