"""An infinite sequence of training crops, each determined by the seed and its position."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from faster_rcnn import PADDING, BatchObjects
from mgdat_kit.augment import rotate_90, weak_view
from mgdat_kit.data.resize_policy import ResizePolicy
from mgdat_kit.images import RASTER_SUFFIXES
from mgdat_kit.settings import Settings
from mgdat_kit.structures import Sample
from mgdat_kit.training.task import Task
from mgdat_kit.utils.errors import ImageReadError, InputError
from mgdat_kit.utils.logging import logger

# The probability that a crop is placed on an object. It is lower for scenes, which are mostly
# background: a model that rarely trains on background has many false positives there.
OBJECT_CROP_PROBABILITY = 0.8
SCENE_OBJECT_CROP_PROBABILITY = 0.3
MAX_CROP_ATTEMPTS = 20  # per crop of a scene, before a nodata crop is accepted
MAX_CACHED_PIXELS = 128_000_000  # of the scenes in one shuffle group, which must stay decoded
BOX_COUNT_MULTIPLE = 128  # the ground truth of a batch is padded to a multiple of this
MAX_DEFAULT_BOX_COUNT = 1024  # only a batch that needs it is padded to more


class Batch(NamedTuple):
    images: Tensor  # (B, 3, H, W) weak views, RGB from 0 to 255
    truth: BatchObjects  # the ground truth; all padding for the target domain


class TrainingCrop(NamedTuple):
    pixels: np.ndarray  # (H, W, 3) uint8
    boxes: np.ndarray  # (N, 4) in the crop's pixels
    labels: np.ndarray  # (N,)


class SamplerEntry(NamedTuple):
    """One training image."""

    sample: Sample
    factor: float  # from image pixels to model pixels
    window_count: int  # crops per epoch: 1, or for a scene proportional to its area
    boxes: np.ndarray  # (N, 4) in image pixels, of the model's classes only
    labels: np.ndarray  # (N,)


@dataclass
class TrainingSampler:
    """Shuffled weak views of one domain."""

    datasets: Sequence[Sequence[Sample]]
    resize_policies: Sequence[ResizePolicy]  # one per dataset
    classes: Sequence[str]  # empty for the target domain, whose labels must not be used
    size: int  # --size: a scene counts as one window per size x size model pixels
    crop: int  # the side of a crop before `magnification`, in model pixels
    seed: tuple[int, ...]
    zoom: Sequence[float] = (1, 1)  # the range of the log-uniform scale jitter
    rotate90: bool = False
    magnification: float = 1  # multiplies both the resize factor and `crop`
    object_crops: bool = False  # place crops on objects in all images, not only in scenes
    unreadable_images: set[Path] = field(default_factory=set)  # receives the paths that fail

    def __post_init__(self) -> None:
        entries_per_dataset = [
            [self.make_entry(sample, policy) for sample in samples]
            for samples, policy in zip(self.datasets, self.resize_policies, strict=True)
        ]
        self.entries = list(itertools.chain.from_iterable(entries_per_dataset))

        # A small dataset is repeated until it has at least half the draws of the largest.
        window_totals = [
            max(1, sum(entry.window_count for entry in entries)) for entries in entries_per_dataset
        ]
        repeat_counts = np.repeat(
            [math.ceil(max(window_totals) / 2 / total) for total in window_totals],
            [len(entries) for entries in entries_per_dataset],
        )
        window_counts = np.array([entry.window_count for entry in self.entries], int)
        self.draw_counts = repeat_counts * window_counts  # per entry and epoch
        self.is_repeated = repeat_counts > 1

        self.get_epoch_order = lru_cache(maxsize=4)(self.shuffle_epoch)
        max_box_count = max([1, *(len(entry.labels) for entry in self.entries)])
        self.max_box_count = BOX_COUNT_MULTIPLE * math.ceil(max_box_count / BOX_COUNT_MULTIPLE)

    def make_entry(self, sample: Sample, policy: ResizePolicy) -> SamplerEntry:
        size = max(1, sample.size[0]), max(1, sample.size[1])  # An unreadable image has size 0.
        params = policy.resize_own_image(size, sample.gsd)
        window_count = 1
        if not params.resize_short_side:
            window_count = max(1, int(math.prod(size) * (params.factor / self.size) ** 2))
        box_indices = [index for index, name in enumerate(sample.classes) if name in self.classes]
        labels = np.array([self.classes.index(sample.classes[index]) for index in box_indices], int)
        return SamplerEntry(sample, params.factor, window_count, sample.boxes[box_indices], labels)

    def shuffle_epoch(self, epoch: int) -> np.ndarray:
        """Return the index into `entries` of each draw of `epoch`."""
        rng = np.random.default_rng((*self.seed, 0, epoch))
        order = rng.permutation(len(self.entries))
        if self.draw_counts.max() == 1:
            return order

        # Each draw gets a sort key in [0, 1). Scenes that are decoded whole form groups that fit in
        # the image cache, and each group gets its own interval of keys. Other keys are uniform.
        draw_counts = self.draw_counts[order]
        pixel_counts = np.array([count_cached_pixels(self.entries[index]) for index in order])
        pixel_counts[self.is_repeated[order]] = 0
        group_indices = np.repeat(np.cumsum(pixel_counts) // MAX_CACHED_PIXELS, draw_counts)
        is_grouped = np.repeat(pixel_counts > 0, draw_counts)
        sort_keys = rng.random(len(group_indices))
        ranks = (group_indices + sort_keys)[is_grouped].argsort().argsort()
        sort_keys[is_grouped] = ranks / max(1, len(ranks))
        return np.repeat(order, draw_counts)[sort_keys.argsort()]

    def load_batch(self, positions: range) -> Batch:
        """Return the crops at `positions` as arrays, which `prefetch_to_device` makes tensors."""
        crops = [self.load_readable_view(position) for position in positions]
        padded_count = self.get_padded_box_count(max(len(crop.labels) for crop in crops))
        images: Any = np.stack([crop.pixels for crop in crops])
        boxes: Any = np.zeros((len(crops), padded_count, 4), np.float32)
        labels: Any = np.full((len(crops), padded_count), PADDING, np.int64)
        for index, crop in enumerate(crops):
            boxes[index, : len(crop.boxes)] = crop.boxes
            labels[index, : len(crop.labels)] = crop.labels
        return Batch(images.transpose(0, 3, 1, 2), BatchObjects(boxes, labels))

    def get_padded_box_count(self, box_count: int) -> int:
        """Return the ground-truth rows of a batch whose fullest crop has `box_count` boxes.

        It is the same for all batches, unless one exceeds MAX_DEFAULT_BOX_COUNT, because each new
        shape costs a CUDA graph capture.
        """
        if not self.classes:
            return 1
        if box_count > MAX_DEFAULT_BOX_COUNT:
            return self.max_box_count
        return min(self.max_box_count, MAX_DEFAULT_BOX_COUNT)

    def load_readable_view(self, position: int) -> TrainingCrop:
        """Return the crop at `position`. An unreadable image is replaced by the next one."""
        epoch, offset = divmod(position, int(self.draw_counts.sum()))
        order = self.get_epoch_order(epoch)
        for index in itertools.chain(order[offset:], order[:offset]):
            rng = np.random.default_rng((*self.seed, 1, position))
            try:
                return self.load_view(self.entries[index], rng)
            except ImageReadError as error:
                path = self.entries[index].sample.image
                if path and path not in self.unreadable_images:
                    self.unreadable_images.add(path)
                    logger.warning(f"{error}. Training continues without this image.")
        raise InputError(f"none of the {len(self.entries):,} training images can be read")

    def load_view(self, entry: SamplerEntry, rng: np.random.Generator) -> TrainingCrop:
        """Return a random weak view of `entry`."""
        factor = entry.factor * self.magnification * np.exp(rng.uniform(*np.log(self.zoom)))
        crop_side = round(self.crop * self.magnification)
        if entry.window_count > 1:
            attempt_count, object_probability = MAX_CROP_ATTEMPTS, SCENE_OBJECT_CROP_PROBABILITY
        else:
            attempt_count, object_probability = 1, OBJECT_CROP_PROBABILITY * self.object_crops

        with entry.sample.open() as reader:
            for _ in range(attempt_count):
                focus_box = None
                if object_probability and len(entry.boxes) and rng.random() < object_probability:
                    focus_box = rng.choice(entry.boxes)
                pixels, boxes, keep_mask = weak_view(
                    reader, entry.boxes, factor, crop_side, rng, focus_box
                )
                if keep_mask.any() or has_valid_pixels(pixels):
                    break
        if self.rotate90:
            pixels, boxes = rotate_90(pixels, boxes, int(rng.integers(4)))
        return TrainingCrop(pixels, boxes[keep_mask], entry.labels[keep_mask])


def count_cached_pixels(entry: SamplerEntry) -> int:
    """Return the pixel count of a scene that is decoded whole, and 0 for any other image."""
    path = entry.sample.image
    is_decoded_whole = path and path.suffix.lower() not in RASTER_SUFFIXES
    return math.prod(entry.sample.size) if is_decoded_whole and entry.window_count > 1 else 0


def has_valid_pixels(pixels: np.ndarray) -> bool:
    """Return whether over a quarter of `pixels` (H, W, 3) are not nodata: pure black or white."""
    subsampled = pixels[::8, ::8]
    nodata_mask = (subsampled == 0).all(axis=2) | (subsampled == 255).all(axis=2)
    return bool(nodata_mask.mean() < 0.75)


def make_source_sampler(settings: Settings, task: Task) -> TrainingSampler:
    """Return the sampler of labelled images: the sources', or the target's for the oracle."""
    if settings.method == "oracle":
        policies = task.resize_policies[:1]
    else:
        policies = task.resize_policies[-len(task.sources) :]
    return TrainingSampler(
        task.labelled_samples,
        policies,
        task.classes,
        settings.size,
        settings.crop,
        seed=(settings.seed, 0),
        zoom=settings.zoom,
        rotate90=settings.rotate90,
        object_crops=settings.object_crops,
        unreadable_images=task.unreadable_images,
    )


def make_target_sampler(settings: Settings, task: Task) -> TrainingSampler:
    """Return the sampler of unlabelled images."""
    return TrainingSampler(
        [task.unlabelled_samples],
        task.resize_policies[:1],
        classes=[],
        size=settings.size,
        crop=settings.crop,
        seed=(settings.seed, 1),
        zoom=settings.target_zoom,
        rotate90=settings.rotate90,
        magnification=settings.target_magnification,
        unreadable_images=task.unreadable_images,
    )
