"""Tiling of a scene, and merging of the tiles' detections."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from faster_rcnn import box_iou
from mgdat_kit.images import Region, Size
from mgdat_kit.structures import Detections

MAX_TILE_SIDE_IN_OVERLAPS = 8
QUADRANT_OVERLAP_FRACTION = 1 / 8  # of the image's short side
EDGE_MARGIN_FRACTION = 0.04  # of the overlap: a box this close to a tile's edge is truncated


def compute_tile_regions(size: Size, overlap: int) -> list[Region]:
    """Cover an image of `size` with equal, evenly spaced tiles, in row-major order.

    Adjacent tiles share at least `overlap` pixels. Each axis gets the fewest tiles possible, and
    their side is a multiple of `overlap`, which limits the number of distinct tile shapes.
    """

    def split_axis(length: int) -> list[tuple[int, int]]:
        step_count = max(1, math.ceil(length / overlap) - 1)  # A step is `overlap` pixels.
        tile_count = math.ceil(step_count / (MAX_TILE_SIDE_IN_OVERLAPS - 1))
        side = min(length, (math.ceil(step_count / tile_count) + 1) * overlap)
        starts = np.linspace(0, length - side, tile_count).round().astype(int).tolist()
        return [(start, start + side) for start in starts]

    return [(x1, y1, x2, y2) for y1, y2 in split_axis(size[1]) for x1, x2 in split_axis(size[0])]


def compute_quadrant_regions(size: Size) -> tuple[list[Region], int]:
    """Cover an image of `size` with 2 x 2 equal tiles. Returns them and their overlap in pixels."""
    width, height = size
    overlap = math.ceil(QUADRANT_OVERLAP_FRACTION * min(size))
    tile_width, tile_height = (math.ceil((side + overlap) / 2) for side in size)
    regions: list[Region] = [
        (x, y, x + tile_width, y + tile_height)
        for y in (0, height - tile_height)
        for x in (0, width - tile_width)
    ]
    return regions, overlap


def tile_to_image_coordinates(detections: Detections, region: Region, size: Size) -> Detections:
    """Convert to image coordinates the detections of the tile `region`, resized to `size`."""
    x1, y1, x2, y2 = region
    detections = detections.scale_boxes(((x2 - x1) / size[0], (y2 - y1) / size[1]) * 2)
    detections.boxes += (x1, y1) * 2
    return detections


def merge_tile_detections(
    detections_per_tile: Sequence[Detections], regions: Sequence[Region], overlap: int
) -> Detections:
    """Return one detection per object, by descending score.

    The boxes are in image coordinates. `regions` are in row-major order and share at least
    `overlap` pixels.
    """
    tiles = np.array(regions, float)
    scene = np.concatenate([tiles[:, :2].min(0), tiles[:, 2:].max(0)])
    kept_per_tile, truncated_masks = [], []
    for tile_detections, tile in zip(detections_per_tile, tiles, strict=True):
        kept, truncated_mask = drop_truncated_boxes(tile_detections, tile, scene, overlap)
        kept_per_tile.append(kept)
        truncated_masks.append(truncated_mask)
    detections = Detections.concatenate(kept_per_tile)
    truncated_mask = np.concatenate(truncated_masks)
    groups = group_by_object(kept_per_tile, tiles)

    # A group's box is its best complete box or, if all are truncated, their enclosing box.
    enclosing_boxes, max_scores = detections.boxes.copy(), detections.scores.copy()
    np.minimum.at(enclosing_boxes[:, :2], groups, detections.boxes[:, :2])
    np.maximum.at(enclosing_boxes[:, 2:], groups, detections.boxes[:, 2:])
    np.maximum.at(max_scores, groups, detections.scores)
    boxes = np.where(truncated_mask[:, None], enclosing_boxes[groups], detections.boxes)
    order = np.lexsort((-detections.scores, truncated_mask, groups))
    group_ids, group_starts = np.unique(groups[order], return_index=True)
    best = order[group_starts]
    merged = Detections(boxes[best], detections.labels[best], max_scores[group_ids])
    return merged[np.argsort(-merged.scores, kind="stable")]


def drop_truncated_boxes(
    detections: Detections, tile: np.ndarray, scene: np.ndarray, overlap: int
) -> tuple[Detections, np.ndarray]:
    """Drop the truncated boxes whose object is complete in the adjacent tile.

    `tile` and `scene` are (x1, y1, x2, y2). Returns the other detections, and a mask of those among
    them that are truncated.
    """
    is_near_edge = abs(detections.boxes - tile) < EDGE_MARGIN_FRACTION * overlap
    is_truncated = is_near_edge & (tile != scene)  # (N, 4): by each of the tile's edges
    extent_from_edge = abs(detections.boxes[:, [2, 3, 0, 1]] - tile)
    fits_in_overlap = extent_from_edge < (1 - 2 * EDGE_MARGIN_FRACTION) * overlap
    keep_mask = ~(is_truncated & fits_in_overlap).any(1)
    return detections[keep_mask], is_truncated[keep_mask].any(1)


def group_by_object(detections_per_tile: Sequence[Detections], tiles: np.ndarray) -> np.ndarray:
    """Return each detection's group: the index of one detection of the same object (union-find).

    Two tiles detected the same object if their boxes match within the tiles' intersection. That
    holds for the parts of a truncated object, and never for two adjacent objects.
    """
    offsets = np.cumsum([0, *(len(tile.scores) for tile in detections_per_tile)]).tolist()
    parents = list(range(offsets[-1]))

    def find_root(index: int) -> int:
        while parents[index] != index:
            index = parents[index]
        return index

    for a, b, intersection in find_overlapping_tiles(tiles):
        pairs = match_duplicate_boxes(detections_per_tile[a], detections_per_tile[b], intersection)
        for i, j in pairs:
            parents[find_root(offsets[a] + i)] = find_root(offsets[b] + j)
    return np.array([find_root(index) for index in range(offsets[-1])], int)


def find_overlapping_tiles(tiles: np.ndarray) -> Iterator[tuple[int, int, np.ndarray]]:
    """Yield the indices and the intersection of each overlapping pair of `tiles` (N, 4)."""
    ends = np.searchsorted(tiles[:, 1], tiles[:, 3])  # `tiles` is sorted by y1
    for index, tile in enumerate(tiles):
        candidates = tiles[index + 1 : ends[index]]
        top_left = np.maximum(tile[:2], candidates[:, :2])
        bottom_right = np.minimum(tile[2:], candidates[:, 2:])
        for row in np.flatnonzero((bottom_right > top_left).all(1)).tolist():
            yield index, index + 1 + row, np.concatenate([top_left[row], bottom_right[row]])


def match_duplicate_boxes(
    a: Detections, b: Detections, region: np.ndarray
) -> Iterable[tuple[int, int]]:
    """Return the index pairs of the boxes that, clipped to `region`, are mutual best matches."""
    bounds = np.tile(region[:2], 2), np.tile(region[2:], 2)
    boxes_a, boxes_b = a.boxes.clip(*bounds), b.boxes.clip(*bounds)
    rows = np.flatnonzero((boxes_a[:, 2:] > boxes_a[:, :2]).all(1))
    columns = np.flatnonzero((boxes_b[:, 2:] > boxes_b[:, :2]).all(1))
    if not (len(rows) and len(columns)):
        return []
    iou = box_iou(boxes_a[rows], boxes_b[columns])
    iou *= a.labels[rows, None] == b.labels[columns]
    best_columns = iou.argmax(1)
    is_match = (iou.argmax(0)[best_columns] == np.arange(len(rows))) & (iou.max(1) > 0.5)
    return zip(rows[is_match].tolist(), columns[best_columns[is_match]].tolist(), strict=True)
