"""--config: repetition of a stored run's settings."""

import dataclasses
import json

import pytest

import format_1
from helpers import ROOT, run_training
from mgdat_kit.settings import Settings
from mgdat_kit.training.command_line import parse_settings
from mgdat_kit.training.resume import resolve_settings
from mgdat_kit.utils.errors import InputError

DATASETS = {"source": "nwpu", "target": "dior"}


def resolve_config(directory, stored_settings, flags=""):
    path = directory / "settings.json"
    path.write_text(json.dumps(stored_settings))
    return resolve_settings(*parse_settings(["--config", str(path), *flags.split()]))


@pytest.mark.parametrize(
    ("stored", "flags", "expected"),
    [
        ({"recipe": "plus", "bands": (3, 2, 1), "class_map": {"a": "b"}}, "", {}),
        ({"method": "source-only", "seed": 1}, "--seed 2", {"seed": 2}),
        ({"preset": "cpu"}, "--iterations 400 --size 256", {"iterations": 400, "size": 256}),
        ({"burn_up": 7, "ema": 0.5, "crop": 100}, "--iterations 400", {"iterations": 400}),
        ({"burn_up": 7}, "--burn-up-share 0.5", {"burn_up": None, "burn_up_share": 0.5}),
        ({"seed": 1}, "--method da-faster", {"method": "da-faster"}),
        ({"recipe": "plus"}, "--recipe paper --preset cpu", {"recipe": "paper", "preset": "cpu"}),
        ({"target_gsd": 2}, "--target hrrsd", {"target": "hrrsd", "target_gsd": 0}),
    ],
)
def test_config_with_flags_equals_the_edited_command(tmp_path, stored, flags, expected):
    stored_settings = dataclasses.asdict(Settings(**DATASETS, **stored, out="original"))
    actual = resolve_config(tmp_path, stored_settings, flags)
    assert actual == Settings(**DATASETS | stored | expected)


def test_format_1_settings_keep_their_behaviour(tmp_path):
    stored_settings = format_1.PINNED["plus"]["plain"]["settings"] | DATASETS
    settings = resolve_config(tmp_path, stored_settings)
    assert (settings.teacher, settings.stride, settings.test_zoom) == ("plus", 16, (1.25,))
    assert (settings.instances, settings.rotate90, settings.cool_down) == ("labelled", False, 0)


def test_format_2_settings_are_renamed(tmp_path):
    pinned = json.loads((ROOT / "tests/format_2.json").read_text())["plus"]
    settings = resolve_config(tmp_path, json.loads(pinned["text_files"]["settings.json"]))
    assert (settings.teacher, settings.teacher_scale, settings.ema) == ("plus", 2, 0.5)
    assert (settings.object_crops, settings.random_erasing) == (True, False)


@pytest.mark.parametrize(
    ("stored", "flags", "message"),
    [
        ([1], "", r"settings\.json is not a run's"),
        ({"mAP": 1}, "", r"settings\.json: unknown setting: mAP"),
        ({"lr": "high"}, "", r"settings\.json: --lr must be of type float"),
        (DATASETS, "--from run", "cannot be combined with --from"),
        (DATASETS | {"method": "confmix"}, "--no-pfa", "--no-pfa has no effect"),
    ],
)
def test_invalid_config_is_rejected(tmp_path, stored, flags, message):
    with pytest.raises(InputError, match=message):
        resolve_config(tmp_path, stored, flags)


def test_resume_with_another_config_is_rejected(run_settings, tmp_path):
    run_training(run_settings, stop_step=1)
    config_path = tmp_path / "config.json"
    config_path.write_text(json.dumps({"seed": 1}))
    with pytest.raises(InputError, match=r"--seed 0 \(now 1\)"):
        run_training({"config": config_path, "out": run_settings["out"]}, resume=True)
