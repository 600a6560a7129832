"""Each format's boxes, and their validation against the image."""

import json

import numpy as np
import pytest

from helpers import (
    SHIP_BOX,
    SHIP_XML,
    SHIP_YOLO,
    make_coco_json,
    make_yolo_files,
    read_test_dataset,
    write_files,
)
from mgdat_kit.annotations.validation import validate_sample
from mgdat_kit.annotations.voc import read_voc
from mgdat_kit.images import open_image
from mgdat_kit.utils.errors import InputError


def make_object_xml(geometry):
    return f"<annotation><object><name>ship</name>{geometry}</object></annotation>"


def make_tags(**values):
    return "".join(f"<{tag}>{value}</{tag}>" for tag, value in values.items())


HORIZONTAL_BOX = make_tags(bndbox=make_tags(xmin=51, ymin=91, xmax=150, ymax=110))
ROTATION_90 = make_tags(attributes=make_tags(attribute=make_tags(name="rotation", value=90.0)))
SHIP_DOTA = "imagesource:GoogleEarth\ngsd:0.25\n70 70 130 70 130 130 70 130 ship 0"
POSE_YAML = "train: .\nnames: [ship]\nkpt_shape: "


@pytest.mark.parametrize(
    "files",
    [
        {"a.json": make_coco_json("a.jpg", bbox=[50, 90, 100, 20], attributes={"rotation": 270})},
        {"a.json": make_coco_json("a.jpg", bbox=[], segmentation=[[90, 50, 110, 60, 100, 150]])},
        {
            "a.xml": make_object_xml(
                make_tags(robndbox=make_tags(cx=100, cy=100, w=100, h=20, angle=1.570796))
            )
        },
        {
            "a.xml": make_object_xml(
                make_tags(polygon=make_tags(x1=90, y1=50, x2=110, y2=60, x3=100, y3=150))
            )
        },
        {"a.xml": make_object_xml(HORIZONTAL_BOX + ROTATION_90)},
        {"a.txt": "0 .45 .25 .55 .25 .55 .75 .45 .75", "classes.txt": "ship"},
        {"a.txt": "0 .45 .25 .55 .25 .55 .75 .45 .75 .99", "classes.txt": "ship"},
        {"a.txt": "0 .5 .5 .1 .5 .87", "classes.txt": "ship"},
        {"a.txt": "0 .5 .5 .1 .5 .3 .5 2 .7 .5 2", "data.yaml": POSE_YAML + "[2, 3]"},
        {"a.txt": "0 .5 .5 .1 .5 .3 .5 .7 .5", "data.yaml": POSE_YAML + "[2, 2]"},
        {"a.txt": "100 50 110 100 100 150 90 100 ship"},
    ],
)
def test_geometry_is_converted_to_its_bounding_box(tmp_path, files):
    [sample] = read_test_dataset(write_files(tmp_path, "a.jpg", files)).samples
    np.testing.assert_allclose(sample.boxes, [[90, 50, 110, 150]], atol=0.01)


@pytest.mark.parametrize(
    ("file", "content", "remedy"),
    [
        ("a.txt", "0 .5 .5 .5 .1 90", "four corners"),
        ("a.txt", "0 .45 .25 .55 .25 .55 .75 .45 .75 7", "score from 0 to 1, not 7"),
        ("a.txt", "0 .5 .5 .5 .1 .3 .5 2 .7 .5 2", "kpt_shape"),
        ("a.txt", "gsd:1\n1 2 3 4 5 6 7 8", "line 2"),
        ("a.json", make_coco_json("a.jpg", bbox=[50, 90, 100, 20, 45]), "width and height"),
        (
            "a.json",
            make_coco_json("a.jpg").replace('"ship"', "null"),
            "category_id 1, which has no name",
        ),
        ("a.json", make_coco_json("a.jpg", image_id=7), "image_id 7, which no image has"),
        ("a.xml", SHIP_XML.replace("ship", "港口").encode("gbk"), "UTF-8"),
        ("a.xml", "<annotation><objects><object/></objects></annotation>", "convert"),
        ("a.xml", "", "no element"),
    ],
)
def test_invalid_annotation_is_rejected_with_a_remedy(tmp_path, file, content, remedy):
    with pytest.raises(InputError, match=f"{file}.*{remedy}"):
        read_test_dataset(write_files(tmp_path, "a.jpg", {"classes.txt": "ship", file: content}))


@pytest.mark.parametrize(
    ("class_name", "declaration", "encoding"),
    [
        ("ship", "", "gbk"),
        ("船", '<?xml version="1.0" encoding="GBK"?>', "gbk"),
        ("船", "", "utf-16"),
    ],
)
def test_xml_encodings(tmp_path, class_name, declaration, encoding):
    text = SHIP_XML.replace("<size>", "<folder>港口</folder><size>").replace("ship", class_name)
    write_files(tmp_path, "a.jpg", {"a.xml": (declaration + text).encode(encoding)})
    [sample] = read_test_dataset(tmp_path).samples
    assert (sample.classes, sample.boxes.tolist()) == ([class_name], [SHIP_BOX])


@pytest.mark.parametrize(("gsd_text", "expected_gsd"), [("0.5", 0.5), ("null", 0)])
def test_dota_objects_and_gsd(tmp_path, gsd_text, expected_gsd):
    rows = "80 20 120 60 80 100 40 60 ship 0\r\n10 150 60 150 60 190 10 190 harbor 1\r\n"
    text = f"imagesource:GoogleEarth\r\ngsd:{gsd_text}\r\n{rows}"
    write_files(tmp_path, "val/images/a.png", {"val/labelTxt/a.txt": text})
    [sample] = read_test_dataset(tmp_path).samples
    assert sample.boxes.tolist() == [[40, 20, 120, 100], [10, 150, 60, 190]]
    assert (sample.classes, sample.difficult.tolist()) == (["ship", "harbor"], [False, True])
    with open_image(sample.image) as reader:
        assert sample.gsd == reader.gsd == expected_gsd


@pytest.mark.parametrize(
    ("image_directory", "label_directory"),
    [
        (".", "."),
        ("images/val", "labelTxt/val"),
        ("images", "labelTxt-v1.0/labelTxt"),
        ("images", "labelTxt-v1.5/DOTA-v1.5_train"),
        ("images/part1/images", "labelTxt-v1.0/labelTxt"),
        ("JPEGImages", "labels"),
        ("images/val", "labels/val_original"),
    ],
)
def test_dota_gsd_is_the_same_with_and_without_the_dataset(
    tmp_path, image_directory, label_directory
):
    root = tmp_path / "dota [1]"
    write_files(root, f"{image_directory}/a.png", {f"{label_directory}/a.txt": SHIP_DOTA})
    [sample] = read_test_dataset(root).samples
    with open_image(sample.image) as reader:
        assert (sample.boxes.tolist(), sample.gsd, reader.gsd) == ([SHIP_BOX], 0.25, 0.25)


def test_dota_gsd_of_another_directory_is_not_used(tmp_path):
    write_files(tmp_path, "images/north/a.png", {"labelTxt/south/a.txt": SHIP_DOTA})
    with open_image(tmp_path / "images/north/a.png") as reader:
        assert reader.gsd == 0


@pytest.mark.parametrize(
    ("relative_path", "has_data_yaml", "expected_class"),
    [("", False, "ship"), ("", True, "boat"), ("data.yaml", True, "boat")],
)
def test_ultralytics_dota_layout(tmp_path, relative_path, has_data_yaml, expected_class):
    """The YOLO labels need the class names in data.yaml; without it, the originals are read."""
    labels = {
        "labels/val/a.txt": "0 .35 .35 .65 .35 .65 .65 .35 .65",
        "labels/val_original/a.txt": SHIP_DOTA,
        "labels/val/b.txt": "",
        "labels/val_original/b.txt": "gsd:2",
    }
    write_files(tmp_path, "images/val/a.jpg", "images/val/b.jpg", labels)
    if has_data_yaml:
        write_files(tmp_path, {"data.yaml": "val: images/val\nnames: [boat]"})
    first, second = read_test_dataset(tmp_path / relative_path).samples
    assert (first.classes, first.gsd) == ([expected_class], 0.25)
    assert first.boxes.round(6).tolist() == [SHIP_BOX]
    assert (second.state, second.gsd) == ("background", 2)


def test_coco_class_name_is_stripped(tmp_path):
    write_files(tmp_path, "a.jpg", {"a.json": make_coco_json("a.jpg").replace("ship", " tug ")})
    assert read_test_dataset(tmp_path).samples[0].classes == ["tug"]


def test_crowd_flag_follows_its_box(tmp_path):
    document = json.loads(make_coco_json("a.jpg"))
    [ship] = document["annotations"]
    empty_box, crowd = ship | {"bbox": [5, 5, 0, 0]}, ship | {"bbox": [0, 0, 50, 50], "iscrowd": 1}
    document["annotations"] = [empty_box, crowd, ship]
    write_files(tmp_path, "a.jpg", {"a.json": json.dumps(document)})
    [sample] = read_test_dataset(tmp_path).samples
    assert sample.crowd.tolist() == sample.difficult.tolist() == [True, False]


def test_duplicate_box_is_dropped_and_reported(tmp_path):
    write_files(tmp_path, make_yolo_files("a") | {"labels/a.txt": SHIP_YOLO * 2})
    dataset = read_test_dataset(tmp_path)
    assert dataset.samples[0].boxes.tolist() == [SHIP_BOX]
    assert "a.txt: dropped 1 of 2" in dataset.problems[0]


def test_labels_for_another_image_size_are_rescaled(tmp_path):
    write_files(tmp_path, "a.jpg", {"a.json": make_coco_json("a.jpg", size=(400, 400))})
    dataset = read_test_dataset(tmp_path)
    assert dataset.samples[0].boxes.tolist() == [[35, 35, 65, 65]]
    assert "rescaled" in dataset.problems[0]


def test_labels_for_another_aspect_ratio_are_rejected(tmp_path):
    write_files(tmp_path, "a.jpg", {"a.json": make_coco_json("a.jpg", size=(400, 300))})
    with pytest.raises(InputError, match=r"a\.json.*different aspect ratio"):
        read_test_dataset(tmp_path)


def test_builtin_sample_keeps_its_boxes_and_the_input_is_not_modified(tmp_path):
    duplicates = make_object_xml(
        HORIZONTAL_BOX + "</object><object><name>ship</name>" + HORIZONTAL_BOX
    )
    write_files(tmp_path, "a.jpg", {"a.xml": duplicates})
    sample = read_voc(tmp_path / "a.xml")
    sample.image, sample.size = tmp_path / "a.jpg", (400, 400)
    original_repr = repr(sample)
    assert validate_sample(sample, is_builtin=True)[0].boxes.tolist() == [[50, 90, 150, 110]] * 2
    assert validate_sample(sample)[0].boxes.tolist() == [[25, 45, 75, 55]]
    assert repr(sample) == original_repr
