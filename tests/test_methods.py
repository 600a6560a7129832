"""A method receives the settings that its constructor names."""

from torch import nn

import mgdat
from helpers import make_tiny_detector
from mgdat_kit.methods import METHODS, Method, make_method
from mgdat_kit.plus import Plus
from mgdat_kit.settings import Settings


def build_method(**overrides):
    settings = Settings(source="nwpu", target="dior", **overrides)
    return make_method(make_tiny_detector(), vars(settings))


def test_teacher_flag_selects_plus_and_base_class_settings_reach_it():
    assert type(build_method()) is mgdat.MGDAT
    method = build_method(teacher="plus", teacher_scale=1.5, lambda_unsup=0.25)
    assert (type(method), method.teacher_scale, method.lambda_unsup) == (Plus, 1.5, 0.25)


def test_parameter_with_a_default_is_connected_and_others_keep_their_defaults(monkeypatch):
    class Recorder(nn.Module):
        def __init__(self, student, lambda_dis=0.0, gamma=2, **options):
            super().__init__()
            self.arguments = lambda_dis, gamma, options

    monkeypatch.setitem(METHODS, "recorder", Method(Recorder, ("seed",), {"lambda_dis": 0.5}))
    assert build_method(method="recorder", seed=7).arguments == (0.5, 2, {"seed": 7})
