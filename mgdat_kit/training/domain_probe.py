"""A linear probe that measures how well a model's frozen features separate the two domains.

A discriminator accuracy of 0.5 during training means either aligned features or an untrained
discriminator. The probe is fitted from scratch, so its held-out accuracy depends on the features
alone: 1 means linearly separable domains, and 0.5 indistinguishable ones.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from faster_rcnn import FasterRCNN, get_image_sizes, roi_align
from mgdat import domain_accuracy
from mgdat_kit.checkpoint import TrainedModel
from mgdat_kit.data.dataset import Dataset
from mgdat_kit.training.crop_sampling import iterate_crops
from mgdat_kit.utils.formatting import format_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FEATURE_LEVELS = ("f1", "f2", "f_img", "instance")
VECTORS_PER_CROP = 16  # Locations of f1 and f2, and at most this many instances.
BATCH_SIZE = 8
FOLD_COUNT = 4
RIDGE_PENALTY = 0.1  # On standardized features, relative to the mean squared error.


class DomainFeatures(NamedTuple):
    """N feature vectors of one level and one domain."""

    vectors: Tensor  # (N, C)
    folds: Tensor  # (N,) the cross-validation fold of each vector's image


class DomainProbe(NamedTuple):
    """The probe's results by feature level."""

    accuracies: dict[str, float | None]  # None without enough images or instances
    projections: dict[str, dict[str, Tensor]]  # The points (N, 2) of "source" and "target".


@torch.no_grad()
def extract_features(
    model: FasterRCNN, images: Tensor, folds: Tensor, rng: np.random.Generator
) -> dict[str, DomainFeatures]:
    """Return the feature vectors of `images` (B, 3, H, W), which are in `folds` (B,), by level.

    As in the paper's three modules, they are locations of f1 and f2, the whole of f_img, and the
    RoIs on f_img whose foreground probability exceeds 0.5.
    """
    feature_maps = model.backbone(images)
    f1, f2, f_img = feature_maps[:3]
    rois, valid_mask = model.rpn.propose(
        feature_maps[-1], get_image_sizes(images), model.test_proposals[0], VECTORS_PER_CROP
    )
    _, probabilities, _ = model.classify(feature_maps[-1], rois)
    instance_mask = valid_mask & (probabilities.sum(-1) > 0.5)

    def sample_locations(feature_map: Tensor) -> DomainFeatures:
        # Each crop needs its own locations, or the probe could classify by position.
        vectors = [
            crop_vectors[rng.permutation(len(crop_vectors))[:VECTORS_PER_CROP].tolist()]
            for crop_vectors in feature_map.flatten(2).mT
        ]
        return DomainFeatures(torch.cat(vectors), folds.repeat_interleave(len(vectors[0])))

    return {
        "f1": sample_locations(f1),
        "f2": sample_locations(f2),
        "f_img": DomainFeatures(f_img.mean((2, 3)), folds),
        "instance": DomainFeatures(
            roi_align(f_img, rois).mean((2, 3))[instance_mask],
            folds.repeat_interleave(instance_mask.sum(1)),
        ),
    }


def collect_domain_features(
    trained_model: TrainedModel, datasets: Sequence[Dataset], seed: int
) -> dict[str, DomainFeatures]:
    """Extract one domain's features by level, on the CPU. A level without vectors is omitted."""
    rng = np.random.default_rng(seed)
    crops_by_shape = defaultdict(list)
    samples = [sample for dataset in datasets for sample in dataset.get_available_samples("all")]
    for image_number, crop in iterate_crops(trained_model, samples, rng):
        fold = image_number % FOLD_COUNT  # One fold per image, so the probe cannot memorize it.
        crops_by_shape[crop.shape].append((fold, torch.tensor(crop).permute(2, 0, 1)))

    model = trained_model.model
    device = next(model.parameters()).device
    batches = []
    for crops in crops_by_shape.values():
        for start in range(0, len(crops), BATCH_SIZE):
            folds, images = zip(*crops[start : start + BATCH_SIZE], strict=True)
            inputs = torch.stack(images).to(device), torch.tensor(folds, device=device)
            batches.append(extract_features(model, *inputs, rng))

    features_by_level = {}
    for level in FEATURE_LEVELS:
        if any(len(batch[level].folds) for batch in batches):
            features_by_level[level] = DomainFeatures(
                torch.cat([batch[level].vectors for batch in batches]).cpu().double(),
                torch.cat([batch[level].folds for batch in batches]).cpu(),
            )
    return features_by_level


def standardize_features(source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Give each channel zero mean and unit variance over both domains, weighted equally."""
    mean = (source.mean(0) + target.mean(0)) / 2
    source, target = source - mean, target - mean
    std = ((source.square().mean(0) + target.square().mean(0)) / 2).sqrt().clamp(min=1e-6)
    return source / std, target / std


def fit_linear_probe(source: Tensor, target: Tensor) -> Tensor:
    """Fit ridge regression to the labels -1 for `source` and 1 for `target`, weighted equally.

    Both are (N, C). Returns the weights (C + 1,), of which the last is the bias.
    """
    mean = (source.mean(0) + target.mean(0)) / 2
    covariance = sum((x - mean).T @ (x - mean) / (2 * len(x)) for x in (source, target))
    penalty = RIDGE_PENALTY * torch.eye(len(mean), dtype=mean.dtype)
    weights = torch.linalg.solve(covariance + penalty, target.mean(0) - mean)
    return torch.cat([weights, -(mean @ weights)[None]])


def cross_validate_probe(source: DomainFeatures, target: DomainFeatures) -> float | None:
    """Return the held-out balanced accuracy, or None if a domain has vectors in only one fold."""
    if min(len(domain.folds.unique()) for domain in (source, target)) < 2:
        return None
    source_logits: list[Tensor] = []
    target_logits: list[Tensor] = []
    for fold in range(FOLD_COUNT):
        weights = fit_linear_probe(
            source.vectors[source.folds != fold], target.vectors[target.folds != fold]
        )
        for domain, logits in ((source, source_logits), (target, target_logits)):
            logits.append(domain.vectors[domain.folds == fold] @ weights[:-1] + weights[-1])
    return float(domain_accuracy(torch.cat(source_logits), torch.cat(target_logits)))


def project_features(source: Tensor, target: Tensor) -> dict[str, Tensor]:
    """Project centred vectors (N, C) onto their first two principal components."""
    vectors = torch.cat([source, target])
    components = torch.linalg.eigh(vectors.T @ vectors).eigenvectors[:, [-1, -2]]
    return {"source": source @ components, "target": target @ components}


def probe_domains(
    trained_model: TrainedModel, sources: Sequence[Dataset], target: Dataset
) -> DomainProbe:
    """Fit a probe on each feature level. Every model gets the same crops; no label is used."""
    source_features = collect_domain_features(trained_model, sources, seed=0)
    target_features = collect_domain_features(trained_model, [target], seed=1)
    probe = DomainProbe(dict.fromkeys(FEATURE_LEVELS), {})
    for level in FEATURE_LEVELS:
        if level in source_features and level in target_features:
            source_vectors, source_folds = source_features[level]
            target_vectors, target_folds = target_features[level]
            source_vectors, target_vectors = standardize_features(source_vectors, target_vectors)
            probe.accuracies[level] = cross_validate_probe(
                DomainFeatures(source_vectors, source_folds),
                DomainFeatures(target_vectors, target_folds),
            )
            probe.projections[level] = project_features(source_vectors, target_vectors)
    return probe


def format_accuracy(accuracy: float | None) -> str:
    return "-" if accuracy is None else f"{accuracy:.2f}"


def format_domain_probe(accuracies: Mapping[str, Mapping[str, float | None] | None]) -> str:
    """Format `accuracies`, such as {"before": ..., "after": ...}, omitting None entries."""
    rows = [["", *FEATURE_LEVELS]]
    for stage, by_level in accuracies.items():
        if by_level:
            rows.append([stage, *(format_accuracy(by_level[level]) for level in FEATURE_LEVELS)])
    title = "Held-out accuracy of a linear source/target probe (0.5: aligned; 1: separable):"
    return f"{title}\n{format_table(rows)}"


def plot_domain_projections(probes: Mapping[str, DomainProbe]) -> "Figure":
    """Plot the projections by domain, with a row for each probe and a column for each level."""
    from matplotlib.figure import Figure

    figure = Figure((12, 0.6 + 3 * len(probes)), layout="constrained")
    figure.suptitle("Features on their first two principal components")
    grid = figure.subplots(len(probes), len(FEATURE_LEVELS), squeeze=False)
    legend_entries = {}
    for row, (stage, probe) in zip(grid, probes.items(), strict=True):
        row[0].set_ylabel(stage, fontsize="large")
        for axes, level in zip(row, FEATURE_LEVELS, strict=True):
            title = f"{level}: probe accuracy {format_accuracy(probe.accuracies[level])}"
            axes.set(title=title, xticks=[], yticks=[])
            for domain, points in probe.projections.get(level, {}).items():
                legend_entries[domain] = axes.scatter(*points.T, s=10, alpha=0.6, linewidths=0)
    figure.legend(
        legend_entries.values(), legend_entries.keys(), loc="outside upper right", ncols=2
    )
    return figure
