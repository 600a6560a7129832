"""metrics.jsonl: one JSON object for each training step."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mgdat_kit.utils.errors import InputError

METRICS_FILE = "metrics.jsonl"
LINE_PREFIX = b'{"step": '
LINE_PATTERN = re.compile(re.escape(LINE_PREFIX) + rb"(\d+)\b.*\}\n")


def append_metrics(path: Path, step: int, metrics: Mapping[str, Any]) -> None:
    with path.open("ab") as file:
        file.write(json.dumps({"step": step, **metrics}).encode() + b"\n")


def read_metrics_log(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def is_incomplete_line(line: bytes) -> bool:
    """Return whether `line` is what an interrupted `append_metrics` leaves."""
    start = line.rstrip(b"\0")[: len(LINE_PREFIX)]  # A power failure can leave NUL bytes.
    return LINE_PREFIX.startswith(start) and not line.endswith(b"\n")


def truncate_metrics_log(path: Path, last_step: int) -> None:
    """Drop the lines after `last_step`, and an incomplete last line. Create the file if absent."""
    with path.open("a+b") as file:
        file.seek(0)
        kept_byte_count = 0
        for line_number, line in enumerate(file, 1):
            match = LINE_PATTERN.fullmatch(line)
            if match and int(match[1]) <= last_step:
                kept_byte_count = file.tell()
            elif not (match or is_incomplete_line(line)):
                raise InputError(
                    f"line {line_number} of {path} was not written by train.py: "
                    "rename or move the file, then repeat the command with --resume"
                )
        if kept_byte_count < file.tell():
            file.truncate(kept_byte_count)
