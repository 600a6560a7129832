"""COCO's box AP, as pycocotools computes it.

It differs from the paper's VOC protocol in matching, in the IoU thresholds, in the interpolation of
precision, and in limiting the number of detections.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from faster_rcnn import box_area, box_iou
from mgdat_kit.evaluation.error_analysis import OBJECT_SIZE_RANGES, ImageMatches, box_ioa
from mgdat_kit.structures import Detections, Sample

MAX_DETECTIONS = 100  # For each image and class.
IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALL_THRESHOLDS = np.linspace(0, 1, 101)
SIZE_RANGES = {"all": (0, np.inf)} | OBJECT_SIZE_RANGES


class ClassMatches(NamedTuple):
    """One image's N detections of one class, matched for S size ranges and T IoU thresholds."""

    scores: np.ndarray  # (N,)
    is_true_positive: np.ndarray  # (N, S, T)
    is_false_positive: np.ndarray  # (N, S, T); an ignored detection is neither
    gt_counts: np.ndarray  # (S,) excluding ignored boxes


def get_size_masks(boxes: np.ndarray) -> np.ndarray:
    """Return whether each of `boxes` (N, 4) is in each size range, bounds included, as (N, S)."""
    min_areas, max_areas = np.array(list(SIZE_RANGES.values())).T ** 2
    areas = box_area(boxes)[:, None]
    return (min_areas <= areas) & (areas <= max_areas)


def match_class(detections: Detections, sample: Sample) -> ClassMatches:
    """Match one image's `detections` to the boxes of `sample`, all of one class.

    In order of descending score, each detection takes the unmatched box with the highest IoU. It
    takes an ignored box (difficult, or outside the size range) only if no other box qualifies.
    """
    detections = detections[np.argsort(-detections.scores, kind="stable")[:MAX_DETECTIONS]]
    iou = box_iou(detections.boxes, sample.boxes)
    iou[:, sample.crowd] = box_ioa(detections.boxes, sample.boxes[sample.crowd])
    gt_mask = get_size_masks(sample.boxes) & ~sample.difficult[:, None]  # (G, S)
    if sample.has_normalized_boxes:  # The image size is unknown, so only "all" applies.
        gt_mask[:, 1:] = False

    grid_shape = len(SIZE_RANGES), len(IOU_THRESHOLDS)
    is_matched = np.zeros((len(iou), *grid_shape), bool)
    is_true_positive = np.zeros_like(is_matched)
    is_gt_available = np.ones((len(gt_mask), *grid_shape), bool)
    size_indices, threshold_indices = np.indices(grid_shape)
    for index in np.flatnonzero(iou.max(1, initial=0) >= IOU_THRESHOLDS[0]):
        # Reversed, since pycocotools takes the last of equally good boxes.
        gt_indices = np.flatnonzero(iou[index] >= IOU_THRESHOLDS[0])[::-1]
        candidate_iou = iou[index, gt_indices, None, None]
        candidate_mask = is_gt_available[gt_indices] & (candidate_iou >= IOU_THRESHOLDS)
        priorities = np.where(candidate_mask, candidate_iou + gt_mask[gt_indices, :, None], 0)
        best_gt_indices = gt_indices[priorities.argmax(0)]  # (S, T)
        is_matched[index] = candidate_mask.any(0)
        is_true_positive[index] = is_matched[index] & gt_mask[best_gt_indices, size_indices]
        is_consumed = is_matched[index] & ~sample.crowd[best_gt_indices]
        is_gt_available[best_gt_indices, size_indices, threshold_indices] &= ~is_consumed

    is_false_positive = ~is_matched & get_size_masks(detections.boxes)[:, :, None]
    return ClassMatches(detections.scores, is_true_positive, is_false_positive, gt_mask.sum(0))


def compute_class_ap(images: Sequence[ClassMatches]) -> tuple[np.ndarray, np.ndarray]:
    """Return one class's AP (S, T) in percent, and its number of ground-truth boxes (S,)."""
    order = np.argsort(-np.concatenate([image.scores for image in images]), kind="stable")
    is_true_positive = np.concatenate([image.is_true_positive for image in images])[order]
    is_false_positive = np.concatenate([image.is_false_positive for image in images])[order]
    gt_counts = np.sum([image.gt_counts for image in images], 0)

    ap = np.zeros(is_true_positive.shape[1:])
    for size_index, threshold_index in np.ndindex(ap.shape):
        tp = is_true_positive[:, size_index, threshold_index].cumsum()
        fp = is_false_positive[:, size_index, threshold_index].cumsum()
        precision = np.append(tp / (tp + fp).clip(1), 0)  # 0 beyond the highest recall
        envelope = np.maximum.accumulate(precision[::-1])[::-1]
        indices = np.searchsorted(tp / max(1, gt_counts[size_index]), RECALL_THRESHOLDS)
        ap[size_index, threshold_index] = 100 * envelope[indices].mean()
    return ap, gt_counts


def compute_coco_metrics(
    images: Sequence[ImageMatches], class_names: Sequence[str]
) -> dict[str, Any]:
    """Return AP@[.5:.95] by class and by size, and the means `mAP`, `AP50` and `AP75`."""
    ap_by_class, gt_counts_by_class = {}, {}
    truncated_count = 0
    for label, name in enumerate(class_names):
        class_matches = []
        for detections, sample, *_ in images:
            class_detections = detections[detections.labels == label]
            if name in sample.classes or len(class_detections.scores):
                class_sample = sample.filter_objects([gt == name for gt in sample.classes])
                class_matches.append(match_class(class_detections, class_sample))
                truncated_count += max(0, int(class_matches[-1].gt_counts[0]) - MAX_DETECTIONS)
        if class_matches:
            ap_by_class[name], gt_counts_by_class[name] = compute_class_ap(class_matches)

    def summarize_size(size_index: int) -> dict[str, Any]:
        gt_counts = {
            name: int(counts[size_index])
            for name, counts in gt_counts_by_class.items()
            if counts[size_index]
        }
        ap = np.array([ap_by_class[name][size_index] for name in gt_counts])  # (classes, T)
        return {
            "mAP": float(ap.mean()) if gt_counts else None,
            "AP50": float(ap[:, 0].mean()) if gt_counts else None,
            "AP75": float(ap[:, 5].mean()) if gt_counts else None,
            "AP": {name: float(row.mean()) for name, row in zip(gt_counts, ap, strict=True)},
            "boxes": gt_counts,
        }

    by_size = {size: summarize_size(index) for index, size in enumerate(SIZE_RANGES)}
    return by_size.pop("all") | {
        "by_size": by_size,
        "max_detections": MAX_DETECTIONS,
        "boxes_over_max_detections": truncated_count,
    }
