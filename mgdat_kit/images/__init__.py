"""Image input: the Pillow reader, the raster reader, georeferences and the decode cache."""

from mgdat_kit.images.base import ImageReader, Region, Size
from mgdat_kit.images.decoding import RASTER_SUFFIXES
from mgdat_kit.images.pillow_reader import PillowReader
from mgdat_kit.images.raster import RasterReader
from mgdat_kit.images.reader import (
    IMAGE_SUFFIXES,
    compute_short_side_factor,
    list_images,
    open_image,
    read_scaled,
)

__all__ = [
    "IMAGE_SUFFIXES",
    "RASTER_SUFFIXES",
    "ImageReader",
    "PillowReader",
    "RasterReader",
    "Region",
    "Size",
    "compute_short_side_factor",
    "list_images",
    "open_image",
    "read_scaled",
]
