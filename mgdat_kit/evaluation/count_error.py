"""The error of per-image object counts, and each class's score threshold that minimizes it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mgdat_kit.data.dataset import map_class_names
from mgdat_kit.evaluation.error_analysis import ImageMatches
from mgdat_kit.inference.counting import find_counted_indices
from mgdat_kit.structures import DEFAULT_SCORE_THRESHOLD
from mgdat_kit.utils.errors import InputError, wrap_parse_errors
from mgdat_kit.utils.files import read_json


class CountErrorCurve(NamedTuple):
    """One class's sum over images of |count - true count|, as a function of the score threshold."""

    scores: np.ndarray  # (N,) descending
    errors: np.ndarray  # (N + 1,) after counting the first 0, 1, ..., N detections

    def find_best_threshold(self) -> float | None:
        """Return the threshold with the lowest error, or None if no threshold reduces the error.

        It lies midway between two consecutive scores, which leaves a margin for other images.
        """
        next_scores = np.append(self.scores[1:], self.scores[-1:])
        is_separable = np.diff(self.scores, append=-np.inf) < 0
        min_error = self.errors[1:][is_separable].min(initial=self.errors[0])
        if min_error == self.errors[0]:
            return None
        best_indices = np.flatnonzero(is_separable & (self.errors[1:] == min_error))
        index = best_indices[len(best_indices) // 2]
        return float(self.scores[index] + next_scores[index]) / 2

    def get_metrics_at(self, threshold: float) -> dict[str, Any]:
        """Return the count at `threshold`, and its error in percent of the true count."""
        count = int((self.scores >= threshold).sum())
        return {
            "count_threshold": threshold,
            "count": count,
            "count_error": float(100 * self.errors[count] / self.errors[0]),
        }


def compute_count_error_curves(
    images: Sequence[ImageMatches], class_names: Sequence[str], gt_counts: Mapping[str, int]
) -> dict[str, CountErrorCurve]:
    """Compute a curve for each class in `gt_counts`, which holds its true count in all `images`.

    Detections are counted as in detect.py, except for those on difficult or crowd boxes.
    """
    scores: dict[str, list[float]] = defaultdict(list)
    error_changes: dict[str, list[int]] = defaultdict(list)
    for detections, sample, _, ignore_mask in images:
        indices = find_counted_indices(detections)
        counted = detections[indices[~ignore_mask[indices]]]
        gt_classes = np.array(sample.classes, str)[~sample.difficult]
        for label in np.unique(counted.labels):
            name = class_names[label]
            image_scores = sorted(counted.scores[counted.labels == label].tolist(), reverse=True)
            scores[name] += image_scores
            # A detection reduces its image's error until the true count is reached.
            gt_count = int((gt_classes == name).sum())
            error_changes[name] += [
                -1 if rank < gt_count else 1 for rank in range(len(image_scores))
            ]

    curves = {}
    for name, gt_count in gt_counts.items():
        class_scores = np.array(scores[name], float)
        order = np.argsort(-class_scores, kind="stable")
        errors = np.cumsum([gt_count, *np.array(error_changes[name], int)[order]])
        curves[name] = CountErrorCurve(class_scores[order], errors)
    return curves


def analyze_counts(
    images: Sequence[ImageMatches],
    class_names: Sequence[str],
    gt_counts: Mapping[str, int],
    thresholds: Mapping[str, float] | None = None,
) -> dict[str, dict[str, Any]]:
    """Return each class's best threshold and its count error.

    The error is measured at `thresholds` if given, and else at the best thresholds. A class without
    a threshold is counted at DEFAULT_SCORE_THRESHOLD, as in detect.py.
    """
    by_class = {}
    for name, curve in compute_count_error_curves(images, class_names, gt_counts).items():
        best_threshold = curve.find_best_threshold()
        threshold = best_threshold if thresholds is None else thresholds.get(name)
        metrics = curve.get_metrics_at(DEFAULT_SCORE_THRESHOLD if threshold is None else threshold)
        by_class[name] = {"best_threshold": best_threshold} | metrics
    return by_class


def read_class_thresholds(path: Path, class_names: Sequence[str]) -> dict[str, float]:
    """Read the `best_threshold` of each of `class_names` that has one from evaluation results."""
    results = read_json(path)
    with wrap_parse_errors(path, "the output of evaluate.py --json, or a run's results.json"):
        thresholds = {
            name: float(class_results["best_threshold"])
            for name, class_results in results["by_class"].items()
            if class_results["best_threshold"] is not None
        }
    for name, threshold in thresholds.items():
        if not 0 <= threshold <= 1:
            raise InputError(
                f"{path}: the threshold of {name} must be from 0 to 1, not {threshold}"
            )
    mapped_names = map_class_names(list(thresholds), {}, class_names)
    thresholds = {
        mapped_names[name]: threshold
        for name, threshold in thresholds.items()
        if mapped_names[name] in class_names
    }
    if not thresholds:
        raise InputError(f"{path} has no threshold for any of the classes {', '.join(class_names)}")
    return thresholds
