"""Access to the root scripts, which a wheel installs in mgdat_kit/scripts."""

import functools
import importlib
import sys
from pathlib import Path
from types import ModuleType

COMMANDS = ("train", "evaluate", "detect", "data", "demo")


def get_script_directory() -> Path:
    package_directory = Path(__file__).parents[1]
    installed_directory = package_directory / "scripts"
    return installed_directory if installed_directory.is_dir() else package_directory.parent


@functools.cache
def import_script(name: str) -> ModuleType:
    """Import the root script `name`, leaving `sys.path` and the caller's modules unchanged.

    The scripts import each other as `data` and `evaluate`, which the caller may use for others.
    """
    caller_modules = {key: sys.modules.pop(key) for key in COMMANDS if key in sys.modules}
    script_directory = str(get_script_directory())
    sys.path.insert(0, script_directory)
    try:
        return importlib.import_module(name)
    finally:
        sys.path.remove(script_directory)
        for key in COMMANDS:
            sys.modules.pop(key, None)
        sys.modules.update(caller_modules)
