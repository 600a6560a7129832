import itertools
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from helpers import read_test_dataset, write_raster
from mgdat_kit.images import (
    PillowReader,
    RasterReader,
    list_images,
    open_image,
    raster,
    read_scaled,
)
from mgdat_kit.images.cache import LRUCache
from mgdat_kit.utils.errors import InputError

# The stretch excludes the extremes as possible fill values, so its limits are 1 and 101.
RAMP = np.tile(np.arange(103), (103, 1))


@pytest.mark.parametrize(
    ("name", "bands", "dtype", "profile"),
    [
        ("a.tif", 1, "uint16", {}),
        ("a.tif", 3, "uint16", {"photometric": "RGB"}),
        ("a.tif", 3, "float32", {}),
        ("a.tif", 1, "int16", {}),
        ("a.png", 3, "uint16", {}),
    ],
)
def test_high_bit_depth_tile_uses_the_scenes_stretch(tmp_path, name, bands, dtype, profile):
    path = write_raster(
        tmp_path / name, np.stack([300 + 10 * RAMP] * bands).astype(dtype), **profile
    )
    with open_image(path) as image:
        tile = np.asarray(image.read((27, 0, 52, 10), (25, 10)))
    assert tile[0, [0, 24]].tolist() == [[round(255 * 26 / 100)] * 3, [round(255 * 50 / 100)] * 3]


def test_multispectral_raster_requires_bands(tmp_path):
    bands = np.arange(10, 60, 10, np.uint8)[:, None, None] * np.ones((8, 8), np.uint8)
    write_raster(tmp_path / "a.tif", bands)
    with pytest.raises(InputError, match=r"5 bands.*--bands"):
        read_test_dataset(tmp_path)
    for band in (0, 6):
        with pytest.raises(InputError, match=f"asks for {band}"):
            read_test_dataset(tmp_path, bands=(2, band, 1))
    with read_test_dataset(tmp_path, bands=(5, 3, 1)).samples[0].open() as reader:
        assert read_scaled(reader, 1).getpixel((0, 0)) == (50, 30, 10)


def test_missing_rasterio_error_names_the_package(tmp_path, monkeypatch):
    Image.fromarray(RAMP.astype(np.uint16)).save(tmp_path / "a.tif")
    monkeypatch.setitem(sys.modules, "rasterio", None)
    with pytest.raises(InputError, match=r"a\.tif.*pip install rasterio"):
        read_test_dataset(tmp_path)


def read_pixels(path, bands=()):
    with open_image(path, bands) as image:
        return np.asarray(image.read((0, 0, *image.size), image.size))


def make_constant_bands(*values, dtype=np.uint8):
    return np.array(values, dtype)[:, None, None] * np.ones((64, 64), dtype)


NOISE = np.random.default_rng(0).integers(256, size=(3, 600, 700), dtype=np.uint8)


@pytest.mark.parametrize(
    ("values", "profile", "expected_color"),
    [
        ((180, 120, 37), {"photometric": "RGB"}, [180, 120, 37]),
        ((180, 120, 37, 255), {}, [180, 120, 37]),  # RGBA
        ((37, 120, 180, 90), {}, [180, 120, 37]),  # with infrared, which GDAL tags as alpha
        ((37, 120, 180), {"photometric": "MINISBLACK"}, [180, 120, 37]),
        ((90,), {}, [90, 90, 90]),
    ],
)
def test_bands_apply_only_without_declared_rgb_bands(tmp_path, values, profile, expected_color):
    path = write_raster(tmp_path / "a.tif", make_constant_bands(*values), **profile)
    assert read_pixels(path, (3, 2, 1))[5, 5].tolist() == expected_color


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize("mask_type", ["mask", "alpha", "nodata"])
def test_masked_border_is_black_and_excluded_from_the_stretch(tmp_path, mask_type, dtype):
    rasterio = pytest.importorskip("rasterio")
    white, ground = np.iinfo(dtype).max, np.stack([100 + RAMP] * 3).astype(dtype)
    scene = np.concatenate([ground, np.full_like(ground, white)], 1)
    valid_mask = scene[0] != white
    if mask_type == "alpha":
        scene = np.concatenate([scene, valid_mask[None] * np.array(white, dtype)])
    profile = {"alpha": {"photometric": "RGB", "alpha": "YES"}, "nodata": {"nodata": white}}
    path = write_raster(tmp_path / "a.tif", scene, **profile.get(mask_type, {}))
    if mask_type == "mask":
        with rasterio.open(path, "r+") as dataset:
            dataset.write_mask(valid_mask)
    pixels = read_pixels(path)
    assert pixels[5, 21].tolist() == [121 if dtype == "uint8" else 51] * 3
    assert not pixels[103:].any()


def test_jpeg_2000_webp_erdas_and_1_bit_rasters(tmp_path):
    lossless = {"driver": "JP2OpenJPEG", "quality": 100, "reversible": True}
    write_raster(tmp_path / "a.jp2", make_constant_bands(180, 120, 37), **lossless)
    write_raster(tmp_path / "b.tif", make_constant_bands(180, 120, 37), compress="webp")
    write_raster(tmp_path / "c.img", make_constant_bands(180, 120, 37), driver="HFA")
    write_raster(tmp_path / "d.jp2", (8 * RAMP[None]).astype(np.uint16), **lossless)
    Image.new("1", (64, 64), 1).save(tmp_path / "e.tif")
    colors = [read_pixels(path)[5, 21] for path in list_images(tmp_path)]
    np.testing.assert_allclose(colors, [[180, 120, 37]] * 3 + [[51] * 3, [255] * 3], atol=3)


@pytest.mark.parametrize("profile", [{}, {"tiled": True, "blockxsize": 128, "blockysize": 128}])
def test_raster_windows_equal_pillows(tmp_path, profile):
    pillow_reader = PillowReader(Image.fromarray(NOISE.transpose(1, 2, 0)))
    with open_image(write_raster(tmp_path / "a.tif", NOISE, **profile)) as reader:
        for region, size in [
            ((0, 0, 700, 600), (233, 200)),
            ((250, 200, 550, 520), (300, 320)),
            ((500.5, 255.25, 700, 600), (256, 512)),
        ]:
            assert reader.read(region, size).tobytes() == pillow_reader.read(region, size).tobytes()


def test_downsampled_raster_preserves_coordinates(tmp_path):
    scene = np.zeros((1, 1205, 1603), np.uint8)
    scene[0, 805:1005, 1203:1403] = 255
    with open_image(write_raster(tmp_path / "a.tif", scene)) as reader:
        view = reader.read((1003, 605, 1603, 1205), (60, 60))
    assert view.point(lambda value: value > 127).getbbox() == (20, 20, 40, 40)


@pytest.mark.parametrize("profile", [{}, {"tiled": True}])
@pytest.mark.parametrize("scale", [0.2, 0.1, 0.001])
def test_reduced_blocks_join_without_seams(tmp_path, profile, scale):
    image = Image.fromarray(NOISE.transpose(1, 2, 0)).resize((70, 60)).resize((1403, 1201))
    path = write_raster(tmp_path / "a.tif", np.asarray(image).transpose(2, 0, 1), **profile)
    with open_image(path) as reader:
        actual = read_scaled(reader, scale)
    np.testing.assert_allclose(actual, image.resize(actual.size, Image.Resampling.BILINEAR), atol=3)


def test_overviews_do_not_change_the_pixels(tmp_path):
    rasterio = pytest.importorskip("rasterio")
    speckle = np.random.default_rng(0).gamma(1, 200, (1, 2100, 1100)).astype(np.uint16)
    paths = [write_raster(tmp_path / name, speckle, tiled=True) for name in ("a.tif", "b.tif")]
    with rasterio.open(paths[1], "r+") as dataset:
        dataset.build_overviews([2, 4], rasterio.enums.Resampling.average)
    with open_image(paths[0]) as plain_reader, open_image(paths[1]) as overview_reader:
        for scale in (1, 0.1):
            assert read_scaled(overview_reader, scale) == read_scaled(plain_reader, scale)
        # The tail of the exponential distribution: 0.04% are outliers, and 0.1% more are clipped.
        assert plain_reader.stretch_limits[1] == pytest.approx(-200 * np.log(0.0014), rel=0.02)


@pytest.mark.parametrize("water_width", [128, 250, 256])
@pytest.mark.parametrize("scale", [1, 0.125])
def test_infrared_tagged_as_alpha_does_not_mask_water(tmp_path, water_width, scale):
    values = np.full((4, 256, 256), 90, np.uint8)
    values[3] = NOISE[0, :256, :256]
    values[3, :, :water_width] = 0
    with open_image(write_raster(tmp_path / "a.tif", values)) as reader:
        assert (np.asarray(read_scaled(reader, scale)) == 90).all()


def test_raster_opened_in_a_worker_thread_closes_in_the_main_thread(tmp_path):
    """Ctrl-C leaves a prefetch thread's generator of tiles for the main thread to close."""
    path = write_raster(tmp_path / "a.tif", NOISE)

    def iterate_datasets():
        with open_image(path) as reader:
            read_scaled(reader, 1)
            yield reader.dataset

    datasets = iterate_datasets()
    with ThreadPoolExecutor(1) as pool:
        dataset = pool.submit(next, datasets).result()
    datasets.close()
    assert dataset.closed


def test_opening_a_raster_leaves_the_warning_filters_unchanged(tmp_path, recwarn):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.tif")
    original_filters = list(warnings.filters)
    read_pixels(tmp_path / "a.tif")
    assert warnings.filters == original_filters and not recwarn


@pytest.fixture
def decoded_windows(monkeypatch):
    """The list of windows that GDAL has been asked to read."""
    windows, read_values = [], RasterReader.read_values

    def record_window(reader, window):
        windows.append(window)
        return read_values(reader, window)

    monkeypatch.setattr(RasterReader, "read_values", record_window)
    return windows


def test_row_of_tiles_decodes_each_strip_once(tmp_path, decoded_windows):
    with open_image(write_raster(tmp_path / "a.tif", NOISE)) as reader:
        for left in (0, 200, 400):
            read_scaled(reader, 1, (left, 0, left + 300, 300))
    assert decoded_windows == [((0, 256), (0, 700)), ((256, 512), (0, 700))]


def test_overlapping_tiles_of_one_pass_are_not_cached(tmp_path, monkeypatch):
    monkeypatch.setattr(raster, "IMAGE_CACHE", image_cache := LRUCache())
    with open_image(write_raster(tmp_path / "a.tif", NOISE, tiled=True)) as reader:
        for top, left in itertools.product((0, 150, 300), (0, 200, 400)):
            read_scaled(reader, 1, (left, top, left + 300, top + 300))
    assert not any(image_cache.entries.values())


def test_repeated_crop_is_cached_and_the_stretch_measured_once(tmp_path, decoded_windows):
    path = write_raster(tmp_path / "a.tif", NOISE.astype(np.uint16), tiled=True)
    for _ in range(4):
        with open_image(path) as reader:
            read_scaled(reader, 1, (10, 10, 100, 100))
    block, stretch_sample = ((0, 256), (0, 256)), ((0, 600), (0, 700))
    assert decoded_windows == [block, stretch_sample, block]
