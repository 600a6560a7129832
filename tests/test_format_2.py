"""A run directory in format 2 still opens, detects and resumes as in release 0027942."""

import json

import numpy as np
import pytest

import format_2
import train
from helpers import ROOT, read_metrics
from mgdat_kit import Detector

PINNED = json.loads((ROOT / "tests/format_2.json").read_text())


def assert_contains(actual, expected):
    """Compare JSON values, floats approximately. Later releases may add keys to `actual`."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-3, abs=1e-5)
    else:
        assert actual == expected


@pytest.mark.parametrize("recipe", PINNED)
def test_detections_match_the_release(recipe, tmp_path):
    run_directory = format_2.write_run_directory(PINNED[recipe], tmp_path)
    for file_name, expected in PINNED[recipe]["detections"].items():
        detections = Detector(run_directory / file_name)(tmp_path / "target/0.bmp")
        rows = np.column_stack([detections.boxes, detections.labels, detections.scores])
        np.testing.assert_allclose(rows, expected, atol=0.01)


@pytest.mark.parametrize("recipe", PINNED)
def test_resumed_run_matches_the_release(recipe, tmp_path):
    pinned = PINNED[recipe]
    run_directory = format_2.write_run_directory(pinned, tmp_path)
    stored_metrics = read_metrics(run_directory)
    stored_files = {
        name: json.loads((run_directory / name).read_text())
        for name in ("settings.json", "splits.json")
    }
    # A resumed run reads data_root from the environment. The others have been renamed.
    for name in ("data_root", "aim", "turns", "sensors", "erasures", "closer_look"):
        del stored_files["settings.json"][name]

    train.main([*format_2.build_arguments(pinned, tmp_path), "--resume"])

    # One logit near 0 can change an accuracy between CPUs, so accuracies are not compared.
    resumed_metrics = [
        {name: value for name, value in row.items() if not name.startswith("accuracy")}
        for row in pinned["resumed_metrics"]
    ]
    assert_contains(read_metrics(run_directory), stored_metrics + resumed_metrics)
    results = {key: value for key, value in pinned["results"].items() if key != "counts"}
    for name, expected in (stored_files | {"results.json": results}).items():
        assert_contains(json.loads((run_directory / name).read_text()), expected)
    # The release counted nested boxes too, so compare its counts with all confident detections.
    for stage, file_name in (("before", "burn-up.pt"), ("after", "model.pt")):
        detector = Detector(run_directory / file_name)
        rows = [
            row for path in tmp_path.glob("target/*.bmp") for row in detector(path).iterate_rows()
        ]
        names = [detector.classes[label] for _, label, score in rows if score >= 0.5]
        assert {name: names.count(name) for name in detector.classes} == pinned["results"][
            "counts"
        ][stage]
    model_bytes = (run_directory / "model.pt").read_bytes()
    assert b"0:15414" not in model_bytes  # an image's name and size, as format 2 stored them
    assert tmp_path.name.encode() not in model_bytes
