"""Matching of label files to images, assignment of splits, and reporting of unused files."""

import errno
import json
import os

import pytest

from helpers import (
    SHIP_BOX,
    SHIP_XML,
    SHIP_YOLO,
    get_sample_names,
    get_split_names,
    make_coco_json,
    make_yolo_files,
    read_test_dataset,
    write_files,
)
from mgdat_kit.utils.errors import InputError


def count_boxes_by_image(dataset, root):
    samples = [sample for sample in dataset.samples if sample.image]
    return {sample.image.relative_to(root).as_posix(): len(sample.classes) for sample in samples}


def get_rounded_boxes(dataset):
    return [sample.boxes.round(6).tolist() for sample in dataset.samples]


def test_formats_can_be_mixed(tmp_path):
    other_labels = {"voc/d.xml": SHIP_XML, "e.json": make_coco_json("e.jpg")}
    write_files(tmp_path, make_yolo_files(*"abc"), "images/d.jpg", "images/e.jpg", other_labels)
    assert get_rounded_boxes(read_test_dataset(tmp_path)) == [[SHIP_BOX]] * 5


def test_equal_labels_in_two_formats_give_one_sample(tmp_path):
    difficult_xml = SHIP_XML.replace("<bndbox>", "<difficult>1</difficult><bndbox>")
    write_files(tmp_path, make_yolo_files("a"), {"Annotations/a.xml": difficult_xml})
    [sample] = read_test_dataset(tmp_path).samples
    assert sample.difficult.tolist() == [True]
    (tmp_path / "images/a.jpg").rename(tmp_path / "images/b.jpg")
    assert read_test_dataset(tmp_path).file_summary["missing"] == 1


def test_conflicting_labels_are_rejected(tmp_path):
    labels = {"Annotations/a.xml": SHIP_XML, "labels/a.txt": "0 .2 .2 .1 .1"}
    write_files(tmp_path, make_yolo_files("a") | labels)
    with pytest.raises(InputError, match=r"a\.xml and .*a\.txt: keep one"):
        read_test_dataset(tmp_path)


def test_label_file_of_a_missing_image_matches_no_other_image(tmp_path):
    orphans = {"labels/north/1.txt": SHIP_YOLO, "labels/north/a%20b.txt": SHIP_YOLO}
    write_files(tmp_path, make_yolo_files("north/2"), "images/south/1.jpg", "images/north/a b.jpg")
    dataset = read_test_dataset(write_files(tmp_path, orphans))
    expected = {"images/north/2.jpg": 1, "images/south/1.jpg": 0, "images/north/a b.jpg": 0}
    assert count_boxes_by_image(dataset, tmp_path) == expected
    assert all(file in " ".join(dataset.problems) for file in orphans)


@pytest.mark.parametrize("prefix", ["", "images/", "C:\\old\\images\\", "/mnt/x/"])
def test_coco_file_names_are_resolved_with_their_directory(tmp_path, prefix):
    coco_json = make_coco_json(f"{prefix}north/1.jpg", f"{prefix}north/2.jpg")
    expected = {"images/north/1.jpg": 1, "images/south/1.jpg": 0, "images/south/2.jpg": 0}
    write_files(tmp_path, *expected, {"annotations/all.json": coco_json})
    dataset = read_test_dataset(tmp_path)
    assert count_boxes_by_image(dataset, tmp_path) == expected
    assert dataset.file_summary["missing"] == 1


def test_coco_file_outside_the_image_directory(tmp_path):
    write_files(tmp_path, "photos/a.jpg", {"export/a.json": make_coco_json("../photos/a.jpg")})
    [sample] = read_test_dataset(tmp_path / "export/a.json").samples
    assert sample.image == tmp_path / "photos/a.jpg"


def test_label_file_outside_the_parallel_directory_is_reported_as_unused(tmp_path):
    write_files(tmp_path, make_yolo_files("a"), {"predict/labels/a.txt": "0 .2 .2 .1 .1 .9"})
    dataset = read_test_dataset(tmp_path)
    assert get_rounded_boxes(dataset) == [[SHIP_BOX]]
    assert dataset.file_summary["unused_files"] == [str(tmp_path / "predict/labels/a.txt")]


def test_masks_are_not_input_images(tmp_path):
    write_files(tmp_path, "JPEGImages/a.jpg", "SegmentationClass/a.png")
    dataset = read_test_dataset(write_files(tmp_path, {"Annotations/a.xml": SHIP_XML}))
    assert count_boxes_by_image(dataset, tmp_path) == {"JPEGImages/a.jpg": 1}


@pytest.mark.parametrize("relative_path", ["yolo", "coco", "coco/annotations/all.json"])
def test_images_in_a_parallel_label_directory_are_masks(tmp_path, relative_path):
    masks = "labels/a.png", "labels/b.png"  # The image of b is missing.
    yolo_labels = {"labels/a.txt": SHIP_YOLO, "labels/b.txt": SHIP_YOLO, "classes.txt": "ship"}
    coco_labels = {"annotations/all.json": make_coco_json("a.png", "b.png")}
    write_files(tmp_path / "yolo", "images/a.png", *masks, yolo_labels)
    write_files(tmp_path / "coco", "images/a.png", *masks, coco_labels)
    first, second = read_test_dataset(tmp_path / relative_path).samples
    assert (first.image.parent.name, first.classes, second.state) == ("images", ["ship"], "missing")


def test_images_in_a_label_directory_without_namesakes_are_inputs(tmp_path):
    write_files(tmp_path, "images/a.jpg", "labels/b.jpg", {"labels/b.xml": SHIP_XML})
    expected = {"images/a.jpg": 0, "labels/b.jpg": 1}
    assert count_boxes_by_image(read_test_dataset(tmp_path), tmp_path) == expected


def test_directory_that_cannot_be_opened_is_reported(tmp_path, monkeypatch):
    write_files(tmp_path, make_yolo_files("a", "private/b"))
    write_files(tmp_path, {"data.yaml": "train: images\nnames: [ship]"})
    scandir = os.scandir

    def scandir_without_permission(path):  # chmod has no effect on root.
        if str(path).endswith("labels/private"):
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", scandir_without_permission)
    dataset = read_test_dataset(tmp_path)
    [problem] = dataset.problems
    assert str(tmp_path / "labels/private") in problem
    assert [sample.state for sample in dataset.samples] == ["labelled", "unlabelled"]


@pytest.mark.parametrize(
    ("directories", "is_split"),
    [
        (("a", "val2017"), True),
        (("a", "JPEGImages-test"), True),
        (("Drone-DET-train", "Drone-DET-val"), True),
        (("train", "test/site_1"), True),
        (("a", "Test_Valley"), False),
        (("train", "Val d'Isère"), False),
        (("Nevada test site", "test range"), False),
    ],
)
def test_directory_names_that_denote_a_split(tmp_path, directories, is_split):
    write_files(tmp_path, make_yolo_files(f"{directories[0]}/x", f"{directories[1]}/y"))
    expected = ("x", "y") if is_split else ("x y", "x y")
    assert get_split_names(read_test_dataset(tmp_path)) == expected


@pytest.mark.parametrize("directory", ["", "trainval/", "train/"])
@pytest.mark.parametrize("declares_directory", [True, False])
def test_coco_file_names_give_splits_within_one_directory(tmp_path, directory, declares_directory):
    prefix = directory if declares_directory else ""
    labels = {
        "annotations/train.json": make_coco_json(f"{prefix}a.jpg"),
        "annotations/val.json": make_coco_json(f"{prefix}b.jpg"),
        "annotations/all.json": make_coco_json(f"{prefix}a.jpg", f"{prefix}b.jpg"),
    }
    write_files(tmp_path, f"{directory}a.jpg", f"{directory}b.jpg", labels)
    assert get_split_names(read_test_dataset(tmp_path)) == ("a", "b")


def test_target_with_labels_for_the_test_split_only(tmp_path):
    write_files(tmp_path, "train/u.jpg", "train/v.jpg", "test/s.jpg", "test/t.jpg")
    write_files(tmp_path, {"test/_annotations.coco.json": make_coco_json("s.jpg")})
    dataset = read_test_dataset(tmp_path)
    assert get_split_names(dataset) == ("u v", "s")
    assert not dataset.get_supervised_samples()


def test_unlabelled_test_split_is_neither_evaluated_nor_trained_on(tmp_path):
    write_files(tmp_path, make_yolo_files("train/a", "val/c"), "images/test/d.jpg")
    assert get_split_names(read_test_dataset(tmp_path)) == ("a", "c")


def test_unsplit_dataset_evaluates_on_labelled_images_and_adapts_to_the_rest(tmp_path):
    write_files(tmp_path, make_yolo_files(*"ab"), *(f"images/{name}.jpg" for name in "uvw"))
    dataset = read_test_dataset(tmp_path)
    assert get_split_names(dataset) == ("u v w", "a b")
    assert get_sample_names(dataset.get_supervised_samples()) == "a b"
    assert get_sample_names(dataset.get_evaluation_samples("all")) == "a b"


def test_image_without_a_label_file_is_unlabelled_however_many_have_one(tmp_path):
    write_files(tmp_path, make_yolo_files(*"abcd"), "images/e.jpg", "images/f.jpg")
    dataset = read_test_dataset(write_files(tmp_path, {"labels/e.txt": ""}))
    assert [sample.state for sample in dataset.samples[4:]] == ["background", "unlabelled"]


@pytest.mark.parametrize("relative_path", ["", "data.yaml"])
def test_data_yaml_split_with_labels_declares_background_images(tmp_path, relative_path):
    files = {
        "data.yaml": "train: images/x\nval: images/y\nnames: [ship]",
        "labels/x/d.json": '{"imagePath": "d.jpg", "shapes": []}',
    }
    images = (f"images/{name}.jpg" for name in ("x/b", "x/c", "x/d", "y/e"))
    write_files(tmp_path, make_yolo_files("x/a"), *images, files)
    states = [sample.state for sample in read_test_dataset(tmp_path / relative_path).samples]
    assert states == ["labelled", "background", "background", "unlabelled", "unlabelled"]


def test_single_unlabelled_image_is_not_the_whole_training_split(tmp_path):
    write_files(tmp_path, make_yolo_files(*"ab"), "preview.jpg")
    assert get_split_names(read_test_dataset(tmp_path)) == ("a b preview", "a b")


@pytest.mark.parametrize("label_format", ["yolo", "voc", "coco", "dota"])
def test_corrupt_and_missing_images_remain_evaluation_samples(tmp_path, label_format):
    labels = {
        "yolo": {f"labels/test/{name}.txt": SHIP_YOLO for name in "abc"},
        "voc": {f"labels/test/{name}.xml": SHIP_XML for name in "abc"},
        "coco": {"test.json": make_coco_json("a.jpg", "b.jpg", "c.jpg")},
        "dota": {f"labelTxt/test/{name}.txt": "7 7 13 7 13 13 7 13 ship 0" for name in "abc"},
    }
    write_files(tmp_path, make_yolo_files("train/c"), labels[label_format])
    write_files(tmp_path, "images/test/a.jpg", {"images/test/b.jpg": "corrupt"})
    dataset = read_test_dataset(tmp_path)
    states = [(sample.state, sample.classes) for sample in dataset.get_evaluation_samples("test")]
    assert states == [(state, ["ship"]) for state in ("labelled", "unreadable", "missing")]
    counts = {"labelled": 2, "background": 0, "unlabelled": 0, "unreadable": 1, "missing": 1}
    assert json.loads(json.dumps(dataset.file_summary)) == counts | {"unused_files": []}
