"""The choice of the batch whose pseudo-labels are drawn."""

from unittest.mock import MagicMock

import torch

from helpers import make_random_batch
from mgdat_kit.training import pseudo_label_visualization


def test_draws_the_batch_with_the_most_pseudo_labels_since_the_last_call(monkeypatch):
    draw = MagicMock()
    monkeypatch.setattr(pseudo_label_visualization, "draw_pseudo_labels", draw)
    visualizer = pseudo_label_visualization.PseudoLabelVisualizer(MagicMock(), MagicMock())
    for counts, expected_index in [([1.0, 3.0, 2.0], 1), ([0.5, 0.0], 0)]:
        batches = [make_random_batch() for _ in counts]
        for batch, count in zip(batches, counts, strict=True):
            visualizer.observe_batch(batch, {"pseudo_labels": count})
        visualizer.save_visualization()
        _, _, drawn_images, *_ = draw.call_args.args
        assert torch.equal(drawn_images, batches[expected_index].images)
