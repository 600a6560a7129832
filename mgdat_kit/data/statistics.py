"""Dataset statistics: the table of data.py, and the report that precedes training."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from mgdat_kit.data.class_names import find_similar_class
from mgdat_kit.data.dataset import IMAGE_STATES, Dataset, count_boxes
from mgdat_kit.structures import Sample
from mgdat_kit.utils.errors import InputError
from mgdat_kit.utils.formatting import format_table
from mgdat_kit.utils.logging import logger

MAX_REPORTED_PROBLEMS = 20


def summarize_samples(samples: Sequence[Sample]) -> dict[str, Any]:
    box_counts = count_boxes(samples)
    return {
        "images": len(samples),
        "images_on_disk": sum(sample.image is not None for sample in samples),
        "boxes": sum(box_counts.values()),
        "classes": box_counts,
    }


def compute_statistics(dataset: Dataset) -> dict[str, Any]:
    """Return the image and box counts, in total and per split, as data.py --json prints them."""
    split_summaries = {}
    for split in ("train", "val", "test"):
        if samples := [sample for sample in dataset.samples if (sample.split or "train") == split]:
            split_summaries[split] = summarize_samples(samples)
    return summarize_samples(dataset.samples) | {
        "splits": split_summaries,
        "accounts": dataset.file_summary,
        "problems": dataset.problems,
    }


def format_statistics(dataset: Dataset) -> str:
    """Format `compute_statistics` as a table with one column per split."""
    statistics = compute_statistics(dataset)
    columns = statistics["splits"] | {"all": statistics}
    rows = [[dataset.name, *columns]]
    for key in ("images", "images_on_disk", "boxes"):
        rows.append([key.replace("_", " "), *(f"{column[key]:,}" for column in columns.values())])
    for class_name in statistics["classes"]:
        box_counts = [column["classes"].get(class_name, 0) for column in columns.values()]
        rows.append([f"  {class_name}", *(f"{count:,}" for count in box_counts)])
    return f"{format_table(rows)}\n{format_image_counts(dataset)}"


def format_image_counts(dataset: Dataset) -> str:
    """Format the number of images in each state, and of unused label files, on one line."""
    summary = dataset.file_summary
    text = ", ".join(f"{summary[state]:,} {state}" for state in IMAGE_STATES if summary[state])
    if summary["unlabelled"] and summary["labelled"]:
        text += " (unlabelled images are not evaluated; an empty label file marks a background)"
    if dataset.unused_files:
        text += f"; label files not used: {len(dataset.unused_files):,}"
    return text


def format_box_counts(box_counts: Mapping[str, int]) -> str:
    return ", ".join(f"{class_name} {count:,}" for class_name, count in box_counts.items())


def report_dataset(dataset: Dataset, classes: Sequence[str], role: str) -> None:
    """Log which images and boxes of `dataset` a model with `classes` uses.

    `role`, such as "source", starts the report. Raises InputError if the dataset has boxes but
    none of `classes`.
    """
    box_counts = count_boxes(dataset.samples)
    kept_counts = {name: count for name, count in box_counts.items() if name in classes}
    dropped_counts = {name: count for name, count in box_counts.items() if name not in classes}
    similar_classes = {name: find_similar_class(name, classes) for name in dropped_counts}
    if dropped_counts and not kept_counts:
        pairs = shlex.join(f"{old}={new or 'CLASS'}" for old, new in similar_classes.items())
        raise InputError(
            f"{dataset.name} shares no class name with the source. Pair them with "
            f"--class-map {pairs} (the source's classes are: {', '.join(classes)})"
        )

    available_count = len(dataset.get_available_samples("all"))
    logger.info(
        f"{role} {dataset.name}: {available_count:,} of {len(dataset.samples):,} images are on disk"
    )
    logger.info(f"  {format_image_counts(dataset)}")
    if kept_counts:
        logger.info(f"  kept: {format_box_counts(kept_counts)}")
    if dropped_counts:
        logger.info(
            f"  dropped (not a source class; see --class-map): {format_box_counts(dropped_counts)}"
        )
    if pairs := shlex.join(f"{old}={new}" for old, new in similar_classes.items() if new):
        logger.info(f"  to keep classes with similar names, add: --class-map {pairs}")
    for problem in dataset.problems[:MAX_REPORTED_PROBLEMS]:
        logger.info(f"  {problem}")
    if (omitted_count := len(dataset.problems) - MAX_REPORTED_PROBLEMS) > 0:
        logger.info(f"  and {omitted_count:,} more problems; data.py lists all of them")
