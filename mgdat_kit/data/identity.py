"""Image identities, by which a model recognizes the images that it was trained on.

An identity is a hash of the file's content. It survives renaming and moving, and reveals no name.
"""

import functools
import hashlib
import os
from collections.abc import Collection, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mgdat_kit.images.cache import get_file_version
from mgdat_kit.utils.errors import ImageReadError

# At most 1 MiB of a file is read, so that a dataset of many gigabytes is hashed in seconds.
BLOCK_BYTES = 64 << 10
MAX_BLOCK_COUNT = 16
IDENTITY_LENGTH = 32  # hexadecimal digits


@functools.lru_cache(maxsize=1 << 18)
def _hash_content(path: Path, file_version: Hashable) -> str:
    """Hash the file's length and content. `file_version` invalidates the cached result.

    Of a file with over MAX_BLOCK_COUNT blocks, evenly spaced ones from first to last are hashed.
    """
    file_bytes = path.stat().st_size
    digest = hashlib.sha256(file_bytes.to_bytes(8, "little"))
    with path.open("rb") as file:
        if file_bytes <= MAX_BLOCK_COUNT * BLOCK_BYTES:
            digest.update(file.read())
        else:
            for block_index in range(MAX_BLOCK_COUNT):
                file.seek((file_bytes - BLOCK_BYTES) * block_index // (MAX_BLOCK_COUNT - 1))
                digest.update(file.read(BLOCK_BYTES))
    return digest.hexdigest()[:IDENTITY_LENGTH]


def migrate_image_identity(stem_and_size: str) -> str:
    """Hash an identity of checkpoint formats 1 and 2, which is "<file stem>:<size in bytes>"."""
    digest = hashlib.sha256(stem_and_size.encode(errors="surrogatepass"))
    return digest.hexdigest()[:IDENTITY_LENGTH]


def _compute_name_identity(path: Path) -> str:
    file_bytes = os.path.getsize(path) if os.path.exists(path) else 0
    return migrate_image_identity(f"{path.stem}:{file_bytes}")


def compute_image_identity(path: Path) -> str:
    """Return the identity of the image file at `path`."""
    try:
        return _hash_content(path, get_file_version(path))
    except (
        OSError,
        ImageReadError,
    ):  # The file has no content to hash. Its reader reports the error.
        return _compute_name_identity(path)


def compute_image_identities(paths: Iterable[Path]) -> list[str]:
    """Return the identity of each of `paths`, reading the files in parallel."""
    with ThreadPoolExecutor() as executor:
        return list(executor.map(compute_image_identity, paths))


def contains_image(identities: Collection[str], path: Path) -> bool:
    """Return whether `identities`, which may be migrated ones, include the image at `path`."""
    return compute_image_identity(path) in identities or _compute_name_identity(path) in identities
