"""A run's plots."""

import json
import sys
from unittest.mock import MagicMock

import pytest

from mgdat_kit.training import plots
from mgdat_kit.training.run_directory import RunDirectory
from mgdat_kit.utils.output_directory import OutputDirectory

METRICS_ROWS = [{"step": n, "sup_a": n, "sup_b": 1.0} for n in range(1, 301)]
METRICS_ROWS += [{"step": n, "sup_a": 2.0, "unsup_a": 3.0} for n in range(301, 400)]
METRICS_ROWS += [{"step": 400, "skipped": ["loss"]}]
CLASS_NAME = r"_cost $\frac$"  # matplotlib would hide it from a legend, or fail to typeset it
RESULTS = {
    "model": "a model", "data": "a dataset", "AP": {CLASS_NAME: 62.5},
    "curves": {CLASS_NAME: {"recall": [25, 75], "precision": [100, 75]}},
    "before": {"curves": {CLASS_NAME: {"recall": [25], "precision": [50]}}},
}  # fmt: skip


@pytest.fixture
def run_directory(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in METRICS_ROWS))
    state = MagicMock(settings=MagicMock(out=tmp_path, burn_up=300))
    return RunDirectory(state, OutputDirectory(tmp_path))


def test_plots_show_the_losses_and_both_models_curves(run_directory):
    pytest.importorskip("matplotlib")
    supervised, unsupervised, _ = plots.plot_losses(METRICS_ROWS, 300).axes[0].lines
    assert supervised.get_xydata()[0].tolist() == [2, 3]  # the mean of steps 1 to 3
    assert set(unsupervised.get_ydata()) == {3} and min(unsupervised.get_xdata()) > 300
    after, before, _ = plots.plot_precision_recall(RESULTS).axes[0].lines
    assert after.get_xydata().tolist() == [[25, 100], [75, 75]]
    assert before.get_xydata().tolist() == [[25, 50]]
    plots.save_plots(run_directory, RESULTS, probes={})
    assert {path.name for path in run_directory.path.glob("pictures/*")} == {
        "loss.png",
        "precision-recall.png",
    }


def test_no_plots_are_saved_without_matplotlib(run_directory, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    plots.save_plots(run_directory, RESULTS, probes={})
    assert not list(run_directory.path.glob("pictures/*"))
