"""Run the benchmark and the paper's tables and figures, for any source and target.

    python benchmarks/reproduce.py dota10 --preset cpu
    python benchmarks/reproduce.py table5 figure6 --source nwpu --target my-images --preset cpu

dota10                   the methods and both recipes on NWPU -> DOTA10, as in Table 2
table2, table3, table4   the methods on NWPU -> DIOR*, NWPU -> HRRSD* and DIOR* -> HRRSD*
table5                   MGDAT without each alignment module
figure6, figure7         sweeps of lambda_dis and lambda_unsup
figure8                  each method's parameter count and detection speed
plus, plus-ablation      --recipe plus, and its ablations
shifts                   plus, its source-only and its oracle, on seven domain shifts
shifts-paper             the default recipe on those shifts
shifts-readings          alternatives for what the paper leaves open, on their train splits
shifts-ablation          plus's ablations, on their train splits
shifts-ingredients       the ablations that need no target, in source-only, which is faster

Other flags are passed to train.py. Runs that the same code finished are reused, interrupted runs
are resumed, and rows that differ only after burn-up share it.
"""

import argparse
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from experiments import EXPERIMENTS
from figures import draw_side_by_side, measure_efficiency, plot_sweep
from mgdat_kit.data.builtin_datasets import resolve_data_root
from mgdat_kit.settings import Settings, find_unused_settings, make_settings
from mgdat_kit.training.command_line import parse_settings
from mgdat_kit.utils.device import configure_allocator
from mgdat_kit.utils.errors import InputError, exit_on_user_error
from mgdat_kit.utils.files import read_json
from shared_runs import Evaluation, assign_run_directory, run_all
from shifts import SHIFTS, UNSPLIT_SHIFT, get_shift_title, prepare_shift
from tables import format_results_table, format_shifts_table

# Row name -> shift title -> one evaluation per seed. Without shifts, the only title is "".
Plan = dict[str, dict[str, list[Evaluation]]]


def make_plan(name: str, args: argparse.Namespace, train_flags: Sequence[str]) -> Plan:
    """List the evaluations of experiment `name` that the command line selects."""
    experiment = EXPERIMENTS[name]
    split = args.split or experiment.split
    source, target = experiment.datasets
    overrides, _ = parse_settings(["--source", source, "--target", target, *train_flags])
    datasets_by_title: dict[str, dict[str, Any]] = {"": {}}
    if experiment.on_shifts:
        if (overrides["source"], overrides["target"]) != ([source], target):
            raise InputError(f"{name} defines its own datasets: omit --source and --target")
        data_root = resolve_data_root(overrides.get("data_root"))
        datasets_by_title = {
            get_shift_title(shift): prepare_shift(shift, data_root, args.out)
            for shift in args.shifts
            if not (shift == UNSPLIT_SHIFT and split == "train")
        }

    plan: Plan = {}
    for row, row_overrides in experiment.rows.items():
        if args.rows and row not in args.rows:
            continue
        for title, datasets in datasets_by_title.items():
            if title == get_shift_title(UNSPLIT_SHIFT) and row_overrides.get("method") == "oracle":
                continue
            for seed in args.seeds:
                settings = make_row_settings(overrides, datasets | row_overrides | {"seed": seed})
                settings = assign_run_directory(settings, args.out, "row")
                evaluation = Evaluation(settings, split, includes_source=not experiment.on_shifts)
                plan.setdefault(row, {}).setdefault(title, []).append(evaluation)
    return plan


def make_row_settings(overrides: dict[str, Any], row_overrides: dict[str, Any]) -> Settings:
    """Apply each command-line override, such as --threshold, only if the row's method uses it."""
    unused = find_unused_settings(make_settings(overrides, **row_overrides))
    used_overrides = {name: value for name, value in overrides.items() if name not in unused}
    return make_settings(**used_overrides | row_overrides)


def load_result(evaluation: Evaluation) -> dict[str, Any]:
    result = read_json(evaluation.result_path)
    if result["mAP"] is None:
        raise InputError(f"{evaluation.settings.target} has no labelled images to evaluate")
    return result


def build_report(name: str, plan: Plan, output_directory: Path) -> str:
    """Return the table of experiment `name`, and write its figure into `output_directory`."""
    experiment = EXPERIMENTS[name]
    first_settings = {row: next(iter(plan[row].values()))[0].settings for row in plan}
    if name == "figure8":
        return measure_efficiency(first_settings, output_directory / "figure8.png")
    results_by_shift = {
        row: {title: list(map(load_result, seeds)) for title, seeds in by_title.items()}
        for row, by_title in plan.items()
    }
    if experiment.on_shifts:
        return format_shifts_table(results_by_shift)

    results = {row: by_title[""] for row, by_title in results_by_shift.items()}
    if experiment.sweep:
        plot_sweep(results, experiment.sweep, output_directory / f"{name}.png")
    if experiment.figure_name:
        draw_side_by_side(first_settings, output_directory / f"{experiment.figure_name}.jpg")
    settings = next(iter(first_settings.values()))
    has_paper_datasets = (
        settings.source[0].lower(),
        settings.target.lower(),
    ) == experiment.datasets
    paper_map = dict(zip(experiment.rows, experiment.paper_map, strict=False))
    return format_results_table(results, paper_map if has_paper_datasets else {})


def format_row_names(name: str) -> str:
    return f"  {name}: {shlex.join(EXPERIMENTS[name].rows)}"


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="rows:\n" + "\n".join(map(format_row_names, EXPERIMENTS)),
        formatter_class=argparse.RawTextHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("experiments", nargs="+", choices=EXPERIMENTS, metavar="EXPERIMENT", help="listed above")
    add("--seeds", nargs="+", type=int, default=[0, 1, 2], metavar="N", help="default: 0 1 2")
    add("--rows", nargs="+", default=[], metavar="NAME", help="only these rows, listed below")
    add("--shifts", nargs="+", choices=SHIFTS, default=list(SHIFTS), help="only these targets")
    add("--split", choices=["train", "test"], help="the split to evaluate; tune on train only")
    add("--jobs", type=int, default=1, choices=range(1, 65), metavar="N", help="parallel runs")
    add("--out", type=Path, default="runs/reproduce", metavar="DIR", help="default: %(default)s")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser()
    args, train_flags = parser.parse_known_args(argv)
    configure_allocator()
    plans = {name: make_plan(name, args, train_flags) for name in args.experiments}
    if not all(plans.values()) or set(args.rows).difference(*plans.values()):
        row_names = "\n".join(map(format_row_names, plans))
        parser.error(f"--rows takes at least one row of each experiment:\n{row_names}")

    args.out.mkdir(parents=True, exist_ok=True)
    trained_rows = [row for name in plans if name != "figure8" for row in plans[name].values()]
    evaluations = [cell for row in trained_rows for seeds in row.values() for cell in seeds]
    run_all(evaluations, args.jobs)
    for name, plan in plans.items():
        report = f"## {name}\n\n{build_report(name, plan, args.out)}"
        (args.out / f"{name}.md").write_text(report, "utf-8")
        print(report)


if __name__ == "__main__":
    with exit_on_user_error():
        main()
