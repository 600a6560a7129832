"""Naming conventions of dataset paths, and resolution of the paths that dataset files declare."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from mgdat_kit.images import IMAGE_SUFFIXES
from mgdat_kit.utils.files import normalize_name

SPLIT_ORDER = ("train", "val", "test")  # An image declared in two splits belongs to the later one.
SPLIT_ALIASES = {
    "train": "train", "training": "train", "trainval": "train", "trainset": "train",
    "val": "val", "valid": "val", "validation": "val", "valset": "val",
    "test": "test", "testing": "test", "testset": "test",
}  # fmt: skip
# Tokens that name the type of a directory's files. Parallel directories differ only in these.
IMAGE_TOKENS = {"image", "images", "img", "imgs", "jpegimages", "pngimages", "data", "rasters"}
LABEL_TOKENS = {
    "label", "labels", "labeltxt", "annotation", "annotations", "ann", "anns", "annfiles",
    "instances", "xml", "xmls", "geojson",
}  # fmt: skip
CONTENT_TOKENS = IMAGE_TOKENS | LABEL_TOKENS
# Tokens that may accompany a split alias in the name of a split.
GENERIC_TOKENS = CONTENT_TOKENS | {
    "set", "dataset", "split", "autosplit", "list", "id", "ids", "coco", "obj", "v",
}  # fmt: skip

DirectoryKey = tuple[str, ...]


@functools.cache
def tokenize_name(name: str) -> tuple[str, ...]:
    """Return the case-folded runs of letters and of digits: ("val", "2017") for Val2017."""
    return tuple(re.findall(r"[^\W\d_]+|\d+", normalize_name(name)))


@functools.lru_cache(maxsize=1 << 16)
def get_directory_key(directory: Path) -> DirectoryKey:
    """Return a key shared by parallel directories, such as images/site_1 and site_1/labels."""
    names = (
        " ".join(token for token in tokenize_name(name) if token not in CONTENT_TOKENS)
        for name in directory.parts
    )
    return tuple(filter(None, names))


def strip_image_suffix(name: str) -> str:
    stem, suffix = os.path.splitext(name)
    return stem if suffix.lower() in IMAGE_SUFFIXES else name


def normalize_image_stem(name: str) -> str:
    """Return the lookup key of an image: "a" for both A.tif and a."""
    return normalize_name(strip_image_suffix(name))


def make_absolute(path: Path) -> Path:
    """Symbolic links are not resolved: a linked image's label file is beside the link."""
    return Path(os.path.abspath(path))


def split_declared_path(declared_path: str) -> list[str]:
    """Return the components of a POSIX or Windows path; the first is "" after a leading slash."""
    return re.split(r"[/\\]", declared_path)


def resolve_declared_path(
    declared_path: str,
    base_directories: Sequence[Path],
    lookup: Callable[[Path], Path | None],
    min_component_count: int = 1,
) -> tuple[Path | None, bool]:
    """Resolve a path from a data.yaml, an image list or a COCO file.

    The path may have been written on another machine, so its leading components are dropped one
    at a time, down to `min_component_count`. Each remainder is joined to each of
    `base_directories` and passed to `lookup`. Returns the first result that is not None, and
    whether no component was dropped for it.
    """
    components = split_declared_path(declared_path)
    for start in range(len(components) - min_component_count + 1):
        if start and components[start] in ("", ".."):
            continue
        remainder = "/".join(components[start:])
        for base_directory in base_directories:
            if path := lookup(make_absolute(base_directory / remainder)):
                return path, start == 0
        # Without the split in train/images/a.jpg, the path could match another split's file.
        if len(components) - start <= 3 and normalize_name(components[start]) in SPLIT_ALIASES:
            break
    return None, False


def parse_split_name(name: str) -> tuple[str, tuple[str, ...]]:
    """Return the split in `name`, or "", and its other tokens: "val", ("ships",) for ships_val."""
    tokens = tokenize_name(name)
    splits = [SPLIT_ALIASES[token] for token in tokens if token in SPLIT_ALIASES]
    split = splits[0] if len(splits) == 1 or splits == ["train", "val"] else ""
    return split, tuple(token for token in tokens if token not in SPLIT_ALIASES)


class SplitResolver:
    """Derives splits from the names of the directories and files below `root`.

    A name denotes a split if its other tokens are generic (val2017, JPEGImages-test), or if another
    name differs from it only in the split (ships_val beside ships_train). Test_Valley does not.
    """

    def __init__(self, root: Path, files: Sequence[Path]) -> None:
        self.root_depth = len(root.parts)
        directories = {file.parent for file in files}
        names = {name for directory in directories for name in self.get_relative_parts(directory)}
        names |= {file.stem for file in files if file.suffix.lower() in (".json", ".txt")}
        self.splits_by_other_tokens = defaultdict(set)
        for split, other_tokens in map(parse_split_name, names):
            if split:
                self.splits_by_other_tokens[other_tokens].add(split)
        self.directory_splits: dict[Path, str] = {}

    def get_relative_parts(self, directory: Path) -> Sequence[str]:
        return directory.parts[self.root_depth :]

    def get_split_from_name(self, name: str) -> str:
        """Return the split that a directory name or file stem denotes, or ""."""
        split, other_tokens = parse_split_name(name)
        is_generic = all(token in GENERIC_TOKENS or token.isdigit() for token in other_tokens)
        has_sibling = len(self.splits_by_other_tokens[other_tokens]) > 1
        return split if is_generic or has_sibling else ""

    def get_directory_split(self, directory: Path) -> str:
        """Return the split of the innermost component of `directory` that denotes one, or ""."""
        if directory not in self.directory_splits:
            splits = map(self.get_split_from_name, reversed(self.get_relative_parts(directory)))
            self.directory_splits[directory] = next(filter(None, splits), "")
        return self.directory_splits[directory]

    def get_label_file_split(self, file: Path) -> str:
        """Return the split that a COCO file's name denotes, else that of the file's directory."""
        split = self.get_split_from_name(file.stem) if file.suffix.lower() == ".json" else ""
        return split or self.get_directory_split(file.parent)
