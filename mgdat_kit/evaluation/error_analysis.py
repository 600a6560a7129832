"""Error analysis of matched detections: score thresholds, object sizes and class confusions."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from faster_rcnn import box_area, box_intersection, box_iou
from mgdat_kit.structures import DEFAULT_SCORE_THRESHOLD, Detections, Sample

# COCO's ranges of sqrt(box area), in image pixels.
OBJECT_SIZE_RANGES = {"small": (0, 32), "medium": (32, 96), "large": (96, math.inf)}
MAX_CURVE_POINTS = 100
MAX_PAIRS_PER_CHUNK = 1_000_000  # The IoU matrix of a whole scene may not fit in memory.


def box_ioa(boxes: np.ndarray, other_boxes: np.ndarray) -> np.ndarray:
    """Pairwise intersection over the area of `boxes`: (N, 4) and (M, 4) -> (N, M)."""
    return box_intersection(boxes, other_boxes) / box_area(boxes)[:, None].clip(min=1e-6)


def find_best_overlaps(
    boxes: np.ndarray,
    other_boxes: np.ndarray,
    compute_overlaps: Callable[[np.ndarray, np.ndarray], np.ndarray] = box_iou,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each box's maximum overlap (N,) with `other_boxes`, and that maximum's index (N,).

    `boxes` is (N, 4) and `other_boxes` is (M, 4). If M is 0, both results are zeros.
    """
    best_overlaps, best_indices = np.zeros(len(boxes)), np.zeros(len(boxes), int)
    if len(other_boxes):
        chunk_size = max(1, MAX_PAIRS_PER_CHUNK // len(other_boxes))
        for start in range(0, len(boxes), chunk_size):
            chunk = slice(start, start + chunk_size)
            overlaps = compute_overlaps(boxes[chunk], other_boxes)
            best_overlaps[chunk], best_indices[chunk] = overlaps.max(1), overlaps.argmax(1)
    return best_overlaps, best_indices


class ImageMatches(NamedTuple):
    """One image's N detections, matched to its ground truth."""

    detections: Detections
    sample: Sample
    matched_gt_indices: np.ndarray  # (N,) indices into sample.boxes; -1 unless a true positive
    ignore_mask: np.ndarray  # (N,) neither a true nor a false positive


@dataclass
class DatasetMatches:
    """A dataset's N detections by descending score and its G ground-truth boxes, none ignored."""

    class_names: Sequence[str]
    labels: np.ndarray  # (N,) indices into class_names
    scores: np.ndarray  # (N,)
    is_true_positive: np.ndarray  # (N,)
    sides: np.ndarray  # (N,) sqrt(area) in pixels; of the ground-truth box for a true positive
    gt_classes: np.ndarray  # (G,) class names
    gt_sides: np.ndarray  # (G,) NaN where the image size is unknown

    @staticmethod
    def from_images(images: Sequence[ImageMatches], class_names: Sequence[str]) -> "DatasetMatches":
        samples = [image.sample for image in images]
        gt_counts = [len(sample.classes) for sample in samples]
        gt_classes = np.array([name for sample in samples for name in sample.classes], str)
        gt_mask = ~np.concatenate([sample.difficult for sample in samples])
        gt_sides = box_area(np.concatenate([sample.boxes for sample in samples])) ** 0.5
        gt_sides[np.repeat([sample.has_normalized_boxes for sample in samples], gt_counts)] = np.nan

        detections = Detections.concatenate([image.detections for image in images])
        detection_counts = [len(image.detections.scores) for image in images]
        gt_offsets = np.repeat(np.cumsum(gt_counts) - gt_counts, detection_counts)
        matched_gt_indices = np.concatenate([image.matched_gt_indices for image in images])
        is_true_positive = matched_gt_indices >= 0
        sides = box_area(detections.boxes).clip(0) ** 0.5
        sides[is_true_positive] = gt_sides[(gt_offsets + matched_gt_indices)[is_true_positive]]

        ignore_mask = np.concatenate([image.ignore_mask for image in images])
        order = np.argsort(-detections.scores, kind="stable")
        order = order[~ignore_mask[order]]
        return DatasetMatches(
            class_names,
            detections.labels[order],
            detections.scores[order],
            is_true_positive[order],
            sides[order],
            gt_classes[gt_mask],
            gt_sides[gt_mask],
        )

    def count_gt_boxes(self) -> dict[str, int]:
        """Count the ground-truth boxes by class, omitting classes that have none."""
        counts = Counter(self.gt_classes.tolist())
        return {name: counts[name] for name in self.class_names if counts[name]}

    def get_class_mask(self, *class_names: str) -> np.ndarray:
        """Return the mask (N,) of the detections of any of `class_names`."""
        return np.isin(self.labels, [self.class_names.index(name) for name in class_names])

    def filter_by_size(self, size: str) -> "DatasetMatches":
        """Keep the detections and ground-truth boxes in `OBJECT_SIZE_RANGES[size]`."""
        min_side, max_side = OBJECT_SIZE_RANGES[size]
        mask = (min_side <= self.sides) & (self.sides < max_side)
        gt_mask = (min_side <= self.gt_sides) & (self.gt_sides < max_side)
        return DatasetMatches(
            self.class_names,
            self.labels[mask],
            self.scores[mask],
            self.is_true_positive[mask],
            self.sides[mask],
            self.gt_classes[gt_mask],
            self.gt_sides[gt_mask],
        )


class PrecisionRecallCurve(NamedTuple):
    """Precision and recall, from 0 to 1, after each of N detections by descending score."""

    precision: np.ndarray  # (N,)
    recall: np.ndarray  # (N,)
    scores: np.ndarray  # (N,)

    def find_best_threshold(self) -> float | None:
        """Return the score threshold that maximizes F1, or None without a true positive."""
        f1 = 2 * self.precision * self.recall / (self.precision + self.recall).clip(1e-12)
        f1[:-1][self.scores[:-1] == self.scores[1:]] = 0  # No threshold separates equal scores.
        return float(self.scores[f1.argmax()]) if f1.any() else None

    def get_metrics_at(self, threshold: float) -> dict[str, float]:
        """Return the precision and recall, in percent, of detections with score >= `threshold`."""
        detection_count = int((self.scores >= threshold).sum())
        if detection_count == 0:
            return {"precision": 0.0, "recall": 0.0}
        return {
            "precision": float(100 * self.precision[detection_count - 1]),
            "recall": float(100 * self.recall[detection_count - 1]),
        }

    def downsample(self) -> dict[str, list[float]]:
        """Return up to MAX_CURVE_POINTS points, in percent, evenly spaced in recall."""
        recall_levels = np.linspace(0, self.recall.max(initial=0), MAX_CURVE_POINTS)
        indices = np.unique(np.searchsorted(self.recall, recall_levels))[: len(self.recall)]
        columns = {
            "recall": 100 * self.recall,
            "precision": 100 * self.precision,
            "score": self.scores.astype(float),
        }
        return {name: values[indices].round(3).tolist() for name, values in columns.items()}


def find_class_confusions(
    image: ImageMatches, class_names: Sequence[str], threshold: float
) -> list[tuple[str, str]]:
    """Return (ground-truth class, detected class) for each misclassified object.

    An object is misclassified if, at score `threshold`, it is a false negative and a false
    positive of another class overlaps it with IoU > 0.5.
    """
    detections, sample, matched_gt_indices, _ = image
    confident_mask = detections.scores >= threshold
    is_false_negative = ~sample.difficult
    is_false_negative[matched_gt_indices[confident_mask & (matched_gt_indices >= 0)]] = False
    false_positives = detections[confident_mask & (matched_gt_indices < 0)]
    gt_classes = np.array(sample.classes, str)
    confusions = []
    for name in set(gt_classes[is_false_negative].tolist()).intersection(class_names):
        candidates = false_positives[false_positives.labels != class_names.index(name)]
        gt_boxes = sample.boxes[is_false_negative & (gt_classes == name)]
        iou, indices = find_best_overlaps(gt_boxes, candidates.boxes)
        detected_labels = candidates.labels[indices[iou > 0.5]]
        confusions += [(name, class_names[label]) for label in detected_labels]
    return confusions


def analyze_errors(
    images: Sequence[ImageMatches],
    matches: DatasetMatches,
    curves: Mapping[str, PrecisionRecallCurve],
    pooled_curve: PrecisionRecallCurve,
) -> dict[str, Any]:
    """Compute precision, recall and class confusions at the threshold with the best pooled F1.

    `curves` has one curve for each class with ground truth; `pooled_curve` pools those classes.
    """
    best_threshold = pooled_curve.find_best_threshold()
    threshold = DEFAULT_SCORE_THRESHOLD if best_threshold is None else best_threshold
    confusion_counts: Counter[tuple[str, str]] = Counter()
    for image in images:
        confusion_counts.update(find_class_confusions(image, matches.class_names, threshold))

    by_class: dict[str, dict[str, Any]] = {}
    for name, curve in curves.items():
        confusions = {
            detected_class: count
            for (gt_class, detected_class), count in confusion_counts.most_common()
            if gt_class == name
        }
        by_class[name] = curve.get_metrics_at(threshold) | {"taken_for": confusions}

    confident_mask = matches.scores >= DEFAULT_SCORE_THRESHOLD
    false_positive_counts = {
        name: int((matches.get_class_mask(name) & confident_mask).sum())
        for name in matches.class_names
        if name not in curves
    }
    return {
        "best_threshold": best_threshold,
        **pooled_curve.get_metrics_at(threshold),
        "by_class": by_class,
        "false_detections": false_positive_counts,
        "curves": {name: curve.downsample() for name, curve in curves.items()},
    }
