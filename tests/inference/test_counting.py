import numpy as np
import pytest

from mgdat_kit.inference.counting import find_counted_indices, merge_duplicate_features
from mgdat_kit.inference.export import make_polygon_geometry
from mgdat_kit.structures import Detections


def make_detections(*rows):
    """Each row is (x1, y1, x2, y2, label, score)."""
    table = np.array(rows, float).reshape(-1, 6)
    return Detections(table[:, :4], table[:, 4].astype(int), table[:, 5])


def make_feature(image_name, west, east, class_name="ship"):
    corners = np.array([[west, 1], [west, 0], [east, 0], [east, 1], [west, 1]], float)
    properties = {"class": class_name, "image": image_name}
    return {"geometry": make_polygon_geometry(corners), "properties": properties}


@pytest.mark.parametrize(
    ("second_row", "expected"),
    [
        ((20, 20, 30, 30, 0, 0.6), [0]),
        ((20, 20, 30, 30, 0, 0.95), [1]),
        ((20, 20, 30, 30, 1, 0.6), [0, 1]),
        ((91, 20, 101, 30, 0, 0.6), [0]),
        ((93, 20, 103, 30, 0, 0.6), [0, 1]),
    ],
    ids=["inside", "inside with higher score", "other class", "90% inside", "70% inside"],
)
def test_nested_boxes_count_once(second_row, expected):
    detections = make_detections((0, 0, 100, 100, 0, 0.9), second_row)
    assert find_counted_indices(detections).tolist() == expected


def test_suppressed_box_suppresses_no_other():
    left, both, right = (0, 0, 10, 10, 0, 0.9), (0, 0, 30, 10, 0, 0.8), (20, 0, 30, 10, 0, 0.7)
    assert find_counted_indices(make_detections(left, both, right)).tolist() == [0, 2]


def test_counted_indices_equal_those_of_an_exhaustive_search():
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 200, (300, 2))
    boxes = np.hstack([corners, corners + rng.uniform(3, 60, (300, 2))])
    labels, scores = rng.integers(2, size=300), rng.random(300)
    thresholds = np.array([0.2, 0.6])

    def is_nested(a, b):
        width = max(0, min(a[2], b[2]) - max(a[0], b[0]))
        height = max(0, min(a[3], b[3]) - max(a[1], b[1]))
        return any(width * height > 0.8 * (x2 - x1) * (y2 - y1) for x1, y1, x2, y2 in (a, b))

    kept = []
    for i in np.argsort(-scores):
        if not any(labels[i] == labels[j] and is_nested(boxes[i], boxes[j]) for j in kept):
            kept.append(i)
    expected = sorted(i for i in kept if scores[i] >= thresholds[labels[i]])
    assert 50 < len(expected) < (scores >= thresholds[labels]).sum()
    assert find_counted_indices(Detections(boxes, labels, scores), thresholds).tolist() == expected


def test_no_detections_give_no_indices():
    assert len(find_counted_indices(make_detections(), np.array([0.5]))) == 0
    assert merge_duplicate_features([]) == []


@pytest.mark.parametrize(
    ("rows", "expected_rows"),
    [
        ([("a", 0, 1), ("b", 0.1, 1.2)], [(None, 0.1, 1.2)]),
        ([("a", 0, 0.4), ("b", 0.4, 1), ("c", 0, 1)], [(None, 0, 1)]),
        ([("a", 0, 1), ("a", 1, 3), ("b", 0, 3)], [("a", 0, 1), (None, 0, 3)]),
        ([("a", 179.5, -179.5), ("b", 179.5, 179.9)], [(None, 179.5, -179.5)]),
    ],
    ids=["two images", "truncated", "one match per image", "antimeridian"],
)
def test_object_in_several_images_keeps_its_largest_feature(rows, expected_rows):
    merged_features = merge_duplicate_features([make_feature(*row) for row in rows])
    assert merged_features == [make_feature(*row) for row in expected_rows]


@pytest.mark.parametrize(
    "rows",
    [
        [("a", 0, 1), ("a", 0.1, 1.2)],
        [("a", 0, 1), ("b", 0.6, 1.6)],
        [("a", 0, 1), ("b", 0, 1, "harbor")],
        [("a", 179.5, -179.5), ("b", 0, 1)],
    ],
    ids=["one image", "40% overlap", "two classes", "antimeridian"],
)
def test_distinct_objects_are_not_merged(rows):
    features = [make_feature(*row) for row in rows]
    assert merge_duplicate_features(features) == features
