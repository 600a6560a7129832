"""The contrast stretch of high-bit-depth rasters."""

import numpy as np
import pytest

from helpers import write_raster
from mgdat_kit.images import open_image, read_scaled

# Uniform from 1,000 to 2,000, so that a value of 1,000 + 1,000 x becomes 255 x.
LAND = np.random.default_rng(0).integers(1000, 2001, (3, 200, 200))
EXPECTED_LAND = (LAND - 1000) * 0.255


def stretch_raster(tmp_path, values, **profile):
    """Return the (3, H, W) levels that the reader gives for a raster of `values`."""
    with open_image(write_raster(tmp_path / "a.tif", values, **profile)) as reader:
        return np.asarray(read_scaled(reader, 1)).transpose(2, 0, 1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("dtype", "fill_value", "is_declared", "expected_level"),
    [
        ("int16", -9999, True, 0),
        ("uint16", 65535, True, 0),
        ("uint16", 0, False, 0),
        ("int16", -1, False, 0),
        ("int16", -9999, False, 0),
        ("uint16", 65535, False, 255),
        ("float32", np.finfo("float32").min, False, 0),
        ("float32", np.nan, False, 0),
    ],
)
def test_fill_value_does_not_affect_the_stretch(
    tmp_path, dtype, fill_value, is_declared, expected_level
):
    values = LAND.astype(dtype)
    values[:, :120] = fill_value
    levels = stretch_raster(tmp_path, values, nodata=fill_value if is_declared else None)
    np.testing.assert_allclose(levels[:, 120:], EXPECTED_LAND[:, 120:], atol=1.5)
    assert (levels[:, :120] == expected_level).all()


@pytest.mark.parametrize("pixel_count", [1, 700])
@pytest.mark.parametrize("offset", [-8000, 8000])
def test_outliers_do_not_affect_the_stretch(tmp_path, pixel_count, offset):
    values = LAND.astype(np.int16)
    values.reshape(3, -1)[:, :pixel_count] += offset
    levels = stretch_raster(tmp_path, values)
    np.testing.assert_allclose(levels[:, 4:], EXPECTED_LAND[:, 4:], atol=1.5)


@pytest.mark.parametrize("nodata", [-9999, None])
def test_data_between_the_sampled_windows_sets_the_stretch(tmp_path, nodata):
    values = np.full((3, 200, 4096), -9999, np.int16)
    values[..., :40] = LAND[..., :40]  # The first window starts at column 48.
    levels = stretch_raster(tmp_path, values, nodata=nodata)
    np.testing.assert_allclose(levels[..., :40], EXPECTED_LAND[..., :40], atol=3)


def test_rare_bright_objects_are_not_clipped(tmp_path):
    values = LAND.astype(np.uint16)
    values[:, 0], values[:, 1] = 2400 + np.arange(200), 2200
    # The 99.9th percentile is 40 pixels below the maximum: 2,559.
    assert stretch_raster(tmp_path, values)[:, 1] == pytest.approx(255 * 1200 / 1559, abs=1)


@pytest.mark.parametrize("has_fill", [False, True])
@pytest.mark.parametrize("ship_length", [0, 4, 200])
def test_calm_water_stays_dark_and_a_ship_is_not_clipped(tmp_path, ship_length, has_fill):
    values = np.random.default_rng(0).normal(300, 5, (3, 400, 400))
    values[:, 95:100, :ship_length] += 900
    values[:, 100:105, :ship_length] += 2100
    if has_fill:
        values[:, 380:] = 65535
    levels = stretch_raster(tmp_path, values.astype(np.uint16))
    assert levels[:, :90].mean() < 30 and levels[:, :90].std() < 10
    if ship_length:  # The limits are about 285 and 2,410.
        assert levels[0, [97, 102], 2] == pytest.approx([110, 254], abs=2)


@pytest.mark.parametrize(
    ("background", "foreground", "expected_levels"),
    [(0, 0, [0, 0]), (0, 700, [0, 128]), (300, 3000, [13, 128]), (-20, -20, [128, 128])],
)
def test_raster_with_at_most_two_values(tmp_path, background, foreground, expected_levels):
    values = np.full((1, 32, 32), background, np.int16)
    values[:, 16:] = foreground
    assert stretch_raster(tmp_path, values)[0, [0, 16], 0] == pytest.approx(expected_levels, abs=1)
