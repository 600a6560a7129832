"""The settings of a training run: their defaults, types, ranges and dependencies."""

import dataclasses
import enum
import math
import numbers
import os
import typing
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import mgdat
from mgdat_kit.data.builtin_datasets import resolve_data_root, resolve_dataset_name
from mgdat_kit.methods import METHODS, RECIPES, get_method
from mgdat_kit.modeling.build import BACKBONES
from mgdat_kit.utils.errors import InputError, format_flag

# Each preset replaces defaults of `Settings`.
PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "cpu": {
        "backbone": "resnet18",
        "anchor_sizes": (16, 32, 64, 128, 256),
        "rois": 64,
        "head_width": 256,
        "size": 512,
        "crop": 320,
        "proposals": (1500, 300),
        "test_proposals": (1500, 300),
        "lr": 0.005,
        "iterations": 4000,
        "burn_up_share": 0.75,
    },
}
PRECISIONS = ("auto", "bfloat16", "float16", "float32")
SELECTOR_SETTINGS = ("preset", "recipe", "method")  # each replaces defaults, in this order
PAPER_ITERATIONS = 24000
PAPER_WARM_UP_STEPS = 1000
DERIVED = None  # a default that is computed from other settings


class Trait(enum.Flag):
    """Properties of a setting, stored in its field's metadata."""

    NONE = 0
    METHOD_PARAMETER = enum.auto()  # used only by the methods whose constructor takes it
    ADAPTATION = enum.auto()  # used only by the methods that train on target images
    STRONG_VIEW = enum.auto()  # used only with --strong
    ARCHITECTURE = enum.auto()  # --from cannot change it
    NOT_INHERITED = enum.auto()  # --from does not copy it
    MUTABLE_ON_RESUME = enum.auto()  # --resume may change it
    PATH = enum.auto()  # may hold a path, which settings.json stores and checkpoints omit
    RUNTIME = NOT_INHERITED | MUTABLE_ON_RESUME


def define_setting(
    default: Any,
    help: str,
    traits: Trait = Trait.NONE,
    *,
    minimum: float = 0,
    maximum: float = math.inf,
    choices: Collection[Any] | None = None,
    metavar: str | None = None,
) -> Any:
    """Return a field of `Settings`. The inclusive range applies to each number in the value."""
    metadata = {
        "help": help,
        "traits": traits,
        "range": (minimum, maximum),
        "choices": choices,
        "metavar": metavar,
    }
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True, init=False)
class Settings:
    """The complete, validated settings of a run. Each field is also a flag of train.py.

    `Settings(**overrides)` starts from the defaults below, applies the preset, the recipe, the
    method's defaults and `overrides` in that order, and computes the derived values. It raises
    `InputError` for an invalid value.
    """

    # Experiment
    source: tuple[str, ...] = define_setting(
        (),
        "labelled datasets: built-in names, directories, data.yaml or COCO files",
        Trait.PATH | Trait.MUTABLE_ON_RESUME,
        metavar="DATASET",
    )
    target: str = define_setting(
        "",
        "the dataset to adapt to; needs no labels",
        Trait.PATH | Trait.MUTABLE_ON_RESUME,
        metavar="DATASET",
    )
    method: str = define_setting(
        "mgdat", "source-only needs no target; oracle trains on its labels", choices=METHODS
    )
    preset: str = define_setting(
        "paper", "cpu: a small ResNet-18 run for two cores", Trait.ARCHITECTURE, choices=PRESETS
    )
    recipe: str = define_setting(
        "paper", "plus: additions to the paper, for the best detector", choices=RECIPES
    )
    start_from: str = define_setting(
        "",
        "fine-tune this run, with its settings and no burn-up",
        Trait.PATH | Trait.RUNTIME,
        metavar="RUN",
    )
    seed: int = define_setting(0, "the random seed", maximum=2**32)

    # Datasets. `add_dataset_flags` defines these flags, which other commands share.
    data_root: str = define_setting("", "", Trait.PATH | Trait.MUTABLE_ON_RESUME)
    class_map: dict[str, str] = define_setting({}, "")  # noqa: RUF009
    class_field: str = define_setting("", "")
    bands: tuple[int, ...] = define_setting((), "", minimum=1)

    # Method
    pfa: bool = define_setting(True, "pixel-level feature alignment", Trait.METHOD_PARAMETER)
    imfa: bool = define_setting(True, "image-level feature alignment", Trait.METHOD_PARAMETER)
    infa: bool = define_setting(True, "instance-level feature alignment", Trait.METHOD_PARAMETER)
    instances: str = define_setting(
        "detected",
        "the RoIs that INFA aligns",
        Trait.METHOD_PARAMETER,
        choices=("detected", "labelled"),
    )
    lambda_unsup: float = define_setting(
        mgdat.LAMBDA_UNSUP, "weight of the pseudo-label loss in Eq. 13", Trait.METHOD_PARAMETER
    )
    lambda_dis: float = define_setting(
        mgdat.LAMBDA_DIS, "weight of the alignment losses in Eq. 13", Trait.METHOD_PARAMETER
    )
    threshold: float = define_setting(
        mgdat.THRESHOLD,
        "score threshold for pseudo-labels",
        Trait.METHOD_PARAMETER,
        minimum=0.01,
        maximum=1,
    )
    ema: float = define_setting(
        DERIVED, "alpha of Eq. 12 (default: 0.9996, scaled to --iterations)", maximum=1
    )

    # Optimization
    iterations: int = define_setting(
        PAPER_ITERATIONS, "number of training steps", Trait.NOT_INHERITED, minimum=1
    )
    burn_up_share: float = define_setting(
        1 / 6, "fraction of the steps that use only the source", Trait.NOT_INHERITED, maximum=1
    )
    burn_up: int = define_setting(
        DERIVED, "number of source-only steps (default: from --burn-up-share)", Trait.NOT_INHERITED
    )
    warm_up: int = define_setting(
        DERIVED,
        "number of learning rate warm-up steps (default: --iterations / 24)",
        Trait.NOT_INHERITED,
        minimum=1,
    )
    optimizer: str = define_setting("sgd", "the optimizer", choices=("sgd", "adamw"))
    lr: float = define_setting(0.00125, "the learning rate", maximum=1e30)
    discriminator_lr: float = define_setting(
        1.0, "learning rate of the discriminators, relative to --lr", Trait.ADAPTATION, maximum=1e6
    )
    batch_size: int = define_setting(
        2, "images per domain, step and process", minimum=1, maximum=1024
    )

    # Input
    size: int = define_setting(800, "short side of resized images, in px", minimum=32, maximum=8192)
    crop: int = define_setting(
        DERIVED, "side of the training crop, in px (default: --size)", minimum=32, maximum=8192
    )
    source_scale: tuple[float, ...] = define_setting(
        (), "resize factor of each source (default: automatic)", minimum=0.01, maximum=16
    )
    target_scale: float = define_setting(
        0.0, "resize factor of the target (default: automatic)", minimum=0.01, maximum=16
    )
    source_gsd: tuple[float, ...] = define_setting(
        (), "GSD of each source in m/px, for images that state none; 0 if unknown"
    )
    target_gsd: float = define_setting(
        0.0, "GSD of the target in m/px, for images that state none (default: unknown)"
    )
    strong: bool = define_setting(True, "train the student on strong views instead of weak views")
    strong_burn_up: bool = define_setting(
        True, "use strong views during burn-up too", Trait.STRONG_VIEW
    )

    # Detector
    backbone: str = define_setting(
        "resnet101", "the feature extractor", Trait.ARCHITECTURE, choices=BACKBONES
    )
    weights: str = define_setting(
        "imagenet",
        "initial backbone weights: imagenet, none, a file or a URL",
        Trait.PATH | Trait.ARCHITECTURE,
    )
    anchor_sizes: tuple[int, ...] = define_setting(
        (32, 64, 128, 256, 512), "anchor sides, in px", Trait.ARCHITECTURE, minimum=1
    )
    proposals: tuple[int, int] = define_setting(
        (12000, 2000), "proposals kept before and after NMS, in training", minimum=1
    )
    test_proposals: tuple[int, int] = define_setting(
        (6000, 1000), "proposals kept before and after NMS, in inference", minimum=1
    )
    rois: int = define_setting(512, "RoIs sampled per image", minimum=4)
    head_width: int = define_setting(
        1024, "width of the box head's hidden layers", Trait.ARCHITECTURE, minimum=1
    )

    # Left open by the paper, or not in it
    teacher: str = define_setting(
        "paper",
        "plus: two-scale pseudo-labels with an adaptive threshold, for --method mgdat",
        Trait.ADAPTATION,
        choices=("paper", "plus"),
    )
    teacher_scale: float = define_setting(
        2.0,
        "magnification of the second view of --teacher plus",
        Trait.METHOD_PARAMETER,
        minimum=1,
        maximum=4,
    )
    zoom: tuple[float, float] = define_setting(
        (0.45, 2.0), "scale jitter range for the source", minimum=0.1, maximum=10
    )
    target_zoom: tuple[float, float] = define_setting(
        (1.0, 1.0), "scale jitter range for the target", Trait.ADAPTATION, minimum=0.1, maximum=10
    )
    test_zoom: tuple[float, ...] = define_setting(
        (),
        "scales of test-time augmentation (default: 1; plus selects them for the target)",
        minimum=0.1,
        maximum=10,
    )
    rotate90: bool = define_setting(True, "rotate training images by random multiples of 90 deg")
    object_crops: bool = define_setting(True, "make most source crops contain an object")
    weak_source_probability: float = define_setting(
        0.5, "probability that a source image keeps its weak view", Trait.STRONG_VIEW, maximum=1
    )
    sensor_augmentation: bool = define_setting(
        False, "simulate other sensors, including SAR, in the strong view", Trait.STRONG_VIEW
    )
    random_erasing: bool = define_setting(
        False, "erase random rectangles in the strong view", Trait.STRONG_VIEW
    )
    stride: int = define_setting(
        16, "stride of the feature map; 8 for small objects", Trait.ARCHITECTURE, choices=(8, 16)
    )
    cool_down: float = define_setting(
        0.0, "final fraction of each stage with linear learning rate decay to 0", maximum=1
    )

    # Output and hardware
    out: str = define_setting(
        "",
        "the run directory (default: runs/SOURCE-TARGET-METHOD)",
        Trait.PATH | Trait.RUNTIME,
        metavar="DIR",
    )
    checkpoint_every: int = define_setting(
        1000, "steps between checkpoints and visualizations", Trait.MUTABLE_ON_RESUME, minimum=1
    )
    eval_every: int = define_setting(
        0, "steps between evaluations in metrics.jsonl; 0 for none", Trait.MUTABLE_ON_RESUME
    )
    tensorboard: bool = define_setting(
        False, "also write metrics and visualizations to TensorBoard", Trait.RUNTIME
    )
    device: str = define_setting(
        "auto", "the training device", Trait.RUNTIME, choices=("auto", "cpu", "cuda")
    )
    precision: str = define_setting("auto", "the autocast dtype", Trait.RUNTIME, choices=PRECISIONS)
    compile: str = define_setting(
        "auto",
        "use torch.compile; auto: in long GPU runs",
        Trait.RUNTIME,
        choices=("auto", "on", "off"),
    )
    cuda_graphs: str = define_setting(
        "auto",
        "replay GPU steps as CUDA graphs; auto: unless capture fails",
        Trait.RUNTIME,
        choices=("auto", "on", "off"),
    )
    workers: int = define_setting(
        -1, "image loader threads (default: depends on the device)", Trait.RUNTIME, maximum=256
    )

    def __init__(self, **overrides: Any) -> None:
        values = apply_defaults(convert_settings(overrides))
        vars(self).update(values | resolve_paths(values))  # the class is frozen
        validate_combination(self)

    @property
    def is_adaptive(self) -> bool:
        """Whether the method trains on unlabelled target images."""
        return METHODS[self.method].module is not None

    @property
    def target_magnification(self) -> float:
        """The side and resolution of target crops, relative to source crops."""
        parameter_names = get_method(vars(self)).get_parameter_names()
        return self.teacher_scale if "teacher_scale" in parameter_names else 1

    @property
    def target_batch_size(self) -> int:
        """Target crops per step. The student takes two windows from each magnified crop."""
        return math.ceil(self.batch_size / 2) if self.target_magnification > 1 else self.batch_size


FIELDS = {field.name: field for field in dataclasses.fields(Settings)}


def get_setting_names(traits: Trait) -> set[str]:
    """Return the names of the settings that have any of `traits`."""
    return {name for name, field in FIELDS.items() if field.metadata["traits"] & traits}


def get_default_settings() -> dict[str, Any]:
    """Return each field's own default, which is `DERIVED` for some."""
    return {
        name: field.default_factory() if callable(field.default_factory) else field.default
        for name, field in FIELDS.items()
    }


def format_setting_flag(name: str) -> str:
    return "--from" if name == "start_from" else format_flag(name)


def make_settings(inherited: Mapping[str, Any] = {}, /, **overrides: Any) -> Settings:
    """Return the settings for a user's `overrides`, and reject any override that has no effect.

    `inherited` holds a stored run's settings. They replace the defaults and may be unused.
    """
    overrides = convert_settings(overrides)
    class_map = inherited.get("class_map", {}) | overrides.get("class_map", {})
    settings = Settings(**{**inherited, **overrides, "class_map": class_map})
    reject_unused_settings(settings, overrides)
    return settings


# ------------------------------------------------------------------------------- derived values


def get_selected_defaults(name: str, choice: str) -> Mapping[str, Any]:
    """Return the defaults that `choice` brings, where `name` is one of `SELECTOR_SETTINGS`."""
    if name == "method":
        return METHODS[choice].defaults
    return PRESETS[choice] if name == "preset" else RECIPES[choice]


def apply_defaults(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return a value for every setting: the override, else the selected or derived default."""
    values = get_default_settings()
    for name in SELECTOR_SETTINGS:
        values |= get_selected_defaults(name, overrides.get(name, values[name]))
    return values | compute_derived_settings({**values, **overrides}) | dict(overrides)


def compute_derived_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the crop size, and the paper's schedule scaled to `values["iterations"]`."""
    relative_length = values["iterations"] / PAPER_ITERATIONS
    return {
        "burn_up": max(1, round(values["iterations"] * values["burn_up_share"])),
        "warm_up": max(1, round(PAPER_WARM_UP_STEPS * relative_length)),
        "ema": max(0.0, 1 - round(1 - mgdat.ALPHA, 9) / relative_length),
        "crop": min(values["crop"] or values["size"], values["size"]),
    }


def resolve_paths(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the input paths made absolute, and the run directory."""
    return {
        "source": tuple(map(resolve_dataset_name, values["source"])),
        "target": resolve_dataset_name(values["target"]),
        "start_from": values["start_from"] and str(Path(values["start_from"]).resolve()),
        "data_root": str(resolve_data_root(values["data_root"]).resolve()),
        "out": get_output_directory(values),
    }


def get_output_directory(values: Mapping[str, Any]) -> str:
    """Return `out`, or runs/SOURCE-TARGET-METHOD. Settings missing from `values` are defaults."""
    values = get_default_settings() | convert_settings(values)
    dataset_paths = map(Path, [*values["source"], values["target"]])
    parts = [path.parent.name if path.name == "data.yaml" else path.stem for path in dataset_paths]
    parts += [values["method"], "continued" if values["start_from"] else ""]
    return values["out"] or str(Path("runs", "-".join(filter(None, parts))))


# ----------------------------------------------------------------------------------- validation

ACCEPTED_TYPES: dict[Any, Any] = {
    bool: bool,
    int: numbers.Integral,
    float: numbers.Real,
    str: (str, os.PathLike),
}


def convert_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Validate each value on its own and convert it to its field's type. Drop None values."""
    if unknown_names := sorted(values.keys() - FIELDS.keys()):
        raise InputError(f"unknown setting: {', '.join(unknown_names)}")
    return {
        name: convert_value(FIELDS[name], value)
        for name, value in values.items()
        if value is not None
    }


def convert_value(field: dataclasses.Field, value: Any) -> Any:
    flag = format_setting_flag(field.name)
    container_type, item_types = typing.get_origin(field.type), typing.get_args(field.type)
    if container_type is dict:
        if not isinstance(value, Mapping):
            raise InputError(f"{flag} must be a dict, not {value!r}")
        return {key: convert_scalar(field, str, item) for key, item in value.items()}
    if container_type is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        if ... not in item_types and len(items) != len(item_types):
            raise InputError(f"{flag} takes {len(item_types)} values, not {len(items)}")
        if field.default and not items:
            raise InputError(f"{flag} takes at least one value")
        return tuple(convert_scalar(field, item_types[0], item) for item in items)
    return convert_scalar(field, field.type, value)


def convert_scalar(field: dataclasses.Field, scalar_type: Any, value: Any) -> Any:
    flag, choices = format_setting_flag(field.name), field.metadata["choices"]
    if not isinstance(value, ACCEPTED_TYPES[scalar_type]):
        raise InputError(f"{flag} must be of type {scalar_type.__name__}, not {value!r}")
    if choices and value not in choices:
        raise InputError(f"{flag} must be one of {', '.join(map(str, choices))}, not {value!r}")
    # A default outside the range, such as target_scale=0, means "automatic".
    if scalar_type in (int, float) and value != field.default:
        minimum, maximum = field.metadata["range"]
        if not minimum <= value <= maximum or value == math.inf:
            upper_bound = f" and at most {maximum:g}" if maximum < math.inf else " and finite"
            raise InputError(f"{flag} must be at least {minimum:g}{upper_bound}, not {value}")
    return scalar_type(value)


def validate_combination(settings: Settings) -> None:
    """Raise `InputError` if settings contradict each other."""
    if not settings.source:
        raise InputError("--source is required")
    if settings.method != "source-only" and not settings.target:
        raise InputError(f"--method {settings.method} needs --target")
    if settings.burn_up > settings.iterations:
        raise InputError(f"--burn-up {settings.burn_up} exceeds --iterations {settings.iterations}")
    if settings.burn_up == 0 and not settings.start_from:
        raise InputError("--burn-up must be at least 1, not 0")
    if len(settings.bands) not in (0, 3):
        raise InputError(f"--bands takes 3 values, not {len(settings.bands)}")
    for name in ("source_scale", "source_gsd"):
        if len(getattr(settings, name)) not in (0, len(settings.source)):
            raise InputError(
                f"{format_flag(name)} takes one value for each of the "
                f"{len(settings.source)} sources"
            )
    for name in ("zoom", "target_zoom"):
        minimum, maximum = getattr(settings, name)
        if minimum > maximum:
            raise InputError(f"{format_flag(name)} takes the minimum first, not {minimum:g}")


def find_unused_settings(settings: Settings) -> dict[str, str]:
    """Map each setting that has no effect on this run to the condition that disables it."""
    parameter_names = get_method(vars(settings)).get_parameter_names()
    names = get_setting_names(Trait.METHOD_PARAMETER) - parameter_names
    if not settings.is_adaptive:
        names |= get_setting_names(Trait.ADAPTATION)
    unused = dict.fromkeys(names, f"with --method {settings.method}")
    if settings.method != "mgdat":
        unused["teacher"] = f"with --method {settings.method}"
    elif settings.teacher != "plus":
        unused["teacher_scale"] = "without --teacher plus"
    if "pfa" in parameter_names and not (settings.pfa or settings.imfa or settings.infa):
        unused["lambda_dis"] = unused["discriminator_lr"] = "without --pfa, --imfa or --infa"
    if "infa" in parameter_names and not settings.infa:
        unused["instances"] = "without --infa"
    if not settings.strong:
        unused |= dict.fromkeys(get_setting_names(Trait.STRONG_VIEW), "without --strong")
    if not settings.target:
        unused["target_scale"] = unused["target_gsd"] = "without --target"
    if settings.burn_up == settings.iterations:
        unused["ema"] = "when every step is burn-up"
    return unused


def reject_unused_settings(settings: Settings, overrides: Mapping[str, Any]) -> None:
    """Raise `InputError` if the method, or any of `overrides`, has no effect on this run."""
    if settings.is_adaptive and settings.burn_up == settings.iterations:
        name = next(filter(overrides.__contains__, ["burn_up", "burn_up_share"]), "iterations")
        raise InputError(
            f"{format_flag(name)} {getattr(settings, name)} leaves no adaptation step for "
            f"{settings.method}: change it, or use --method source-only"
        )
    unused = find_unused_settings(settings)
    if "burn_up" in overrides:
        unused["burn_up_share"] = "with --burn-up"
    for name, value in overrides.items():
        if name in unused:
            flag = format_flag(f"no_{name}" if value is False else name)
            raise InputError(f"{flag} has no effect {unused[name]}: remove it")
