"""Measure detect.py on one large GeoTIFF: the share of time in the model, and the peak memory.

    python benchmarks/scene.py RUN IMAGE --side 20000

The GeoTIFF repeats IMAGE, at 0.5 m/px, in a temporary directory. Other flags, such as --scale 0.5,
are passed to detect.py. The last line printed is JSON.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import detect
from mgdat_kit.images import open_image, read_scaled
from mgdat_kit.images.decoding import gdal_environment
from mgdat_kit.utils.cuda_graphs import CudaGraphRunner
from mgdat_kit.utils.device import select_device
from speed import get_peak_memory_mib


@gdal_environment()
def write_scene(path: Path, image_path: Path, side: int) -> None:
    """Write a tiled, compressed GeoTIFF of `side` x `side` pixels that repeats an image."""
    import rasterio

    with open_image(image_path) as reader:
        pixels = np.asarray(read_scaled(reader, 1)).transpose(2, 0, 1)
    profile = {"width": side, "height": side, "count": 3, "dtype": "uint8", "crs": "EPSG:32633"}
    transform = rasterio.Affine(0.5, 0, 500_000, 0, -0.5, 5_000_000)
    options = {"tiled": True, "compress": "deflate", "zlevel": 1, "bigtiff": "if_safer"}
    with rasterio.open(path, "w", transform=transform, **profile, **options) as dataset:
        for _, window in dataset.block_windows():
            rows, columns = (np.arange(*bounds) for bounds in window.toranges())
            block = pixels[:, rows[:, None] % pixels.shape[1], columns % pixels.shape[2]]
            dataset.write(block, window=window)


def measure_detection(arguments: list[str]) -> dict[str, Any]:
    """Run detect.py with `arguments`, and time each of the model's forward passes."""
    device, run_model = select_device(), CudaGraphRunner.__call__
    model_seconds, peak_mib = [], []

    def run_timed_model(*inputs: Any) -> Any:
        start = time.perf_counter()
        outputs = run_model(*inputs)
        if device.type == "cuda":
            torch.cuda.synchronize()
        model_seconds.append(time.perf_counter() - start)
        peak_mib.append(get_peak_memory_mib(device))
        return outputs

    start = time.perf_counter()
    with mock.patch.object(CudaGraphRunner, "__call__", run_timed_model):
        detect.main(arguments)
    total_seconds = time.perf_counter() - start
    return {
        "device": device.type,
        "batches": len(model_seconds),
        "seconds": round(total_seconds, 1),
        "percent_in_model": round(100 * sum(model_seconds) / total_seconds, 1),
        "peak_mib_first_middle_last": [peak_mib[0], peak_mib[len(peak_mib) // 2], peak_mib[-1]],
        "peak_mib": get_peak_memory_mib(device),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("run", help="a run directory or checkpoint")
    parser.add_argument("image", type=Path, help="the image that the scene repeats")
    parser.add_argument("--side", type=int, default=20_000, help="in pixels (default: 20000)")
    args, detect_flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as directory:
        scene_path, output_directory = Path(directory, "scene.tif"), Path(directory, "output")
        write_scene(scene_path, args.image, args.side)
        arguments = [args.run, str(scene_path), "--out", str(output_directory), *detect_flags]
        print(json.dumps({"side": args.side} | measure_detection(arguments)))


if __name__ == "__main__":
    main()
