"""A run's datasets, classes, training samples and resize policies."""

import functools
from pathlib import Path
from typing import NamedTuple

from mgdat_kit.data.builtin_datasets import format_download_hint
from mgdat_kit.data.dataset import Dataset, count_boxes
from mgdat_kit.data.resize_policy import (
    ResizePolicy,
    build_resize_policy,
    format_resize_policy,
    get_model_gsd,
)
from mgdat_kit.settings import Settings
from mgdat_kit.structures import Sample
from mgdat_kit.utils.errors import InputError
from mgdat_kit.utils.logging import logger


class Task(NamedTuple):
    classes: list[str]
    sources: list[Dataset]
    target: Dataset  # the first source if the run has no target
    labelled_samples: list[list[Sample]]  # one list per source; the target's for the oracle
    unlabelled_samples: list[Sample]
    resize_policies: list[ResizePolicy]  # the target's, if it has images, then each source's
    unreadable_images: set[Path]  # the samplers add each image that they fail to read

    def count_training_images(self) -> dict[str, int]:
        """Count the readable "labelled" and "unlabelled" images, and any "unreadable" ones."""
        labelled_samples = [sample for samples in self.labelled_samples for sample in samples]
        unreadable_images = self.unreadable_images | {
            sample.image
            for sample in [*labelled_samples, *self.unlabelled_samples]
            if not sample.readable
        }

        def count_readable(samples: list[Sample]) -> int:
            return sum(sample.image not in unreadable_images for sample in samples)

        image_counts = {
            "labelled": count_readable(labelled_samples),
            "unlabelled": count_readable(self.unlabelled_samples),
        }
        if unreadable_images:
            image_counts["unreadable"] = len(unreadable_images)
        return image_counts


def make_task(
    settings: Settings,
    classes: list[str],
    sources: list[Dataset],
    target: Dataset | None,
    model_gsd: float = 0,
) -> Task:
    """Select the training samples and compute the resize policies.

    `model_gsd` is the GSD in m/px that the run inherits under --from, or 0.
    """

    def get_training_samples(dataset: Dataset, name: str) -> list[Sample]:
        if samples := dataset.get_available_samples("train"):
            return samples
        hint = format_download_hint(name, Path(settings.data_root))
        raise InputError(f"none of {dataset.name}'s training images is on disk. {hint}")

    labelled_datasets = list(zip(sources, settings.source, strict=True))
    if target and settings.method == "oracle":
        labelled_datasets = [(target, settings.target)]
    labelled_samples = []
    for dataset, name in labelled_datasets:
        samples = dataset.get_supervised_samples() or get_training_samples(dataset, name)
        if count_boxes(samples).keys().isdisjoint(classes):
            raise InputError(f"{dataset.name}'s training images have no labels to train on")
        labelled_samples.append(samples)

    unlabelled_samples = []
    if target and settings.is_adaptive:
        unlabelled_samples = get_training_samples(target, settings.target)
    return Task(
        classes,
        sources,
        target or sources[0],
        labelled_samples,
        unlabelled_samples,
        build_resize_policies(settings, sources, target, model_gsd),
        unreadable_images=set(),
    )


def build_resize_policies(
    settings: Settings, sources: list[Dataset], target: Dataset | None, inherited_gsd: float
) -> list[ResizePolicy]:
    """Compute and log the policies, in the order of `Task.resize_policies`.

    The model's GSD is `inherited_gsd` or, if that is 0, set by the first dataset that has a GSD.
    """
    build_policy = functools.partial(
        build_resize_policy,
        short_side=settings.size,
        min_anchor_size=min(settings.anchor_sizes),
        max_zoom=max(1, *settings.zoom),
    )
    source_policies: list[ResizePolicy] = []
    source_scales = settings.source_scale or [0] * len(sources)
    source_gsds = settings.source_gsd or [0] * len(sources)
    for source, scale, gsd in zip(sources, source_scales, source_gsds, strict=True):
        model_gsd = inherited_gsd or get_model_gsd(source_policies)
        policy = build_policy(source, scale=scale, default_gsd=gsd, model_gsd=model_gsd)
        logger.info(format_resize_policy(policy, source, "source"))
        source_policies.append(policy)
    if target is None or not target.get_available_samples("all"):
        return source_policies

    # The target follows the sources, unless --target-scale or its own labels set its factor.
    follows_sources = not settings.target_scale and settings.method != "oracle"
    reference_policies = source_policies if follows_sources else []
    model_gsd = inherited_gsd or get_model_gsd(reference_policies)
    if settings.target_gsd and follows_sources and not model_gsd:
        logger.warning("--target-gsd cannot set the target's resize factor without --source-gsd")
    policy = build_policy(
        target,
        scale=settings.target_scale,
        default_gsd=settings.target_gsd,
        model_gsd=model_gsd,
        source_policies=reference_policies,
    )
    logger.info(format_resize_policy(policy, target, "target"))
    return [policy, *source_policies]
