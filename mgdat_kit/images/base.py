"""The interface of the Pillow and GDAL readers."""

import abc
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mgdat_kit.images.dota_gsd import read_dota_gsd
from mgdat_kit.images.georeference import PixelSize, read_pixel_size

Region = tuple[float, float, float, float]  # x1, y1, x2, y2 in pixels.
Size = tuple[int, int]  # Width and height in pixels.


class ImageReader(abc.ABC):
    """An open image. `size`, regions, boxes and the georeference share one coordinate frame."""

    path: Path | None  # None for an image in memory.
    size: Size
    dataset: Any = None  # The rasterio dataset, if GDAL reads the image.
    orientation = 1  # The EXIF orientation that the reader applies.

    @abc.abstractmethod
    def read(self, region: Region, size: Size) -> Image.Image:
        """Return `region` as 8-bit RGB, resized to `size`, with nodata in black."""

    @property
    def gsd(self) -> float:
        """The GSD in m/px from the georeference or else a DOTA label file, or 0 if unknown."""
        if not self.path:
            return 0.0
        return read_pixel_size(self.path, self.dataset).gsd or read_dota_gsd(self.path)

    @property
    def axis_scales(self) -> np.ndarray:
        """The x and y resize factors, (2,), that make pixels square and preserve their area."""
        pixel_size = read_pixel_size(self.path, self.dataset) if self.path else PixelSize()
        return pixel_size.aspect_ratio ** np.array([0.5, -0.5])
