"""Visualizations of a trained model's detections, at the model's resolution."""

from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image

from mgdat_kit.checkpoint import TrainedModel
from mgdat_kit.images import Region, Size, read_scaled
from mgdat_kit.inference.detector import detect_samples
from mgdat_kit.structures import DEFAULT_SCORE_THRESHOLD, Detections, Sample
from mgdat_kit.visualization import draw_detections

SCENE_WINDOW_FACTOR = 1.5  # The side of the window drawn from a scene, as a multiple of --size.


def draw_samples(
    trained_model: TrainedModel, samples: Sequence[Sample], title: str = ""
) -> list[Image.Image]:
    """Run the model on `samples`, and return one visualization for each readable image."""
    detections_per_sample = detect_samples(trained_model, samples)
    return [
        draw_comparison(trained_model, sample, {title: detections})[0]
        for sample, detections in zip(samples, detections_per_sample, strict=True)
        if detections is not None
    ]


def draw_comparison(
    trained_model: TrainedModel, sample: Sample, detections_by_title: Mapping[str, Detections]
) -> list[Image.Image]:
    """Draw the same region of `sample` once for each title, with that title's detections.

    Detections are in image pixels; those below `DEFAULT_SCORE_THRESHOLD` are omitted. The region
    is the whole image or, for a scene, the window with the most detections.
    """
    confident_by_title = {
        title: detections[detections.scores >= DEFAULT_SCORE_THRESHOLD]
        for title, detections in detections_by_title.items()
    }
    all_confident = Detections.concatenate(list(confident_by_title.values()))
    with sample.open() as reader:
        gsd = sample.gsd or reader.gsd
        resize_params = trained_model.get_resize_params(sample.image, reader.size, gsd)
        full_region: Region = (0, 0, *reader.size)
        region = full_region
        if not resize_params.resize_short_side:
            side = SCENE_WINDOW_FACTOR * trained_model.settings["size"] / resize_params.factor
            region = find_densest_window(all_confident, reader.size, side)
        scales = resize_params.factor * reader.axis_scales
        image = read_scaled(reader, scales, region)

    visualizations = []
    for title, detections in confident_by_title.items():
        if region != full_region:
            title = f"{title} (crop of {sample.name})".strip()
        detections = crop_detections(detections, region).scale_boxes([*scales, *scales])
        visualizations.append(draw_detections(image, detections, trained_model.classes, title))
    return visualizations


def find_densest_window(detections: Detections, image_size: Size, side: float) -> Region:
    """Return a window of `side` pixels around the grid cell with the most box centers.

    The window lies inside the image. Without detections it is centered on the image.
    """
    window_size = np.minimum(side, image_size)
    window_center = np.array(image_size) / 2
    box_centers = get_box_centers(detections)
    if len(box_centers):
        cells = box_centers // (side / 2)
        _, cell_indices, counts = np.unique(cells, axis=0, return_inverse=True, return_counts=True)
        window_center = box_centers[cell_indices.ravel() == counts.argmax()].mean(0)
    top_left = (window_center - window_size / 2).clip(0, image_size - window_size)
    x1, y1, x2, y2 = np.concatenate([top_left, top_left + window_size]).astype(int).tolist()
    return x1, y1, x2, y2


def crop_detections(detections: Detections, region: Region) -> Detections:
    """Return the detections whose center is in `region`, relative to its top-left corner."""
    box_centers = get_box_centers(detections)
    inside = detections[((box_centers >= region[:2]) & (box_centers < region[2:])).all(1)]
    return Detections(inside.boxes - region[:2] * 2, inside.labels, inside.scores)


def get_box_centers(detections: Detections) -> np.ndarray:
    return (detections.boxes[:, :2] + detections.boxes[:, 2:]) / 2
