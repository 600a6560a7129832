"""Evaluation as in section 4.3 of the paper: Eq. 14 to 17, with PASCAL VOC matching.

python evaluate.py runs/nwpu-dior-mgdat
python evaluate.py --detections detections.json --data dior
"""

import argparse
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import detect
from data import load as load_dataset
from mgdat_kit.checkpoint import TrainedModel, load_trained_model
from mgdat_kit.data.builtin_datasets import resolve_data_root
from mgdat_kit.data.class_names import check_class_map
from mgdat_kit.data.dataset import Dataset
from mgdat_kit.data.statistics import report_dataset
from mgdat_kit.evaluation.coco_metrics import compute_coco_metrics
from mgdat_kit.evaluation.count_error import analyze_counts, read_class_thresholds
from mgdat_kit.evaluation.coverage import count_training_overlap, summarize_coverage
from mgdat_kit.evaluation.error_analysis import (
    OBJECT_SIZE_RANGES,
    DatasetMatches,
    ImageMatches,
    PrecisionRecallCurve,
    analyze_errors,
    box_ioa,
    find_best_overlaps,
)
from mgdat_kit.evaluation.reports import format_results
from mgdat_kit.evaluation.results_file import pair_detections
from mgdat_kit.inference.detector import Detector, detect_samples
from mgdat_kit.inference.thresholds import select_classes
from mgdat_kit.structures import Detections, Sample
from mgdat_kit.utils import distributed
from mgdat_kit.utils.arguments import add_dataset_flags
from mgdat_kit.utils.device import configure_allocator
from mgdat_kit.utils.errors import InputError, exit_on_user_error
from mgdat_kit.utils.version import get_version_info

METRICS = ("area", "11-point", "coco")
SPLITS = ("test", "val", "train", "all")


# -------------------------------------------------------------------------------------- metrics


def match_detections(
    detections: Detections, sample: Sample, class_names: Sequence[str]
) -> ImageMatches:
    """Match one image's detections to its ground truth.

    A detection is assigned to the ground-truth box of its class with the highest IoU, if that
    IoU > 0.5. The highest-scoring detection assigned to a box is the true positive. Detections
    assigned to a difficult box are ignored, as are others that lie mostly inside a crowd region.
    """
    matched_gt_indices = np.full(len(detections.scores), -1)
    ignore_mask = np.zeros(len(detections.scores), bool)
    is_gt_matched = np.zeros(len(sample.classes), bool)
    gt_classes = np.array(sample.classes)
    score_order = np.argsort(-detections.scores, kind="stable")
    for name in set(sample.classes).intersection(class_names):
        indices = score_order[detections.labels[score_order] == class_names.index(name)]
        gt_indices = np.flatnonzero((gt_classes == name) & ~sample.crowd)
        iou, best_indices = find_best_overlaps(detections.boxes[indices], sample.boxes[gt_indices])
        is_assigned = iou > 0.5
        assigned_gt_indices = gt_indices[best_indices[is_assigned]]
        for index, gt_index in zip(indices[is_assigned], assigned_gt_indices, strict=True):
            if sample.difficult[gt_index]:
                ignore_mask[index] = True
            elif not is_gt_matched[gt_index]:
                matched_gt_indices[index] = gt_index
                is_gt_matched[gt_index] = True

        crowd_boxes = sample.boxes[(gt_classes == name) & sample.crowd]
        ioa, _ = find_best_overlaps(detections.boxes[indices], crowd_boxes, box_ioa)
        ignore_mask[indices] |= (ioa > 0.5) & (matched_gt_indices[indices] < 0)
    return ImageMatches(detections, sample, matched_gt_indices, ignore_mask)


def precision_recall(is_true_positive: np.ndarray, gt_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the precision (N,) and recall (N,) after each of N detections, by descending score."""
    tp, fp = np.cumsum(is_true_positive), np.cumsum(~is_true_positive)
    precision = tp / (tp + fp)  # Eq. 14: TP / (TP + FP)
    recall = tp / gt_count  # Eq. 15: TP / (TP + FN)
    return precision, recall


def average_precision(precision: np.ndarray, recall: np.ndarray, metric: str = "area") -> float:
    """Eq. 16: the integral of P(R), where P(R) is the maximum precision at a recall >= R."""
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    if metric == "area":
        return float((np.diff(recall, prepend=0) * envelope).sum())
    recall_thresholds = np.arange(11) / 10
    return float(np.append(envelope, 0)[np.searchsorted(recall, recall_thresholds)].mean())


def compute_pr_curve(matches: DatasetMatches, *class_names: str) -> PrecisionRecallCurve:
    """Compute the precision-recall curve of one class, or of several classes pooled."""
    class_mask = matches.get_class_mask(*class_names)
    gt_count = np.isin(matches.gt_classes, class_names).sum()
    precision, recall = precision_recall(matches.is_true_positive[class_mask], gt_count)
    return PrecisionRecallCurve(precision, recall, matches.scores[class_mask])


def mean_average_precision(matches: DatasetMatches, metric: str) -> dict[str, Any]:
    """Return mAP and the AP by class in percent, over the classes that have ground truth."""
    gt_counts = matches.count_gt_boxes()
    ap_by_class = {}
    for name in gt_counts:
        curve = compute_pr_curve(matches, name)
        ap_by_class[name] = 100 * average_precision(curve.precision, curve.recall, metric)
    mean_ap = sum(ap_by_class.values()) / len(ap_by_class) if ap_by_class else None  # Eq. 17
    return {"mAP": mean_ap, "AP": ap_by_class, "boxes": gt_counts}


def score(
    detections_per_image: Sequence[Detections | None],
    samples: Sequence[Sample],
    class_names: Sequence[str],
    metric: str = "area",
    thresholds: Mapping[str, float] | None = None,
) -> dict[str, Any]:
    """Compute the APs, the error analysis and the count errors.

    The detections' labels index `class_names`. Objects are counted at `thresholds`, by default at
    each class's best threshold.
    """
    images = []
    for detections, sample in zip(detections_per_image, samples, strict=True):
        if detections is None:  # Unreadable image: its ground-truth boxes are false negatives.
            detections = Detections.empty()
        images.append(match_detections(detections, sample, class_names))
    matches = DatasetMatches.from_images(images, class_names)

    if metric == "coco":
        results = compute_coco_metrics(images, class_names)
    else:
        results = mean_average_precision(matches, metric)
        results["by_size"] = {
            size: mean_average_precision(matches.filter_by_size(size), metric)
            for size in OBJECT_SIZE_RANGES
        }
    results["metric"] = metric

    curves = {name: compute_pr_curve(matches, name) for name in results["AP"]}
    results |= analyze_errors(images, matches, curves, compute_pr_curve(matches, *curves))
    results["count_thresholds"] = "fitted" if thresholds is None else "given"
    for name, counts in analyze_counts(images, class_names, results["boxes"], thresholds).items():
        results["by_class"][name] |= counts
    return results


# ---------------------------------------------------------------------- models and results files


def evaluate_model(
    model: TrainedModel | Detector,
    dataset: Dataset,
    split: str = "test",
    metric: str = "area",
    classes: Sequence[str] = (),
    thresholds_path: Path | None = None,
) -> dict[str, Any]:
    """Run `model` on a split of `dataset` and return the results that docs/evaluation.md lists."""
    trained_model = model.trained_model if isinstance(model, Detector) else model
    class_names = select_classes(classes, trained_model.classes)
    thresholds = read_class_thresholds(thresholds_path, class_names) if thresholds_path else None
    samples = dataset.get_evaluation_samples(split)
    if not any(sample.image and sample.classes for sample in samples):
        raise InputError(
            f"{dataset.name} has no {split} labels with images. Use detect.py for unlabelled images"
        )
    detections_per_image = filter_classes(
        detect_samples(model, samples), trained_model.classes, class_names
    )
    results = score(detections_per_image, samples, class_names, metric, thresholds)
    results["model"] = trained_model.title
    results |= summarize_coverage(dataset, split, samples, detections_per_image, class_names)
    return results | count_training_overlap(trained_model, samples)


def evaluate_file(
    path: Path,
    dataset: Dataset,
    split: str,
    metric: str,
    class_map: Mapping[str, str],
    classes: Sequence[str] = (),
    thresholds_path: Path | None = None,
) -> dict[str, Any]:
    """Evaluate the COCO results file at `path` on a split of `dataset`."""
    detections_per_image, samples, file_classes = pair_detections(path, dataset, split, class_map)
    class_names = select_classes(classes, file_classes)
    thresholds = read_class_thresholds(thresholds_path, class_names) if thresholds_path else None
    detections_per_image = filter_classes(detections_per_image, file_classes, class_names)
    results = score(detections_per_image, samples, class_names, metric, thresholds)
    results["model"] = path.name
    return results | summarize_coverage(dataset, split, samples, detections_per_image, class_names)


def filter_classes(
    detections_per_image: Sequence[Detections | None],
    class_names: Sequence[str],
    selected_names: Sequence[str],
) -> list[Detections | None]:
    """Keep the detections of `selected_names`, with their labels as indices into that list."""
    labels = [class_names.index(name) for name in selected_names]
    return [detections and detections.select_labels(labels) for detections in detections_per_image]


def evaluate(
    run: str | Path | None = None,
    data: str | Path | None = None,
    *,
    detections: str | Path | None = None,
    split: str = "test",
    metric: str = "area",
    classes: Sequence[str] = (),
    thresholds: str | Path | None = None,
    student: bool = False,
    scale: float | None = None,
    test_zoom: Sequence[float] | None = None,
    gsd: float = 0.0,
    cuda_graphs: str = "auto",
    data_root: str | None = None,
    class_map: Mapping[str, str] | None = None,
    class_field: str = "",
    bands: Sequence[int] = (),
) -> dict[str, Any]:
    """Evaluate either a `run` or a `detections` file, and return what `--json` prints.

    Each parameter is the command-line flag of the same name. `data`, `data_root`, `class_map`,
    `class_field` and `bands` default to the run's. Raises InputError for invalid input.
    """
    for flag, value, choices in (("--split", split, SPLITS), ("--metric", metric, METRICS)):
        if value not in choices:
            raise InputError(f"{flag} must be one of {', '.join(choices)}, not {value!r}")
    class_map = dict(class_map or {})
    thresholds_path = Path(thresholds) if thresholds else None

    if run and not detections:
        trained_model = load_trained_model(run, role="student" if student else "")
        detector = Detector(trained_model, scale, zooms=test_zoom, gsd=gsd, cuda_graphs=cuda_graphs)
        settings = trained_model.settings
        dataset = load_dataset(
            str(data or trained_model.get_default_dataset()),
            resolve_data_root(data_root, settings["data_root"] or "datasets"),
            settings["class_map"] | class_map,
            bands or settings["bands"],
            trained_model.classes,
            class_field or settings["class_field"],
        )
        check_class_map(class_map, dataset.raw_class_names, trained_model.classes)
        report_dataset(dataset, trained_model.classes, "evaluation")
        results = evaluate_model(detector, dataset, split, metric, classes, thresholds_path)
    elif detections and data and not run:
        if student or scale is not None or test_zoom or gsd:
            raise InputError("--student, --scale, --test-zoom and --gsd require a run")
        root = resolve_data_root(data_root)
        dataset = load_dataset(str(data), root, class_map, bands, class_field=class_field)
        results = evaluate_file(
            Path(detections), dataset, split, metric, class_map, classes, thresholds_path
        )
    else:
        raise InputError("pass either a run, or --detections with --data")

    if results["mAP"] is None:
        raise InputError(f"{dataset.name} has no {split} labels of the evaluated classes")
    return results | {"version": get_version_info()}


# --------------------------------------------------------------------------------- command line


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Evaluate a trained model or a results file.")
    add = parser.add_argument
    add("run", nargs="?", help="a run directory, checkpoint or model.pt")
    add("--detections", metavar="COCO.json", help="a results file to evaluate instead of a run")
    add(
        "--data", metavar="DATASET", help="a built-in dataset or a path (default: the run's target)"
    )
    add("--split", choices=SPLITS, default="test", help="default: test")
    add(
        "--metric",
        choices=METRICS,
        default="area",
        help="AP as in VOC 2012 (default), VOC 2007 or COCO",
    )
    add("--classes", nargs="+", default=(), metavar="NAME", help="evaluate only these classes")
    add(
        "--thresholds",
        metavar="RESULTS.json",
        help="measure the count error at the thresholds of an earlier evaluation",
    )
    add("--student", action="store_true", help="evaluate the run's student, not its teacher")
    add("--json", action="store_true", help="print JSON instead of tables")
    detect.add_inference_flags(parser)
    add_dataset_flags(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    options = vars(build_parser().parse_args(argv))
    is_json = options.pop("json")
    configure_allocator()
    with distributed.join_process_group("auto"):
        results = evaluate(**options)
        if distributed.is_main_process():
            print(json.dumps(results) if is_json else format_results(results))


if __name__ == "__main__":
    with exit_on_user_error():
        main()
