import numpy as np
from pytest import approx

import evaluate
from mgdat_kit.evaluation.error_analysis import find_best_overlaps
from mgdat_kit.structures import Detections, Sample

CLASS_NAMES = ["ship", "harbor", "bridge"]


def make_square(index, side=10):
    """Return a box that is disjoint from those with another `index`, for `side` <= 200."""
    return (200 * index, 0, 200 * index + side, side)


def evaluate_image(gt_objects, detection_rows):
    """Evaluate (class, box, score) rows against (class, box) objects.

    An unreadable image with one difficult box comes first, so that box indices have an offset.
    """
    sample = Sample("image", None).with_objects([(name, box, False) for name, box in gt_objects])
    names, boxes, scores = zip(*detection_rows, strict=True)
    labels = np.array([CLASS_NAMES.index(name) for name in names])
    detections = Detections(np.array(boxes, float), labels, np.array(scores))
    first_sample = Sample("unreadable", None).with_objects([("ship", make_square(0, 500), True)])
    return evaluate.score([None, detections], [first_sample, sample], CLASS_NAMES)


def test_reports_metrics_and_confusions_at_best_f1_threshold():
    gt_objects = [("ship", make_square(index)) for index in range(3)] + [("harbor", make_square(3))]
    detection_rows = [
        ("ship", make_square(0), 0.9),  # F1 = 2 / 5
        ("bridge", make_square(2), 0.85),  # A class without ground truth.
        ("ship", make_square(3), 0.8),  # F1 = 2 / 6
        ("ship", make_square(1), 0.7),  # F1 = 4 / 7
        ("harbor", make_square(8), 0.4),  # F1 = 4 / 8
        ("bridge", make_square(9), 0.3),
    ]
    results = evaluate_image(gt_objects, detection_rows)
    assert results["best_threshold"] == 0.7
    assert (results["precision"], results["recall"]) == approx((200 / 3, 50))
    ship, harbor = results["by_class"].values()
    assert (ship["precision"], ship["recall"], harbor["recall"]) == approx((200 / 3, 200 / 3, 0))
    assert (ship["taken_for"], harbor["taken_for"]) == ({"bridge": 1}, {"ship": 1})
    assert results["false_detections"] == {"bridge": 1}
    assert results["curves"]["ship"] == {
        "recall": [33.333, 66.667],
        "precision": [100, 66.667],
        "score": [0.9, 0.7],
    }


def test_best_threshold_does_not_separate_equal_scores():
    """F1 would be 1 after the second detection, but is 4 / 7 after all with score 0.5."""
    gt_objects = [("ship", make_square(0)), ("ship", make_square(1))]
    detection_rows = [("ship", make_square(index), 0.5 if index else 0.9) for index in range(5)]
    assert evaluate_image(gt_objects, detection_rows)["best_threshold"] == 0.9


def test_ap_by_size_uses_ground_truth_size_for_true_positives():
    gt_objects = [("ship", make_square(index, side)) for index, side in enumerate([30, 30, 100])]
    detection_rows = [
        ("ship", make_square(5, 100), 0.9),  # A large false positive.
        ("ship", make_square(0, 34), 0.8),  # A medium box on a small object.
        ("ship", make_square(2, 100), 0.7),
    ]
    by_size = evaluate_image(gt_objects, detection_rows)["by_size"]
    map_by_size = {size: results["mAP"] for size, results in by_size.items()}
    assert map_by_size == {"small": 50, "medium": None, "large": 50}


def test_finds_best_overlaps_across_chunks():
    boxes = np.array([make_square(index) for index in range(1500)], float)
    iou, indices = find_best_overlaps(boxes[::-1], boxes)
    assert (iou == 1).all()
    assert indices.tolist() == list(range(1499, -1, -1))
