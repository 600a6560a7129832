import numpy as np
import pytest

from helpers import run_training
from mgdat_kit import Detector
from mgdat_kit.checkpoint import load_trained_model
from mgdat_kit.structures import Detections
from mgdat_kit.training import zoom_selection


@pytest.mark.parametrize(
    ("sides", "expected"),
    [([5, 38, 40], (1.0,)), ([5, 37, 400], (1.0, 2.2)), ([], (1.0, 2.2))],
)
def test_selects_one_scale_only_if_the_median_detection_is_large(sides, expected):
    """The limit is 56 / sqrt(2.2) = 37.8 px."""
    assert zoom_selection.select_zooms(np.array(sides)) == expected


@pytest.mark.parametrize(
    ("box_side", "overrides", "expected"),
    [(110, {}, (1.0,)), (66, {}, (1.0, 2.2)), (110, {"test_zoom": (1.0, 1.5)}, (1.0, 1.5))],
)
def test_plus_run_stores_its_selection_unless_the_flag_is_given(
    run_settings, monkeypatch, box_side, overrides, expected
):
    """At zoom 2.2, sides of 110 and 66 px are 50 and 30 px. The low score does not count."""
    boxes = np.array([[0, 0, box_side, box_side], [0, 0, 5, 5]], float)
    detections = Detections(boxes, np.zeros(2, int), np.array([0.9, 0.1]))
    monkeypatch.setattr(
        zoom_selection,
        "Predictor",
        lambda *_: lambda crops: ((key, detections) for key, _ in crops),
    )
    run_training(run_settings, recipe="plus", iterations=2, burn_up=1, **overrides)
    assert load_trained_model(run_settings["out"]).zooms == expected
    assert Detector(run_settings["out"] + "/model.pt").zooms == expected
