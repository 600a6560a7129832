"""Detector construction, and the backbone example of docs/development.md."""

import re

import pytest
import torch
from PIL import Image
from torchvision.models import vgg
from torchvision.transforms.functional import normalize

from helpers import ROOT, TINY_SETTINGS, read_metrics, run_training
from mgdat_kit import Detector
from mgdat_kit.modeling.build import BACKBONES, Architecture, make_detector, make_student
from mgdat_kit.utils.errors import InputError


@pytest.fixture
def example_backbone():
    page = (ROOT / "docs/development.md").read_text("utf-8")
    [example] = re.findall(r"```python\n(.+?)```", page, re.DOTALL)
    exec(example, {})
    yield
    del BACKBONES["vgg16"]


def make_architecture(backbone, stride=16):
    return Architecture.from_settings(TINY_SETTINGS | {"backbone": backbone, "stride": stride})


def test_example_backbone_equals_torchvisions_features(example_backbone, tmp_path):
    reference = vgg.make_layers(vgg.cfgs["D"])
    torch.save(reference.state_dict(prefix="features."), tmp_path / "vgg16.pth")
    student = make_student(make_architecture("vgg16"), 2, str(tmp_path / "vgg16.pth"))
    images = torch.randint(256, (1, 3, 32, 32))
    maps = student.backbone(images)
    assert [feature_map.shape[1:3] for feature_map in maps] == [(256, 8), (512, 4), (512, 2)]
    normalized = normalize(images / 255, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    torch.testing.assert_close(maps[2], reference[:30](normalized))


def test_example_backbone_trains_and_detects(example_backbone, run_settings):
    overrides = {"backbone": "vgg16", "size": 32, "iterations": 2, "burn_up": 1}
    run_training(run_settings, stop_step=2, **overrides)
    assert read_metrics(run_settings["out"])[-1]["dis_pix"] > 0
    assert len(Detector(run_settings["out"])(Image.new("RGB", (80, 64))).boxes)


def test_unsupported_stride_is_rejected(example_backbone):
    with pytest.raises(InputError, match="--backbone vgg16 needs --stride 16, not 8"):
        make_detector(make_architecture("vgg16", stride=8), 2)


def test_unregistered_backbone_is_rejected():
    with pytest.raises(InputError, match=r"vgg16 is not in .*BACKBONES"):
        make_detector(make_architecture("vgg16"), 2)


def test_weights_of_another_model_are_rejected(tmp_path):
    torch.save({"features.0.weight": torch.zeros(1)}, tmp_path / "other.pth")
    with pytest.raises(InputError, match=r"other\.pth does not hold .*resnet18"):
        make_student(make_architecture("resnet18"), 2, str(tmp_path / "other.pth"))
