"""A finished run's results."""

import json
from collections import Counter
from pathlib import Path
from unittest.mock import MagicMock

import pytest
from PIL import Image

import data
import evaluate
import train
from helpers import CLASS_NAMES, format_flags, make_tiny_settings, run_training, write_dataset
from mgdat_kit import Detector
from mgdat_kit.checkpoint import load_trained_model
from mgdat_kit.training import plots, summary


@pytest.fixture
def run_settings(run_settings, monkeypatch):
    """With a score threshold that a few steps reach, and a fast-moving teacher."""
    monkeypatch.setattr(summary, "DEFAULT_SCORE_THRESHOLD", 0.15)
    return run_settings | {"ema": 0.5, "lr": 0.01}


def read_results(run_settings):
    return json.loads(Path(run_settings["out"], "results.json").read_text())


def count_visualizations(run_settings):
    return Counter(
        path.stem.rsplit("-", 1)[0] for path in Path(run_settings["out"]).glob("pictures/*.jpg")
    )


def test_counts_and_aps_are_those_of_the_two_saved_models(run_settings, tmp_path, monkeypatch):
    monkeypatch.setattr(summary, "save_plots", plots.save_plots)
    run_training(run_settings)
    results, target = read_results(run_settings), data.load(run_settings["target"], tmp_path)
    for title, file_name, evaluation in [
        ("before", "burn-up.pt", results["before"]),
        ("after", "model.pt", results),
    ]:
        detector = Detector(tmp_path / "run" / file_name)
        counter = Detector(tmp_path / "run" / file_name, threshold=0.15)
        labels = [label for sample in target.samples for label in counter(sample.image).labels]
        names = [counter.classes[label] for label in labels]
        assert results["counts"][title] == {name: names.count(name) for name in CLASS_NAMES}
        assert evaluation["AP"] == pytest.approx(evaluate.evaluate_model(detector, target)["AP"])
    assert results["counts"]["before"] != results["counts"]["after"]
    for title in ("before", "after"):
        assert set(results["domain_probe"][title]) == {"f1", "f2", "f_img", "instance"}
    assert "step 3" in results["before"]["model"] and "step 6" in results["model"]
    assert count_visualizations(run_settings) == {
        "detections": 6,
        "before-after": 6,
        "pseudo-labels": 1,
    }
    assert (tmp_path / "run/pictures/domain-features.png").exists()
    with (
        Image.open(tmp_path / "run/pictures/before-after-000001.jpg") as comparison,
        Image.open(tmp_path / "run/pictures/detections-000001.jpg") as single,
    ):
        assert comparison.width >= 2 * single.width


@pytest.mark.parametrize(("changes", "model_count"), [({}, 2), ({"method": "source-only"}, 1)])
def test_each_model_runs_once_per_image(run_settings, monkeypatch, changes, model_count):
    monkeypatch.setattr(summary, "probe_domains", lambda *arguments: MagicMock(accuracies={}))
    monkeypatch.setattr(summary, "save_plots", MagicMock())
    call_counts, start_job = Counter(), Detector.start_job

    def count_and_start(self, sample):
        call_counts[sample.name] += 1
        return start_job(self, sample)

    monkeypatch.setattr(Detector, "start_job", count_and_start)
    run_training(run_settings, **changes)
    assert call_counts == {f"scene{number}": model_count for number in range(6)}


def test_a_large_target_is_subsampled_for_counts(run_settings, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(summary, "MAX_COUNTED_AREA", 3.7)  # an image is 80 / 64 = 1.25 of a square
    unlabelled_target = write_dataset(tmp_path / "bare", "bare", count=9)
    train.main([*format_flags(run_settings | {"target": unlabelled_target}), "--threshold=0.1"])
    results, stdout = read_results(run_settings), capsys.readouterr().out
    assert results["counted"]["names"] == ["scene1", "scene4", "scene7"]
    assert results["mAP"] is None and results["before"] is None
    assert (results["accounts"]["unlabelled"], results["source_accounts"][0]["labelled"]) == (9, 5)
    assert "3 (evenly spaced) of the 9 target images" in stdout and "not accuracy" in stdout
    [row] = [line.split() for line in stdout.splitlines() if line.startswith("airplane")]
    assert row[1:] == [str(results["counts"][title]["airplane"]) for title in ("before", "after")]
    assert "not evaluated" in stdout and "mAP" not in stdout


def test_a_run_without_a_burn_up_model_finishes(run_settings, tmp_path):
    run_training(run_settings, stop_step=4)
    (tmp_path / "run/burn-up.pt").unlink()
    results = train.train(make_tiny_settings(run_settings), resume=True)
    assert results["counts"]["before"] is None and set(results["counts"]["after"]) == set(
        CLASS_NAMES
    )
    assert (
        "before-after" not in count_visualizations(run_settings)
        and count_visualizations(run_settings)["detections"] == 6
    )
    assert "before" not in summary.format_run_summary(results, "run").lower()
    assert load_trained_model(tmp_path / "run").title == results["model"]


@pytest.mark.parametrize(
    ("map_after", "expected"),
    [
        (31.5, "mAP 30.00 before, and 31.50 after."),
        (29.999, "mAP 30.00 before, and 30.00 after."),
        (19.9, "mAP fell from 30.00 to 19.90: on this test split, burn-up.pt is the better model."),
    ],
)
def test_a_lower_map_is_reported_with_the_better_model(map_after, expected):
    assert summary.format_map_change(30, map_after, ".") == expected
