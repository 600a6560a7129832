"""The metadata that a checkpoint stores about its run's settings and data."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mgdat_kit.checkpoint import FORMAT_VERSION, remove_paths
from mgdat_kit.data.identity import compute_image_identities, contains_image
from mgdat_kit.settings import Settings, Trait, format_setting_flag, get_setting_names
from mgdat_kit.structures import Sample
from mgdat_kit.training.task import Task
from mgdat_kit.utils import distributed
from mgdat_kit.utils.errors import InputError


def get_labelled_samples(task: Task) -> list[Sample]:
    return [sample for samples in task.labelled_samples for sample in samples]


def list_image_paths(task: Task) -> dict[str, list[Path]]:
    """Return the paths of the training images, in order, by checkpoint key."""
    labelled_paths = [sample.image for sample in get_labelled_samples(task) if sample.image]
    unlabelled_paths = [sample.image for sample in task.unlabelled_samples if sample.image]
    return {"labelled_images": labelled_paths, "unlabelled_images": unlabelled_paths}


def hash_labels(task: Task) -> str:
    samples = get_labelled_samples(task)
    labels = [(sample.classes, sample.boxes.round(2).tolist()) for sample in samples]
    return hashlib.sha256(repr(labels).encode()).hexdigest()


def build_run_metadata(settings: Settings, task: Task) -> dict[str, Any]:
    """Return the checkpoint entries that describe `settings` and `task`."""
    image_paths = list_image_paths(task)
    return {
        "mgdat_format": FORMAT_VERSION,
        "settings": dataclasses.asdict(settings),
        "classes": task.classes,
        **{key: compute_image_identities(paths) for key, paths in image_paths.items()},
        "labels": hash_labels(task),
        "scales": [dataclasses.asdict(policy) for policy in task.resize_policies],
        "processes": distributed.get_world_size(),
    }


def has_same_images(identities: Sequence[str], paths: Sequence[Path]) -> bool:
    return len(identities) == len(paths) and all(
        contains_image({identity}, path) for identity, path in zip(identities, paths, strict=True)
    )


def check_resumable(checkpoint: Mapping[str, Any], settings: Settings, task: Task) -> None:
    """Raise `InputError` if `checkpoint` is of another experiment than `settings` and `task`."""
    stored_settings = remove_paths(checkpoint["settings"])
    mutable_names = get_setting_names(Trait.MUTABLE_ON_RESUME)
    differences = [
        f"{format_setting_flag(name)} {stored_settings[name]} (now {value})"
        for name, value in remove_paths(vars(settings)).items()
        if name not in mutable_names and stored_settings[name] != value
    ]
    if checkpoint["classes"] != task.classes:
        differences.append("other classes")
    if checkpoint["labels"] != hash_labels(task):
        differences.append("other labels")
    for key, paths in list_image_paths(task).items():
        if not has_same_images(checkpoint[key], paths):
            differences.append(f"other {key.replace('_', ' ')}")
    if checkpoint["processes"] != (world_size := distributed.get_world_size()):
        differences.append(f"{checkpoint['processes']} processes (now {world_size})")
    if differences:
        raise InputError(
            f"cannot resume: the run had {', '.join(differences)}. "
            "Restore that, or start a new run with another --out"
        )
