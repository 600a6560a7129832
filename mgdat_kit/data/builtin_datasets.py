"""The built-in datasets: their download URLs and directory layouts."""

import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from mgdat_kit.annotations.nwpu import read_nwpu
from mgdat_kit.annotations.validation import validate_sample
from mgdat_kit.annotations.voc import read_voc
from mgdat_kit.data.dataset import Dataset
from mgdat_kit.images import IMAGE_SUFFIXES
from mgdat_kit.structures import Sample
from mgdat_kit.utils.files import filter_by_suffix, list_files, normalize_name


class Archive(NamedTuple):
    """A ZIP file to download."""

    base_url: str
    file_name: str
    md5: str | None  # None if unknown; the CRC of each member is checked in any case
    subdirectory: str = ""  # of the data root, to extract into

    @property
    def url(self) -> str:
        return f"{self.base_url}/{quote(self.file_name)}"


class BuiltinDataset(NamedTuple):
    title: str
    directory: str  # under the data root
    label_pattern: str  # a regular expression for the lower-case paths of label files
    image_pattern: str  # the same for images
    image_count: int  # the number of labelled images in a complete download
    terms: str  # authors and licence
    archives: Sequence[Archive] = ()
    manual_instructions: str = ""  # for a dataset without archives


DATASETS_URL = "https://hf.co/datasets"
NWPU_URL = f"{DATASETS_URL}/isaaccorley/vhr10/resolve/60ecc4be33609184e2224606858cd00b7daba8df"
DIOR_URL = f"{DATASETS_URL}/torchgeo/dior/resolve/0b8439a538b66457e553a8bd9105ef093cce8169"
DOTA_URL = "https://github.com/ultralytics/assets/releases/download/v0.0.0"
BUILTIN_DATASETS = {
    "nwpu": BuiltinDataset(
        title="NWPU VHR-10",
        directory="NWPU VHR-10 dataset",
        label_pattern=r"ground truth/\d+\.txt$",
        image_pattern=r"positive image set/",
        image_count=650,
        terms="NWPU VHR-10 is by Cheng, Han et al., Northwestern Polytechnical University; "
        "CC BY-NC 4.0.",
        archives=[Archive(NWPU_URL, "NWPU VHR-10 dataset.zip", "6add6751469c12dd8c8d6223064c6c4d")],
    ),
    "dior": BuiltinDataset(
        title="DIOR*",
        directory="DIOR",
        label_pattern=r"annotations/(horizontal bounding boxes/|trainval/|test/)?\d+\.xml$",
        image_pattern=r"images",
        image_count=11_725,
        terms="DIOR is by Li, Wan, Cheng, Meng and Han; CC BY-NC 4.0.",
        archives=[
            Archive(
                DIOR_URL, "Annotations_trainval.zip", "90e045de37255c5919bbecf659b72c1a", "DIOR"
            ),
            Archive(DIOR_URL, "Images_trainval.zip", "070e9314120403e5c965d12fe5321cb0", "DIOR"),
        ],
    ),
    "hrrsd": BuiltinDataset(
        title="HRRSD*",
        directory="HRRSD",
        label_pattern=r"annotations/\d+\.xml$",
        image_pattern=r"jpegimages/",
        image_count=21_761,
        terms="HRRSD is by Zhang, Yuan, Feng and Lu; Mulan PSL v1.",
        manual_instructions="Put the OPT2017 directory of "
        "https://github.com/CrazyStoneonRoad/TGRS-HRRSD-Dataset "
        "in {directory}, and extract into its JPEGImages the three RAR files of "
        "https://drive.google.com/open?id=1bffECWdpa0jg2Jnm7V0oCyFFh0N-EIkr",
    ),
    "dota10": BuiltinDataset(
        title="DOTA10",
        directory="DOTA10",
        label_pattern=r"^/annotations/p\d+\.xml$",
        image_pattern=r"^/jpegimages/",
        image_count=1763,
        terms="DOTA v1.0 is by Xia et al., Wuhan University; for academic use only.",
        archives=[Archive(DOTA_URL, "DOTAv1.zip", md5=None)],
    ),
}


def find_builtin_files(name: str, root: Path) -> tuple[dict[str, Path], dict[str, Path]]:
    """Return the label files and the images of the built-in dataset `name`, by file stem."""
    builtin = BUILTIN_DATASETS[name]
    label_paths, image_paths = [], []
    for directory in root.glob("*"):
        has_expected_name = normalize_name(directory.name) == normalize_name(builtin.directory)
        if has_expected_name and directory.is_dir():
            for path in list_files(directory):
                relative_path = normalize_name(path.as_posix()[len(str(directory)) :])
                if re.search(builtin.label_pattern, relative_path):
                    label_paths.append(path)
                elif re.search(builtin.image_pattern, relative_path):
                    image_paths.append(path)
    image_paths = filter_by_suffix(image_paths, *IMAGE_SUFFIXES)
    return {path.stem: path for path in label_paths}, {path.stem: path for path in image_paths}


def read_builtin_samples(name: str, root: Path) -> Iterator[Sample]:
    """Yield the samples of the built-in dataset `name` by id, reading label files lazily."""
    label_paths, image_paths = find_builtin_files(name, root)
    read_labels = read_nwpu if name == "nwpu" else read_voc
    for stem, label_path in sorted(label_paths.items()):
        yield replace(read_labels(label_path), image=image_paths.get(stem))


def make_builtin_dataset(
    title: str, samples: Iterable[Sample], bands: Sequence[int] = ()
) -> Dataset:
    """Validate `samples` without removing duplicate boxes, which the published counts include."""
    dataset = Dataset(title, samples=[], problems=[], is_builtin=True)
    for sample in samples:
        validated_sample, problems = validate_sample(sample, bands, is_builtin=True)
        dataset.samples.append(validated_sample)
        dataset.problems.extend(problems)
    return dataset


def format_download_hint(name: str, root: Path) -> str:
    """Return the remedy for missing images of the dataset `name`, which may be a path."""
    if name.lower() not in BUILTIN_DATASETS:
        return "Put them in or below the labels' directory, with the label files' stems."
    program = "mgdat data" if sys.argv[0].startswith("mgdat ") else "python data.py"
    command = f"{program} {name.lower()} --download --data-root {shlex.quote(str(root))}"
    return f"Set --data-root, or run: {command}"


def resolve_data_root(data_root: str | None, fallback: str = "datasets") -> Path:
    """Return --data-root, else $MGDAT_DATA, else `fallback`."""
    return Path(data_root or os.environ.get("MGDAT_DATA") or fallback).expanduser()


def resolve_dataset_name(name: str) -> str:
    """Return a built-in or empty `name` unchanged, and any other as an absolute path."""
    if not name or name.lower() in BUILTIN_DATASETS:
        return name
    return str(Path(name).expanduser().resolve())
