"""Property test: datasets with random layouts, formats and split declarations are read back."""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from helpers import make_voc_xml, read_test_dataset, write_files

CLASS_NAMES = ["ship", "bridge", "solar panel"]
LAYOUTS = [  # The image directory and the label directory.
    ("images/{split}/{site}", "labels/{split}/{site}"),
    ("{split}/{site}/images", "{split}/{site}/labels"),
    ("{site}/{split}", "{site}/{split}"),
    ("{site}/JPEGImages-{split}", "{site}/Annotations-{split}"),
]


def format_label_file(label_format, objects, image_size):
    if label_format == "voc":
        return make_voc_xml(objects, image_size, CLASS_NAMES)
    width, height = image_size
    lines = ["gsd:null"] if label_format == "dota" else []
    for label, x1, y1, x2, y2 in objects:
        if label_format == "dota":
            lines.append(f"{x1} {y1} {x2} {y1} {x2} {y2} {x1} {y2} {CLASS_NAMES[label]} 0")
        else:
            center = f"{(x1 + x2) / 2 / width} {(y1 + y2) / 2 / height}"
            lines.append(f"{label} {center} {(x2 - x1) / width} {(y2 - y1) / height}")
    return "\n".join(lines)


def format_coco_file(objects_by_image):
    categories = [{"id": label, "name": name} for label, name in enumerate(CLASS_NAMES)]
    images, annotations = [], []
    for image_id, (image_path, objects) in enumerate(objects_by_image.items()):
        images.append({"id": image_id, "file_name": image_path.as_posix()})
        for label, x1, y1, x2, y2 in objects:
            bbox = [x1, y1, x2 - x1, y2 - y1]
            annotations.append({"image_id": image_id, "category_id": label, "bbox": bbox})
    return json.dumps({"images": images, "annotations": annotations, "categories": categories})


def make_manifests(split_source, lines_by_split):
    """Return the files that declare the class names and, unless directories do, the splits."""
    lists = {split: "\n".join(lines) for split, lines in lines_by_split.items()}
    if split_source == "yaml":
        entries = "".join(f"{split}: subset{index}.txt\n" for index, split in enumerate(lists))
        files = {f"subset{index}.txt": text for index, text in enumerate(lists.values())}
        return files | {"data.yaml": f"{entries}names: {CLASS_NAMES}"}
    files = {f"{split}.txt": text for split, text in lists.items() if split_source == "list"}
    return files | {"classes.txt": "\n".join(CLASS_NAMES)}


def write_random_dataset(root, rng):
    """Return each image's split and objects. Stems repeat between directories."""
    layout = LAYOUTS[rng.integers(len(LAYOUTS))]
    split_source = rng.choice(["directory", "list", "yaml"])
    expected, coco_files, lines_by_split = {}, defaultdict(dict), defaultdict(list)
    for image_index in range(rng.integers(4, 16)):
        split = str(rng.choice(["train", "val", "test"]))
        site = rng.choice(["site_1", "Test_Valley"])
        split_directory = split if split_source == "directory" else f"flight_{rng.integers(2)}"
        image_directory, label_directory = (
            Path(pattern.format(split=split_directory, site=site)) for pattern in layout
        )
        stem = str(rng.choice(["0001", "a.b", "é x", f"scene{image_index}"]))
        if any(path.with_suffix("") == image_directory / stem for path in expected):
            continue

        image_path = image_directory / (stem + rng.choice([".jpg", ".PNG"]))
        image_size = rng.integers(40, 90, 2).tolist()
        (root / image_directory).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", image_size).save(root / image_path)
        corners = np.unique(rng.integers(1, 20, (rng.integers(4), 2)), axis=0).tolist()
        objects = [(int(rng.integers(3)), x, y, x + 9, y + 15) for x, y in corners]
        expected[image_path] = split, objects
        lines_by_split[split].append(f"./{image_path.as_posix()}")

        label_format = rng.choice(["voc", "yolo", "dota", "coco"])
        if label_format == "coco":
            coco_files[f"export{rng.integers(2)}.json"][image_path] = objects
        else:
            label_path = label_directory / (stem + (".xml" if label_format == "voc" else ".txt"))
            write_files(root, {label_path: format_label_file(label_format, objects, image_size)})
    write_files(root, {name: format_coco_file(entries) for name, entries in coco_files.items()})
    write_files(root, make_manifests(split_source, lines_by_split))
    return expected


@pytest.mark.parametrize("seed", range(40))
def test_random_dataset_round_trip(tmp_path, seed):
    expected = write_random_dataset(tmp_path, np.random.default_rng(seed))
    dataset = read_test_dataset(tmp_path)
    actual = {}
    for sample in dataset.samples:
        rows = zip(sample.classes, sample.boxes.round(6), strict=True)
        objects = [(CLASS_NAMES.index(name), *box) for name, box in rows]
        actual[sample.image.relative_to(tmp_path)] = sample.split, objects
    assert actual == expected
    assert all(sample.labelled for sample in dataset.samples)
    assert not dataset.problems
