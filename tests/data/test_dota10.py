"""The tiles and annotations of DOTA10."""

from pathlib import Path

from mgdat_kit.annotations.voc import read_voc
from mgdat_kit.data.dota10 import format_tile_annotation, select_tile
from mgdat_kit.structures import Sample


def make_scene(*objects):
    return Sample("P0007", Path("P0007.txt")).with_objects(objects)


def test_tile_is_placed_on_eligible_object_of_highest_priority():
    scene = make_scene(
        ("ship", (100, 100, 120, 120), False),
        ("plane", (2000, 1000, 2100, 1100), False),
        ("storage-tank", (100, 2000, 150, 2050), True),  # difficult
        ("ground-track-field", (0, 0, 900, 300), False),  # wider than a tile
    )
    # From an independent implementation. The random draws are part of the benchmark's definition.
    assert select_tile(scene, (3000, 3000)) == (1483, 616, 2283, 1416)


def test_tile_is_clipped_to_small_scene():
    scene = make_scene(("ship", (100, 100, 120, 120), False))
    assert select_tile(scene, (500, 300)) == (0, 0, 500, 300)


def test_scene_without_eligible_object_has_no_tile():
    assert select_tile(make_scene(), (500, 300)) is None
    assert select_tile(make_scene(("ship", (100, 100, 120, 120), True)), (500, 300)) is None


def test_truncated_boxes_are_kept_marked_difficult_or_dropped_by_visible_fraction(tmp_path):
    scene = make_scene(
        ("plane", (70, 200, 170, 300), False),  # 70% is in the tile
        ("small-vehicle", (50, 200, 150, 300), False),  # 50%
        ("ship", (5, 200, 105, 300), False),  # 5%
        ("harbor", (300, 300, 400, 400), True),
    )
    path = tmp_path / "tile.xml"
    path.write_text(format_tile_annotation(scene, tile=(100, 100, 900, 900)))
    sample = read_voc(path)
    assert sample.classes == ["airplane", "vehicle", "harbor"]
    assert sample.boxes.tolist() == [[0, 100, 70, 200], [0, 100, 50, 200], [200, 200, 300, 300]]
    assert sample.difficult.tolist() == [False, True, True]
