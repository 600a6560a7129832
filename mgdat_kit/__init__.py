"""Data loading, training infrastructure, inference and evaluation for MGDAT."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from mgdat_kit.utils.scripts import import_script
from mgdat_kit.utils.version import VERSION

if TYPE_CHECKING:
    from mgdat_kit.inference.detector import Detector
    from mgdat_kit.utils.errors import InputError

# By default, OpenMP threads busy-wait for milliseconds between operations, which starves the
# working thread on a loaded machine. OpenMP reads the variable once, when torch is imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")

__version__ = VERSION
__all__ = ["Detector", "InputError", "evaluate", "train"]
_MODULE_BY_EXPORT = {
    "Detector": "mgdat_kit.inference.detector",
    "InputError": "mgdat_kit.utils.errors",
}
_PUBLIC_SUBMODULES = {"augment", "baselines", "checkpoint", "images", "methods", "tiles"}


def train(*, resume: bool = False, **settings: Any) -> dict[str, Any]:
    """Train and evaluate as train.py does, and return the contents of results.json.

    Each flag is a keyword argument, such as `batch_size=4` or `pfa=False`; --from is `start_from`.
    Raises `InputError` for invalid input, and `KeyboardInterrupt` once Ctrl-C has saved the run.
    """
    script = import_script("train")
    resolved_settings = script.resolve_settings(settings, resume)
    with script.distributed.join_process_group(resolved_settings.device):
        return script.train(resolved_settings, resume)


def evaluate(
    run: str | os.PathLike | None = None, data: str | os.PathLike | None = None, **options: Any
) -> dict[str, Any]:
    """Evaluate a run or model file on the dataset `data`, and return what --json prints.

    Each flag of evaluate.py is a keyword argument. Raises `InputError` for invalid input.
    """
    return import_script("evaluate").evaluate(run, data, **options)


def __getattr__(name: str) -> Any:
    """Import an export or a public submodule on first access (PEP 562)."""
    if name in _MODULE_BY_EXPORT:
        return getattr(importlib.import_module(_MODULE_BY_EXPORT[name]), name)
    if name in _PUBLIC_SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
