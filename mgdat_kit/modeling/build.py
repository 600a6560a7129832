"""Construction of a detector from its architecture and backbone weights."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from faster_rcnn import Backbone, FasterRCNN
from mgdat_kit.modeling.pretrained_weights import (
    IMAGENET_MIRROR_URL,
    download_weights,
    load_tensors,
)
from mgdat_kit.modeling.stride8_backbone import Stride8Backbone
from mgdat_kit.utils.errors import InputError

# The choices of --backbone, each with its class for each --stride. A class is called with the name
# and the initial weights. docs/development.md describes the interface.
BACKBONES: dict[str, Mapping[int, Callable[..., Backbone]]] = {
    name: {16: Backbone, 8: Stride8Backbone}
    for name in ("resnet18", "resnet34", "resnet50", "resnet101")
}


class Architecture(NamedTuple):
    """The hyperparameters of a detector. `FasterRCNN` describes the last five."""

    backbone: str
    stride: int  # of the feature map that the RPN and the box head read: 8 or 16
    anchor_sizes: Sequence[float]
    proposals: Sequence[int]
    test_proposals: Sequence[int]
    rois: int
    head_width: int

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> "Architecture":
        return cls(**{name: settings[name] for name in cls._fields})


def make_detector(
    architecture: Architecture,
    num_classes: int,
    backbone_weights: Mapping[str, Tensor] | None = None,
) -> FasterRCNN:
    """Build a detector. Without `backbone_weights`, the backbone is randomly initialized too."""
    name, stride = architecture.backbone, architecture.stride
    if name not in BACKBONES:
        raise InputError(f"the backbone {name} is not in mgdat_kit.modeling.build.BACKBONES")
    if stride not in BACKBONES[name]:
        strides = " or ".join(map(str, BACKBONES[name]))
        raise InputError(f"--backbone {name} needs --stride {strides}, not {stride}")
    return FasterRCNN(
        num_classes,
        BACKBONES[name][stride](name, backbone_weights),
        anchor_sizes=architecture.anchor_sizes,
        proposals=architecture.proposals,
        test_proposals=architecture.test_proposals,
        rois=architecture.rois,
        head_width=architecture.head_width,
    )


def make_student(architecture: Architecture, num_classes: int, weights: str) -> FasterRCNN:
    """Build a detector whose backbone has `weights`: "imagenet", "none", a path or a URL."""
    from torchvision.models import get_model_weights, list_models

    backbone = architecture.backbone
    if weights == "none":
        return make_detector(architecture, num_classes)
    if weights == "imagenet":
        if backbone not in list_models():
            raise InputError(
                f"torchvision has no {backbone}. Pass --weights FILE or --weights none"
            )
        url = get_model_weights(backbone)["IMAGENET1K_V1"].url
        path = download_weights([url, IMAGENET_MIRROR_URL.format(backbone)])
    else:
        path = download_weights([weights]) if "://" in weights else Path(weights)
    state_dict = load_tensors(path, "a weights file")
    try:
        return make_detector(architecture, num_classes, state_dict)
    except (RuntimeError, AttributeError, KeyError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"{path} does not hold the weights of a {backbone}: {cause}") from error
