"""A small, fixed number of random crops of a dataset, for measurements at the end of a run."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from mgdat_kit.checkpoint import TrainedModel
from mgdat_kit.images import read_scaled
from mgdat_kit.structures import Sample
from mgdat_kit.utils.errors import ImageReadError

CROP_COUNT = 40
CROP_SIZE_FRACTION = 0.5  # of --size


def read_random_crops(
    trained_model: TrainedModel,
    sample: Sample,
    crop_count: int,
    rng: np.random.Generator,
    zoom: float,
) -> list[np.ndarray]:
    """Return up to `crop_count` crops (H, W, 3) of `sample`, resized for detection at `zoom`."""
    factor = trained_model.get_resize_params(sample.image, sample.size, sample.gsd).factor
    crop_side = max(1, round(CROP_SIZE_FRACTION * trained_model.settings["size"] / factor))
    width, height = (min(side, crop_side) for side in sample.size)
    crops = []
    with sample.open() as reader:
        for _ in range(crop_count):
            x, y = rng.integers(np.subtract(sample.size, (width, height)) + 1).tolist()
            region = x, y, x + width, y + height
            crop = read_scaled(reader, zoom * factor * reader.axis_scales, region)
            if crop.getcolors(1) is None:  # A crop of one color is nodata.
                crops.append(np.asarray(crop))
    return crops


def iterate_crops(
    trained_model: TrainedModel,
    samples: Sequence[Sample],
    rng: np.random.Generator,
    zoom: float = 1,
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield up to CROP_COUNT crops of evenly spaced `samples`, each after its image's number."""
    samples = [sample for sample in samples if sample.readable]
    if not samples:
        return
    crop_counts = Counter(n * len(samples) // CROP_COUNT for n in range(CROP_COUNT))
    for image_number, (index, crop_count) in enumerate(crop_counts.items()):
        try:
            crops = read_random_crops(trained_model, samples[index], crop_count, rng, zoom)
        except ImageReadError:
            continue  # Training and evaluation report unreadable images.
        for crop in crops:
            yield image_number, crop
