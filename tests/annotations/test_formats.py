"""Datasets as labelling tools and operating systems save them."""

import json
import re
import unicodedata

import numpy as np
import pytest
from PIL import Image

from helpers import (
    CLASS_NAMES,
    SHIP_BOX,
    SHIP_XML,
    generate_scenes,
    get_sample_names,
    make_voc_xml,
    make_yolo_files,
    read_test_dataset,
    write_dataset,
    write_files,
)
from mgdat_kit.utils.errors import InputError
from mgdat_kit.utils.files import filter_by_suffix, list_files


def assert_matches_scenes(path):
    dataset = read_test_dataset(path)
    assert dataset.problems == []
    for sample, (name, _, objects) in zip(dataset.samples, generate_scenes(), strict=True):
        assert (sample.name.lower(), sample.size) == (name, (80, 64))
        assert sample.classes == [CLASS_NAMES[label] for label, *_ in objects]
        np.testing.assert_allclose(sample.boxes, np.reshape(objects, (-1, 5))[:, 1:], atol=0.01)


TEXT_VARIANTS = {
    "unchanged": lambda text: text,
    "BOM and CRLF": lambda text: "\ufeff" + (text + "\n\n").replace("\n", " \r\n"),
    "class spelling": lambda text: text.replace("storage-tank", "Storage Tank"),
    "float coordinates": lambda text: re.sub(r"(\d)</", r"\1.0</", text),
    "zero size": lambda text: re.sub(r'((?:width|height)(?:>|": ))\d+', r"\g<1>0", text),
    "no size": lambda text: re.sub(r'<size>.*</size>|, "(width|height)": \d+', "", text),
    "stale filename": lambda text: text.replace("<size>", "<filename>scene0.png</filename><size>"),
    "stale directory": lambda text: text.replace('"scene', r'"C:\\old\\scene'),
}


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
@pytest.mark.parametrize("label_format", ["voc", "yolo", "coco"])
def test_text_variants_give_the_same_samples(tmp_path, label_format, variant):
    dataset_path = write_dataset(tmp_path / "données [1]", label_format)
    for path in filter_by_suffix(list_files(tmp_path), ".txt", ".xml", ".json"):
        path.write_bytes(TEXT_VARIANTS[variant](path.read_text()).encode())
    assert_matches_scenes(dataset_path)


@pytest.mark.parametrize("label_format", ["voc", "yolo", "coco"])
def test_file_names_are_case_insensitive(tmp_path, label_format):
    dataset_path = write_dataset(tmp_path, label_format)
    for path in filter_by_suffix(list_files(tmp_path), ".txt", ".xml"):
        path.rename(path.with_name(path.name.upper()))
    for path in filter_by_suffix(list_files(tmp_path), ".png"):
        path.rename(path.with_suffix(".PNG"))
    assert_matches_scenes(dataset_path)


@pytest.mark.parametrize("label_format", ["voc", "yolo", "coco"])
def test_os_metadata_files_are_ignored(tmp_path, label_format):
    dataset_path = write_dataset(tmp_path, label_format)
    for path in list_files(tmp_path):
        patterns = "._{}", "~{}", "{}~", "Thumbs.db", "__MACOSX/{}"
        write_files(path.parent, {name.format(path.name): b"\0\5\x16\7\xff" for name in patterns})
    assert_matches_scenes(dataset_path)


@pytest.mark.parametrize(
    "line", ["names: [airplane, storage-tank]", "names:\n  1: storage-tank\n  0: airplane"]
)
def test_yolo_class_names_come_from_data_yaml(tmp_path, line):
    (write_dataset(tmp_path) / "classes.txt").unlink()
    with pytest.raises(InputError, match=r"put classes\.txt or data\.yaml"):
        read_test_dataset(tmp_path)
    (tmp_path / "data.yaml").write_text(f"train: ../images\n{line}")
    assert_matches_scenes(tmp_path)


def test_coco_export_with_unused_category_in_annotations_directory(tmp_path):
    path = write_dataset(tmp_path, "coco")
    document = json.loads(path.read_text())
    document["categories"].append({"id": 3, "name": "my-project"})
    path.unlink()
    (path := tmp_path / "annotations" / "instances_default.json").parent.mkdir()
    path.write_text(json.dumps(document))
    assert_matches_scenes(path)
    assert_matches_scenes(tmp_path)


def test_file_names_match_across_unicode_normalization(tmp_path):
    Image.new("RGB", (80, 64)).save(tmp_path / unicodedata.normalize("NFD", "café.jpg"))
    (tmp_path / "café.xml").write_text(make_voc_xml([(0, 1, 2, 30, 40)], names=["飞机"]), "utf-8")
    [sample] = read_test_dataset(tmp_path).samples
    assert (sample.state, sample.classes) == ("labelled", ["飞机"])


@pytest.mark.parametrize("label_format", ["voc", "yolo", "coco", "bare"])
def test_directory_names_give_splits_when_stems_repeat(tmp_path, label_format):
    for image_count, split in enumerate(["train", "valid", "test"], 2):
        write_dataset(tmp_path / split, label_format, image_count, seed=image_count)
    dataset = read_test_dataset(tmp_path)
    assert [len(dataset.get_split(split)) for split in ("train", "test")] == [2 + 3, 4]
    for sample in dataset.samples:
        split_directory = sample.image.parents[1]
        assert sample.annotation_path.is_relative_to(split_directory)


def test_voc_lists_give_splits(tmp_path):
    write_dataset(tmp_path, "voc")
    write_files(tmp_path, {"ImageSets/Main/val.txt": "scene1\r\nscene3\r\n"})
    assert get_sample_names(read_test_dataset(tmp_path).get_split("test")) == "scene1 scene3"


def test_invalid_boxes_are_clipped_or_dropped_and_reported(tmp_path):
    Image.new("RGB", (80, 64)).save(tmp_path / "a.png")
    nan, inf = float("nan"), float("inf")
    boxes = [
        (70, -9, 90, 10),
        (5, 5, 5, 9),
        (30, 30, 10, 10),
        (100, 0, 120, 10),
        (nan, 0, 9, 9),
        (0, 0, inf, 9),
    ]
    (tmp_path / "a.xml").write_text(make_voc_xml([(0, *box) for box in boxes]))
    dataset = read_test_dataset(tmp_path)
    assert dataset.samples[0].boxes.tolist() == [[70, 0, 80, 10]]
    assert re.fullmatch(
        r".*a\.xml: clipped 1 of 6 .*a\.xml: dropped 5 of 6 .*", " ".join(dataset.problems)
    )


@pytest.mark.parametrize(
    ("label_format", "file", "content", "cause"),
    [
        ("voc", "Annotations/scene1.xml", "<annotation><object>", "no element found"),
        (
            "voc",
            "Annotations/scene1.xml",
            "<annotation><object><name>a</name></object></annotation>",
            "'bndbox' is missing",
        ),
        ("yolo", "labels/scene1.txt", "0 .5 .5 .1 .1\n0 0,5 0,5 0,1 0,1", "line 2"),
        ("yolo", "labels/scene1.txt", "2 .5 .5 .1 .1", "class 2 is not among"),
        ("yolo", "labels/scene1.txt", "0 40 30 10 10", "not pixels"),
        ("yolo", "labels/scene1.txt", "0 .5 .5 .1 .1\n" * 20_001, "limit of 20,000"),
        ("coco", "labels.json", '{"images": [', "not a JSON file"),
        ("yolo", "labels/scene1.txt", "12345 " * 40 + "ship", "line 1"),  # Must not backtrack.
        ("coco", "labels.json", '{"images": ' + "[" * 100_000, "not a JSON file"),
        ("coco", "labels.json", "[]", "not a COCO"),
    ],
    ids=lambda value: value[:20],
)
def test_malformed_label_file_error_names_the_file(tmp_path, label_format, file, content, cause):
    path = write_dataset(tmp_path, label_format)
    (tmp_path / file).write_text(content)
    with pytest.raises(InputError, match=f"{file}.*{cause}"):
        read_test_dataset(path)


def test_image_whose_boxes_are_all_invalid_is_not_background(tmp_path):
    labels = {"labels/b.txt": "0 .5 .5 0 0", "data.yaml": "train: images\nnames: [ship]"}
    dataset = read_test_dataset(write_files(tmp_path, make_yolo_files(*"ab") | labels))
    assert [sample.state for sample in dataset.samples] == ["labelled", "unlabelled"]


def test_label_file_that_matches_two_images_is_rejected(tmp_path):
    Image.new("RGB", (8, 8)).save(write_dataset(tmp_path) / "images/scene1.jpg")
    with pytest.raises(InputError, match="could label"):
        read_test_dataset(tmp_path)


def test_empty_json_file_is_reported(tmp_path):
    write_files(tmp_path, make_yolo_files("a"), {"boxes.json": ""})
    [problem] = read_test_dataset(tmp_path).problems
    assert re.search("boxes.json.*an empty file", problem)


def test_files_that_cannot_hold_boxes_are_ignored(tmp_path):
    captions = {"images": [{"id": 0, "file_name": "a.jpg"}], "annotations": [{"caption": "a quay"}]}
    unrelated_files = {
        "a.txt": "2 ships, taken at noon",
        "a.jpg.aux.xml": "<PAMDataset/>",
        "captions.json": json.dumps(captions),
        "args.yaml": "val: true\nepochs: 3",
    }
    dataset = read_test_dataset(write_files(tmp_path, "a.jpg", unrelated_files))
    assert [sample.state for sample in dataset.samples] == ["unlabelled"]
    assert not dataset.problems


def test_metadata_files_are_reported_once_and_do_not_affect_matching(tmp_path):
    metadata_files = {
        "photos/a.xml": '<?xml version="1.0" encoding="gb2312"?><Tag>港</Tag>'.encode("gbk"),
        "photos/b.json": '{"t": 1}\n{"t": 2}\n',
        "odd.xml": '<?xml version="1.0" encoding="unknown"?><Product/>',
    }
    images = "photos/a.jpg", "photos/b.jpg", "photos/b.png"
    write_files(tmp_path, *images, metadata_files, {"voc/a.xml": SHIP_XML})
    dataset = read_test_dataset(tmp_path)
    assert [sample.boxes.tolist() for sample in dataset.samples] == [[SHIP_BOX], [], []]
    assert set(dataset.unused_files) == {tmp_path / name for name in metadata_files}
    [problem] = dataset.problems
    assert "(and 2 more) is not parsed" in problem


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("a.json", '{"imagePath": "a.jpg", "shapes": [{"label": "ship"}]}'),
        ("annotations.xml", '<annotations><image name="a.jpg"><box/></image></annotations>'),
        ("boxes.csv", "image_path,xmin,ymin,xmax,ymax,label\na.jpg,2,3,8,9,ship"),
    ],
)
def test_unsupported_format_message_names_a_format_to_export(tmp_path, file, content):
    with pytest.raises(InputError, match=f"{file}.*export COCO"):
        read_test_dataset(write_files(tmp_path, "a.jpg", {file: content}))
    dataset = read_test_dataset(write_files(tmp_path, "b.jpg", {"b.xml": SHIP_XML}))
    assert dataset.file_summary["unused_files"] == [str(tmp_path / file)]
    assert re.search(f"{file}.*export COCO", dataset.problems[0])


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("ships.shp", b"\0\0\x27\x0a"),
        ("a.txt", "684,8,273,116,0,1,0,0"),
        ("_annotations.txt", "a.jpg 70,70,130,130,0"),
        ("project.json", '[{"image": "a.jpg", "tag": [{"x": 5, "y": 5, "rectanglelabels": []}]}]'),
        ("nested.json", "[" * 100_000),
        ("metadata.jsonl", '{"file_name": "a.jpg", "objects": {"bbox": [[1, 2, 3, 4]]}}'),
        ("objects.csv", "file,left,top,right,bottom\na.jpg,1,2,3,4"),
        ("a.xml", "<HRSC_Image><box_xmin>1</box_xmin></HRSC_Image>"),
    ],
    ids=lambda value: value[:20],
)
def test_possible_label_file_is_reported_without_an_error(tmp_path, file, content):
    dataset = read_test_dataset(write_files(tmp_path, "a.jpg", {file: content}))
    assert dataset.samples[0].state == "unlabelled"
    assert re.search(f"{file}.*export", dataset.problems[0])
