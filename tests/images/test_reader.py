import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from helpers import make_voc_xml, read_resized_image, read_test_dataset, write_files
from mgdat_kit.images import list_images, open_image
from mgdat_kit.utils.errors import ImageReadError, InputError


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        ("L", "png"),
        ("P", "png"),
        ("RGBA", "png"),
        ("LA", "png"),
        ("RGB", "avif"),
        ("CMYK", "jpg"),
        ("P", "tif"),
        ("RGBA", "tif"),
    ],
)
def test_color_modes_convert_to_rgb(tmp_path, mode, suffix):
    color = (102, 102, 102) if "L" in mode else (204, 102, 0)
    Image.new("RGB", (32, 32), color).convert(mode).save(tmp_path / f"a.{suffix}")
    assert read_resized_image(tmp_path / f"a.{suffix}", 32).getpixel((5, 5)) == pytest.approx(
        color, abs=3
    )


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "avif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_applies_to_pixels_and_stored_frame_boxes(tmp_path, orientation, suffix):
    stored, exif = Image.new("RGB", (80, 64)), Image.Exif()
    stored.paste("white", (8, 16, 32, 24))
    exif[ExifTags.Base.Orientation] = orientation
    stored.save(tmp_path / f"a.{suffix}", exif=exif)
    (tmp_path / "a.xml").write_text(make_voc_xml([(0, 8, 16, 32, 24)]))
    expected_corners = {
        1: (8, 16),
        2: (48, 16),
        3: (48, 40),
        4: (8, 40),
        5: (16, 8),
        6: (40, 8),
        7: (40, 48),
        8: (16, 48),
    }
    white_box = (
        read_resized_image(tmp_path / f"a.{suffix}", 64).point(lambda value: value > 127).getbbox()
    )
    assert white_box[:2] == expected_corners[orientation]
    if orientation > 4:  # The label file has the size of the stored image.
        assert read_test_dataset(tmp_path).samples[0].boxes.tolist() == [list(white_box)]


def test_downscaled_jpeg_preserves_coordinates(tmp_path):
    image = Image.new("RGB", (1603, 1205))
    image.paste("white", (1200, 800, 1400, 1000))
    image.save(tmp_path / "a.jpg")
    with open_image(tmp_path / "a.jpg") as reader:
        view = reader.read((1000, 605, 1603, 1205), (60, 60))
        assert list(reader.decoded_by_reduction) == [8]
    assert view.point(lambda value: value > 127).getbbox() == pytest.approx(
        (20, 19.5, 40, 39.5), abs=0.6
    )


def test_94_megapixel_image_loads_without_changing_pillows_limit(tmp_path, recwarn):
    Image.new("L", (10569, 8900), 90).save(tmp_path / "a.jpg")
    assert read_resized_image(tmp_path / "a.jpg", 800).getpixel((949, 799)) == (90, 90, 90)
    assert not recwarn
    assert Image.MAX_IMAGE_PIXELS == 89_478_485


def test_image_over_the_limit_is_rejected_from_its_header(tmp_path):
    Image.new("L", (1, 1)).save(path := tmp_path / "a.png")
    png = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", 30_000, 30_000) + png[24:29]
    path.write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    with pytest.raises(InputError, match="over the limit"):
        read_test_dataset(tmp_path)


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "webp", "avif", "tif"])
@pytest.mark.parametrize("damage", ["empty", "truncated", "deleted"])
def test_damaged_file_raises_image_read_error(tmp_path, suffix, damage):
    pixels = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path := tmp_path / f"a.{suffix}")
    assert list_images(tmp_path) == [path]
    path.write_bytes(path.read_bytes()[: 1000 if damage == "truncated" else 0])
    if damage == "deleted":
        path.unlink()
    with pytest.raises(ImageReadError, match=rf"a\.{suffix} is not a readable image"):
        read_resized_image(path, 64)


@pytest.mark.parametrize("suffix", ["jpg", "tif"])
def test_callers_error_is_not_blamed_on_the_image(tmp_path, suffix):
    path = write_files(tmp_path, f"a.{suffix}") / f"a.{suffix}"
    with pytest.raises(IndexError), open_image(path):
        raise IndexError


@pytest.mark.parametrize("has_rasterio", [True, False])
def test_tiff_with_equal_pages_is_rejected_but_a_thumbnail_is_not(
    tmp_path, monkeypatch, has_rasterio
):
    if not has_rasterio:
        monkeypatch.setitem(sys.modules, "rasterio", None)
    page = Image.new("L", (32, 32), 90)
    page.save(tmp_path / "stack.tif", save_all=True, append_images=[page, page])
    page.save(tmp_path / "single.tif", save_all=True, append_images=[Image.new("L", (8, 8))])
    with pytest.raises(InputError, match="has 3 pages" if has_rasterio else "needs rasterio"):
        read_resized_image(tmp_path / "stack.tif", 32)
    assert read_resized_image(tmp_path / "single.tif", 32).getpixel((5, 5)) == (90, 90, 90)
