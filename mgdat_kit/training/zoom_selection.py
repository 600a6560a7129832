"""Choosing a model's test-time scales from the sizes of its detections in the target.

The second scale costs 5.8 times the pixels. It finds small objects, and lowers mAP elsewhere.
"""

import numpy as np

from faster_rcnn import box_area
from mgdat_kit.checkpoint import TrainedModel
from mgdat_kit.data.dataset import Dataset
from mgdat_kit.inference.batching import Predictor
from mgdat_kit.modeling.tta import OPTIMAL_OBJECT_SIDE, TWO_SCALE_ZOOMS
from mgdat_kit.structures import Detections
from mgdat_kit.training.crop_sampling import iterate_crops
from mgdat_kit.utils.logging import logger

# Under this side, in model pixels at zoom 1, the second scale is nearer to OPTIMAL_OBJECT_SIDE.
SMALL_OBJECT_SIDE = OPTIMAL_OBJECT_SIDE / max(TWO_SCALE_ZOOMS) ** 0.5
MIN_SCORE = 0.7  # Under this score, small false positives dominate in every target.


def measure_detection_sides(trained_model: TrainedModel, target: Dataset) -> np.ndarray:
    """Return the sides of confident two-scale detections in crops of `target`'s train images.

    A side is the square root of a box's area, in model pixels at zoom 1.
    """
    max_zoom = max(TWO_SCALE_ZOOMS)
    samples = target.get_available_samples("train")
    crops = iterate_crops(trained_model, samples, np.random.default_rng(0), max_zoom)
    predictor = Predictor(trained_model.model, trained_model.dtype, TWO_SCALE_ZOOMS, "off")
    detections = Detections.concatenate([detections for _, detections in predictor(crops)])
    confident_boxes = detections.boxes[detections.scores >= MIN_SCORE]
    return np.sqrt(box_area(confident_boxes)) / max_zoom


def select_zooms(detection_sides: np.ndarray) -> tuple[float, ...]:
    """Return one scale if the median of `detection_sides` is large. Without any, keep both."""
    if not len(detection_sides):
        return TWO_SCALE_ZOOMS
    median_side = np.median(detection_sides)
    zooms = TWO_SCALE_ZOOMS if median_side < SMALL_OBJECT_SIDE else (1.0,)
    logger.info(
        f"selected --test-zoom {' '.join(f'{zoom:g}' for zoom in zooms)}: the median of "
        f"{len(detection_sides)} sampled detections is {median_side:.0f} px after resizing"
    )
    return zooms
