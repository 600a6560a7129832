"""The settings of a run: defaults, validation, and flags without effect."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest

import train
from mgdat_kit.settings import Settings, make_settings
from mgdat_kit.training.command_line import parse_settings
from mgdat_kit.utils.errors import InputError

DATASETS = {"source": "nwpu", "target": "dior"}


def parse_flags(flags=""):
    overrides, _ = parse_settings(f"--source nwpu --target dior {flags}".split())
    return make_settings(**overrides)


def test_the_defaults_are_the_papers():
    settings = parse_flags()
    assert (settings.backbone, settings.batch_size) == ("resnet101", 2)
    assert (settings.size, settings.crop) == (800, 800)
    assert (settings.iterations, settings.burn_up) == (24000, 4000)
    assert (settings.lr, settings.ema) == (0.00125, 0.9996)
    assert (settings.threshold, settings.lambda_unsup, settings.lambda_dis) == (0.6, 1, 0.001)
    assert Path(settings.out) == Path("runs/nwpu-dior-mgdat")
    learning_rates = [train.compute_learning_rate(step, settings) for step in (500, 1000, 24000)]
    assert learning_rates == [0.000625, 0.00125, 0.00125]


def test_constructor_applies_the_preset_and_derives_the_schedule():
    settings = Settings(**DATASETS, preset="cpu")
    assert (settings.backbone, settings.crop, settings.burn_up) == ("resnet18", 320, 3000)
    assert train.compute_learning_rate(1, settings) == pytest.approx(0.005 / 167)
    assert settings == parse_flags("--preset cpu") == dataclasses.replace(settings)


def test_replace_validates_the_new_value():
    with pytest.raises(InputError, match="--burn-up 4000 exceeds --iterations 10"):
        dataclasses.replace(Settings(**DATASETS), iterations=10)


def test_values_are_converted_to_plain_types(tmp_path):
    settings = Settings(source=tmp_path, target="dior", zoom=[1, 2], seed=np.int64(3))
    assert (settings.source, settings.zoom) == ((str(tmp_path),), (1.0, 2.0))
    assert type(settings.seed) is int  # torch.load(weights_only=True) rejects NumPy scalars


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"iterations": 2400}, (400, 100, 0.996)),
        ({"iterations": 2}, (1, 1, 0)),
        ({"iterations": 2400, "burn_up": 7, "ema": 0.5}, (7, 100, 0.5)),
    ],
)
def test_schedule_scales_with_iterations_unless_overridden(overrides, expected):
    settings = Settings(**DATASETS, **overrides)
    assert (settings.burn_up, settings.warm_up, settings.ema) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"iterations": 0}, "--iterations must be at least 1"),
        ({"ema": 1.5}, "--ema must be at least 0 and at most 1, not 1.5"),
        ({"ema": -1}, "--ema must be at least 0"),
        ({"lr": float("nan")}, "--lr must be at least 0"),
        ({"lambda_dis": float("inf")}, "--lambda-dis must be at least 0 and finite"),
        ({"zoom": [0, 1]}, "--zoom must be at least 0.1"),
        ({"zoom": [2, 1]}, "--zoom takes the minimum first"),
        ({"zoom": 2}, "--zoom takes 2 values, not 1"),
        ({"anchor_sizes": []}, "--anchor-sizes takes at least one value"),
        ({"burn_up": 30000}, "--burn-up 30000 exceeds --iterations 24000"),
        ({"burn_up": 0}, "--burn-up must be at least 1"),
        ({"size": "800"}, "--size must be of type int"),
        ({"pfa": "false"}, "--pfa must be of type bool"),
        ({"class_map": "a=b"}, "--class-map must be a dict"),
        ({"stride": 4}, "--stride must be one of 8, 16"),
        ({"preset": "gpu"}, "--preset must be one of paper, cpu"),
        ({"source_gsd": [1, 2]}, "--source-gsd takes one value for each of the 1 sources"),
        ({"learning_rate": 0.1}, "unknown setting: learning_rate"),
        ({"target": ""}, "--method mgdat needs --target"),
    ],
)
def test_invalid_value_is_rejected(overrides, message):
    with pytest.raises(InputError, match=message):
        Settings(**DATASETS | overrides)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--recipe plus --lambda-dis 0.1", "--lambda-dis has no effect without --pfa"),
        ("--method da-faster --no-pfa", "--no-pfa has no effect with --method da-faster"),
        ("--method da-faster --threshold 0.5", "--threshold has no effect"),
        ("--method confmix --teacher plus", "--teacher has no effect with --method confmix"),
        ("--teacher-scale 1.01", "--teacher-scale has no effect without --teacher plus"),
        ("--no-strong --sensor-augmentation", "--sensor-augmentation has no effect"),
        ("--method source-only --target-zoom 1 2", "--target-zoom has no effect"),
        ("--burn-up 5 --burn-up-share 0.5", "--burn-up-share has no effect"),
        ("--burn-up-share 1", "--burn-up-share 1.0 leaves no adaptation step"),
        ("--burn-up 24000", "--burn-up 24000 leaves no adaptation step"),
    ],
)
def test_flag_without_effect_is_rejected(flags, message):
    with pytest.raises(InputError, match=message):
        parse_flags(flags)


def test_each_stage_has_its_own_learning_rate_decay():
    settings = Settings(**DATASETS, iterations=30, burn_up=20, warm_up=1, lr=1, cool_down=0.2)
    steps = (17, 18, 20, 21, 29, 30)
    learning_rates = [train.compute_learning_rate(step, settings) for step in steps]
    assert learning_rates == [1, 0.75, 0.25, 1, 1, 0.5]
