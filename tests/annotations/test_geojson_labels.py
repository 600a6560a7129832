"""GeoJSON label files: class fields, multi-part geometries and layers shared by many rasters."""

import json

import numpy as np
import pytest

from helpers import write_files, write_raster
from mgdat_kit.data.discovery import read_dataset
from mgdat_kit.images.georeference import Georeference

rasterio = pytest.importorskip("rasterio")
EASTING, NORTHING = 400_000, 6_000_000


def write_tile(path, west=EASTING, north=NORTHING, crs="EPSG:32633", resolution=1):
    """Write a 100 px raster. On the default grid, make_polygon's coordinates are its pixels."""
    transform = rasterio.Affine(resolution, 0, west, 0, -resolution, north)
    write_raster(path, np.ones((3, 100, 100), np.uint8), crs=crs, transform=transform)


def make_ring(x1, y1, x2, y2):
    return [[x1, y1], [x2, y1], [x2, y2], [x1, y2], [x1, y1]]


def make_polygon(*box):
    ring = [[EASTING + x, NORTHING - y] for x, y in make_ring(*box)]
    return {"type": "Polygon", "coordinates": [ring]}


def write_layer(path, geometries, properties=None, crs="EPSG:32633"):
    properties = properties or {"class": "ship"}
    features = [
        {"type": "Feature", "properties": properties, "geometry": geometry}
        for geometry in geometries
    ]
    crs_member = {"type": "name", "properties": {"name": crs}}
    layer = {"type": "FeatureCollection", "crs": crs_member, "features": features}
    write_files(path.parent, {path.name: json.dumps(layer)})


def read_boxes(directory):
    return [sample.boxes.tolist() for sample in read_dataset(directory).samples]


@pytest.mark.parametrize("geometry_type", ["MultiPolygon", "GeometryCollection"])
def test_each_polygon_of_a_geometry_is_an_object(tmp_path, geometry_type):
    boxes = [[5, 10, 25, 20], [60, 70, 90, 95]]
    polygons = [make_polygon(*box) for box in boxes]
    polygons[1]["coordinates"] += make_polygon(70, 80, 75, 85)["coordinates"]  # A hole.
    geometry = {"type": geometry_type, "geometries": polygons}
    if geometry_type == "MultiPolygon":
        geometry = {"type": geometry_type, "coordinates": [p["coordinates"] for p in polygons]}
    write_tile(tmp_path / "a.tif")
    write_layer(tmp_path / "a.geojson", [geometry, None])
    assert read_boxes(tmp_path) == [boxes]


@pytest.mark.parametrize("layer_name", ["a.geojson", "shared.geojson"])
def test_polygon_split_at_the_antimeridian_is_one_object(tmp_path, layer_name):
    write_tile(tmp_path / "a.tif", 179.95, 10, "EPSG:4326", 0.001)
    halves = [[make_ring(179.98, 9.95, 180, 9.99)], [make_ring(-180, 9.95, -179.97, 9.99)]]
    east_box = {"type": "Polygon", "coordinates": [make_ring(-179.97, 9.91, -179.96, 9.92)]}
    geometries = [{"type": "MultiPolygon", "coordinates": halves}, east_box]
    write_layer(tmp_path / layer_name, geometries, crs="EPSG:4326")
    assert read_boxes(tmp_path) == [[[30, 10, 80, 50], [80, 80, 90, 90]]]


@pytest.mark.parametrize("layer_name", ["a.geojson", "shared.geojson"])
def test_class_field_selects_the_property(tmp_path, layer_name):
    write_tile(tmp_path / "a.tif")
    write_layer(tmp_path / layer_name, [make_polygon(5, 10, 25, 20)], {"Code": 0, "name": "Elbe"})
    assert read_dataset(tmp_path, class_field="CODE").samples[0].classes == ["0"]

    dataset = read_dataset(tmp_path)
    assert dataset.samples[0].state == "unlabelled"
    assert dataset.problems[0].endswith("--class-field NAME. Its fields: code, name")


def test_class_field_overrides_the_default_fields_where_it_exists(tmp_path):
    for stem, properties in {"a": {"class": "ship", "kind": "tug"}, "b": {"class": "ship"}}.items():
        write_tile(tmp_path / f"{stem}.tif")
        write_layer(tmp_path / f"{stem}.geojson", [make_polygon(5, 10, 25, 20)], properties)
    dataset = read_dataset(tmp_path, class_field="kind")
    assert [sample.classes for sample in dataset.samples] == [["tug"], ["ship"]]
    expected_problem = f"{tmp_path / 'b.geojson'} has no field called kind, so class is used"
    assert dataset.problems == [expected_problem]


def test_shared_layer_projects_only_nearby_features_onto_each_raster(tmp_path, monkeypatch):
    offsets = [(x, y) for x in (0, 100, 200) for y in (0, 100, 200)]
    for index, (x, y) in enumerate(offsets):
        write_tile(tmp_path / f"{index}.tif", EASTING + x, NORTHING - y)
    polygons = [make_polygon(x + 30, y + 40, x + 50, y + 70) for x, y in offsets]
    write_layer(tmp_path / "shared.geojson", polygons)
    point_counts = []
    crs_to_pixel = Georeference.crs_to_pixel

    def count_points(georeference, points, crs):
        point_counts.append(len(points))
        return crs_to_pixel(georeference, points, crs)

    monkeypatch.setattr(Georeference, "crs_to_pixel", count_points)
    assert read_boxes(tmp_path) == [[[30, 40, 50, 70]]] * 9
    assert point_counts == [5] * 9


def test_shared_feature_labels_every_raster_that_it_intersects(tmp_path):
    for index in range(4):
        write_tile(tmp_path / f"{index}.tif", EASTING + 100 * index)
    write_layer(tmp_path / "shared.geojson", [make_polygon(80, 10, 230, 20)])
    expected = [[[80, 10, 100, 20]], [[0, 10, 100, 20]], [[0, 10, 30, 20]], []]
    assert read_boxes(tmp_path) == expected
