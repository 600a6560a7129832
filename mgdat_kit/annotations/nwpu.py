"""NWPU VHR-10 annotation files."""

import re
from pathlib import Path

from mgdat_kit.structures import Sample
from mgdat_kit.utils.errors import wrap_parse_errors
from mgdat_kit.utils.files import read_lines

NWPU_CLASSES = (  # In the order of their ids.
    "airplane", "ship", "storage-tank", "baseball-field", "tennis-court", "basketball-court",
    "ground-track-field", "harbor", "bridge", "vehicle",
)  # fmt: skip


def read_nwpu(path: Path) -> Sample:
    """Read lines of `(x1,y1),(x2,y2),class_id`, where class ids start at 1."""
    objects = []
    for line in filter(None, read_lines(path)):
        with wrap_parse_errors(path, "an NWPU label file"):
            x1, y1, x2, y2, class_id = map(int, re.findall(r"\d+", line))
            objects.append((NWPU_CLASSES[class_id - 1], (x1, y1, x2, y2), False))
    return Sample(path.stem, path).with_objects(objects)
