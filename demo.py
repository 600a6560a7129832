"""MGDAT in a minute or two, with nothing to download.

Generates synthetic aerial scenes in two domains, clear farmland and hazy desert, trains from
scratch on the first with train.py's loop, and compares source-only with MGDAT on the second.
"""

import argparse
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

import data
import train
from mgdat_kit.checkpoint import load_trained_model
from mgdat_kit.evaluation.reports import format_results
from mgdat_kit.inference.rendering import draw_samples
from mgdat_kit.settings import make_settings
from mgdat_kit.training.burn_up import copy_burn_up_checkpoint
from mgdat_kit.utils.device import configure_allocator
from mgdat_kit.utils.errors import exit_on_user_error
from mgdat_kit.utils.output_directory import check_ownership
from mgdat_kit.visualization import make_grid

IMAGE_SIZE = 128
SUPERSAMPLING = 2  # Scenes are drawn at this multiple of IMAGE_SIZE, for antialiased edges.
SCENE_COUNTS = {"train": 400, "test": 100}  # of each domain
CLASS_COLORS = {"airplane": (235, 235, 235), "storage-tank": (205, 205, 195), "ship": (60, 65, 110)}
SHADOW_COLOR = (30, 35, 30)
ROAD_COLOR = (125, 125, 120)
HAZE_COLOR = (205, 195, 180)
# The upper half of each symmetric outline, in units of the object's radius
HALF_OUTLINES = {
    "airplane": [
        (1, 0), (0.8, 0.12), (0.3, 0.12), (-0.2, 0.95), (-0.38, 0.95), (-0.15, 0.12), (-0.7, 0.1),
        (-0.9, 0.4), (-1, 0.4),
    ],
    "storage-tank": [
        (0.7 * np.cos(angle), 0.7 * np.sin(angle)) for angle in np.linspace(0, np.pi, 12)
    ],
    "ship": [(1, 0), (0.55, 0.3), (-1, 0.3)],
}  # fmt: skip
SETTINGS = {
    "backbone": "resnet18", "weights": "none", "size": 80, "stride": 8, "anchor_sizes": (16, 26),
    "rois": 32, "proposals": (200, 50), "test_proposals": (200, 50), "head_width": 128,
    "optimizer": "adamw", "lr": 3e-4, "cool_down": 0.3, "burn_up_share": 0.75, "ema": 0.99,
    "checkpoint_every": 5000,
    # The two domains differ in appearance alone, and objects are drawn at random angles.
    "zoom": (1, 1), "rotate90": False, "object_crops": False, "weak_source_probability": 0,
}  # fmt: skip


def generate_texture(rng: np.random.Generator, cell_count: int) -> np.ndarray:
    """Return zero-mean noise (IMAGE_SIZE, IMAGE_SIZE, 1), with `cell_count` cells per side."""
    noise = Image.fromarray(rng.normal(size=(cell_count, cell_count)).astype(np.float32))
    return np.asarray(noise.resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BICUBIC))[..., None]


def draw_object(
    canvas: ImageDraw.ImageDraw, class_name: str, center: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Draw a randomly rotated object at `center`. Return its outline (N, 2), in image pixels."""

    def fill_polygon(points: np.ndarray, color: tuple[int, ...]) -> None:
        canvas.polygon((SUPERSAMPLING * points).ravel().tolist(), color)

    half_outline = HALF_OUTLINES[class_name]
    unit_outline = np.array(half_outline + [(x, -y) for x, y in reversed(half_outline)])
    angle, radius = rng.uniform(0, 2 * np.pi), rng.uniform(14, 20)
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    outline = unit_outline @ rotation * radius
    color = tuple((CLASS_COLORS[class_name] + rng.uniform(-15, 15, 3)).astype(int))
    fill_polygon(center + outline + 1.5, SHADOW_COLOR)
    fill_polygon(center + outline, color)
    if class_name != "airplane":
        fill_polygon(center + outline * 0.6, tuple(channel - 35 for channel in color))
    return center + outline


def draw_background(rng: np.random.Generator, is_desert: bool) -> Image.Image:
    """Return a supersampled image of fields, a road and, in the desert, scrub and rocks."""
    side = SUPERSAMPLING * IMAGE_SIZE
    base_color = np.array((150, 125, 85) if is_desert else (70, 100, 60)) + rng.uniform(-12, 12, 3)
    pixels = base_color + 9 * generate_texture(rng, 6)
    image = Image.fromarray(pixels.astype(np.uint8)).resize((side, side))
    canvas = ImageDraw.Draw(image)
    for _ in range(3):
        x, y, width, height = rng.uniform(0, side, 4)
        field_color = tuple((base_color + rng.uniform(-18, 18, 3)).astype(int))
        canvas.rectangle((x - width / 2, y - height / 2, x + 20, y + 20), field_color)
    canvas.line((0, rng.uniform(0, side), side, rng.uniform(0, side)), ROAD_COLOR, 7)
    rock_count = 15 if is_desert else 0
    for x, y, radius in rng.uniform((0, 0, 4), (side, side, 12), (rock_count, 3)):
        rock_color = tuple((base_color * rng.choice((0.5, 1.35))).clip(0, 255).astype(int))
        canvas.ellipse((x - radius, y - radius, x + radius, y + radius), rock_color)
    return image


def add_haze(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    opacity = rng.uniform(0.1, 0.65)
    blurred = np.asarray(image.filter(ImageFilter.GaussianBlur(0.6)))
    pixels = blurred * (1 - opacity) + opacity * np.array(HAZE_COLOR)
    pixels = pixels + 6 * generate_texture(rng, 8) + 3 * generate_texture(rng, IMAGE_SIZE)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def draw_scene(rng: np.random.Generator, is_hazy: bool) -> tuple[Image.Image, str]:
    """Return an image with 2 to 4 objects, and the text of its YOLO label file."""
    image = draw_background(rng, is_desert=is_hazy)
    canvas = ImageDraw.Draw(image)
    quadrant_centers = rng.permutation(list(itertools.product((32, 96), repeat=2)))
    label_text = ""
    for quadrant_center in quadrant_centers[: rng.integers(2, 5)]:
        label = rng.integers(len(CLASS_COLORS))
        center = quadrant_center + rng.uniform(-10, 10, 2)
        outline = draw_object(canvas, list(CLASS_COLORS)[label], center, rng) / IMAGE_SIZE
        top_left, bottom_right = outline.min(0), outline.max(0)
        box = [*(top_left + bottom_right) / 2, *(bottom_right - top_left)]
        label_text += "{} {:.5f} {:.5f} {:.5f} {:.5f}\n".format(label, *box)
    image = image.reduce(SUPERSAMPLING)
    return add_haze(image, rng) if is_hazy else image, label_text


def write_domain(directory: Path, is_hazy: bool, seed: int) -> None:
    """Write one domain into `directory`, as a YOLO dataset."""
    rng = np.random.default_rng([seed, is_hazy])
    for split, scene_count in SCENE_COUNTS.items():
        for subdirectory in ("images", "labels"):
            (directory / subdirectory / split).mkdir(parents=True)
        for index in range(scene_count):
            image, label_text = draw_scene(rng, is_hazy)
            image.save(directory / "images" / split / f"{split}{index:03}.jpg", quality=95)
            (directory / "labels" / split / f"{split}{index:03}.txt").write_text(label_text)
    (directory / "classes.txt").write_text("\n".join(CLASS_COLORS) + "\n")


def find_unused_directory() -> Path:
    """Return the first of runs/demo, runs/demo-2 and so on that does not exist."""
    paths = (Path("runs", f"demo-{number}".removesuffix("-1")) for number in itertools.count(1))
    return next(path for path in paths if not path.exists())


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="default: runs/demo, or runs/demo-2 and so on"
    )
    parser.add_argument(
        "--seed", type=int, default=0, metavar="N", help="of the scenes and runs (default: 0)"
    )
    parser.add_argument(
        "--iterations", type=int, default=1000, metavar="N", help="of each run (default: 1000)"
    )
    args = parser.parse_args(argv)
    output_directory = args.out or find_unused_directory()
    source, target = output_directory / "clear", output_directory / "hazy"
    overrides = SETTINGS | vars(args) | {"source": str(source), "target": str(target)}
    source_only, adapted = runs = [
        make_settings(**overrides | {"method": method, "out": str(output_directory / method)})
        for method in ("source-only", "mgdat")
    ]
    check_ownership(output_directory, "demo", resume=False)
    configure_allocator()
    write_domain(source, is_hazy=False, seed=args.seed)
    write_domain(target, is_hazy=True, seed=args.seed)

    # The two runs have the same burn-up, so it is trained once.
    train.train(source_only, stop_step=source_only.burn_up)
    task = data.load_task(adapted)
    copy_burn_up_checkpoint(Path(source_only.out), adapted, task)
    results = [train.train(settings, resume=True) for settings in runs]

    examples = task.target.select_examples(4)
    rows = [
        draw_samples(load_trained_model(settings.out), examples, settings.method)
        for settings in runs
    ]
    image_path = output_directory / "before-and-after.jpg"
    make_grid(rows).save(image_path, quality=90)
    print("Results on synthetic scenes:", *map(format_results, filter(None, results)), sep="\n\n")
    print(f"\nBefore and after: {image_path}")


if __name__ == "__main__":
    with exit_on_user_error():
        main()
