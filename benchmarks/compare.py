"""Run speed.py and a peer benchmark sequentially, and print a Markdown table of speed ratios.

    python benchmarks/compare.py

The default peer is peer_step.py on torchvision. --peer accepts any command that takes speed.py's
--task, --backbone and --size, takes --amp for mixed precision, and prints the same last JSON line.
With several peers, each ratio is relative to the fastest.
Other flags, such as --size 512, are passed to speed.py and to each peer.
"""

import argparse
import json
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from mgdat_kit.utils.formatting import format_table

SPEED_COMMAND = [sys.executable, str(Path(__file__).with_name("speed.py"))]
PEER_COMMAND = [
    sys.executable,
    str(Path(__file__).with_name("peer_step.py")),
    "--library",
    "torchvision",
]
PEER_MODE_FLAGS = {"float32": [], "amp": ["--amp"]}
HEADER = ["task", "precision", "ms", "MiB", "peer ms", "ratio", "--amp ms", "ratio", "min peer MiB"]


def run_benchmark(command: list[str]) -> dict[str, Any]:
    """Run `command`, and return the JSON on the last line of its output."""
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    print(line := output.splitlines()[-1], file=sys.stderr, flush=True)
    return json.loads(line)


def format_row(result: dict[str, Any], peer_results: dict[str, list[dict[str, Any]]]) -> list[str]:
    """Return the measurement cells for speed.py's `result` and the peers' results by mode."""
    cells = [f"{1000 * result['seconds_per_batch']:,.1f}", f"{result['peak_mib']:,}"]
    for mode in PEER_MODE_FLAGS:
        if mode in peer_results:
            seconds = min(peer["seconds_per_batch"] for peer in peer_results[mode])
            cells += [f"{1000 * seconds:,.1f}", f"{seconds / result['seconds_per_batch']:.2f}"]
        else:
            cells += ["", ""]
    peer_peak_mib = min(peer["peak_mib"] for peers in peer_results.values() for peer in peers)
    return [*cells, f"{peer_peak_mib:,}"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument(
        "--peer", action="append", default=[], metavar="COMMAND", help="may be repeated"
    )
    parser.add_argument(
        "--tasks", nargs="+", default=["train", "detect"], help="default: train detect"
    )
    parser.add_argument(
        "--precisions", nargs="+", default=["auto"], help="for speed.py (default: auto)"
    )
    parser.add_argument(
        "--modes",
        nargs="+",
        choices=PEER_MODE_FLAGS,
        default=[*PEER_MODE_FLAGS],
        help="for the peers (default: both)",
    )
    args, flags = parser.parse_known_args()

    peer_commands = [shlex.split(peer) for peer in args.peer] or [PEER_COMMAND]
    rows = [HEADER]
    for task in args.tasks:
        task_flags = ["--task", task, *flags]
        peer_results = {
            mode: [
                run_benchmark(peer + task_flags + PEER_MODE_FLAGS[mode]) for peer in peer_commands
            ]
            for mode in args.modes
        }
        for precision in args.precisions:
            result = run_benchmark([*SPEED_COMMAND, *task_flags, "--precision", precision])
            rows.append([task, precision, *format_row(result, peer_results)])
    print(format_table(rows, left_aligned=(0, 1), markdown=True))


if __name__ == "__main__":
    main()
