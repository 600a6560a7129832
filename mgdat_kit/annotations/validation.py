"""Validation of a sample's annotations against its image."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mgdat_kit.images import Size
from mgdat_kit.structures import Sample
from mgdat_kit.utils.errors import ImageReadError, InputError

TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)  # EXIF orientations that swap width and height.


def validate_sample(
    sample: Sample, bands: Sequence[int] = (), is_builtin: bool = False
) -> tuple[Sample, list[str]]:
    """Return a copy of `sample` with valid boxes in pixels, and a message for each problem.

    The copy has the size and GSD of its image, which is opened with `bands`. With `is_builtin`,
    boxes are neither rescaled nor deduplicated, so that a benchmark keeps its published boxes.
    """
    sample = replace(sample, bands=bands)
    problems: list[str] = []
    if sample.image:
        try:
            with sample.open() as image:
                image_size, orientation, gsd = image.size, image.orientation, image.gsd
        except ImageReadError as error:
            return replace(sample, readable=False), [str(error)]
        sample.boxes, problems = convert_boxes_to_pixels(
            sample, image_size, orientation, allow_rescaling=not is_builtin
        )
        sample.has_normalized_boxes = False
        sample.size = image_size
        sample.gsd = gsd or sample.gsd

    box_count = len(sample.classes)
    sample, box_problems = sanitize_boxes(sample)
    problems += box_problems
    if not is_builtin:
        if box_count and not sample.classes:  # It has objects, so it is not background.
            sample.labelled = False
        sample, duplicate_problems = drop_duplicate_boxes(sample)
        problems += duplicate_problems
    image_note = "" if sample.annotation_path.stem == sample.name else f" ({sample.name})"
    return sample, [f"{sample.annotation_path}{image_note}: {problem}" for problem in problems]


def convert_boxes_to_pixels(
    sample: Sample, image_size: Size, orientation: int, allow_rescaling: bool
) -> tuple[np.ndarray, list[str]]:
    """Return the (N, 4) boxes in pixels of the upright image, and a message for each problem.

    `sample.size` is the size that the annotation file declares; `orientation` is the EXIF value.
    """
    declared_size, boxes = sample.size, sample.boxes
    if sample.has_normalized_boxes:
        return boxes * (image_size * 2), []
    if not all(declared_size) or declared_size == image_size:
        return boxes, []

    transposed_size = declared_size[::-1]
    is_orientation_ignored = (
        orientation in TRANSPOSING_ORIENTATIONS
        and transposed_size != declared_size
        and have_same_aspect_ratio(transposed_size, image_size)
    )
    if is_orientation_ignored:
        declared_size = transposed_size
        boxes = apply_exif_orientation(boxes, declared_size, orientation)
        if declared_size == image_size:
            return boxes, []

    problem = f"labels are for size {sample.size}, but the image has size {image_size}"
    if not allow_rescaling or not len(boxes):
        return boxes, [problem]
    if not have_same_aspect_ratio(declared_size, image_size):
        raise InputError(
            f"{sample.annotation_path}: {problem}, a different aspect ratio. Restore the original "
            f"{sample.image} or, if the boxes fit this image, correct the size in the label file"
        )
    return boxes * (image_size * 2) / (declared_size * 2), [f"{problem}: boxes rescaled"]


def have_same_aspect_ratio(first_size: Size, second_size: Size) -> bool:
    """Return whether one size is a resized version of the other, within 1.5 px of the smaller."""
    (small_width, small_height), (large_width, large_height) = sorted([first_size, second_size])
    difference = abs(small_width * large_height - small_height * large_width)
    return difference <= 1.5 * max(large_width, large_height)


def apply_exif_orientation(boxes: np.ndarray, upright_size: Size, orientation: int) -> np.ndarray:
    """Map (N, 4) boxes from the stored image to the upright one, for orientations 5 to 8."""
    width, height = upright_size
    y1, x1, y2, x2 = boxes.T
    if orientation in (6, 7):
        x1, x2 = width - x2, width - x1
    if orientation in (7, 8):
        y1, y2 = height - y2, height - y1
    return np.stack([x1, y1, x2, y2], 1)


def sanitize_boxes(sample: Sample) -> tuple[Sample, list[str]]:
    """Clip boxes to the image, and drop those that are then empty, inverted or not finite."""
    width, height = (side or np.inf for side in sample.size)
    # Fast path in plain Python: for a few boxes, NumPy's call overhead would dominate.
    if all(
        0 <= x1 < x2 <= width and 0 <= y1 < y2 <= height and x2 + y2 < np.inf
        for x1, y1, x2, y2 in sample.boxes.tolist()
    ):
        return sample, []

    boxes = sample.boxes
    clipped_boxes = boxes.clip(0, (width, height) * 2)
    valid_mask = np.isfinite(boxes).all(1) & (clipped_boxes[:, 2:] > clipped_boxes[:, :2]).all(1)
    clipped_count = (abs(clipped_boxes[valid_mask] - boxes[valid_mask]) > 0.5).any(1).sum()
    dropped_count = (~valid_mask).sum()
    problems = []
    if clipped_count:
        problems.append(f"clipped {clipped_count} of {len(boxes)} boxes to the image")
    if dropped_count:
        causes = "empty, inverted, not finite or outside the image"
        problems.append(f"dropped {dropped_count} of {len(boxes)} boxes: {causes}")
    return replace(sample, boxes=clipped_boxes).filter_objects(valid_mask.tolist()), problems


def drop_duplicate_boxes(sample: Sample) -> tuple[Sample, list[str]]:
    """Keep the first of the objects that have the same class and box."""
    objects = zip(sample.classes, map(tuple, sample.boxes.tolist()), strict=True)
    first_indices: dict[tuple, int] = {}
    keep_mask = [first_indices.setdefault(key, index) == index for index, key in enumerate(objects)]
    if all(keep_mask):
        return sample, []
    problem = f"dropped {keep_mask.count(False)} of {len(keep_mask)} boxes as duplicates"
    return sample.filter_objects(keep_mask), [problem]
