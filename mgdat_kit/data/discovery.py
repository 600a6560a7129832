"""Reading a directory, data.yaml or COCO file as a dataset with one sample per image."""

import os
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from mgdat_kit.annotations.format_detection import UNKNOWN_FORMAT, detect_format
from mgdat_kit.annotations.validation import validate_sample
from mgdat_kit.data.annotation_matching import AnnotationMatcher, match_coco_annotations
from mgdat_kit.data.dataset import Dataset
from mgdat_kit.data.image_index import ImageIndex
from mgdat_kit.data.manifests import (
    CLASS_LIST_FILENAMES,
    YAML_SUFFIXES,
    ClassNameResolver,
    DataYaml,
    find_data_yamls,
    read_data_yaml,
)
from mgdat_kit.data.match_resolution import resolve_annotation_matches
from mgdat_kit.data.path_conventions import make_absolute, normalize_image_stem
from mgdat_kit.data.splits import assign_splits
from mgdat_kit.images import IMAGE_SUFFIXES
from mgdat_kit.structures import Sample
from mgdat_kit.utils.errors import InputError
from mgdat_kit.utils.files import list_files, normalize_name, read_json


def read_dataset(path: Path, bands: Sequence[int] = (), class_field: str = "") -> Dataset:
    """Read a directory, data.yaml or COCO file. The samples are sorted by name.

    `bands` are the 1-based red, green and blue bands of rasters that do not declare them.
    `class_field` is the GeoJSON property that holds the class.
    """
    name = path.resolve().name
    path = make_absolute(path)
    listing_problems: list[str] = []
    data_yamls: list[DataYaml] = []
    if path.is_dir():
        files = list_files(path, listing_problems)
        data_yamls = find_data_yamls(files)
        files += [file for yaml in data_yamls for file in yaml.list_files(listing_problems)]
        dataset = build_dataset(path, files, data_yamls, bands, class_field)
    elif path.suffix.lower() in YAML_SUFFIXES:
        data_yamls = [read_required_data_yaml(path)]
        files = list(filter(Path.exists, map(path.with_name, CLASS_LIST_FILENAMES)))
        files += data_yamls[0].list_files(listing_problems)
        dataset = build_dataset(path.parent, files, data_yamls, bands, class_field)
    else:
        dataset = read_coco_dataset(path, bands, listing_problems)

    if not listing_problems:  # A directory that cannot be opened may hold label files.
        for data_yaml in data_yamls:
            mark_background_images(dataset, data_yaml)
    problems = [*dict.fromkeys(listing_problems), *dataset.problems]
    if not dataset.samples:
        suffixes = " ".join(sorted(IMAGE_SUFFIXES))
        raise InputError(". ".join([f"{path} contains no images ({suffixes})", *problems[:1]]))
    dataset.samples.sort(key=lambda sample: (normalize_name(sample.name), str(sample.image)))
    return replace(dataset, name=name, problems=problems)


def read_required_data_yaml(path: Path) -> DataYaml:
    """Read `path`, which must be a data file that declares existing images."""
    data_yaml = read_data_yaml(path)
    if not data_yaml:
        raise InputError(f"{path} is not a YOLO data file: it has neither names nor train")
    if not data_yaml.splits_by_path:
        causes = "; ".join(data_yaml.problems) or "it has no train or val"
        raise InputError(f"{path} declares no existing images ({causes}): correct its paths")
    return data_yaml


def read_coco_dataset(path: Path, bands: Sequence[int], listing_problems: list[str]) -> Dataset:
    """Read exactly the images that the COCO file `path` lists."""
    format_ = detect_format(path)
    if format_ and format_.name != "coco" and format_ != UNKNOWN_FORMAT:
        remedy = "pass the directory that contains the labels and images"
        if format_.export_hint:
            remedy = f"export {format_.export_hint}"
        raise InputError(f"{path} ({format_.name}) is not a COCO dataset file: {remedy}")
    document = (format_ and format_.document) or read_json(path)

    root = path.parent.parent if normalize_name(path.parent.name) == "annotations" else path.parent
    sibling_directory = root.parent / "images"  # For labels/a.json beside images/.
    for directory in filter(Path.is_dir, (root, sibling_directory)):
        files = list_files(directory, listing_problems)
        index = ImageIndex(Path(os.path.commonpath([root, directory])), files)
        matches = list(match_coco_annotations(path, document, index))
        if any(match.sample.image for match in matches):
            break
    return resolve_annotation_matches(matches, index, bands)


def build_dataset(
    root: Path,
    files: Sequence[Path],
    data_yamls: Sequence[DataYaml],
    bands: Sequence[int],
    class_field: str,
) -> Dataset:
    """Build an unnamed dataset from the images and label files among `files`."""
    files = list(dict.fromkeys(files))
    index = ImageIndex(root, files)
    matcher = AnnotationMatcher(files, index, ClassNameResolver(data_yamls, files), class_field)
    dataset = resolve_annotation_matches(matcher.matches, index, bands)
    matched_images = {sample.image for sample in dataset.samples}
    reject_unread_labels(matcher, matched_images)

    for image in index.images:
        if image not in matched_images:
            sample = Sample(image.stem, image, image, labelled=False)
            sample, sample_problems = validate_sample(sample, bands)
            dataset.samples.append(sample)
            dataset.problems += sample_problems

    samples, problems = assign_splits(dataset.samples, files, data_yamls, index)
    unused_files = dataset.unused_files | matcher.unused_files
    problems += summarize_file_messages(unused_files | matcher.warnings)
    problems += summarize_file_messages(
        dict.fromkeys(sorted(index.mask_directories), "holds masks, which are skipped")
    )
    return Dataset("", samples, problems + dataset.problems, unused_files)


def reject_unread_labels(
    matcher: AnnotationMatcher, matched_images: Collection[Path | None]
) -> None:
    """Raise if no label file could be read, or if an image's only labels lack class names."""
    for file, image in matcher.unread_label_files.items():
        if not matcher.matches or (image and image not in matched_images):
            raise InputError(
                f"{file} {matcher.unused_files[file]}. "
                "To use the images without labels, move the label files away"
            )


def mark_background_images(dataset: Dataset, data_yaml: DataYaml) -> None:
    """Apply Ultralytics' rule in place: in a split with labels, no label file means background.

    An image that shares its stem with an unused file may have labels, so it is excepted.
    """
    samples = dataset.samples
    unused_stems = {normalize_image_stem(file.stem) for file in dataset.unused_files}
    labelled_splits = {
        data_yaml.get_split(sample.image) for sample in samples if sample.image and sample.classes
    } - {""}
    for sample in samples:
        has_label_file = sample.annotation_path != sample.image
        if sample.image and not has_label_file and normalize_name(sample.name) not in unused_stems:
            sample.labelled |= data_yaml.get_split(sample.image) in labelled_splits


def summarize_file_messages(messages: Mapping[Path, str]) -> list[str]:
    """Return one line for each distinct message, with its first path and the count of others."""
    paths_by_message = defaultdict(list)
    for path, message in messages.items():
        paths_by_message[message].append(path)
    return [
        f"{path} (and {len(others):,} more) {message}" if others else f"{path} {message}"
        for message, (path, *others) in paths_by_message.items()
    ]
