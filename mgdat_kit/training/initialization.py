"""Initialization of a new run from a parent run's model (--from)."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from faster_rcnn import FasterRCNN
from mgdat_kit.checkpoint import get_default_role, remove_paths
from mgdat_kit.settings import Settings, Trait, get_setting_names
from mgdat_kit.training.config_file import find_dependent_settings
from mgdat_kit.utils.errors import InputError, format_flag

FINE_TUNING_SPEEDUP = 1.5  # the parent's adaptation steps per fine-tuning step
NEW_CLASS_LOGIT_OFFSET = -5  # relative to the background logit


def inherit_settings(parent: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults for --from: the `parent` checkpoint's settings, without burn-up."""
    parent_settings = parent["settings"]
    architecture_names = get_setting_names(Trait.ARCHITECTURE)
    old_values = remove_paths(parent_settings)
    new_values = remove_paths({**parent_settings, **overrides})
    for name in overrides:
        if name in architecture_names and new_values[name] != old_values[name]:
            raise InputError(
                f"{format_flag(name)} cannot change with --from: the model has {old_values[name]}"
            )
        if name in ("burn_up", "burn_up_share"):
            raise InputError(f"{format_flag(name)} has no effect with --from, which has no burn-up")

    omitted_names = find_dependent_settings(parent_settings, overrides) - architecture_names
    omitted_names |= get_setting_names(Trait.NOT_INHERITED)
    inherited = {
        name: value for name, value in parent_settings.items() if name not in omitted_names
    }
    if parent_settings["method"] == "source-only" and overrides.get("target"):
        inherited["method"] = Settings.method  # A new target is one to adapt to.

    iterations, ema = parent_settings["iterations"], parent_settings["ema"]
    if 0 < parent_settings["burn_up"] < iterations and "iterations" not in overrides:
        # Fewer steps with a faster EMA, so that ema ** steps is unchanged.
        iterations = math.ceil((iterations - parent_settings["burn_up"]) / FINE_TUNING_SPEEDUP)
        ema **= FINE_TUNING_SPEEDUP
    return inherited | {"iterations": iterations, "ema": ema, "burn_up": 0}


def load_pretrained_detector(student: FasterRCNN, parent: Mapping[str, Any]) -> None:
    """Load the `parent` checkpoint's detector into `student`, which may have further classes."""
    state = dict(parent[get_default_role(parent)])
    parent_class_count = len(parent["classes"])
    for key, initial_tensor in student.head.state_dict(prefix="head.").items():
        if key.startswith("head.regressor"):
            state[key] = torch.cat([state[key], initial_tensor[4 * parent_class_count :].cpu()])
        elif key.startswith("head.classifier"):
            # A new class copies the background, which is last, at a much lower logit. The old
            # classes therefore keep their scores.
            old_classes, background = state[key][:-1], state[key][-1:]
            new_classes = background.expand_as(initial_tensor[parent_class_count:-1])
            if key.endswith("bias"):
                new_classes = new_classes + NEW_CLASS_LOGIT_OFFSET
            state[key] = torch.cat([old_classes, new_classes, background])
    student.load_state_dict(state)


def has_same_backbone(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Return whether two checkpoints' detectors have bit-identical backbones."""
    first_state, second_state = first[get_default_role(first)], second[get_default_role(second)]
    return all(
        key in second_state and torch.equal(tensor, second_state[key])
        for key, tensor in first_state.items()
        if key.startswith("backbone.")
    )
