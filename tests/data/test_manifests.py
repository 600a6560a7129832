"""data.yaml, class lists and split lists."""

import pytest

from helpers import (
    SHIP_XML,
    get_sample_names,
    get_split_names,
    make_yolo_files,
    read_test_dataset,
    write_files,
)
from mgdat_kit.utils.errors import InputError


@pytest.mark.parametrize("relative_path", ["", "data.yaml"])
@pytest.mark.parametrize(
    "entries",
    [
        "train: images/x\nval: images/test",
        "train: [images/x]\nval:\n  - images/test\ntest:  # none",
        "train: ../images/x\nval: ../images/test\ntest: ../test/images",
        "path: ../datasets/gone\ntrain: images/x\nval: images/test",
        "path: {root}\ntrain: images/x\nval: images/test\ntest: images/test",
        "path: images\ntrain: x\nval: test",
        "train: /content/set/images/x\nval: C:\\set\\images\\test",
        "train: one.txt\nval: lists/two.txt",
        "Validation: lists/two.txt\nTrain: one.txt\npath: .",
    ],
)
def test_data_yaml_declares_images_and_splits(tmp_path, entries, relative_path):
    write_files(tmp_path, make_yolo_files("x/a", "x/b", "test/c", "test/missing", "spare/d"))
    (tmp_path / "images/test/missing.jpg").unlink()
    lists = {
        "one.txt": "./images/x/a.jpg\r\n./images/x/b.jpg\r\n\r\n",
        "lists/two.txt": "/old/images/test/c.jpg\nimages/test/missing.jpg",
    }
    write_files(tmp_path, lists, {"data.yaml": entries.format(root=tmp_path) + "\nnames: [ship]"})
    dataset = read_test_dataset(tmp_path / relative_path)
    assert get_split_names(dataset) == ("a b", "c missing")
    assert get_sample_names(dataset.get_split("val")) == "c missing"


def test_data_yaml_outside_the_dataset_directory(tmp_path):
    write_files(tmp_path / "sets/ships", make_yolo_files("x/a", "y/b"))
    write_files(
        tmp_path, {"cfg/ships.yml": "path: ../sets/ships\ntrain: images/x\nval: images/y\nnc: 1"}
    )
    dataset = read_test_dataset(tmp_path / "cfg/ships.yml")
    assert get_split_names(dataset) == ("a", "b")
    assert dataset.samples[0].classes == ["class_0"]


@pytest.mark.parametrize("root", ["project/south", "project/datasets/south", "south"])
def test_data_yaml_path_takes_precedence_over_its_own_directory(tmp_path, root):
    write_files(tmp_path / root, make_yolo_files("x/a"))
    data_yaml = {"south.yaml": "path: south\ntrain: images/x\nval: images/y\nnames: [ship]"}
    write_files(tmp_path / "project", make_yolo_files("x/b", "y/c"), data_yaml)
    dataset = read_test_dataset(tmp_path / "project/south.yaml")
    assert get_sample_names(dataset.samples) == "a"
    assert "val: images/y does not exist" in dataset.problems[0]


@pytest.mark.parametrize("path_line", ["", "path: north\n"])
def test_entry_in_the_parent_directory(tmp_path, path_line):
    """Without `path`, ../ is Roboflow's spelling of ./; with it, ../ is the parent of `path`."""
    write_files(tmp_path, "images/a.jpg", "ships/images/b.jpg", "ships/north/images/c.jpg")
    write_files(tmp_path, {"ships/data.yaml": f"{path_line}train: ../images\nnc: 1"})
    assert get_sample_names(read_test_dataset(tmp_path / "ships/data.yaml").samples) == "b"


def test_stale_data_yaml_path_is_reported(tmp_path):
    data_yaml = {"data.yaml": "path: moved/ships\ntrain: images\nnames: [ship]"}
    [problem] = read_test_dataset(write_files(tmp_path, make_yolo_files("a"), data_yaml)).problems
    assert f"path: moved/ships does not exist, so {tmp_path} is used" in problem


def test_identical_train_and_val_entries_give_an_unsplit_dataset(tmp_path):
    write_files(
        tmp_path,
        make_yolo_files(*"ab"),
        "preview.jpg",
        {"data.yaml": "train: images\nval: images\nnc: 1"},
    )
    dataset = read_test_dataset(tmp_path)
    assert get_split_names(dataset) == ("a b", "a b")
    assert "preview.jpg" in dataset.problems[0]


def test_data_yaml_overrides_a_class_list(tmp_path):
    manifests = {
        "labels/classes.txt": "bridge\nship",
        "data.yaml": "train: images\nnames: [no, bridge]",
    }
    [sample] = read_test_dataset(write_files(tmp_path, make_yolo_files("a"), manifests)).samples
    assert sample.classes == ["no"]


def test_each_subdirectory_uses_its_own_class_list(tmp_path):
    write_files(tmp_path / "one", make_yolo_files("a"))
    write_files(tmp_path / "two", make_yolo_files("b") | {"classes.txt": "bridge"})
    samples = read_test_dataset(tmp_path).samples
    assert [sample.classes for sample in samples] == [["ship"], ["bridge"]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("train: images\nnc: 2\nnames: [ship]", "nc is 2"),
        ("train: nowhere\nnames: [ship]", "train: nowhere"),
        ("names: [ship", "not a YOLO data file"),
        ("epochs: 3", "neither names nor train"),
        ("train: images\nnc: 10000000", "limit of 10,000 classes"),
        ("train: [[images]]\nnc: 1", "train must be a path"),
        ("names:\n" + "- " * 2000, "not a YOLO data file"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_data_yaml_error_names_the_file(tmp_path, text, cause):
    write_files(tmp_path, make_yolo_files("a"), {"data.yaml": text})
    with pytest.raises(InputError, match=rf"data\.yaml.*{cause}"):
        read_test_dataset(tmp_path / "data.yaml")


@pytest.mark.parametrize(
    "lists",
    [
        {"ImageSets/Main/Train.txt": "a\nb", "ImageSets/Main/Validation.txt": "c\nmissing"},
        {"ImageSets/Main/trainval.txt": "a\nb\nc\nmissing", "ImageSets/Main/val.txt": "c\nmissing"},
        {"ImageSets/Main/default.txt": "a\nb", "ImageSets/Main/Test.txt": "c\nmissing"},
        {"ImageSets/valid.txt": "c.jpg\nmissing.jpg"},
        {"2007_test.txt": "/home/x/JPEGImages/c.jpg\n/home/x/JPEGImages/missing.jpg"},
        {"val_list.txt": "JPEGImages/c.jpg Annotations/c.xml\nJPEGImages/missing.jpg missing.xml"},
    ],
)
def test_split_list_naming_conventions(tmp_path, lists):
    unrelated_lists = {
        "ImageSets/Main/ship_test.txt": "a  1\nb -1",
        "ImageSets/Main/ship_train.txt": "c  1",
        "ImageSets/Segmentation/test.txt": "a",
    }
    write_files(
        tmp_path,
        {f"Annotations/{name}.xml": SHIP_XML for name in [*"abc", "missing"]},
        lists,
        unrelated_lists,
    )
    dataset = read_test_dataset(
        write_files(tmp_path, *(f"JPEGImages/{name}.jpg" for name in "abc"))
    )
    assert get_split_names(dataset) == ("a b", "c missing")
