"""Georeferences: conversion between pixel and map coordinates, and the ground sample distance."""

import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from mgdat_kit.images.cache import IMAGE_CACHE, get_file_version
from mgdat_kit.images.decoding import (
    PILLOW_SUFFIXES,
    gdal_environment,
    has_rasterio,
    open_raster,
)
from mgdat_kit.utils.errors import InputError, wrap_parse_errors
from mgdat_kit.utils.logging import logger

WGS84_CRS = "EPSG:4326"  # rasterio's axis order is always longitude, latitude.
GEOCENTRIC_CRS = "EPSG:4978"  # Cartesian coordinates in metres.
SQUARE_PIXEL_TOLERANCE = 0.01  # Web Mercator's pixels are up to 0.7% wider than they are high.
PACIFIC_CRS = "+proj=eqc +lon_0=180 +datum=WGS84"  # Continuous across the antimeridian.


def reproject_points(points: np.ndarray, source_crs: Any, target_crs: Any) -> np.ndarray:
    """Reproject (N, 2) points. Those outside the domain of either CRS become non-finite."""
    from rasterio import _err, warp  # rasterio has no public name for GDAL's errors.

    try:
        return np.array(warp.transform(source_crs, target_crs, *points.T)).T
    except _err.CPLE_NotSupportedError as error:
        raise ValueError(f"there is no transformation from {source_crs} to {target_crs}") from error
    except _err.CPLE_BaseError:  # One invalid point fails the whole call, so bisect.
        if len(points) == 1:
            return np.full((1, 2), np.nan)
        halves = np.array_split(points, 2)
        return np.concatenate([reproject_points(half, source_crs, target_crs) for half in halves])


def split_at_antimeridian(ring: np.ndarray) -> list[np.ndarray]:
    """Split a closed (N, 2) ring of longitudes and latitudes into its parts on each side of 180.

    Returns closed rings of either orientation: `[ring]` if it does not cross the antimeridian.
    """
    from rasterio import warp

    if np.ptp(ring[:, 0]) <= 180:
        return [ring]
    # GDAL splits a polygon only when it transforms it from a projected CRS.
    projected_ring = reproject_points(ring, WGS84_CRS, PACIFIC_CRS).tolist()
    polygon = {"type": "Polygon", "coordinates": [projected_ring]}
    geometry = warp.transform_geom(PACIFIC_CRS, WGS84_CRS, polygon)
    parts = geometry["coordinates"]
    return [np.array(part[0]) for part in ([parts] if geometry["type"] == "Polygon" else parts)]


class PixelSize(NamedTuple):
    """The size of a pixel on the ground."""

    gsd: float = 0.0  # The square root of its area, in metres. 0 if unknown.
    aspect_ratio: float = 1.0  # Its width divided by its height.


class Georeference(NamedTuple):
    """The position of an image on the earth. Points are (N, 2) arrays of x, y."""

    transform: Any  # From pixels to `crs`: an affine transform, ground control points or RPCs.
    crs: Any
    size: tuple[int, int]  # The image's width and height.
    elevation: float = 0  # In metres. Only RPCs depend on it.

    def pixel_to_crs(self, pixels: np.ndarray) -> np.ndarray:
        from rasterio.transform import xy

        columns, rows = pixels.T
        elevations = np.full(len(pixels), self.elevation)
        return np.array(xy(self.transform, rows, columns, elevations, offset="ul")).T

    def pixel_to_lonlat(self, pixels: np.ndarray) -> np.ndarray:
        """Return longitudes in [-180, 180] and latitudes, or NaN for a pixel off the earth."""
        points = reproject_points(self.pixel_to_crs(pixels), self.crs, WGS84_CRS)
        is_on_earth = np.isfinite(points[:, 0]) & (abs(points[:, 1]) <= 90)
        points[~is_on_earth] = np.nan
        needs_wrapping = abs(points[:, 0]) > 180
        points[needs_wrapping, 0] = (points[needs_wrapping, 0] + 180) % 360 - 180
        return points

    def crs_to_pixel(self, points: np.ndarray, crs: Any) -> np.ndarray:
        """Convert `points` in `crs` to pixels. One that cannot be reprojected lands far outside."""
        from rasterio.transform import rowcol

        x, y = np.nan_to_num(reproject_points(points, crs, self.crs), nan=1e30, posinf=1e30).T
        if self.crs.is_geographic:  # Unwrap longitudes to within 180 degrees of the raster.
            center_longitude = self.pixel_to_crs(np.array([self.size]) / 2)[0, 0]
            x = x + 360 * np.round((center_longitude - x) / 360)
        elevations = np.full(len(points), self.elevation)
        rows, columns = rowcol(self.transform, x, y, elevations, op=np.positive)  # No rounding.
        return np.stack([columns, rows], 1)

    def compute_pixel_size(self) -> PixelSize:
        """Return the size of the central pixel on the WGS 84 ellipsoid."""
        from rasterio import warp

        corners = self.pixel_to_lonlat(np.array(self.size) / 2 + [(0, 0), (1, 0), (0, 1)])
        if np.isnan(corners).any():
            return PixelSize()
        origin, right, below = np.transpose(
            warp.transform(WGS84_CRS, GEOCENTRIC_CRS, *corners.T, zs=np.zeros(3))
        )
        area = np.linalg.norm(np.cross(right - origin, below - origin))
        if not area:
            return PixelSize()
        aspect_ratio = float(np.linalg.norm(right - origin) / np.linalg.norm(below - origin))
        is_square = abs(aspect_ratio - 1) <= SQUARE_PIXEL_TOLERANCE
        gsd = float(f"{np.sqrt(area):.3g}")  # Further digits are projection distortion.
        return PixelSize(gsd, 1.0 if is_square else aspect_ratio)


def find_georeference_files(path: Path) -> list[Path]:
    """Return the image and its sidecars, or nothing for a photograph without a sidecar."""
    stem, suffix = os.path.splitext(path)
    world_suffixes = (suffix[:2] + suffix[-1:] + "w", suffix + "w", ".wld")
    suffixes = [suffix + ".aux.xml", ".prj", *world_suffixes, *map(str.upper, world_suffixes)]
    sidecars = [Path(stem + ending) for ending in suffixes if os.path.exists(stem + ending)]
    return [path, *sidecars] if sidecars or suffix.lower() not in PILLOW_SUFFIXES else []


@gdal_environment()
def parse_georeference(dataset: Any) -> Georeference | None:
    """Return a rasterio dataset's georeference, or None. Raise `ValueError` if it is invalid."""
    from rasterio.crs import CRS

    size = dataset.width, dataset.height
    gcps, gcp_crs = dataset.gcps
    if not dataset.transform.is_identity and (dataset.crs or not (gcp_crs or dataset.rpcs)):
        crs, prj_path = dataset.crs, Path(dataset.name).with_suffix(".prj")
        if not crs and prj_path.exists():
            crs = CRS.from_user_input(prj_path.read_text("utf-8-sig").strip())
        georeference = Georeference(dataset.transform, crs, size)
    elif gcps:
        georeference = Georeference(gcps, gcp_crs, size)
    elif rpcs := dataset.rpcs:
        georeference = Georeference(rpcs, CRS.from_user_input(WGS84_CRS), size, rpcs.height_off)
    else:
        return None

    crs, remedy = georeference.crs, "set the correct CRS with gdal_edit -a_srs"
    if not (crs and (crs.is_projected or crs.is_geographic)):
        raise ValueError(f"it has no coordinate system on the earth; {remedy}")
    if dataset.tags().get("EXIF_Orientation", "1") not in ("0", "1"):
        raise ValueError("a GIS ignores its EXIF orientation; remove that tag")
    if 0 < len(gcps) < 3 or dataset.transform.is_degenerate:
        raise ValueError("its geotransform or ground control points are degenerate")
    [(x, y)] = georeference.pixel_to_crs(np.array([size]) / 2)
    if crs.is_geographic and not (abs(x) <= 360 and abs(y) <= 90):
        raise ValueError(f"its CRS is in degrees, but its centre is {x:.0f}, {y:.0f}; {remedy}")
    return georeference


def read_georeference(path: Path, dataset: Any = None) -> Georeference | None:
    """Return the image's georeference, or None. Raise `InputError` if it is invalid.

    `dataset` is the image's rasterio dataset, if it is already open.
    """

    def parse_file() -> Georeference | Literal[False]:  # The cache cannot store None.
        with (
            nullcontext(dataset) if dataset else open_raster(path) as opened_dataset,
            wrap_parse_errors(path, "correctly georeferenced"),
        ):
            return parse_georeference(opened_dataset) or False

    if not (files := find_georeference_files(path)):
        return None
    key = *map(get_file_version, files), "georeference"
    return IMAGE_CACHE.get(key, parse_file, cache_immediately=True) or None


def image_points_to_lonlat(path: Path, points: np.ndarray) -> np.ndarray | None:
    """Convert (N, 2) pixels to longitude and latitude. Return None without a georeference."""
    if not has_rasterio() and find_georeference_files(path):
        logger.warning(f"if {path} is georeferenced, GeoJSON needs rasterio: pip install rasterio")
        return None
    if not (georeference := read_georeference(path)):
        return None
    with wrap_parse_errors(path, "correctly georeferenced"):
        return georeference.pixel_to_lonlat(points) if len(points) else points


def read_pixel_size(path: Path, dataset: Any = None) -> PixelSize:
    """Return the pixel size by `read_georeference`, or the defaults without a valid one."""

    def compute_pixel_size() -> PixelSize:
        try:
            georeference = read_georeference(path, dataset)
            return georeference.compute_pixel_size() if georeference else PixelSize()
        except (InputError, ValueError):  # Reported when coordinates are converted.
            return PixelSize()

    if not (files := find_georeference_files(path)):
        return PixelSize()
    key = *map(get_file_version, files), "pixel size"
    return IMAGE_CACHE.get(key, compute_pixel_size, cache_immediately=True)
