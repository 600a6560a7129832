"""The journal of detect.py, from which it resumes and recounts without running the model.

The file is JSON Lines: the options that determine the detections, then one record for each image.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from mgdat_kit.images import Size
from mgdat_kit.inference.export import GeoJSONFeature, encode_json_line
from mgdat_kit.structures import Detections
from mgdat_kit.utils.errors import InputError, wrap_parse_errors
from mgdat_kit.utils.files import write_atomic

FORMAT_VERSION = 2
FORMAT_1_OPTIONS = {"format": 1, "--gsd": 0}  # The keys that release 0.2.0 did not write.


@dataclass
class ImageRecord:
    """The detections of one image, and those among them that are counted."""

    path: Path
    name: str  # Unique among the inputs; the output files use it.
    signature: list[int] | None  # The file's size and modification time.
    size: Size
    detections: Detections  # In image pixels; labels index the model's classes.
    saved_labels: list[int]  # The classes that `detections` covers: all, except in format 1.
    counted_indices: list[int]  # Indices into `detections`.
    features: list[GeoJSONFeature] | None  # The counted detections; None without a georeference.


@dataclass
class Journal:
    path: Path
    options: Mapping[str, Any]
    records: dict[Path, ImageRecord]  # By image path.

    def save(self) -> None:
        """Atomically replace the file with `options` and `records`."""

        def write_lines(file: IO[bytes]) -> None:
            file.write(encode_json_line({"format": FORMAT_VERSION, **self.options}))
            file.writelines(map(encode_record, self.records.values()))

        write_atomic(self.path, write_lines)

    def append(self, record: ImageRecord) -> None:
        """Add `record` to the file and to `records`."""
        try:
            with self.path.open("ab") as file:
                file.write(encode_record(record))
        except OSError as error:
            raise InputError(f"could not write {self.path}; is the disk full? ({error})") from error
        self.records[record.path] = record


def read_journal_options(path: Path) -> dict[str, Any]:
    """Return the options on the first line of the journal at `path`, with its "format"."""
    with wrap_parse_errors(path, "a journal of detect.py"), path.open("rb") as file:
        return FORMAT_1_OPTIONS | json.loads(file.readline())


def read_journal(path: Path, options: Mapping[str, Any], class_names: Sequence[str]) -> Journal:
    """Read the journal at `path`, of a model with `class_names`. It is empty if there is no file.

    Raises `InputError` if it was written with other `options`.
    """
    if not path.exists():
        return Journal(path, options, {})
    saved_options = read_journal_options(path)
    if saved_options["format"] > FORMAT_VERSION:
        raise InputError(f"{path} was written by a newer MGDAT: upgrade to open it")
    if changed_names := [name for name in options if saved_options.get(name) != options[name]]:
        raise InputError(
            f"cannot resume: {path.parent} was written with a different "
            f"{' and '.join(changed_names)}. Restore that, or give another --out"
        )
    with wrap_parse_errors(path, "a journal of detect.py"), path.open("rb") as file:
        file.readline()
        # A kill or a full disk can truncate the last line.
        rows = (json.loads(line) for line in file if line.endswith(b"\n"))
        if saved_options["format"] == 1:
            records = [migrate_format_1_record(row, saved_options, class_names) for row in rows]
        else:
            records = [decode_record(row) for row in rows]
    return Journal(path, options, {record.path: record for record in records})


def encode_record(record: ImageRecord) -> bytes:
    detections = record.detections
    columns = [detections.boxes.tolist(), detections.labels.tolist(), detections.scores.tolist()]
    return encode_json_line(vars(record) | {"path": str(record.path), "detections": columns})


def decode_record(row: dict[str, Any]) -> ImageRecord:
    path = Path(row.pop("path"))
    detections = decode_detections(*row.pop("detections"))
    return ImageRecord(path=path, detections=detections, **row)


def decode_detections(boxes: list, labels: list, scores: list) -> Detections:
    return Detections(np.array(boxes).reshape(-1, 4), np.array(labels, int), np.array(scores))


def migrate_format_1_record(
    row: list, options: Mapping[str, Any], class_names: Sequence[str]
) -> ImageRecord:
    """Format 1 saved only the classes in --classes, with labels that index that list."""
    path, name, signature, size, (boxes, labels, scores), features = row
    saved_labels = [class_names.index(class_name) for class_name in options["--classes"]]
    detections = decode_detections(boxes, [saved_labels[label] for label in labels], scores)
    counted_indices = np.flatnonzero(detections.scores >= options["--threshold"]).tolist()
    return ImageRecord(
        Path(path), name, signature, size, detections, saved_labels, counted_indices, features
    )
