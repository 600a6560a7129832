"""The names and contents of the files in detect.py's output directory."""

import hashlib
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mgdat_kit.inference.export import GeoJSONFeature, encode_coco, encode_counts, encode_geojson
from mgdat_kit.inference.journal import ImageRecord, read_journal, read_journal_options
from mgdat_kit.utils.errors import PARSE_ERRORS, InputError
from mgdat_kit.utils.files import JOURNAL_FILE, normalize_name, read_json

COCO_FILE, COUNTS_FILE, GEOJSON_FILE = "detections.json", "counts.csv", "detections.geojson"
MAX_FILE_NAME_BYTES = 255


def assign_image_names(paths: Sequence[Path]) -> list[str]:
    """Name each absolute path by its file name or, if that is not unique, by the whole path."""
    name_counts = Counter(normalize_name(path.name) for path in paths)
    return [
        path.name if name_counts[normalize_name(path.name)] == 1 else "/".join(path.parts[1:])
        for path in paths
    ]


def get_geojson_file(image_name: str) -> str:
    return "geojson/" + append_suffix(image_name, ".geojson")


def get_visualization_file(image_name: str) -> str:
    return "pictures/" + append_suffix(image_name, ".jpg")


def append_suffix(image_name: str, suffix: str) -> str:
    """Append `suffix`. If the file name would be too long, replace its end with a hash."""
    directory, separator, file_name = image_name.rpartition("/")
    if len(os.fsencode(file_name + suffix)) > MAX_FILE_NAME_BYTES:
        digest = hashlib.sha256(os.fsencode(file_name)).hexdigest()[:16]
        file_name = f"{file_name[:50]}-{digest}"  # A character has at most 4 bytes.
    return directory + separator + file_name + suffix


def count_objects(record: ImageRecord, labels: Sequence[int]) -> list[int]:
    """Return the number of counted detections of each of `labels`."""
    counts = Counter(record.detections.labels[record.counted_indices].tolist())
    return [counts[label] for label in labels]


def encode_result_files(
    records: Sequence[ImageRecord],
    features: Sequence[GeoJSONFeature],
    class_names: Sequence[str],
    labels: Sequence[int],
) -> dict[str, bytes]:
    """Return the contents of the files that cover all images, by file name.

    The files show the classes whose indices into `class_names` are `labels`, in ascending order.
    `features` is the merged GeoJSON layer, which is omitted if no image has a georeference.
    """
    selected_names = [class_names[label] for label in labels]
    coco_images = [
        (record.name, record.size, record.detections.select_labels(labels)) for record in records
    ]
    count_rows = [(record.name, count_objects(record, labels)) for record in records]
    contents = {
        COCO_FILE: encode_coco(coco_images, selected_names),
        COUNTS_FILE: encode_counts(count_rows, selected_names),
    }
    if any(record.features is not None for record in records):
        contents[GEOJSON_FILE] = encode_geojson(features)
    return contents


def find_unedited_format_1_files(directory: Path) -> list[str] | None:
    """Return the replaceable files in `directory`, or None unless release 0.2.0 wrote it.

    That release recorded no hashes, so each data file is compared with what its journal gives.
    Visualizations cannot be reproduced byte for byte, and are all replaceable.
    """
    journal_path = directory / JOURNAL_FILE
    if not journal_path.exists():
        return None
    options = read_journal_options(journal_path)
    if options["format"] != 1:
        return None
    class_names = options["--classes"]
    records = list(read_journal(journal_path, {}, class_names).records.values())
    expected_contents = {
        get_geojson_file(record.name): encode_geojson(record.features)
        for record in records
        if record.features is not None
    }
    visualization_files = [get_visualization_file(record.name) for record in records]

    # After a resume, the merged files have another image order than the journal.
    with suppress(InputError, *PARSE_ERRORS):
        records_by_name = {record.name: record for record in records}
        coco_images = read_json(directory / COCO_FILE)["images"]
        records = [records_by_name[image["file_name"]] for image in coco_images]
    features = [feature for record in records for feature in record.features or []]
    labels = range(len(class_names))
    expected_contents |= encode_result_files(records, features, class_names, labels)
    return visualization_files + [
        name
        for name, content in expected_contents.items()
        if (directory / name).is_file() and (directory / name).read_bytes() == content
    ]
