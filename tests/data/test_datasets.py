"""Loading custom datasets for a run: class names, --class-map and training samples."""

from pathlib import Path

import pytest

import data
from helpers import CPU, make_tiny_settings, read_test_dataset, write_dataset
from mgdat_kit.data.class_names import (
    PAPER_CLASSES,
    check_class_map,
    find_similar_class,
    map_class_names,
)
from mgdat_kit.data.statistics import report_dataset
from mgdat_kit.utils.errors import InputError


def test_rejects_band_0_even_without_rasters(tmp_path, capsys):
    with pytest.raises(SystemExit):
        data.main([str(write_dataset(tmp_path)), "--bands", "0", "1", "2"])
    assert "argument --bands" in capsys.readouterr().err


def test_class_names_match_across_spellings_and_class_map():
    names = ["Oil_Tank", "solar panel", "Solar-Panel", "Wind Turbine"]
    classes = map_class_names(names, {"oiltank": "storage tank"}, known_classes=["windturbine"])
    assert list(classes.values()) == ["storage-tank", "solar panel", "solar panel", "windturbine"]


def test_target_without_shared_class_error_shows_class_map(tmp_path):
    dataset = read_test_dataset(write_dataset(tmp_path))
    with pytest.raises(InputError, match="--class-map storage-tank=CLASS airplane=CLASS"):
        report_dataset(dataset, ["ship"], "target")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("plane", "airplane"),
        ("Small Vehicle", "vehicle"),
        ("ships", "ship"),
        ("tenis court", "tennis-court"),
        ("soccer-ball-field", None),
        ("airport", None),
    ],
)
def test_find_similar_class(name, expected):
    assert find_similar_class(name, PAPER_CLASSES) == expected


def test_dropped_class_with_similar_name_gets_class_map_suggestion(tmp_path, capsys):
    dataset = read_test_dataset(write_dataset(tmp_path))
    report_dataset(dataset, ["storage-tank", "plane"], "target")
    assert "--class-map airplane=plane" in capsys.readouterr().err
    with pytest.raises(InputError, match="--class-map storage-tank=CLASS airplane=plane"):
        report_dataset(dataset, ["plane"], "target")


def test_rejects_unknown_class_map_key_unless_inherited(run_settings):
    class_map = {"Airplane": "jet", "arcraft": "jet"}
    settings = make_tiny_settings(run_settings | {"class_map": class_map})
    with pytest.raises(InputError, match=r"no class is called arcraft.*airplane, storage-tank"):
        data.load_task(settings)
    with pytest.raises(InputError, match="no class is called arcraft"):
        data.main([run_settings["source"], "--class-map", "arcraft=jet"])

    task = data.load_task(settings, inherited_class_map_keys=["arcraft"])
    assert task.classes == ["storage-tank", "jet"]


def test_rejects_class_map_value_that_is_no_model_class():
    with pytest.raises(InputError, match="jat is not among the classes: jet"):
        check_class_map({"airplane": "jat"}, ["airplane"], ["jet"])


def test_unlabelled_source_images_are_not_trained_on(run_settings):
    write_dataset(Path(run_settings["source"], "more"), "bare", 9)
    task = data.load_task(make_tiny_settings(run_settings))
    assert len(task.labelled_samples[0]) == 6


def test_training_image_counts_exclude_corrupt_and_deleted_images(run_settings, capsys):
    Path(run_settings["source"], "images/scene0.png").write_bytes(b"corrupt")
    settings = make_tiny_settings(run_settings | {"workers": 0, "iterations": 12})
    task = data.load_task(settings)
    assert task.count_training_images() == {"labelled": 5, "unlabelled": 6, "unreadable": 1}

    Path(run_settings["target"], "images/scene1.png").unlink()
    capsys.readouterr()
    list(data.iterate_batches(settings, task, range(1, 13), CPU))
    assert task.count_training_images() == {"labelled": 5, "unlabelled": 5, "unreadable": 2}
    assert capsys.readouterr().err.count("continues without this image") == 2
