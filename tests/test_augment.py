import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from torchvision.transforms.v2 import functional as reference

from mgdat_kit import augment
from mgdat_kit.images import PillowReader


def get_mask_bounds(mask):
    rows, columns = np.nonzero(mask)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def make_weak_view_of_rectangle(rng, size, crop):
    width, height = rng.integers(80, 200, 2).tolist()
    x, y = rng.integers(0, 40, 2).tolist()
    image = Image.new("RGB", (width, height))
    ImageDraw.Draw(image).rectangle((x, y, x + 39, y + 29), "white")
    pixels, boxes, is_visible = augment.weak_view(
        PillowReader(image),
        np.array([[x, y, x + 40, y + 30.0]]),
        size / min(width, height),
        crop,
        rng,
    )
    return pixels, boxes[0], is_visible[0], 40 * 30 * (size / min(width, height)) ** 2


@pytest.mark.parametrize(("size", "crop"), [(96, 96), (160, 96), (48, 96)])
def test_boxes_cover_their_rectangles_in_the_weak_view(size, crop):
    rng, visible_count = np.random.default_rng(0), 0
    for _ in range(60):
        pixels, box, is_visible, full_area = make_weak_view_of_rectangle(rng, size, crop)
        white = pixels.min(2) > 127
        assert pixels.shape == (crop, crop, 3)
        if is_visible:
            assert box.tolist() == pytest.approx(get_mask_bounds(white), abs=1)
        assert white.sum() > 0.3 * full_area if is_visible else white.sum() < 0.5 * full_area
        visible_count += is_visible
    assert visible_count > 5


def test_boxes_cover_their_rectangles_in_the_strong_view():
    rng = np.random.default_rng(0)
    for seed in range(40):
        pixels, box, is_visible, _ = make_weak_view_of_rectangle(rng, 96, 96)
        images = torch.tensor(pixels).permute(2, 0, 1)[None]
        torch.manual_seed(seed)
        strong = augment.strong_view(images)[0]
        gray = strong.amax(0) - strong.amin(0) < 0.01  # erased rectangles are colored noise
        values = strong[0][gray]
        bright = (strong[0] > (values.min() + values.max()) / 2) & gray
        x1, y1, x2, y2 = box.round().astype(int)
        if is_visible and gray[y1:y2, x1:x2].float().mean() > 0.5:
            assert (bright | ~gray)[y1 + 2 : y2 - 2, x1 + 2 : x2 - 2].all()
            assert (
                bright.sum() == bright[max(0, y1 - 1) : y2 + 1, max(0, x1 - 1) : x2 + 1].sum() > 0
            )


def patch_random_values(monkeypatch, *values):
    queue = iter(values)
    monkeypatch.setattr(
        augment, "sample_uniform", lambda *_: torch.full((1, 1, 1), float(next(queue)))
    )


def test_color_jitter_and_grayscale_match_torchvision(monkeypatch):
    images = 0.3 + 0.3 * torch.rand(1, 3, 8, 8)
    expected = reference.adjust_saturation(
        reference.adjust_contrast(reference.adjust_brightness(images, 1.2), 0.7), 1.3
    )
    patch_random_values(monkeypatch, 0, 0.2, -0.3, 0.3, 0, 1, *(0, 0.2, -0.3, 0.3, 0, 0))
    torch.testing.assert_close(
        augment.apply_color_jitter(255 * images), 255 * expected, atol=0.1, rtol=0
    )
    torch.testing.assert_close(
        augment.apply_color_jitter(255 * images),
        255 * reference.rgb_to_grayscale(expected, 3),
        atol=0.1,
        rtol=0,
    )


def test_hue_rotation_of_120_degrees_maps_red_to_green(monkeypatch):
    patch_random_values(monkeypatch, 0, 0, 0, 0, 1 / 3, 1)
    assert augment.apply_color_jitter(
        torch.tensor([200.0, 0, 0]).view(1, 3, 1, 1)
    ).flatten().tolist() == pytest.approx([0, 200, 0], abs=1e-3)


def test_blur_matches_torchvision(monkeypatch):
    images = torch.rand(1, 3, 30, 30)
    patch_random_values(monkeypatch, 1.5, 0)
    inner = (..., slice(6, -6), slice(6, -6))
    torch.testing.assert_close(
        augment.apply_gaussian_blur(images)[inner],
        reference.gaussian_blur(images, [13, 13], [1.5, 1.5])[inner],
    )


def test_random_erasing_has_expected_frequency_and_area():
    erased = (
        (augment.apply_random_erasing(torch.full((2000, 1, 40, 40), -1.0)) >= 0)
        .flatten(1)
        .float()
        .mean(1)
    )
    assert (erased == 0).float().mean().item() == pytest.approx(0.3 * 0.5 * 0.7, abs=0.02)
    assert erased.mean().item() == pytest.approx(
        1 - (1 - 0.7 * 0.125) * (1 - 0.5 * 0.11) * (1 - 0.3 * 0.11), abs=0.02
    )


def test_simulated_sar_shows_dark_and_bright_objects_as_bright():
    images = torch.full((40, 3, 64, 64), 128.0)
    images[::2, :, 28:36, 28:36], images[1::2, :, 28:36, 28:36] = 20, 236
    sar = augment.simulate_sar(images)
    background = sar[:, :20]
    assert (sar[:, 28:36, 28:36].mean((1, 2)) > 2 * background.mean((1, 2))).all()
    assert (background.std((1, 2)) > 0.03 * background.mean((1, 2))).all()  # the speckle


def test_weak_views_are_kept_per_image_with_the_given_probability():
    weak, strong = torch.zeros(2000, 3, 2, 2), torch.ones(2000, 3, 2, 2)
    means = augment.keep_weak_views(weak, strong, 0.3).mean((1, 2, 3))
    assert set(means.tolist()) == {0, 1}
    assert means.mean().item() == pytest.approx(0.7, abs=0.03)
