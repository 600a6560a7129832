"""Georeferences, and GeoJSON layers as labels."""

import itertools
import json

import numpy as np
import pytest
from PIL import ExifTags, Image

from helpers import SHIP_BOX, read_test_dataset, write_files, write_raster
from mgdat_kit.images import list_images, open_image, read_scaled
from mgdat_kit.images.georeference import image_points_to_lonlat, split_at_antimeridian
from mgdat_kit.inference.export import detections_to_features, encode_geojson
from mgdat_kit.structures import Detections
from mgdat_kit.utils.errors import InputError

rasterio = pytest.importorskip("rasterio")
GEOGRAPHIC_GRID = {"crs": "EPSG:4326", "resolution": 0.001, "origin": (10, 50)}
UTM_CRS_MEMBER = {"crs": {"type": "name", "properties": {"name": "urn:ogc:def:crs:EPSG::32633"}}}


def write_scene(path, crs="EPSG:32633", resolution=1, origin=(500_000, 5_000_000), **profile):
    transform = rasterio.Affine(resolution, 0, origin[0], 0, -resolution, origin[1])
    pixels = np.ones((3, 200, 200), np.uint8)
    return write_raster(path, pixels, **{"crs": crs, "transform": transform} | profile)


def make_feature(x1, y1, x2, y2, **properties):
    ring = [[x1, y1], [x2, y1], [x2, y2], [x1, y2], [x1, y1]]
    geometry = {"type": "MultiPolygon", "coordinates": [[ring]]}
    return {"type": "Feature", "geometry": geometry, "properties": properties or {"class": "ship"}}


def make_layer(*features, **members):
    return json.dumps({"type": "FeatureCollection", "features": features} | members)


@pytest.mark.parametrize(
    ("grid", "expected_gsd"),
    [
        ({"resolution": 0.5}, 0.5),
        ({"crs": "EPSG:2263", "origin": (1e6, 2e5)}, 0.3048),  # feet
        ({"crs": "EPSG:3857", "origin": (0, 8_399_738)}, 0.5),  # 60 degrees north
        ({"crs": "EPSG:4326", "origin": (10, 60), "resolution": 1e-5}, (1.1141 * 0.558) ** 0.5),
        ({"crs": "EPSG:4326"}, 0),
        ({"crs": None}, 0),
    ],
)
def test_gsd_is_measured_on_the_ground(tmp_path, grid, expected_gsd):
    with open_image(write_scene(tmp_path / "a.tif", **grid)) as image:
        assert image.gsd == pytest.approx(expected_gsd, rel=0.004)
        assert read_test_dataset(tmp_path).samples[0].gsd == image.gsd


@pytest.mark.parametrize("storage", ["tif", "jp2", "jpg", "world file", "control points"])
def test_georeference_maps_pixels_in_both_directions(tmp_path, storage):
    if storage == "world file":  # It states the centre of the first pixel.
        world = "0.001\n0\n0\n-0.001\n10.0005\n49.9995\n"
        wkt = rasterio.CRS.from_epsg(4326).to_wkt(version="WKT1_ESRI")
        path = write_files(tmp_path, "a.png", {"a.pgw": world, "a.prj": wkt}) / "a.png"
    elif storage == "control points":
        corners = [(0, 0, 10, 50), (0, 200, 10.2, 50), (200, 0, 10, 49.8)]
        gcps = [rasterio.control.GroundControlPoint(*corner) for corner in corners]
        path = write_scene(tmp_path / "a.tif", "EPSG:4326", transform=None, gcps=gcps)
    else:
        path = write_scene(tmp_path / f"a.{storage}", **GEOGRAPHIC_GRID)
    np.testing.assert_allclose(image_points_to_lonlat(path, np.array([[100, 50]])), [[10.1, 49.95]])
    write_files(tmp_path, {"a.geojson": make_layer(make_feature(10.07, 49.87, 10.13, 49.93))})
    assert read_test_dataset(tmp_path).samples[0].boxes.tolist() == [SHIP_BOX]


@pytest.mark.parametrize(
    ("grid", "expected_size"),
    [
        ({}, (200, 200)),
        ({"crs": "EPSG:3857", "origin": (1000, 0)}, (200, 200)),
        # At 60 degrees north, a degree is 55.8 km wide and 111.4 km high.
        ({"crs": "EPSG:4326", "origin": (10, 60), "resolution": 1e-5}, (142, 283)),
        ({"transform": rasterio.Affine(4, 0, 500_000, 0, -1, 5_000_000)}, (400, 100)),
        ({"crs": None}, (200, 200)),
    ],
)
def test_axis_scales_make_pixels_square(tmp_path, grid, expected_size):
    with open_image(write_scene(tmp_path / "a.tif", **grid)) as reader:
        assert read_scaled(reader, reader.axis_scales).size == expected_size


def test_edited_world_file_is_read_again(tmp_path):
    write_files(tmp_path, "a.png", {"a.prj": rasterio.CRS.from_epsg(32633).to_wkt()})
    for gsd in (2, 0.25):
        write_files(tmp_path, {"a.pgw": f"{gsd}\n0\n0\n-{gsd}\n500000\n5000000\n"})
        with open_image(tmp_path / "a.png") as reader:
            assert reader.gsd == gsd


def test_vrt_is_georeferenced_but_not_listed_beside_its_source(tmp_path):
    source_path, path = write_scene(tmp_path / "a.tif", resolution=2), tmp_path / "mosaic.vrt"
    pytest.importorskip("rasterio.shutil").copy(source_path, path, driver="VRT")
    with open_image(path) as reader:
        assert (reader.gsd, read_scaled(reader, 1).getpixel((0, 0))) == (2, (1, 1, 1))
    # Easting 500,000 is the central meridian of UTM zone 33.
    assert image_points_to_lonlat(path, np.array([[0, 0]]))[0, 0] == pytest.approx(15)
    assert list_images(tmp_path) == [source_path]


@pytest.mark.parametrize("orientation", [3, 6])
def test_geotiff_ignores_its_orientation_tag_as_a_gis_does(tmp_path, orientation):
    with Image.open(write_scene(tmp_path / "grid.tif", **GEOGRAPHIC_GRID)) as grid:
        geotiff_tags = {tag: value for tag, value in grid.tag_v2.items() if tag > 33_000}
    image, path = Image.new("RGB", (200, 100)), tmp_path / "a.tif"
    image.paste("white", (10, 20, 30, 40))
    image.save(path, tiffinfo=geotiff_tags | {ExifTags.Base.Orientation: orientation})
    with open_image(path) as reader:
        corners = np.reshape(read_scaled(reader, 1).getbbox(), (2, 2))
    expected_corners = [[10.01, 49.98], [10.03, 49.96]]
    np.testing.assert_allclose(image_points_to_lonlat(path, corners), expected_corners)


def test_missing_partial_and_invalid_georeferences(tmp_path):
    points = np.array([[0, 0], [100, 100]])
    assert image_points_to_lonlat(write_files(tmp_path, "a.tif") / "a.tif", points) is None
    geostationary_crs = "+proj=geos +h=35786023 +lon_0=-75 +ellps=GRS80"
    path = write_scene(tmp_path / "disc.tif", geostationary_crs, 54_340, (-5_434_000, 5_434_000))
    np.testing.assert_allclose(
        image_points_to_lonlat(path, points), [[np.nan] * 2, [-75, 0]], atol=1e-6
    )
    for crs, cause in (("EPSG:4326", "in degrees"), (None, "no coordinate system")):
        with pytest.raises(InputError, match=rf"b\.tif.*{cause}"):
            image_points_to_lonlat(write_scene(tmp_path / "b.tif", crs), points)


def test_layer_in_the_rasters_crs(tmp_path):
    write_scene(tmp_path / "a.tif"), write_scene(tmp_path / "b.tif")
    ship = make_feature(500_070, 4_999_870, 500_130, 4_999_930, Label="ship")
    write_files(
        tmp_path, {"a.geojson": make_layer(ship, **UTM_CRS_MEMBER), "b.geojson": make_layer()}
    )
    a, b = read_test_dataset(tmp_path).samples
    assert (a.classes, a.boxes.tolist(), b.state) == (["ship"], [SHIP_BOX], "background")


@pytest.mark.parametrize(
    ("west", "east", "expected_spans"),
    [
        (10, 11, [(10, 11)]),
        (179.9999, -179.9998, [(-180, -179.9998), (179.9999, 180)]),
        (179, -178, [(-180, -178), (179, 180)]),
        (179, -180, [(179, 180)]),
        (180, -179, [(-180, -179)]),
    ],
)
def test_ring_is_split_at_the_antimeridian(west, east, expected_spans):
    ring = np.array([[west, 5], [east, 5], [east, 6], [west, 6], [west, 5]], float)
    bounds = sorted((*part.min(0), *part.max(0)) for part in split_at_antimeridian(ring))
    np.testing.assert_allclose(bounds, [(x1, 5, x2, 6) for x1, x2 in expected_spans], atol=1e-8)


def test_feature_across_the_antimeridian(tmp_path):
    write_scene(tmp_path / "a.tif", **GEOGRAPHIC_GRID | {"origin": (179.9, 50)})
    write_files(tmp_path, {"a.geojson": make_layer(make_feature(179.97, 49.87, -179.97, 49.93))})
    assert read_test_dataset(tmp_path).samples[0].boxes.tolist() == [SHIP_BOX]


@pytest.mark.parametrize(
    ("features", "cause"),
    [
        ([make_feature(500_070, 4_999_870, 500_130, 4_999_930)], "not in longitude and latitude"),
        ([make_feature(49.87, 10.07, 49.93, 10.13)], "intersects"),
        (
            [make_feature(10, 49, 11, 50), make_feature(10, 49, 11, 50, **{"class": None})],
            "2 has no class",
        ),
    ],
)
def test_invalid_layer_error_names_the_file(tmp_path, features, cause):
    write_scene(tmp_path / "a.tif", **GEOGRAPHIC_GRID)
    with pytest.raises(InputError, match=rf"a\.geojson.*{cause}"):
        read_test_dataset(write_files(tmp_path, {"a.geojson": make_layer(*features)}))


def test_footprint_layer_is_not_an_annotation(tmp_path):
    write_scene(tmp_path / "a.tif", **GEOGRAPHIC_GRID)
    dataset = read_test_dataset(
        write_files(
            tmp_path, {"aoi.geojson": make_layer(make_feature(10, 49, 11, 50, name="Port"))}
        )
    )
    assert dataset.samples[0].state == "unlabelled" and "aoi.geojson" in dataset.problems[0]


@pytest.mark.parametrize("is_merged", [False, True])
def test_edited_detections_load_as_labels(tmp_path, is_merged):
    detections = Detections(np.array([SHIP_BOX], float), np.array([0]), np.array([0.9]))
    features = {}
    for name, west in (("a.tif", 10), ("b.tif", 10.1), ("deleted.tif", 20)):  # a and b overlap
        path = write_scene(tmp_path / name, **GEOGRAPHIC_GRID | {"origin": (west, 50)})
        features[name] = detections_to_features(path, name, detections, ["ship"])
    (tmp_path / "deleted.tif").unlink()
    added_properties = {"class": "bridge", "score": None, "image": None}
    features["b.tif"].append(make_feature(10.25, 49.9, 10.27, 49.95, **added_properties))
    if is_merged:
        features = {"detections": list(itertools.chain(*features.values()))}
    for name, layer_features in features.items():
        (tmp_path / f"{name}.geojson").write_bytes(encode_geojson(layer_features))
    a, b, deleted = read_test_dataset(tmp_path).samples
    assert (a.classes, b.classes, deleted.classes) == (["ship"], ["ship", "bridge"], ["ship"])
    np.testing.assert_allclose(
        [*a.boxes, *b.boxes], [SHIP_BOX, SHIP_BOX, [150, 50, 170, 100]], atol=0.01
    )
    assert deleted.state == "missing"
