"""The seven domain shifts, and the image lists in splits/ that define their datasets."""

import shutil
from pathlib import Path
from typing import Any

from mgdat_kit.data.builtin_datasets import read_builtin_samples
from mgdat_kit.utils.errors import InputError
from mgdat_kit.utils.files import read_lines

SPLITS_DIRECTORY = Path(__file__).with_name("splits")
RSOD_CLASS_MAP = {
    "aircraft": "airplane",
    "oiltank": "storage-tank",
    "playground": "ground-track-field",
}
# The value of --shifts -> the source and the target. Lowercase names are built-in datasets.
SHIFTS = {
    "DOTA10": ("nwpu", "dota10"),
    "RSOD": ("nwpu", "RSOD"),
    "NWPU": ("RSOD", "nwpu"),
    "tanks": ("nwpu", "AirbusTanks"),
    "planes": ("nwpu", "AirbusPlanes"),
    "SSDD": ("nwpu", "SSDD"),
    "DIOR": ("nwpu", "DIOR"),
}
UNSPLIT_SHIFT = "DIOR"  # has no train split, so it gets no oracle and is not used for tuning


def get_shift_title(shift: str) -> str:
    """Return the column heading of `shift`."""
    return f"{SHIFTS[shift][0].upper()} → {shift}"


def prepare_shift(shift: str, data_root: Path, output_directory: Path) -> dict[str, Any]:
    """Check the datasets of `shift` against their image lists, and return its settings."""

    def prepare_dataset(name: str) -> str:
        if name.islower():
            return name
        if name == "DIOR":
            return str(copy_dior_subset(data_root, output_directory / "DIOR-subset"))
        check_image_list(data_root / name)
        return str(data_root / name)

    source, target = map(prepare_dataset, SHIFTS[shift])
    class_map = {"class_map": RSOD_CLASS_MAP} if "RSOD" in SHIFTS[shift] else {}
    return {"source": source, "target": target} | class_map


def check_image_list(directory: Path) -> None:
    """Require the YOLO dataset in `directory` to hold exactly the images of its list."""
    list_path = SPLITS_DIRECTORY / f"{directory.name}.txt"
    expected = set(read_lines(list_path))
    actual = {f"{path.parent.name}/{path.stem}" for path in directory.glob("images/*/[!.]*")}
    if differences := sorted(expected ^ actual):
        raise InputError(
            f"{directory / 'images'} differs from {list_path} in {len(differences):,} images, "
            f"such as {differences[0]}. docs/results.md describes how to prepare it"
        )


def copy_dior_subset(data_root: Path, directory: Path) -> Path:
    """Copy the listed DIOR images and their labels into `directory`, as one unsplit dataset."""
    if directory.exists():
        return directory
    names = set(read_lines(SPLITS_DIRECTORY / "DIOR.txt"))
    paths = [
        (sample.image, sample.annotation_path)
        for sample in read_builtin_samples("dior", data_root)
        if sample.name in names and sample.image
    ]
    if len(paths) < len(names):
        raise InputError(
            f"{data_root} has only {len(paths)} of the {len(names)} images in "
            f"{SPLITS_DIRECTORY / 'DIOR.txt'}. Some are in JPEGImages-test of the official archive"
        )
    partial_directory = directory.with_suffix(".partial")
    partial_directory.mkdir(parents=True, exist_ok=True)
    for image_path, annotation_path in paths:
        shutil.copy(image_path, partial_directory)
        shutil.copy(annotation_path, partial_directory)
    return partial_directory.rename(directory)
