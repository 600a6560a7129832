"""Batched forward passes over padded images, with splitting of dense ones."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from faster_rcnn import MAX_DETECTIONS_PER_IMAGE, MIN_DETECTION_SCORE, PADDING, FasterRCNN
from mgdat_kit.augment import PADDING_COLOR
from mgdat_kit.modeling.tta import detect_with_tta
from mgdat_kit.modeling.weight_folding import optimize_for_inference
from mgdat_kit.structures import Detections
from mgdat_kit.tiles import compute_quadrant_regions, merge_tile_detections
from mgdat_kit.utils.cuda_graphs import CudaGraphRunner
from mgdat_kit.utils.device import autocast, release_freed_memory
from mgdat_kit.utils.prefetch import pin_arrays, read_ahead, to_device

# An image is dense if it has MIN_DENSE_COUNT detections that reach DENSE_SCORE_THRESHOLD, and
# under PROPOSALS_PER_OBJECT proposals for each. Some of its objects then get no proposal.
MIN_DENSE_COUNT = 32
DENSE_SCORE_THRESHOLD = 0.3
PROPOSALS_PER_OBJECT = 4
MAX_SPLIT_DEPTH = 3

Key = TypeVar("Key")
Inputs = tuple[Tensor, Tensor]  # padded images (B, H, W, 3), and their sizes (B, 2)


class Predictor:
    """Runs `model` in `dtype` on images that are already resized to the largest of `zooms`."""

    def __init__(
        self,
        model: FasterRCNN,
        dtype: torch.dtype,
        zooms: Sequence[float] = (1.0,),
        cuda_graphs: str = "auto",
    ) -> None:
        self.device = next(model.parameters()).device
        self.batch_size = 8 if self.device.type == "cuda" else 1
        self.proposal_count = min(model.test_proposals[1], MAX_DETECTIONS_PER_IMAGE)
        # The function must not refer to `self`. A reference cycle would keep the CUDA graphs until
        # a garbage collection, and destroying a graph invalidates any capture in progress.
        forward = functools.partial(run_model, optimize_for_inference(model, dtype), dtype, zooms)
        self.graph_runner = CudaGraphRunner(forward, cuda_graphs)

    def __call__(
        self,
        items: Iterable[tuple[Key, np.ndarray]],
        get_proposal_multiplier: Callable[[Key], int] = lambda _: 1,
    ) -> Iterator[tuple[Key, Detections]]:
        """Yield (key, detections) for each (key, image), in order. Images are (H, W, 3) uint8.

        `get_proposal_multiplier(key)` is the image's factor on the proposal and detection limits.
        """

        def get_batch_kind(item: tuple[Key, np.ndarray]) -> tuple[int, tuple[int, ...]]:
            key, image = item
            return get_proposal_multiplier(key), get_padded_shape(image)

        def make_batches() -> Iterator[tuple[Sequence[Key], Sequence[np.ndarray], int, Inputs]]:
            for (multiplier, _), group in itertools.groupby(items, get_batch_kind):
                if self.device.type == "cpu":
                    # The last shape's freed blocks do not fit this one, so the heap would grow.
                    release_freed_memory()
                batch_size = max(1, self.batch_size // multiplier)
                while batch := list(itertools.islice(group, batch_size)):
                    keys, images = zip(*batch, strict=True)
                    yield keys, images, multiplier, self.collate(images)

        batches = make_batches()
        if self.device.type == "cuda":
            batches = read_ahead(batches, depth=2)
        for keys, images, multiplier, inputs in batches:
            detections_per_image = self.predict_batch(inputs, multiplier)
            for key, image, detections in zip(keys, images, detections_per_image, strict=True):
                yield key, self.split_if_dense(image, detections, multiplier)

    def collate(self, images: Sequence[np.ndarray]) -> Inputs:
        padded_images = np.stack([pad_image(image) for image in images])
        image_sizes = np.array([image.shape[1::-1] for image in images], np.float32)
        return pin_arrays((padded_images, image_sizes), self.device)

    def predict_batch(self, inputs: Inputs, proposal_multiplier: int) -> list[Detections]:
        outputs = self.graph_runner(*to_device(inputs, self.device), proposal_multiplier)
        valid_rows = (rows[rows[:, 4] != PADDING] for rows in outputs.cpu().numpy())
        return [Detections(rows[:, :4], rows[:, 4].astype(int), rows[:, 5]) for rows in valid_rows]

    def split_if_dense(
        self, image: np.ndarray, detections: Detections, proposal_multiplier: int, depth: int = 0
    ) -> Detections:
        """If `image` is dense, merge its `detections` with those of its quadrants, recursively.

        Each quadrant gets as many proposals as the image, so no forward pass needs more memory.
        """
        capacity = proposal_multiplier * self.proposal_count / PROPOSALS_PER_OBJECT
        object_count = (detections.scores >= DENSE_SCORE_THRESHOLD).sum()
        if object_count <= max(MIN_DENSE_COUNT, capacity) or depth == MAX_SPLIT_DEPTH:
            return detections
        height, width, _ = image.shape
        regions, overlap = compute_quadrant_regions((width, height))
        detections_per_quadrant = []
        for x1, y1, x2, y2 in regions:
            crop = image[y1:y2, x1:x2]
            [quadrant] = self.predict_batch(self.collate([crop]), proposal_multiplier)
            quadrant = self.split_if_dense(crop, quadrant, proposal_multiplier, depth + 1)
            quadrant.boxes += (x1, y1) * 2
            detections_per_quadrant.append(quadrant)
        # The whole image is a tile too: it has the objects that are larger than the overlap.
        return merge_tile_detections(
            [detections, *detections_per_quadrant], [(0, 0, width, height), *regions], overlap
        )


def run_model(
    model: FasterRCNN,
    dtype: torch.dtype,
    zooms: Sequence[float],
    images: Tensor,
    image_sizes: Tensor,
    proposal_multiplier: int,
) -> Tensor:
    """Return (B, N, 6): the box, label and score of each detection in `images` (B, H, W, 3)."""
    images = images.permute(0, 3, 1, 2)
    with autocast(images.device, dtype):
        boxes, labels, scores, _ = detect_with_tta(
            model, images, zooms, MIN_DETECTION_SCORE, image_sizes, proposal_multiplier
        )
    return torch.cat([boxes, labels[..., None], scores[..., None]], -1)


def get_padded_shape(image: np.ndarray) -> tuple[int, ...]:
    """Round (H, W) up to multiples of 32: fewer distinct shapes give fuller batches."""
    return tuple(side + -side % 32 for side in image.shape[:2])


def pad_image(image: np.ndarray) -> np.ndarray:
    """Pad `image` (H, W, 3) to its padded shape, at the bottom and on the right."""
    height, width = get_padded_shape(image)
    if (height, width) == image.shape[:2]:
        return image
    # Tiling whole rows is much faster than broadcasting three values.
    padded = np.tile(np.array(PADDING_COLOR * width, np.uint8), height).reshape(height, width, 3)
    padded[: image.shape[0], : image.shape[1]] = image
    return padded
