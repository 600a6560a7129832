"""Listing, reading and writing files."""

import gc
import hashlib
import json
import os
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from mgdat_kit.utils.errors import InputError, wrap_parse_errors
from mgdat_kit.utils.logging import logger

DETECTIONS_INFO = {"description": "MGDAT detections"}  # The first entry of detections.json.
DETECTION_OUTPUTS = {"pictures", "geojson", "detections.json", "detections.geojson", "counts.csv"}
JOURNAL_FILE = ".finished.jsonl"  # The images that detect.py has processed.
OUTPUT_MARKER = ".mgdat-output"  # Records the files that a command wrote in its output directory.
IGNORED_NAME_PATTERN = re.compile(r"^[.~]|^__MACOSX$|~$")  # Hidden and temporary files.


@contextmanager
def disable_garbage_collection() -> Iterator[None]:
    """Suspend the cyclic collector, whose passes dominate the allocation of many small objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def normalize_name(name: str) -> str:
    """Return a key that ignores letter case and Unicode normalization (macOS stores NFD)."""
    return unicodedata.normalize("NFC", name).casefold()


def is_detections_file(path: Path) -> bool:
    """Return whether `path` is a COCO file that detect.py wrote."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return DETECTIONS_INFO["description"].encode() in file.read(200)


def is_run_directory(names: Collection[str]) -> bool:
    """Return whether the directory whose entries are `names` is a training run's."""
    return "settings.json" in names and ("checkpoint.pt" in names or "metrics.jsonl" in names)


def list_files(root: Path, problems: list[str] | None = None) -> list[Path]:
    """List the files below `root`, sorted by name, each directory's before its subdirectories'.

    Skips hidden and temporary files, run directories, detect.py's output and redundant symlinks.
    A subdirectory that cannot be opened is reported in `problems`, or else logged as a warning.
    """
    files: list[Path] = []
    report_problem = logger.warning if problems is None else problems.append

    def visit_directory(directory: Path, ancestors: list[Path]) -> None:
        try:
            is_directory = scan_directory(directory)
            has_detections = is_detections_file(directory / "detections.json")
        except OSError as error:
            if directory == root:
                raise
            report_problem(f"{directory} cannot be opened, so it is skipped: {error.strerror}")
            return
        if directory != root and is_run_directory(is_directory):
            return
        names = sorted(name for name in is_directory if not IGNORED_NAME_PATTERN.search(name))
        if JOURNAL_FILE in is_directory:
            names = [name for name in names if name not in DETECTION_OUTPUTS]
        elif has_detections:  # A copy of an output directory, without its hidden files.
            names = [name for name in names if name not in ("pictures", "geojson")]
        files.extend(directory / name for name in names if not is_directory[name])
        for child in (directory / name for name in names if is_directory[name]):
            if not is_redundant_symlink(child, ancestors):
                visit_directory(child, [*ancestors, child.resolve()])

    visit_directory(root, [root.resolve()])
    return files


def scan_directory(directory: Path) -> dict[str, bool]:
    """Map the name of each entry of `directory` to whether it is a directory."""
    with os.scandir(directory) as entries:
        return {
            # DirEntry.is_dir() needs no system call, but raises for a symlink loop.
            entry.name: os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
            for entry in entries
        }


def is_redundant_symlink(directory: Path, ancestors: list[Path]) -> bool:
    """Return whether `directory` is a symlink that forms a cycle or repeats a listed directory.

    `ancestors` are the resolved directories from the root of the listing to its parent.
    """
    target, root = directory.resolve(), ancestors[0]
    if any(ancestor.is_relative_to(target) for ancestor in ancestors):
        return True
    if not (directory.is_symlink() and target.is_relative_to(root)):
        return False
    return not any(map(IGNORED_NAME_PATTERN.search, target.relative_to(root).parts))


def filter_by_suffix(files: Iterable[Path], *suffixes: str) -> list[Path]:
    """Return the `files` that have one of the lowercase `suffixes`, in any letter case."""
    return [file for file in files if file.suffix.lower() in suffixes]


def read_lines(path: Path) -> list[str]:
    """Return the stripped lines of a UTF-8 file, without trailing blank lines."""
    with wrap_parse_errors(path, "UTF-8 text"):
        text = path.read_text("utf-8-sig")
    return [line.strip() for line in text.rstrip().splitlines()]


def read_json(path: Path) -> Any:
    with wrap_parse_errors(path, "a JSON file"):
        return json.loads(path.read_bytes())


def write_atomic(path: Path, write: Callable[[IO[bytes]], Any]) -> None:
    """Replace `path` with the output of `write(file)`. On failure, `path` is unchanged."""
    name_hash = hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]
    temporary_path = path.with_name(f".{name_hash}.partial")  # `path.name` may be at the limit.
    try:
        with temporary_path.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save raises either for a full disk.
        advice = "is the disk full? Any earlier copy is intact."
        raise InputError(f"could not write {path}; {advice} ({error})") from error
    finally:
        temporary_path.unlink(missing_ok=True)


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    write_atomic(path, lambda file: file.write(json.dumps(value, indent=indent).encode() + b"\n"))
