"""One image during inference: its tiles, their pixels and their detections."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from mgdat_kit.data.resize_policy import ResizeParams
from mgdat_kit.images import Region, Size, read_scaled
from mgdat_kit.structures import Detections, Sample
from mgdat_kit.tiles import compute_tile_regions, merge_tile_detections
from mgdat_kit.utils.errors import InputError

TILE_OVERLAP_FRACTION = 0.25  # of --size

Tile = tuple[tuple["ImageJob", Region, Size], np.ndarray]  # (job, region, resized size), pixels


@dataclass
class ImageJob:
    """The state of one image during inference. Sizes and regions are in image pixels.

    Under torchrun, finished jobs are pickled and sent to every process.
    """

    size: Size = (0, 0)
    gsd: float = 0  # in m/px, as the image or its labels state it; 0 if unknown
    resize_params: ResizeParams | None = None  # None if the image cannot be opened
    regions: list[Region] = field(default_factory=list)  # of the tiles
    overlap: int = 0
    proposal_multiplier: int = 1
    tile_detections: dict[Region, Detections] = field(default_factory=dict)
    error: InputError | None = None  # set if the image is unreadable

    def plan_tiles(self, resize_params: ResizeParams, model_side: int) -> None:
        """Choose the tiles for a model whose --size is `model_side`."""
        self.resize_params = resize_params
        if resize_params.resize_short_side:
            self.regions = [(0, 0, *self.size)]
            return
        self.overlap = max(1, round(TILE_OVERLAP_FRACTION * model_side / resize_params.factor))
        self.regions = compute_tile_regions(self.size, self.overlap)
        # A tile gets proposals in proportion to its area.
        _, _, width, height = self.regions[0]
        relative_area = width * height * (resize_params.factor / model_side) ** 2
        self.proposal_multiplier = max(1, round(relative_area))

    def read_tiles(self, sample: Sample, zoom: float) -> Iterator[Tile]:
        """Yield the tiles of `sample` at `zoom` times the resize factor, or set `error`."""
        if self.resize_params is None:
            return
        factor, _, is_whole_image = self.resize_params
        try:
            with sample.open() as reader:
                for region in self.regions:
                    pixels = read_scaled(reader, factor * zoom * reader.axis_scales, region)
                    is_uniform = pixels.getcolors(1) is not None  # such as nodata
                    if is_whole_image or not is_uniform:
                        yield (self, region, pixels.size), np.asarray(pixels)
        except InputError as error:
            self.error = error

    def merge_detections(self) -> Detections:
        """Return the image's detections by descending score, or raise `error`."""
        if self.error:
            raise self.error
        detections_per_tile = [
            self.tile_detections.get(region, Detections.empty()) for region in self.regions
        ]
        return merge_tile_detections(detections_per_tile, self.regions, self.overlap)
