"""A run directory as release 0027942 wrote it, stopped one step after burn-up.

A real one is too large to commit. For each recipe, format_2.json holds the text files verbatim, and
all of checkpoint.pt and burn-up.pt except the values of the large tensors, which are drawn from a
seed. With those values, the release produced the detections, metrics and results in that file.
"""

import json

import numpy as np
import torch

import format_1

ROOT_PLACEHOLDER = "<root>"  # replaces the parent of the source, target and run directories


def restore_metadata(metadata, root):
    """Return the non-tensor entries of a checkpoint, with absolute paths and tuple settings."""
    metadata = json.loads(json.dumps(metadata).replace(ROOT_PLACEHOLDER, root.as_posix()))
    settings = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in metadata["settings"].items()
    }
    return metadata | {"settings": settings}


def build_checkpoint(pinned, root):
    rng = np.random.default_rng(0)
    statistics = {name: torch.tensor(values) for name, values in pinned["score_statistics"].items()}
    return restore_metadata(pinned["checkpoint.pt"], root) | {
        "student": format_1.generate_tensors(pinned["detector_shapes"], rng),
        "teacher": format_1.generate_tensors(pinned["detector_shapes"], rng),
        "method": format_1.generate_tensors(pinned["method_shapes"], rng) | statistics,
        "momentum": {
            int(index): format_1.generate_tensors(shapes, rng)
            for index, shapes in pinned["momentum_shapes"].items()
        },
    }


def build_burn_up_checkpoint(pinned, root):
    weights = format_1.generate_tensors(pinned["detector_shapes"], np.random.default_rng(1))
    return restore_metadata(pinned["burn-up.pt"], root) | {"student": weights, "teacher": weights}


def write_run_directory(pinned, root):
    """Write the datasets and the run directory under `root`, and return the run directory."""
    format_1.write_images(root)
    run_directory = root / "out"
    run_directory.mkdir()
    torch.save(build_checkpoint(pinned, root), run_directory / "checkpoint.pt")
    torch.save(build_burn_up_checkpoint(pinned, root), run_directory / "burn-up.pt")
    for name, text in pinned["text_files"].items():
        (run_directory / name).write_text(text.replace(ROOT_PLACEHOLDER, root.as_posix()))
    return run_directory


def build_arguments(pinned, root):
    """Return the train.py arguments that started the run."""
    return [word.replace(ROOT_PLACEHOLDER, root.as_posix()) for word in pinned["command"].split()]
