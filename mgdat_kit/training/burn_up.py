"""The model at the end of burn-up, and runs that share one burn-up."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mgdat_kit.checkpoint import (
    CHECKPOINT_FILE,
    load_checkpoint,
    save_checkpoint,
)
from mgdat_kit.settings import Settings
from mgdat_kit.training.run_metadata import build_run_metadata
from mgdat_kit.training.task import Task
from mgdat_kit.utils.errors import InputError


def build_burn_up_checkpoint(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return `checkpoint`, taken at the end of burn-up, without its training state."""
    # The teacher shares the student's tensors, which torch.save then stores once.
    return {**checkpoint, "teacher": checkpoint["student"], "method": {}, "momentum": {}}


def copy_burn_up_checkpoint(burn_up_directory: Path, settings: Settings, task: Task) -> None:
    """Initialize `settings.out` from a run that stopped at the end of burn-up.

    If the two runs' settings differ only in the adaptation stage, resuming gives weights that are
    bit-identical to an independent run's. A run that already has a checkpoint is left unchanged.
    """
    run_directory = Path(settings.out)
    if (run_directory / CHECKPOINT_FILE).exists():
        return
    checkpoint = load_checkpoint(burn_up_directory)
    if not checkpoint["step"] == checkpoint["settings"]["burn_up"] == settings.burn_up:
        raise InputError(
            f"{burn_up_directory} did not stop at the end of a burn-up "
            f"of {settings.burn_up:,} steps"
        )
    run_directory.mkdir(parents=True, exist_ok=True)
    shutil.copy(burn_up_directory / "metrics.jsonl", run_directory)
    save_checkpoint(run_directory, checkpoint | build_run_metadata(settings, task))
