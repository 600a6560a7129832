"""A checkpoint in format 1 still opens, detects and resumes as in release c0eec8a."""

import numpy as np
import pytest

from format_1 import PINNED, write_pinned_run
from helpers import read_metrics, run_training
from mgdat_kit import Detector


@pytest.mark.parametrize("recipe", PINNED)
def test_detections_match_the_release(recipe, tmp_path):
    detections = Detector(write_pinned_run(recipe, tmp_path)["out"])(tmp_path / "target/0.bmp")
    rows = np.column_stack([detections.boxes, detections.labels, detections.scores])
    np.testing.assert_allclose(rows, PINNED[recipe]["detections"], atol=0.01)


def test_resumed_run_matches_the_release(tmp_path):
    assert run_training(write_pinned_run("paper", tmp_path), resume=True)["step"] == 6
    for actual, expected in zip(
        read_metrics(tmp_path / "out"), PINNED["paper"]["metrics"], strict=True
    ):
        losses = {
            name: value for name, value in expected.items() if not name.startswith("accuracy")
        }
        assert {name: actual[name] for name in losses} == pytest.approx(losses, rel=1e-3)


def test_plus_run_resumes_with_stored_settings_not_the_current_recipe(tmp_path):
    run_settings = write_pinned_run("plus", tmp_path)
    run_training(run_settings, resume=True, stop_step=5)
    settings = run_training(run_settings, resume=True)["settings"]
    assert (settings["stride"], settings["strong"], settings["test_zoom"]) == (16, False, (1.25,))
    assert [row["lr"] for row in read_metrics(run_settings["out"])] == [0.0002, 0.0002]
