import csv

import numpy as np
import pytest

from helpers import write_georeferenced_raster
from mgdat_kit.inference import export
from mgdat_kit.structures import Detections

BOX = Detections(np.array([[20.0, 10, 50, 60]]), np.array([0]), np.array([0.9]))


def test_utm_box_is_converted_to_longitude_and_latitude(tmp_path):
    # Pixel (20, 10) is at easting 500,000 and northing 0 of zone 33: the equator at 15 E.
    path = write_georeferenced_raster(tmp_path / "utm.tif", "EPSG:32633", 500_000 - 40, 20, 2)
    [feature] = export.detections_to_features(path, "utm.tif", BOX, ["ship"])
    # There a degree is 111,319.5 m east and 110,574.3 m north, and UTM's scale is 0.9996.
    east, south = 15 + 60 / 0.9996 / 111_319.5, -100 / 0.9996 / 110_574.3
    ring = [[15, 0], [15, south], [east, south], [east, 0], [15, 0]]
    np.testing.assert_allclose(feature["geometry"]["coordinates"], [ring], atol=1e-7, rtol=0)
    assert feature["properties"] == {"class": "ship", "score": 0.9, "image": "utm.tif"}


@pytest.mark.parametrize("direction", [1, -1])
def test_box_is_split_at_the_antimeridian_into_counterclockwise_rings(direction):
    corners = np.array([[179, 1], [179, 0], [-179, 0], [-179, 1], [179, 1]], float)
    geometry = export.make_polygon_geometry(corners[::direction])
    assert geometry["type"] == "MultiPolygon"
    rings = sorted(ring for [ring] in geometry["coordinates"])
    for ring, west in zip(rings, (-180, 179), strict=True):
        assert ring[0] == ring[-1]
        x, y = np.array(ring).T
        assert [x.min(), y.min(), x.max(), y.max()] == pytest.approx(
            [west, 0, west + 1, 1], abs=1e-3
        )
        assert np.diff(y) @ (x[1:] + x[:-1]) / 2 == pytest.approx(1, abs=1e-3)  # The signed area.


def test_box_without_longitude_and_latitude_is_omitted_with_a_warning(tmp_path, capsys):
    disc = "+proj=geos +h=35786023 +lon_0=-75 +ellps=GRS80"
    path = write_georeferenced_raster(tmp_path / "disc.tif", disc, -5_440_000, 5_440_000, 170_000)
    detections = Detections(np.array([[0.0, 0, 3, 3], [32, 32, 34, 34]]), np.arange(2), np.ones(2))
    [feature] = export.detections_to_features(path, "disc.tif", detections, ["corner", "middle"])
    assert feature["geometry"]["coordinates"][0][0] == pytest.approx([-75, 0], abs=1e-6)
    assert "disc.tif: 1 boxes have no longitude and latitude" in capsys.readouterr().err


def test_csv_escapes_formulas():
    content = export.encode_counts([('=1+1,"é".jpg', [3, 0])], ["@ship", "a-b"])
    rows = list(csv.reader(content.decode("utf-8-sig").splitlines()))
    assert rows == [["image", "'@ship", "a-b"], ['\'=1+1,"é".jpg', "3", "0"]]
