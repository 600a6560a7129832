"""COCO annotation files."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

from mgdat_kit.annotations.geometry import Box, compute_bounding_box, enclose_rotated_box
from mgdat_kit.structures import Sample
from mgdat_kit.utils.errors import wrap_parse_errors


def read_coco(path: Path, document: Any) -> list[tuple[str, Sample]]:
    """Return the `file_name` and the sample of each image in `document`, the JSON of `path`.

    Crowd regions are marked both as `crowd` and as `difficult`.
    """
    with wrap_parse_errors(path, "a COCO dataset file"):
        class_names = {
            str(category["id"]): str(category["name"]).strip()
            for category in document.get("categories", [])
            if category["name"] not in (None, "")
        }
        annotations_by_image = group_annotations(document)
        known_classes = tuple(class_names.values())
        entries = []
        for image in document["images"]:
            annotations = annotations_by_image[str(image["id"])]
            objects = [parse_coco_object(annotation, class_names) for annotation in annotations]
            size = int(float(image.get("width") or 0)), int(float(image.get("height") or 0))
            name = PureWindowsPath(image["file_name"]).stem  # Accepts both path separators.
            sample = Sample(name, path, size=size, known_classes=known_classes)
            sample = sample.with_objects(objects)
            entries.append((image["file_name"], replace(sample, crowd=sample.difficult)))
        return entries


def group_annotations(document: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Return the annotations of each image id."""
    groups: dict[str, list[Any]] = {str(image["id"]): [] for image in document["images"]}
    if len(groups) < len(document["images"]):
        raise ValueError("two images have the same id")
    for annotation in document.get("annotations") or []:
        image_id = str(annotation["image_id"])
        if image_id not in groups:
            raise ValueError(f"an annotation has image_id {image_id}, which no image has")
        groups[image_id].append(annotation)
    return groups


def parse_coco_object(
    annotation: Mapping[str, Any], class_names: Mapping[str, str]
) -> tuple[str, Box, bool]:
    """Return an annotation's class name, box and crowd flag."""
    category_id = str(annotation["category_id"])
    if category_id not in class_names:
        raise ValueError(f"an annotation has category_id {category_id}, which has no name")
    is_crowd = bool(int(annotation.get("iscrowd") or 0))
    return class_names[category_id], parse_coco_box(annotation), is_crowd


def parse_coco_box(annotation: Mapping[str, Any]) -> Box:
    """Return an annotation's `bbox` or, without one, the bounding box of its polygons."""
    polygons = annotation.get("segmentation")
    if not annotation.get("bbox") and isinstance(polygons, list) and polygons:
        return compute_bounding_box([float(value) for polygon in polygons for value in polygon])
    if len(annotation["bbox"]) != 4:
        raise ValueError(f"a bbox must be x, y, width and height, not {annotation['bbox']}")
    x, y, width, height = map(float, annotation["bbox"])
    box = x, y, x + width, y + height
    attributes = annotation.get("attributes")
    if isinstance(attributes, dict):  # CVAT stores a rotation in degrees here.
        return enclose_rotated_box(box, math.radians(float(attributes.get("rotation") or 0)))
    return box
