"""Error types, and their conversion to one-line messages in the commands."""

import importlib
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from mgdat_kit.utils.formatting import escape_control_characters

# What a parser raises for malformed input, such as a missing key or a value of the wrong type.
PARSE_ERRORS = (
    OSError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    SyntaxError,
    OverflowError,
    RecursionError,
)


class InputError(Exception):
    """An error that the user can correct. The message names the file or flag, and the remedy."""


class ImageReadError(InputError):
    """An image file is missing, corrupt or cannot be opened."""


@contextmanager
def wrap_parse_errors(path: Path, description: str) -> Iterator[None]:
    """Convert `PARSE_ERRORS` to `InputError("{path} is not {description}: {cause}")`.

    Wrap only the parser's call: a programming error in the block would be blamed on the file.
    """
    try:
        yield
    except PARSE_ERRORS as error:
        cause = str(error)
        if isinstance(error, KeyError):
            cause = f"{error} is missing"
        elif isinstance(error, RecursionError):
            cause = "it is nested too deeply"
        raise InputError(f"{path} is not {description}: {cause}") from error


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Exit without a traceback on invalid input, an OS error, memory exhaustion or Ctrl-C."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        yield
    except (InputError, OSError) as error:
        sys.exit(escape_control_characters(f"error: {error}", keep_newlines=True))
    except (MemoryError, RuntimeError) as error:
        is_allocation_failure = re.search("out of memory|allocate memory", str(error))
        if not (is_allocation_failure or isinstance(error, MemoryError)):
            raise
        sys.exit("error: out of memory. Close other jobs, or lower --size, --crop or --batch-size.")
    except KeyboardInterrupt:
        sys.exit(130)


def format_flag(setting: str) -> str:
    """Return the command-line flag of a setting: `--batch-size` for `batch_size`."""
    return "--" + setting.replace("_", "-")


def import_optional(module: str, package: str, purpose: str) -> ModuleType:
    """Import `module`, or raise an `InputError` that says that `purpose` needs `package`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"{purpose} needs {package}: pip install {package}") from error
