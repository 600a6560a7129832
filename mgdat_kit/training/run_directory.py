"""The files of a training run."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from mgdat_kit.checkpoint import (
    BURN_UP_FILE,
    CHECKPOINT_FILE,
    MODEL_FILE,
    SETTINGS_FILE,
    build_model_file,
    write_checkpoint,
)
from mgdat_kit.training.burn_up import build_burn_up_checkpoint
from mgdat_kit.training.metrics_log import METRICS_FILE, append_metrics, truncate_metrics_log
from mgdat_kit.training.state import TrainingState
from mgdat_kit.training.task import Task
from mgdat_kit.utils import distributed
from mgdat_kit.utils.errors import InputError, import_optional
from mgdat_kit.utils.files import is_run_directory
from mgdat_kit.utils.logging import logger
from mgdat_kit.utils.output_directory import (
    OutputDirectory,
    check_ownership,
    open_output_directory,
)

SPLITS_FILE = "splits.json"
RESULTS_FILE = "results.json"
PICTURES_DIRECTORY = "pictures"
# The files that a resume may replace in a run directory without recorded hashes
RUN_FILE_PATTERNS = (
    SETTINGS_FILE,
    SPLITS_FILE,
    RESULTS_FILE,
    BURN_UP_FILE,
    MODEL_FILE,
    "pictures/pseudo-labels-??????.jpg",
    "pictures/detections-??????.jpg",
    "pictures/before-after-??????.jpg",
    "pictures/loss.png",
    "pictures/precision-recall.png",
    "pictures/domain-features.png",
)
PROGRESS_BAR_METRICS = ("loss", "pseudo_labels")


class RunDirectory:
    """Writes `state`, metrics and visualizations into --out.

    Under torchrun, only rank 0 has `files`. On the other ranks, every method does nothing.
    """

    def __init__(
        self,
        state: TrainingState,
        files: OutputDirectory | None = None,
        progress_bar: Any = None,
        tensorboard: Any = None,
    ) -> None:
        self.state = state
        self.path = Path(state.settings.out)
        self.files = files
        self.progress_bar = progress_bar
        self.tensorboard = tensorboard

    def log_metrics(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Write the `metrics` of `step` to metrics.jsonl, TensorBoard and the progress bar."""
        if not self.files:
            return
        append_metrics(self.path / METRICS_FILE, step, metrics)
        for name, value in metrics.items():
            if self.tensorboard and isinstance(value, float):
                self.tensorboard.add_scalar(name, value, step)
        postfix = {name: metrics[name] for name in PROGRESS_BAR_METRICS if name in metrics}
        self.progress_bar.set_postfix(postfix, refresh=False)
        self.progress_bar.update()

    def close_progress_bar(self) -> None:
        if self.files:
            self.progress_bar.close()

    def save_checkpoint(self) -> None:
        self._save_tensors(CHECKPOINT_FILE, self.state.build_checkpoint())

    def save_burn_up_model(self) -> None:
        self._save_tensors(BURN_UP_FILE, build_burn_up_checkpoint(self.state.build_checkpoint()))

    def save_final_model(self) -> None:
        self._save_tensors(MODEL_FILE, build_model_file(self.state.build_checkpoint()))

    def save_results(self, results: Mapping[str, Any]) -> None:
        if self.files:
            self.files.write_json(RESULTS_FILE, results)

    def save_image(self, prefix: str, number: int, image: Image.Image) -> None:
        """Write `image` as pictures/PREFIX-NUMBER.jpg, and to TensorBoard."""
        write_jpeg = functools.partial(image.save, format="JPEG", quality=90)
        self._save_visualization(f"{prefix}-{number:06}.jpg", write_jpeg)
        if self.tensorboard:
            self.tensorboard.add_image(prefix, np.asarray(image), number, dataformats="HWC")

    def save_figure(self, stem: str, figure: Any) -> None:
        """Write a matplotlib `figure` as pictures/STEM.png."""
        self._save_visualization(f"{stem}.png", functools.partial(figure.savefig, format="png"))

    def _save_tensors(self, name: str, contents: Mapping[str, Any]) -> None:
        if self.files:
            self.files.write(name, functools.partial(write_checkpoint, contents))

    def _save_visualization(
        self, file_name: str, write_contents: Callable[[IO[bytes]], Any]
    ) -> None:
        if not self.files:
            return
        name = f"{PICTURES_DIRECTORY}/{file_name}"
        if self.files.is_replaceable(name):
            self.files.write(name, write_contents)
        else:
            logger.warning(f"{self.path / name} was created or edited by another program: kept")


def list_split_images(task: Task) -> dict[str, dict[str, list[str]]]:
    """Return the image names of each split of "source", "source 2" and so on, and "target"."""
    datasets = {
        "source" if number == 1 else f"source {number}": source
        for number, source in enumerate(task.sources, 1)
    }
    datasets["target"] = task.target
    return {
        role: {
            split: [sample.name for sample in dataset.get_split(split)]
            for split in ("train", "test")
        }
        for role, dataset in datasets.items()
    }


def find_released_files(path: Path) -> list[str] | None:
    """Return the `released_files` of `open_output_directory`: None if `path` holds no run."""
    names = [entry.name for entry in path.glob("*")]
    if is_run_directory(names) and SPLITS_FILE in names:
        files = [file for pattern in RUN_FILE_PATTERNS for file in path.glob(pattern)]
        return [file.relative_to(path).as_posix() for file in files]
    return [] if CHECKPOINT_FILE in names else None  # A copied checkpoint resumes too.


def check_run_directory(path: Path, resume: bool) -> None:
    """Raise `InputError` unless a run can start in `path` or, with `resume`, continue there."""
    if not distributed.is_main_process():
        return  # Rank 0 may already be writing there.
    check_ownership(path, "train", resume, is_released=find_released_files(path) is not None)
    if not (path / CHECKPOINT_FILE).exists():
        for name in (RESULTS_FILE, MODEL_FILE, PICTURES_DIRECTORY):  # written after a checkpoint
            if (path / name).exists():
                raise InputError(
                    f"cannot resume: {path} has {name} but no {CHECKPOINT_FILE}. "
                    "Restore the checkpoint, or give another --out"
                )


@contextmanager
def open_run_directory(state: TrainingState, task: Task, resume: bool) -> Iterator[RunDirectory]:
    """Lock --out, and prepare its files for training from `state.step`."""
    if not distributed.is_main_process():
        yield RunDirectory(state)
        return
    settings, path = state.settings, Path(state.settings.out)
    if settings.tensorboard:
        module = import_optional("torch.utils.tensorboard", "tensorboard", "--tensorboard")
    with ExitStack() as stack:
        files = stack.enter_context(
            open_output_directory(path, "train", resume, find_released_files(path))
        )
        if state.step:  # The state comes from this checkpoint, so a later one loses nothing.
            files.adopt(CHECKPOINT_FILE)
        files.check_replaceable(SETTINGS_FILE, SPLITS_FILE, MODEL_FILE, RESULTS_FILE)
        truncate_metrics_log(path / METRICS_FILE, state.step)
        files.write_json(SETTINGS_FILE, state.metadata["settings"])
        files.write_json(SPLITS_FILE, list_split_images(task), indent=None)

        tensorboard = None
        if settings.tensorboard:
            writer = module.SummaryWriter(path / "tensorboard", purge_step=state.step + 1)
            tensorboard = stack.enter_context(writer)
        device, dtype = state.models.device, state.models.precision.dtype
        logger.info(
            f"training {settings.method} on {device} in {str(dtype).removeprefix('torch.')}, "
            f"into {path}" + (f", from step {state.step:,}" if resume else "")
        )
        progress_bar = stack.enter_context(
            tqdm(initial=state.step, total=settings.iterations, unit="step", mininterval=1)
        )
        run_directory = RunDirectory(state, files, progress_bar, tensorboard)
        if state.step == settings.burn_up:  # under --from, or with a shared burn-up
            run_directory.save_burn_up_model()
        yield run_directory
