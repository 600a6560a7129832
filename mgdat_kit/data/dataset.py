"""A dataset, and the selection of its samples for training and evaluation."""

import functools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mgdat_kit.data.class_names import map_class_names, sort_class_names
from mgdat_kit.structures import Sample

IMAGE_STATES = ("labelled", "background", "unlabelled", "unreadable", "missing")


def count_boxes(samples: Sequence[Sample]) -> dict[str, int]:
    """Return the number of boxes of each class that has any, in `sort_class_names` order."""
    box_counts = Counter(name for sample in samples for name in sample.classes)
    return {name: box_counts[name] for name in sort_class_names(box_counts)}


def _prefer_labelled(samples: list[Sample]) -> list[Sample]:
    """Return the labelled samples, or all samples if none is labelled."""
    return [sample for sample in samples if sample.labelled] or samples


@dataclass
class Dataset:
    name: str
    samples: list[Sample]
    problems: list[str]  # messages about clipped or dropped boxes and unreadable or unused files
    unused_files: dict[Path, str] = field(default_factory=dict)  # label file -> reason
    is_builtin: bool = False  # if True, images that are not on disk are excluded from evaluation
    raw_class_names: Collection[str] = ()  # before --class-map

    @functools.cached_property
    def evaluation_split(self) -> str:
        """The default split for evaluation: "test" or "val", whichever has boxes.

        For an unsplit dataset it is "labelled" if only some images are labelled, and else "all".
        """
        splits = {sample.split for sample in self.samples}
        splits_with_boxes = {sample.split for sample in self.samples if sample.classes}
        for split in ("test", "val"):
            if split in (splits_with_boxes or splits) and len(splits) > 1:
                return split
        has_unlabelled_images = not all(sample.labelled for sample in self.samples)
        return "labelled" if splits_with_boxes and has_unlabelled_images else "all"

    def get_split(self, split: str) -> list[Sample]:
        """Return the samples of "train", "val", "test" or "all".

        "test" selects `evaluation_split`, and "train" selects every sample that training may use.
        In a fully labelled or fully unlabelled dataset without splits, both select all samples.
        """
        if split == "all" or self.evaluation_split == "all":
            return self.samples
        if split == "train":
            return self._get_training_split()
        if self.evaluation_split == "labelled":
            return _prefer_labelled(self.samples)
        split = self.evaluation_split if split == "test" else split
        return _prefer_labelled([sample for sample in self.samples if sample.split == split])

    def _get_training_split(self) -> list[Sample]:
        if self.evaluation_split == "labelled":
            unlabelled = [sample for sample in self.samples if not sample.labelled]
            # A minority of unlabelled images, such as one preview, is too few to adapt to.
            return unlabelled if 2 * len(unlabelled) >= len(self.samples) else self.samples
        remaining = [sample for sample in self.samples if sample.split != self.evaluation_split]
        return [sample for sample in remaining if sample.split != "test"] or remaining

    def get_available_samples(self, split: str) -> list[Sample]:
        """Return the samples of `split` whose images are on disk."""
        return [sample for sample in self.get_split(split) if sample.image]

    def get_evaluation_samples(self, split: str) -> list[Sample]:
        """Return the samples of `split` to evaluate on.

        Corrupt and missing images are included, so that their boxes count as false negatives.
        Only a built-in dataset, of which users may have a partial copy, excludes missing images.
        """
        samples = self.get_available_samples(split) if self.is_builtin else self.get_split(split)
        return _prefer_labelled(samples)

    def get_supervised_samples(self) -> list[Sample]:
        """Return the samples whose labels may be trained on."""
        split = "all" if self.evaluation_split == "labelled" else "train"
        return [sample for sample in self.get_available_samples(split) if sample.labelled]

    @property
    def file_summary(self) -> dict[str, Any]:
        """The number of images in each of IMAGE_STATES, and the paths of unused label files."""
        state_counts = Counter(sample.state for sample in self.samples)
        summary: dict[str, Any] = {state: state_counts[state] for state in IMAGE_STATES}
        return summary | {"unused_files": [str(path) for path in self.unused_files]}

    def remap_classes(
        self, class_map: Mapping[str, str], known_classes: Sequence[str] = ()
    ) -> "Dataset":
        """Return a copy with `class_map` applied and classes spelled as in `known_classes`."""
        names = list(count_boxes(self.samples))
        classes = map_class_names(names, class_map, known_classes)
        samples = [
            replace(sample, classes=[classes[name] for name in sample.classes])
            for sample in self.samples
        ]
        # Samples share their class list objects, so each list is visited once.
        class_lists = {id(sample.known_classes): sample.known_classes for sample in samples}
        raw_class_names = set(names).union(*class_lists.values())
        return replace(self, samples=samples, raw_class_names=raw_class_names)

    def select_examples(self, count: int) -> list[Sample]:
        """Return up to `count` evenly spaced samples of the test split, for visualization."""
        samples = self.get_available_samples("test") or self.get_available_samples("all")
        return samples[:: max(1, len(samples) // count)][:count]
