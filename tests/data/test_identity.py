"""Image identities."""

import numpy as np
import pytest
from PIL import Image

import data
from helpers import make_tiny_settings, write_files
from mgdat_kit.data.identity import compute_image_identity, contains_image, migrate_image_identity
from mgdat_kit.data.resize_policy import compute_resize_params


@pytest.mark.parametrize("byte_count", [1000, 3 << 20])
def test_identity_depends_on_content_and_not_on_path(tmp_path, byte_count):
    content = np.random.default_rng(0).bytes(byte_count)
    files = {
        "a/tile.tif": content,
        "b/renamed.tif": content,
        "c/tile.tif": b"header" + content[6:],
        "d/tile.tif": content[:-6] + b"footer",
    }
    write_files(tmp_path, files)
    identities = {compute_image_identity(tmp_path / "a/tile.tif")}
    matches = [contains_image(identities, tmp_path / name) for name in files]
    assert matches == [True, True, False, False]


def test_identity_changes_when_file_is_replaced(tmp_path):
    path = write_files(tmp_path, {"a.tif": b"first", "b.tif": b"other"}) / "a.tif"
    identities = {compute_image_identity(path)}
    (tmp_path / "b.tif").replace(path)
    assert not contains_image(identities, path)


def test_migrated_identity_matches_stem_and_size_without_containing_them(tmp_path):
    write_files(tmp_path, {"site.tif": b"12345", "other/site.tif": b"123456"})
    identity = migrate_image_identity("site:5")
    assert "site" not in identity
    assert contains_image({identity}, tmp_path / "site.tif")
    assert not contains_image({identity}, tmp_path / "other/site.tif")


def test_tiles_with_equal_names_and_sizes_keep_their_dataset_scale(tmp_path):
    for site, color in {"a": "red", "b": "green", "c": "blue"}.items():
        write_files(tmp_path / site, {"tile.txt": "0 .5 .5 .3 .3", "classes.txt": "ship"})
        Image.new("RGB", (64, 64), color).save(tmp_path / site / "tile.bmp")
    sources = [str(tmp_path / "a"), str(tmp_path / "b")]
    settings = make_tiny_settings(
        {"source": sources, "source_scale": [1, 2], "method": "source-only"}
    )
    policies = data.load_task(settings).resize_policies
    factors = [
        compute_resize_params(policies, tmp_path / site / "tile.bmp", (64, 64), 0).factor
        for site in "abc"
    ]
    assert factors == [1, 2, 1]
