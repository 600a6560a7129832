"""DOTA10: one tile from each scene of DOTA v1.0, with the paper's ten classes, in VOC layout.

Every constant and random draw here defines the benchmark. Changing one changes the tiles.
"""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
from tqdm import tqdm

from faster_rcnn import box_area
from mgdat_kit.annotations.dota import read_dota
from mgdat_kit.images import Region, Size, open_image, read_scaled
from mgdat_kit.structures import Sample
from mgdat_kit.utils.files import read_lines
from mgdat_kit.utils.prefetch import prefetch

TILE_SIDE = 800  # in pixels, at the scene's resolution
JPEG_QUALITY = 75
MAX_SCENE_BYTES = 4 << 20  # larger scene files are excluded
MIN_BOX_SIDE = 2  # in pixels, after clipping to the tile
MIN_VISIBLE_FRACTION = 0.1  # a box with less of its area in the tile is dropped
MIN_EVALUATED_FRACTION = 0.6  # a box with less of its area in the tile is marked difficult
DOTA_SPLITS = {"train": "train", "test": "val"}  # DOTA's test split has no public labels.
DOTA_CLASS_MAP = {  # DOTA's class -> the paper's, in order of priority for placing a tile
    "ground-track-field": "ground-track-field",
    "baseball-diamond": "baseball-field",
    "basketball-court": "basketball-court",
    "storage-tank": "storage-tank",
    "plane": "airplane",
    "bridge": "bridge",
    "tennis-court": "tennis-court",
    "harbor": "harbor",
    "ship": "ship",
    "small-vehicle": "vehicle",
    "large-vehicle": "vehicle",
}


def get_split_list_path(directory: Path, split: str) -> Path:
    return directory / "ImageSets" / "Main" / f"{split}.txt"


def assign_dota10_splits(samples: Iterable[Sample]) -> list[Sample]:
    """Return the `samples` that DOTA10's split lists name, with their splits set."""
    samples = list(samples)
    split_by_name = {
        name: split
        for directory in {sample.annotation_path.parents[1] for sample in samples}
        for split in DOTA_SPLITS
        for name in read_lines(get_split_list_path(directory, split))
    }
    return [
        replace(sample, split=split_by_name[sample.name])
        for sample in samples
        if sample.name in split_by_name
    ]


def select_tile(scene: Sample, scene_size: Size) -> Region | None:
    """Return a tile around a random object of the scene's highest-priority class.

    The scene's name is the seed. Returns None if every object is difficult or does not fit.
    """
    top_left, bottom_right = scene.boxes[:, :2], scene.boxes[:, 2:]
    box_sizes = bottom_right - top_left
    fits_in_tile = (box_sizes > 0) & (box_sizes < TILE_SIDE) & (bottom_right <= scene_size)
    indices = np.flatnonzero(fits_in_tile.all(axis=1) & ~scene.difficult)
    if len(indices) == 0:
        return None
    priorities = np.array([list(DOTA_CLASS_MAP).index(scene.classes[index]) for index in indices])
    indices = indices[priorities == priorities.min()]

    rng = np.random.default_rng(list(hashlib.sha256(scene.name.encode()).digest()))
    index = indices[rng.integers(len(indices))]
    margins = rng.random(2) * (TILE_SIDE - box_sizes[index])
    tile_size = np.minimum(scene_size, TILE_SIDE)
    origin = (top_left[index] - margins).astype(int).clip(0, scene_size - tile_size)
    return tuple(np.concatenate([origin, origin + tile_size]).tolist())


def format_tile_annotation(scene: Sample, tile: Region) -> str:
    """Return the VOC XML of the scene's objects in `tile`."""
    left, top, right, bottom = tile
    width, height = right - left, bottom - top
    boxes = (scene.boxes - (left, top, left, top)).clip(0, (width, height, width, height))
    visible_fractions = box_area(boxes) / box_area(scene.boxes).clip(min=1)
    lines = [
        f"<annotation><filename>{scene.name}.jpg</filename>"
        f"<size><width>{width}</width><height>{height}</height></size>"
    ]
    for index, (x1, y1, x2, y2) in enumerate(boxes):
        if visible_fractions[index] < MIN_VISIBLE_FRACTION or min(x2 - x1, y2 - y1) < MIN_BOX_SIDE:
            continue
        is_difficult = scene.difficult[index] or visible_fractions[index] < MIN_EVALUATED_FRACTION
        lines.append(  # VOC's xmin and ymin are 1-based.
            f"<object><name>{DOTA_CLASS_MAP[scene.classes[index]]}</name>"
            f"<difficult>{int(is_difficult)}</difficult>"
            f"<bndbox><xmin>{x1 + 1:.0f}</xmin><ymin>{y1 + 1:.0f}</ymin>"
            f"<xmax>{x2:.0f}</xmax><ymax>{y2:.0f}</ymax></bndbox></object>"
        )
    return "\n".join([*lines, "</annotation>\n"])


def write_tile(image_path: Path, output_directory: Path) -> str | None:
    """Write the tile of the scene at `image_path`. Return its name, or None if it has no tile."""
    if image_path.stat().st_size >= MAX_SCENE_BYTES:
        return None
    label_directory = image_path.parents[2] / "labels" / f"{image_path.parent.name}_original"
    scene = read_dota(label_directory / f"{image_path.stem}.txt")
    scene = scene.filter_objects([name in DOTA_CLASS_MAP for name in scene.classes])
    with open_image(image_path) as reader:
        if (tile := select_tile(scene, reader.size)) is None:
            return None
        pixels = read_scaled(reader, 1, tile)
    pixels.save(output_directory / "JPEGImages" / f"{scene.name}.jpg", quality=JPEG_QUALITY)
    annotation_path = output_directory / "Annotations" / f"{scene.name}.xml"
    annotation_path.write_text(format_tile_annotation(scene, tile))
    return scene.name


def write_dota10(dota_directory: Path, output_directory: Path) -> None:
    """Cut DOTA10 from `dota_directory`, which has the layout of Ultralytics' DOTAv1.zip."""
    for name in ("JPEGImages", "Annotations", "ImageSets/Main"):
        (output_directory / name).mkdir(parents=True)
    for split, dota_split in DOTA_SPLITS.items():
        image_paths = sorted((dota_directory / "images" / dota_split).glob("P*.jpg"))
        tile_names = prefetch(
            lambda path: write_tile(path, output_directory),
            image_paths,
            min(8, os.cpu_count() or 1),
        )
        progress = tqdm(tile_names, f"cutting {split} tiles", len(image_paths), disable=None)
        split_list = "".join(f"{name}\n" for name in progress if name)
        get_split_list_path(output_directory, split).write_text(split_list)
