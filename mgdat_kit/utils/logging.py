"""The package's logger, which writes progress messages and warnings to standard error.

`logging.getLogger("mgdat").setLevel(logging.WARNING)` hides the progress messages.
"""

import logging
import sys

from tqdm import tqdm

from mgdat_kit.utils.formatting import escape_control_characters


class ConsoleHandler(logging.Handler):
    """Write records above any progress bar, with a level prefix for warnings and errors."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        message = escape_control_characters(self.format(record), keep_newlines=True)
        tqdm.write(prefix + message, file=sys.stderr)


logger = logging.getLogger("mgdat")
logger.addHandler(ConsoleHandler())
logger.propagate = False  # An application's root handler would print each record again.
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
