"""Conversion of polygons and rotated boxes to axis-aligned boxes."""

import math
from collections.abc import Sequence

Box = tuple[float, float, float, float]  # x1, y1, x2, y2


def compute_bounding_box(coordinates: Sequence[float]) -> Box:
    """Return the bounding box of the polygon x1, y1, x2, y2, ...; NaN if any is not finite."""
    if not all(map(math.isfinite, coordinates)):
        return (math.nan,) * 4
    xs, ys = coordinates[::2], coordinates[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def enclose_rotated_box(box: Box, radians: float) -> Box:
    """Return the bounding box of `box` rotated about its center by `radians`."""
    if not radians:
        return box
    x1, y1, x2, y2 = box
    cos, sin = abs(math.cos(radians)), abs(math.sin(radians))
    width = (x2 - x1) * cos + (y2 - y1) * sin
    height = (x2 - x1) * sin + (y2 - y1) * cos
    return cxcywh_to_xyxy((x1 + x2) / 2, (y1 + y2) / 2, width, height)


def cxcywh_to_xyxy(center_x: float, center_y: float, width: float, height: float) -> Box:
    return center_x - width / 2, center_y - height / 2, center_x + width / 2, center_y + height / 2
