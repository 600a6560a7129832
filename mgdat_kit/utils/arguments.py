"""Command-line flags that several commands share."""

import argparse
import math


def parse_class_pair(text: str) -> tuple[str, str]:
    old_name, _, new_name = text.partition("=")
    if not (old_name and new_name):
        raise argparse.ArgumentTypeError(f"expected OLD=NEW, not {text!r}")
    return old_name, new_name


def parse_band_number(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"band numbers start at 1, not {text!r}")
    return int(text)


def parse_gsd(text: str) -> float:
    try:
        gsd = float(text)
    except ValueError:
        gsd = math.nan
    if not 0 < gsd < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive number of m/px, not {text!r}")
    return gsd


def add_gsd_flag(parser: argparse.ArgumentParser) -> None:
    """Add --gsd, whose default of 0 means unknown."""
    parser.add_argument(
        "--gsd",
        type=parse_gsd,
        default=0.0,
        metavar="X",
        help="GSD in m/px, for images that state none",
    )


def add_bands_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--bands",
        nargs=3,
        type=parse_band_number,
        default=(),
        metavar=("R", "G", "B"),
        help="1-based red, green and blue band numbers, for rasters that do not declare them",
    )


def add_data_root_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data-root",
        metavar="DIR",
        help="directory of the built-in datasets (default: $MGDAT_DATA, else ./datasets)",
    )


def add_dataset_flags(parser: argparse.ArgumentParser) -> None:
    """Add --data-root, --class-map, --class-field and --bands."""
    add_data_root_flag(parser)
    parser.add_argument(
        "--class-map",
        nargs="+",
        action="extend",
        type=parse_class_pair,
        default=[],
        metavar="OLD=NEW",
        help="rename classes when labels are read, as in aircraft=airplane",
    )
    parser.add_argument(
        "--class-field",
        default="",
        metavar="NAME",
        help="the GeoJSON property that holds the class name",
    )
    add_bands_flag(parser)
