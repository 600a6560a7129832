import numpy as np
import pytest
import torch
from PIL import Image

from helpers import read_test_dataset
from mgdat_kit.checkpoint import load_trained_model
from mgdat_kit.training.domain_probe import (
    FEATURE_LEVELS,
    FOLD_COUNT,
    DomainFeatures,
    cross_validate_probe,
    format_domain_probe,
    plot_domain_projections,
    probe_domains,
)


def write_noise_dataset(directory, mean_color, image_count=40, seed=0):
    directory.mkdir()
    rng = np.random.default_rng(seed)
    for index in range(image_count):
        pixels = mean_color + rng.integers(-30, 30, (64, 80, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{index}.png")
    return read_test_dataset(directory)


@pytest.fixture(scope="module")
def trained_model(pinned_run):
    trained_model = load_trained_model(pinned_run, "cpu")
    trained_model.model.head.classifier.bias.data[-1] = -100  # Every RoI is an instance.
    return trained_model


def test_accuracy_is_near_1_for_distinct_domains(trained_model, tmp_path):
    source = write_noise_dataset(tmp_path / "source", (200, 60, 60))
    target = write_noise_dataset(tmp_path / "target", (60, 60, 200), seed=1)
    rng_state = torch.get_rng_state()
    probe = probe_domains(trained_model, [source], target)
    assert list(probe.accuracies) == list(FEATURE_LEVELS)
    assert min(probe.accuracies.values()) > 0.95
    assert torch.equal(torch.get_rng_state(), rng_state)
    source_points, target_points = probe.projections["f_img"].values()
    assert (source_points[:, :1] * target_points[:, 0] < 0).all()  # PC 1 separates the domains.

    pytest.importorskip("matplotlib")
    figure = plot_domain_projections({"before": probe, "after": probe})
    assert [len(axes.collections) for axes in figure.axes] == [2] * 8


def test_accuracy_is_near_chance_for_one_domain_given_twice(trained_model, tmp_path):
    dataset = write_noise_dataset(tmp_path / "dataset", (200, 60, 60))
    probe = probe_domains(trained_model, [dataset], dataset)
    assert list(probe.accuracies.values()) == pytest.approx([0.5] * 4, abs=0.12)


def test_accuracy_is_none_with_one_readable_target_image(trained_model, tmp_path, monkeypatch):
    monkeypatch.setattr("mgdat_kit.training.crop_sampling.CROP_COUNT", 4)
    source = write_noise_dataset(tmp_path / "source", (200, 60, 60), image_count=4)
    target = write_noise_dataset(tmp_path / "target", (60, 60, 200), image_count=2)
    (tmp_path / "target/0.png").unlink()
    probe = probe_domains(trained_model, [source], target)
    assert probe.accuracies == dict.fromkeys(FEATURE_LEVELS)
    table = format_domain_probe({"before": None, "after": probe.accuracies})
    assert table.splitlines()[-1].split() == ["after", "-", "-", "-", "-"]


def make_gaussian_features(count, channel_count, mean=0.0):
    vectors = torch.randn(count, channel_count, dtype=torch.float64)
    vectors[:, 0] += mean
    return DomainFeatures(vectors, torch.arange(count) % FOLD_COUNT)


def test_reaches_bayes_accuracy_on_imbalanced_gaussians():
    """Unit Gaussians whose means differ by 2 have a balanced Bayes accuracy of Phi(1) = 0.841."""
    source, target = (
        make_gaussian_features(8000, 4, mean=3),
        make_gaussian_features(1000, 4, mean=5),
    )
    assert cross_validate_probe(source, target) == pytest.approx(0.841, abs=0.02)


def test_accuracy_is_held_out():
    """With more channels than vectors, the training accuracy would be 1."""
    source, target = make_gaussian_features(100, 256), make_gaussian_features(100, 256)
    assert cross_validate_probe(source, target) == pytest.approx(0.5, abs=0.1)
