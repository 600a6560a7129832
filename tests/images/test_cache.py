from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from mgdat_kit.images import cache, open_image, pillow_reader


@pytest.fixture(autouse=True)
def image_cache(monkeypatch):
    monkeypatch.setattr(pillow_reader, "IMAGE_CACHE", empty_cache := cache.LRUCache())
    return empty_cache


def write_noise_image(path, seed=0):
    pixels = np.random.default_rng(seed).integers(256, size=(160, 200, 3), dtype="u1")
    Image.fromarray(pixels).save(path)
    return path


def read_pixel_bytes(path, size=(200, 160)):
    with open_image(path) as image:
        return image.read((0, 0, *image.size), size).tobytes()


def test_image_is_cached_on_its_second_read(tmp_path, image_cache, monkeypatch):
    expected = read_pixel_bytes(path := write_noise_image(tmp_path / "a.jpg"))
    assert image_cache.total_bytes == cache.ENTRY_OVERHEAD_BYTES
    read_pixel_bytes(path)
    # Any further decoding would raise AttributeError.
    monkeypatch.delattr(pillow_reader.PillowReader, "convert_to_upright_rgb")
    assert read_pixel_bytes(path) == expected


def test_pixels_do_not_depend_on_earlier_reads(tmp_path):
    path = write_noise_image(tmp_path / "a.jpg")
    with Image.open(path) as full_image, Image.open(path) as draft_image:
        draft_image.draft(None, (50, 40))
        resized = draft_image.resize((40, 32), Image.Resampling.BILINEAR)
        expected = {(200, 160): full_image.tobytes(), (40, 32): resized.tobytes()}
    for size in [*expected] * 3:
        assert read_pixel_bytes(path, size) == expected[size]


def test_modified_file_is_decoded_again(tmp_path):
    path = write_noise_image(tmp_path / "a.png")
    assert read_pixel_bytes(path) == read_pixel_bytes(path)
    Image.new("RGB", (200, 160), (1, 2, 3)).save(path)
    assert read_pixel_bytes(path) == bytes([1, 2, 3]) * 200 * 160


def test_concurrent_reads_respect_the_size_limit(tmp_path, image_cache, monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 300_000)  # Two images of 128,000 bytes.
    paths = [write_noise_image(tmp_path / f"{seed}.png", seed) for seed in range(5)]
    expected = [read_pixel_bytes(path) for path in paths]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read_pixel_bytes, paths * 20)) == expected * 20
    assert (
        image_cache.total_bytes
        == sum(map(cache.estimate_entry_bytes, image_cache.entries.values()))
        <= 300_000
    )
