"""Conversion of the checkpoints and settings files of earlier releases to the current format."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from mgdat_kit.data.identity import migrate_image_identity
from mgdat_kit.settings import Settings, convert_settings
from mgdat_kit.utils.errors import InputError
from mgdat_kit.utils.files import read_json

# For each setting added since format 1, the value that reproduces the runs stored without it.
# A setting that is not listed takes its default.
SINCE_FORMAT_1: dict[str, Any] = {
    "instances": "labelled",
    "discriminator_lr": 1.0,
    "strong_burn_up": True,
    "weak_source_probability": 0.0,
    "rotate90": False,
    "object_crops": False,
    "random_erasing": True,
    "sensor_augmentation": False,
    "stride": 16,
    "cool_down": 0.0,
}
RENAMED_SETTINGS = {
    "aim": "object_crops",
    "turns": "rotate90",
    "sensors": "sensor_augmentation",
    "erasures": "random_erasing",
}


def migrate_settings(stored_settings: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the settings of format 1 or 2, which have `closer_look`. Return others unchanged."""
    if "closer_look" not in stored_settings:
        return dict(stored_settings)
    settings = {RENAMED_SETTINGS.get(name, name): value for name, value in stored_settings.items()}
    scale = settings.pop("closer_look")  # A value above 1 also selected the plus teacher.
    settings["teacher"] = "plus" if scale > 1 else "paper"
    settings["teacher_scale"] = scale if scale > 1 else Settings.teacher_scale
    return SINCE_FORMAT_1 | settings


def read_settings_file(path: Path) -> dict[str, Any]:
    """Read the settings.json of any release, with the current names and validated values."""
    stored_settings = read_json(path)
    if not isinstance(stored_settings, dict):
        raise InputError(f"{path} is not a run's settings.json: expected a JSON object")
    try:
        return convert_settings(migrate_settings(stored_settings))
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def migrate_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Convert `checkpoint` in place, one format at a time, and return it."""
    if checkpoint["mgdat_format"] == 1:
        migrate_format_1(checkpoint)
    if checkpoint["mgdat_format"] == 2:
        migrate_format_2(checkpoint)
    return checkpoint


def migrate_format_1(checkpoint: dict[str, Any]) -> None:
    settings = checkpoint["settings"]
    settings |= {"source": (settings["source"],), "test_zoom": (settings["test_zoom"],)}

    # The method's state was named "discriminators", with the enabled modules in a list.
    module_names = [name for name in ("pfa", "imfa", "infa") if settings[name]]
    method_state = {
        re.sub(r"^alignments\.(\d)", lambda match: module_names[int(match[1])], key): tensor
        for key, tensor in checkpoint.pop("discriminators").items()
    }
    if settings["method"] == "mgdat" and settings["closer_look"] > 1:  # Plus had no statistics.
        for name in ("weights", "scores"):
            method_state[name] = torch.zeros(len(checkpoint["classes"]))

    # Every training image was resized to a short side of --size.
    typical_side, size = checkpoint.pop("native_side"), settings["size"]
    policy = {
        "name": "the training images",
        "reason": f"a short side of --size {size}",
        "factor": size / typical_side,
        "short_side": size,
        "typical_side": typical_side,
        "largest_sides": [1.1 * side for side in checkpoint.pop("largest_sides")],
        "metres": 0.0,
        "forced": True,
        "images": [*checkpoint["labelled_images"], *checkpoint["unlabelled_images"]],
    }
    checkpoint |= {"mgdat_format": 2, "method": method_state, "scales": [policy]}


def migrate_format_2(checkpoint: dict[str, Any]) -> None:
    for key in ("labelled_images", "unlabelled_images"):
        checkpoint[key] = list(map(migrate_image_identity, checkpoint[key]))
    for policy in checkpoint["scales"]:
        policy["images"] = list(map(migrate_image_identity, policy["images"]))
        policy["gsd"] = policy.pop("metres")
    checkpoint |= {"mgdat_format": 3, "settings": migrate_settings(checkpoint["settings"])}
