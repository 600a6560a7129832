"""Reading a COCO results file, and matching its images to a dataset's samples."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePath, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np

from mgdat_kit.annotations.validation import have_same_aspect_ratio
from mgdat_kit.data.class_names import check_class_map, map_class_names, sort_class_names
from mgdat_kit.data.dataset import Dataset, count_boxes
from mgdat_kit.images import Size
from mgdat_kit.structures import Detections, Sample
from mgdat_kit.utils.errors import InputError, wrap_parse_errors
from mgdat_kit.utils.files import disable_garbage_collection, normalize_name, read_json


class DetectionsEntry(NamedTuple):
    """One image of a results file."""

    file_name: PurePath
    size: Size  # (width, height) in pixels; 0 if not stated
    detections: Detections


def convert_results_list(path: Path, rows: list[Any], samples: Sequence[Sample]) -> dict[str, Any]:
    """Convert a plain list of results to a COCO file, with the COCO labels of `samples`.

    The labels define the ids. A row's `file_name`, which Ultralytics writes, overrides `image_id`.
    """
    labels_path, *other_paths = {sample.annotation_path for sample in samples}
    labels = (
        None if other_paths or labels_path.suffix.lower() != ".json" else read_json(labels_path)
    )
    if not (isinstance(labels, dict) and "images" in labels):
        raise InputError(
            f"{path} is a list of results: pass the COCO file that defines its ids as --data"
        )
    if not any(isinstance(row, dict) and "file_name" in row for row in rows):
        return labels | {"annotations": rows}
    with wrap_parse_errors(path, "a list of results that each have a file_name"):
        rows = [row | {"image_id": str(row["file_name"])} for row in rows]
    file_names = dict.fromkeys(row["image_id"] for row in rows)
    images = [{"id": file_name, "file_name": file_name} for file_name in file_names]
    return labels | {"images": images, "annotations": rows}


def parse_entries(coco: Any) -> tuple[list[DetectionsEntry], list[str]]:
    """Return the entries and class names of a COCO file whose annotations have scores."""
    images, categories, rows = coco["images"], coco["categories"], coco["annotations"]
    image_index_by_id = {str(image["id"]): index for index, image in enumerate(images)}
    label_by_id = {str(category["id"]): label for label, category in enumerate(categories)}
    if len(image_index_by_id) < len(images):
        raise ValueError("two images have the same id")
    for key, known_ids in (("image_id", image_index_by_id), ("category_id", label_by_id)):
        if unknown_ids := {str(row[key]) for row in rows} - known_ids.keys():
            raise ValueError(f"{key} {min(unknown_ids)} is not defined")

    image_indices = np.array([image_index_by_id[str(row["image_id"])] for row in rows], int)
    labels = np.array([label_by_id[str(row["category_id"])] for row in rows], int)
    scores = np.array([row["score"] for row in rows], float)
    boxes = np.array([row["bbox"] for row in rows], float).reshape(len(rows), 4)
    if not (np.isfinite(boxes).all() and np.isfinite(scores).all()):
        raise ValueError("a box or score is not a finite number")
    boxes[:, 2:] += boxes[:, :2]
    detections = Detections(boxes, labels, scores)

    order = image_indices.argsort(kind="stable")
    boundaries = np.searchsorted(image_indices[order], range(1, len(images)))
    entries = []
    for image, row_indices in zip(images, np.split(order, boundaries), strict=False):
        width, height = (int(float(image.get(side) or 0)) for side in ("width", "height"))
        file_name = PureWindowsPath(image["file_name"])  # Splits at both / and \.
        entries.append(DetectionsEntry(file_name, (width, height), detections[row_indices]))
    return entries, [str(category["name"]) for category in categories]


def compute_path_similarity(file_name: PurePath, sample: Sample) -> tuple[int, bool]:
    """Return the number of trailing directories in common, and whether the suffixes are equal."""

    def count_common_directories(path: Path) -> int:
        pairs = zip(file_name.parent.parts[::-1], path.parent.parts[::-1], strict=False)
        return [*(normalize_name(a) == normalize_name(b) for a, b in pairs), False].index(False)

    path = sample.image or sample.annotation_path
    directory_count = max(map(count_common_directories, (path.absolute(), path.resolve())))
    return directory_count, normalize_name(file_name.suffix) == normalize_name(path.suffix)


def select_most_similar(
    pairs: list[tuple[DetectionsEntry, Sample]],
) -> list[tuple[DetectionsEntry, Sample]]:
    """Keep the (entry, sample) pairs that have the maximum path similarity."""
    if len(pairs) <= 1:
        return pairs
    similarities = [compute_path_similarity(entry.file_name, sample) for entry, sample in pairs]
    best_similarity = max(similarities)
    return [
        pair
        for pair, similarity in zip(pairs, similarities, strict=True)
        if similarity == best_similarity
    ]


def match_entries_to_samples(
    path: Path, entries: Sequence[DetectionsEntry], dataset: Dataset, samples: Sequence[Sample]
) -> list[DetectionsEntry | None]:
    """Return each sample's entry, matched by file stem and, among equal stems, by directories."""
    samples_by_stem = defaultdict(list)
    for sample in dataset.samples:  # All splits: an entry may belong to an image of another one.
        samples_by_stem[normalize_name(sample.name)].append(sample)

    candidates: dict[int, list[tuple[DetectionsEntry, Sample]]] = {
        id(sample): [] for sample in samples
    }
    for entry in entries:
        stem = normalize_name(entry.file_name.stem)
        pairs = select_most_similar([(entry, sample) for sample in samples_by_stem[stem]])
        matched_samples = [sample for _, sample in pairs if id(sample) in candidates]
        if len(matched_samples) > 1:
            raise InputError(
                f"{path}: {entry.file_name} matches several images. Add its directory to file_name"
            )
        for sample in matched_samples:
            candidates[id(sample)].append((entry, sample))

    matched_entries = []
    for sample in samples:
        pairs = select_most_similar(candidates[id(sample)])
        if len(pairs) > 1:
            raise InputError(f"{path} has several images that match {sample.name}: keep one")
        matched_entries.append(pairs[0][0] if pairs else None)
    return matched_entries


def rescale_to_sample(path: Path, entry: DetectionsEntry, sample: Sample) -> Detections:
    """Convert the entry's boxes from the image size that it states to the size of `sample`."""
    if entry.size == sample.size or not all(entry.size + sample.size):
        return entry.detections
    if not have_same_aspect_ratio(entry.size, sample.size):
        raise InputError(
            f"{path}: the detections of {entry.file_name} are for size {entry.size}, but the image "
            f"has size {sample.size}, a different aspect ratio. Convert them to the image's pixels"
        )
    x_scale, y_scale = np.divide(sample.size, entry.size)
    return entry.detections.scale_boxes([x_scale, y_scale, x_scale, y_scale])


def map_result_classes(
    path: Path, raw_class_names: Sequence[str], dataset: Dataset, class_map: Mapping[str, str]
) -> tuple[list[str], np.ndarray]:
    """Return the file's classes as `dataset` spells them, and each raw name's index among them."""
    check_class_map(class_map, [*raw_class_names, *dataset.raw_class_names])
    gt_class_names = list(count_boxes(dataset.samples))
    mapped_names = map_class_names(raw_class_names, class_map, gt_class_names)
    class_names = sort_class_names(set(mapped_names.values()))
    if gt_class_names and set(gt_class_names).isdisjoint(class_names):
        raise InputError(f"{path} has none of {', '.join(gt_class_names)}: pass --class-map")
    label_map = [class_names.index(mapped_names[name]) for name in raw_class_names]
    return class_names, np.array(label_map, int)


@disable_garbage_collection()
def pair_detections(
    path: Path, dataset: Dataset, split: str, class_map: Mapping[str, str]
) -> tuple[list[Detections | None], list[Sample], list[str]]:
    """Return the file's detections for each sample to evaluate, those samples, and its classes.

    The detections are None for a sample that the file's list of images omits.
    """
    labelled_samples = [sample for sample in dataset.get_split(split) if sample.labelled]
    if not labelled_samples:
        raise InputError(f"{dataset.name} has no {split} labels to evaluate")
    content = read_json(path)
    is_list = isinstance(content, list)
    coco = convert_results_list(path, content, labelled_samples) if is_list else content
    with wrap_parse_errors(path, "a COCO file of detections with scores"):
        entries, raw_class_names = parse_entries(coco)
    class_names, label_map = map_result_classes(path, raw_class_names, dataset, class_map)
    matched_entries = match_entries_to_samples(path, entries, dataset, labelled_samples)
    if not any(matched_entries):
        raise InputError(f"{path} names none of {dataset.name}'s {split} images: see --split")

    detections_per_image, samples = [], []
    for sample, entry in zip(labelled_samples, matched_entries, strict=True):
        if dataset.is_builtin and not (entry or sample.image):
            continue  # A partial copy of a built-in dataset is evaluated on the images it has.
        if entry and sample.has_normalized_boxes and all(entry.size):
            # The image is missing, so only the results file states its size.
            gt_boxes = sample.boxes * np.tile(entry.size, 2)
            sample = replace(sample, boxes=gt_boxes, has_normalized_boxes=False)
        # A list of results has no row for an image without detections.
        detections = Detections.empty() if is_list else None
        if entry and not sample.has_normalized_boxes:
            detections = rescale_to_sample(path, entry, sample)
            detections = replace(detections, labels=label_map[detections.labels])
        detections_per_image.append(detections)
        samples.append(sample)
    return detections_per_image, samples, class_names
