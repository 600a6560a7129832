"""The command line of train.py, generated from the fields of `Settings`."""

import argparse
import dataclasses
import typing
from collections.abc import Sequence
from typing import Any

from mgdat_kit.settings import FIELDS, format_setting_flag
from mgdat_kit.utils.arguments import add_dataset_flags

DESCRIPTION = """Train a detector on a labelled source and adapt it to an unlabelled target. The
defaults are the paper's, for a GPU; --preset, --recipe and --method replace some of them."""
NUMBER_METAVARS: dict[Any, str] = {int: "N", float: "X"}


def add_setting_flag(parser: argparse.ArgumentParser, field: dataclasses.Field) -> None:
    """Add the flag of a `Settings` field, in the form that the field's type requires."""
    flag, help_text = format_setting_flag(field.name), field.metadata["help"]
    if field.default not in ("", ()) and "default:" not in help_text:
        help_text += f" (default: {format_value(field.default)})"
    if field.type is bool:
        parser.add_argument(flag, action=argparse.BooleanOptionalAction, help=help_text)
        return
    item_types = typing.get_args(field.type)
    scalar_type = item_types[0] if item_types else field.type
    choices = field.metadata["choices"]
    parser.add_argument(
        flag,
        dest=field.name,
        type=scalar_type,
        nargs="+" if ... in item_types else len(item_types) or None,  # type: ignore[arg-type]
        choices=choices,
        metavar=None if choices else field.metadata["metavar"] or NUMBER_METAVARS.get(scalar_type),
        help=help_text,
    )


def format_value(value: Any) -> str:
    if isinstance(value, tuple):
        return " ".join(map(format_value, value))
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def parse_settings(
    argv: Sequence[str] | None = None, description: str = DESCRIPTION
) -> tuple[dict[str, Any], bool]:
    """Parse train.py's arguments. Return the overrides for `resolve_settings`, and --resume."""
    parser = argparse.ArgumentParser(
        description=description,
        usage="%(prog)s --source DATASET --target DATASET [options]",
        argument_default=argparse.SUPPRESS,
    )
    for field in FIELDS.values():
        if field.metadata["help"]:  # add_dataset_flags defines the others
            add_setting_flag(parser, field)
    add_dataset_flags(parser)
    parser.set_defaults(class_map=None, class_field=None, bands=None)
    parser.add_argument(
        "--config", metavar="FILE", help="repeat the run of this settings.json; flags override it"
    )
    parser.add_argument(
        "--resume", action="store_true", help="resume this command's run if it has a checkpoint"
    )
    arguments = vars(parser.parse_args(argv))
    resume = arguments.pop("resume", False)
    overrides = {name: value for name, value in arguments.items() if value is not None}
    if not (
        overrides.keys() & {"source", "start_from", "config"} or (resume and "out" in overrides)
    ):
        parser.error("--source, --from or --config is required")
    if "class_map" in overrides:
        overrides["class_map"] = dict(overrides["class_map"])
    return overrides, resume
