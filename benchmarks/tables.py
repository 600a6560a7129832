"""The Markdown tables of reproduce.py. A result is the content of one results.json."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mgdat_kit.utils.formatting import format_table

SeedResults = Sequence[Mapping[str, Any]]  # one result for each seed


def format_mean_and_std(values: Sequence[float]) -> str:
    std = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.1f}{std}" if values else ""


def format_results_table(results: Mapping[str, SeedResults], paper_map: Mapping[str, float]) -> str:
    """Format each row's AP by class, with the paper's mAP where `paper_map` has it."""
    first_result = next(iter(results.values()))[0]
    class_names = list(first_result["AP"])
    lines = [["", *class_names, "mAP", "source mAP", "seeds"]]
    for row, seed_results in results.items():
        columns = [[result["AP"][name] for result in seed_results] for name in class_names]
        columns += [[result[key] for result in seed_results] for key in ("mAP", "source_mAP")]
        lines.append([row, *map(format_mean_and_std, columns), str(len(seed_results))])
    if paper_map:
        lines[0].append("the paper's mAP")
        for line in lines[1:]:
            line.append(str(paper_map.get(line[0], "")))
    split = "dataset" if first_result["split"] == "all" else f"{first_result['split']} split"
    return format_table(lines, markdown=True) + (
        f"\n\nAP in percent, mean ± standard deviation, on {first_result['images']:,} of the "
        f"{first_result['images_in_split']:,} images of the {split}.\n"
    )


def format_shifts_table(results: Mapping[str, Mapping[str, SeedResults]]) -> str:
    """Format mAP by row and shift, with each row's change from the first row."""
    shifts = list(dict.fromkeys(shift for by_shift in results.values() for shift in by_shift))

    def average_seeds(row: str, get_value: Callable[[Mapping[str, Any]], float]) -> np.ndarray:
        """Return one mean per shift, or NaN where the row was not run."""
        values = [list(map(get_value, results[row].get(shift, []))) for shift in shifts]
        return np.array([np.mean(seed_values) if seed_values else np.nan for seed_values in values])

    def format_cells(values: Sequence[float], format_spec: str) -> list[str]:
        return ["" if np.isnan(value) else format(value, format_spec) for value in values]

    mean_ap = {row: average_seeds(row, lambda result: result["mAP"]) for row in results}
    lines = [["", *shifts, "mean"]]
    for row, by_shift in results.items():
        values = [[result["mAP"] for result in by_shift.get(shift, [])] for shift in shifts]
        mean_cell = format_cells([mean_ap[row].mean()], ".1f")
        lines.append([row, *map(format_mean_and_std, values), *mean_cell])

    oracle_row = next((row for row in list(results)[1:] if row.startswith("Oracle")), None)
    reference_row, *compared_rows = (row for row in results if row != oracle_row)
    for row in compared_rows:
        gain = mean_ap[row] - mean_ap[reference_row]
        lines.append([f"change: {row}", *format_cells([*gain, gain.mean()], "+.1f")])
        if oracle_row:
            gap = mean_ap[oracle_row] - mean_ap[reference_row]
            pooled_fraction = gain[~np.isnan(gap)].sum() / np.nansum(gap)
            lines.append(["gap closed", *format_cells([*(gain / gap), pooled_fraction], ".0%")])
    for row in [reference_row, *compared_rows]:
        counts = average_seeds(row, lambda result: sum(result["false_detections"].values()))
        lines.append([f"false detections: {row}", *format_cells([*counts, counts.mean()], ",.0f")])
    return format_table(lines, markdown=True) + (
        "\n\nmAP in percent, mean ± standard deviation over the seeds. False detections score 0.5 "
        "or more and are of classes that the target's labels lack.\n"
    )
