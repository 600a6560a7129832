"""Reduction of annotation matches to one validated sample per image."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from mgdat_kit.annotations.validation import validate_sample
from mgdat_kit.data.annotation_matching import AnnotationMatch
from mgdat_kit.data.class_names import normalize_class_name
from mgdat_kit.data.dataset import Dataset
from mgdat_kit.data.image_index import ImageIndex
from mgdat_kit.data.path_conventions import SPLIT_ORDER
from mgdat_kit.structures import Sample
from mgdat_kit.utils.errors import InputError
from mgdat_kit.utils.files import normalize_name

BOX_TOLERANCE = 2  # In pixels: the rounding error of a format converter.


def resolve_annotation_matches(
    matches: Sequence[AnnotationMatch], index: ImageIndex, bands: Sequence[int]
) -> Dataset:
    """Return an unnamed dataset in which each sample has the split of its label file's path.

    An exact match takes precedence over one by stem. Matches of equal precedence must agree.
    """
    used_sources = {get_annotation_source(sample) for sample, _ in matches if sample.image}
    matches_by_image: dict[Path, AnnotationMatch] = {}
    missing_samples: list[Sample] = []
    problems: list[str] = []
    unused_files: dict[Path, str] = {}
    # Of labels that agree, YOLO's come last, since they have no difficult flag.
    for sample, is_exact in sorted(
        matches, key=lambda match: (not match.is_exact, match.sample.has_normalized_boxes)
    ):
        file = sample.annotation_path
        previous = matches_by_image.get(sample.image) if sample.image else None
        is_overridden = previous and previous.is_exact and not is_exact
        if previous and is_overridden and previous.sample.annotation_path == file:
            sample = replace(sample, image=None)  # Another entry of this file is that image's.
        sample, sample_problems = validate_sample(sample, bands)
        sample.split = index.split_resolver.get_label_file_split(file)

        if not sample.image:
            is_source_used = get_annotation_source(sample) in used_sources
            if not is_source_used and normalize_name(sample.name) in index.stems:
                unused_files[file] = "is not used: its image is not in a parallel directory"
            else:
                missing_samples.append(sample)
                problems.append(f"{file}: its image {sample.name} is not on disk")
        elif not previous:
            matches_by_image[sample.image] = AnnotationMatch(sample, is_exact)
            problems += sample_problems
        elif not sample.readable or have_same_annotations(sample, previous.sample):
            splits = previous.sample.split, sample.split
            previous.sample.split = max(splits, key=("", *SPLIT_ORDER).index)
        elif is_overridden:
            source = get_annotation_source(previous.sample)
            unused_files[file] = f"is not used: the labels in {source} take precedence"
        else:
            raise InputError(
                f"{sample.image} has different labels in {previous.sample.annotation_path} "
                f"and {file}: keep one"
            )
    samples = [match.sample for match in matches_by_image.values()]
    samples += deduplicate_missing_samples(missing_samples)
    return Dataset("", samples, problems, unused_files)


def get_annotation_source(sample: Sample) -> Path:
    """Return the sample's COCO or GeoJSON file, else the directory of its label file."""
    path = sample.annotation_path
    return path if path.suffix.lower() in (".json", ".geojson") else path.parent


def have_same_annotations(first: Sample, second: Sample) -> bool:
    """Return whether the samples have the same objects, in any order, within BOX_TOLERANCE."""
    first_classes = [normalize_class_name(name) for name in first.classes]
    second_classes = [normalize_class_name(name) for name in second.classes]
    if sorted(first_classes) != sorted(second_classes):
        return False
    second_class_array = np.array(second_classes)
    return all(
        (abs(second.boxes[second_class_array == name] - box) <= BOX_TOLERANCE).all(1).any()
        for name, box in zip(first_classes, first.boxes, strict=True)
    )


def deduplicate_missing_samples(samples: Sequence[Sample]) -> list[Sample]:
    """Count a missing image once, even if it has label files in two formats."""
    first_suffixes: dict[tuple[str, ...], str] = {}
    unique_samples = []
    for sample in samples:
        classes = sorted(map(normalize_class_name, sample.classes))
        key = normalize_name(sample.name), sample.split, *classes
        suffix = sample.annotation_path.suffix
        if first_suffixes.setdefault(key, suffix) == suffix:
            unique_samples.append(sample)
    return unique_samples
