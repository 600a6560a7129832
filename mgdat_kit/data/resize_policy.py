"""The resize factor from image pixels to model pixels, for training, evaluation and detection.

The factor determines the size of objects in the model's input. The first rule that applies sets it:

1. A built-in dataset: each image's short side becomes --size.
2. A scale flag.
3. The ratio of the image's GSD to the model's, if both are known.
4. An image of about the training images' size is resized as they were. A much larger image (a
   scene) or a much smaller one (a chip) gets the training images' factor. A source of scenes or
   chips gets the factor that matches its objects to the anchor sizes.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from faster_rcnn import box_area
from mgdat_kit.data.dataset import Dataset
from mgdat_kit.data.identity import compute_image_identities, contains_image
from mgdat_kit.images import Size, compute_short_side_factor
from mgdat_kit.structures import Sample
from mgdat_kit.utils.errors import InputError
from mgdat_kit.utils.logging import logger

MIN_SCALE, MAX_SCALE = 0.01, 16  # the range of a resize factor
TRANSITION_RATIO = math.sqrt(2)  # a scene or chip is this far outside the typical sizes
MAX_GSD_RATIO = 2  # between the inputs of a model without a GSD, before a warning


class ResizeParams(NamedTuple):
    """How one image is resized."""

    factor: float
    reason: str
    resize_short_side: bool = False  # True if `factor` gives a fixed short side: no tiling needed


@dataclass(frozen=True)
class ResizePolicy:
    """How the images of one dataset are resized. Checkpoints store these fields."""

    name: str  # of the dataset
    reason: str
    factor: float  # of an image of the median size
    short_side: int  # in model pixels, of images of typical size; 0 if they all get `factor`
    typical_side: float  # the square root of the area of the median size, in image pixels
    largest_sides: Sequence[float]  # the maximum short and long side of an image of typical size
    gsd: float = 0  # of a model pixel, in m/px; 0 if unknown
    forced: bool = False  # True under rules 1 and 2
    images: Collection[str] = ()  # the identities of the dataset's images
    default_gsd: float = 0  # of the dataset's images that state none, in m/px; 0 if unknown

    @cached_property
    def image_identities(self) -> frozenset[str]:
        return frozenset(self.images)

    def compute_size_ratio(self, size: Size) -> float:
        """Return the ratio by which `size` is outside the typical sizes; at most 1 inside them."""
        short_side, long_side = sorted(size)
        return max(
            short_side / self.largest_sides[0],
            long_side / self.largest_sides[1],
            self.typical_side / 2 / math.sqrt(short_side * long_side),
        )

    def resize_as_typical(self, size: Size) -> ResizeParams:
        """Resize an image of `size` as this dataset's images of typical size are resized."""
        if not self.short_side:
            return ResizeParams(self.factor, f"the resize factor of {self.name}")
        return resize_by_short_side(size, self.short_side, f"as for {self.name}")

    def resize_own_image(self, size: Size, gsd: float) -> ResizeParams:
        """Resize one of this dataset's images, of `size` pixels and `gsd` m/px (0 if unknown)."""
        if self.forced:
            return self.resize_as_typical(size)
        return resize_by_gsd(gsd or self.default_gsd, self.gsd) or resize_by_size(
            size, [self], self
        )


def get_model_gsd(policies: Iterable[ResizePolicy]) -> float:
    """Return the GSD of a model pixel in m/px, or 0 if none of the model's `policies` has one."""
    return next((policy.gsd for policy in policies if policy.gsd), 0)


def compute_resize_params(
    policies: Sequence[ResizePolicy], path: Path | None, size: Size, gsd: float
) -> ResizeParams:
    """Return how a model resizes the image at `path`, of `size` pixels and `gsd` m/px.

    `policies` are the model's: the target's, then each source's. `path` is None for an image in
    memory, and `gsd` is 0 if unknown.
    """
    for policy in policies:
        if path and contains_image(policy.image_identities, path):
            return policy.resize_own_image(size, gsd)
    return resize_by_gsd(gsd, get_model_gsd(policies)) or resize_by_size(
        size, policies, policies[0]
    )


class GsdMonitor:
    """Warns if a model without a GSD gets inputs whose GSDs it should take into account."""

    def __init__(self, policies: Sequence[ResizePolicy], default_gsd: float = 0) -> None:
        """`policies` are the model's, and `default_gsd` is the value of --gsd, or 0."""
        self.is_active = not get_model_gsd(policies)
        self.min_gsd, self.max_gsd = math.inf, 0.0
        if self.is_active and default_gsd:
            logger.warning(
                "--gsd has no effect, because the model has no GSD. "
                "Use --scale, or train with --source-gsd"
            )

    def observe(self, gsd: float) -> None:
        """Record one input's GSD in m/px, which is 0 if unknown."""
        if not (self.is_active and gsd):
            return
        self.min_gsd, self.max_gsd = min(self.min_gsd, gsd), max(self.max_gsd, gsd)
        if self.max_gsd > MAX_GSD_RATIO * self.min_gsd:
            self.is_active = False
            logger.warning(
                f"the inputs have GSDs of {self.min_gsd:.3g} and {self.max_gsd:.3g} m/px, but the "
                "model has no GSD to resize them to. Train with --source-gsd, or process each GSD "
                "separately with --scale"
            )


# ---------------------------------------------------------------------------------------- rules


def clip_factor(factor: float) -> float:
    return min(MAX_SCALE, max(MIN_SCALE, factor))


def resize_by_short_side(size: Size, short_side: int, reason: str) -> ResizeParams:
    factor = compute_short_side_factor(size, short_side)
    return ResizeParams(factor, f"a short side of {short_side} px, {reason}", True)


def resize_by_gsd(gsd: float, model_gsd: float) -> ResizeParams | None:
    """Apply rule 3, or return None if either GSD is 0 (unknown)."""
    if not (gsd and model_gsd):
        return None
    reason = f"the GSD is {gsd:.3g} m/px, and the model's is {model_gsd:.3g} m/px"
    return ResizeParams(clip_factor(gsd / model_gsd), reason)


def interpolate_params(
    typical: ResizeParams, atypical: ResizeParams, size_ratio: float
) -> ResizeParams:
    """Return `typical` up to a `size_ratio` of 1, and `atypical` from TRANSITION_RATIO.

    In between, the factor is interpolated geometrically, so that it is continuous in image size.
    """
    if size_ratio <= 1:
        return typical
    if size_ratio >= TRANSITION_RATIO or typical.factor == atypical.factor:
        return atypical
    weight = math.log(size_ratio, TRANSITION_RATIO)
    factor = typical.factor ** (1 - weight) * atypical.factor**weight
    return ResizeParams(factor, "interpolated for a size slightly outside the typical range")


def resize_by_size(
    size: Size, policies: Sequence[ResizePolicy], default_policy: ResizePolicy
) -> ResizeParams:
    """Apply rule 4: use the first of `policies` for which `size` is typical.

    A scene or a chip gets the factor of `default_policy`.
    """
    kind = "scene" if math.prod(size) > default_policy.typical_side**2 else "chip"
    reason = f"a {kind} gets the resize factor of {default_policy.name}"
    params = ResizeParams(default_policy.factor, reason)
    for policy in reversed(policies):
        size_ratio = policy.compute_size_ratio(size)
        params = interpolate_params(policy.resize_as_typical(size), params, size_ratio)
    return params


def resize_by_labels(
    size: Size, short_side: int, object_side: float, min_anchor_size: float, max_zoom: float
) -> ResizeParams:
    """Apply rule 4 to a labelled dataset with the median `size` and `object_side`, in pixels.

    Training magnifies images by up to `max_zoom`, which reduces the factor that small objects need.
    """
    min_side, max_side = 2 * min_anchor_size / math.sqrt(max_zoom), 6 * min_anchor_size
    factor = min(max(object_side, min_side), max_side) / object_side if object_side else 1
    kind = "scenes" if min(size) > short_side else "chips"
    return interpolate_params(
        typical=resize_by_short_side(size, short_side, "set by --size"),
        atypical=ResizeParams(factor, f"{kind}, resized to match the objects to the anchors"),
        size_ratio=max(min(size) / short_side, short_side / min(size)) / 2,
    )


# ---------------------------------------------------------------------- the policy of a dataset


def get_measurable_samples(dataset: Dataset) -> list[Sample]:
    """Return the readable training samples, from which the dataset's policy is computed."""
    samples = dataset.get_available_samples("train") or dataset.get_available_samples("all")
    if readable_samples := [sample for sample in samples if all(sample.size)]:
        return readable_samples
    raise InputError(f"none of {dataset.name}'s images can be read")


def compute_median_gsd(samples: Sequence[Sample], default_gsd: float) -> float:
    """Return the median of the known GSDs in m/px, or 0 if there is none."""
    gsds = [gsd for sample in samples if (gsd := sample.gsd or default_gsd)]
    return float(np.median(gsds)) if gsds else 0


def compute_median_object_side(samples: Sequence[Sample]) -> float:
    """Return the square root of the median box area in image pixels, or 0 without boxes."""
    areas = np.concatenate([box_area(sample.boxes) for sample in samples])
    return math.sqrt(np.median(areas)) if len(areas) else 0


def build_resize_policy(
    dataset: Dataset,
    short_side: int,
    min_anchor_size: float,
    *,
    max_zoom: float = 1,
    scale: float = 0,
    default_gsd: float = 0,
    model_gsd: float = 0,
    source_policies: Sequence[ResizePolicy] = (),
) -> ResizePolicy:
    """Apply the rules to the median image of `dataset`.

    Args:
        short_side: --size, in model pixels.
        min_anchor_size: in model pixels.
        max_zoom: the largest magnification of the training augmentation.
        scale: the factor from the dataset's scale flag, or 0.
        default_gsd: the m/px from the dataset's GSD flag, or 0.
        model_gsd: the m/px of a model pixel. If it is 0, this dataset determines it.
        source_policies: given for a target dataset, whose labels are then not used.
    """
    samples = get_measurable_samples(dataset)
    sizes = np.sort([sample.size for sample in samples])  # (N, 2): short side, long side
    median_sides = np.median(sizes, axis=0)
    size: Size = tuple(median_sides.tolist())
    gsd = compute_median_gsd(samples, default_gsd)

    if dataset.is_builtin:
        if scale:
            raise InputError(f"{dataset.name} is a built-in dataset: --size sets its scale")
        params = resize_by_short_side(size, short_side, "set by --size for a built-in dataset")
    elif scale:
        params = ResizeParams(scale, "set by the scale flag")
    elif gsd_params := resize_by_gsd(gsd, model_gsd):
        params = gsd_params
    elif source_policies:  # A later source is more likely to be the target's own imagery.
        params = resize_by_size(size, source_policies[::-1], source_policies[0])
    else:
        object_side = compute_median_object_side(samples)
        params = resize_by_labels(size, short_side, object_side, min_anchor_size, max_zoom)

    factor = clip_factor(params.factor)
    largest_sides = (1.1 * sizes.max(axis=0)).clip(1.5 * median_sides, 2.2 * median_sides)
    return ResizePolicy(
        dataset.name,
        params.reason,
        factor,
        short_side if params.resize_short_side else 0,
        typical_side=math.sqrt(math.prod(size)),
        largest_sides=largest_sides.tolist(),
        gsd=model_gsd or gsd / factor,
        forced=dataset.is_builtin or bool(scale),
        images=compute_image_identities(sample.image for sample in dataset.samples if sample.image),
        default_gsd=default_gsd,
    )


def format_resize_policy(policy: ResizePolicy, dataset: Dataset, role: str) -> str:
    """Describe the `policy` of `dataset`, whose `role` is "source" or "target", on one line."""
    text = f"{role} {dataset.name}: resize factor {policy.factor:.3g} ({policy.reason})"
    if object_side := compute_median_object_side(get_measurable_samples(dataset)):
        text += f"; median object size {object_side * policy.factor:.0f} px after resizing"
    return text if policy.forced else f"{text}. Override with --{role}-scale"
