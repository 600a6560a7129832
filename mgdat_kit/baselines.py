"""The paper's four baselines (section 4.4).

Each replaces mgdat.MGDAT and uses the same detector, views, burn-up and EMA.
"""

import copy
import math

import torch
from torch import Tensor, nn

from faster_rcnn import (
    PADDING,
    BatchDetections,
    BatchObjects,
    FasterRCNN,
    box_center_and_size,
    masked_mean,
)
from mgdat import (
    Discriminator,
    Log,
    Views,
    detection_losses,
    discriminate,
    domain_accuracy,
    domain_loss,
    image_discriminator,
    image_loss,
    instance_accuracy,
    instance_loss,
    prefix_keys,
    pseudo_labels,
    summed,
)

# ----------------------------------------------------------------- DA-Faster (Chen et al. 2018)


def consistency_loss(image_logits: Tensor, roi_logits: Tensor, valid_mask: Tensor) -> Tensor:
    """The L1 distance between each RoI's domain probability and the mean of its image.

    `image_logits` is (B, 1, H, W); `roi_logits` and `valid_mask` are (B, R).
    """
    image_probability = image_logits.sigmoid().flatten(1).mean(1, keepdim=True)
    return masked_mean((roi_logits.sigmoid() - image_probability).abs(), valid_mask)


class DAFaster(nn.Module):
    """Image-level and instance-level discriminators with a consistency loss. No pseudo-labels."""

    GRL_STRENGTH = 0.1
    CONSISTENCY_WEIGHT = 0.1

    def __init__(self, student: FasterRCNN, lambda_dis: float) -> None:
        super().__init__()
        self.lambda_dis = lambda_dis
        channels, width = student.backbone.channels, student.head.fc2.out_features
        self.d_img = Discriminator(nn.Conv2d(channels, 512, 1), nn.ReLU(), nn.Conv2d(512, 1, 1))
        self.d_ins = Discriminator(
            nn.Linear(width, 1024), nn.ReLU(), nn.Dropout(0.5),
            nn.Linear(1024, 1024), nn.ReLU(), nn.Dropout(0.5),
            nn.Linear(1024, 1), nn.Flatten(),
        )  # fmt: skip

    def forward(
        self, student: FasterRCNN, teacher: FasterRCNN, source: Views, target: Views,
        progress: Tensor,
    ) -> tuple[Tensor, Log]:  # fmt: skip
        outputs = student(torch.cat([source.strong, target.strong]), source.truth.cat(target.truth))
        f_img, box_features = outputs.maps[2], outputs.box_features
        valid_mask = outputs.rois.valid_mask
        image_logits = discriminate(self.d_img, f_img, self.GRL_STRENGTH)
        roi_logits = discriminate(self.d_ins, box_features, self.GRL_STRENGTH)
        # Every valid RoI is an instance with a single cell.
        instances = roi_logits[0][..., None], roi_logits[1][..., None], *valid_mask.chunk(2)
        # The consistency loss is not adversarial, so it bypasses the GRL.
        consistency = consistency_loss(
            self.d_img(f_img).float(), self.d_ins(box_features).float(), valid_mask
        )
        sup = prefix_keys("sup", outputs.losses(slice(len(source.weak))))
        dis = {
            "dis_img": domain_loss(*image_logits),
            "dis_ins": instance_loss(*instances),
            "dis_consistency": self.CONSISTENCY_WEIGHT * consistency,
        }
        log = {
            "accuracy_img": domain_accuracy(*image_logits),
            "accuracy_ins": instance_accuracy(*instances),
        }
        return summed(sup) + self.lambda_dis * summed(dis), sup | dis | log


# ------------------------------------------------------------ Adaptive Teacher (Li et al. 2022)


class AdaptiveTeacher(nn.Module):
    """Pseudo-labels without box regression, and one discriminator on the weak views' f_img."""

    def __init__(
        self, student: FasterRCNN, threshold: float, lambda_unsup: float, lambda_dis: float
    ) -> None:
        super().__init__()
        self.threshold, self.lambda_unsup, self.lambda_dis = threshold, lambda_unsup, lambda_dis
        channels = student.backbone.channels
        self.d_img = Discriminator(
            nn.Conv2d(channels, 256, 3, padding=1), nn.LeakyReLU(0.2),
            nn.Conv2d(256, 128, 3, padding=1), nn.LeakyReLU(0.2),
            nn.Conv2d(128, 128, 3, padding=1), nn.LeakyReLU(0.2),
            nn.Conv2d(128, 1, 3, padding=1),
        )  # fmt: skip

    def forward(
        self, student: FasterRCNN, teacher: FasterRCNN, source: Views, target: Views,
        progress: Tensor,
    ) -> tuple[Tensor, Log]:  # fmt: skip
        B = len(source.weak)
        pseudo_gt = pseudo_labels(teacher, target.weak, self.threshold)
        images = torch.cat([source.weak, source.strong, target.strong])
        outputs = student(images, source.truth.cat(source.truth).cat(pseudo_gt))
        sup, unsup = detection_losses(outputs, sources=2 * B)
        del unsup["unsup_rpn_reg"], unsup["unsup_roi_reg"]
        weak_features = torch.cat([outputs.maps[2][:B], student.backbone(target.weak)[2]])
        logits = discriminate(self.d_img, weak_features)
        dis = domain_loss(*logits)
        log = {
            "pseudo_labels": pseudo_gt.mean_object_count(),
            "accuracy_img": domain_accuracy(*logits),
        }
        loss = summed(sup) + self.lambda_unsup * summed(unsup) + self.lambda_dis * dis
        return loss, sup | unsup | {"dis_img": dis} | log


# -------------------------------------------------------------------- RFA-Net (Zhu et al. 2022)


def approximate_low_rank(
    x: Tensor, bases: Tensor, codes: Tensor, num_iterations: int = 6
) -> Tensor:
    """Non-negative matrix factorization of `x` (B, C, N) by multiplicative updates.

    Starts from `bases` (C, rank) and `codes` (rank, N), and returns their final product (B, C, N).
    Only the last update has a gradient.
    """
    for iteration in range(1, num_iterations + 1):
        matrix = x if iteration == num_iterations else x.detach()
        codes = codes * (bases.mT @ matrix) / (bases.mT @ bases @ codes + 1e-6)
        bases = bases * (matrix @ codes.mT) / (bases @ (codes @ codes.mT) + 1e-6)
    return bases @ codes


def least_squares_loss(source: Tensor, target: Tensor) -> Tensor:
    """The mean of D^2 on the `source` logits plus the mean of (1 - D)^2 on the `target` logits."""
    return source.sigmoid().square().mean() + (1 - target.sigmoid()).square().mean()


class LowRankRefiner(nn.Module):
    """Pools one domain's f1 to `side` x `side` cells and adds its low-rank reconstruction."""

    bases: Tensor
    codes: Tensor

    def __init__(self, channels: int, side: int, rank: int = 32) -> None:
        super().__init__()
        self.pool = nn.AdaptiveAvgPool2d(side)
        # The projections before and after the factorization. Their names are checkpoint keys.
        self.before = nn.Conv2d(channels, channels, 1)
        norm = nn.BatchNorm2d(channels, track_running_stats=False)
        self.after = nn.Sequential(nn.Conv2d(channels, channels, 1, bias=False), norm)
        self.register_buffer("bases", torch.rand(channels, rank))
        self.register_buffer("codes", torch.rand(rank, side * side))

    def forward(self, f1: Tensor) -> Tensor:
        pooled = self.pool(f1)
        x = self.before(pooled).relu()
        with torch.autocast(x.device.type, enabled=False):
            low_rank = approximate_low_rank(x.float().flatten(2), self.bases, self.codes)
        return (self.after(low_rank.view(x.shape)) + pooled).relu()


class RFANet(nn.Module):
    """A local and a global discriminator, and a frozen detector's pseudo-labels for the RPN.

    `crop` is the side of the training images, in pixels.
    """

    def __init__(
        self,
        student: FasterRCNN,
        crop: int,
        threshold: float,
        lambda_unsup: float,
        lambda_dis: float,
    ) -> None:
        super().__init__()
        self.threshold, self.lambda_unsup, self.lambda_dis = threshold, lambda_unsup, lambda_dis
        self.labeller = copy.deepcopy(student).requires_grad_(False)  # set at the end of burn-up
        f1_channels = student.backbone.map_channels[0]
        pooled_side = max(2, crop * 150 // 800)
        self.refiners = nn.ModuleList(LowRankRefiner(f1_channels, pooled_side) for _ in range(2))
        self.d_local = Discriminator(
            nn.Conv2d(f1_channels, 256, 1, bias=False), nn.ReLU(),
            nn.Conv2d(256, 128, 1, bias=False), nn.ReLU(),
            nn.Conv2d(128, 1, 1, bias=False),
        )  # fmt: skip
        self.d_global = image_discriminator(student.backbone.channels)

    def forward(
        self, student: FasterRCNN, teacher: FasterRCNN, source: Views, target: Views,
        progress: Tensor,
    ) -> tuple[Tensor, Log]:  # fmt: skip
        pseudo_gt = pseudo_labels(self.labeller, target.weak, self.threshold)
        outputs = student(torch.cat([source.strong, target.strong]), source.truth.cat(pseudo_gt))
        sup, unsup = detection_losses(outputs, sources=len(source.weak))
        del unsup["unsup_roi_cls"], unsup["unsup_roi_reg"]
        f1_by_domain = outputs.maps[0].chunk(2)
        refined = [refiner(f1) for refiner, f1 in zip(self.refiners, f1_by_domain, strict=True)]
        local_logits = discriminate(self.d_local, torch.cat(refined))
        global_logits = discriminate(self.d_global, outputs.maps[2])
        dis = {
            "dis_pix": 0.25 * least_squares_loss(*local_logits),
            "dis_img": 0.5 * image_loss(*global_logits),
        }
        log = {
            "pseudo_labels": pseudo_gt.mean_object_count(),
            "accuracy_pix_1": domain_accuracy(*local_logits),
            "accuracy_img": domain_accuracy(*global_logits),
        }
        loss = summed(sup) + self.lambda_unsup * summed(unsup) + self.lambda_dis * summed(dis)
        return loss, sup | unsup | dis | log


# --------------------------------------------------------------- ConfMix (Mattolin et al. 2023)


def compute_confidence_shift(progress: Tensor) -> Tensor:
    """Return delta, the weight of box uncertainty in the confidence, at `progress` from 0 to 1."""
    return 2 / (1 + torch.exp(-5 * progress)) - 1


def gaussian_nll_loss(
    errors: Tensor, sigmas: Tensor, positive_mask: Tensor, valid_mask: Tensor
) -> Tensor:
    """The negative log-likelihood of `errors` (B, R, 4) under N(0, `sigmas`^2).

    It is summed over the positive RoIs and divided by the number of valid RoIs.
    """
    sigmas = sigmas.clamp(min=0.05)
    nll = (errors / sigmas).square() / 2 + sigmas.log() + math.log(2 * math.pi) / 2
    return masked_mean(nll.mean(-1).where(positive_mask, 0), valid_mask)


def get_quadrant_indices(boxes: Tensor, half_side: int) -> Tensor:
    """Return the quadrant (B, N) of each box's centre, from 0 to 3 in row-major order."""
    column, row = (box_center_and_size(boxes)[0] >= half_side).unbind(-1)
    return column + 2 * row


def clip_boxes_to_quadrant(boxes: Tensor, half_side: int, axis_mask: Tensor) -> Tensor:
    """Clip `boxes` (B, N, 4) to their centre's quadrant, along the (x, y) axes in `axis_mask`."""
    in_second_half = (box_center_and_size(boxes)[0] >= half_side).repeat(1, 1, 2)
    clipped = torch.where(in_second_half, boxes.clamp(min=half_side), boxes.clamp(max=half_side))
    return clipped.where(axis_mask.repeat(1, 1, 2), boxes)


def find_most_confident_quadrant(detections: BatchDetections, half_side: int) -> Tensor:
    """Return the quadrant (B, 1) whose detections have the highest mean score."""
    quadrants = get_quadrant_indices(detections.boxes, half_side)
    one_hot = quadrants[..., None] == torch.arange(4, device=quadrants.device)
    one_hot &= (detections.labels != PADDING)[..., None]
    mean_scores = (detections.scores[..., None] * one_hot).sum(1) / one_hot.sum(1).clamp(min=1)
    return mean_scores.argmax(1, keepdim=True)


def mix_quadrants(
    source_images: Tensor, target_images: Tensor, source: BatchDetections, target: BatchDetections
) -> tuple[Tensor, BatchObjects]:
    """Paste each target image's most confident quadrant, with its detections, on a source image.

    The images are square, (B, 3, H, H). Returns the mixed images and their pseudo-labels.
    """
    side = source_images.shape[-1]
    half_side = side // 2
    quadrant = find_most_confident_quadrant(target, half_side)
    in_second_half = torch.arange(side, device=quadrant.device) >= half_side
    pixel_quadrants = in_second_half + 2 * in_second_half[:, None]
    images = torch.where(pixel_quadrants == quadrant[..., None, None], target_images, source_images)

    # Clip a source box that overlaps the quadrant, along each axis on which its centre is outside.
    quadrant_xy = torch.stack([quadrant % 2 == 1, quadrant >= 2], -1)  # (B, 1, 2)
    top_left, bottom_right = source.boxes.chunk(2, -1)
    overlaps_by_axis = torch.where(quadrant_xy, bottom_right > half_side, top_left < half_side)
    center_is_outside = ((top_left + bottom_right) / 2 >= half_side) != quadrant_xy
    axis_mask = overlaps_by_axis.all(-1, keepdim=True) & center_is_outside
    boxes = [
        clip_boxes_to_quadrant(source.boxes, half_side, axis_mask),
        clip_boxes_to_quadrant(target.boxes, half_side, torch.ones_like(quadrant_xy)),
    ]
    labels = [
        source.labels.where(get_quadrant_indices(source.boxes, half_side) != quadrant, PADDING),
        target.labels.where(get_quadrant_indices(target.boxes, half_side) == quadrant, PADDING),
    ]
    return images, BatchObjects(torch.cat(boxes, 1), torch.cat(labels, 1))


class ConfMix(nn.Module):
    """Self-training on source images with one quadrant from a target image."""

    def __init__(self, student: FasterRCNN, threshold: float, lambda_unsup: float) -> None:
        super().__init__()
        self.threshold, self.lambda_unsup = threshold, lambda_unsup
        width = student.head.fc2.out_features
        self.sigma_head = nn.Sequential(nn.Linear(width, 4), nn.Sigmoid())

    @torch.no_grad()
    def predict_pseudo_labels(
        self, student: FasterRCNN, images: Tensor, delta: Tensor
    ) -> BatchDetections:
        """Return the student's detections, rescored by 1 - `delta` * uncertainty and filtered."""
        detections = student.detect(images, self.threshold)
        uncertainty = self.sigma_head(detections.box_features).float().mean(-1)
        scores = detections.scores * (1 - delta * uncertainty)
        labels = detections.labels.where(scores > self.threshold, PADDING)
        return detections._replace(labels=labels, scores=scores)

    def forward(
        self, student: FasterRCNN, teacher: FasterRCNN, source: Views, target: Views,
        progress: Tensor,
    ) -> tuple[Tensor, Log]:  # fmt: skip
        B = len(source.weak)
        delta = compute_confidence_shift(progress).float()
        source_detections = self.predict_pseudo_labels(student, source.weak, delta)
        target_detections = self.predict_pseudo_labels(student, target.weak, delta)
        mixed_images, pseudo_gt = mix_quadrants(
            source.strong, target.strong, source_detections, target_detections
        )
        outputs = student(torch.cat([source.strong, mixed_images]), source.truth.cat(pseudo_gt))

        # The mixed images' losses are weighted by the fraction of confident pseudo-labels.
        scores = torch.cat([source_detections.scores, target_detections.scores], 1)
        mix_weight = masked_mean((scores > 0.5).float(), pseudo_gt.labels != PADDING)
        sup, unsup = detection_losses(outputs, sources=B)
        unsup = {name: mix_weight * term for name, term in unsup.items()}
        sup["sup_sigma"] = gaussian_nll_loss(
            errors=outputs.delta_errors[:B].detach(),
            sigmas=self.sigma_head(outputs.box_features[:B]).float(),
            positive_mask=outputs.rois.positive_mask[:B],
            valid_mask=outputs.rois.valid_mask[:B],
        )
        log = {"pseudo_labels": pseudo_gt.mean_object_count(), "mix_weight": mix_weight}
        return summed(sup) + self.lambda_unsup * summed(unsup), sup | unsup | log
