import numpy as np
import pytest

from faster_rcnn import box_iou
from mgdat_kit.structures import Detections
from mgdat_kit.tiles import compute_tile_regions, merge_tile_detections


def simulate_tile_detections(boxes, regions, rng):
    """Yield each tile's detections: the visible part of each box, with noise."""
    for x1, y1, x2, y2 in regions:
        clipped = boxes.clip((x1, y1) * 2, (x2, y2) * 2)
        clipped = clipped[(clipped[:, 2:] - clipped[:, :2] > 4).all(1)]
        clipped = (clipped + rng.uniform(-0.4, 0.4, clipped.shape)).clip((x1, y1) * 2, (x2, y2) * 2)
        yield Detections(clipped, np.zeros(len(clipped), int), rng.uniform(0.5, 1, len(clipped)))


@pytest.mark.parametrize(
    ("size", "tile_size"),
    [((200, 200), (200, 200)), ((201, 30), (125, 30)), ((1000, 333), (200, 200))],
)
def test_tiles_cover_the_image_and_overlap(size, tile_size):
    covered = np.zeros(size[::-1], bool)
    regions = compute_tile_regions(size, 25)
    for x1, y1, x2, y2 in regions:
        assert (x2 - x1, y2 - y1) == tile_size
        covered[y1:y2, x1:x2] = True
    assert (
        covered.all() and (np.diff(sorted({x1 for x1, *_ in regions})) <= tile_size[0] - 25).all()
    )


@pytest.mark.parametrize("side", [12, 45, 70, 150, 330, 600])
def test_touching_objects_of_any_size_are_merged_into_one_complete_box_each(side):
    rng, regions = np.random.default_rng(side), compute_tile_regions((730, 690), 50)
    corners = np.stack(np.meshgrid(*[np.arange(7.0, 690 - side, side)] * 2), -1).reshape(-1, 2)
    boxes = np.concatenate([corners, corners + side], 1)
    merged = merge_tile_detections(list(simulate_tile_detections(boxes, regions, rng)), regions, 50)
    assert len(merged.boxes) == len(boxes)
    assert box_iou(boxes, merged.boxes).max(1).min() > 0.8
