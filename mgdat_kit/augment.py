"""Weak and strong augmentation.

The weak view is geometric (resize, crop, flip) and is computed while the image is loaded. The
strong view adds photometric changes only, on the device, so both views share their boxes.
Image batches are (B, 3, H, W) RGB from 0 to 255.
"""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from faster_rcnn import Array, box_area
from mgdat_kit.images import ImageReader

PADDING_COLOR = (124, 116, 104)  # ImageNet's mean, which the backbone normalizes to zero
MIN_VISIBLE_FRACTION = 0.4  # a cropped box is kept if this fraction of its area remains
# For each erased rectangle: probability, range of area fraction and range of aspect ratio
RANDOM_ERASING_PARAMS = (
    (0.7, (0.05, 0.2), (0.3, 3.3)),
    (0.5, (0.02, 0.2), (0.1, 6)),
    (0.3, (0.02, 0.2), (0.05, 8)),
)


def crop_boxes(boxes: Array, upper_bounds: Any) -> tuple[Array, Array]:
    """Clip `boxes` (..., 4) to the range from 0 to `upper_bounds`, a scalar or one per coordinate.

    Returns the clipped boxes and a mask of those that keep MIN_VISIBLE_FRACTION of their area.
    """
    clipped = boxes.clip(min=0).clip(max=upper_bounds)
    return clipped, box_area(clipped) >= MIN_VISIBLE_FRACTION * box_area(boxes)


def weak_view(
    image: ImageReader,
    boxes: np.ndarray,
    factor: float,
    crop: int,
    rng: np.random.Generator,
    focus_box: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Resize by `factor`, take a random square of `crop` pixels, and flip with probability 0.5.

    `boxes` (N, 4) and `focus_box` (4,) are in the image's pixels. If `focus_box` is given, the
    square contains its center. Returns the pixels (crop, crop, 3), the boxes (N, 4) in those
    pixels, and a mask (N,) of the boxes that remain visible.
    """
    original_size = np.array(image.size)
    factors = factor * image.axis_scales  # (x, y); equal unless the pixels are not square
    resized_size = np.round(original_size * factors).astype(int).clip(1)
    width, height = np.minimum(resized_size, crop).tolist()
    max_offset = resized_size - (width, height)
    offset = rng.integers(max_offset + 1)
    if focus_box is not None:
        center = (focus_box[:2] + focus_box[2:]) / 2 * factors
        offset = (center - rng.uniform(0.1, 0.9, 2) * crop).astype(int).clip(0, max_offset)
    left, top = offset.tolist()

    # Only the window is read and resized, never the whole image.
    window = np.array([left, top, left + width, top + height])
    region = window * np.tile(original_size, 2) / np.tile(resized_size, 2)
    view = Image.new("RGB", (crop, crop), PADDING_COLOR)
    view.paste(image.read(tuple(region.tolist()), (width, height)))
    boxes = boxes * np.tile(resized_size / original_size, 2) - (left, top, left, top)
    boxes, visible_mask = crop_boxes(boxes, (width, height, width, height))

    if rng.random() < 0.5:
        view = view.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        x1, y1, x2, y2 = boxes.T
        boxes = np.stack([crop - x2, y1, crop - x1, y2], 1)
    return np.asarray(view), boxes.astype(np.float32), visible_mask


def rotate_90(pixels: np.ndarray, boxes: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Rotate square `pixels` (S, S, 3) and `boxes` (N, 4) counterclockwise by `count` x 90°."""
    for _ in range(count):
        x1, y1, x2, y2 = boxes.T
        boxes = np.stack([y1, len(pixels) - x2, y2, len(pixels) - x1], 1)
    if count:  # Pillow is several times faster at this than NumPy.
        pixels = np.asarray(Image.fromarray(pixels).rotate(90 * count))
    return pixels, boxes


def strong_view(
    images: Tensor, random_erasing: bool = True, sensor_augmentation: bool = False
) -> Tensor:
    """Apply color jitter, grayscale, blur and random erasing, sampled separately for each image.

    Returns float32 images of the same shape.
    """
    with torch.autocast(images.device.type, enabled=False):
        images = apply_color_jitter(images.float())
        if sensor_augmentation:
            images = apply_sensor_augmentation(images)
        else:
            images = apply_gaussian_blur(images)
        return apply_random_erasing(images) if random_erasing else images


def keep_weak_views(weak: Tensor, strong: Tensor, probability: float) -> Tensor:
    """Return `strong`, with each image replaced by its `weak` view with that `probability`."""
    if not probability:
        return strong
    return torch.where(sample_bernoulli(weak, 1 - probability)[:, None], strong, weak)


def sample_uniform(images: Tensor, low: float, high: float) -> Tensor:
    """Sample one number per image, as (B, 1, 1)."""
    return torch.empty(len(images), 1, 1, device=images.device).uniform_(low, high)


def sample_bernoulli(images: Tensor, probability: float) -> Tensor:
    """Sample one boolean per image, as (B, 1, 1)."""
    return sample_uniform(images, 0, 1) < probability


def apply_color_jitter(images: Tensor) -> Tensor:
    """Apply jitter with probability 0.8, then grayscale with 0.2, as one affine map of RGB."""
    identity = torch.eye(3, device=images.device)
    to_gray = (0.299 * identity[0] + 0.587 * identity[1] + 0.114 * identity[2]).expand(3, 3)
    is_jittered = sample_bernoulli(images, 0.8)
    brightness = 1 + is_jittered * sample_uniform(images, -0.4, 0.4)
    contrast = 1 + is_jittered * sample_uniform(images, -0.4, 0.4)
    saturation = 1 + is_jittered * sample_uniform(images, -0.4, 0.4)
    angle = 2 * math.pi * is_jittered * sample_uniform(images, -0.1, 0.1)

    # Hue is a rotation about the gray axis, by Rodrigues' formula.
    cross_product = (identity.roll(1, 0) - identity.roll(-1, 0)) / math.sqrt(3)
    hue = angle.cos() * identity + angle.sin() * cross_product + (1 - angle.cos()) / 3
    matrix = hue @ (saturation * identity + (1 - saturation) * to_gray)
    matrix = torch.where(sample_bernoulli(images, 0.2), to_gray @ matrix, matrix)

    pixels = images.flatten(2)  # (B, 3, H W)
    mean_gray = to_gray @ pixels.mean(2, keepdim=True)
    bias = brightness * (1 - contrast) * mean_gray
    pixels = torch.baddbmm(bias, brightness * contrast * matrix, pixels)
    return pixels.clamp_(0, 255).view(images.shape)


def apply_gaussian_blur(images: Tensor, radius: int = 6) -> Tensor:
    """Blur with probability 0.5, with sigma from 0.1 to 2 pixels."""
    B, C, H, W = images.shape
    sigma = sample_uniform(images, 0.1, 2).where(sample_bernoulli(images, 0.5), 0.01)
    exponent = -((torch.arange(-radius, radius + 1, device=images.device) / sigma) ** 2) / 2
    kernel = exponent.clamp(min=-30).softmax(-1).repeat_interleave(C, 0)  # denormals are slow
    planes = F.pad(images.reshape(1, B * C, H, W), [radius] * 4, mode="replicate")
    planes = F.conv2d(planes, kernel[:, :, None, :], groups=B * C)
    return F.conv2d(planes, kernel[:, :, :, None], groups=B * C).reshape(B, C, H, W)


def apply_sensor_augmentation(images: Tensor) -> Tensor:
    """Apply gamma with probability 0.5, simulated SAR with 0.2, blur, and noise with 0.3."""
    gamma = (sample_bernoulli(images, 0.5) * sample_uniform(images, -0.6, 0.8)).exp()
    images = 255 * (images / 255) ** gamma[:, None]
    is_sar = sample_bernoulli(images, 0.2)
    images = torch.where(is_sar[:, None], simulate_sar(images)[:, None], images)
    images = apply_gaussian_blur(images)
    noise_std = sample_bernoulli(images, 0.3) * sample_uniform(images, 0, 15)
    noise = noise_std * torch.randn_like(images[:, 0])
    return (images + noise[:, None]).clamp(0, 255)


def simulate_sar(images: Tensor) -> Tensor:
    """Imitate synthetic aperture radar, as (B, H, W).

    Pixels that differ from the image's mean become bright on a dark background, with speckle.
    """
    gray = images.mean(1)
    B, H, W = gray.shape
    contrast = (gray - gray.mean((1, 2), keepdim=True)).abs()
    contrast = contrast / (contrast.square().mean((1, 2), keepdim=True).sqrt() + 2)
    backscatter = contrast ** sample_uniform(images, 1, 2) * sample_uniform(images, 20, 60)
    backscatter = backscatter + sample_uniform(images, 0, 50)
    noise = torch.randn(B, 1, H // 2, W // 2, device=images.device)
    noise = F.interpolate(noise, (H, W), mode="bilinear")[:, 0]
    speckle = (noise * sample_uniform(images, 0.1, 0.9)).exp()
    return (backscatter * speckle).clamp(0, 255)


def apply_random_erasing(images: Tensor) -> Tensor:
    """Fill up to three rectangles of each image with uniform noise."""
    _, C, H, W = images.shape

    def sample_interval_mask(axis_length: int, interval_length: Tensor) -> Tensor:
        start = sample_uniform(images, 0, 1) * (axis_length - interval_length)
        position = torch.arange(axis_length, device=images.device)
        return (position >= start) & (position < start + interval_length)  # (B, 1, axis_length)

    erase_mask = torch.zeros_like(images[:, 0], dtype=torch.bool)
    for probability, area_range, (min_aspect, max_aspect) in RANDOM_ERASING_PARAMS:
        area = H * W * sample_uniform(images, *area_range) * sample_bernoulli(images, probability)
        aspect = sample_uniform(images, math.log(min_aspect), math.log(max_aspect)).exp()
        row_mask = sample_interval_mask(H, (area * aspect).sqrt())
        column_mask = sample_interval_mask(W, (area / aspect).sqrt())
        erase_mask |= row_mask.mT & column_mask
    noise = 255 * torch.rand(C, H, W, device=images.device)
    return torch.where(erase_mask[:, None], noise, images)
