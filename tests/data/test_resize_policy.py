"""The resize factor from image pixels to model pixels. Expected values are hand-computed."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

from helpers import make_tiny_settings
from mgdat_kit.data.dataset import Dataset
from mgdat_kit.data.resize_policy import (
    GsdMonitor,
    build_resize_policy,
    compute_resize_params,
    format_resize_policy,
    get_model_gsd,
    resize_by_labels,
)
from mgdat_kit.structures import Sample
from mgdat_kit.training.task import build_resize_policies
from mgdat_kit.utils.errors import InputError

SHORT_SIDE, MIN_ANCHOR_SIZE = 400, 16


def make_dataset(name, size, object_side=40, gsd=0):
    """Return three images of `size`, each with one square object."""
    paths = [Path(f"{name}{index}.png") for index in range(3)]
    boxes = np.array([[0.0, 0, object_side, object_side]])
    samples = [Sample(path.stem, path, path, size, boxes, ["ship"], gsd=gsd) for path in paths]
    return Dataset(name, samples, [])


def build_policy(dataset, **options):
    return build_resize_policy(dataset, SHORT_SIDE, MIN_ANCHOR_SIZE, **options)


def build_target_policy(dataset, source_policies):
    model_gsd = get_model_gsd(source_policies)
    return build_policy(dataset, model_gsd=model_gsd, source_policies=source_policies)


def build_run_policies(source_gsds, target_image_gsd, inherited_gsd=0, **flags):
    """Return the target's and the sources' policies for 1000 x 800 px images with these GSDs."""
    sources = [make_dataset(f"source{gsd}-", (1000, 800), gsd=gsd) for gsd in source_gsds]
    target = make_dataset("target", (1000, 800), gsd=target_image_gsd)
    names = {"source": [source.name for source in sources], "target": target.name}
    settings = make_tiny_settings(names | {"size": SHORT_SIDE} | flags)
    return build_resize_policies(settings, sources, target, inherited_gsd)


def get_factors(policies):
    return [policy.factor for policy in policies]


def make_source_policy(size=(1000, 800), object_side=40, gsd=0, max_zoom=1):
    """With the defaults, the factor is 0.5."""
    dataset = make_dataset("source", size, object_side, gsd)
    return build_policy(dataset, max_zoom=max_zoom)


@pytest.mark.parametrize(
    ("size", "expected_factor", "resize_short_side"),
    [
        ((1000, 800), 0.5, True),
        ((500, 640), 0.8, True),
        ((4000, 4000), 0.5, False),
        ((200, 200), 0.5, False),
    ],
)
def test_typical_images_get_short_side_and_others_get_training_factor(
    size, expected_factor, resize_short_side
):
    source_policy = make_source_policy()
    target_policy = build_target_policy(make_dataset("target", size), [source_policy])
    for policies in ([source_policy], [target_policy, source_policy]):
        params = compute_resize_params(policies, None, size, 0)
        assert params.factor == approx(expected_factor)
        assert params.resize_short_side == resize_short_side


@pytest.mark.parametrize(("object_side", "expected"), [(8, 32 / 8), (50, 1), (300, 96 / 300)])
@pytest.mark.parametrize("size", [(3000, 3000), (140, 140)])
def test_source_of_scenes_or_chips_matches_objects_to_anchors(size, object_side, expected):
    assert make_source_policy(size, object_side).factor == approx(expected)


@pytest.mark.parametrize(("max_zoom", "expected"), [(1, 32 / 8), (2.56, 20 / 8), (4, 16 / 8)])
def test_training_zoom_reduces_factor_for_small_objects(max_zoom, expected):
    assert make_source_policy((3000, 3000), 8, max_zoom=max_zoom).factor == approx(expected)


def test_factor_is_geometric_mean_halfway_between_typical_size_and_scene():
    # The typical short side is at most 1.5 * 800 px. Halfway to a scene is 2 ** 0.25 times that.
    side = 1200 * 2**0.25
    params = compute_resize_params([make_source_policy()], None, (side, side), 0)
    assert params.factor == approx((400 / side * 0.5) ** 0.5)
    assert not params.resize_short_side


@pytest.mark.parametrize("aspect_ratio", [1, 1.7, 5])
def test_factor_is_continuous_in_image_size(aspect_ratio):
    source_policy = make_source_policy()
    policies = [build_target_policy(make_dataset("a", (500, 500)), [source_policy]), source_policy]
    sizes = [(side * aspect_ratio, side) for side in np.geomspace(100, 3000, 340)]  # steps of 1%
    factors_per_use = [
        [compute_resize_params(policies, None, size, 0).factor for size in sizes],
        [resize_by_labels(size, SHORT_SIDE, 40, MIN_ANCHOR_SIZE, 1).factor for size in sizes],
    ]
    assert np.abs(np.diff(np.log(factors_per_use))).max() < 0.08


def test_first_source_with_gsd_sets_model_gsd():
    policies = build_run_policies(source_gsds=[0, 0.25, 1], target_image_gsd=2)
    assert get_model_gsd(policies) == approx(0.5)
    assert get_factors(policies) == approx([4, 0.5, 0.5, 2])


@pytest.mark.parametrize("flags", [{}, {"source_scale": [0.2]}, {"method": "oracle"}])
def test_inherited_gsd_does_not_change(flags):
    policies = build_run_policies([0.1], target_image_gsd=1, inherited_gsd=0.5, **flags)
    assert get_model_gsd(policies) == 0.5
    assert get_factors(policies) == approx([2, 0.2])


def test_target_scale_sets_model_gsd_without_changing_source():
    policies = build_run_policies([1], target_image_gsd=1, target_scale=2)
    assert get_model_gsd(policies) == approx(0.5)
    assert policies[1].resize_own_image((1000, 800), gsd=1).factor == approx(0.5)


def test_gsd_flags_apply_to_images_without_gsd():
    policies = build_run_policies([0], 0, source_gsd=[0.5], target_gsd=2)
    assert get_factors(policies) == approx([2, 0.5])  # The model's GSD is 1 m/px.
    for gsd, expected in ((0, 2), (3, 3)):
        params = compute_resize_params(policies, Path("target0.png"), (1000, 800), gsd)
        assert params.factor == approx(expected)


def test_warns_if_only_target_gsd_is_given(capsys):
    assert get_factors(build_run_policies([0], 0, target_gsd=2)) == approx([0.5, 0.5])
    assert "without --source-gsd" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("source_gsd", "input_gsds", "warning_count"),
    [(0, [0.5, 0, 1], 0), (0, [0.5, 0.3, 0.7, 5], 1), (0.25, [0.3, 5], 0)],
)
def test_warns_once_if_gsds_differ_over_2x_and_model_has_none(
    capsys, source_gsd, input_gsds, warning_count
):
    monitor = GsdMonitor([make_source_policy(gsd=source_gsd)])
    for gsd in input_gsds:
        monitor.observe(gsd)
    assert capsys.readouterr().err.count("--source-gsd") == warning_count


def test_warns_if_gsd_flag_has_no_effect(capsys):
    GsdMonitor([make_source_policy()], default_gsd=0.5)
    assert "--gsd has no effect" in capsys.readouterr().err


def test_target_labels_do_not_affect_policy():
    small_object_policy, large_object_policy = (
        build_target_policy(make_dataset("a", (3000, 3000), side), [make_source_policy()])
        for side in (5, 500)
    )
    assert small_object_policy == large_object_policy


def test_gsd_takes_precedence_over_size():
    policies = [make_source_policy(gsd=0.25)]  # The model's GSD is 0.5 m/px.
    assert compute_resize_params(policies, None, (1000, 800), 1.0).factor == approx(2)
    target = make_dataset("target", (1000, 800), gsd=0.1)
    assert build_target_policy(target, policies).factor == approx(0.2)


def test_image_gsd_is_ignored_if_model_has_none():
    params = compute_resize_params([make_source_policy()], None, (1000, 800), 1.0)
    assert params.factor == approx(0.5)


def test_scale_flag_overrides_gsd_only_for_its_dataset():
    size = (1000, 800)
    target_policy = build_policy(make_dataset("target", size, gsd=1), scale=3)
    policies = [target_policy, make_source_policy()]
    assert compute_resize_params(policies, Path("target0.png"), size, 7).factor == 3
    assert compute_resize_params(policies, Path("source0.png"), size, 0).factor == approx(0.5)
    assert compute_resize_params(policies, Path("other.png"), size, 0.5).factor == approx(1.5)


def test_builtin_dataset_gets_short_side_at_any_size():
    dataset = replace(make_dataset("a", (1000, 800)), is_builtin=True)
    policy = build_policy(dataset)
    assert compute_resize_params([policy], Path("a0.png"), (8000, 8000), 0).factor == 0.05
    with pytest.raises(InputError, match="--size sets its scale"):
        build_policy(dataset, scale=2)


def test_target_gets_factor_of_source_with_similar_size():
    source_policies = [make_source_policy(), make_source_policy((3000, 3000), object_side=16)]
    assert build_target_policy(make_dataset("a", (3000, 3000)), source_policies).factor == 2


def test_policy_description_has_factor_object_size_and_flag():
    text = format_resize_policy(make_source_policy(), make_dataset("a", (1000, 800)), "source")
    assert "resize factor 0.5 " in text
    assert "median object size 20 px" in text
    assert "--source-scale" in text
