"""Time evaluate.py on synthetic detections for a VOC dataset, and compare it with Detectron2.

    python benchmarks/scoring.py datasets/DIOR --detections 1000000

If Detectron2 is installed, this also prints the largest difference between the two in any
class's AP. Only the label files are needed. The last line printed is JSON.
"""

import argparse
import importlib.util
import itertools
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from xml.sax.saxutils import escape

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import data
import evaluate
from mgdat_kit.data.class_names import map_class_names
from mgdat_kit.data.dataset import count_boxes
from mgdat_kit.inference.export import encode_coco
from mgdat_kit.structures import Detections, Sample


def make_perturbed_detections(
    samples: list[Sample], classes: list[str], count: int
) -> list[Detections]:
    """Return `count` jittered ground-truth boxes, 10% with a random class, with distinct scores."""
    rng = np.random.default_rng(0)
    image_indices = np.repeat(np.arange(len(samples)), [len(sample.classes) for sample in samples])
    rows = np.sort(rng.integers(len(image_indices), size=count))
    boxes = np.concatenate([sample.boxes for sample in samples])[rows]
    sides = np.tile(boxes[:, 2:] - boxes[:, :2], 2)
    boxes = (boxes + rng.normal(0, 0.13, boxes.shape).clip(-0.4, 0.4) * sides).round(2)
    labels = np.array([classes.index(name) for sample in samples for name in sample.classes])[rows]
    labels = np.where(rng.random(count) < 0.1, rng.integers(len(classes), size=count), labels)
    detections = Detections(boxes, labels, rng.choice(10**6, count, replace=count > 10**6) / 10**6)
    offsets = np.searchsorted(image_indices[rows], np.arange(len(samples) + 1))
    return [detections[start:stop] for start, stop in itertools.pairwise(offsets)]


def write_for_detectron2(
    directory: Path, samples: list[Sample], detections: list[Detections], classes: list[str]
) -> None:
    """Write the label files with the fields that Detectron2 requires, and VOC results files."""
    object_prefix = "<object><pose/><truncated>0</truncated><difficult>0</difficult>"
    lines: list[list[str]] = [[] for _ in classes]
    for sample, image_detections in zip(samples, detections, strict=True):
        text = sample.annotation_path.read_text().replace("<object>", object_prefix)
        for name, mapped_name in map_class_names(parse_class_names(text), {}, classes).items():
            text = text.replace(f"<name>{name}<", f"<name>{escape(mapped_name)}<")
        (directory / f"{sample.name}.xml").write_text(text)
        for (x1, y1, x2, y2), label, score in image_detections.iterate_rows():
            lines[label].append(f"{sample.name} {score} {x1 + 1} {y1 + 1} {x2} {y2}")
    for name, rows in zip(classes, lines, strict=True):
        (directory / f"{name}.txt").write_text("\n".join(rows))
    (directory / "images").write_text("\n".join(sample.name for sample in samples))


def parse_class_names(xml: str) -> list[str]:
    return [fragment.split("<")[0] for fragment in xml.split("<name>")[1:]]


def compute_detectron2_aps(directory: Path, classes: list[str]) -> dict[str, list[float]]:
    from detectron2.evaluation.pascal_voc_evaluation import voc_eval

    aps: dict[str, list[float]] = {"area": [], "11-point": []}
    for name in classes:
        paths = (str(directory / file) for file in ("{}.txt", "{}.xml", "images"))
        recall, precision, ap = voc_eval(*paths, name)
        aps["area"].append(100 * ap)
        # Detectron2's 11 thresholds have rounding errors (0.7000000000000001), so use exact ones.
        points = [precision[recall >= tenth / 10].max(initial=0) for tenth in range(11)]
        aps["11-point"].append(100 * float(np.mean(points)))
    return aps


@contextmanager
def record_duration(seconds: dict[str, float], name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds[name] = round(time.perf_counter() - start, 2)


def compare_evaluators(path: str, count: int, temporary_directory: Path) -> dict[str, object]:
    seconds: dict[str, float] = {}
    with record_duration(seconds, "reading_labels"):
        dataset = data.load(path, Path())
    samples, counts = dataset.samples, count_boxes(dataset.samples)
    classes, file = list(counts), temporary_directory / "detections.json"
    detections = make_perturbed_detections(samples, classes, count)
    images = [
        (f"{sample.name}.jpg", sample.size, image_detections)
        for sample, image_detections in zip(samples, detections, strict=True)
    ]
    file.write_bytes(encode_coco(images, classes))

    with record_duration(seconds, "reading_and_scoring_detections"):
        results = {"area": evaluate.evaluate_file(file, dataset, "all", "area", {})}
    with record_duration(seconds, "scoring_alone"):
        results["11-point"] = evaluate.score(detections, samples, classes, "11-point")
    result: dict[str, object] = {"boxes": sum(counts.values())}
    result["mAP"] = {metric: round(score["mAP"], 2) for metric, score in results.items()}

    if importlib.util.find_spec("detectron2"):
        write_for_detectron2(temporary_directory, samples, detections, classes)
        with record_duration(seconds, "detectron2"):
            reference_aps = compute_detectron2_aps(temporary_directory, classes)
        differences = {
            metric: abs(np.array(aps) - list(results[metric]["AP"].values()))
            for metric, aps in reference_aps.items()
        }
        result["largest_difference"] = {
            metric: difference.max() for metric, difference in differences.items()
        }
    return result | {"seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset", help="a directory of VOC labels")
    parser.add_argument("--detections", type=int, default=1_000_000, help="default: a million")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        result = compare_evaluators(args.dataset, args.detections, Path(temporary_directory))
    print(json.dumps(result))


if __name__ == "__main__":
    main()
