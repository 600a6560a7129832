"""The paper's datasets (section 4.1), custom datasets, and training batches.

python data.py nwpu               count the images and boxes by class and split
python data.py nwpu --download    download a built-in dataset first
"""

import argparse
import hashlib
import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import mgdat_kit  # noqa: F401 (before torch, whose threads it sets up)

# isort: split
import torch

from mgdat_kit.data.builtin_datasets import (
    BUILTIN_DATASETS,
    format_download_hint,
    make_builtin_dataset,
    read_builtin_samples,
    resolve_data_root,
)
from mgdat_kit.data.class_names import PAPER_CLASSES, check_class_map, normalize_class_name
from mgdat_kit.data.dataset import Dataset, count_boxes
from mgdat_kit.data.discovery import read_dataset
from mgdat_kit.data.dota10 import assign_dota10_splits
from mgdat_kit.data.download import download_dataset
from mgdat_kit.data.statistics import compute_statistics, format_statistics, report_dataset
from mgdat_kit.settings import Settings
from mgdat_kit.structures import Sample
from mgdat_kit.training.sampler import Batch, make_source_sampler, make_target_sampler
from mgdat_kit.training.task import Task, make_task
from mgdat_kit.utils.arguments import add_dataset_flags
from mgdat_kit.utils.distributed import get_sample_positions
from mgdat_kit.utils.errors import InputError, exit_on_user_error
from mgdat_kit.utils.files import disable_garbage_collection
from mgdat_kit.utils.logging import logger
from mgdat_kit.utils.prefetch import prefetch_to_device

# ------------------------------------------------------------------------------------- datasets

PAPER_SPLIT_SIZES = {  # the number of images per split, from the paper's section 4.1
    "nwpu": {"test": 130, "val": 156, "train": 364},
    "dior": {"test": 1400, "train": 5597},
    "hrrsd": {"test": 3404, "train": 13612},
}


def papers_subset(samples: Iterable[Sample], split_sizes: Mapping[str, int]) -> list[Sample]:
    """Return the first `sum(split_sizes.values())` samples with a box of the paper's ten classes.

    Boxes of other classes are removed.
    """
    paper_classes = {normalize_class_name(name) for name in PAPER_CLASSES}
    subset = []
    for sample in samples:
        keep_mask = [normalize_class_name(name) in paper_classes for name in sample.classes]
        if any(keep_mask):
            subset.append(sample.filter_objects(keep_mask))
        if len(subset) == sum(split_sizes.values()):
            break
    return assign_paper_splits(subset, split_sizes)


def assign_paper_splits(samples: Sequence[Sample], split_sizes: Mapping[str, int]) -> list[Sample]:
    """Split `samples` in the proportions of `split_sizes`.

    The paper publishes no image lists, so the order of the names' SHA-256 hashes decides.
    """
    splits = [split for split, image_count in split_sizes.items() for _ in range(image_count)]
    names = [sample.name for sample in samples]
    names.sort(key=lambda name: hashlib.sha256(name.encode()).digest())
    split_by_name = {
        name: splits[rank * len(splits) // len(names)] for rank, name in enumerate(names)
    }
    return [replace(sample, split=split_by_name[sample.name]) for sample in samples]


def load_builtin_dataset(name: str, root: Path, bands: Sequence[int]) -> Dataset:
    """Read the dataset `name`, a key of BUILTIN_DATASETS, from under the data root `root`."""
    all_samples, title = read_builtin_samples(name, root), BUILTIN_DATASETS[name].title
    if name in PAPER_SPLIT_SIZES:
        samples = papers_subset(all_samples, PAPER_SPLIT_SIZES[name])
    else:
        samples = assign_dota10_splits(all_samples)
    if not samples:
        raise InputError(f"{title} is not in {root}. {format_download_hint(name, root)}")
    return make_builtin_dataset(title, samples, bands)


@disable_garbage_collection()
def load(
    name: str,
    root: Path,
    class_map: Mapping[str, str] = {},
    bands: Sequence[int] = (),
    known_classes: Sequence[str] = (),
    class_field: str = "",
) -> Dataset:
    """Read the built-in dataset `name` from under `root`, or the dataset at the path `name`.

    `class_map` renames classes, which are then spelled as in `known_classes`. `bands` are the red,
    green and blue bands of rasters, 1-based. `class_field` is the GeoJSON property of the class.
    """
    if name.lower() in BUILTIN_DATASETS:
        dataset = load_builtin_dataset(name.lower(), root, bands)
    elif (path := Path(name).expanduser()).exists():
        dataset = read_dataset(path, bands, class_field)
    else:
        builtin_names = ", ".join(BUILTIN_DATASETS)
        raise InputError(f"{name} is neither a file or directory, nor one of {builtin_names}")
    return dataset.remap_classes(class_map, known_classes)


def load_task(
    settings: Settings,
    known_classes: Sequence[str] = (),
    inherited_class_map_keys: Collection[str] = (),
    model_gsd: float = 0,
) -> Task:
    """Read and report the sources and the target of a run.

    The other arguments come from the checkpoint of --from or --resume. `known_classes` keep their
    indices, `inherited_class_map_keys` need not occur in the datasets, and datasets with a GSD are
    resized to `model_gsd` m/px unless it is 0.
    """
    root, classes = Path(settings.data_root), list(known_classes)

    def load_dataset(name: str) -> Dataset:
        return load(name, root, settings.class_map, settings.bands, classes, settings.class_field)

    sources = []
    for name in settings.source:
        source = load_dataset(name)
        classes += [
            new_class for new_class in count_boxes(source.samples) if new_class not in classes
        ]
        report_dataset(source, classes, "source")
        if not any(sample.classes for sample in source.samples):
            raise InputError(f"--source {name} has no labels in VOC, YOLO, COCO, DOTA or GeoJSON")
        sources.append(source)
    target = load_dataset(settings.target) if settings.target else None

    datasets = [*sources, target] if target else sources
    raw_class_names = {name for dataset in datasets for name in dataset.raw_class_names}
    class_map = {
        old: new for old, new in settings.class_map.items() if old not in inherited_class_map_keys
    }
    check_class_map(class_map, raw_class_names, classes)
    if target:
        report_dataset(target, classes, "target")
    return make_task(settings, classes, sources, target, model_gsd)


# -------------------------------------------------------------------------------------- batches


def iterate_batches(
    settings: Settings, task: Task, steps: range, device: torch.device
) -> Iterator[tuple[int, Batch, Batch | None]]:
    """Yield (step, source batch, target batch) on `device` for each of `steps`, counted from 1.

    The target batch has no ground truth. It is None during burn-up and without adaptation.
    """
    source_sampler = make_source_sampler(settings, task)
    target_sampler = make_target_sampler(settings, task)

    def load_step(step: int) -> tuple[int, Batch, Batch | None]:
        source = source_sampler.load_batch(get_sample_positions(step, settings.batch_size))
        if not settings.is_adaptive or step <= settings.burn_up:
            return step, source, None
        target = target_sampler.load_batch(get_sample_positions(step, settings.target_batch_size))
        return step, source, target

    return prefetch_to_device(load_step, steps, device, settings.workers)


# --------------------------------------------------------------------------------- command line


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description="Count a dataset's images and boxes, or download a built-in dataset."
    )
    parser.add_argument(
        "dataset", help=f"{', '.join(BUILTIN_DATASETS)}, a directory, a data.yaml or a COCO file"
    )
    parser.add_argument(
        "--download", action="store_true", help="download it first (hrrsd: print the instructions)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    add_dataset_flags(parser)
    arguments = parser.parse_args(argv)

    root, class_map = resolve_data_root(arguments.data_root), dict(arguments.class_map)
    if arguments.download:
        download_dataset(arguments.dataset.lower(), root)
    dataset = load(
        arguments.dataset, root, class_map, arguments.bands, class_field=arguments.class_field
    )
    check_class_map(class_map, dataset.raw_class_names)
    for problem in dataset.problems:
        logger.info(problem)
    print(json.dumps(compute_statistics(dataset)) if arguments.json else format_statistics(dataset))


if __name__ == "__main__":
    with exit_on_user_error():
        main()
