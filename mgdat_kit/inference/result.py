"""The input and the result of a `Detector` call."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mgdat_kit.images import PillowReader
from mgdat_kit.inference.export import detections_to_features, encode_geojson
from mgdat_kit.structures import Detections, Sample
from mgdat_kit.utils.errors import InputError
from mgdat_kit.utils.files import write_atomic
from mgdat_kit.visualization import draw_overview


class InMemorySample(Sample):
    """A sample without a file: an 8-bit Pillow image or an (H, W, 3) uint8 RGB array."""

    def __init__(self, image: Image.Image | np.ndarray) -> None:
        super().__init__("the in-memory image", Path())
        self.reader = PillowReader(convert_to_pillow(image))

    def open(self) -> AbstractContextManager[PillowReader]:
        return nullcontext(self.reader)


def convert_to_pillow(image: object) -> Image.Image:
    description = type(image).__name__
    if isinstance(image, np.ndarray):
        if image.dtype == np.uint8 and image.shape[2:] == (3,) and image.size:
            return Image.fromarray(image)
        description = f"a {image.dtype} array of shape {image.shape}"
    elif isinstance(image, Image.Image):
        if not image.mode.startswith(("I", "F")) and all(image.size):
            return image
        description = f"a Pillow image of mode {image.mode} and size {image.size}"
    raise InputError(
        "Detector takes a path, an 8-bit Pillow image or an (H, W, 3) uint8 RGB array, "
        f"not {description}"
    )


@dataclass
class DetectionResult(Detections):
    """One image's detections, by descending score. `labels` are indices into `class_names`."""

    class_names: Sequence[str]
    sample: Sample = field(repr=False)

    def __getitem__(self, index: Any) -> "DetectionResult":
        """Select detections by a slice, an index array or a boolean mask."""
        return DetectionResult(
            self.boxes[index], self.labels[index], self.scores[index], self.class_names, self.sample
        )

    def draw(self) -> Image.Image:
        """Return the image, at up to 2,048 px, with the boxes and a legend."""
        return draw_overview(self.sample, self, self.class_names)

    def save_geojson(self, path: str | Path) -> None:
        """Write the boxes to `path` as polygons in longitude and latitude."""
        image_path = self.sample.image
        features = None
        if image_path:
            features = detections_to_features(image_path, image_path.name, self, self.class_names)
        if features is None:
            name = image_path or self.sample.name
            raise InputError(f"cannot write {path}: {name} has no georeference")
        content = encode_geojson(features)
        write_atomic(Path(path), lambda file: file.write(content))
