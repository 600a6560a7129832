"""PASCAL VOC annotation files."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from xml.etree.ElementTree import Element, fromstring

from mgdat_kit.annotations.geometry import (
    Box,
    compute_bounding_box,
    cxcywh_to_xyxy,
    enclose_rotated_box,
)
from mgdat_kit.structures import Sample
from mgdat_kit.utils.errors import wrap_parse_errors

NUMERIC_KEYWORDS = {"": 0, "unspecified": 0, "false": 0, "true": 1}


def read_voc(path: Path) -> Sample:
    """Read a VOC file. The sample's `size` is the declared one, or 0 where there is none."""
    with wrap_parse_errors(path, "a VOC label file"):
        root = fromstring(read_xml_text(path))
        if root.tag.lower() != "annotation":
            raise ValueError(f"its root element is <{root.tag}>")
        if root.find("objects/object") is not None:
            raise ValueError("its objects are nested, as in FAIR1M; convert it to DOTA or COCO")
        objects = [parse_voc_object(child) for child in root if child.tag.lower() == "object"]
        size_fields = get_children_by_tag(get_children_by_tag(root).get("size"))
        size = int(parse_number(size_fields, "width")), int(parse_number(size_fields, "height"))
    return Sample(path.stem, path, size=size).with_objects(objects)


def read_xml_text(path: Path) -> str:
    """Decode with replacement: LabelImg writes the unused <folder> in the system's encoding."""
    content = path.read_bytes()
    declaration = re.match(rb"""\s*<\?xml[^>]*encoding=["']([\w-]+)""", content)
    encoding = declaration[1].decode() if declaration else json.detect_encoding(content)
    return content.decode(encoding, "replace").lstrip()


def parse_voc_object(element: Element) -> tuple[str, Box, bool]:
    """Return the class name, box and difficult flag of an <object>."""
    fields = get_children_by_tag(element)
    box = parse_voc_box(fields)
    class_name = (fields["name"].text or "").strip()
    if not class_name:
        raise ValueError("an object has no name")
    if "\N{REPLACEMENT CHARACTER}" in class_name:
        raise ValueError("a class name cannot be decoded; save the file as UTF-8")
    return class_name, box, bool(parse_number(fields, "difficult"))


def parse_voc_box(fields: Mapping[str, Element]) -> Box:
    """Return the 0-based box from an object's <bndbox>, else its <robndbox> or <polygon>."""
    if "bndbox" not in fields:
        for tag in ("robndbox", "polygon"):
            if tag in fields:
                return parse_rotated_box(fields[tag])
    edges = get_children_by_tag(fields["bndbox"])
    x1, y1, x2, y2 = (float(edges[tag].text or "") for tag in ("xmin", "ymin", "xmax", "ymax"))
    box = convert_to_zero_based(x1), convert_to_zero_based(y1), x2, y2
    for attribute in fields.get("attributes", ()):  # CVAT stores a rotation in degrees here.
        if attribute.findtext("name") == "rotation":
            degrees = parse_number(get_children_by_tag(attribute), "value")
            return enclose_rotated_box(box, math.radians(degrees))
    return box


def parse_rotated_box(element: Element) -> Box:
    """Return the bounding box of roLabelImg's cx, cy, w, h and angle, or of a list of corners."""
    fields = get_children_by_tag(element)
    if "cx" in fields:
        *box, radians = (float(fields[tag].text or "") for tag in ("cx", "cy", "w", "h", "angle"))
        return enclose_rotated_box(cxcywh_to_xyxy(*box), radians)
    xs = [float(child.text or "") for child in element.iter() if child.tag[0] in "xX"]
    ys = [float(child.text or "") for child in element.iter() if child.tag[0] in "yY"]
    return compute_bounding_box([value for point in zip(xs, ys, strict=True) for value in point])


def convert_to_zero_based(coordinate: float) -> float:
    """VOC coordinates start at 1, but many tools also write 0 for the image's edge."""
    return coordinate if coordinate < 0 else max(coordinate - 1, 0)


def get_children_by_tag(element: Element | None) -> dict[str, Element]:
    return {} if element is None else {child.tag.lower(): child for child in element}


def parse_number(fields: Mapping[str, Element], tag: str) -> float:
    """Return the value of an optional numeric or boolean field; 0 if it is absent."""
    text = (fields[tag].text or "").strip().lower() if tag in fields else ""
    return float(NUMERIC_KEYWORDS.get(text, text))
