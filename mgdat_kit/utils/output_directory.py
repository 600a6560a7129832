"""A command's output directory: it has one owner, and never replaces a user's file.

The marker file at the top names the command on its first line. Each later line holds the SHA-256
and the name of a file that the command wrote. A file without such a line was created or edited by
the user.
"""

import hashlib
import json
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from mgdat_kit.utils.errors import InputError
from mgdat_kit.utils.files import OUTPUT_MARKER, write_atomic
from mgdat_kit.utils.locking import acquire_lock

HASH_CHUNK_BYTES = 2**20


def read_marker(path: Path) -> list[str]:
    """Return the lines of the marker in directory `path`; none if it has no marker."""
    marker = path / OUTPUT_MARKER
    return marker.read_text("ascii", errors="replace").splitlines() if marker.exists() else []


def format_marker_entry(name: str, path: Path) -> str:
    """Return the marker line that pairs `name` with the contents of the file at `path`."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(HASH_CHUNK_BYTES):
            digest.update(chunk)
    return f"{digest.hexdigest()} {json.dumps(name)}"


class OutputDirectory:
    """Writes the files of a directory that `open_output_directory` has locked.

    A file's `name` is its path relative to the directory, with "/" as the separator.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._entries = set(read_marker(path))

    def is_replaceable(self, name: str) -> bool:
        """Return whether the file `name` is absent, or exactly as this command wrote it."""
        path = self.path / name
        if not path.exists():
            return True
        return path.is_file() and format_marker_entry(name, path) in self._entries

    def check_replaceable(self, *names: str) -> None:
        """Raise `InputError` if the user created or edited one of the files `names`."""
        for name in names:
            if not self.is_replaceable(name):
                raise InputError(
                    f"{self.path / name} was created or edited by another program and would be "
                    "overwritten: rename or move it, then repeat the command with --resume"
                )

    def write(self, name: str, write_contents: Callable[[IO[bytes]], Any]) -> None:
        """Atomically create or replace the file `name` with what `write_contents(file)` writes."""

        def write_and_record(file: IO[bytes]) -> None:
            write_contents(file)
            file.flush()
            # Recorded before the rename, so that a kill leaves no unrecorded file.
            self._record(format_marker_entry(name, Path(file.name)))

        self.check_replaceable(name)
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomic(path, write_and_record)

    def write_json(self, name: str, value: Any, indent: int | None = 2) -> None:
        self.write(name, lambda file: file.write(json.dumps(value, indent=indent).encode() + b"\n"))

    def remove(self, name: str) -> None:
        """Delete the file `name`, unless the user created or edited it."""
        if self.is_replaceable(name):
            (self.path / name).unlink(missing_ok=True)

    def adopt(self, name: str) -> None:
        """Treat the current contents of the file `name` as written by this command."""
        self._record(format_marker_entry(name, self.path / name))

    def _record(self, entry: str) -> None:
        with (self.path / OUTPUT_MARKER).open("a", encoding="ascii") as marker:
            marker.write("\n" + entry)  # The leading newline terminates a truncated line.
        self._entries.add(entry)


def check_ownership(path: Path, command: str, resume: bool, is_released: bool = False) -> None:
    """Raise `InputError` unless `path` is empty or, with `resume`, belongs to `command`."""
    marker_lines = read_marker(path)
    has_visible_files = any(not entry.name.startswith(".") for entry in path.glob("*"))
    if not (marker_lines or has_visible_files or is_released):
        return
    is_owner = marker_lines[0] == command if marker_lines else is_released
    if not is_owner:
        raise InputError(
            f"{path} is not empty, and is not an output directory of {command}.py: "
            "give another --out"
        )
    if not resume:
        raise InputError(f"{path} is not empty: add --resume to continue, or give another --out")


@contextmanager
def open_output_directory(
    path: Path, command: str, resume: bool, released_files: Collection[str] | None = None
) -> Iterator[OutputDirectory]:
    """Create and lock the output directory `path` of `command`, such as "train".

    It must be empty or, with `resume`, have been written by `command`. Earlier releases recorded
    no hashes: a caller that recognizes such a directory passes the names of the files that it
    may replace there as `released_files`.
    """
    is_released = released_files is not None
    check_ownership(path, command, resume, is_released)  # before anything is created in it
    path.mkdir(parents=True, exist_ok=True)
    with acquire_lock(path):
        check_ownership(path, command, resume, is_released)  # another process may have been first
        if not read_marker(path):
            names = [name for name in released_files or () if (path / name).is_file()]
            lines = [command, *(format_marker_entry(name, path / name) for name in names)]
            write_atomic(path / OUTPUT_MARKER, lambda file: file.write("\n".join(lines).encode()))
        yield OutputDirectory(path)
