"""The adaptation methods and recipes that --method, --teacher and --recipe select."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from faster_rcnn import FasterRCNN
from mgdat import MGDAT
from mgdat_kit import baselines
from mgdat_kit.plus import Plus


class Method(NamedTuple):
    """A row of `METHODS`.

    `module` is constructed as `module(student, **settings)` and called like `mgdat.MGDAT`. It
    receives every setting that its constructor names as a parameter. If it takes `teacher_scale`,
    its target crops have that multiple of the source crops' side and resolution.
    """

    module: type[nn.Module] | None  # None: supervised training only
    extra_settings: tuple[str, ...] = ()  # also passed, for a constructor that reads **kwargs
    defaults: Mapping[str, Any] = {}  # replace the defaults of `Settings`

    def get_parameter_names(self) -> set[str]:
        """Return the constructor's keyword parameters, following **kwargs into base classes."""
        names = set(self.extra_settings)
        for module_class in self.module.__mro__ if self.module else ():
            signature = inspect.getfullargspec(module_class.__init__)  # type: ignore[misc]
            names.update(signature.args[2:], signature.kwonlyargs)  # after self and student
            if signature.varkw is None:
                break
        return names


METHODS = {
    "mgdat": Method(MGDAT),
    "source-only": Method(None),
    "oracle": Method(None),
    "da-faster": Method(baselines.DAFaster, defaults={"lambda_dis": 1.0}),
    "adaptive-teacher": Method(
        baselines.AdaptiveTeacher, defaults={"threshold": 0.8, "lambda_dis": 0.1}
    ),
    "rfa-net": Method(
        baselines.RFANet, defaults={"threshold": 0.9, "lambda_unsup": 1.5, "lambda_dis": 1.0}
    ),
    "confmix": Method(baselines.ConfMix, defaults={"threshold": 0.25}),
}
PLUS_METHOD = Method(Plus)  # --method mgdat --teacher plus

# Each recipe replaces defaults of `Settings`.
RECIPES: dict[str, dict[str, Any]] = {
    "paper": {"test_zoom": (1.0,)},
    "plus": {
        # Optimization
        "optimizer": "adamw",
        "lr": 2e-4,
        "cool_down": 0.3,
        "burn_up_share": 0.75,
        # Detector
        "stride": 8,
        "anchor_sizes": (16, 32, 64, 128, 256),
        # Augmentation
        "zoom": (0.45, 2.6),
        "target_zoom": (0.7, 1.0),
        "sensor_augmentation": True,
        "weak_source_probability": 0.0,
        # Adaptation
        "teacher": "plus",
        "threshold": 0.9,
        "pfa": False,
        "imfa": False,
        "infa": False,
    },
}


def get_method(settings: Mapping[str, Any]) -> Method:
    """Return the row that the `method` and `teacher` settings select."""
    if settings["method"] == "mgdat" and settings["teacher"] == "plus":
        return PLUS_METHOD
    return METHODS[settings["method"]]


def make_method(student: FasterRCNN, settings: Mapping[str, Any]) -> nn.Module:
    """Construct the selected method, or an empty module for supervised training."""
    method = get_method(settings)
    if method.module is None:
        return nn.Module()
    names = method.get_parameter_names() & settings.keys()
    return method.module(student, **{name: settings[name] for name in names})
