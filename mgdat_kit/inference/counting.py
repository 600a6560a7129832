"""Selection of one detection per object, for counts, GeoJSON and visualizations.

AP is computed on all detections, so nothing here affects it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from faster_rcnn import box_area, box_intersection
from mgdat_kit.inference.export import GeoJSONFeature
from mgdat_kit.structures import Detections

# Both are an intersection over the smaller box's area.
NESTED_OVERLAP_THRESHOLD = 0.8  # For two boxes in one image.
DUPLICATE_OVERLAP_THRESHOLD = 0.5  # For two images, whose georeferences may differ slightly.


def find_counted_indices(detections: Detections, thresholds: float | np.ndarray = 0) -> np.ndarray:
    """Return the indices of the detections that count as objects, in ascending order.

    A detection counts if its score reaches its class's threshold, and it neither lies inside nor
    contains a counted box of its class with a higher score. `thresholds` is one value, or one for
    each class. Applying the thresholds afterwards gives the same result.
    """
    thresholds = np.asarray(thresholds)
    min_scores = thresholds[detections.labels] if thresholds.ndim else thresholds
    indices = np.flatnonzero(detections.scores.astype(float) >= min_scores)
    candidates = detections[indices]
    kept_indices = assign_to_kept_boxes(
        candidates.boxes,
        candidates.labels,
        priorities=candidates.scores,
        group_ids=indices,
        overlap_threshold=NESTED_OVERLAP_THRESHOLD,
    )
    return indices[np.unique(kept_indices)]


def merge_duplicate_features(features: Sequence[GeoJSONFeature]) -> list[GeoJSONFeature]:
    """Return one feature for each object that the `features` of overlapping images show.

    The largest is kept, since a smaller one may be truncated by the edge of its image. Its `image`
    becomes null, so that as a label it applies to every image that it intersects.
    """
    boxes = np.array([get_bounds(feature["geometry"]) for feature in features]).reshape(-1, 4)
    properties = [feature["properties"] for feature in features]
    _, labels = np.unique([row["class"] for row in properties], return_inverse=True)
    _, image_ids = np.unique([row["image"] for row in properties], return_inverse=True)
    kept_indices = assign_to_kept_boxes(
        boxes,
        labels,
        priorities=box_area(boxes),
        group_ids=image_ids,
        overlap_threshold=DUPLICATE_OVERLAP_THRESHOLD,
    )
    merged_features = []
    for index, image_count in zip(*np.unique(kept_indices, return_counts=True), strict=True):
        feature = features[index]
        if image_count > 1:
            feature = feature | {"properties": properties[index] | {"image": None}}
        merged_features.append(feature)
    return merged_features


def get_bounds(geometry: dict[str, Any]) -> tuple[float, float, float, float]:
    """Return west, south, east and north. A geometry split at the antimeridian has east > 180."""
    if geometry["type"] == "Polygon":
        [points] = geometry["coordinates"]
    else:
        points = [(x % 360, y) for [ring] in geometry["coordinates"] for x, y in ring]
    longitudes, latitudes = zip(*points, strict=True)
    return min(longitudes), min(latitudes), max(longitudes), max(latitudes)


def assign_to_kept_boxes(
    boxes: np.ndarray,
    labels: np.ndarray,
    priorities: np.ndarray,
    group_ids: np.ndarray,
    overlap_threshold: float,
) -> np.ndarray:
    """Apply greedy per-class NMS, with the intersection over the smaller area in place of IoU.

    `boxes` is (N, 4), and the other arrays are (N,). A kept box suppresses no box of its own
    group, and only its best match in each other group. Returns (N,) indices: a kept box's own,
    or that of the box that suppressed it.
    """
    areas = box_area(boxes)
    kept_indices = np.full(len(boxes), -1)
    for label in np.unique(labels):
        indices = np.flatnonzero(labels == label)
        # A scene can have 100,000 boxes, so compare each only with those in its range of x.
        sorted_indices = indices[np.argsort(boxes[indices, 0])]
        left_edges = boxes[sorted_indices, 0]
        max_width = (boxes[indices, 2] - boxes[indices, 0]).max()
        for index in indices[np.argsort(-priorities[indices], kind="stable")]:
            if kept_indices[index] >= 0:
                continue
            kept_indices[index] = index
            box = boxes[index]
            start, stop = np.searchsorted(left_edges, (box[0] - max_width, box[2]))
            others = sorted_indices[start:stop]
            others = others[(boxes[others, 1] < box[3]) & (boxes[others, 3] > box[1])]
            others = others[(kept_indices[others] < 0) & (group_ids[others] != group_ids[index])]
            if len(others) == 0:
                continue
            intersections = box_intersection(box[None], boxes[others])[0]
            is_match = intersections > overlap_threshold * np.minimum(areas[others], areas[index])
            matches = others[is_match][np.argsort(-intersections[is_match], kind="stable")]
            _, first_of_each_group = np.unique(group_ids[matches], return_index=True)
            kept_indices[matches[first_of_each_group]] = index
    return kept_indices
