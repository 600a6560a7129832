"""A finished run's plots. They need matplotlib, which is optional."""

import importlib.util
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mgdat_kit.training.domain_probe import DomainProbe, plot_domain_projections
from mgdat_kit.training.metrics_log import METRICS_FILE, read_metrics_log
from mgdat_kit.training.run_directory import RunDirectory

LOSS_CURVE_POINTS = 200  # over the whole run; each is the mean of consecutive steps
LOSS_LABELS_BY_PREFIX = {"sup_": "supervised", "unsup_": "unsupervised", "dis_": "discriminators"}


def save_plots(
    run_directory: RunDirectory, results: Mapping[str, Any], probes: Mapping[str, DomainProbe]
) -> None:
    """Plot a finished run's losses, `results` and domain `probes`, if matplotlib is installed."""
    if not importlib.util.find_spec("matplotlib"):
        return
    from matplotlib import rc_context

    rows = read_metrics_log(run_directory.path / METRICS_FILE)
    with rc_context({"text.parse_math": False}):  # A "$" in a class name stays text.
        run_directory.save_figure("loss", plot_losses(rows, run_directory.state.settings.burn_up))
        if results.get("curves"):
            run_directory.save_figure("precision-recall", plot_precision_recall(results))
        if probes:
            run_directory.save_figure("domain-features", plot_domain_projections(probes))


def make_axes(**properties: Any) -> Any:
    from matplotlib.figure import Figure

    return Figure((8, 4.8), layout="constrained").add_subplot(**properties)


def plot_losses(rows: Sequence[Mapping[str, Any]], burn_up: int) -> Any:
    """Return a figure of the `rows` of metrics.jsonl, with a line at step `burn_up`."""
    axes = make_axes(xlabel="step", ylabel="loss, before the weights of Eq. 13")
    for prefix, label in LOSS_LABELS_BY_PREFIX.items():
        points = []
        for row in rows:
            if losses := [value for name, value in row.items() if name.startswith(prefix)]:
                points.append((row["step"], sum(losses)))
        if points:
            bin_count = len(points) * LOSS_CURVE_POINTS // max(LOSS_CURVE_POINTS, len(rows))
            bins = np.array_split(points, max(1, bin_count))
            axes.plot(*np.transpose([bin_points.mean(0) for bin_points in bins]), label=label)
    axes.set_ylim(bottom=0)
    axes.axvline(burn_up, color="grey", linestyle=":", label="end of burn-up")
    axes.figure.legend(loc="outside right upper")
    return axes.figure


def plot_precision_recall(results: Mapping[str, Any]) -> Any:
    """Return a figure of each class's curve in `results`; the "before" model's are dotted."""
    axes = make_axes(xlabel="recall (%)", ylabel="precision (%)", xlim=(0, 101), ylim=(0, 101))
    axes.set_title(f"{results['model']} on {results['data']}")
    curves_before = (results["before"] or {}).get("curves", {})
    lines_by_label = {}
    for name, curve in results["curves"].items():
        [line] = axes.plot(curve["recall"], curve["precision"])
        lines_by_label[f"{name}: AP {results['AP'][name]:.1f}"] = line
        if curve_before := curves_before.get(name):
            axes.plot(curve_before["recall"], curve_before["precision"], ":", c=line.get_color())
    if curves_before:
        [lines_by_label["before"]] = axes.plot([], [], ":", c="grey")
    axes.figure.legend(lines_by_label.values(), lines_by_label.keys(), loc="outside right upper")
    return axes.figure
