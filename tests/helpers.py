"""Constants, data builders and assertions that several test modules share."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import data
import train
from faster_rcnn import PADDING, Backbone, BatchObjects, FasterRCNN
from mgdat_kit.images import compute_short_side_factor, open_image, read_scaled
from mgdat_kit.methods import METHODS
from mgdat_kit.settings import format_setting_flag
from mgdat_kit.training.resume import resolve_settings
from mgdat_kit.training.sampler import Batch

ROOT = Path(__file__).parents[1]
CPU = torch.device("cpu")
ZERO_PROGRESS = torch.tensor(0.0)  # the start of the adaptation stage
CLASS_NAMES = ["airplane", "storage-tank"]
TINY_SETTINGS = {
    "backbone": "resnet18",
    "weights": "none",
    "size": 64,
    "anchor_sizes": (16, 32),
    "rois": 16,
    "proposals": (100, 20),
    "test_proposals": (100, 10),
    "head_width": 16,
    "iterations": 6,
    "burn_up": 3,
    "device": "cpu",
}
# One ship in a 200 x 200 px image
SHIP_BOX = [70, 70, 130, 130]
SHIP_YOLO = "0 .5 .5 .3 .3\n"

# ------------------------------------------------------------------------------ models and runs


def make_tiny_detector():
    names = ("anchor_sizes", "proposals", "test_proposals", "rois", "head_width")
    return FasterRCNN(2, Backbone("resnet18"), **{name: TINY_SETTINGS[name] for name in names})


def make_tiny_settings(run_settings, resume=False):
    """Resolve `run_settings`, with a default threshold that an untrained teacher reaches."""
    method = METHODS[run_settings.get("method", "mgdat")]
    defaults = {"threshold": 0.1} if "threshold" in method.get_parameter_names() else {}
    return resolve_settings(defaults | run_settings, resume)


def make_tiny_models(**overrides):
    run_settings = TINY_SETTINGS | {"source": "nwpu", "target": "dior"} | overrides
    return train.Models(make_tiny_settings(run_settings), 2, CPU)


def make_random_batch(images=2, box_count=3, size=64, rows=4, device="cpu"):
    """Return `images` noise images with `box_count` boxes each, padded to `rows` boxes."""
    top_left = torch.rand(images, rows, 2) * size * 0.6
    bottom_right = top_left + (0.15 + 0.25 * torch.rand(images, rows, 2)) * size
    boxes = torch.cat([top_left, bottom_right], 2)
    labels = torch.randint(2, (images, rows))
    labels[:, box_count:] = PADDING
    boxes[:, box_count:] = 0
    pixels = torch.randint(256, (images, 3, size, size), dtype=torch.uint8)
    return Batch(pixels.to(device), BatchObjects(boxes.to(device), labels.to(device)))


def probabilities_to_logits(*probabilities):
    """Return the logits for which a discriminator outputs `probabilities`."""
    return torch.tensor(probabilities).logit()


def extract_losses(log):
    prefixes = ("sup", "unsup", "dis")
    return {name: value.item() for name, value in log.items() if name.startswith(prefixes)}


def run_training(run_settings, resume=False, stop_step=None, **overrides):
    """Train, assert that no step was skipped, and return the checkpoint as stored."""
    settings = make_tiny_settings(run_settings | overrides, resume)
    train.train(settings, resume, stop_step)
    checkpoint = torch.load(Path(settings.out, "checkpoint.pt"), weights_only=True)
    assert checkpoint["health"]["skipped"] == 0
    return checkpoint


def format_flags(run_settings):
    """Return the train.py arguments for `run_settings`."""
    return [
        str(argument)
        for name, value in run_settings.items()
        for argument in [format_setting_flag(name), *np.ravel([value])]
    ]


def run_script(script, *arguments, **options):
    command = [sys.executable, str(ROOT / script), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, **options)


def find_python_examples(page_name):
    """Return the Python code blocks of a page in docs/."""
    return re.findall(r"```python\n(.+?)```", (ROOT / "docs" / page_name).read_text("utf-8"), re.S)


def assert_same_state(actual, expected):
    """Assert that two checkpoints hold bit-identical tensors."""
    for key in ("student", "teacher", "method", "momentum"):
        torch.testing.assert_close(actual[key], expected[key], rtol=0, atol=0)


def read_metrics(run_directory):
    lines = Path(run_directory, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


# ------------------------------------------------------------------------------------- datasets


def generate_scenes(count=6, seed=0):
    """Yield (name, 80 x 64 px image, [(label, x1, y1, x2, y2)]). The last has no objects."""
    rng = np.random.default_rng(seed)
    for index in range(count):
        image = Image.fromarray(rng.integers(60, size=(64, 80, 3), dtype=np.uint8))
        objects = []
        for label in range(2 if index < count - 1 else 0):
            x, y = map(int, rng.integers(2, 20, 2) + np.array([36 * label, 0]))
            objects.append((label, x, y, x + 20, y + 24))
            ImageDraw.Draw(image).rectangle((x, y, x + 19, y + 23), ["red", "cyan"][label])
        yield f"scene{index}", image, objects


def make_voc_xml(objects, size=(80, 64), names=CLASS_NAMES):
    object_elements = "".join(
        f"<object><name>{names[label]}</name><bndbox><xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin>"
        f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n"
        for label, x1, y1, x2, y2 in objects
    )
    size_element = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation>\n{size_element}\n{object_elements}</annotation>"


SHIP_XML = make_voc_xml([(0, *SHIP_BOX)], (200, 200), ["ship"])


def write_dataset(directory, kind="yolo", count=6, seed=0):
    """Write `count` scenes as "voc", "yolo", "coco" or "bare". Return the dataset's path."""
    image_directory = directory / ("JPEGImages" if kind == "voc" else "images")
    label_directory = directory / ("Annotations" if kind == "voc" else "labels")
    image_directory.mkdir(parents=True)
    label_directory.mkdir()
    categories = [{"id": 7 * label, "name": name} for label, name in enumerate(CLASS_NAMES)]
    coco = {"images": [], "annotations": [], "categories": categories}
    for index, (name, image, objects) in enumerate(generate_scenes(count, seed)):
        image.save(image_directory / f"{name}.png")
        coco["images"].append({"id": index, "file_name": f"{name}.png", "width": 80, "height": 64})
        yolo_lines = []
        for label, x1, y1, x2, y2 in objects:
            box = [x1, y1, x2 - x1, y2 - y1]
            coco["annotations"].append({"image_id": index, "category_id": 7 * label, "bbox": box})
            normalized_box = (x1 + x2) / 160, (y1 + y2) / 128, box[2] / 80, box[3] / 64
            yolo_lines.append("{} {:.6f} {:.6f} {:.6f} {:.6f}\n".format(label, *normalized_box))
        if kind == "voc":
            (label_directory / f"{name}.xml").write_text(make_voc_xml(objects))
        elif kind == "yolo":
            (label_directory / f"{name}.txt").write_text("".join(yolo_lines))
    if kind == "yolo":
        (directory / "classes.txt").write_text("\n".join(CLASS_NAMES))
    if kind == "coco":
        (directory / "labels.json").write_text(json.dumps(coco))
        return directory / "labels.json"
    return directory


def write_files(root, *files):
    """Write `files` under `root`, and return `root`.

    Each is an image name, or a dict from names to text, bytes or None. Images are 200 x 200 px.
    """
    for file in files:
        for name, content in ({file: None} if isinstance(file, str) else file).items():
            path = root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if content is None:
                Image.new("RGB", (200, 200), (180, 120, 37)).save(path)
            else:
                path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def make_yolo_files(*names):
    """Return the `write_files` argument for a YOLO dataset with one ship per image."""
    files = {f"images/{name}.jpg": None for name in names} | {"classes.txt": "ship"}
    return files | {f"labels/{name}.txt": SHIP_YOLO for name in names}


def make_coco_json(*file_names, size=(200, 200), **annotation_fields):
    """Return the text of a COCO file with one ship per image."""
    images = [
        {"id": index, "file_name": file_name, "width": size[0], "height": size[1]}
        for index, file_name in enumerate(file_names)
    ]
    annotations = [
        {"image_id": image["id"], "category_id": 1, "bbox": [70, 70, 60, 60]} | annotation_fields
        for image in images
    ]
    categories = [{"id": 1, "name": "ship"}]
    return json.dumps({"images": images, "categories": categories, "annotations": annotations})


def read_test_dataset(path, **options):
    return data.load(str(path), None, **options)


def get_sample_names(samples):
    return " ".join(sample.name for sample in samples)


def get_split_names(dataset):
    """Return the space-separated names of the training samples and of the evaluation samples."""
    train_names = get_sample_names(dataset.get_split("train"))
    return train_names, get_sample_names(dataset.get_evaluation_samples("test"))


# --------------------------------------------------------------------------------------- images


def read_resized_image(path, short_side):
    with open_image(path) as reader:
        return read_scaled(reader, compute_short_side_factor(reader.size, short_side))


def write_raster(path, pixels, **profile):
    """Write (bands, height, width) `pixels` with rasterio, and return `path`."""
    rasterio = pytest.importorskip("rasterio")
    band_count, height, width = pixels.shape
    profile = {"transform": rasterio.Affine(2, 0, 0, 0, -2, 0)} | profile
    with rasterio.open(
        path, "w", count=band_count, height=height, width=width, dtype=pixels.dtype, **profile
    ) as raster:
        raster.write(pixels)
    return path


def write_georeferenced_raster(path, crs, west, north, step):
    """Write the first scene as a north-up GeoTIFF with pixels of `step` CRS units."""
    rasterio = pytest.importorskip("rasterio")
    _, image, _ = next(generate_scenes())
    transform = rasterio.Affine(step, 0, west, 0, -step, north)
    pixels = np.asarray(image).transpose(2, 0, 1)
    return write_raster(path, pixels, driver="GTiff", crs=crs, transform=transform)
