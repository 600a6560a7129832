"""The paper's Figures 2 to 8, for reproduce.py. `rows` maps each row's name to its settings."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import data
import train
from mgdat_kit.data.class_names import PAPER_CLASSES
from mgdat_kit.inference.batching import Predictor
from mgdat_kit.inference.rendering import draw_samples
from mgdat_kit.settings import Settings
from mgdat_kit.utils.device import select_device, select_dtype
from mgdat_kit.utils.errors import import_optional
from mgdat_kit.utils.formatting import format_table
from mgdat_kit.visualization import make_grid
from shared_runs import load_row_model
from tables import SeedResults


def make_axes(x_label: str, y_label: str) -> Any:
    figure = import_optional("matplotlib.figure", "matplotlib", "Plotting").Figure
    return figure(layout="constrained").add_subplot(xlabel=x_label, ylabel=y_label)


def draw_side_by_side(rows: Mapping[str, Settings], path: Path) -> None:
    """Figures 2 to 5: five test images, each with every row's detections."""
    samples = data.load_task(next(iter(rows.values()))).target.select_examples(5)
    columns = [draw_samples(load_row_model(rows[name]), samples, name) for name in rows]
    make_grid(list(zip(*columns, strict=True))).save(path, quality=90)


def plot_sweep(results: Mapping[str, SeedResults], setting_name: str, path: Path) -> None:
    """Figures 6 and 7: mAP against one setting, whose values are the keys of `results`."""
    mean_ap = np.array([[result["mAP"] for result in seeds] for seeds in results.values()])
    std = mean_ap.std(1, ddof=1) if mean_ap.shape[1] > 1 else None
    axes = make_axes(setting_name, "mAP")
    axes.errorbar(list(results), mean_ap.mean(1), std, fmt="o-", capsize=4)
    axes.figure.savefig(path)


def measure_efficiency(rows: Mapping[str, Settings], path: Path) -> str:
    """Figure 8 and its table. The models are untrained: neither number depends much on that."""
    labels = ["trainable parameters (millions)", "images per second"]
    axes, lines = make_axes(*labels), [["", *labels]]
    for name, settings in rows.items():
        device = select_device(settings.device)
        models = train.Models(settings, len(PAPER_CLASSES), device, pretrained=False)
        millions = sum(weight.numel() for weight in train.get_trainable_parameters(models)) / 1e6
        predictor = Predictor(models.teacher, select_dtype(device, settings.precision))
        shape = (5 * predictor.batch_size, settings.size, settings.size, 3)
        images = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
        list(predictor(enumerate(images)))  # warm-up
        start_time = time.perf_counter()
        throughput = len(list(predictor(enumerate(images)))) / (time.perf_counter() - start_time)
        axes.scatter(millions, throughput, label=name)
        lines.append([name, f"{millions:.1f}", f"{throughput:.1f}"])
    axes.set_ylim(0, 1.2 * axes.get_ylim()[1])
    axes.legend()
    axes.figure.savefig(path)
    return format_table(lines, markdown=True) + "\n"
