"""One image's ground truth (`Sample`) and one image's detections (`Detections`), in NumPy.

Boxes are (x1, y1, x2, y2) in pixels of the upright image, 0-based and continuous.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from mgdat_kit.images import ImageReader, Size, open_image
from mgdat_kit.utils.errors import ImageReadError, InputError

MAX_BOXES_PER_IMAGE = 20_000
DEFAULT_SCORE_THRESHOLD = 0.5  # for drawing and counting detections


@dataclass
class Sample:
    """One image and its N annotated objects."""

    name: str  # the image's file stem
    annotation_path: Path
    image: Path | None = None  # None if the image is not on disk
    size: Size = (0, 0)  # width and height in pixels; 0 if unknown
    boxes: np.ndarray = field(default_factory=lambda: np.zeros((0, 4)))  # (N, 4)
    classes: list[str] = field(default_factory=list)  # N class names
    difficult: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))  # (N,)
    split: str = ""  # "train", "val" or "test"; "" if the dataset is not split
    has_normalized_boxes: bool = False  # True for YOLO boxes until the image size is known
    bands: Sequence[int] = ()  # a raster's red, green and blue bands, 1-based
    gsd: float = 0  # in m/px; 0 if unknown
    labelled: bool = True  # False if the image has no annotation, so it is not background
    readable: bool = True  # False if the image header cannot be parsed
    known_classes: Collection[str] = ()  # the class list that the annotation file declares
    crowd: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))  # (N,) COCO's iscrowd

    @property
    def state(self) -> str:
        """One of "missing", "unreadable", "labelled", "background" and "unlabelled"."""
        if not self.image:
            return "missing"
        if not self.readable:
            return "unreadable"
        if self.classes:
            return "labelled"
        return "background" if self.labelled else "unlabelled"

    def open(self) -> AbstractContextManager[ImageReader]:
        """Open the image without decoding it."""
        if not self.image:
            raise ImageReadError(f"the image {self.name} of {self.annotation_path} is not on disk")
        return open_image(self.image, self.bands)

    def with_objects(self, objects: Sequence[tuple[str, Sequence[float], bool]]) -> "Sample":
        """Return a copy whose objects are the given (class name, box, is difficult) tuples."""
        if len(objects) > MAX_BOXES_PER_IMAGE:
            raise InputError(
                f"{self.annotation_path} gives {self.name} {len(objects):,} boxes, "
                f"over the limit of {MAX_BOXES_PER_IMAGE:,}: cut the image into tiles"
            )
        return replace(
            self,
            classes=[class_name for class_name, _, _ in objects],
            boxes=np.array([box for _, box, _ in objects], float).reshape(len(objects), 4),
            difficult=np.array([is_difficult for _, _, is_difficult in objects], bool),
            crowd=np.zeros(len(objects), bool),
        )

    def filter_objects(self, keep_mask: list[bool]) -> "Sample":
        """Return the sample with only the objects for which `keep_mask` is True."""
        if all(keep_mask):
            return self
        return replace(
            self,
            classes=list(compress(self.classes, keep_mask)),
            boxes=self.boxes[keep_mask],
            difficult=self.difficult[keep_mask],
            crowd=self.crowd[keep_mask],
        )


@dataclass
class Detections:
    """One image's N detections."""

    boxes: np.ndarray  # (N, 4)
    labels: np.ndarray  # (N,) indices into the model's class list
    scores: np.ndarray  # (N,)

    def __getitem__(self, index: Any) -> "Detections":
        """Select detections by a slice, an index array or a boolean mask."""
        return Detections(self.boxes[index], self.labels[index], self.scores[index])

    def iterate_rows(self) -> Iterator[tuple[list[float], int, float]]:
        """Yield each detection's box, label and score."""
        return zip(self.boxes.tolist(), self.labels.tolist(), self.scores.tolist(), strict=True)

    @staticmethod
    def empty() -> "Detections":
        return Detections(np.zeros((0, 4), np.float32), np.zeros(0, int), np.zeros(0, np.float32))

    @staticmethod
    def concatenate(items: Sequence["Detections"]) -> "Detections":
        items = [Detections.empty(), *items]
        return Detections(
            np.concatenate([item.boxes for item in items]),
            np.concatenate([item.labels for item in items]),
            np.concatenate([item.scores for item in items]),
        )

    def select_labels(self, labels: Sequence[int]) -> "Detections":
        """Keep the detections with one of the ascending `labels`, relabelled as indices into it."""
        selected = self[np.isin(self.labels, labels)]
        return replace(selected, labels=np.searchsorted(labels, selected.labels))

    def scale_boxes(self, factor: float | Sequence[float]) -> "Detections":
        """Return a copy with the boxes multiplied by one factor, or by one per coordinate."""
        return Detections(self.boxes * factor, self.labels, self.scores)
