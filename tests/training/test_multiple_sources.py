"""Several source datasets in one run."""

import json
from pathlib import Path

import pytest
from PIL import Image

import data
from helpers import CPU, assert_same_state, make_tiny_settings, run_training, write_dataset
from mgdat_kit.utils.errors import InputError


@pytest.fixture
def run_settings(run_settings, tmp_path):
    """Sources of twelve YOLO images, and of one VOC image with the additional class "vehicle"."""
    large_source = write_dataset(tmp_path / "large", count=12)
    small_source = write_dataset(tmp_path / "small", "voc", count=2, seed=3)
    for path in small_source.glob("*/scene1.*"):
        path.unlink()
    label_path = small_source / "Annotations/scene0.xml"
    label_path.write_text(label_path.read_text().replace("airplane", "vehicle"))
    return run_settings | {"source": [str(large_source), str(small_source)]}


def load_source_crops(run_settings, step_count):
    """Return the class names and the box heights of each source crop."""
    overrides = {"method": "source-only", "iterations": step_count, "workers": 0}
    settings = make_tiny_settings(run_settings | overrides)
    task = data.load_task(settings)
    crops = []
    for _, source, _ in data.iterate_batches(settings, task, range(1, step_count + 1), CPU):
        for boxes, labels in zip(*source.truth, strict=True):
            class_names = [task.classes[label] for label in labels[labels >= 0]]
            crops.append((class_names, (boxes[:, 3] - boxes[:, 1])[labels >= 0].tolist()))
    return crops


def test_run_has_classes_and_images_of_all_sources(run_settings):
    checkpoint = run_training(run_settings, stop_step=1)
    assert checkpoint["classes"] == ["storage-tank", "airplane", "vehicle"]
    splits = json.loads(Path(run_settings["out"], "splits.json").read_text())
    assert [len(splits[name]["train"]) for name in ("source", "source 2", "target")] == [12, 1, 6]
    task = data.load_task(make_tiny_settings(run_settings))
    assert task.count_training_images() == {"labelled": 13, "unlabelled": 6}


def test_small_source_is_drawn_half_as_often_as_large_source(run_settings):
    overrides = {"crop": 64, "source_scale": [0.8, 0.8]}
    crops = load_source_crops(run_settings | overrides, step_count=9)  # one epoch
    assert len(crops) == 18
    assert sum("vehicle" in class_names for class_names, _ in crops) == 6


def test_each_source_has_its_own_scale(run_settings):
    overrides = {"source_scale": [0.75, 0.5], "zoom": (1, 1), "rotate90": False}
    crops = load_source_crops(run_settings | overrides, step_count=9)
    for class_name, expected_height in (("airplane", 24 * 0.75), ("vehicle", 24 * 0.5)):
        heights = [height for names, heights in crops if class_name in names for height in heights]
        assert heights
        assert heights == pytest.approx([expected_height] * len(heights))
    with pytest.raises(InputError, match="for each of the 2 sources"):
        make_tiny_settings(run_settings | {"source_scale": [0.5]})


def test_resume_is_bit_identical_and_rejects_changed_source(run_settings, tmp_path):
    run_training(run_settings, stop_step=4)
    resumed_checkpoint = run_training(run_settings, resume=True, stop_step=5)
    uninterrupted_checkpoint = run_training(
        run_settings, stop_step=5, out=str(tmp_path / "uninterrupted")
    )
    assert_same_state(resumed_checkpoint, uninterrupted_checkpoint)

    Image.new("RGB", (80, 64)).save(tmp_path / "small/JPEGImages/scene0.png")
    with pytest.raises(InputError, match="labelled images"):
        run_training(run_settings, resume=True)


def test_error_names_source_without_labels(run_settings, tmp_path):
    unlabelled_source = write_dataset(tmp_path / "unlabelled", "bare")
    with pytest.raises(InputError, match="unlabelled has no labels"):
        run_training(run_settings, source=[*run_settings["source"], str(unlabelled_source)])
