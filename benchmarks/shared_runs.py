"""Run many experiments in parallel. They share burn-ups, and finished runs are reused."""

import dataclasses
import functools
import hashlib
import json
import multiprocessing
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

import torch

import data
import evaluate
import train
from mgdat_kit.checkpoint import TrainedModel, load_checkpoint
from mgdat_kit.data.class_names import normalize_class_name
from mgdat_kit.methods import RECIPES
from mgdat_kit.settings import Settings, Trait, get_setting_names
from mgdat_kit.training.burn_up import copy_burn_up_checkpoint
from mgdat_kit.training.run_metadata import build_run_metadata
from mgdat_kit.training.zoom_selection import measure_detection_sides, select_zooms
from mgdat_kit.utils.device import configure_allocator
from mgdat_kit.utils.files import read_json, write_json

ROOT = Path(__file__).resolve().parents[1]
# The settings that have no effect during burn-up
ADAPTATION_SETTINGS = {"ema"} | get_setting_names(Trait.METHOD_PARAMETER | Trait.ADAPTATION)


class Evaluation(NamedTuple):
    """One cell of a table: a run, and what to evaluate it on."""

    settings: Settings
    split: str  # of the target
    includes_source: bool  # also evaluate the source's test split

    @property
    def result_path(self) -> Path:
        name = "results.json" if self.split == "test" else f"results-{self.split}.json"
        return Path(self.settings.out, name)

    def is_finished(self) -> bool:
        if not self.result_path.exists():
            return False
        return not self.includes_source or "source_mAP" in read_json(self.result_path)


@functools.cache
def hash_source_code() -> str:
    """Hash all source files, so that runs made by other code are not reused."""
    paths = sorted([*ROOT.glob("*.py"), *ROOT.glob("mgdat_kit/**/*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def assign_run_directory(settings: Settings, root: Path, prefix: str) -> Settings:
    """Set `out` to a directory below `root`, named by a hash of all that affects the result."""
    excluded = get_setting_names(Trait.MUTABLE_ON_RESUME) - {"source", "target", "precision"}
    values = {name: value for name, value in vars(settings).items() if name not in excluded}
    digest = hashlib.sha256(json.dumps([hash_source_code(), values], sort_keys=True).encode())
    name = f"{prefix}-seed{settings.seed}-{digest.hexdigest()[:8]}"
    return dataclasses.replace(settings, out=str(root / "runs" / name))


@functools.cache
def get_normalized_class_names(sources: tuple[str, ...], data_root: str) -> set[str]:
    datasets = [data.load(source, Path(data_root)) for source in sources]
    return {normalize_class_name(name) for dataset in datasets for name in dataset.raw_class_names}


def get_training_settings(settings: Settings, **overrides: Any) -> Settings:
    """Return the run that trains this row's weights: without its evaluation-only settings."""
    overrides["test_zoom"] = RECIPES[settings.recipe].get("test_zoom", Settings.test_zoom)
    if overrides.get("method", settings.method) == "source-only":
        source_classes = get_normalized_class_names(settings.source, settings.data_root)
        class_map = {
            old_name: new_name
            for old_name, new_name in settings.class_map.items()
            if normalize_class_name(old_name) in source_classes
        }
        overrides |= {"target": "", "target_scale": 0.0, "class_map": class_map}
    run_settings = dataclasses.replace(settings, **overrides)
    return assign_run_directory(run_settings, Path(settings.out).parents[1], run_settings.method)


def get_burn_up_settings(settings: Settings) -> Settings:
    """Return the shared run whose burn-up is bit-identical to this row's."""
    defaults = {name: getattr(Settings, name) for name in ADAPTATION_SETTINGS}
    method = "oracle" if settings.method == "oracle" else "source-only"
    run_settings = get_training_settings(settings, method=method, **defaults)
    return assign_run_directory(run_settings, Path(settings.out).parents[1], "burn-up")


def run_burn_up(settings: Settings) -> None:
    train.train(settings, resume=True, stop_step=settings.burn_up)


def run_training(settings: Settings) -> None:
    burn_up_directory = Path(get_burn_up_settings(settings).out)
    copy_burn_up_checkpoint(burn_up_directory, settings, data.load_task(settings))
    train.train(settings, resume=True, stop_step=settings.iterations)


def load_row_model(settings: Settings) -> TrainedModel:
    """Load the row's model, with the resize policy of the row's target and its test-time scales."""
    checkpoint = load_checkpoint(Path(get_training_settings(settings).out))
    task = data.load_task(settings)
    checkpoint["scales"] = build_run_metadata(settings, task)["scales"]
    checkpoint["settings"]["test_zoom"] = settings.test_zoom
    if not settings.test_zoom:
        sides = measure_detection_sides(TrainedModel(checkpoint, settings.device), task.target)
        checkpoint["selected_zooms"] = select_zooms(sides)
    return TrainedModel(checkpoint, settings.device)


def run_evaluation(evaluation: Evaluation) -> None:
    task, model = data.load_task(evaluation.settings), load_row_model(evaluation.settings)
    result = evaluate.evaluate_model(model, task.target, evaluation.split)
    if evaluation.includes_source:
        result["source_mAP"] = evaluate.evaluate_model(model, task.sources[0])["mAP"]
    evaluation.result_path.parent.mkdir(exist_ok=True)
    write_json(evaluation.result_path, result)


def run_all(evaluations: Iterable[Evaluation], job_count: int) -> None:
    """Run burn-up, training and evaluation for each unfinished cell, in `job_count` processes."""
    # Of two evaluations with one result file, the one that includes the source serves both.
    ordered = sorted(evaluations, key=lambda evaluation: evaluation.includes_source)
    unique = {evaluation.result_path: evaluation for evaluation in ordered}
    pending = [evaluation for evaluation in unique.values() if not evaluation.is_finished()]
    # Burn-up never opens the target, so report its missing images now and not hours later.
    tasks = {(run.source, run.target): run for run, _, _ in pending if run.is_adaptive}
    for settings in tasks.values():
        data.load_task(settings)

    context = multiprocessing.get_context("spawn")
    process_pool = ProcessPoolExecutor(job_count, context, initialize_worker, (job_count,))
    queue = ThreadPoolExecutor(job_count)  # process_pool's own queue would start runs after Ctrl-C
    futures: dict[str, Future[None]] = {}  # by run directory
    futures_lock = threading.Lock()

    def submit_job(function: Callable[[Any], None], argument: Any) -> Future[None]:
        return queue.submit(lambda: process_pool.submit(function, argument).result())

    def run_once(function: Callable[[Settings], None], settings: Settings) -> None:
        with futures_lock:
            if settings.out not in futures:
                futures[settings.out] = submit_job(function, settings)
        futures[settings.out].result()

    def run_stages(evaluation: Evaluation) -> None:
        run_once(run_burn_up, get_burn_up_settings(evaluation.settings))
        run_once(run_training, get_training_settings(evaluation.settings))
        submit_job(run_evaluation, evaluation).result()

    with process_pool, ThreadPoolExecutor(max(1, len(pending))) as threads:
        try:
            for future in as_completed([threads.submit(run_stages, cell) for cell in pending]):
                future.result()
        finally:
            queue.shutdown(cancel_futures=True)


def initialize_worker(job_count: int) -> None:
    configure_allocator()
    torch.set_num_threads(max(1, torch.get_num_threads() // job_count))
