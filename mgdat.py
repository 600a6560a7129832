"""The method: section 3 of the paper, in its order.

    paper          here
    x^s, x^t       source.strong, target.strong (the teacher sees target.weak)
    b^s, c^s       source.truth
    P^t            pseudo_gt
    f1, f2, f_img  Pass.maps: the backbone's outputs at strides 4, 8 and 16
    F(x)           the RoIAlign cells of a Pass's instances
    D(f)           sigmoid(logit): near 0 for the source domain, near 1 for the target

The losses take logits, because sigmoid followed by log overflows: with D = sigmoid(z),
-log D = softplus(-z) and -log(1 - D) = softplus(z). Shape letters are those of faster_rcnn.py.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from faster_rcnn import BatchObjects, FasterRCNN, Pass, gather_rows, masked_mean, roi_align

# Section 4.2
ALPHA = 0.9996
THRESHOLD = 0.6
LAMBDA_UNSUP = 1.0
LAMBDA_DIS = 0.001

Log = dict[str, Tensor]  # scalars, keyed by their names in metrics.jsonl


class Views(NamedTuple):
    """One domain's images (B, 3, H, W) under both augmentations, which share their boxes."""

    weak: Tensor
    strong: Tensor
    truth: BatchObjects  # the ground truth; all padding in the target domain


class GRL(torch.autograd.Function):
    """Gradient reversal layer: the identity, with its gradient multiplied by -`strength`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, strength: float) -> Tensor:
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return -ctx.strength * grad, None


class Discriminator(nn.Sequential):
    """A domain classifier: features -> logits, which are positive for the target domain."""


def discriminate(
    discriminator: nn.Module, features: Tensor, strength: float = 1
) -> tuple[Tensor, Tensor]:
    """Apply the GRL and `discriminator`. Returns the source logits and the target logits.

    The first half of the batch `features` is from the source domain, the second from the target.
    """
    source, target = discriminator(GRL.apply(features, strength)).float().chunk(2)
    return source, target


def domain_loss(source: Tensor, target: Tensor) -> Tensor:
    """Binary cross-entropy: the mean of -log(1 - D) on `source` plus that of -log D on `target`."""
    return softplus(source).mean() + softplus(-target).mean()


def domain_accuracy(source: Tensor, target: Tensor) -> Tensor:
    """The balanced accuracy of the logits, for the log. 0.5 is chance level."""
    return ((source < 0).float().mean() + (target >= 0).float().mean()) / 2


# ------------------------------------------------------ 3.1 Pixel-level feature alignment (PFA)


def pixel_discriminator(channels: int) -> Discriminator:
    """D_pix: (B, C, H, W) -> a logit for each pixel."""
    return Discriminator(
        nn.Conv2d(channels, 128, 3, padding=1),
        nn.LeakyReLU(0.2, inplace=True),
        nn.Conv2d(128, 64, 3, padding=1),
        nn.LeakyReLU(0.2, inplace=True),
        nn.Conv2d(64, 1, 3, padding=1),
    )


def pixel_loss(source_1: Tensor, target_1: Tensor, source_2: Tensor, target_2: Tensor) -> Tensor:
    """L_Dpix, from the logits on f1 and on f2. The source terms are Eq. 1, the target Eq. 2."""
    return domain_loss(source_1, target_1) + domain_loss(source_2, target_2)  # Eq. 3


class PFA(nn.Module):
    """Aligns f1 and f2."""

    def __init__(self, f1_channels: int, f2_channels: int) -> None:
        super().__init__()
        self.d_pix_1 = pixel_discriminator(f1_channels)
        self.d_pix_2 = pixel_discriminator(f2_channels)

    def forward(self, outputs: Pass) -> tuple[Tensor, Log]:
        f1_logits = discriminate(self.d_pix_1, outputs.maps[0])
        f2_logits = discriminate(self.d_pix_2, outputs.maps[1])
        loss = pixel_loss(*f1_logits, *f2_logits)
        accuracies = {
            "accuracy_pix_1": domain_accuracy(*f1_logits),
            "accuracy_pix_2": domain_accuracy(*f2_logits),
        }
        return loss, {"dis_pix": loss} | accuracies


# ----------------------------------------------------- 3.2 Image-level feature alignment (IMFA)


def image_discriminator(channels: int) -> Discriminator:
    """D_img: (B, C, H, W) -> a logit for each image.

    Its batch norm must see both domains in one batch, or it would remove their difference.
    It is used only in training, so it keeps no running statistics.
    """
    layers: list[nn.Module] = []
    for in_channels, out_channels in [(channels, 512), (512, 128), (128, 128)]:
        layers += [nn.ZeroPad2d(1), nn.Conv2d(in_channels, out_channels, 3, stride=2, bias=False)]
        layers += [nn.BatchNorm2d(out_channels, track_running_stats=False), nn.ReLU()]
    pool = [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return Discriminator(*layers, *pool, nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 1))


def image_loss(source: Tensor, target: Tensor, gamma: float = 5) -> Tensor:
    """L_Dimg: a focal loss on the logits (B, 1)."""
    d_s, d_t = source.sigmoid(), target.sigmoid()
    source_loss = (d_s**gamma * softplus(source)).mean()  # Eq. 4: -D^gamma log(1 - D)
    target_loss = ((1 - d_t) ** gamma * softplus(-target)).mean()  # Eq. 5: -(1 - D)^gamma log D
    return source_loss + target_loss  # Eq. 6


class IMFA(nn.Module):
    """Aligns f_img, which has `channels` channels."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.d_img = image_discriminator(channels)

    def forward(self, outputs: Pass) -> tuple[Tensor, Log]:
        logits = discriminate(self.d_img, outputs.maps[2])
        loss = image_loss(*logits)
        return loss, {"dis_img": loss, "accuracy_img": domain_accuracy(*logits)}


# -------------------------------------------------- 3.3 Instance-level feature alignment (INFA)


def instance_discriminator(channels: int) -> Discriminator:
    """D_ins: (B, R, 7, 7, C) -> a logit for each cell of each instance."""
    return Discriminator(
        nn.Linear(channels, 256), nn.ReLU(), nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 1)
    )


def instance_mean(cells: Tensor, instance_mask: Tensor) -> Tensor:
    """Average `cells` (B, R, ...) over the RoIs in `instance_mask` (B, R); 0 if there are none."""
    return masked_mean(cells.flatten(2).mean(2), instance_mask)


def instance_loss(
    source: Tensor, target: Tensor, source_mask: Tensor, target_mask: Tensor
) -> Tensor:
    """L_Dins, from the logits (B, R, ...). The masks (B, R) are True for instances."""
    source_loss = instance_mean(softplus(source), source_mask)  # Eq. 7: -log(1 - D)
    target_loss = instance_mean(softplus(-target), target_mask)  # Eq. 8: -log D
    return source_loss + target_loss  # Eq. 9


def instance_accuracy(
    source: Tensor, target: Tensor, source_mask: Tensor, target_mask: Tensor
) -> Tensor:
    """As `domain_accuracy`, over instances. It is 0.5 if either domain has none."""
    source_accuracy = instance_mean((source < 0).float(), source_mask)
    target_accuracy = instance_mean((target >= 0).float(), target_mask)
    accuracy = (source_accuracy + target_accuracy) / 2
    return torch.where(source_mask.any() & target_mask.any(), accuracy, 0.5)


class INFA(nn.Module):
    """Aligns the RoIAlign cells of the instances, which are "detected" or "labelled" RoIs."""

    def __init__(self, channels: int, instances: str = "detected") -> None:
        super().__init__()
        self.instances = instances
        self.d_ins = instance_discriminator(channels)

    def forward(self, outputs: Pass) -> tuple[Tensor, Log]:
        rois, instance_mask = self.instances_of(outputs)
        logits = discriminate(self.d_ins, roi_align(outputs.maps[2], rois))  # D_ins(F(x))
        masks = instance_mask.chunk(2)
        loss = instance_loss(*logits, *masks)
        return loss, {"dis_ins": loss, "accuracy_ins": instance_accuracy(*logits, *masks)}

    def instances_of(self, outputs: Pass) -> tuple[Tensor, Tensor]:
        """Return a quarter of the RoIs (B, R / 4, 4), and a mask that is True for instances."""
        boxes, positive_mask, valid_mask = outputs.rois
        max_instances = boxes.shape[1] // 4
        if self.instances == "labelled":  # the RoIs that match a label or a pseudo-label
            return boxes[:, :max_instances], positive_mask[:, :max_instances]
        objectness = 1 - outputs.logits.detach().softmax(-1)[..., -1]  # 1 - P(background)
        objectness, indices = objectness.where(valid_mask, 0).topk(max_instances)
        return gather_rows(boxes, indices), objectness > 0.5


# --------------------------------------------------------------------------- 3.4 Model training


def pseudo_labels(teacher: FasterRCNN, images: Tensor, threshold: float) -> BatchObjects:
    """P^t: the teacher's detections in `images` (B, 3, H, W) that score above `threshold`."""
    detections = teacher.detect(images, threshold)
    return BatchObjects(detections.boxes, detections.labels)


def detection_losses(outputs: Pass, sources: int) -> tuple[Log, Log]:
    """The terms of Eq. 10 and 11. The first `sources` images are source images, the rest target."""
    supervised = outputs.losses(slice(sources))  # Eq. 10: L_reg + L_cls against the labels
    unsupervised = outputs.losses(slice(sources, None))  # Eq. 11: the same against P^t
    return prefix_keys("sup", supervised), prefix_keys("unsup", unsupervised)


def prefix_keys(prefix: str, terms: Log) -> Log:
    """Rename each term to `prefix`_name."""
    return {f"{prefix}_{name}": term for name, term in terms.items()}


def summed(terms: Log) -> Tensor:
    """The sum of the loss terms."""
    return torch.stack(list(terms.values())).sum()


@torch.no_grad()
def update_teacher(theta_t: Iterable[Tensor], theta_s: Iterable[Tensor], alpha: float) -> None:
    """Update the teacher's parameters in place: an exponential moving average (EMA)."""
    for teacher, student in zip(theta_t, theta_s, strict=True):
        teacher.lerp_(student, 1 - alpha)  # Eq. 12: theta_t <- alpha theta_t + (1 - alpha) theta_s


def total_loss(
    sup: Tensor, unsup: Tensor, pix: Tensor, img: Tensor, ins: Tensor,
    lambda_unsup: float, lambda_dis: float,
) -> Tensor:  # fmt: skip
    """L_total."""
    return sup + lambda_unsup * unsup + lambda_dis * (pix + img + ins)  # Eq. 13


def burn_up_loss(student: FasterRCNN, images: Tensor, gt: BatchObjects) -> tuple[Tensor, Log]:
    """The first stage: Eq. 10 alone."""
    sup = prefix_keys("sup", student(images, gt).losses())
    return summed(sup), sup


class MGDAT(nn.Module):
    """The second stage (Figure 1). A disabled alignment module is not built."""

    def __init__(
        self,
        student: FasterRCNN,
        threshold: float = THRESHOLD,
        lambda_unsup: float = LAMBDA_UNSUP,
        lambda_dis: float = LAMBDA_DIS,
        pfa: bool = True,
        imfa: bool = True,
        infa: bool = True,
        instances: str = "detected",
    ) -> None:
        super().__init__()
        self.threshold, self.lambda_unsup, self.lambda_dis = threshold, lambda_unsup, lambda_dis
        f1_channels, f2_channels, f_img_channels = student.backbone.map_channels[:3]
        self.pfa = PFA(f1_channels, f2_channels) if pfa else None
        self.imfa = IMFA(f_img_channels) if imfa else None
        self.infa = INFA(f_img_channels, instances) if infa else None

    def forward(
        self, student: FasterRCNN, teacher: FasterRCNN, source: Views, target: Views,
        progress: Tensor,
    ) -> tuple[Tensor, Log]:  # fmt: skip
        """Return one step's loss and log. `progress`, from 0 to 1, is for other methods."""
        # The teacher labels the weak view of the target.
        pseudo_gt = pseudo_labels(teacher, target.weak, self.threshold)
        # The student sees the strong view of both domains, in one pass.
        outputs = student(torch.cat([source.strong, target.strong]), source.truth.cat(pseudo_gt))
        loss, log = self.loss(outputs)
        return loss, log | {"pseudo_labels": pseudo_gt.mean_object_count()}

    def loss(self, outputs: Pass) -> tuple[Tensor, Log]:
        """Eq. 13 and its terms, for a pass over B source images and then B target images."""
        sup, unsup = detection_losses(outputs, sources=len(outputs.logits) // 2)
        # PFA, IMFA and INFA classify the domain from the features of the same pass.
        disabled: tuple[Tensor, Log] = outputs.logits.new_zeros(()), {}
        pix, pix_log = self.pfa(outputs) if self.pfa else disabled
        img, img_log = self.imfa(outputs) if self.imfa else disabled
        ins, ins_log = self.infa(outputs) if self.infa else disabled
        loss = total_loss(
            summed(sup), summed(unsup), pix, img, ins, self.lambda_unsup, self.lambda_dis
        )
        return loss, sup | unsup | pix_log | img_log | ins_log
