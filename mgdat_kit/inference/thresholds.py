"""The score threshold of each class, from --threshold, --thresholds and --classes."""

from collections.abc import Mapping, Sequence

import numpy as np

from mgdat_kit.data.class_names import normalize_class_name
from mgdat_kit.utils.errors import InputError


def select_classes(selected_names: Sequence[str], class_names: Sequence[str]) -> list[str]:
    """Return the model's `class_names` that --classes selects: all, if it is empty."""
    known_keys = {normalize_class_name(name) for name in class_names}
    for name in selected_names:
        if normalize_class_name(name) not in known_keys:
            raise InputError(f"--classes {name} is not among the model's: {', '.join(class_names)}")
    selected_keys = {normalize_class_name(name) for name in selected_names or class_names}
    return [name for name in class_names if normalize_class_name(name) in selected_keys]


def build_class_thresholds(
    class_names: Sequence[str],
    selected_names: Sequence[str],
    thresholds_by_class: Mapping[str, float],
    default_threshold: float,
) -> np.ndarray:
    """Return the threshold of each of `class_names`. It is infinite for an unselected class."""
    thresholds = np.full(len(class_names), np.inf)
    for name in select_classes(selected_names, class_names):
        thresholds[class_names.index(name)] = thresholds_by_class.get(name, default_threshold)
    return thresholds
