"""An exclusive lock on a directory."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from mgdat_kit.utils.errors import InputError
from mgdat_kit.utils.logging import logger

LOCK_FILE = ".lock"


@contextmanager
def acquire_lock(directory: Path) -> Iterator[None]:
    """Lock `directory`, or raise `InputError` if it is locked. The lock ends with its process."""
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(directory / LOCK_FILE, timeout=0))
        except Timeout as error:
            raise InputError(
                f"another process is using {directory}: stop it, or give another --out"
            ) from error
        except PermissionError:
            raise
        except (OSError, NotImplementedError):
            logger.warning(
                f"{directory} cannot be locked on its file system: "
                "make sure that only one process uses it"
            )
        yield
