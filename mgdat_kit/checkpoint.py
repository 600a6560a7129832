"""The checkpoint format: saving, loading, and construction of the stored detector."""

from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import torch

from mgdat_kit.data.builtin_datasets import BUILTIN_DATASETS
from mgdat_kit.data.resize_policy import ResizeParams, ResizePolicy, compute_resize_params
from mgdat_kit.images import Size
from mgdat_kit.migration import SINCE_FORMAT_1, migrate_checkpoint, read_settings_file
from mgdat_kit.modeling.build import Architecture, make_detector
from mgdat_kit.modeling.pretrained_weights import load_tensors
from mgdat_kit.modeling.tta import TWO_SCALE_ZOOMS
from mgdat_kit.settings import Trait, get_default_settings, get_setting_names
from mgdat_kit.utils.device import select_device, select_dtype
from mgdat_kit.utils.errors import InputError
from mgdat_kit.utils.files import write_atomic

FORMAT_VERSION = 3
CHECKPOINT_FILE = "checkpoint.pt"
BURN_UP_FILE = "burn-up.pt"
MODEL_FILE = "model.pt"
SETTINGS_FILE = "settings.json"


def remove_paths(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` without directories or URLs. A dataset path becomes None."""
    builtin_names = {"", *BUILTIN_DATASETS}
    source, target = settings["source"], settings["target"]
    return {
        **settings,
        "source": source if source and builtin_names.issuperset(map(str.lower, source)) else None,
        "target": target if target is not None and target.lower() in builtin_names else None,
        "weights": Path(settings["weights"].partition("?")[0]).name,
        "start_from": Path(settings["start_from"]).name,
        "data_root": "datasets",
        "out": "",
    }


def write_checkpoint(checkpoint: Mapping[str, Any], file: IO[bytes]) -> None:
    """Serialize `checkpoint` without its paths, which the run's settings.json holds."""
    torch.save({**checkpoint, "settings": remove_paths(checkpoint["settings"])}, file)


def save_checkpoint(run_directory: Path, checkpoint: Mapping[str, Any]) -> None:
    write_atomic(run_directory / CHECKPOINT_FILE, lambda file: write_checkpoint(checkpoint, file))


def build_model_file(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return the contents of model.pt: the run's result, without any training state."""
    keys = ("mgdat_format", "settings", "step", "classes", "scales", get_default_role(checkpoint))
    labelled_images, unlabelled_images = get_training_images(checkpoint)
    return {key: checkpoint[key] for key in keys} | {
        "selected_zooms": checkpoint.get("selected_zooms", ()),
        "labelled_images": sorted(labelled_images),
        "unlabelled_images": sorted(unlabelled_images),
    }


def load_checkpoint(path: Path, mmap: bool = False) -> dict[str, Any]:
    """Load a checkpoint file, or a run directory's, onto the CPU and in the current format.

    A file in its run directory gets its paths back from settings.json. With `mmap`, each tensor
    is read from disk only when it is accessed.
    """
    if path.is_dir():
        has_only_model = (path / MODEL_FILE).exists() and not (path / CHECKPOINT_FILE).exists()
        path /= MODEL_FILE if has_only_model else CHECKPOINT_FILE
    checkpoint = load_tensors(path, "an MGDAT checkpoint", mmap=mmap)
    if not isinstance(checkpoint, dict) or "mgdat_format" not in checkpoint:
        raise InputError(f"{path} is not an MGDAT checkpoint")
    if checkpoint["mgdat_format"] > FORMAT_VERSION:
        raise InputError(f"{path} was written by a newer MGDAT: upgrade to open it")

    has_paths = checkpoint["mgdat_format"] < 3
    checkpoint = migrate_checkpoint(checkpoint)
    settings = get_default_settings() | SINCE_FORMAT_1 | checkpoint["settings"]
    settings_path = path.with_name(SETTINGS_FILE)
    is_run_file = path.name in (CHECKPOINT_FILE, BURN_UP_FILE, MODEL_FILE)
    if not has_paths and is_run_file and settings_path.exists():
        run_settings = read_settings_file(settings_path)
        for name in get_setting_names(Trait.PATH) & run_settings.keys():
            settings[name] = run_settings[name]
    return checkpoint | {"settings": settings}


def get_default_role(checkpoint: Mapping[str, Any]) -> str:
    """Return the key of the run's result: "student" during burn-up, then "teacher"."""
    return "teacher" if checkpoint["step"] >= checkpoint["settings"]["burn_up"] else "student"


def get_training_images(checkpoint: Mapping[str, Any]) -> tuple[set[str], set[str]]:
    """Return the identities of the labelled and the unlabelled images behind the weights.

    They include those of every --from ancestor, and exclude those of a stage that has not begun.
    """
    labelled_images = set(checkpoint.get("parent_labelled_images", ()))
    unlabelled_images = set(checkpoint.get("parent_unlabelled_images", ()))
    if checkpoint["step"] > 0:
        labelled_images.update(checkpoint["labelled_images"])
    if checkpoint["step"] > checkpoint["settings"]["burn_up"]:
        unlabelled_images.update(checkpoint["unlabelled_images"])
    return labelled_images, unlabelled_images


def get_resize_policies(checkpoint: Mapping[str, Any]) -> list[ResizePolicy]:
    return [ResizePolicy(**fields) for fields in checkpoint["scales"]]


class TrainedModel:
    """A checkpoint's detector on `device`, with its classes and inference settings.

    `role` is "teacher" or "student"; by default, `get_default_role` selects it.
    """

    def __init__(self, checkpoint: Mapping[str, Any], device: str = "auto", role: str = "") -> None:
        role = role or get_default_role(checkpoint)
        if role not in checkpoint:
            raise InputError(f"{MODEL_FILE} has no {role}: use the run's {CHECKPOINT_FILE}")
        settings = checkpoint["settings"]
        self.settings = settings
        self.step: int = checkpoint["step"]
        self.is_finished: bool = self.step == settings["iterations"]
        self.title = f"{settings['method']} {role} (step {self.step:,})"
        self.classes: list[str] = checkpoint["classes"]
        self.zooms: tuple[float, ...] = (
            settings["test_zoom"] or checkpoint.get("selected_zooms") or TWO_SCALE_ZOOMS
        )
        self.size = round(settings["size"] * max(self.zooms))  # short side at the largest zoom
        self.resize_policies = get_resize_policies(checkpoint)
        self.labelled_images, self.unlabelled_images = get_training_images(checkpoint)

        torch_device = select_device(device)
        precision = "float32" if settings["precision"] == "float32" else "auto"
        self.dtype = select_dtype(torch_device, precision)
        architecture = Architecture.from_settings(settings)
        self.model = make_detector(architecture, len(self.classes)).to(torch_device)
        self.model.load_state_dict(checkpoint[role])

    def get_default_dataset(self) -> str:
        """Return the name or path of the run's target, or of its first source if it had none."""
        source, target = self.settings["source"], self.settings["target"]
        if target is None or not (target or source):
            raise InputError(
                f"the model's dataset is unknown without its run's {SETTINGS_FILE}: add --data"
            )
        return target or source[0]

    def get_resize_params(self, path: Path | None, size: Size, gsd: float = 0) -> ResizeParams:
        """Return how to resize an image of `size` px and `gsd` m/px (0 if unknown)."""
        return compute_resize_params(self.resize_policies, path, size, gsd)


def load_trained_model(path: str | Path, device: str = "auto", role: str = "") -> TrainedModel:
    """Load the detector of a run directory or checkpoint file, without its training state."""
    return TrainedModel(load_checkpoint(Path(path), mmap=True), device, role)
