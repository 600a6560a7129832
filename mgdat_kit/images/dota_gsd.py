"""The GSD that a DOTA label file declares for its image."""

import functools
import os
import re
from pathlib import Path

GSD_LINE = re.compile(r"^[ \t]*gsd *: *(\d*\.?\d+(e-?\d+)?)\s*$", re.MULTILINE | re.IGNORECASE)
HEADER_LENGTH = 512  # In characters.
# Relative to the parent of images/. DOTA's archives unpack to the two nested forms.
LABEL_DIRECTORY_PATTERNS = ("labelTxt*", "labelTxt*/labelTxt*", "labelTxt*/DOTA*", "labels")


def parse_dota_gsd(text: str) -> float:
    """Return the GSD in m/px from the header of a DOTA label file, or 0 if it has none."""
    match = GSD_LINE.search(text[:HEADER_LENGTH])
    return float(match[1]) if match else 0.0


def read_dota_gsd(image_path: Path) -> float:
    """Return the GSD in m/px from the image's DOTA label file, or 0 if there is none."""
    for directory in find_label_directories(os.path.abspath(image_path.parent)):
        label_path = os.path.join(directory, f"{image_path.stem}.txt")
        if os.path.isfile(label_path):
            with open(label_path, encoding="utf-8-sig", errors="replace") as file:
                if gsd := parse_dota_gsd(file.read(HEADER_LENGTH)):
                    return gsd
    return 0.0


@functools.lru_cache(maxsize=1024)
def find_label_directories(image_directory: str) -> list[Path]:
    """Return the directories that may hold DOTA label files for the absolute `image_directory`."""
    directory = Path(image_directory)
    candidates = [directory, directory / "labelTxt"]
    image_roots = [path for path in (directory, *directory.parents) if is_image_root(path)]
    for root in image_roots:
        # DOTA's images/part1/images has no counterpart among its label directories.
        subdirectory = "" if is_image_root(directory) else directory.relative_to(root)
        for pattern in LABEL_DIRECTORY_PATTERNS:
            candidates += [path / subdirectory for path in sorted(root.parent.glob(pattern))]
        candidates.append(root.parent / "labels" / f"{subdirectory}_original")  # Ultralytics' copy.
    return list(filter(os.path.isdir, candidates))


def is_image_root(directory: Path) -> bool:
    return directory.name.lower() in ("images", "jpegimages")
