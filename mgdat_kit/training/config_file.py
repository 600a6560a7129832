"""Repetition of a stored run's settings (--config)."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mgdat_kit.migration import read_settings_file
from mgdat_kit.settings import (
    DERIVED,
    FIELDS,
    SELECTOR_SETTINGS,
    apply_defaults,
    get_selected_defaults,
)
from mgdat_kit.utils.errors import InputError


def find_dependent_settings(stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> set[str]:
    """Return the names in `stored` that belong to a choice or dataset that `overrides` replaces."""
    names: set[str] = set()
    for name in SELECTOR_SETTINGS:
        if name in stored and overrides.get(name, stored[name]) != stored[name]:
            names.update(get_selected_defaults(name, stored[name]))
            names.update(get_selected_defaults(name, overrides[name]))
    for domain in ("source", "target"):
        if domain in overrides:
            names |= {f"{domain}_scale", f"{domain}_gsd"}
    return names


def read_config(path: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults for --config: the settings in the file `path`, except `out`.

    A value that the stored run derived, such as `burn_up`, is derived again after `overrides`.
    """
    if "start_from" in overrides:
        raise InputError("--config cannot be combined with --from, which has its own settings")
    stored = read_settings_file(path)
    omitted_names = {"out"} | find_dependent_settings(stored, overrides)
    if "burn_up_share" in overrides:
        omitted_names.add("burn_up")
    for name, value in stored.items():
        if FIELDS[name].default is DERIVED:
            other_settings = {key: stored[key] for key in stored.keys() - {name}}
            if apply_defaults(other_settings)[name] == value:
                omitted_names.add(name)
    return {name: value for name, value in stored.items() if name not in omitted_names}
