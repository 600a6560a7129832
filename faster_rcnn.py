"""Faster R-CNN on a ResNet truncated at stride 16: the detector F of the paper's section 3.

Boxes are float32 (x1, y1, x2, y2) in pixels. Every tensor has a fixed shape, with padding masked
out, so that only NMS synchronizes with the device. Shapes are written with these letters:

    B  images                        C  channels    H, W  height and width    K  classes
    G  ground-truth boxes, padded    A  anchors     R  regions of interest (RoIs)
    N  any number of boxes
"""

import functools
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

STRIDE = 16  # of f_img
MAX_DETECTIONS_PER_IMAGE = 1000
MIN_DETECTION_SCORE = 0.05
POOLED_SIZE = 7  # RoIAlign outputs POOLED_SIZE x POOLED_SIZE bins
PADDING = -1  # the label or index of a padding row
IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_STD = (58.395, 57.12, 57.375)
RPN_BOX_WEIGHTS = (1.0, 1.0)  # of the deltas (dx, dy) and (dw, dh)
HEAD_BOX_WEIGHTS = (10.0, 5.0)

Array = TypeVar("Array", Tensor, np.ndarray)


class BatchObjects(NamedTuple):
    """The ground truth or the pseudo-labels of a batch of images."""

    boxes: Tensor  # (B, G, 4)
    labels: Tensor  # (B, G) class index, or PADDING

    def cat(self, other: "BatchObjects") -> "BatchObjects":
        """Concatenate two batches, padded to the larger G."""
        row_count = max(self.labels.shape[1], other.labels.shape[1])
        boxes, labels = [], []
        for batch in (self, other):
            padding = row_count - batch.labels.shape[1]
            boxes.append(F.pad(batch.boxes, (0, 0, 0, padding)))
            labels.append(F.pad(batch.labels, (0, padding), value=PADDING))
        return BatchObjects(torch.cat(boxes), torch.cat(labels))

    def mean_object_count(self) -> Tensor:
        """Return the mean number of objects per image."""
        return (self.labels != PADDING).sum() / len(self.labels)

    def trim_padding(self) -> "BatchObjects":
        """On a CPU, drop the rows that are padding in every image. A GPU needs fixed shapes."""
        if self.labels.device.type != "cpu":
            return self
        row_mask = (self.labels != PADDING).any(0)
        row_mask[0] = True  # G must be at least 1
        return BatchObjects(self.boxes[:, row_mask], self.labels[:, row_mask])


class SampledBoxes(NamedTuple):
    """The anchors or RoIs that were sampled for the loss, positives first."""

    boxes: Tensor  # (B, N, 4)
    positive_mask: Tensor  # (B, N) True if matched to an object
    valid_mask: Tensor  # (B, N) False for padding


# ---------------------------------------------------------------------------------------- boxes


def box_area(boxes: Array) -> Array:
    """(..., 4) -> (...)."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def box_intersection(boxes_1: Array, boxes_2: Array) -> Array:
    """Pairwise intersection areas: (..., N, 4) and (..., G, 4) -> (..., N, G)."""
    a, b = boxes_1[..., :, None, :], boxes_2[..., None, :, :]
    width = a[..., 2].clip(max=b[..., 2]) - a[..., 0].clip(min=b[..., 0])
    height = a[..., 3].clip(max=b[..., 3]) - a[..., 1].clip(min=b[..., 1])
    return width.clip(min=0) * height.clip(min=0)


def box_iou(boxes_1: Array, boxes_2: Array) -> Array:
    """Pairwise intersection over union: (..., N, 4) and (..., G, 4) -> (..., N, G)."""
    intersection = box_intersection(boxes_1, boxes_2)
    union = box_area(boxes_1)[..., :, None] + box_area(boxes_2)[..., None, :] - intersection
    return intersection / union.clip(min=1e-6)


def box_center_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """(..., 4) -> (x, y) and (width, height), both (..., 2)."""
    top_left, bottom_right = boxes.chunk(2, -1)
    size = (bottom_right - top_left).clamp(min=1e-3)  # log(size) must be finite for padding
    return (top_left + bottom_right) / 2, size


def encode_boxes(boxes: Tensor, references: Tensor, weights: tuple[float, float]) -> Tensor:
    """Return the deltas (dx, dy, dw, dh) that transform `references` into `boxes`; all (..., 4)."""
    center, size = box_center_and_size(boxes)
    reference_center, reference_size = box_center_and_size(references)
    shift = weights[0] * (center - reference_center) / reference_size
    log_scale = weights[1] * (size / reference_size).log()
    return torch.cat([shift, log_scale], -1)


def decode_boxes(deltas: Tensor, references: Tensor, weights: tuple[float, float]) -> Tensor:
    """Apply `deltas` to `references`: the inverse of `encode_boxes`."""
    reference_center, reference_size = box_center_and_size(references)
    shift, log_scale = deltas.chunk(2, -1)
    center = reference_center + reference_size * shift / weights[0]
    size = reference_size * (log_scale / weights[1]).clamp(max=math.log(1000 / 16)).exp()
    return torch.cat([center - size / 2, center + size / 2], -1)


def clip_boxes(boxes: Tensor, image_sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Clip `boxes` (B, N, 4) to `image_sizes` (B, 2). The mask (B, N) is False for empty boxes."""
    boxes = boxes.clamp(min=0).minimum(image_sizes.repeat(1, 2)[:, None])
    return boxes, (boxes[..., 2:] > boxes[..., :2]).all(-1)


def get_image_sizes(images: Tensor, size: tuple[int, int] | None = None) -> Tensor:
    """Return (B, 2): the (width, height) of `images` (B, C, H, W), or `size`, for each image."""
    sides = size or (images.shape[3], images.shape[2])
    # torch.tensor(sides) would copy from the host, which a CUDA graph cannot capture.
    columns = [images.new_full(images.shape[:1], side, dtype=torch.float32) for side in sides]
    return torch.stack(columns, 1)


def gather_rows(rows: Tensor, indices: Tensor) -> Tensor:
    """Return rows[b, indices[b, n]]: (B, A, ...) and (B, N) -> (B, N, ...)."""
    return rows[torch.arange(len(rows), device=rows.device)[:, None], indices]


def gather_by_class(values: Tensor, labels: Tensor) -> Tensor:
    """Return values[b, n, labels[b, n]]: (B, N, K, D) and (B, N) -> (B, N, D)."""
    return values.gather(2, labels[..., None, None].expand(-1, -1, 1, values.shape[3]))[:, :, 0]


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of `values` where `mask` is True, or 0 if it is all False."""
    return values.where(mask, 0).sum() / mask.sum().clamp(min=1)


# ------------------------------------------------------------------- matching, sampling and NMS


class Matcher(nn.Module):
    """Matches anchors or proposals to the ground truth. A module, so that it can be compiled."""

    CHUNK_SIZE = 256  # ground-truth boxes per IoU matrix, which bounds the memory

    def forward(self, boxes: Tensor, gt: BatchObjects) -> tuple[Tensor, Tensor, Tensor]:
        """Match `boxes`, (B, N, 4) or (N, 4). Returns three (B, N) tensors.

        `max_iou` and `matched_indices` are each box's highest IoU and the ground-truth box that
        gives it. `low_quality_matches` marks the best boxes of each ground-truth box.
        """
        max_iou, matched_indices, low_quality_matches = self.match_chunk(boxes, gt, 0)
        for start in range(self.CHUNK_SIZE, gt.labels.shape[1], self.CHUNK_SIZE):
            iou, indices, is_best = self.match_chunk(boxes, gt, start)
            matched_indices = torch.where(iou > max_iou, start + indices, matched_indices)
            max_iou = max_iou.maximum(iou)
            low_quality_matches = low_quality_matches | is_best
        return max_iou, matched_indices, low_quality_matches

    def match_chunk(self, boxes: Tensor, gt: BatchObjects, start: int) -> tuple[Tensor, ...]:
        rows = slice(start, start + self.CHUNK_SIZE)
        iou = box_iou(gt.boxes[:, rows], boxes) * (gt.labels[:, rows] != PADDING)[..., None]
        # The tolerance keeps ties despite rounding errors. `iou` is (B, G, N).
        is_best = ((iou >= iou.amax(2, keepdim=True) - 1e-6) & (iou > 0)).any(1)
        return *iou.max(1), is_best


def sample_indices(
    candidate_mask: Tensor, random_keys: Tensor, sample_count: int
) -> tuple[Tensor, Tensor]:
    """Sample up to `sample_count` candidates per image, uniformly and without replacement.

    `candidate_mask` and `random_keys` are (B, N). Returns `indices` and `valid_mask`, both
    (B, min(sample_count, N)); `valid_mask` is False for padding.
    """
    keys = random_keys.where(candidate_mask, -1)
    top_keys, indices = keys.topk(min(sample_count, keys.shape[1]))
    return indices, top_keys >= 0


def subsample_labels(
    positive_mask: Tensor, negative_mask: Tensor, sample_count: int, max_positives: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Sample up to `max_positives` positives per image, then negatives up to `sample_count`.

    The masks are (B, N). Returns the samples' `indices`, `positive_mask` and `valid_mask`, each
    (B, min(sample_count, N)).
    """
    random_keys = torch.rand(positive_mask.shape, device=positive_mask.device)
    positives, valid_positives = sample_indices(positive_mask, random_keys, max_positives)
    negatives, valid_negatives = sample_indices(negative_mask, random_keys, sample_count)
    indices = torch.cat([positives, negatives], 1)
    valid_mask = torch.cat([valid_positives, valid_negatives], 1)
    valid_first = valid_mask.byte().argsort(descending=True, stable=True)[:, : negatives.shape[1]]
    indices, valid_mask = gather_rows(indices, valid_first), gather_rows(valid_mask, valid_first)
    return indices, gather_rows(positive_mask, indices) & valid_mask, valid_mask


def nms_single_image(boxes: Tensor, scores: Tensor, iou_threshold: float, top_n: int) -> Tensor:
    """`nms` for one image. Only higher scores suppress a box, so it stops at `top_n` kept boxes."""
    from torchvision import ops

    valid_indices = (scores > -math.inf).nonzero()[:, 0]
    kept = valid_indices[:0]
    for chunk in valid_indices.split(max(top_n, 512)):
        candidates = torch.cat([kept, chunk])
        kept = candidates[ops.nms(boxes[candidates], scores[candidates], iou_threshold)][:top_n]
        if len(kept) == top_n:
            break
    return F.pad(kept, (0, top_n - len(kept)), value=PADDING)


@torch.library.custom_op("mgdat::nms", mutates_args=())  # so that a CUDA kernel can be registered
def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, top_n: int) -> Tensor:
    """Non-maximum suppression. Returns the indices (B, top_n) of the kept boxes, then PADDING.

    `boxes` (B, N, 4) must be sorted by descending `scores` (B, N). A score of -inf marks padding.
    """
    run_nms = functools.partial(nms_single_image, iou_threshold=iou_threshold, top_n=top_n)
    with ThreadPoolExecutor() as pool:
        return torch.stack(list(pool.map(run_nms, boxes, scores)))


# ------------------------------------------------------------------------------------- backbone


class FoldedConv(nn.Module):
    """A convolution with the frozen batch norm after it folded into its weight and bias."""

    scale: Tensor | None  # None once it is folded into `weight` permanently, for inference
    bias: Tensor

    def __init__(self, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        assert norm.running_mean is not None and norm.running_var is not None
        self.weight, self.stride, self.padding = conv.weight, conv.stride, conv.padding
        scale = norm.weight.detach() * (norm.running_var + norm.eps).rsqrt()
        self.register_buffer("scale", scale)
        self.register_buffer("bias", norm.bias.detach() - norm.running_mean * scale)

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.get_folded_weight(), self.bias, self.stride, self.padding)

    def get_folded_weight(self) -> Tensor:
        return self.weight if self.scale is None else self.weight * self.scale[:, None, None, None]


class Backbone(nn.Module):
    """torchvision's ResNet `name` up to layer3, from its state dict `weights` or from scratch."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, weights: Mapping[str, Tensor] | None = None) -> None:
        from torchvision.models import get_model  # a slow import, which --help does not need

        super().__init__()
        resnet = get_model(name)
        del resnet.layer4, resnet.fc
        if weights is not None:
            unused = ("layer4.", "fc.")
            resnet.load_state_dict({k: v for k, v in weights.items() if not k.startswith(unused)})
        self.layers = nn.ModuleList([resnet.layer1, resnet.layer2, resnet.layer3])
        for block in [*resnet.layer1, *resnet.layer2, *resnet.layer3]:
            for index in "123" if hasattr(block, "conv3") else "12":
                conv = FoldedConv(getattr(block, f"conv{index}"), getattr(block, f"bn{index}"))
                setattr(block, f"conv{index}", conv)
                setattr(block, f"bn{index}", nn.Identity())
            if block.downsample is not None:
                block.downsample = FoldedConv(*block.downsample)
            if weights is None:  # Frozen batch norm does not normalize: shrink the residual branch.
                conv.weight.data *= 0.1
        self.stem = nn.Sequential(FoldedConv(resnet.conv1, resnet.bn1), resnet.maxpool, resnet.relu)
        self.channels: int = len(conv.weight)  # of f_img
        self.map_channels = [self.channels // 4, self.channels // 2, self.channels]
        self.stride = STRIDE  # of the last feature map, which the RPN and the box head read
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(IMAGENET_STD).view(3, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> list[Tensor]:
        """RGB images (B, 3, H, W) from 0 to 255 -> f1, f2 and f_img, at strides 4, 8 and 16."""
        x = ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        x = self.stem(x)
        maps = []
        for layer in self.layers:
            x = layer(x)
            maps.append(x)
        return maps


def initialize_layer(layer: nn.Conv2d | nn.Linear, std: float) -> None:
    """Draw the weights from N(0, std^2) and zero the bias."""
    assert layer.bias is not None
    nn.init.normal_(layer.weight, std=std)
    nn.init.zeros_(layer.bias)


# ------------------------------------------------------------------------------------ proposals


class RPN(nn.Module):
    """The region proposal network: an objectness logit and four deltas for every anchor."""

    cell_anchors: Tensor  # the anchors of one cell of the feature map, centred on the origin

    def __init__(self, channels: int, anchor_sizes: Sequence[float], stride: int = STRIDE) -> None:
        super().__init__()
        self.stride = stride
        shapes = [
            (size / aspect_ratio**0.5, size * aspect_ratio**0.5)
            for size in anchor_sizes
            for aspect_ratio in (0.5, 1, 2)
        ]
        half_sizes = torch.tensor(shapes) / 2
        cell_anchors = torch.cat([-half_sizes, half_sizes], 1)
        self.register_buffer("cell_anchors", cell_anchors, persistent=False)
        self.matcher = Matcher()
        self.conv = nn.Conv2d(channels, channels, 3, padding=1)
        self.predictor = nn.Linear(channels, len(shapes) * 5)
        for layer in (self.conv, self.predictor):
            initialize_layer(layer, std=0.01)

    def generate_anchors(self, features: Tensor) -> Tensor:
        """Return the anchors (A, 4) of `features` (B, C, H, W), by row, column and shape."""
        rows = torch.arange(features.shape[2], device=features.device) * self.stride
        columns = torch.arange(features.shape[3], device=features.device) * self.stride
        x, y = torch.meshgrid(columns, rows, indexing="xy")
        return (torch.stack([x, y, x, y], -1)[:, :, None] + self.cell_anchors).flatten(0, 2)

    def predict(self, features: Tensor) -> Tensor:
        """Return every anchor's logit and deltas: (B, C, H, W) -> (B, A, 5)."""
        hidden = self.conv(features).relu_().permute(0, 2, 3, 1)
        return self.predictor(hidden).float().view(len(features), -1, 5)

    def predict_at_anchors(self, features: Tensor, indices: Tensor) -> Tensor:
        """Return `gather_rows(self.predict(features), indices)`: (B, N, 5) for `indices` (B, N).

        Only 256 anchors per image have a loss, but the backward pass of `predict` would convolve
        the whole feature map. This gathers the 3 x 3 patch around each of those anchors and applies
        the convolution to it as a linear layer, so both passes cost O(N) and not O(H W).
        """
        B, C, H, W = features.shape
        anchors_per_cell = len(self.cell_anchors)
        cell_indices, shape_indices = indices // anchors_per_cell, indices % anchors_per_cell
        padded = F.pad(features.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1)).reshape(-1, C)
        flat_indices = torch.arange(len(padded), device=indices.device).view(B, H + 2, W + 2)
        windows = flat_indices.unfold(1, 3, 1).unfold(2, 3, 1).reshape(B, H * W, 9)
        patches = F.embedding(gather_rows(windows, cell_indices), padded).flatten(2)  # (B, N, 9 C)
        kernel = self.conv.weight.permute(0, 2, 3, 1).flatten(1)
        outputs = self.predictor(F.linear(patches, kernel, self.conv.bias).relu_())
        return gather_by_class(outputs.float().unflatten(2, (-1, 5)), shape_indices)

    @torch.no_grad()
    def propose(
        self, features: Tensor, image_sizes: Tensor, pre_nms_top_n: int, post_nms_top_n: int
    ) -> tuple[Tensor, Tensor]:
        """Return proposals (B, post_nms_top_n, 4) by descending objectness, and `valid_mask`."""
        outputs = self.predict(features)
        boxes = decode_boxes(outputs[..., 1:], self.generate_anchors(features), RPN_BOX_WEIGHTS)
        boxes, valid_mask = clip_boxes(boxes, image_sizes)
        logits = outputs[..., 0].where(valid_mask, -math.inf)
        logits, order = logits.topk(min(pre_nms_top_n, logits.shape[1]))
        boxes = gather_rows(boxes, order)
        kept = nms(boxes, logits, 0.7, post_nms_top_n)
        return gather_rows(boxes, kept), kept != PADDING

    def losses(self, features: Tensor, gt: BatchObjects) -> tuple[SampledBoxes, Tensor, Tensor]:
        """Sample 256 anchors per image. Returns them, and their L_cls and L_reg, both (B, 256)."""
        anchors = self.generate_anchors(features)
        iou, matched_indices, low_quality_matches = self.matcher(anchors, gt)
        indices, positive_mask, valid_mask = subsample_labels(
            positive_mask=(iou >= 0.7) | low_quality_matches,
            negative_mask=(iou < 0.3) & ~low_quality_matches,
            sample_count=256,
            max_positives=128,
        )
        anchors = anchors[indices]
        matched_boxes = gather_rows(gt.boxes, gather_rows(matched_indices, indices))
        target_deltas = encode_boxes(matched_boxes, anchors, RPN_BOX_WEIGHTS)
        outputs = self.predict_at_anchors(features, indices)
        logits, deltas = outputs[..., 0], outputs[..., 1:]
        bce = F.binary_cross_entropy_with_logits(logits, positive_mask.float(), reduction="none")
        l1 = (deltas - target_deltas).abs().sum(-1).where(positive_mask, 0)
        return SampledBoxes(anchors, positive_mask, valid_mask), bce, l1


# ------------------------------------------------------------------------------------- box head


def compute_bilinear_taps(start: Tensor, end: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Return the cell indices and weights (B, R, 7, 4) of each RoIAlign bin along one axis.

    `start` and `end` (B, R) are the RoIs' edges, in cells, on an axis of `length` cells. A bin
    averages two sampling points, and each point interpolates between two cells.
    """
    fractions = (torch.arange(2 * POOLED_SIZE, device=start.device) + 0.5) / (2 * POOLED_SIZE)
    points = (start[..., None] + (end - start)[..., None] * fractions) - 0.5
    in_bounds = (points >= -1) & (points <= length)
    points = points.nan_to_num().clamp(0, length - 1)
    floor = points.floor()
    indices = torch.stack([floor, (floor + 1).clamp(max=length - 1)], -1).long()
    weights = torch.stack([1 - (points - floor), points - floor], -1) * in_bounds[..., None] / 2
    return indices.view(*start.shape, POOLED_SIZE, 4), weights.view(*start.shape, POOLED_SIZE, 4)


def roi_align(features: Tensor, rois: Tensor, stride: int = STRIDE) -> Tensor:
    """Pool `features` (B, C, H, W) over `rois` (B, R, 4) into (B, R, 7, 7, C).

    Equals torchvision's `roi_align` with `sampling_ratio=2, aligned=True`, in which each bin is a
    weighted sum of 16 cells.
    """
    B, C, H, W = features.shape
    x1, y1, x2, y2 = (rois / stride).unbind(-1)
    x, x_weights = compute_bilinear_taps(x1, x2, W)
    y, y_weights = compute_bilinear_taps(y1, y2, H)
    y = y + H * torch.arange(B, device=y.device).view(B, 1, 1, 1)  # stack the images vertically
    indices = y[:, :, :, None, :, None] * W + x[:, :, None, :, None, :]
    weights = y_weights[:, :, :, None, :, None] * x_weights[:, :, None, :, None, :]
    cells = features.permute(0, 2, 3, 1).reshape(B * H * W, C)
    bins = SparseProduct.apply(cells, indices.view(-1, 16), weights.view(-1, 16).to(cells.dtype))
    return bins.view(B, -1, POOLED_SIZE, POOLED_SIZE, C)


class SparseProduct(torch.autograd.Function):
    """S @ dense, where row n of the sparse matrix S has `weights[n]` in `columns[n]`.

    It equals `(dense[columns] * weights[..., None]).sum(1)`, without that (N, 16, C) intermediate.
    The forward pass is `embedding_bag`, whose own backward pass accumulates in bfloat16 and loses
    small terms. The backward pass here is S.T @ grad: another `embedding_bag`, which accumulates in
    float32 and is deterministic.
    """

    @staticmethod
    def forward(ctx: Any, dense: Tensor, columns: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(columns, weights)
        ctx.column_count = len(dense)
        return F.embedding_bag(columns, dense, mode="sum", per_sample_weights=weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        columns, weights = ctx.saved_tensors
        # Sorting the entries of S by column gives S.T in compressed sparse row format.
        sorted_columns, order = columns.flatten().sort(stable=True)
        all_columns = torch.arange(ctx.column_count, device=grad.device)
        offsets = torch.searchsorted(sorted_columns, all_columns)
        rows, weights = order // columns.shape[1], weights.flatten()[order]
        dense_grad = F.embedding_bag(rows, grad, offsets, mode="sum", per_sample_weights=weights)
        return dense_grad, None, None


class BoxHead(nn.Module):
    """Two fully connected layers, then K + 1 class logits (background last) and K boxes' deltas."""

    def __init__(self, channels: int, width: int, num_classes: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(POOLED_SIZE * POOLED_SIZE * channels, width)
        self.fc2 = nn.Linear(width, width)
        self.classifier = nn.Linear(width, num_classes + 1)
        self.regressor = nn.Linear(width, num_classes * 4)
        for layer in (self.fc1, self.fc2):
            initialize_layer(layer, std=layer.in_features**-0.5)
        initialize_layer(self.classifier, std=0.01)
        initialize_layer(self.regressor, std=0.001)

    def forward(self, pooled: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(B, R, 7, 7, C) -> features (B, R, width), logits (B, R, K + 1), deltas (B, R, K, 4)."""
        box_features = self.fc2(self.fc1(pooled.flatten(2)).relu()).relu()
        deltas = self.regressor(box_features).float().unflatten(2, (-1, 4))
        return box_features, self.classifier(box_features).float(), deltas


# ------------------------------------------------------------------------------------- detector


class Pass(NamedTuple):
    """The outputs of a training pass. Losses are unreduced, so each domain gets its own mean."""

    maps: list[Tensor]  # f1, f2, f_img
    anchors: SampledBoxes
    rois: SampledBoxes
    box_features: Tensor  # (B, R, width) the box head's last hidden layer
    logits: Tensor  # (B, R, K + 1)
    delta_errors: Tensor  # (B, R, 4) predicted minus target deltas
    rpn_cls: Tensor  # (B, 256) the losses of each sampled anchor
    rpn_reg: Tensor
    roi_cls: Tensor  # (B, R) the losses of each RoI
    roi_reg: Tensor

    def losses(self, images: slice = slice(None)) -> dict[str, Tensor]:
        """Return L_cls and L_reg of both stages, averaged over the slice `images` of the batch."""
        anchor_mask, roi_mask = self.anchors.valid_mask[images], self.rois.valid_mask[images]
        return {
            "rpn_cls": masked_mean(self.rpn_cls[images], anchor_mask),
            "rpn_reg": masked_mean(self.rpn_reg[images], anchor_mask),
            "roi_cls": masked_mean(self.roi_cls[images], roi_mask),
            "roi_reg": masked_mean(self.roi_reg[images], roi_mask),
        }


class BatchDetections(NamedTuple):
    """The detections of a batch of images, by descending score, then padding."""

    boxes: Tensor  # (B, N, 4)
    labels: Tensor  # (B, N) class index, or PADDING
    scores: Tensor  # (B, N)
    box_features: Tensor  # (B, N, width) the box head's last hidden layer


class FasterRCNN(nn.Module):
    """The detector.

    `anchor_sizes` are in pixels. `proposals` and `test_proposals` are (pre_nms_top_n,
    post_nms_top_n) in training and in detection. `rois` is the number sampled per image.
    """

    def __init__(
        self,
        num_classes: int,
        backbone: Backbone,
        anchor_sizes: Sequence[float] = (32, 64, 128, 256, 512),
        proposals: Sequence[int] = (12000, 2000),
        test_proposals: Sequence[int] = (6000, 1000),
        rois: int = 512,
        head_width: int = 1024,
    ) -> None:
        super().__init__()
        self.num_classes, self.rois_per_image = num_classes, rois
        self.proposals, self.test_proposals = proposals, test_proposals
        self.backbone = backbone
        self.rpn = RPN(backbone.map_channels[-1], anchor_sizes, backbone.stride)
        self.matcher = Matcher()
        self.head = BoxHead(backbone.map_channels[-1], head_width, num_classes)

    def forward(self, images: Tensor, gt: BatchObjects) -> Pass:
        """Run a training pass over `images` (B, 3, H, W) with the ground truth `gt`."""
        gt = gt.trim_padding()
        maps = self.backbone(images)
        features = maps[-1]
        proposals, valid_mask = self.rpn.propose(features, get_image_sizes(images), *self.proposals)
        rois, matched_gt = self.sample_rois(proposals, valid_mask, gt)
        pooled = roi_align(features, rois.boxes, self.backbone.stride)
        box_features, logits, deltas = self.head(pooled)

        labels = matched_gt.labels.where(rois.positive_mask, self.num_classes)
        target_deltas = encode_boxes(matched_gt.boxes, rois.boxes, HEAD_BOX_WEIGHTS)
        errors = gather_by_class(deltas, matched_gt.labels.clamp(min=0)) - target_deltas
        anchors, rpn_cls, rpn_reg = self.rpn.losses(features, gt)
        roi_cls = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
        roi_reg = errors.abs().sum(-1).where(rois.positive_mask, 0)
        return Pass(
            maps, anchors, rois, box_features, logits, errors, rpn_cls, rpn_reg, roi_cls, roi_reg
        )

    def sample_rois(
        self, proposals: Tensor, valid_mask: Tensor, gt: BatchObjects
    ) -> tuple[SampledBoxes, BatchObjects]:
        """Sample RoIs from `proposals` (B, N, 4). Returns them and their matched ground truth."""
        iou, matched_indices, _ = self.matcher(proposals, gt)
        # The ground-truth boxes are candidates too, and each matches itself.
        gt_indices = torch.arange(gt.labels.shape[1], device=iou.device).expand_as(gt.labels)
        boxes = torch.cat([proposals, gt.boxes], 1)
        valid_mask = torch.cat([valid_mask, gt.labels != PADDING], 1)
        iou = torch.cat([iou, torch.ones_like(gt_indices)], 1)
        matched_indices = torch.cat([matched_indices, gt_indices], 1)

        indices, positive_mask, valid_mask = subsample_labels(
            positive_mask=valid_mask & (iou >= 0.5),
            negative_mask=valid_mask & (iou < 0.5),
            sample_count=self.rois_per_image,
            max_positives=self.rois_per_image // 4,
        )
        matched_indices = gather_rows(matched_indices, indices)
        matched_gt = BatchObjects(
            gather_rows(gt.boxes, matched_indices), gather_rows(gt.labels, matched_indices)
        )
        return SampledBoxes(gather_rows(boxes, indices), positive_mask, valid_mask), matched_gt

    @torch.no_grad()
    def detect(
        self,
        images: Tensor,
        threshold: float = MIN_DETECTION_SCORE,
        image_sizes: Tensor | None = None,
        proposal_multiplier: int = 1,
    ) -> BatchDetections:
        """Detect the objects in `images` (B, 3, H, W) that score above `threshold`.

        `image_sizes` (B, 2) is each image's width and height without padding.
        `proposal_multiplier` scales the limits on proposals and detections, for dense images.
        """
        if image_sizes is None:
            image_sizes = get_image_sizes(images)
        top_n = [proposal_multiplier * count for count in self.test_proposals]
        max_detections = proposal_multiplier * MAX_DETECTIONS_PER_IMAGE
        features = self.backbone(images)[-1]
        rois, valid_mask = self.rpn.propose(features, image_sizes, *top_n)
        box_features, probabilities, boxes = self.classify(features, rois)
        scores = probabilities.where(valid_mask[..., None], 0)
        return postprocess_detections(
            boxes, scores, box_features, image_sizes, threshold, max_detections
        )

    def classify(self, features: Tensor, rois: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the RoIs' features (B, R, width), probabilities (B, R, K), boxes (B, R, K, 4)."""
        box_features, logits, deltas = self.head(roi_align(features, rois, self.backbone.stride))
        probabilities = logits.softmax(-1)[..., :-1]
        boxes = decode_boxes(deltas, rois[:, :, None], HEAD_BOX_WEIGHTS)
        return box_features, probabilities, boxes


def postprocess_detections(
    boxes: Tensor,
    scores: Tensor,
    box_features: Tensor,
    image_sizes: Tensor,
    threshold: float,
    max_detections: int,
) -> BatchDetections:
    """Clip `boxes` (B, R, K, 4), threshold `scores` (B, R, K), and apply NMS within each class."""
    _, R, K = scores.shape
    scores = scores.flatten(1)  # (B, R K): every RoI is a candidate for every class
    boxes, valid_mask = clip_boxes(boxes.flatten(1, 2), image_sizes)
    candidate_scores = scores.where(valid_mask & (scores > threshold), -math.inf)
    sorted_scores, order = candidate_scores.sort(descending=True)
    # With these offsets, boxes of different classes never overlap.
    class_offsets = (order % K)[..., None] * image_sizes.max()
    # An RoI's probabilities sum to 1, which limits how many can exceed the threshold.
    classes_per_roi = max(1, min(K, math.ceil(1 / threshold) - 1))
    top_n = min(max_detections, R * classes_per_roi)
    kept = nms(gather_rows(boxes, order) + class_offsets, sorted_scores, 0.5, top_n)
    indices, valid_mask = gather_rows(order, kept), kept != PADDING
    return BatchDetections(
        boxes=gather_rows(boxes, indices).where(valid_mask[..., None], 0),
        labels=(indices % K).where(valid_mask, PADDING),
        scores=gather_rows(scores, indices).where(valid_mask, 0),
        box_features=gather_rows(box_features, indices // K),
    )
