"""YOLO annotation files."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from mgdat_kit.annotations.geometry import Box, compute_bounding_box, cxcywh_to_xyxy
from mgdat_kit.structures import Sample
from mgdat_kit.utils.errors import wrap_parse_errors
from mgdat_kit.utils.files import read_lines


def read_yolo(path: Path, class_names: Mapping[int, str], keypoint_value_count: int = 0) -> Sample:
    """Read lines of a class index and a box or polygon. The sample's boxes are normalized.

    `keypoint_value_count` is the number of keypoint values that follow each box.
    """
    objects = []
    for line_number, line in enumerate(read_lines(path), 1):
        if not line or line.startswith("#"):
            continue
        with wrap_parse_errors(path, f"a YOLO label file (line {line_number})"):
            class_index, *values = map(float, line.split())
            class_name = class_index.is_integer() and class_names.get(int(class_index))
            if not class_name:
                raise ValueError(
                    f"class {class_index:g} is not among the {len(class_names)} class names, "
                    "whose indices start at 0"
                )
            objects.append((class_name, parse_yolo_box(values, keypoint_value_count), False))
    sample = Sample(path.stem, path, has_normalized_boxes=True, known_classes=class_names.values())
    return sample.with_objects(objects)


def parse_yolo_box(values: Sequence[float], keypoint_value_count: int) -> Box:
    """Return the normalized box for `values`, the numbers after a line's class index."""
    if keypoint_value_count and len(values) - keypoint_value_count in (4, 5):
        values = values[:4]
    if len(values) in (5, 9):  # A box or an oriented box, followed by a score.
        *values, score = values
        if not 0 <= score <= 1:
            raise ValueError(
                f"the last number must be a score from 0 to 1, not {score:g}; give a rotated box "
                "as four corners, as in YOLO's OBB format"
            )
    if len(values) < 4 or len(values) % 2:
        raise ValueError(
            f"expected 'class x y width height' or a polygon, not {len(values) + 1} numbers; "
            "keypoints need kpt_shape in data.yaml"
        )
    if 2 <= max(values) < math.inf:
        hint = "; keypoints need kpt_shape in data.yaml" if len(values) > 4 else ""
        raise ValueError(f"coordinates must be fractions of the image size, not pixels{hint}")
    return cxcywh_to_xyxy(*values) if len(values) == 4 else compute_bounding_box(values)
