"""Visualization of the teacher's pseudo-labels during training."""

from collections.abc import Mapping, Sequence
from typing import Any

from PIL import Image
from torch import Tensor, nn

from faster_rcnn import FasterRCNN
from mgdat_kit.plus import Plus
from mgdat_kit.structures import Detections
from mgdat_kit.training.run_directory import RunDirectory
from mgdat_kit.training.sampler import Batch
from mgdat_kit.training.state import TrainingState
from mgdat_kit.visualization import draw_detections, make_grid

MAX_DRAWN_IMAGES = 4


class PseudoLabelVisualizer:
    """Draws the target batch with the most pseudo-labels, since most crops of a scene are empty."""

    def __init__(self, state: TrainingState, run_directory: RunDirectory) -> None:
        self.state = state
        self.run_directory = run_directory
        self.batch: Batch | None = None
        self.pseudo_label_count = 0.0  # per image of `batch`

    def observe_batch(self, target: Batch | None, metrics: Mapping[str, Any]) -> None:
        pseudo_label_count = metrics.get("pseudo_labels", 0)
        if pseudo_label_count >= self.pseudo_label_count:
            self.batch, self.pseudo_label_count = target, pseudo_label_count

    def save_visualization(self) -> None:
        """Draw the best batch observed since the last call, if there was one."""
        if self.batch is not None:
            models = self.state.models
            image = draw_pseudo_labels(
                models.method,
                models.teacher,
                self.batch.images[:MAX_DRAWN_IMAGES],
                self.state.settings.threshold,
                self.state.metadata["classes"],
            )
            self.run_directory.save_image("pseudo-labels", self.state.step, image)
        self.batch, self.pseudo_label_count = None, 0.0


def draw_pseudo_labels(
    method: nn.Module,
    teacher: FasterRCNN,
    images: Tensor,
    threshold: float,
    class_names: Sequence[str],
) -> Image.Image:
    """Draw the teacher's pseudo-labels on `images` (B, 3, H, W), uint8, in one row."""
    if isinstance(method, Plus):
        threshold = float(method.get_adaptive_threshold())
        batch = method.apply_class_agnostic_nms(*method.predict_candidates(teacher, images))
    else:
        batch = teacher.detect(images, threshold)
    row = []
    for image, *columns in zip(images, batch.boxes, batch.labels, batch.scores, strict=True):
        detections = Detections(*(column.cpu().numpy() for column in columns))
        pixels = Image.fromarray(image.permute(1, 2, 0).cpu().numpy())
        row.append(draw_detections(pixels, detections[detections.scores > threshold], class_names))
    return make_grid([row])
