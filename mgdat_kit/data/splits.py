"""Assignment of a dataset's samples to the train, val and test splits."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from mgdat_kit.data.image_index import ImageIndex
from mgdat_kit.data.manifests import DataYaml
from mgdat_kit.data.path_conventions import SPLIT_ORDER, normalize_image_stem, split_declared_path
from mgdat_kit.structures import Sample
from mgdat_kit.utils.files import filter_by_suffix, normalize_name, read_lines


def assign_splits(
    samples: Sequence[Sample],
    files: Sequence[Path],
    data_yamls: Sequence[DataYaml],
    index: ImageIndex,
) -> tuple[list[Sample], list[str]]:
    """Return the samples that belong to the dataset, with their splits, and any problems.

    A split comes from a data.yaml, else a split list, a COCO file's name or a directory's name.
    """
    problems = [
        f"{data_yaml.path}: {problem}" for data_yaml in data_yamls for problem in data_yaml.problems
    ]
    data_yamls = [data_yaml for data_yaml in data_yamls if data_yaml.splits_by_path]
    split_lists = {} if data_yamls else find_split_lists(files, index)
    listed_splits = read_split_lists(split_lists, index)
    # A file that declares the train split declares every image below its root directory.
    declaring_files = {
        index.get_search_root(path): path for path, split in split_lists.items() if split == "train"
    }
    declaring_files |= {
        data_yaml.path.parent: data_yaml.path
        for data_yaml in data_yamls
        if data_yaml.has_train_split
    }

    assigned_samples = []
    excluded_files = defaultdict(list)
    for sample in samples:
        file = sample.image or sample.annotation_path
        yaml_splits = (data_yaml.get_split(file) for data_yaml in data_yamls)
        listed_split = listed_splits.get(sample.image or normalize_name(sample.name), "")
        if split := next(filter(None, yaml_splits), listed_split):
            assigned_samples.append(replace(sample, split=split))
        elif roots := [root for root in declaring_files if file.is_relative_to(root)]:
            excluded_files[declaring_files[roots[0]]].append(file)
        elif data_yamls and not file.is_relative_to(index.root):
            excluded_files[data_yamls[0].path].append(file)
        else:
            assigned_samples.append(replace(sample, split=get_conventional_split(sample, index)))
    problems += [
        f"{path}: images excluded for being in no split: {len(excluded):,}, such as {excluded[0]}"
        for path, excluded in excluded_files.items()
    ]
    return assigned_samples, problems


def get_conventional_split(sample: Sample, index: ImageIndex) -> str:
    """Return the split that names imply. `sample.split` is that of its label file's path."""
    if sample.split and sample.annotation_path.suffix.lower() == ".json":
        return sample.split
    file = sample.image or sample.annotation_path
    return index.split_resolver.get_directory_split(file.parent) or sample.split


def find_split_lists(files: Sequence[Path], index: ImageIndex) -> dict[Path, str]:
    """Return the split of each image list, such as ImageSets/Main/val.txt, in SPLIT_ORDER."""
    label_stems = {normalize_name(file.stem) for file in filter_by_suffix(files, ".xml", ".txt")}
    known_stems = index.stems | label_stems
    split_lists = {}
    for path in filter_by_suffix(files, ".txt"):
        split = get_list_split(path, index)
        if not split:
            continue
        lines = list(filter(None, read_lines(path)))
        is_voc_class_list = all(re.search(r"\s(-?1|0)$", line) for line in lines)
        if not is_voc_class_list and any(parse_listed_stem(line) in known_stems for line in lines):
            split_lists[path] = split
    return dict(sorted(split_lists.items(), key=lambda item: SPLIT_ORDER.index(item[1])))


def get_list_split(path: Path, index: ImageIndex) -> str:
    """Return the split that the text file `path` would list, judged by its path alone."""
    stem, parent_name = normalize_name(path.stem), normalize_name(path.parent.name)
    if stem in index.stems:  # An image's label file.
        return ""
    if normalize_name(path.parent.parent.name) == "imagesets" and parent_name != "main":
        return ""  # A list for another VOC task, such as Segmentation.
    if (parent_name, stem) == ("main", "default"):  # CVAT's default subset.
        return "train"
    return index.split_resolver.get_split_from_name(path.stem)


def read_split_lists(split_lists: Mapping[Path, str], index: ImageIndex) -> dict[Path | str, str]:
    """Return the split of each listed image, keyed by its path or, if missing, by its stem."""
    listed_splits: dict[Path | str, str] = {}
    for path, split in split_lists.items():
        for line in filter(None, read_lines(path)):
            image, _ = index.find_by_declared_path(path, parse_listed_path(line))
            listed_splits[image or parse_listed_stem(line)] = split
    return listed_splits


def parse_listed_path(line: str) -> str:
    """Return a line's image path, without the label path that some tools append."""
    return re.sub(r"(\.\w+)\s+\S+\.xml$", r"\1", line).strip('"')


def parse_listed_stem(line: str) -> str:
    return normalize_image_stem(split_declared_path(parse_listed_path(line))[-1])
