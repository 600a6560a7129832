"""Detection of an annotation file's format from its suffix and content."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from mgdat_kit.annotations.dota import DOTA_HEADER
from mgdat_kit.utils.errors import wrap_parse_errors
from mgdat_kit.utils.files import DETECTIONS_INFO, read_json

# No two alternatives match the same text, so a failed match takes linear time.
NUMBER_PATTERN = r"[-+]?(\d+([.,]\d*)?|[.,]\d+|nan|inf)(e[-+]?\d+)?"
YOLO_LINE = re.compile(rf"\d+(\.0*)?(\s+{NUMBER_PATTERN})+", re.IGNORECASE)
DOTA_LINE = re.compile(rf"({NUMBER_PATTERN}\s+){{8}}[^\s\d.,+-].*", re.IGNORECASE)
CSV_BOX_HEADER = re.compile(r"x_?min|\bx1\b|bbox|bounds|region_shape|x_?cent|\bx\W+y\W+w", re.I)
GIS_FORMATS = {".shp": "a shapefile", ".gpkg": "a GeoPackage", ".kml": "KML", ".kmz": "KML"}
UNPARSED_SUFFIXES = (".jsonl", ".ndjson", ".manifest", ".parquet", ".tfrecord")
EXPORT_FORMATS = "COCO, VOC or YOLO"


class AnnotationFormat(NamedTuple):
    name: str  # voc, yolo, dota, coco or geojson; else a description of an unsupported format.
    export_hint: str = ""  # For an unsupported format, the formats to export instead.
    is_definitely_labels: bool = True  # False for a shapefile, say, which may be a footprint.
    document: Any = None  # The parsed JSON, so that it is parsed once.


UNKNOWN_FORMAT = AnnotationFormat("an unknown format", EXPORT_FORMATS, is_definitely_labels=False)


def detect_format(path: Path) -> AnnotationFormat | None:
    """Return the format of `path`, or None if it cannot hold boxes."""
    suffix = path.suffix.lower()
    if suffix == ".txt":
        return detect_text_format(path)
    if suffix == ".xml" and not path.name.lower().endswith(".aux.xml"):  # GDAL's sidecar.
        return detect_xml_format(path)
    if suffix in (".json", ".geojson"):
        return detect_json_format(path)
    if suffix in (".csv", ".tsv"):
        return detect_table_format(path)
    if suffix in GIS_FORMATS:
        return AnnotationFormat(GIS_FORMATS[suffix], "GeoJSON", is_definitely_labels=False)
    return UNKNOWN_FORMAT if suffix in UNPARSED_SUFFIXES else None


def read_header(path: Path, byte_count: int = -1) -> str:
    """Return the first `byte_count` bytes as text, with undecodable bytes replaced."""
    with wrap_parse_errors(path, "readable"), path.open("rb") as file:
        content = file.read(byte_count)
    return content.decode(json.detect_encoding(content), "replace")


def read_first_line(path: Path) -> str:
    """Return the first line that is neither blank nor a comment."""
    lines = map(str.strip, read_header(path, 1 << 14).splitlines())
    return next((line for line in lines if line and not line.startswith("#")), "")


def detect_text_format(path: Path) -> AnnotationFormat | None:
    line = read_first_line(path)
    if DOTA_HEADER.match(line) or DOTA_LINE.fullmatch(line):
        return AnnotationFormat("dota")
    if not line or YOLO_LINE.fullmatch(line):
        return AnnotationFormat("yolo", is_definitely_labels=len(line.split()) >= 5)
    tokens = re.split(r"[\s,;()]+", line)
    number_count = sum(bool(re.fullmatch(NUMBER_PATTERN, token)) for token in tokens)
    return UNKNOWN_FORMAT if number_count >= 4 else None


def detect_xml_format(path: Path) -> AnnotationFormat:
    text = re.sub(r"<!--.*?(-->|$)", "", read_header(path, 1 << 16), flags=re.DOTALL)
    root_tag = re.search(r"<([A-Za-z_][\w.:-]*)", text)
    if not root_tag or root_tag[1].lower() == "annotation":
        return AnnotationFormat("voc", is_definitely_labels=bool(root_tag))
    if root_tag[1] == "annotations" and re.search(r"<(image|track)\b", text):
        return AnnotationFormat("CVAT XML", EXPORT_FORMATS)
    return UNKNOWN_FORMAT


def detect_json_format(path: Path) -> AnnotationFormat | None:
    text = read_header(path)
    if not text.strip():  # The result of a failed export.
        return AnnotationFormat("an empty file", "them again", is_definitely_labels=False)
    if path.suffix.lower() == ".geojson" or '"FeatureCollection"' in text:
        document = read_json(path)
        if isinstance(document, dict) and str(document.get("type")).startswith("Feature"):
            return AnnotationFormat("geojson", document=document)
    # The second pattern matches a truncated COCO file, so that read_json reports it.
    if re.search(r'"annotations"\s*:', text) or re.match(r'\s*\{\s*"(images|info|licenses)"', text):
        document = read_json(path)
        if isinstance(document, dict) and {"images", "annotations"} <= document.keys():
            with wrap_parse_errors(path, "a COCO dataset file"):
                has_labels = has_box_annotations(document)
            return AnnotationFormat("coco", document=document) if has_labels else None
    if '"shapes"' in text and '"imagePath"' in text:
        return AnnotationFormat("labelme JSON", "COCO")
    return UNKNOWN_FORMAT


def has_box_annotations(document: dict[str, Any]) -> bool:
    """Return False for COCO captions, a bare image list, and the output of detect.py."""
    if document.get("info") == DETECTIONS_INFO:
        return False
    if not document["annotations"]:
        return bool(document.get("categories"))
    return any("bbox" in row or "segmentation" in row for row in document["annotations"])


def detect_table_format(path: Path) -> AnnotationFormat:
    header = read_first_line(path)
    has_box_columns = CSV_BOX_HEADER.search(header) and "geometry" not in header.lower()
    return AnnotationFormat("a table", EXPORT_FORMATS, is_definitely_labels=bool(has_box_columns))
