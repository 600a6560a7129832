"""Detector: tiling, dense images, input types, results, and sharing among processes."""

import dataclasses
import gc
import json
import pickle
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import format_1
from faster_rcnn import PADDING, BatchDetections
from format_1 import PINNED
from helpers import make_tiny_detector, write_raster
from mgdat_kit import Detector
from mgdat_kit.inference import batching
from mgdat_kit.inference.detector import detect_samples
from mgdat_kit.structures import Detections
from mgdat_kit.utils import distributed
from mgdat_kit.utils.errors import InputError


def find_white_rectangles(image):
    """Return the boxes of the white rectangles in `image` (3, H, W), in row-major order."""
    white = F.pad(image[0] == 255, (1, 1, 1, 1))
    corners = white[1:-1, 1:-1] & ~white[:-2, 1:-1] & ~white[1:-1, :-2]
    for y, x in corners.nonzero().tolist():
        width = white[y + 1, x + 1 :].byte().argmin().item()
        height = white[y + 1 :, x + 1].byte().argmin().item()
        yield x, y, x + width, y + height


@pytest.fixture
def model_calls(monkeypatch):
    """Replace the model with a detector of up to 40 white rectangles per proposal multiplier.

    Returns the list of ((width, height), proposal_multiplier) of the model's inputs.
    """
    calls = []

    def detect(model, images, zooms, threshold, image_sizes, proposal_multiplier):
        max_detections = 40 * proposal_multiplier
        boxes = torch.zeros(len(images), max_detections, 4)
        labels = torch.full((len(images), max_detections), PADDING)
        for index, image in enumerate(images):
            calls.append((tuple(image_sizes[index].int().tolist()), proposal_multiplier))
            rectangles = list(find_white_rectangles(image))[:max_detections]
            boxes[index, : len(rectangles)] = torch.tensor(rectangles).view(-1, 4)
            labels[index, : len(rectangles)] = 0
        return BatchDetections(boxes, labels, (labels == 0).float(), boxes)

    monkeypatch.setattr(batching, "detect_with_tta", detect)
    return calls


def make_image(size, *white_boxes):
    image = Image.new("RGB", size)
    for box in white_boxes:
        image.paste("white", box)
    return image


def save_samples(detector, directory, images):
    paths = [directory / f"{index}.png" for index in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        image.save(path)
    return [detector.make_sample(path) for path in paths]


# ---------------------------------------------------------------------------- resizing and tiling


@pytest.mark.parametrize(
    ("options", "tile_side"),
    [({}, 128), ({"scale": 0.5}, 128), ({"scale": 0.5, "zooms": [1, 2]}, 256)],
)
def test_scene_is_tiled_and_boxes_are_in_image_coordinates(
    pinned_run, model_calls, options, tile_side
):
    detections = Detector(pinned_run, **options)(make_image((900, 700), (600, 300, 640, 330)))
    np.testing.assert_allclose(detections.boxes, [[600, 300, 640, 330]], atol=2)
    assert 1 <= len(model_calls) <= 4  # The dozens of other tiles are uniform.
    assert all(tile_side * 7 / 8 <= side <= tile_side for size, _ in model_calls for side in size)


@pytest.mark.parametrize(("size", "input_size"), [((60, 48), (80, 64)), ((20, 24), (20, 24))])
def test_typical_image_is_resized_to_the_short_side_and_a_chip_keeps_the_factor(
    pinned_run, model_calls, size, input_size
):
    detections = Detector(pinned_run)(make_image(size, (6, 6, 18, 18)))
    np.testing.assert_allclose(detections.boxes, [[6, 6, 18, 18]], atol=1)
    assert model_calls == [(input_size, 1)]


def test_gsd_applies_only_to_images_that_state_none(pinned_run, model_calls, tmp_path):
    detector = Detector(pinned_run, gsd=2)
    [policy] = detector.trained_model.resize_policies
    detector.trained_model.resize_policies = [dataclasses.replace(policy, gsd=1)]
    [sample] = save_samples(detector, tmp_path, [make_image((40, 30), (6, 6, 18, 18))])
    detect_samples(detector, [sample, dataclasses.replace(sample, gsd=0.5)])
    assert [size for size, _ in model_calls] == [(80, 60), (20, 15)]


def test_non_square_pixels_are_resized_to_square(pinned_run, model_calls, tmp_path):
    rasterio = pytest.importorskip("rasterio")
    pixels = np.asarray(make_image((20, 80), (4, 16, 12, 48))).transpose(2, 0, 1)
    transform = rasterio.Affine(4, 0, 500_000, 0, -1, 4_000_000)
    path = write_raster(tmp_path / "scene.tif", pixels, crs="EPSG:32631", transform=transform)
    detections = Detector(pinned_run, scale=1)(path)
    assert model_calls == [((40, 40), 1)]
    np.testing.assert_allclose(detections.boxes, [[4, 16, 12, 48]], atol=2)


def test_resize_factor_is_logged_once_per_kind_and_uniform_scenes_stay_in_order(
    pinned_run, model_calls, tmp_path, capsys
):
    sizes = [(500, 500), (80, 64), (70, 60), (400, 600), (20, 20), (300, 300)]
    detector = Detector(pinned_run)
    samples = save_samples(detector, tmp_path, [make_image(size) for size in sizes])
    assert [job.size for job in detector.predict_images(samples)] == sizes
    scene, typical, chip = capsys.readouterr().err.splitlines()
    assert "a scene" in scene and "short side" in typical and "a chip" in chip


def test_warns_once_if_input_gsds_differ_and_the_model_has_none(
    pinned_run, model_calls, tmp_path, capsys
):
    detector = Detector(pinned_run)
    [sample] = save_samples(detector, tmp_path, [make_image((80, 64))])
    detect_samples(detector, [dataclasses.replace(sample, gsd=gsd) for gsd in (0.5, 2, 8)])
    assert capsys.readouterr().err.count("--source-gsd") == 1


# ----------------------------------------------------------------------------------- dense images


def test_dense_image_is_split_without_raising_the_proposal_limit(pinned_run, model_calls):
    large_box = (10, 0, 70, 20)  # in two quadrants, and wider than their overlap
    small_boxes = [(x, y, x + 2, y + 2) for y in range(22, 62, 4) for x in range(1, 78, 4)]
    detections = Detector(pinned_run)(make_image((80, 64), large_box, *small_boxes))
    assert sorted(map(tuple, detections.boxes.tolist())) == sorted([large_box, *small_boxes])
    assert {multiplier for _, multiplier in model_calls} == {1}
    assert [size for size, _ in model_calls[:2]] == [(80, 64), (44, 36)]


def test_splitting_stops_at_the_maximum_depth(monkeypatch):
    predictor = batching.Predictor(make_tiny_detector(), torch.float32)
    inputs = []

    def predict_dense(batch, proposal_multiplier):
        inputs.append(batch)
        return [Detections(np.tile([0.0, 0, 1, 1], (33, 1)), np.zeros(33, int), np.ones(33))]

    monkeypatch.setattr(predictor, "predict_batch", predict_dense)
    list(predictor([("key", np.zeros((64, 64, 3), np.uint8))]))
    assert len(inputs) == 1 + 4 + 16 + 64


# ----------------------------------------------------------------------------------------- memory


def test_predictor_is_freed_without_the_garbage_collector(model_calls):
    gc.disable()
    try:
        predictor = batching.Predictor(make_tiny_detector(), torch.float32)
        list(predictor([("key", np.zeros((32, 32, 3), np.uint8))]))
        graph_runner = weakref.ref(predictor.graph_runner)
        del predictor
        assert graph_runner() is None
    finally:
        gc.enable()


def test_freed_memory_is_released_when_the_shape_changes(model_calls, monkeypatch):
    call_counts = []
    monkeypatch.setattr(
        batching, "release_freed_memory", lambda: call_counts.append(len(model_calls))
    )
    images = [np.zeros((32, width, 3), np.uint8) for width in (30, 32, 64, 64, 96)]
    list(batching.Predictor(make_tiny_detector(), torch.float32)(enumerate(images)))
    assert call_counts == [0, 2, 4]


# -------------------------------------------------------------------------- inputs and the result


def test_path_pillow_image_and_array_give_the_same_detections(pinned_run, tmp_path):
    format_1.write_images(tmp_path)
    path = tmp_path / "target/0.bmp"
    detector, image = Detector(pinned_run, device="cpu"), Image.open(path)
    expected = np.array(PINNED["paper"]["detections"])[:, :4]
    negative_stride_array = np.asarray(image)[..., ::-1].copy()[..., ::-1]
    for image_input in (str(path), image, image.convert("RGBA"), negative_stride_array):
        np.testing.assert_allclose(detector(image_input).boxes, expected, atol=0.01)


def test_other_image_types_are_rejected(pinned_run):
    detector = Detector(pinned_run)
    arrays = np.zeros((9, 9, 3)), np.zeros((3, 9, 9), np.uint8)
    for image_input in (*arrays, Image.new("I;16", (9, 9)), ["a.jpg"]):
        with pytest.raises(InputError, match=r"Detector takes .* not (a |list)"):
            detector(image_input)


@pytest.mark.parametrize(
    ("name", "value"),
    [("threshold", 0.01), ("threshold", 50), ("gsd", -1), ("scale", 0), ("device", "cuda:1")],
)
def test_invalid_option_is_rejected(pinned_run, name, value):
    with pytest.raises(InputError, match=f"{name} must be .* not '?{value}"):
        Detector(pinned_run, **{name: value})


@pytest.mark.parametrize(
    ("threshold", "expected_scores"), [(None, [0.9, 0.8, 0.5, 0.1]), (0.5, [0.9, 0.5])]
)
def test_threshold_drops_low_scores_and_nested_boxes(
    pinned_run, monkeypatch, threshold, expected_scores
):
    boxes = np.array([[0.0, 0, 30, 30], [5, 5, 15, 15], [40, 0, 50, 10], [60, 0, 70, 10]])
    detections = Detections(boxes, np.zeros(4, int), np.array([0.9, 0.8, 0.5, 0.1]))
    monkeypatch.setattr(batching.Predictor, "predict_batch", lambda *_: [detections])
    result = Detector(pinned_run, threshold=threshold)(make_image((80, 64)))
    assert result.scores.tolist() == expected_scores


def test_result_draws_the_selected_boxes(pinned_run, model_calls):
    image = make_image((500, 400), (100, 100, 140, 140), (300, 300, 340, 340))
    result = Detector(pinned_run, scale=1)(image)
    visualization = result[result.boxes[:, 0] < 200].draw()
    assert visualization.getpixel((99, 120)) == (255, 255, 0)
    assert visualization.getpixel((299, 320)) == (0, 0, 0)


def test_result_is_saved_as_geojson(pinned_run, model_calls, tmp_path):
    rasterio = pytest.importorskip("rasterio")
    pixels = np.asarray(make_image((80, 64), (10, 20, 30, 40))).transpose(2, 0, 1)
    transform = rasterio.Affine(1e-5, 0, 10, 0, -1e-5, 0)
    path = write_raster(tmp_path / "scene.tif", pixels, crs="EPSG:4326", transform=transform)
    detector = Detector(pinned_run)
    detector(path).save_geojson(tmp_path / "scene.geojson")

    [feature] = json.loads((tmp_path / "scene.geojson").read_text())["features"]
    [ring] = np.array(feature["geometry"]["coordinates"])
    bounds = [*ring.min(0), *ring.max(0)]
    np.testing.assert_allclose(bounds, [10.0001, -0.0004, 10.0003, -0.0002], atol=1e-5, rtol=0)
    assert feature["properties"] == {"class": detector.classes[0], "score": 1, "image": "scene.tif"}


def test_geojson_needs_a_georeference(pinned_run, model_calls, tmp_path):
    detector, image = Detector(pinned_run), make_image((80, 64), (10, 20, 30, 40))
    image.save(tmp_path / "photo.png")
    for image_input in (image, tmp_path / "photo.png"):
        with pytest.raises(InputError, match="has no georeference"):
            detector(image_input).save_geojson(tmp_path / "photo.geojson")
    assert not (tmp_path / "photo.geojson").exists()


# ------------------------------------------------------------------------------ several processes


def test_process_runs_its_share_and_receives_every_job_in_order(
    pinned_run, model_calls, tmp_path, monkeypatch
):
    """This process is rank 1 of 2, and rank 0's jobs are computed in advance."""
    detector = Detector(pinned_run)
    boxes = [(10 * index, 10, 10 * index + 8, 20) for index in range(5)]
    samples = save_samples(detector, tmp_path, [make_image((80, 64), box) for box in boxes])
    samples[2].image.write_bytes(b"corrupt")
    rank_0_jobs = iter(pickle.loads(pickle.dumps(list(detector.predict_locally(samples[::2])))))
    model_calls.clear()
    monkeypatch.setattr(distributed, "get_world_size", lambda: 2)
    monkeypatch.setattr(distributed, "get_rank", lambda: 1)
    monkeypatch.setattr(distributed, "all_gather", lambda job: [next(rank_0_jobs), job])

    detections = detect_samples(detector, samples)
    assert len(model_calls) == 2
    assert detections.pop(2) is None
    assert [tuple(*image.boxes.tolist()) for image in detections] == boxes[:2] + boxes[3:]
