"""The teacher of the plus recipe, which is not in the paper. It changes MGDAT's step as follows.

- The teacher labels the target at two scales, and the student sees it at a random scale between.
- A class prior, estimated from the teacher's detections, decides ambiguous classes.
- The pseudo-label threshold follows the teacher's highest recent scores.
- Negative anchors and RoIs that overlap a low-confidence detection carry no loss.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from faster_rcnn import (
    PADDING,
    BatchDetections,
    BatchObjects,
    FasterRCNN,
    SampledBoxes,
    box_iou,
    gather_by_class,
    gather_rows,
    nms,
)
from mgdat import MGDAT, Log, Views
from mgdat_kit.augment import crop_boxes, sample_uniform
from mgdat_kit.modeling import tta

STATISTICS_MOMENTUM = 0.99  # of the running score statistics, per step
SCORE_WEIGHT_EXPONENT = 4  # a score s has weight s ** 4 in them, so high scores dominate
THRESHOLD_RATIO = 0.95  # threshold / weighted mean score
MIN_THRESHOLD = 0.25
IGNORE_THRESHOLD_RATIO = 0.45  # lowest score of an ignored detection / threshold
OVERLAP_IOU_THRESHOLD = 0.3  # above this IoU, two boxes are taken to cover the same object


class Plus(MGDAT):
    """MGDAT with the plus teacher.

    Target images have `teacher_scale` times the side and the resolution of source images.
    `threshold` is the upper bound of the adaptive threshold.
    """

    weights: Tensor  # (K,) each class's running sum of score weights
    scores: Tensor  # (K,) each class's running sum of weighted scores

    def __init__(self, student: FasterRCNN, teacher_scale: float, **settings: Any) -> None:
        super().__init__(student, **settings)
        self.teacher_scale = teacher_scale
        self.register_buffer("weights", torch.zeros(student.num_classes))
        self.register_buffer("scores", torch.zeros(student.num_classes))

    def forward(
        self, student: FasterRCNN, teacher: FasterRCNN, source: Views, target: Views,
        progress: Tensor,
    ) -> tuple[Tensor, Log]:  # fmt: skip
        probabilities, boxes = self.predict_candidates(teacher, target.weak)
        self.update_score_statistics(probabilities)
        boxes, labels, scores, _ = self.apply_class_agnostic_nms(probabilities, boxes)
        threshold = self.get_adaptive_threshold()

        # Target images are larger and fewer than source images, so each gives several crops.
        batch_size, _, _, crop_size = source.strong.shape
        image_indices = torch.arange(batch_size, device=boxes.device) % len(boxes)
        labels, scores = labels[image_indices], scores[image_indices]
        crops, boxes = random_resized_crop(
            target.strong[image_indices], boxes[image_indices], crop_size
        )
        boxes, visible_mask = crop_boxes(boxes, crop_size)
        confident_mask = (scores > threshold) & visible_mask
        ignore_mask = (scores > IGNORE_THRESHOLD_RATIO * threshold) & ~confident_mask
        pseudo = BatchObjects(boxes, labels.where(confident_mask, PADDING))

        outputs = student(torch.cat([source.strong, crops]), source.truth.cat(pseudo))
        outputs = outputs._replace(
            anchors=mask_ignored_negatives(outputs.anchors, boxes, ignore_mask),
            rois=mask_ignored_negatives(outputs.rois, boxes, ignore_mask),
        )
        loss, log = self.loss(outputs)
        return loss, log | {"pseudo_labels": pseudo.mean_object_count(), "threshold": threshold}

    @torch.no_grad()
    def predict_candidates(self, teacher: FasterRCNN, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return each candidate's probabilities (B, N, K) and boxes (B, N, K, 4), per class."""
        views = tta.extract_view_features(teacher, images, (1, self.teacher_scale))
        rois, valid_mask = tta.propose_from_views(teacher, views)
        probabilities, boxes = tta.classify_from_views(teacher, views, rois)
        # After an overflow, NaN would stay in the running statistics for the rest of the run.
        is_finite = probabilities.isfinite().all(-1) & boxes.isfinite().flatten(2).all(-1)
        valid_mask = (valid_mask & is_finite)[..., None]
        return probabilities.where(valid_mask, 0), boxes.where(valid_mask[..., None], 0)

    def update_score_statistics(self, probabilities: Tensor) -> None:
        """Add the candidates' `probabilities` (B, N, K) to the running sums."""
        weights = probabilities**SCORE_WEIGHT_EXPONENT
        self.weights.lerp_(weights.sum((0, 1)), 1 - STATISTICS_MOMENTUM)
        self.scores.lerp_((weights * probabilities).sum((0, 1)), 1 - STATISTICS_MOMENTUM)

    def get_adaptive_threshold(self) -> Tensor:
        """Return one threshold for all classes.

        With one per class, a class that the target lacks would get pseudo-labels too.
        """
        mean_score = self.scores.sum() / (self.weights.sum() + 1e-12)
        return (THRESHOLD_RATIO * mean_score).clamp(min=MIN_THRESHOLD).clamp(max=self.threshold)

    def apply_class_prior(self, probabilities: Tensor) -> Tensor:
        """Reweight `probabilities` (..., K) by class frequency, keeping their sum."""
        weighted = probabilities * (self.scores + 1e-12) / (self.scores.max() + 1e-12)
        objectness = probabilities.sum(-1, keepdim=True)
        return objectness * weighted / weighted.sum(-1, keepdim=True).clamp(min=1e-20)

    def apply_class_agnostic_nms(self, probabilities: Tensor, boxes: Tensor) -> BatchDetections:
        """Keep one candidate per object, by objectness, with its most probable class."""
        scores, labels = self.apply_class_prior(probabilities).max(-1)
        boxes = gather_by_class(boxes, labels)
        objectness, order = probabilities.sum(-1).sort(descending=True)
        kept = nms(gather_rows(boxes, order), objectness, OVERLAP_IOU_THRESHOLD, order.shape[1])
        indices = gather_rows(order, kept)
        boxes, labels, scores = (gather_rows(rows, indices) for rows in (boxes, labels, scores))
        return BatchDetections(boxes, labels, scores.where(kept != PADDING, 0), boxes[..., :0])


def random_resized_crop(images: Tensor, boxes: Tensor, crop_size: int) -> tuple[Tensor, Tensor]:
    """Crop a random square from each image, and resize it to `crop_size` pixels.

    Its side is log-uniform from `crop_size` to the side of `images` (B, 3, S, S). Returns the
    crops, and `boxes` (B, N, 4) in the crops' pixels, unclipped.
    """
    max_zoom = images.shape[-1] / crop_size
    zoom = sample_uniform(images, 0, math.log(max_zoom)).exp()  # (B, 1, 1)
    # Offsets and grid coordinates are fractions of the image's side.
    offset = torch.rand(len(images), 1, 2, device=images.device) * (1 - 1 / zoom)
    pixel_centers = (torch.arange(crop_size, device=images.device) + 0.5) / crop_size
    grid = torch.stack(torch.meshgrid(pixel_centers, pixel_centers, indexing="xy"), -1)
    grid = grid / zoom[..., None] + offset[:, None]
    crops = F.grid_sample(images.float(), 2 * grid - 1, padding_mode="border", align_corners=False)
    return crops, (boxes / max_zoom - crop_size * offset.repeat(1, 1, 2)) * zoom


def mask_ignored_negatives(
    samples: SampledBoxes, boxes: Tensor, ignore_mask: Tensor
) -> SampledBoxes:
    """Invalidate the target's negative anchors or RoIs that overlap an ignored detection.

    `samples` covers the source images, then the target images. `boxes` (B, N, 4) and
    `ignore_mask` (B, N) cover the target images only.
    """
    source_count = len(samples.boxes) - len(boxes)
    overlaps = box_iou(samples.boxes[source_count:], boxes) > OVERLAP_IOU_THRESHOLD
    is_ignored = F.pad((overlaps & ignore_mask[:, None]).any(-1), (0, 0, source_count, 0))
    return samples._replace(valid_mask=samples.valid_mask & (samples.positive_mask | ~is_ignored))
