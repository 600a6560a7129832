"""A process-wide cache of decoded pixels, since training reads many crops from each scene."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from mgdat_kit.images.decoding import wrap_decoder_errors

MAX_CACHE_BYTES = 1 << 30
ENTRY_OVERHEAD_BYTES = 1024  # An estimate for the key and the Python objects.
T = TypeVar("T")


def get_file_version(path: Path) -> Hashable:
    """Return a cache key that changes when the image file is modified or replaced."""
    with wrap_decoder_errors(path):
        status = path.stat()
    return str(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def estimate_entry_bytes(value: Any) -> int:
    pixel_bytes = 0
    if isinstance(value, Image.Image):
        pixel_bytes = 4 * value.width * value.height  # Pillow pads RGB to four bytes.
    elif isinstance(value, np.ndarray):
        pixel_bytes = value.nbytes
    return ENTRY_OVERHEAD_BYTES + pixel_bytes


class LRUCache:
    """A thread-safe least-recently-used cache of at most `MAX_CACHE_BYTES`."""

    def __init__(self) -> None:
        # A value of None marks a key that was requested but whose value was not stored.
        self.entries: OrderedDict[Hashable, Any] = OrderedDict()
        self.total_bytes = 0
        self.lock = threading.Lock()

    def get(self, key: Hashable, compute: Callable[[], T], cache_immediately: bool = False) -> T:
        """Return the cached value of `key`, or else `compute()`.

        Unless `cache_immediately` is set, a value is stored only on its second request, so that a
        single pass over a dataset retains no pixels.
        """
        with self.lock:
            was_requested = key in self.entries
            if was_requested:
                self.entries.move_to_end(key)
                if self.entries[key] is not None:
                    return self.entries[key]
        value = compute()  # Outside the lock, so that threads decode in parallel.
        fits_in_cache = estimate_entry_bytes(value) <= MAX_CACHE_BYTES
        self.put(key, value if fits_in_cache and (was_requested or cache_immediately) else None)
        return value

    def peek(self, key: Hashable) -> Any:
        """Return the cached value of `key` or None, without recording a request."""
        with self.lock:
            return self.entries.get(key)

    def put(self, key: Hashable, value: Any) -> None:
        with self.lock:
            if key in self.entries:
                self.total_bytes -= estimate_entry_bytes(self.entries.pop(key))
            self.entries[key] = value
            self.total_bytes += estimate_entry_bytes(value)
            while self.total_bytes > MAX_CACHE_BYTES:
                _, evicted_value = self.entries.popitem(last=False)
                self.total_bytes -= estimate_entry_bytes(evicted_value)


IMAGE_CACHE = LRUCache()
