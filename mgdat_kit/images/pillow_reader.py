"""The Pillow reader: 8-bit images that are decoded whole."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from mgdat_kit.images.base import ImageReader, Region, Size
from mgdat_kit.images.cache import IMAGE_CACHE, get_file_version
from mgdat_kit.images.decoding import DECODER_ERRORS, open_with_pillow, wrap_decoder_errors

MAX_DECODED_PIXELS = 200_000_000  # A larger image must be a raster, which is read by block.


def get_exif_orientation(image: Image.Image) -> int:
    exif = Image.Image.getexif(image)  # PngImageFile.getexif would decode the whole file.
    return exif.get(ExifTags.Base.Orientation, 1)


def has_second_page(image: Image.Image) -> bool:
    """Return whether a TIFF's next page has the same size and mode, unlike an overview or mask."""
    first_page, second_page = (image.size, image.mode), None
    with suppress(*DECODER_ERRORS):
        image.seek(1)
        second_page = image.size, image.mode
    image.seek(0)
    return first_page == second_page


def is_pillow_compatible(image: Image.Image) -> bool:
    """Return whether Pillow converts `image` to RGB correctly. It clips high bit depths."""
    if image.format == "TIFF":
        tags = image.getexif()
        return (
            np.max(tags.get(ExifTags.Base.BitsPerSample, 1)) <= 8
            and np.max(tags.get(ExifTags.Base.SampleFormat, 1)) == 1  # Unsigned integer.
            and tags.get(ExifTags.Base.SamplesPerPixel, 1) == len(image.getbands())
            and image.width * image.height <= MAX_DECODED_PIXELS
            and not has_second_page(image)
        )
    if image.format == "PNG":
        return ";16" not in str(image.tile[0][3])  # type: ignore[attr-defined]
    return image.format != "JPEG2000" and image.mode[0] not in "IF"


class PillowReader(ImageReader):
    """Reads an 8-bit `image`, upright by its EXIF orientation. `path` is None if it has no file."""

    def __init__(self, image: Image.Image, path: Path | None = None) -> None:
        self.image, self.path = image, path
        self.orientation = get_exif_orientation(image)
        # Pillow reports a TIFF's size after the orientation, and any other format's before it.
        is_transposed = self.orientation in range(5, 9) and image.format != "TIFF"
        self.size = image.size[::-1] if is_transposed else image.size
        self.decoded_by_reduction: dict[int, Image.Image] = {}

    def read(self, region: Region, size: Size) -> Image.Image:
        reduction = self.select_reduction(size[0] / (region[2] - region[0]))
        if reduction not in self.decoded_by_reduction:
            self.decoded_by_reduction[reduction] = self.decode(reduction)
        x1, y1, x2, y2 = (coordinate / reduction for coordinate in region)
        decoded = self.decoded_by_reduction[reduction]
        return decoded.resize(size, Image.Resampling.BILINEAR, (x1, y1, x2, y2))

    def select_reduction(self, scale: float) -> int:
        """Return the largest JPEG downscaling (1, 2, 4 or 8) that still resolves `scale`."""
        if not (self.path and self.image.format in ("JPEG", "MPO")):
            return 1
        max_reduction = min(side // (int(side * scale) + 1) for side in self.size)
        return next((reduction for reduction in (8, 4, 2) if reduction <= max_reduction), 1)

    def decode(self, reduction: int) -> Image.Image:
        """Return the whole image as upright RGB, downscaled by `reduction`."""
        if not (path := self.path):
            return self.convert_to_upright_rgb(self.image)

        def decode_file() -> Image.Image:
            with wrap_decoder_errors(path), path.open("rb") as file:
                image = open_with_pillow(file)
                image.draft(None, (image.width // reduction, image.height // reduction))
                image.load()
                return self.convert_to_upright_rgb(image)

        return IMAGE_CACHE.get((get_file_version(path), reduction), decode_file)

    def convert_to_upright_rgb(self, image: Image.Image) -> Image.Image:
        upright = image if self.orientation == 1 else ImageOps.exif_transpose(image)
        return upright if upright.mode == "RGB" else upright.convert("RGB")
