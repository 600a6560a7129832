"""Opening files with Pillow or GDAL, without lasting changes to either library's global state."""

import importlib.util
import struct
import threading
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, Any

from PIL import Image

from mgdat_kit.utils.errors import PARSE_ERRORS, ImageReadError, import_optional

PILLOW_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".avif"}
RASTER_SUFFIXES = {".tif", ".tiff", ".jp2", ".j2k", ".img", ".ntf", ".nitf"}
DECODER_ERRORS = (*PARSE_ERRORS, EOFError, RuntimeError, struct.error, Image.DecompressionBombError)
GDAL_OPTIONS = {
    "GDAL_CACHEMAX": 128 << 20,
    "GDAL_DISABLE_READDIR_ON_OPEN": "TRUE",  # Otherwise every open lists the whole directory.
}
GLOBAL_STATE_LOCK = threading.Lock()  # Guards Pillow's pixel limit and the warning filters.


@contextmanager
def wrap_decoder_errors(path: Path) -> Iterator[None]:
    """Convert a decoder's error to `ImageReadError`. Wrap only the decoder's calls."""
    try:
        yield
    except DECODER_ERRORS as error:
        cause = error.__cause__ or error  # rasterio chains GDAL's message to a generic one.
        raise ImageReadError(f"{path} is not a readable image: {cause}") from error


def open_with_pillow(file: IO[bytes]) -> Image.Image:
    """Parse the header of `file`, without Pillow's pixel limit: the caller applies its own."""
    with GLOBAL_STATE_LOCK:
        original_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            return Image.open(file)
        except Image.UnidentifiedImageError:
            raise ValueError("it is corrupt, or its format is not recognized") from None
        finally:
            Image.MAX_IMAGE_PIXELS = original_limit


def has_rasterio() -> bool:
    return importlib.util.find_spec("rasterio") is not None


@contextmanager
def gdal_environment() -> Iterator[None]:
    """Apply `GDAL_OPTIONS` and redirect GDAL's messages to `logging`, in the current thread."""
    import rasterio

    with rasterio.Env(**GDAL_OPTIONS):
        yield


@contextmanager
def open_raster(path: Path) -> Iterator[Any]:
    """Open `path` as a rasterio dataset, which the caller uses inside `gdal_environment`.

    No environment stays open, not even the one of `with dataset`. It is thread-local, and after
    Ctrl-C the main thread closes the datasets that the prefetch threads opened.
    """
    rasterio = import_optional("rasterio", "rasterio", f"Reading {path} as a raster")
    with gdal_environment(), GLOBAL_STATE_LOCK, warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        with wrap_decoder_errors(path):
            dataset = rasterio.open(path.absolute())
    with closing(dataset):
        yield dataset
