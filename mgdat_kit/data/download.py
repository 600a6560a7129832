"""Downloading a built-in dataset. Files that are already in the data root are never replaced."""

import shutil
import zipfile
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory

from mgdat_kit.data.builtin_datasets import BUILTIN_DATASETS, Archive, find_builtin_files
from mgdat_kit.data.dota10 import write_dota10
from mgdat_kit.images import IMAGE_SUFFIXES
from mgdat_kit.utils.errors import InputError
from mgdat_kit.utils.logging import logger

DOTA_DIRECTORY = "DOTAv1"  # the top-level directory of DOTAv1.zip


def is_absent(path: Path) -> bool:
    """Return whether `path` does not exist or is an image of 0 bytes, as a failed copy leaves."""
    return not path.exists() or (path.suffix.lower() in IMAGE_SUFFIXES and not path.stat().st_size)


def count_labelled_images(name: str, root: Path) -> int:
    label_paths, image_paths = find_builtin_files(name, root)
    return sum(stem in label_paths and not is_absent(path) for stem, path in image_paths.items())


def get_archive_path(archive: Archive, root: Path) -> Path:
    """Return where `archive` is kept until the dataset is complete, so that a retry reuses it."""
    return root / f".download-{archive.file_name}"


def download_and_extract(archive: Archive, root: Path, output_directory: Path) -> None:
    from torchvision.datasets.utils import download_url

    path = get_archive_path(archive, root)
    try:
        if not zipfile.is_zipfile(path):  # An interrupted download.
            path.unlink(missing_ok=True)
        download_url(archive.url, root, path.name, archive.md5)
        with zipfile.ZipFile(path) as zip_file:
            zip_file.extractall(output_directory / archive.subdirectory)
    except (OSError, HTTPException, RuntimeError, zipfile.BadZipFile) as error:
        if not isinstance(error, OSError) or not zipfile.is_zipfile(path):  # corrupt or partial
            path.unlink(missing_ok=True)
        raise InputError(
            f"could not download and extract {archive.url} ({error}). "
            f"Try again, or first extract it manually in {root / archive.subdirectory}"
        ) from error


def move_absent_files(source_directory: Path, destination_directory: Path) -> None:
    for path in sorted(source_directory.rglob("*")):
        destination = destination_directory / path.relative_to(source_directory)
        if path.is_file() and is_absent(destination):
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, destination)


def download_dataset(name: str, root: Path) -> None:
    """Add the missing files of the built-in dataset `name` to the data root `root`."""
    if name not in BUILTIN_DATASETS:
        raise InputError(f"--download takes one of {', '.join(BUILTIN_DATASETS)}")
    builtin = BUILTIN_DATASETS[name]
    logger.info(builtin.terms)
    if count_labelled_images(name, root) >= builtin.image_count:
        logger.info(f"{name} is already in {root}")
        return
    if builtin.manual_instructions:
        instructions = builtin.manual_instructions.format(directory=root / builtin.directory)
        raise InputError(f"{name} must be downloaded manually. {instructions}")

    root.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".extract-", dir=root) as temporary_directory:
        staging_root = Path(temporary_directory)
        has_dota = name == "dota10" and (root / DOTA_DIRECTORY / "labels/val_original").is_dir()
        if not has_dota:
            for archive in builtin.archives:
                download_and_extract(archive, root, staging_root)
        if name == "dota10":
            dota_directory = (root if has_dota else staging_root) / DOTA_DIRECTORY
            write_dota10(dota_directory, staging_root / builtin.directory)
        move_absent_files(staging_root / builtin.directory, root / builtin.directory)
    for archive in builtin.archives:
        get_archive_path(archive, root).unlink(missing_ok=True)

    if (image_count := count_labelled_images(name, root)) != builtin.image_count:
        logger.warning(
            f"{root / builtin.directory} has {image_count:,} labelled images instead of "
            f"{builtin.image_count:,}, so its results are not comparable with published ones"
        )
