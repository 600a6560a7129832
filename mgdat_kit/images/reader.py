"""Listing, opening and resizing images, with Pillow or GDAL as the file requires."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import Image

from mgdat_kit.images.base import ImageReader, Region, Size
from mgdat_kit.images.cache import IMAGE_CACHE, get_file_version
from mgdat_kit.images.decoding import (
    DECODER_ERRORS,
    PILLOW_SUFFIXES,
    RASTER_SUFFIXES,
    has_rasterio,
    open_raster,
    open_with_pillow,
    wrap_decoder_errors,
)
from mgdat_kit.images.georeference import read_georeference
from mgdat_kit.images.pillow_reader import (
    MAX_DECODED_PIXELS,
    PillowReader,
    get_exif_orientation,
    is_pillow_compatible,
)
from mgdat_kit.images.raster import RasterReader
from mgdat_kit.utils.errors import InputError
from mgdat_kit.utils.files import filter_by_suffix, list_files

# The suffixes that a directory listing includes. A VRT would repeat the pixels of its sources.
IMAGE_SUFFIXES = PILLOW_SUFFIXES | RASTER_SUFFIXES


def is_rotated_photograph(path: Path) -> bool:
    """Return whether `path` has an EXIF orientation, which GDAL ignores, and no georeference."""
    with suppress(InputError, *DECODER_ERRORS), path.open("rb") as file:
        return get_exif_orientation(open_with_pillow(file)) != 1 and not read_georeference(path)
    return False


def make_pillow_reader(path: Path) -> PillowReader | None:
    """Return a reader for `path`, or None if GDAL must read it."""
    is_raster = path.suffix.lower() not in PILLOW_SUFFIXES
    if is_raster and has_rasterio():
        key = get_file_version(path), "is rotated"
        if not IMAGE_CACHE.get(key, lambda: is_rotated_photograph(path), cache_immediately=True):
            return None
    with wrap_decoder_errors(path), path.open("rb") as file:
        try:
            image = open_with_pillow(file)
        except ValueError:
            if is_raster:
                return None
            raise
        reader = PillowReader(image, path) if is_pillow_compatible(image) else None
    if reader and image.width * image.height > MAX_DECODED_PIXELS:
        raise InputError(
            f"{path} is {image.width:,} x {image.height:,}, over the limit of "
            f"{MAX_DECODED_PIXELS:,} pixels: save it as a tiled TIFF"
        )
    return reader


@contextmanager
def open_image(path: Path, bands: Sequence[int] = ()) -> Iterator[ImageReader]:
    """Open an image without decoding it.

    `bands` are the 1-based red, green and blue bands of a raster that does not declare them.
    Raises `ImageReadError` for a missing or corrupt file, and `InputError` for one that exceeds a
    limit, is ambiguous or needs rasterio.
    """
    if pillow_reader := make_pillow_reader(path):
        yield pillow_reader
        return
    with open_raster(path) as dataset:
        yield RasterReader(dataset, () if path.suffix.lower() in PILLOW_SUFFIXES else bands)


def list_images(directory: Path, problems: list[str] | None = None) -> list[Path]:
    """List the images among `list_files(directory, problems)`."""
    return filter_by_suffix(list_files(directory, problems), *IMAGE_SUFFIXES)


def compute_short_side_factor(size: Size, short_side: int) -> float:
    """Return the factor that resizes to `short_side`, with a long side of at most 8 times that."""
    return short_side / max(min(size), max(size) / 8)


def read_scaled(
    image: ImageReader, scale: float | np.ndarray, region: Region | None = None
) -> Image.Image:
    """Return `region` (by default the whole image) as RGB, resized by `scale`.

    `scale` is one factor, or the factors of x and y.
    """
    x1, y1, x2, y2 = region = region or (0, 0, *image.size)
    width, height = np.multiply((x2 - x1, y2 - y1), scale).round().clip(1).astype(int).tolist()
    return image.read(region, (width, height))
