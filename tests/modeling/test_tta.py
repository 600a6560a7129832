"""Test-time augmentation."""

from math import exp
from types import SimpleNamespace

import torch
from pytest import approx

from helpers import make_tiny_detector
from mgdat_kit.modeling import tta
from mgdat_kit.modeling.tta import AugmentedView


def test_boxes_round_trip_through_a_downscaled_and_flipped_view():
    view, box = AugmentedView(None, (50, 40), 0.5, flipped=True), torch.tensor([10.0, 20, 30, 60])
    assert view.to_view(box).tolist() == [35, 10, 45, 30]
    assert view.to_image(view.to_view(box)).tolist() == box.tolist()


def test_view_pixels_align_with_transformed_boxes():
    images = torch.zeros(1, 3, 80, 120)
    images[..., 20:60, 12:32] = 1
    model = SimpleNamespace(backbone=lambda pixels: [pixels])
    for view in tta.extract_view_features(model, images, (1, 0.5, 2, 2)):
        rows, columns = torch.nonzero(view.features[0, 0] > 0.4, as_tuple=True)
        extent = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert view.to_view(torch.tensor([12.0, 20, 32, 60])).tolist() == extent


def test_view_weight_peaks_at_the_optimal_object_side():
    def classify(probability, rois):
        return None, torch.full((1, 1, 1), probability), rois[:, :, None] + 4

    small = AugmentedView(0.2, (100, 100), 0.5, False)
    optimal = AugmentedView(0.9, (200, 200), 1, False)
    roi = torch.tensor([[[0.0, 0, 56, 56]]])
    probability, box = tta.classify_from_views(
        SimpleNamespace(classify=classify), [small, optimal], roi
    )
    weight = exp(-1 / 2)  # an octave too small
    assert probability.item() == approx((0.2 * weight + 0.9) / (weight + 1))
    assert box[0, 0, 0, 0].item() == approx((8 * weight + 4) / (weight + 1))


def test_tta_detections_are_clipped_to_the_image_sizes():
    images, image_sizes = torch.rand(2, 3, 96, 128) * 255, torch.tensor([[128.0, 96], [70, 50]])
    detections = tta.detect_with_tta(make_tiny_detector(), images, (1, 2), 0.05, image_sizes)
    assert (detections.labels >= 0).any(1).all()
    assert (detections.boxes >= 0).all() and (
        detections.boxes[..., 2:] <= image_sizes[:, None]
    ).all()
