"""A checkpoint as release c0eec8a wrote it, stopped one step after burn-up.

A real one is too large to commit. format_1.json holds everything except the tensors' values, which
`generate_tensors` draws from a seed. With those values, the release produced the detections and the
resumed metrics in that file.
"""

import json

import numpy as np
import torch
from PIL import Image, ImageDraw

from helpers import ROOT

PINNED = json.loads((ROOT / "tests/format_1.json").read_text())


def write_images(root):
    """Write the source and target datasets as BMP, whose bytes depend on no encoder version."""
    rng = np.random.default_rng(0)
    for domain in ("source", "target"):
        (root / domain).mkdir()
        (root / domain / "classes.txt").write_text("airplane\nship\n")
        for index in range(4):
            image = Image.fromarray(rng.integers(60, size=(64, 80, 3), dtype=np.uint8))
            ImageDraw.Draw(image).rectangle((20, 16, 39, 47), ["red", "cyan"][index % 2])
            image.save(root / domain / f"{index}.bmp")
            (root / domain / f"{index}.txt").write_text(f"{index % 2} 0.375 0.5 0.25 0.5\n")


def generate_tensors(shapes, rng):
    """Return random tensors for shapes such as "64 3 7 7", scaled to keep activations near 1."""
    tensors = {}
    for key, text in shapes.items():
        shape = [int(side) for side in text.split()]
        values = rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
        if key.endswith(("scale", "step")):
            values = np.ones(shape)
        elif key.endswith(("bias", "momentum_buffer", "exp_avg")):
            values = values / 100
        elif key.endswith("exp_avg_sq"):
            values = values**2
        tensors[key] = torch.tensor(values, dtype=torch.float32)
    return tensors


def build_checkpoint(pinned, root):
    rng = np.random.default_rng(0)
    checkpoint = pinned["plain"] | {
        "student": generate_tensors(pinned["detector"], rng),
        "teacher": generate_tensors(pinned["detector"], rng),
        "discriminators": generate_tensors(pinned["discriminators"], rng),
        "momentum": {
            int(index): generate_tensors(shapes, rng)
            for index, shapes in pinned["momentum"].items()
        },
    }
    settings = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in checkpoint["settings"].items()
    }
    paths = {name: str(root / name) for name in ("source", "target", "out", "data_root")}
    return checkpoint | {"settings": settings | paths}


def write_pinned_run(recipe, root):
    """Write the datasets and the run directory under `root`, and return the run's overrides."""
    write_images(root)
    (root / "out").mkdir()
    torch.save(build_checkpoint(PINNED[recipe], root), root / "out/checkpoint.pt")
    return PINNED[recipe]["given"] | {
        name: str(root / name) for name in ("source", "target", "out")
    }
