"""Eq. 1 to 17 against hand-computed values."""

from math import log

import numpy as np
import pytest
import torch
from pytest import approx

import evaluate
import mgdat
from faster_rcnn import PADDING, Backbone, BatchObjects, FasterRCNN
from helpers import make_tiny_detector, probabilities_to_logits
from mgdat_kit.structures import Detections, Sample

# Logits whose loss is 0
CERTAIN_SOURCE = torch.full((1, 1, 1), -1e4)
CERTAIN_TARGET = torch.full((1, 1, 1), 1e4)


def test_eq_1_source_pixels():
    f1 = probabilities_to_logits([0.5, 0.2], [0.1, 0.9])  # two images
    f2 = probabilities_to_logits([0.6], [0.3])
    expected = -(log(0.5) + log(0.8) + log(0.9) + log(0.1)) / 4 - (log(0.4) + log(0.7)) / 2
    assert mgdat.pixel_loss(f1, CERTAIN_TARGET, f2, CERTAIN_TARGET).item() == approx(expected)


def test_eq_2_target_pixels():
    f1, f2 = probabilities_to_logits([0.5, 0.2], [0.1, 0.7]), probabilities_to_logits([0.6], [0.3])
    expected = -(log(0.5) + log(0.2) + log(0.1) + log(0.7)) / 4 - (log(0.6) + log(0.3)) / 2
    assert mgdat.pixel_loss(CERTAIN_SOURCE, f1, CERTAIN_SOURCE, f2).item() == approx(expected)


def test_eq_3_sums_the_domains():
    loss = mgdat.pixel_loss(
        probabilities_to_logits(0.2),
        probabilities_to_logits(0.7),
        probabilities_to_logits(0.4),
        probabilities_to_logits(0.9),
    )
    assert loss.item() == approx(-log(0.8) - log(0.6) - log(0.7) - log(0.9))


def test_eq_4_source_images():
    expected = -(0.5**5 * log(0.5) + 0.8**5 * log(0.2)) / 2
    assert mgdat.image_loss(probabilities_to_logits(0.5, 0.8), CERTAIN_TARGET).item() == approx(
        expected
    )


def test_eq_5_target_images():
    expected = -(0.9**5 * log(0.1) + 0.4**5 * log(0.6)) / 2
    assert mgdat.image_loss(CERTAIN_SOURCE, probabilities_to_logits(0.1, 0.6)).item() == approx(
        expected
    )


def test_eq_6_sums_the_domains():
    loss = mgdat.image_loss(probabilities_to_logits(0.7), probabilities_to_logits(0.4), gamma=2)
    assert loss.item() == approx(-(0.7**2) * log(0.3) - 0.6**2 * log(0.4))


# One image with three RoIs of two cells
CELL_LOGITS = probabilities_to_logits([[0.2, 0.4], [0.5, 0.9], [0.99, 0.01]])
FIRST_ROI, FIRST_TWO_ROIS, NO_ROI = (torch.arange(3)[None] < count for count in (1, 2, 0))


def test_eq_7_source_instances():
    expected = -(log(0.8) + log(0.6) + log(0.5) + log(0.1)) / (2 * 2)
    assert mgdat.instance_loss(CELL_LOGITS, CELL_LOGITS, FIRST_TWO_ROIS, NO_ROI).item() == approx(
        expected
    )


def test_eq_8_target_instances():
    expected = -(log(0.2) + log(0.4) + log(0.5) + log(0.9)) / (2 * 2)
    assert mgdat.instance_loss(CELL_LOGITS, CELL_LOGITS, NO_ROI, FIRST_TWO_ROIS).item() == approx(
        expected
    )


def test_eq_9_sums_the_domains_each_over_its_own_instances():
    expected = -(log(0.8) + log(0.6)) / 2 - (log(0.2) + log(0.4) + log(0.5) + log(0.9)) / 4
    assert mgdat.instance_loss(
        CELL_LOGITS, CELL_LOGITS, FIRST_ROI, FIRST_TWO_ROIS
    ).item() == approx(expected)


@pytest.fixture
def detection_losses(monkeypatch):
    """Two 32 x 32 images through a real detector whose outputs are its biases.

    Its 2 x 2 cells have three anchors of area 16 x 16 each, centred on (0 or 16, 0 or 16).
    Objectness is 0.2, the class probabilities are (0.5, 0.2) and 0.3 for background, and all
    deltas are 0. The proposals are (8, 8, 24, 24) and (0, 0, 6, 6).
    """
    model = FasterRCNN(2, Backbone("resnet18"), anchor_sizes=[16], rois=8, head_width=4)
    with torch.no_grad():
        for layer in (model.rpn.predictor, model.head.classifier, model.head.regressor):
            layer.weight.zero_()
        model.rpn.predictor.bias[::5] = log(0.2 / 0.8)
        model.head.classifier.bias[:] = torch.tensor([0.5, 0.2, 0.3]).log()
    proposals = torch.tensor([[8.0, 8, 24, 24], [0, 0, 6, 6]]).expand(2, 2, 4)
    monkeypatch.setattr(model.rpn, "propose", lambda *_: (proposals, torch.ones(2, 2, dtype=bool)))
    gt = BatchObjects(torch.tensor([[[9.0, 8, 25, 24]]]), torch.tensor([[0]]))
    pseudo_gt = BatchObjects(
        torch.tensor([[[8.0, 8, 24, 26], [0, 0, 0, 0]]]), torch.tensor([[1, PADDING]])
    )
    sup, unsup = mgdat.detection_losses(model(torch.zeros(2, 3, 32, 32), gt.cat(pseudo_gt)), 1)
    return {name: loss.item() for name, loss in (sup | unsup).items()}


def test_eq_10_supervised_loss(detection_losses):
    # The square anchor (8, 8, 24, 24) has IoU 15/17 and is positive, 1 px off in x. The other two
    # of its cell have IoU 0.55 and are ignored. The other nine are negative.
    assert detection_losses["sup_rpn_cls"] == approx(-(log(0.2) + 9 * log(0.8)) / 10)
    assert detection_losses["sup_rpn_reg"] == approx((1 / 16) / 10)
    # Three RoIs: the gt box and the first proposal are of class 0, the second is background.
    assert detection_losses["sup_roi_cls"] == approx(-(2 * log(0.5) + log(0.3)) / 3)
    assert detection_losses["sup_roi_reg"] == approx((10 * 1 / 16) / 3)


def test_eq_11_unsupervised_loss_keeps_regression(detection_losses):
    # The pseudo-label is of class 1, 1 px lower than the same anchor, and 18/16 as tall.
    assert detection_losses["unsup_rpn_cls"] == approx(-(log(0.2) + 9 * log(0.8)) / 10)
    assert detection_losses["unsup_rpn_reg"] == approx((1 / 16 + log(18 / 16)) / 10)
    assert detection_losses["unsup_roi_cls"] == approx(-(2 * log(0.2) + log(0.3)) / 3)
    assert detection_losses["unsup_roi_reg"] == approx((10 * 1 / 16 + 5 * log(18 / 16)) / 3)


@pytest.mark.parametrize(("score", "is_kept"), [(0.59, False), (0.61, True)])
def test_pseudo_labels_score_above_the_threshold(score, is_kept):
    teacher = make_tiny_detector().requires_grad_(False)
    teacher.head.classifier.weight.zero_()
    teacher.head.classifier.bias[:] = torch.tensor([0.1, score, 0.9 - score]).log()
    pseudo_gt = mgdat.pseudo_labels(teacher, torch.zeros(1, 3, 64, 64), threshold=0.6)
    assert set(pseudo_gt.labels.flatten().tolist()) - {PADDING} == ({1} if is_kept else set())


def test_eq_12_moving_average():
    teacher, student = torch.tensor([1.0, -2.0]), torch.tensor([3.0, 8.0])
    mgdat.update_teacher([teacher], [student], alpha=0.9996)
    assert teacher.tolist() == approx([0.9996 * 1 + 0.0004 * 3, 0.9996 * -2 + 0.0004 * 8])
    assert student.tolist() == [3, 8]


def test_eq_13_total_loss():
    total = mgdat.total_loss(*torch.tensor([3.0, 8, 4, 5, 6]), lambda_unsup=0.5, lambda_dis=0.001)
    assert total.item() == approx(3 + 4 + 0.015)


IS_TRUE_POSITIVE = np.array([True, False, False, True, True])  # 4 ground-truth boxes


def test_eq_14_precision():
    assert evaluate.precision_recall(IS_TRUE_POSITIVE, 4)[0].tolist() == approx(
        [1 / 1, 1 / 2, 1 / 3, 2 / 4, 3 / 5]
    )


def test_eq_15_recall():
    assert evaluate.precision_recall(IS_TRUE_POSITIVE, 4)[1].tolist() == approx(
        [1 / 4, 1 / 4, 1 / 4, 2 / 4, 3 / 4]
    )


def test_eq_16_average_precision():
    curve = evaluate.precision_recall(IS_TRUE_POSITIVE, 4)
    # P(R) is 1 up to R = 1/4, then 3/5 up to 3/4, then 0.
    assert evaluate.average_precision(*curve) == approx(1 / 4 * 1 + 2 / 4 * 3 / 5)
    assert evaluate.average_precision(*curve, "11-point") == approx(
        (3 * 1 + 5 * 3 / 5 + 3 * 0) / 11
    )


def test_eq_17_mean_over_the_classes_that_have_boxes():
    a, b, c = (0, 0, 10, 10), (20, 0, 30, 10), (40, 0, 50, 10)
    sample = Sample("x", None).with_objects(
        [("ship", a, False), ("bridge", b, False), ("bridge", c, False)]
    )
    detections = Detections(
        np.array([a, b, c], float), np.array([0, 1, 2]), np.array([0.9, 0.8, 0.7])
    )
    result = evaluate.score([detections], [sample], ["ship", "bridge", "harbor"])
    assert result["AP"] == {"ship": 100, "bridge": 50}
    assert result["mAP"] == (100 + 50) / 2
