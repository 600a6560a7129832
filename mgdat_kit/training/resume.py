"""The settings and state that a run starts with, under --resume, --from, --config or none."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from mgdat_kit.checkpoint import (
    BURN_UP_FILE,
    CHECKPOINT_FILE,
    SETTINGS_FILE,
    get_resize_policies,
    get_training_images,
    load_checkpoint,
)
from mgdat_kit.data.builtin_datasets import resolve_data_root
from mgdat_kit.data.resize_policy import get_model_gsd
from mgdat_kit.migration import read_settings_file
from mgdat_kit.settings import (
    Settings,
    Trait,
    convert_settings,
    get_output_directory,
    get_setting_names,
    make_settings,
)
from mgdat_kit.training.config_file import read_config
from mgdat_kit.training.initialization import (
    has_same_backbone,
    inherit_settings,
    load_pretrained_detector,
)
from mgdat_kit.training.run_metadata import build_run_metadata, check_resumable
from mgdat_kit.training.task import Task
from mgdat_kit.utils.errors import InputError

PARENT_IMAGE_KEYS = ("parent_labelled_images", "parent_unlabelled_images")


def resolve_settings(overrides: Mapping[str, Any], resume: bool = False) -> Settings:
    """Complete a command's `overrides` from --config, the resumed run or the parent run.

    `overrides` holds settings and, optionally, the path `config`. No tensor is read, except to
    compare a parent whose path has changed.
    """
    config_path = overrides.get("config")
    overrides = convert_settings({name: overrides[name] for name in overrides if name != "config"})
    inherited = read_config(Path(config_path), overrides) if config_path else {}
    run_directory = find_resumable_run(inherited | overrides) if resume else None
    parent_path = (inherited | overrides).get("start_from")
    if run_directory:
        stored = load_checkpoint(run_directory, mmap=True)["settings"]
        if parent_path:
            check_parent(run_directory, stored["start_from"], Path(parent_path).resolve())
        omitted_names = get_setting_names(Trait.MUTABLE_ON_RESUME) - get_setting_names(Trait.PATH)
        stored = {name: value for name, value in stored.items() if name not in omitted_names}
        inherited = stored | inherited | {"out": str(run_directory)}
    elif parent_path:
        parent_defaults = inherit_settings(load_checkpoint(Path(parent_path), mmap=True), overrides)
        # A config has all the settings of its run, but the parent still fixes the architecture.
        names = get_setting_names(Trait.ARCHITECTURE) if config_path else parent_defaults.keys()
        inherited |= {name: parent_defaults[name] for name in names}

    for name in ("source", "target"):
        if (inherited | overrides).get(name, "") is None:
            raise InputError(
                f"the checkpoint's {name} is unknown without its run's {SETTINGS_FILE}: "
                f"add --{name}"
            )
    if inherited.get("data_root"):  # $MGDAT_DATA takes precedence over a stored directory.
        inherited["data_root"] = str(resolve_data_root(None, inherited["data_root"]))
    return make_settings(inherited, **overrides)


def find_resumable_run(values: Mapping[str, Any]) -> Path | None:
    """Return the run directory of the command with settings `values`, if it has a checkpoint."""
    if values.get("start_from") and not values.get("out"):
        values = find_parent_settings(values) | dict(values)  # They complete the default name.
    run_directory = Path(get_output_directory(values))
    return run_directory if (run_directory / CHECKPOINT_FILE).exists() else None


def find_parent_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return what --from inherits. For a deleted parent, take it from the parent's only child."""
    parent_path = Path(values["start_from"]).resolve()
    if parent_path.exists():
        new_target = {"target": values.get("target")}  # It may change the inherited method.
        return inherit_settings(load_checkpoint(parent_path, mmap=True), new_target)
    stored_runs = map(read_settings_file, Path("runs").glob(f"*-continued/{SETTINGS_FILE}"))
    children = [stored for stored in stored_runs if stored.get("start_from") == str(parent_path)]
    if len(children) != 1:
        raise InputError(f"{parent_path} does not exist: name the run to resume with --out")
    return children[0] | {"out": ""}


def check_parent(run_directory: Path, stored_path: str, parent_path: Path) -> None:
    """Raise `InputError` unless the run started from `parent_path`, which may have been moved.

    `stored_path` is the run's --from: an absolute path or, without settings.json, a file name.
    """
    if stored_path in (str(parent_path), parent_path.name):
        return
    initial_model_path = run_directory / BURN_UP_FILE
    if stored_path and initial_model_path.exists():
        initial_model = load_checkpoint(initial_model_path, mmap=True)
        if has_same_backbone(initial_model, load_checkpoint(parent_path, mmap=True)):
            return
    origin = f"from {stored_path}" if stored_path else "without --from"
    raise InputError(
        f"cannot resume: {run_directory} started {origin}, not from {parent_path}. "
        "Start a new run with another --out"
    )


class InitialState:
    """The state before a run's first step.

    `checkpoint` is the run's own if `is_resumed`, the parent's under --from, and otherwise empty.
    """

    def __init__(self, settings: Settings, checkpoint: dict[str, Any], is_resumed: bool) -> None:
        self.settings = settings
        self.checkpoint = checkpoint
        self.is_resumed = is_resumed
        self.has_weights = bool(checkpoint)
        self.classes: list[str] = checkpoint.get("classes", [])
        self.class_map: dict[str, str] = checkpoint["settings"]["class_map"] if checkpoint else {}
        self.model_gsd = get_model_gsd(get_resize_policies(checkpoint)) if checkpoint else 0.0
        progress = checkpoint if is_resumed else {}
        self.step: int = progress.get("step", 0)
        self.health: dict[str, Any] = progress.get("health", {})  # of the DivergenceMonitor
        self.scaler_state: dict[str, Any] = progress.get("scaler", {})  # of the GradScaler

    def restore_task(self, task: Task) -> Task:
        """Return `task` with a resumed run's resize policies. Reject changed settings or data."""
        if not self.is_resumed:
            return task
        check_resumable(self.checkpoint, self.settings, task)
        return task._replace(resize_policies=get_resize_policies(self.checkpoint))

    def build_metadata(self, task: Task) -> dict[str, Any]:
        """Return the checkpoint entries that are constant during the run."""
        if self.has_weights and not self.is_resumed:
            parent_images = [sorted(images) for images in get_training_images(self.checkpoint)]
        else:
            parent_images = [self.checkpoint.get(key, []) for key in PARENT_IMAGE_KEYS]
        metadata = build_run_metadata(self.settings, task)
        return metadata | dict(zip(PARENT_IMAGE_KEYS, parent_images, strict=True))

    def restore_models(self, models: Any, optimizer: torch.optim.Optimizer) -> None:
        """Load the stored tensors into `models`, a `train.Models`, and `optimizer`; free them."""
        if self.is_resumed:
            models.student.load_state_dict(self.checkpoint["student"])
            models.teacher.load_state_dict(self.checkpoint["teacher"])
            if self.step > self.settings.burn_up:  # Until then, the seed determines its state.
                models.method.load_state_dict(self.checkpoint["method"])
            optimizer_state = optimizer.state_dict() | {"state": self.checkpoint["momentum"]}
            optimizer.load_state_dict(optimizer_state)
        elif self.has_weights:
            load_pretrained_detector(models.student, self.checkpoint)
        if self.step == self.settings.burn_up:
            models.end_burn_up()
        for key in ("student", "teacher", "method", "momentum"):
            self.checkpoint.pop(key, None)


def load_initial_state(settings: Settings, resume: bool) -> InitialState:
    """Load the run's own checkpoint if `resume` is set and it exists, else that of --from."""
    if resume and Path(settings.out, CHECKPOINT_FILE).exists():
        return InitialState(settings, load_checkpoint(Path(settings.out)), is_resumed=True)
    parent = load_checkpoint(Path(settings.start_from)) if settings.start_from else {}
    return InitialState(settings, parent, is_resumed=False)
