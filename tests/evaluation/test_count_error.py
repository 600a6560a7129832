import json

import numpy as np
import pytest

import evaluate
from mgdat_kit.evaluation.count_error import read_class_thresholds
from mgdat_kit.structures import Detections, Sample
from mgdat_kit.utils.errors import InputError


def make_boxes(count):
    return np.array(
        [(20 * index, 0, 20 * index + 10, 10) for index in range(count)], float
    ).reshape(-1, 4)


def make_image(gt_count, scores):
    """Return detections and a sample, in which the first `gt_count` detections are correct."""
    sample = Sample("image", None).with_objects(
        [("ship", box, False) for box in make_boxes(gt_count)]
    )
    detections = Detections(make_boxes(len(scores)), np.zeros(len(scores), int), np.array(scores))
    return detections, sample


def count_ships(images, thresholds=None):
    detections_per_image, samples = zip(*images, strict=True)
    results = evaluate.score(detections_per_image, samples, ["ship"], thresholds=thresholds)
    return results["by_class"]["ship"]


def test_best_threshold_minimizes_sum_of_per_image_errors():
    """From no detection to all six, the errors are 4, 3, 2, 3, 2, 1 and 2."""
    ship = count_ships([make_image(1, [0.9, 0.7, 0.2]), make_image(3, [0.8, 0.6, 0.4])])
    assert ship["best_threshold"] == ship["count_threshold"] == pytest.approx(0.3)
    assert (ship["count"], ship["count_error"]) == (5, 25)


def test_errors_of_different_images_do_not_cancel():
    ship = count_ships([make_image(1, [0.9, 0.8]), make_image(1, [])], {"ship": 0.8})
    assert (ship["count"], ship["count_error"]) == (2, 100)
    assert (ship["count_threshold"], ship["best_threshold"]) == pytest.approx((0.8, 0.85))


def test_best_threshold_does_not_separate_equal_scores():
    ship = count_ships([make_image(2, [0.9, 0.5, 0.5, 0.5, 0.5])])
    assert (ship["best_threshold"], ship["count"]) == (pytest.approx(0.7), 1)


def test_class_without_useful_threshold_is_counted_at_default():
    ship = count_ships([make_image(0, [0.6, 0.4]), make_image(2, [])])
    assert (ship["best_threshold"], ship["count_threshold"]) == (None, 0.5)
    assert (ship["count"], ship["count_error"]) == (1, 150)


def test_counts_nested_boxes_once_and_skips_difficult_objects():
    detections, sample = make_image(2, [0.9, 0.8, 0.7])
    detections.boxes[2] = (1, 1, 5, 5)  # Inside the first detection.
    sample.difficult[1] = True
    ship = count_ships([(detections, sample)], {"ship": 0.1})
    assert (ship["count"], ship["count_error"]) == (1, 0)


def test_count_error_equals_direct_computation():
    rng = np.random.default_rng(0)
    images = [make_image(rng.integers(6), rng.random(rng.integers(9)).round(1)) for _ in range(20)]

    def compute_error(threshold):
        counts = np.array([(detections.scores >= threshold).sum() for detections, _ in images])
        gt_counts = np.array([len(sample.classes) for _, sample in images])
        return 100 * abs(counts - gt_counts).sum() / gt_counts.sum()

    expected_errors = {tenth / 10: compute_error(tenth / 10) for tenth in range(11)}
    for threshold, expected_error in expected_errors.items():
        assert count_ships(images, {"ship": threshold})["count_error"] == pytest.approx(
            expected_error
        )
    ship = count_ships(images)
    assert ship["count_error"] == pytest.approx(min(expected_errors.values()))
    assert ship["count_error"] == pytest.approx(compute_error(ship["best_threshold"]))


def test_reads_thresholds_by_normalized_class_name(tmp_path):
    thresholds = {"Storage Tank": 0.7, "ship": None, "bridge": 0.2}
    by_class = {name: {"best_threshold": threshold} for name, threshold in thresholds.items()}
    (path := tmp_path / "results.json").write_text(json.dumps({"by_class": by_class}))
    assert read_class_thresholds(path, ["ship", "storage-tank"]) == {"storage-tank": 0.7}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"mAP": None}, "is not the output of evaluate.py --json"),
        ({"by_class": {"ship": {"best_threshold": 70}}}, "must be from 0 to 1, not 70"),
        ({"by_class": {"bridge": {"best_threshold": 0.7}}}, "no threshold for any of the classes"),
    ],
)
def test_rejects_invalid_thresholds_file(tmp_path, content, message):
    (path := tmp_path / "results.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match=message):
        read_class_thresholds(path, ["ship"])
