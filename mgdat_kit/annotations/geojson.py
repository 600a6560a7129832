"""GeoJSON annotation files: features as boxes in the pixels of georeferenced images."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mgdat_kit.images.georeference import WGS84_CRS, Georeference, reproject_points
from mgdat_kit.structures import Sample
from mgdat_kit.utils.errors import InputError, import_optional, wrap_parse_errors

DEFAULT_CLASS_FIELDS = ("class", "class_name", "classname", "label", "category")
MAX_BOX_SIDE = 1e9  # In pixels. A larger box has a vertex that could not be reprojected.
# An image's corners in units of its size, padded because GCP and RPC transforms are nonlinear.
PADDED_CORNERS = np.array([(-0.1, -0.1), (1.1, -0.1), (1.1, 1.1), (-0.1, 1.1)])


class MissingClassFieldError(InputError):
    """No property of a layer's features holds a class. The layer may be a footprint."""


class Feature(NamedTuple):
    """One object. Each polygon of a GeoJSON MultiPolygon is a separate one."""

    class_name: str
    points: np.ndarray  # (N, 2) vertices in the collection's CRS.
    is_difficult: bool
    image_name: str  # The `image` property that detect.py writes; empty if absent.


@dataclass
class FeatureCollection:
    path: Path
    crs: str
    class_field: str
    features: list[Feature]
    # By raster CRS, the (N, 2) centers and half extents of the features.
    extents_by_crs: dict[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)

    def find_nearby_features(self, georeference: Georeference) -> list[Feature]:
        """Return a superset of the features that intersect an image, by comparing extents.

        The features are reprojected once per CRS, not once per image.
        """
        key = georeference.crs.to_wkt()
        if key not in self.extents_by_crs:
            with wrap_parse_errors(self.path, "a layer that can be reprojected"):
                points = reproject_points(stack_points(self.features), self.crs, georeference.crs)
            points[~np.isfinite(points)] = np.nan
            minima, maxima = compute_feature_bounds(self.features, points)
            self.extents_by_crs[key] = (minima + maxima) / 2, (maxima - minima) / 2
        centers, half_extents = self.extents_by_crs[key]

        corners = georeference.pixel_to_crs(PADDED_CORNERS * georeference.size)
        image_x, image_y = (corners.min(0) + corners.max(0)) / 2
        half_width, half_height = np.ptp(corners, axis=0) / 2
        [indices] = np.nonzero(abs(centers[:, 1] - image_y) <= half_extents[:, 1] + half_height)
        x_offsets = centers[indices, 0] - image_x
        if georeference.crs.is_geographic:
            x_offsets = (x_offsets + 180) % 360 - 180
        indices = indices[abs(x_offsets) <= half_extents[indices, 0] + half_width]
        return [self.features[index] for index in indices]

    def to_sample(
        self, image_path: Path, georeference: Georeference | None, features: Sequence[Feature]
    ) -> Sample:
        """Return the sample of those `features` that intersect the image or have an image name."""
        sample = Sample(image_path.stem, self.path, image_path)
        if not features:
            return sample
        if not georeference:
            raise InputError(
                f"{self.path} has map coordinates, but {image_path} has no georeference"
            )
        with wrap_parse_errors(self.path, f"a layer that can be projected onto {image_path}"):
            pixels = georeference.crs_to_pixel(stack_points(features), self.crs)
        minima, maxima = compute_feature_bounds(features, pixels)
        intersection_mask = np.all(
            (maxima > 0) & (minima < georeference.size) & (maxima - minima < MAX_BOX_SIDE), axis=1
        )
        boxes = np.hstack([minima, maxima]).round(3)
        objects = [
            (feature.class_name, box, feature.is_difficult)
            for feature, box, intersects in zip(features, boxes, intersection_mask, strict=True)
            if intersects or feature.image_name
        ]
        return sample.with_objects(objects)


def stack_points(features: Sequence[Feature]) -> np.ndarray:
    return np.concatenate([feature.points for feature in features])


def compute_feature_bounds(
    features: Sequence[Feature], points: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the features' (N, 2) minima and maxima over `points`, their transformed vertices."""
    start_indices = np.cumsum([0, *(len(feature.points) for feature in features[:-1])])
    return np.minimum.reduceat(points, start_indices), np.maximum.reduceat(points, start_indices)


def read_geojson(path: Path, document: Any, class_field: str = "") -> FeatureCollection:
    """Parse `document`, the JSON of `path`.

    The class is the property `class_field` or, if no feature has that, one of the default fields.
    """
    with wrap_parse_errors(path, "a GeoJSON label file"):
        records = [document] if document["type"] == "Feature" else document["features"]
        property_rows = [
            {key.lower(): value for key, value in (record.get("properties") or {}).items()}
            for record in records
        ]
        if records:
            class_field = select_class_field(property_rows, class_field)
        crs = parse_crs(document)
        features = []
        for number, (record, properties) in enumerate(zip(records, property_rows, strict=True), 1):
            class_value = properties.get(class_field.lower())
            class_name = "" if class_value is None else str(class_value).strip()
            is_difficult = str(properties.get("difficult")).lower() in ("1", "true")
            image_name = str(properties.get("image") or "")
            for points in split_geometry(record["geometry"]):
                if not class_name:
                    raise ValueError(f"feature {number} has no {class_field}; fill it in")
                if crs == WGS84_CRS and not (abs(points) <= (360, 90)).all():
                    raise ValueError(
                        f"feature {number} is not in longitude and latitude, and the file "
                        "declares no CRS; export it again as EPSG:4326"
                    )
                features.append(Feature(class_name, points, is_difficult, image_name))
    import_optional("rasterio", "rasterio", f"Reading {path}")
    return FeatureCollection(path, crs, class_field, features)


def select_class_field(property_rows: Sequence[Mapping[str, Any]], class_field: str) -> str:
    """Return the first of `class_field` and the default fields that any feature has."""
    present_fields = {key for properties in property_rows for key in properties}
    for name in (class_field, *DEFAULT_CLASS_FIELDS):
        if name and name.lower() in present_fields:
            return name
    raise MissingClassFieldError(
        f"its features have no field called {class_field or 'class'}. If it holds labels, pass "
        f"--class-field NAME. Its fields: {', '.join(sorted(present_fields)) or 'none'}"
    )


def split_geometry(geometry: Mapping[str, Any] | None) -> list[np.ndarray]:
    """Return the (N, 2) vertices of each object in `geometry`; none if it is null or empty."""
    if not geometry:
        return []
    if geometry.get("type") == "GeometryCollection":
        return [part for member in geometry["geometries"] for part in split_geometry(member)]
    coordinates = geometry.get("coordinates") or []
    polygons = coordinates if geometry.get("type") == "MultiPolygon" else [coordinates]
    parts = [np.array(points) for polygon in polygons if (points := list(iterate_points(polygon)))]
    # RFC 7946 splits one polygon that crosses the antimeridian into two.
    if len(parts) == 2 and all((abs(part[:, 0]) == 180).any() for part in parts):
        return [np.concatenate(parts)]
    return parts


def iterate_points(coordinates: list[Any]) -> Iterator[tuple[float, float]]:
    """Yield the x, y of each position in nested coordinate lists."""
    if coordinates and not isinstance(coordinates[0], list):
        yield float(coordinates[0]), float(coordinates[1])
    else:
        for child in coordinates:
            yield from iterate_points(child)


def parse_crs(document: Mapping[str, Any]) -> str:
    """Return the CRS in the `crs` member that QGIS and GDAL write, else RFC 7946's WGS 84."""
    if not document.get("crs"):
        return WGS84_CRS
    properties = document["crs"]["properties"]
    return f"EPSG:{properties['code']}" if "code" in properties else properties["name"]
