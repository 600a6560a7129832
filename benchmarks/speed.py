"""Time the training step of train.py, or the detection of detect.py, on random images.

    python benchmarks/speed.py --task train --backbone resnet101 --size 800

The workload is the paper's: 2 source and 2 target images per step, or inference on 2 images, with
ten classes. Weights are random, so every candidate passes the detection threshold, which is the
worst case. The last line printed is JSON.
"""

import argparse
import itertools
import json
import resource
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import train
from faster_rcnn import BatchObjects
from mgdat_kit.inference.batching import Predictor
from mgdat_kit.modeling.build import BACKBONES
from mgdat_kit.settings import PRECISIONS, make_settings
from mgdat_kit.training.sampler import Batch
from mgdat_kit.utils.device import configure_allocator, select_device, select_dtype
from mgdat_kit.utils.prefetch import pin_arrays, to_device

NUM_CLASSES, BOXES_PER_IMAGE = 10, 8


def make_random_batch(rng: np.random.Generator, batch_size: int, size: int) -> Any:
    pixels = rng.integers(256, size=(batch_size, size, size, 3), dtype=np.uint8)
    pixels = pixels.transpose(0, 3, 1, 2)
    top_left = rng.uniform(0, 0.7 * size, (batch_size, BOXES_PER_IMAGE, 2))
    boxes = np.concatenate([top_left, top_left + rng.uniform(0.04, 0.24, top_left.shape) * size], 2)
    labels = rng.integers(NUM_CLASSES, size=(batch_size, BOXES_PER_IMAGE))
    return Batch(pixels, BatchObjects(boxes.astype(np.float32), labels))  # type: ignore[arg-type]


def make_step(args: argparse.Namespace, device: torch.device) -> Callable[[], object]:
    settings = make_settings(
        source="nwpu", target="dior", backbone=args.backbone, size=args.size, weights="none",
        lr=1e-6, precision=args.precision, compile=args.compile,
    )  # fmt: skip
    models = train.Models(settings, NUM_CLASSES, device)
    models.student.backbone.stem.requires_grad_(False)  # As with ImageNet weights.
    rng = np.random.default_rng(0)
    batches = [make_random_batch(rng, args.images, args.size) for _ in range(5)]

    if args.task == "detect":
        predictor = Predictor(models.student, select_dtype(device, settings.precision))
        predictor.batch_size = args.images
        images = [image for batch in batches for image in batch.images.transpose(0, 2, 3, 1)]
        detections = predictor(enumerate(itertools.cycle(images)))
        return lambda: list(itertools.islice(detections, args.images))

    pinned_batches = itertools.cycle(pin_arrays(batches, device))
    update = train.make_update(models, train.make_optimizer(models))
    steps = itertools.count(settings.burn_up + 1)

    def run_step() -> None:
        source, target = to_device((next(pinned_batches), next(pinned_batches)), device)
        metrics = update(next(steps), source, target)
        assert "skipped" not in metrics, metrics

    return run_step


def get_peak_memory_mib(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated() >> 20
    shift = 20 if sys.platform == "darwin" else 10  # ru_maxrss is bytes on macOS, else KiB.
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> shift


def parse_arguments() -> argparse.Namespace:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--task", choices=["train", "detect"], default="train", help="what to time")
    parser.add_argument("--backbone", choices=BACKBONES, default="resnet101", help="ResNet depth")
    parser.add_argument("--size", type=int, default=800, help="image side in pixels")
    parser.add_argument("--images", type=int, default=2, help="batch size per domain")
    parser.add_argument("--precision", choices=PRECISIONS, default="auto", help="compute dtype")
    parser.add_argument(
        "--compile", choices=["auto", "on", "off"], default="auto", help="torch.compile"
    )
    parser.add_argument("--warmup", type=int, default=10 if on_gpu else 1, help="untimed batches")
    parser.add_argument("--repeats", type=int, default=50 if on_gpu else 3, help="timed batches")
    return parser.parse_args()


def main() -> None:
    args, device = parse_arguments(), select_device()
    configure_allocator()
    run_step, seconds = make_step(args, device), []
    for _ in range(args.warmup + args.repeats):
        start = time.perf_counter()
        run_step()
        if device.type == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    result = {
        "device": device.type,
        "warmup_seconds": round(sum(seconds[: args.warmup]), 1),
        "seconds_per_batch": round(statistics.median(seconds[args.warmup :]), 4),
        "peak_mib": get_peak_memory_mib(device),
    }
    print(json.dumps(vars(args) | result))


if __name__ == "__main__":
    main()
