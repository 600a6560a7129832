"""The `mgdat` command, which runs the root scripts of an installed package."""

import runpy
import sys

from mgdat_kit.utils.scripts import COMMANDS, get_script_directory
from mgdat_kit.utils.version import get_version_info


def main() -> None:
    if sys.argv[1:] == ["--version"]:
        print(", ".join(f"{name} {value}" for name, value in get_version_info().items() if value))
        return
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        print(f"usage: mgdat {{{','.join(COMMANDS)}}} [--help] ...\n       mgdat --version")
        sys.exit(0 if sys.argv[1:] in (["--help"], ["-h"]) else 2)
    command = sys.argv.pop(1)
    sys.path.insert(0, str(get_script_directory()))  # as `python train.py` does
    sys.argv[0] = f"mgdat {command}"
    runpy.run_module(command, run_name="__main__")


if __name__ == "__main__":
    main()
