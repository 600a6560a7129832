"""The output directory of detect.py, written image by image so that a run can resume.

An image's GeoJSON and visualization are deleted before its journal record changes. So a file that
exists is up to date after any interruption, and a resume writes the files that are missing.
"""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mgdat_kit.images import Size
from mgdat_kit.inference.counting import find_counted_indices, merge_duplicate_features
from mgdat_kit.inference.detector import Detector
from mgdat_kit.inference.export import GeoJSONFeature, detections_to_features, encode_geojson
from mgdat_kit.inference.journal import ImageRecord, read_journal
from mgdat_kit.inference.result_files import (
    COCO_FILE,
    COUNTS_FILE,
    GEOJSON_FILE,
    assign_image_names,
    encode_result_files,
    get_geojson_file,
    get_visualization_file,
)
from mgdat_kit.structures import Detections, Sample
from mgdat_kit.utils.errors import ImageReadError, InputError
from mgdat_kit.utils.files import JOURNAL_FILE
from mgdat_kit.utils.formatting import format_table
from mgdat_kit.utils.logging import logger
from mgdat_kit.utils.output_directory import OutputDirectory
from mgdat_kit.visualization import draw_overview


class DetectionWriter:
    """Writes the detections of `samples`, a mapping from absolute image paths, to `directory`.

    `options` are those that a resume may not change. `thresholds` has the score threshold of each
    of `class_names`, which is infinite for a class that is not selected.
    """

    def __init__(
        self,
        directory: OutputDirectory,
        samples: Mapping[Path, Sample],
        options: Mapping[str, Any],
        class_names: Sequence[str],
        thresholds: np.ndarray,
        draw_visualizations: bool,
    ) -> None:
        self.directory = directory
        self.samples = samples
        self.class_names = class_names
        self.thresholds = thresholds
        self.draw_visualizations = draw_visualizations
        self.selected_labels = np.flatnonzero(np.isfinite(thresholds)).tolist()
        self.image_names = dict(zip(samples, assign_image_names(list(samples)), strict=True))
        # Read before detection, so that an image that changes during the run is not up to date.
        self.signatures = {path: get_file_signature(path) for path in samples}
        self.journal = read_journal(directory.path / JOURNAL_FILE, options, class_names)
        self.errors: list[InputError] = []

    def recount_saved_images(self) -> list[Path]:
        """Apply `thresholds` to the saved detections, and return the images that have none.

        Records of deleted, renamed and modified images are discarded. Nothing is written if that
        would need to replace a user's file.
        """
        saved_records = self.journal.records
        records = {
            path: self._recount(record)
            for path, record in saved_records.items()
            if self._is_current(record)
        }
        outdated_files = [
            file
            for path, name in self.image_names.items()
            if path not in records or records[path] is not saved_records[path]
            for file in (get_geojson_file(name), get_visualization_file(name))
        ]
        self.directory.check_replaceable(COCO_FILE, COUNTS_FILE, GEOJSON_FILE, *outdated_files)
        for path in saved_records.keys() - records.keys():
            name = saved_records[path].name
            outdated_files += [get_geojson_file(name), get_visualization_file(name)]
        for file in outdated_files:
            self.directory.remove(file)
        self.journal.records = records
        self.journal.save()
        return [path for path in self.samples if path not in records]

    def add_image(self, path: Path, size: Size, detections: Detections) -> None:
        """Save the model's `detections` for the image at `path`, and write its files."""
        all_labels = list(range(len(self.class_names)))
        name, signature = self.image_names[path], self.signatures[path]
        counted_indices = find_counted_indices(detections, self.thresholds).tolist()
        features = self._make_features(path, detections[counted_indices])
        record = ImageRecord(
            path, name, signature, size, detections, all_labels, counted_indices, features
        )
        self.journal.append(record)
        self.write_missing_files(record)

    def write_missing_files(self, record: ImageRecord) -> None:
        """Write the GeoJSON and the visualization of `record`, unless they exist."""
        file_name = get_geojson_file(record.name)
        if record.features is not None and not (self.directory.path / file_name).exists():
            self._write_bytes(file_name, encode_geojson(record.features))

        file_name = get_visualization_file(record.name)
        if self.draw_visualizations and not (self.directory.path / file_name).exists():
            counted = record.detections[record.counted_indices]
            try:
                image = draw_overview(self.samples[record.path], counted, self.class_names)
            except ImageReadError as error:
                self.errors.append(error)
                return
            self.directory.write(
                file_name, lambda file: image.save(file, "JPEG", quality=90, subsampling=0)
            )

    def write_results(self) -> None:
        """Write the files that cover all saved images, and print the total of each class."""
        saved_records = self.journal.records
        records = [saved_records[path] for path in self.samples if path in saved_records]
        features = [feature for record in records for feature in record.features or []]
        merged_features = merge_duplicate_features(features)
        contents = encode_result_files(
            records, merged_features, self.class_names, self.selected_labels
        )
        for file_name, content in contents.items():
            self._write_bytes(file_name, content)
        if GEOJSON_FILE not in contents:
            self.directory.remove(GEOJSON_FILE)
        self._print_totals(records, count_features(features) - count_features(merged_features))

    def _print_totals(self, records: Sequence[ImageRecord], duplicate_counts: Counter[str]) -> None:
        totals = Counter(
            self.class_names[label]
            for record in records
            for label in record.detections.labels[record.counted_indices].tolist()
        )
        totals -= duplicate_counts
        rows = []
        for label in self.selected_labels:
            name = self.class_names[label]
            rows.append([name, f"{totals[name]:,}", f"(score >= {self.thresholds[label]:.3g})"])
        print(format_table(rows, left_aligned=(0, 2)))
        if duplicate_counts:
            print(f"The totals omit {duplicate_counts.total():,} duplicates where images overlap.")
        print(f"{totals.total():,} objects in {len(records):,} images. See {self.directory.path}")

    def _is_current(self, record: ImageRecord) -> bool:
        """Return whether `record` is of an unchanged input, and has every selected class."""
        return (
            record.name == self.image_names.get(record.path)
            and record.signature == self.signatures[record.path]
            and set(self.selected_labels) <= set(record.saved_labels)
        )

    def _recount(self, record: ImageRecord) -> ImageRecord:
        """Apply `thresholds`. Returns `record` itself if the same detections are counted."""
        counted_indices = find_counted_indices(record.detections, self.thresholds).tolist()
        if counted_indices == record.counted_indices:
            return record
        features = self._make_features(record.path, record.detections[counted_indices])
        return replace(record, counted_indices=counted_indices, features=features)

    def _make_features(self, path: Path, counted: Detections) -> list[GeoJSONFeature] | None:
        try:
            return detections_to_features(path, self.image_names[path], counted, self.class_names)
        except InputError as error:
            logger.warning(f"no GeoJSON: {error}")
            return None

    def _write_bytes(self, file_name: str, content: bytes) -> None:
        self.directory.write(file_name, lambda file: file.write(content))


def count_features(features: Sequence[GeoJSONFeature]) -> Counter[str]:
    return Counter(feature["properties"]["class"] for feature in features)


def get_file_signature(path: Path) -> list[int] | None:
    """Return the size and modification time of `path`, or None if it cannot be accessed."""
    try:
        status = path.stat()
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]


def get_detector_options(detector: Detector) -> dict[str, Any]:
    """Return what determines the detections of `detector`, by the name that messages use."""
    digest = hashlib.sha256(repr(detector.classes).encode())
    for weight in detector.trained_model.model.state_dict().values():
        digest.update(weight.cpu().numpy().tobytes())
    return {
        "model": digest.hexdigest(),
        "--scale": detector.scale,
        "--gsd": detector.gsd,
        "--test-zoom": list(detector.zooms),
        "--bands": list(detector.bands),
    }
