"""Property: no sequence of commands changes a file that the same command did not write."""

import random
from collections import Counter

import pytest

import detect
import evaluate
import train
from helpers import TINY_SETTINGS, format_flags, write_dataset
from mgdat_kit.utils.errors import InputError

ACTION_COUNT = 60
DIRECTORY_NAMES = ["first", "second", "third", "data/images"]
# The commands' own file names, which a user's files can collide with
FILE_NAMES = [
    "settings.json", "splits.json", "metrics.jsonl", "results.json", "checkpoint.pt", "model.pt",
    "burn-up.pt", "pictures/detections-000001.jpg", "detections.json", "detections.geojson",
    "counts.csv", "pictures/scene0.png.jpg", "geojson/scene0.png.geojson",
]  # fmt: skip


def take_snapshot(root):
    """Return a value for each file below `root` that changes when the file is written."""
    stats = {path: path.stat() for path in root.rglob("*") if path.is_file()}
    return {path: (stat.st_ino, stat.st_size, stat.st_mtime_ns) for path, stat in stats.items()}


def modify_random_file(rng, directory):
    """Create, overwrite or delete a file as a user would, and return its path."""
    existing_names = [name for name in FILE_NAMES if (directory / name).exists()]
    path = directory / rng.choice(rng.choice([FILE_NAMES, existing_names or FILE_NAMES]))
    if path.exists() and rng.random() < 0.3:
        path.unlink()
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("the user's text\n")
    return path


def choose_arguments(rng, command, dataset, model, directory):
    if command is evaluate:
        return [rng.choice([model, directory]), "--data", dataset]
    output_flags = ["--out", directory, *rng.choice([[], ["--resume"], ["--resume"]])]
    if command is detect:
        inputs = rng.choice([dataset / "images", dataset / "images/scene0.png"])
        return [model, inputs, "--threshold", rng.choice([0.1, 0.3]), *output_flags]
    flags = ["--source", dataset, "--method=source-only", "--iterations=1", "--device=cpu"]
    return [*flags, "--from", model, *output_flags]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    root = tmp_path_factory.mktemp("model")
    changes = {"method": "source-only", "iterations": 1, "burn_up": 1, "out": root / "run"}
    train.main(format_flags(TINY_SETTINGS | changes | {"source": write_dataset(root / "data")}))
    return root / "run/model.pt"


@pytest.mark.parametrize("seed", [0, 1])
def test_no_command_changes_a_file_that_it_did_not_write(tmp_path, model, seed):
    rng = random.Random(seed)
    dataset = write_dataset(tmp_path / "data", count=3)
    authors = dict.fromkeys(take_snapshot(tmp_path), "user")
    outcomes = Counter()
    for _ in range(ACTION_COUNT):
        directory = tmp_path / rng.choice(DIRECTORY_NAMES)
        [command] = rng.choices([train, detect, evaluate, None], weights=[4, 4, 1, 2])
        if command is None:
            if directory.exists() and directory.parent == tmp_path:
                authors[modify_random_file(rng, directory)] = "user"
            continue

        arguments = list(map(str, choose_arguments(rng, command, dataset, model, directory)))
        before = take_snapshot(tmp_path)
        try:
            command.main(arguments)
            outcomes[command, "finished"] += 1
        except (InputError, OSError):
            outcomes[command, "rejected"] += 1
        after = take_snapshot(tmp_path)

        for path in before.keys() | after.keys():
            if before.get(path) != after.get(path):
                description = f"{command.__name__} {' '.join(arguments)} changed {path}"
                assert command is not evaluate and path.is_relative_to(directory), description
                assert path not in before or authors[path] == command.__name__, description
                authors[path] = command.__name__

    for command in (train, detect):
        assert outcomes[command, "finished"] and outcomes[command, "rejected"]
