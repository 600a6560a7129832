"""Time train.py's steps on real images: start-up time, data loading stalls and peak memory.

Takes train.py's flags, such as --iterations 600, and writes nothing. The last line printed is JSON.
"""

import time

START_TIME = time.perf_counter()

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import data
import train
from mgdat_kit.settings import make_settings
from mgdat_kit.training.command_line import parse_settings
from mgdat_kit.training.run_metadata import build_run_metadata
from mgdat_kit.utils.device import configure_allocator, select_device
from speed import get_peak_memory_mib


def main() -> None:
    settings = make_settings(**parse_settings(description=__doc__)[0])
    configure_allocator()
    device, task = select_device(settings.device), data.load_task(settings)
    build_run_metadata(settings, task)
    models = train.Models(settings, len(task.classes), device)
    update = train.make_update(models, train.make_optimizer(models))
    steps = range(1, settings.iterations + 1)

    wait_seconds, step_seconds, peak_mib, step_start = [], [], [], time.perf_counter()
    setup_seconds = step_start - START_TIME
    for step, source, target in data.iterate_batches(settings, task, steps, device):
        wait_seconds.append(time.perf_counter() - step_start)
        update(step, source, target)
        step_seconds.append(time.perf_counter() - step_start)
        peak_mib.append(get_peak_memory_mib(device))
        step_start = time.perf_counter()

    result: dict[str, object] = {"seconds_to_first_step": round(setup_seconds + wait_seconds[0], 1)}
    stages = {
        "burn_up": range(settings.burn_up),
        "after": range(settings.burn_up, settings.iterations),
    }
    for name, stage in stages.items():
        if timed_steps := stage[min(10, len(stage) // 2) :]:  # Skip compilation.
            total_seconds = sum(step_seconds[index] for index in timed_steps)
            total_wait_seconds = sum(wait_seconds[index] for index in timed_steps)
            reported_steps = timed_steps[0], timed_steps[len(timed_steps) // 2], timed_steps[-1]
            result[name] = {
                "ms_per_step": round(1000 * total_seconds / len(timed_steps), 1),
                "percent_waiting": round(100 * total_wait_seconds / total_seconds, 1),
                "peak_mib_first_middle_last": [peak_mib[index] for index in reported_steps],
            }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
