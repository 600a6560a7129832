"""Data loading in background threads."""

import pytest

from mgdat_kit.utils.prefetch import prefetch, read_ahead


@pytest.mark.parametrize("workers", [0, 1, 4])
def test_prefetch_keeps_the_order(workers):
    assert list(prefetch(lambda x: x * x, range(20), workers)) == [x * x for x in range(20)]


def test_read_ahead_consumes_at_most_depth_extra_items():
    items = iter(range(100))
    prefetched = read_ahead(items, depth=4)
    assert next(prefetched) == 0
    del prefetched  # This waits for the thread.
    assert next(items) == 1 + 4
