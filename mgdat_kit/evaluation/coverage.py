"""The images and boxes that an evaluation covers, and their overlap with the training data."""

from collections.abc import Sequence
from typing import Any

from mgdat_kit.checkpoint import TrainedModel
from mgdat_kit.data.dataset import Dataset, count_boxes
from mgdat_kit.data.identity import contains_image
from mgdat_kit.structures import Detections, Sample


def summarize_coverage(
    dataset: Dataset,
    split: str,
    samples: Sequence[Sample],
    detections_per_image: Sequence[Detections | None],
    class_names: Sequence[str],
) -> dict[str, Any]:
    """Count the evaluated images, and the boxes that are ignored or not of `class_names`."""
    is_unsplit = dataset.evaluation_split in ("all", "labelled")
    missed_images = [
        sample.name
        for sample, detections in zip(samples, detections_per_image, strict=True)
        if detections is None
    ]
    gt_counts = count_boxes(samples)
    return {
        "data": dataset.name,
        "split": dataset.evaluation_split if split == "test" or is_unsplit else split,
        "images": len(samples),
        "images_in_split": len(dataset.get_split(split)),
        "images_missed": missed_images,
        "left_out": {name: count for name, count in gt_counts.items() if name not in class_names},
        "difficult_boxes": sum(int(sample.difficult.sum()) for sample in samples),
        "accounts": dataset.file_summary,
    }


def count_training_overlap(
    trained_model: TrainedModel, samples: Sequence[Sample]
) -> dict[str, int]:
    """Count the `samples` in the model's training data: in total, and with their labels."""
    paths = [sample.image for sample in samples if sample.image]
    labelled_images = trained_model.labelled_images
    training_images = labelled_images | trained_model.unlabelled_images
    return {
        "trained_on": sum(contains_image(training_images, path) for path in paths),
        "trained_on_with_labels": sum(contains_image(labelled_images, path) for path in paths),
    }
