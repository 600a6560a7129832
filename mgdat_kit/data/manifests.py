"""Files that declare a dataset's images and classes: data.yaml and class lists."""

import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from mgdat_kit.data.path_conventions import (
    SPLIT_ALIASES,
    SPLIT_ORDER,
    make_absolute,
    resolve_declared_path,
)
from mgdat_kit.images import IMAGE_SUFFIXES
from mgdat_kit.utils.errors import InputError, import_optional, wrap_parse_errors
from mgdat_kit.utils.files import filter_by_suffix, list_files, read_lines

YAML_SUFFIXES = (".yaml", ".yml")
DEFAULT_YAML_STEMS = ("data", "dataset")
DATA_YAML_KEY = re.compile(
    rb"""(^[^\w\n]{0,40}|[{,]\s*)["']?(names|nc|train)["']?\s*:""", re.MULTILINE
)
CLASS_LIST_FILENAMES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
MAX_CLASS_COUNT = 10_000


class YoloSchema(NamedTuple):
    """What is needed to parse a YOLO label file."""

    class_names: dict[int, str]  # By class index; empty if the dataset declares none.
    keypoint_value_count: int = 0  # The number of values that follow each box.


@dataclass
class DataYaml:
    """A data.yaml, interpreted as by Ultralytics."""

    path: Path
    root: Path  # The directory that split entries are relative to.
    schema: YoloSchema
    directory_splits: dict[Path, str] = field(default_factory=dict)  # By image directory.
    image_splits: dict[Path, str] = field(default_factory=dict)  # By listed image, even if missing.
    problems: list[str] = field(default_factory=list)  # Declared paths that do not exist.
    has_train_split: bool = False

    def add_entry(self, split: str, entry: str) -> None:
        """Add the directory, image or image list `entry` to `split`."""
        path = resolve_yaml_entry(self.path.parent, self.root, entry)
        if not path:
            self.problems.append(f"{split}: {entry} does not exist")
            return
        self.has_train_split |= split == "train"
        if path.is_dir():
            self.directory_splits[path] = split
        elif path.suffix.lower() in IMAGE_SUFFIXES:
            self.image_splits[path] = split
        else:
            for line in filter(None, read_lines(path)):
                self.image_splits[resolve_list_entry(path, self.root, line)] = split

    def list_files(self, problems: list[str]) -> Iterator[Path]:
        """Yield the files in the declared image directories and in their label directories.

        Appends a message to `problems` for each subdirectory that cannot be opened.
        """
        directories = {*self.directory_splits, *(image.parent for image in self.image_splits)}
        for directory in sorted({*directories, *map(get_label_directory, directories)}):
            if directory.is_dir():
                yield from list_files(directory, problems)

    @functools.cached_property
    def splits_by_path(self) -> dict[Path, str]:
        """The split of each image or label directory, and of each listed file without a suffix."""
        splits = {get_label_directory(path): split for path, split in self.directory_splits.items()}
        for image, split in self.image_splits.items():
            splits[image.with_suffix("")] = split
            splits[get_label_directory(image.parent) / image.stem] = split
        return splits | self.directory_splits

    def get_split(self, file: Path) -> str:
        """Return the declared split of an image or label file, or ""."""
        splits = {self.splits_by_path.get(path) for path in (file.with_suffix(""), *file.parents)}
        return next((split for split in reversed(SPLIT_ORDER) if split in splits), "")


def get_label_directory(image_directory: Path) -> Path:
    """Apply Ultralytics' rule: the last `images` component of the path becomes `labels`."""
    prefix, separator, suffix = f"{image_directory.as_posix()}/".rpartition("/images/")
    return Path(f"{prefix}/labels/{suffix}") if separator else image_directory


def find_data_yamls(files: Sequence[Path]) -> list[DataYaml]:
    """Return at most one per directory: data.yaml or dataset.yaml, else the only data file."""
    paths = filter_by_suffix(files, *YAML_SUFFIXES)
    paths.sort(key=lambda path: path.stem not in DEFAULT_YAML_STEMS)
    yamls_by_directory: dict[Path, DataYaml] = {}
    for path in filter(is_data_yaml, paths):
        previous = yamls_by_directory.get(path.parent)
        if previous and previous.path.stem in DEFAULT_YAML_STEMS:
            continue
        if data_yaml := read_data_yaml(path):
            if previous:
                raise InputError(
                    f"{previous.path} and {path} both describe a dataset: pass one of these files"
                )
            yamls_by_directory[path.parent] = data_yaml
    return list(yamls_by_directory.values())


def is_data_yaml(path: Path) -> bool:
    """Check for a data file's keys without PyYAML, which unrelated YAML must not require."""
    with wrap_parse_errors(path, "readable"):
        return bool(DATA_YAML_KEY.search(path.read_bytes()))


def read_data_yaml(path: Path) -> DataYaml | None:
    """Return None for other YAML, such as a program's configuration."""
    yaml = import_optional("yaml", "PyYAML", f"Reading {path}")
    with wrap_parse_errors(path, "a YOLO data file"):
        try:  # BaseLoader keeps scalars as strings, so a class named "no" is not False.
            document = yaml.load(path.read_bytes(), yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise ValueError(error) from error
        if not isinstance(document, dict):
            return None
        fields = {
            key: value for key, value in document.items() if value not in ("", "~", "null", "None")
        }
        if not (fields.keys() & {"names", "nc"} or isinstance(fields.get("train"), str)):
            return None

        keypoint_count, values_per_keypoint = map(int, fields.get("kpt_shape") or (0, 0))
        schema = YoloSchema(parse_class_names(fields), keypoint_count * values_per_keypoint)
        entries_by_split = parse_split_entries(fields)
        declared_root = fields.get("path", ".")
        root = find_declared_root(path.parent, declared_root)

    data_yaml = DataYaml(path, root or path.parent, schema)
    if not root:
        data_yaml.problems.append(f"path: {declared_root} does not exist, so {path.parent} is used")
    for split, entries in entries_by_split.items():
        for entry in entries:
            data_yaml.add_entry(split, entry)
    return data_yaml


def parse_split_entries(fields: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return each split's paths, in SPLIT_ORDER. A key may be an alias, as CVAT's Validation is."""
    entries_by_split: dict[str, list[str]] = {split: [] for split in SPLIT_ORDER}
    for key, value in fields.items():
        if split := SPLIT_ALIASES.get(key.lower()):
            entries = value if isinstance(value, list) else [value]
            if not all(isinstance(entry, str) for entry in entries):
                raise ValueError(f"{key} must be a path or a list of paths")
            entries_by_split[split] += entries
    if entries_by_split["test"] == entries_by_split["val"]:
        del entries_by_split["test"]
    return entries_by_split


def parse_class_names(fields: Mapping[str, Any]) -> dict[int, str]:
    """Return the class names by index. With `nc` alone they are class_0, class_1, ..."""
    names = fields.get("names") or []
    class_count = int(fields.get("nc") or 0)
    if isinstance(names, str):
        raise ValueError("names must be a list, as in names: [ship, bridge]")
    if class_count > MAX_CLASS_COUNT:
        raise ValueError(f"nc is {class_count:,}, over the limit of {MAX_CLASS_COUNT:,} classes")
    if names and class_count and len(names) != class_count:
        raise ValueError(f"nc is {class_count}, but there are {len(names)} names")
    names = names or [f"class_{index}" for index in range(class_count)]
    items = names.items() if isinstance(names, dict) else enumerate(names)
    return {int(index): name.strip() for index, name in items}


def find_declared_root(yaml_directory: Path, declared_root: str) -> Path | None:
    """Return the directory that a data.yaml's `path` refers to, or None if it does not exist."""
    root = os.path.expanduser(declared_root.replace("\\", "/"))
    base_directories = yaml_directory, yaml_directory / "datasets", yaml_directory.parent, Path()
    candidates = (make_absolute(directory / root) for directory in base_directories)
    return next(filter(os.path.isdir, candidates), None)


def resolve_yaml_entry(yaml_directory: Path, root: Path, entry: str) -> Path | None:
    """Return the existing directory or file that a split's `entry` refers to, or None."""
    if root == yaml_directory and entry.startswith("../") and os.path.exists(root / entry[3:]):
        return make_absolute(root / entry[3:])  # Roboflow writes ../ for ./
    path, is_exact = resolve_declared_path(
        entry, [root], lambda candidate: candidate if os.path.exists(candidate) else None
    )
    is_machine_specific = re.match(r"[/\\]|\w:|\.\.", entry)
    return path if is_exact or is_machine_specific else None


def resolve_list_entry(list_file: Path, root: Path, line: str) -> Path:
    """Return the path of an image in an image list, whether or not the image exists."""
    base_directories = list_file.parent, root, list_file.parent.parent
    path, _ = resolve_declared_path(
        line,
        base_directories,
        lambda candidate: candidate if os.path.isdir(candidate.parent) else None,
    )
    return path or make_absolute(list_file.parent / line.replace("\\", "/"))


class ClassNameResolver:
    """Finds a YOLO label file's schema in the nearest data.yaml, else the nearest class list."""

    def __init__(self, data_yamls: Sequence[DataYaml], files: Sequence[Path]) -> None:
        self.data_yamls = [data_yaml for data_yaml in data_yamls if data_yaml.schema.class_names]
        self.data_yamls.sort(key=lambda data_yaml: -len(data_yaml.path.parts))  # Innermost first.
        self.class_lists = [file for file in files if file.name.lower() in CLASS_LIST_FILENAMES]
        self.schemas_by_directory: dict[Path, YoloSchema] = {}

    def get_schema(self, label_file: Path) -> YoloSchema:
        if label_file.parent not in self.schemas_by_directory:
            self.schemas_by_directory[label_file.parent] = self.find_schema(label_file)
        return self.schemas_by_directory[label_file.parent]

    def find_schema(self, label_file: Path) -> YoloSchema:
        for data_yaml in self.data_yamls:
            if data_yaml.path.parent in label_file.parents or data_yaml.get_split(label_file):
                return data_yaml.schema
        for directory in label_file.parents:
            if class_lists := [path for path in self.class_lists if path.parent == directory]:
                return YoloSchema(merge_class_lists(class_lists))
        if len(self.data_yamls) == 1:
            return self.data_yamls[0].schema
        return YoloSchema(merge_class_lists(self.class_lists) if self.class_lists else {})


def merge_class_lists(paths: Sequence[Path]) -> dict[int, str]:
    """Return the longest class list by index. Each other list must be a prefix of it."""
    names_by_path = {path: read_lines(path) for path in paths}
    longest_path = max(paths, key=lambda path: len(names_by_path[path]))
    longest_names = names_by_path[longest_path]
    for path, names in names_by_path.items():
        if names != longest_names[: len(names)]:
            raise InputError(f"{path} and {longest_path} list different classes: keep one")
    return dict(enumerate(longest_names))
