"""Export of detections as COCO JSON, GeoJSON and CSV counts."""

import csv
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mgdat_kit.images import Size
from mgdat_kit.images.georeference import image_points_to_lonlat, split_at_antimeridian
from mgdat_kit.structures import Detections
from mgdat_kit.utils.files import DETECTIONS_INFO
from mgdat_kit.utils.logging import logger

GeoJSONFeature = dict[str, Any]


def encode_coco(
    images: Sequence[tuple[str, Size, Detections]], class_names: Sequence[str]
) -> bytes:
    """Return a COCO dataset file with scores, from (file name, size, detections) per image."""
    image_entries: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id, (file_name, (width, height), detections) in enumerate(images, 1):
        image_entries.append(
            {"id": image_id, "file_name": file_name, "width": width, "height": height}
        )
        for (x1, y1, x2, y2), label, score in detections.iterate_rows():
            bbox = [round(value, 2) for value in (x1, y1, x2 - x1, y2 - y1)]
            annotation = {
                "id": len(annotations) + 1,
                "image_id": image_id,
                "category_id": label + 1,
                "bbox": bbox,
                "score": round(score, 6),
                "area": round(bbox[2] * bbox[3], 2),
                "iscrowd": 0,
            }
            annotations.append(annotation)
    coco = {
        "info": DETECTIONS_INFO,
        "images": image_entries,
        "categories": [{"id": index, "name": name} for index, name in enumerate(class_names, 1)],
        "annotations": annotations,
    }
    return encode_json_line(coco)


def encode_counts(images: Sequence[tuple[str, Sequence[int]]], class_names: Sequence[str]) -> bytes:
    """Return a CSV file with one row for each (image name, count per class)."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["image", *map(escape_formula, class_names)])
    writer.writerows([escape_formula(name), *counts] for name, counts in images)
    return text.getvalue().encode("utf-8-sig", "backslashreplace")  # Excel needs the BOM.


def escape_formula(cell: str) -> str:
    """Prefix an apostrophe to a cell that a spreadsheet would evaluate as a formula."""
    return "'" + cell if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def encode_geojson(features: Sequence[GeoJSONFeature]) -> bytes:
    return encode_json_line({"type": "FeatureCollection", "features": features})


def encode_json_line(value: Any) -> bytes:
    return json.dumps(value).encode() + b"\n"


def detections_to_features(
    image_path: Path, image_name: str, detections: Detections, class_names: Sequence[str]
) -> list[GeoJSONFeature] | None:
    """Convert boxes in image pixels to GeoJSON features in longitude and latitude.

    Returns None if the image has no georeference.
    """
    corners = detections.boxes[:, [0, 1, 0, 3, 2, 3, 2, 1, 0, 1]].reshape(-1, 2)
    lonlat = image_points_to_lonlat(image_path, corners)
    if lonlat is None:
        return None
    rings = lonlat.reshape(-1, 5, 2)
    valid_mask = np.isfinite(rings).all((1, 2))
    if not valid_mask.all():
        logger.warning(
            f"{image_path}: {(~valid_mask).sum():,} boxes have no longitude and latitude, "
            "and are omitted from the GeoJSON"
        )
    rows = detections[valid_mask].iterate_rows()
    return [
        {
            "type": "Feature",
            "geometry": make_polygon_geometry(ring),
            "properties": {
                "class": class_names[label],
                "score": round(score, 4),
                "image": image_name,
            },
        }
        for ring, (_, label, score) in zip(rings[valid_mask], rows, strict=True)
    ]


def make_polygon_geometry(corners: np.ndarray) -> dict[str, Any]:
    """Return an RFC 7946 geometry: counterclockwise, and split if it crosses the antimeridian.

    `corners` is a closed ring of longitudes and latitudes, (5, 2).
    """
    polygons = [[orient_ring(ring)] for ring in split_at_antimeridian(corners)]
    if len(polygons) == 1:
        return {"type": "Polygon", "coordinates": polygons[0]}
    return {"type": "MultiPolygon", "coordinates": polygons}


def orient_ring(ring: np.ndarray) -> list[list[float]]:
    """Return the closed (N, 2) `ring` counterclockwise, rounded to 9 decimals (0.1 mm)."""
    x, y = (ring - ring[0]).T
    is_clockwise = x[:-1] @ y[1:] < x[1:] @ y[:-1]  # The sign of the shoelace formula.
    return (ring[::-1] if is_clockwise else ring).round(9).tolist()
