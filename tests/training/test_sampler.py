"""Which crops the training sampler draws, and from which images."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageDraw

from mgdat_kit.data.resize_policy import ResizePolicy
from mgdat_kit.structures import Sample
from mgdat_kit.training import sampler as sampler_module
from mgdat_kit.training.sampler import TrainingSampler
from mgdat_kit.utils.errors import InputError

NATIVE_SIZE_POLICY = ResizePolicy(
    "dataset", "", factor=1, short_side=0, typical_side=64, largest_sides=(96, 96)
)


def write_sample(path, size, boxes=(), valid_region=None):
    """Write red objects on a green background that is black outside `valid_region`."""
    image = Image.new("RGB", size)
    draw = ImageDraw.Draw(image)
    draw.rectangle(valid_region or (0, 0, *size), "green")
    for x1, y1, x2, y2 in boxes:
        draw.rectangle((x1, y1, x2 - 1, y2 - 1), "red")
    image.save(path)
    boxes = np.array(boxes, float).reshape(-1, 4)
    return Sample(path.stem, path, path, size, boxes, ["ship"] * len(boxes))


def make_sampler(*datasets, classes=("ship",), **options):
    policies = [NATIVE_SIZE_POLICY] * len(datasets)
    return TrainingSampler(datasets, policies, classes, size=64, crop=64, seed=(0,), **options)


def get_epoch_names(sampler, epoch=0):
    return [sampler.entries[index].sample.name for index in sampler.get_epoch_order(epoch)]


def test_each_epoch_draws_each_image_once_in_new_order(tmp_path):
    sampler = make_sampler([write_sample(tmp_path / f"{stem}.png", (80, 64)) for stem in "012345"])
    first_epoch, second_epoch = get_epoch_names(sampler, 0), get_epoch_names(sampler, 1)
    assert first_epoch != second_epoch
    assert sorted(first_epoch) == sorted(second_epoch) == list("012345")


def test_scenes_are_drawn_in_proportion_to_area(tmp_path):
    scenes = [write_sample(tmp_path / f"{side}.png", (side, side)) for side in (64, 128, 320)]
    assert Counter(get_epoch_names(make_sampler(scenes))) == {"64": 1, "128": 4, "320": 25}


def test_small_dataset_is_drawn_half_as_often_as_largest(tmp_path):
    large = [write_sample(tmp_path / "large.png", (640, 640))]
    small = [write_sample(tmp_path / "small.png", (64, 64))]
    assert Counter(get_epoch_names(make_sampler(large, small))) == {"large": 100, "small": 50}


def test_scenes_that_exceed_cache_are_drawn_in_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(sampler_module, "MAX_CACHED_PIXELS", 2 * 256 * 256)
    scenes = [write_sample(tmp_path / f"{index}.png", (256, 256)) for index in range(9)]
    names = get_epoch_names(make_sampler(scenes))
    assert set(Counter(names).values()) == {16}
    assert max(len(set(names[start : start + 16])) for start in range(len(names))) <= 4


@pytest.mark.parametrize("rotate90", [False, True])
def test_30_percent_of_scene_crops_contain_object_with_matching_box(tmp_path, rotate90):
    boxes = [(100, 120, 120, 130), (800, 700, 812, 724)]
    scene = write_sample(tmp_path / "a.png", (1000, 900), boxes)
    batch = make_sampler([scene], rotate90=rotate90).load_batch(range(200))
    box_counts = (batch.truth.labels >= 0).sum(1)
    assert set(box_counts) == {0, 1}
    assert 0.2 < box_counts.mean() < 0.4

    has_box = box_counts > 0
    for image, box in zip(batch.images[has_box], batch.truth.boxes[has_box, 0], strict=True):
        rows, columns = np.nonzero(image[0] > 200)
        assert box.tolist() == [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@pytest.mark.parametrize(
    ("object_crops", "min_fraction", "max_fraction"), [(False, 0, 0.15), (True, 0.7, 0.9)]
)
def test_object_crops_places_most_crops_on_object(
    tmp_path, object_crops, min_fraction, max_fraction
):
    sample = write_sample(tmp_path / "a.png", (80, 64), [(38, 30, 40, 32)])
    batch = make_sampler([sample], zoom=(6, 6), object_crops=object_crops).load_batch(range(200))
    assert min_fraction <= (batch.truth.labels >= 0).any(1).mean() < max_fraction


def test_target_crops_avoid_nodata_and_ignore_labels(tmp_path):
    scene = write_sample(tmp_path / "a.png", (640, 640), [(5, 5, 9, 9)], (0, 0, 250, 640))
    images = make_sampler([scene], classes=()).load_batch(range(100)).images
    valid_fractions = (images[:, 1] > 0).mean((1, 2))
    contains_object = (images[:, 0] > 200).any((1, 2))
    assert valid_fractions.min() > 0.15
    assert contains_object.sum() < 3


def test_crop_depends_only_on_position(tmp_path):
    boxes = [(50, 60, 70, 90)]
    scenes = [write_sample(tmp_path / f"{index}.png", (300, 200), boxes) for index in range(3)]
    all_images = make_sampler(scenes, zoom=(0.5, 2)).load_batch(range(60)).images
    last_images = make_sampler(scenes, zoom=(0.5, 2)).load_batch(range(55, 60)).images
    assert np.array_equal(last_images, all_images[55:])


def test_same_image_gets_policy_of_each_dataset(tmp_path):
    samples = [write_sample(tmp_path / "a.png", (64, 64))]
    policies = [NATIVE_SIZE_POLICY, replace(NATIVE_SIZE_POLICY, factor=2)]
    sampler = TrainingSampler([samples, samples], policies, ["ship"], size=64, crop=64, seed=(0,))
    assert [entry.factor for entry in sampler.entries] == [1, 2]


@pytest.mark.parametrize(
    ("box_counts", "expected"),
    [([0, 3], {128}), ([0, 3, 130, 600], {640}), ([3, 600, 1100, 2000], {1024, 2048})],
)
def test_ground_truth_padding_has_at_most_two_shapes(tmp_path, box_counts, expected):
    samples = [
        write_sample(tmp_path / f"{count}.png", (64, 64), [(5, 5, 9, 9)] * count)
        for count in box_counts
    ]
    sampler = make_sampler(samples)
    labels = [
        sampler.load_batch(range(position, position + 1)).truth.labels
        for position in range(len(samples))
    ]
    assert {row.shape[1] for row in labels} == expected
    assert sorted((row >= 0).sum() for row in labels) == box_counts


@pytest.mark.parametrize("error_type", [TypeError, ValueError, IndexError, OSError])
def test_augmentation_error_propagates(tmp_path, monkeypatch, error_type):
    def raise_error(*arguments):
        raise error_type("injected")

    monkeypatch.setattr(sampler_module, "weak_view", raise_error)
    sampler = make_sampler([write_sample(tmp_path / "a.png", (64, 64))])
    with pytest.raises(error_type, match="injected"):
        sampler.load_batch(range(1))


def test_raises_when_no_image_is_readable(tmp_path):
    sampler = make_sampler([write_sample(tmp_path / f"{stem}.png", (64, 64)) for stem in "ab"])
    for path in tmp_path.glob("*.png"):
        path.unlink()
    with pytest.raises(InputError, match="none of the 2 training images can be read"):
        sampler.load_batch(range(1))
