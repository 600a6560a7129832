"""DOTA annotation files."""

import re
from pathlib import Path

from mgdat_kit.annotations.geometry import Box, compute_bounding_box
from mgdat_kit.images.dota_gsd import parse_dota_gsd
from mgdat_kit.structures import Sample
from mgdat_kit.utils.errors import wrap_parse_errors
from mgdat_kit.utils.files import read_lines

DOTA_HEADER = re.compile(r"(imagesource|gsd|acquisition dates?)\s*:", re.IGNORECASE)


def read_dota(path: Path) -> Sample:
    """Read an optional header, then lines of `x1 y1 x2 y2 x3 y3 x4 y4 class [difficult]`."""
    lines = read_lines(path)
    objects = []
    for line_number, line in enumerate(lines, 1):
        if line and not DOTA_HEADER.match(line):
            with wrap_parse_errors(path, f"a DOTA label file (line {line_number})"):
                objects.append(parse_dota_object(line))
    gsd = parse_dota_gsd("\n".join(lines))
    return Sample(path.stem, path, gsd=gsd).with_objects(objects)


def parse_dota_object(line: str) -> tuple[str, Box, bool]:
    """Return a line's class name, which may contain spaces, its box and its difficult flag."""
    tokens = line.split()
    coordinates, name_tokens = tokens[:8], tokens[8:]
    if not name_tokens:
        raise ValueError(f"expected four corners and a class, not {line!r}")
    is_difficult = False
    if len(name_tokens) > 1 and name_tokens[-1].isdigit():
        is_difficult = int(name_tokens.pop()) > 0
    return " ".join(name_tokens), compute_bounding_box(list(map(float, coordinates))), is_difficult
