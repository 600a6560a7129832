"""The plus recipe's teacher, against hand-computed values."""

import numpy as np
import torch
from pytest import approx

from faster_rcnn import SampledBoxes
from helpers import make_tiny_detector
from mgdat_kit import plus


def make_method_with_statistics(*probabilities, threshold=0.9):
    method = plus.Plus(make_tiny_detector(), teacher_scale=2, threshold=threshold)
    method.update_score_statistics(torch.tensor([probabilities]))
    return method


def test_threshold_follows_weighted_mean_score_of_all_classes():
    method = make_method_with_statistics((0.8, 0.1), (0.0, 0.5))
    mean = (0.32768 + 0.00001 + 0.03125) / (0.4096 + 0.0001 + 0.0625)  # fifth and fourth powers
    assert method.get_adaptive_threshold().item() == approx(0.95 * mean, rel=1e-4)


def test_threshold_is_clamped_to_minimum_and_flag():
    assert make_method_with_statistics((0.15, 0.0)).get_adaptive_threshold() == 0.25
    assert make_method_with_statistics((0.0, 0.0)).get_adaptive_threshold() == 0.25
    assert make_method_with_statistics((0.99, 0.0), threshold=0.5).get_adaptive_threshold() == 0.5


def test_class_prior_changes_only_ambiguous_detections():
    method = make_method_with_statistics(*[(1.0, 0.0)] * 4, (0.0, 1.0))  # frequencies of 4 to 1
    probabilities = method.apply_class_prior(torch.tensor([[0.2, 0.4], [0.0, 0.9], [0.0, 0.0]]))
    np.testing.assert_allclose(probabilities, [[0.4, 0.2], [0, 0.9], [0, 0]], atol=1e-6)


def test_nms_suppresses_across_classes():
    boxes = torch.tensor([[0.0, 0, 10, 10], [2, 0, 12, 10], [50, 50, 60, 60]])
    probabilities = torch.tensor([[[0.6, 0.0], [0.0, 0.9], [0.3, 0.0]]])
    method = make_method_with_statistics((1.0, 0.0), (0.0, 1.0))
    detections = method.apply_class_agnostic_nms(
        probabilities, boxes[None, :, None].expand(1, 3, 2, 4)
    )
    assert detections.scores[0].tolist() == approx([0.9, 0.3, 0])
    assert detections.labels[0, :2].tolist() == [1, 0]
    assert detections.boxes[0, :2].tolist() == boxes[1:].tolist()


def test_masks_only_target_negatives_that_overlap_ignored_boxes():
    near_box, far_box = [0.0, 0, 10, 10], [50.0, 50, 60, 60]
    positive = torch.tensor([False, True, False]).expand(2, 3)
    samples = SampledBoxes(
        torch.tensor([near_box, near_box, far_box]).expand(2, 3, 4), positive, positive | True
    )
    boxes, ignore_mask = torch.tensor([[[2.0, 0, 12, 10], far_box]]), torch.tensor([[True, False]])
    assert plus.mask_ignored_negatives(samples, boxes, ignore_mask).valid_mask.tolist() == [
        [True] * 3,
        [False, True, True],
    ]


def test_boxes_cover_their_rectangles_after_random_resized_crop():
    images = torch.zeros(50, 3, 128, 128)
    images[:, :, 50:70, 56:80] = 255
    crops, boxes = plus.random_resized_crop(
        images, torch.tensor([56.0, 50, 80, 70]).expand(50, 1, 4), 64
    )
    assert (boxes[:, 0, 2] - boxes[:, 0, 0]).std() > 2
    for crop, box in zip(crops, boxes[:, 0].clamp(0, 64), strict=True):
        rows, columns = np.nonzero(crop[0].numpy() > 127)
        extent = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert box.tolist() == approx(extent, abs=1)


def test_teacher_overflow_leaves_statistics_and_threshold_finite():
    method, teacher = make_method_with_statistics((0.8, 0.1)), make_tiny_detector()
    expected_threshold = method.get_adaptive_threshold().item()
    teacher.head.classifier.bias.data[0] = torch.inf
    probabilities, _ = method.predict_candidates(teacher, torch.zeros(1, 3, 64, 64))
    method.update_score_statistics(probabilities)
    assert method.get_adaptive_threshold().item() == approx(expected_threshold)
