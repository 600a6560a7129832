"""The GDAL reader: TIFF, JPEG 2000 and other rasters of any bit depth and size, read by block."""

import functools
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mgdat_kit.images.base import ImageReader, Region, Size
from mgdat_kit.images.cache import IMAGE_CACHE, get_file_version
from mgdat_kit.images.decoding import gdal_environment, wrap_decoder_errors
from mgdat_kit.images.stretch import apply_stretch, compute_stretch_limits
from mgdat_kit.utils.errors import InputError
from mgdat_kit.utils.logging import logger

Window = tuple[tuple[int, int], tuple[int, int]]  # The ranges of rows and of columns.

RGB_NAMES = ("red", "green", "blue")
MAX_RASTER_SIDE = 200_000
MIN_BLOCK_SIDE = 256
MAX_STRIP_PIXELS = 2_000_000
MAX_REDUCTION = 64  # Bounds the memory of a block, whose sides are multiples of the reduction.
SAMPLE_WINDOW_SIDE = 32


@functools.cache  # Once per directory.
def warn_bands_ignored(directory: Path) -> None:
    logger.warning(f"--bands is not applied to the rasters in {directory} that declare RGB bands")


def compute_sample_windows(size: Size, grid_side: int) -> list[Window]:
    """Return up to `grid_side` x `grid_side` evenly spaced windows. They cover a small raster."""

    def compute_ranges(length: int) -> list[tuple[int, int]]:
        if length <= grid_side * SAMPLE_WINDOW_SIDE:
            return [(0, length)]
        centers = (np.arange(grid_side) + 0.5) * length / grid_side
        starts = (centers - SAMPLE_WINDOW_SIDE / 2).astype(int).tolist()
        return [(start, start + SAMPLE_WINDOW_SIDE) for start in starts]

    return list(itertools.product(compute_ranges(size[1]), compute_ranges(size[0])))


def validate_raster(dataset: Any) -> None:
    """Raise `InputError` if a rasterio dataset is too large, or is a stack of TIFF pages."""
    if max(dataset.shape) > MAX_RASTER_SIDE:
        raise InputError(
            f"{dataset.name} is over the limit of {MAX_RASTER_SIDE:,} pixels a side: "
            "split it into tiles"
        )
    # GDAL describes each page as "Page 1 (640P x 480L x 3B)". A smaller one is a thumbnail.
    page_descriptions = " ".join(dataset.tags(ns="SUBDATASETS").values())
    page_count = page_descriptions.count(f"({dataset.width}P x {dataset.height}L")
    if page_count > 1:
        raise InputError(
            f"{dataset.name} has {page_count} pages of the same size: save them as separate "
            "images, or as the bands of one page (gdal_merge -separate)"
        )


class RasterReader(ImageReader):
    """Reads a rasterio `dataset` in blocks, which are converted to 8-bit RGB and cached.

    `bands` are the 1-based red, green and blue bands of a raster that does not declare them.
    GDAL only reads at full resolution. Its resampling would make the pixels depend on the file's
    overviews, and on infrared bands that are tagged as alpha.
    """

    path: Path

    @gdal_environment()
    def __init__(self, dataset: Any, bands: Sequence[int]) -> None:
        validate_raster(dataset)
        self.dataset, self.path = dataset, Path(dataset.name)
        self.file_version = get_file_version(self.path)
        self.size = dataset.width, dataset.height
        self.band_types = [interpretation.name for interpretation in dataset.colorinterp]
        self.bands = self.select_rgb_bands(list(bands))
        self.previous_blocks: dict[tuple[Window, int], Image.Image] = {}  # Of the last `read`.

    def select_rgb_bands(self, requested_bands: list[int]) -> list[int]:
        """Return the declared RGB bands, else `requested_bands`, else the only possible ones."""
        band_types, band_count = self.band_types, len(self.band_types)
        invalid_bands = [band for band in requested_bands if not 1 <= band <= band_count]
        is_request_valid = bool(requested_bands) and not invalid_bands
        if set(RGB_NAMES) <= set(band_types):
            declared_bands = [band_types.index(name) + 1 for name in RGB_NAMES]
            # GDAL tags any four 8-bit bands as RGBA. A false alpha band reveals that default.
            if is_request_valid and "alpha" in band_types and not self.alpha_band:
                return requested_bands
            if requested_bands and requested_bands != declared_bands:
                warn_bands_ignored(self.path.parent)
            return declared_bands
        if band_count and band_types[1:] in ([], ["alpha"]):
            return [1, 1, 1]
        if is_request_valid:
            return requested_bands
        if band_count >= 3 and band_types[3:] in ([], ["alpha"]):
            return [1, 2, 3]
        if invalid_bands:
            raise InputError(
                f"{self.path} has {band_count} bands, numbered from 1, "
                f"but --bands asks for {invalid_bands[0]}"
            )
        raise InputError(
            f"{self.path} has {band_count} bands and does not declare which are red, green and "
            "blue: specify them, as in --bands 3 2 1"
        )

    @functools.cached_property
    def alpha_band(self) -> int:
        """The 1-based alpha band, or 0 if there is none. Infrared is often tagged as alpha."""
        if "alpha" not in self.band_types:
            return 0
        band = self.band_types.index("alpha") + 1

        def is_binary_mask() -> bool:
            windows = compute_sample_windows(self.size, grid_side=8)
            with wrap_decoder_errors(self.path):
                values = np.array([self.dataset.read(band, window=window) for window in windows])
            return bool(np.isin(values, (255, 65535)).sum() > 0.9 * np.count_nonzero(values))

        key = self.file_version, "alpha"
        return band if IMAGE_CACHE.get(key, is_binary_mask, cache_immediately=True) else 0

    def read_values(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """Return the values of `window`, (3, H, W), in the file's units, and its mask, (H, W)."""
        mask_flags = {flag.name for flag in self.dataset.mask_flag_enums[self.bands[0] - 1]}
        has_mask, alpha_band = mask_flags.isdisjoint({"all_valid", "alpha"}), self.alpha_band
        with wrap_decoder_errors(self.path):
            values = self.dataset.read(self.bands, window=window)
            band_masks = self.dataset.read_masks(self.bands, window=window) if has_mask else None
            alpha = self.dataset.read(alpha_band, window=window) if alpha_band else None

        if values.dtype.kind == "c":
            values = abs(values)
        valid_mask = np.isfinite(values).all(0)
        if band_masks is not None:
            # A valid colour can equal a nodata value of 0 or 255 in some of its bands.
            is_nodata_in_range = values.dtype == np.uint8 or self.dataset.nodata == 0
            valid_mask &= band_masks.any(0) if is_nodata_in_range else band_masks.all(0)
        if alpha is not None:
            valid_mask &= alpha > 0
        return values, valid_mask

    def sample_values(self, windows: list[Window], stride: int) -> np.ndarray:
        """Return the valid pixels, (3, N), in every `stride`-th row and column of `windows`."""
        samples = [
            values[:, ::stride, ::stride][:, valid_mask[::stride, ::stride]]
            for values, valid_mask in map(self.read_values, windows)
        ]
        return np.concatenate(samples, axis=1)

    @functools.cached_property
    def stretch_limits(self) -> np.ndarray:
        """The black and white points, (2, 3), of the whole scene, so that all tiles agree."""

        def measure_limits() -> np.ndarray:
            values = self.sample_values(compute_sample_windows(self.size, grid_side=32), stride=1)
            if (values == values[:, :1]).all():  # Any data lies between the sampled windows.
                windows = self.list_block_windows((0, 0, *self.size), reduction=1)
                values = self.sample_values(windows, stride=math.ceil(max(self.size) / 1024))
            return compute_stretch_limits(values)

        key = self.file_version, *self.bands, "stretch"
        return IMAGE_CACHE.get(key, measure_limits, cache_immediately=True)

    def read_block(self, window: Window, reduction: int) -> Image.Image:
        """Return `window` as RGB, with nodata in black, downscaled by `reduction`."""
        values, valid_mask = self.read_values(window)
        if self.band_types[0] == "palette":
            palette = np.array(list(self.dataset.colormap(1).values()), np.uint8)
            values = palette.T[:3, values[0]]
        elif values.dtype != np.uint8 or "NBITS" in self.dataset.tags(1, "IMAGE_STRUCTURE"):
            values = apply_stretch(values, self.stretch_limits)
        block = Image.merge("RGB", [Image.fromarray(band) for band in values * valid_mask])
        return block.reduce(reduction) if reduction > 1 else block

    def get_block(self, window: Window, reduction: int) -> Image.Image:
        """Return `read_block(window, reduction)`, from memory if possible.

        Only a reader's first `read` adds to the process-wide cache. Training opens a reader for
        each crop. Inference reads all tiles with one, and needs only the previous tile's blocks.
        """
        key = self.file_version, *self.bands, window, reduction
        if not self.previous_blocks:
            return IMAGE_CACHE.get(key, lambda: self.read_block(window, reduction))
        block = self.previous_blocks.get((window, reduction)) or IMAGE_CACHE.peek(key)
        return block or self.read_block(window, reduction)

    def list_block_windows(self, bounds: Sequence[int], reduction: int) -> list[Window]:
        """List the blocks that intersect `bounds`: x1, y1, x2, y2 in the file's pixels.

        Blocks start at multiples of `reduction`, so that they can be downscaled separately.
        """
        height, width = np.maximum(self.dataset.block_shapes[0], MIN_BLOCK_SIDE).tolist()
        if width >= self.size[0]:  # A strip can only be decoded whole.
            height = min(MIN_BLOCK_SIDE, max(16, MAX_STRIP_PIXELS // width))

        def compute_ranges(axis: int, block_side: int) -> list[tuple[int, int]]:
            step = math.ceil(block_side / reduction) * reduction
            starts = range(bounds[axis] // step * step, bounds[axis + 2], step)
            return [(start, min(start + step, self.size[axis])) for start in starts]

        return list(itertools.product(compute_ranges(1, height), compute_ranges(0, width)))

    @gdal_environment()
    def read(self, region: Region, size: Size) -> Image.Image:
        # Blocks are reduced by a power of two, to at least twice the resolution of `size`.
        corners = np.reshape(region, (2, 2)).clip(0, self.size)
        downscaling = (corners[1] - corners[0]) / size
        reduction = min(2 ** max(0, int(math.log2(downscaling.min() / 2))), MAX_REDUCTION)
        filter_support = downscaling + reduction
        start = np.floor((corners[0] - filter_support).clip(0) / reduction)
        stop = np.ceil((corners[1] + filter_support).clip(max=self.size) / reduction)
        mosaic = self.read_mosaic([*map(int, start), *map(int, stop)], reduction)
        x1, y1, x2, y2 = (corners / reduction - start).ravel().tolist()
        return mosaic.resize(size, Image.Resampling.BILINEAR, (x1, y1, x2, y2))

    def read_mosaic(self, bounds: Sequence[int], reduction: int) -> Image.Image:
        """Assemble `bounds` from blocks. It is x1, y1, x2, y2 in pixels after `reduction`."""
        x1, y1, x2, y2 = bounds
        mosaic, blocks = Image.new("RGB", (x2 - x1, y2 - y1)), {}
        for window in self.list_block_windows([edge * reduction for edge in bounds], reduction):
            (top, _), (left, _) = window
            blocks[window, reduction] = block = self.get_block(window, reduction)
            mosaic.paste(block, (left // reduction - x1, top // reduction - y1))
        self.previous_blocks = blocks
        return mosaic
