"""Test-time augmentation (TTA) over scales, weighted by each object's size at each scale."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from faster_rcnn import (
    MAX_DETECTIONS_PER_IMAGE,
    PADDING,
    BatchDetections,
    FasterRCNN,
    box_area,
    gather_by_class,
    gather_rows,
    get_image_sizes,
    nms,
    postprocess_detections,
)

TWO_SCALE_ZOOMS = (1.0, 2.2)  # for targets with small objects
OPTIMAL_OBJECT_SIDE = 56  # in pixels: the detector is most accurate at about this size


class AugmentedView(NamedTuple):
    """The backbone's features of a batch of images that was downscaled and possibly flipped."""

    features: Tensor  # (B, C, H, W)
    size: tuple[int, int]  # the view's width and height, in pixels
    scale_factor: float  # view pixels per image pixel
    flipped: bool  # horizontally

    def flip_boxes(self, boxes: Tensor) -> Tensor:
        if not self.flipped:
            return boxes
        x1, y1, x2, y2 = boxes.unbind(-1)
        width = self.size[0]
        return torch.stack([width - x2, y1, width - x1, y2], -1)

    def to_view(self, boxes: Tensor) -> Tensor:
        """Convert `boxes` (..., 4) from image coordinates to view coordinates."""
        return self.flip_boxes(boxes * self.scale_factor)

    def to_image(self, boxes: Tensor) -> Tensor:
        """Convert `boxes` (..., 4) from view coordinates to image coordinates."""
        return self.flip_boxes(boxes) / self.scale_factor

    def compute_box_weights(self, boxes: Tensor) -> Tensor:
        """Return this view's weight (...) for `boxes` (..., 4) in image coordinates.

        The weight is a Gaussian of the box's distance from OPTIMAL_OBJECT_SIDE, in octaves.
        """
        sides = box_area(boxes).clamp(min=1).sqrt() * self.scale_factor
        return (-(sides / OPTIMAL_OBJECT_SIDE).log2().square() / 2).exp()


def extract_view_features(
    model: FasterRCNN, images: Tensor, zooms: Sequence[float]
) -> list[AugmentedView]:
    """Run the backbone once per zoom, flipping every second view.

    `images` (B, 3, H, W) are already resized to the largest of `zooms`.
    """
    views = []
    for index, zoom in enumerate(zooms):
        scale_factor, flipped = zoom / max(zooms), index % 2 == 1
        pixels = images
        if scale_factor < 1:
            pixels = F.interpolate(
                images.float(), scale_factor=scale_factor, mode="bilinear", antialias=True
            )
        if flipped:
            pixels = pixels.flip(3)
        size = pixels.shape[3], pixels.shape[2]
        views.append(AugmentedView(model.backbone(pixels)[-1], size, scale_factor, flipped))
    return views


def propose_from_views(
    model: FasterRCNN, views: Sequence[AugmentedView], proposal_multiplier: int = 1
) -> tuple[Tensor, Tensor]:
    """Merge the views' detections by class-agnostic NMS.

    Returns RoIs (B, N, 4) in image coordinates, and their `valid_mask` (B, N).
    """
    pre_nms_top_n, post_nms_top_n = (proposal_multiplier * count for count in model.test_proposals)
    boxes_per_view, scores_per_view = [], []
    for view in views:
        sizes = get_image_sizes(view.features, view.size)
        rois, valid_mask = model.rpn.propose(view.features, sizes, pre_nms_top_n, post_nms_top_n)
        _, probabilities, class_boxes = model.classify(view.features, rois)
        boxes = view.to_image(gather_by_class(class_boxes, probabilities.argmax(-1)))
        scores = probabilities.sum(-1) * view.compute_box_weights(boxes).sqrt()
        boxes_per_view.append(boxes)
        scores_per_view.append(scores.where(valid_mask, -math.inf))
    sorted_scores, order = torch.cat(scores_per_view, 1).sort(descending=True)
    candidates = gather_rows(torch.cat(boxes_per_view, 1), order)
    kept = nms(candidates, sorted_scores, 0.5, max(1, post_nms_top_n // 2))
    return gather_rows(candidates, kept), kept != PADDING


def classify_from_views(
    model: FasterRCNN, views: Sequence[AugmentedView], rois: Tensor
) -> tuple[Tensor, Tensor]:
    """Classify `rois` (B, N, 4) in every view.

    Returns the weighted means of the probabilities (B, N, K) and of the boxes (B, N, K, 4).
    """
    weights = torch.stack([view.compute_box_weights(rois) for view in views])
    weights = (weights / weights.sum(0))[..., None]
    weighted_probabilities, weighted_boxes = [], []
    for view, weight in zip(views, weights, strict=True):
        _, probabilities, boxes = model.classify(view.features, view.to_view(rois))
        weighted_probabilities.append(weight * probabilities)
        weighted_boxes.append(weight[..., None] * view.to_image(boxes))
    return torch.stack(weighted_probabilities).sum(0), torch.stack(weighted_boxes).sum(0)


@torch.no_grad()
def detect_with_tta(
    model: FasterRCNN,
    images: Tensor,
    zooms: Sequence[float],
    threshold: float,
    image_sizes: Tensor,
    proposal_multiplier: int = 1,
) -> BatchDetections:
    """`FasterRCNN.detect` with TTA, for `images` that are resized to the largest of `zooms`."""
    if len(zooms) == 1:
        return model.detect(images, threshold, image_sizes, proposal_multiplier)
    views = extract_view_features(model, images, zooms)
    rois, valid_mask = propose_from_views(model, views, proposal_multiplier)
    probabilities, boxes = classify_from_views(model, views, rois)
    scores = probabilities.where(valid_mask[..., None], 0)
    empty_features = rois[..., :0]
    max_detections = proposal_multiplier * MAX_DETECTIONS_PER_IMAGE
    return postprocess_detections(
        boxes, scores, empty_features, image_sizes, threshold, max_detections
    )
