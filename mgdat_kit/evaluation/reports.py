"""Formatting evaluation results as text."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from mgdat_kit.structures import DEFAULT_SCORE_THRESHOLD
from mgdat_kit.utils.formatting import escape_control_characters, format_table


def format_results(results: Mapping[str, Any]) -> str:
    """Format the APs as in the paper's Tables 2 to 4, followed by the error analysis and notes."""
    columns = results["AP"] | {"mAP": results["mAP"]}
    protocol = f"{results['metric']} AP at IoU > 0.5"
    if results["metric"] == "coco":
        columns |= {"AP50": results["AP50"], "AP75": results["AP75"]}
        protocol = (
            f"COCO AP at IoU 0.5 to 0.95, at most {results['max_detections']} detections "
            "per image and class"
        )
    ap_rows = [list(columns), [f"{ap:6.2f}" for ap in columns.values()]]
    title = (
        f"{results['model']} on {results['data']} ({results['split']}: {results['images']:,} of "
        f"{results['images_in_split']:,} images), {protocol}"
    )
    lines = [escape_control_characters(title), format_table(ap_rows, left_aligned=())]
    if results.get("best_threshold") is not None:
        lines += ["", format_error_analysis(results)]
        if "count_thresholds" in results:
            lines += ["", format_count_errors(results)]
    return "\n".join([*lines, *map(escape_control_characters, format_notes(results))])


def format_error_analysis(results: Mapping[str, Any]) -> str:
    by_size = results["by_size"]
    size_headers = [f"AP {size}" for size in by_size]
    rows = [["class", "boxes", "precision", "recall", *size_headers, "confused with"]]
    for name, class_results in results["by_class"].items():
        size_aps = [size_results["AP"].get(name) for size_results in by_size.values()]
        rows.append(
            [
                name,
                f"{results['boxes'][name]:,}",
                f"{class_results['precision']:.1f}",
                f"{class_results['recall']:.1f}",
                *("-" if ap is None else f"{ap:.1f}" for ap in size_aps),
                format_counts(class_results["taken_for"]) or "-",
            ]
        )
    # Rounding up would exclude the detection whose score is the threshold.
    threshold = math.floor(1000 * results["best_threshold"]) / 1000
    title = (
        f"F1 over all classes is highest at score >= {threshold:g}, "
        f"with precision {results['precision']:.1f} and recall {results['recall']:.1f}. By class:"
    )
    return f"{title}\n{format_table(rows, left_aligned=(0, len(rows[0]) - 1))}"


def format_count_errors(results: Mapping[str, Any]) -> str:
    rows = [["class", "threshold", "count", "true count", "count error"]]
    for name, class_results in results["by_class"].items():
        rows.append(
            [
                name,
                f"{class_results['count_threshold']:.3f}",
                f"{class_results['count']:,}",
                f"{results['boxes'][name]:,}",
                f"{class_results['count_error']:.1f}%",
            ]
        )
    title = "Counts at the thresholds of --thresholds:"
    if results["count_thresholds"] == "fitted":
        title = "Counts at the thresholds fitted to these images (see detect.py --thresholds):"
    return f"{title}\n{format_table(rows)}"


def format_notes(results: Mapping[str, Any]) -> Iterator[str]:
    """Yield one line for each exclusion from mAP and each source of bias."""
    if false_positives := format_counts(results.get("false_detections", {})):
        yield (
            "Note: mAP excludes classes without ground truth. "
            f"Their detections with score >= {DEFAULT_SCORE_THRESHOLD}: {false_positives}"
        )
    if excluded_boxes := format_counts(results.get("left_out", {})):
        yield f"Note: boxes of classes that are not evaluated: {excluded_boxes}"
    if truncated_count := results.get("boxes_over_max_detections"):
        yield (
            f"Note: the limit of {results['max_detections']} detections makes at least "
            f"{truncated_count:,} boxes false negatives. --metric area has no limit."
        )
    if difficult_count := results.get("difficult_boxes"):
        yield f"Note: ignored difficult or crowd boxes: {difficult_count:,}"
    images = f"of {results['images']:,} evaluation images"
    labelled_count = results.get("trained_on_with_labels", 0)
    if labelled_count:
        yield f"Note: mAP is biased: {labelled_count:,} {images} were in the labelled training set."
    if unlabelled_count := results.get("trained_on", 0) - labelled_count:
        yield (
            f"Note: mAP is biased as an estimate for new images: {unlabelled_count:,} {images} "
            "were in the unlabelled training set."
        )
    if missed_images := results["images_missed"]:
        yield (
            f"Note: the objects of {len(missed_images):,} unreadable or missing images "
            f"are false negatives: {', '.join(missed_images[:5])}"
        )


def format_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.items() if count)
