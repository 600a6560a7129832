"""The checkpoint format, model.pt, and checkpoints that cannot be opened or resumed."""

import shutil
from pathlib import Path

import pytest
import torch

import train
from helpers import TINY_SETTINGS, run_training, write_dataset
from mgdat_kit.checkpoint import load_checkpoint, load_trained_model, remove_paths
from mgdat_kit.migration import migrate_settings
from mgdat_kit.settings import Settings
from mgdat_kit.training.resume import resolve_settings
from mgdat_kit.utils.errors import InputError


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ({"closer_look": 1.0}, {"teacher": "paper", "teacher_scale": 2.0}),
        ({"closer_look": 1.5}, {"teacher": "plus", "teacher_scale": 1.5}),
        ({"aim": True, "turns": False}, {"object_crops": True, "rotate90": False}),
        ({"turns": True, "sensors": True}, {"rotate90": True, "sensor_augmentation": True}),
        ({"erasures": False}, {"random_erasing": False}),
    ],
)
def test_renamed_settings_are_migrated(stored, expected):
    settings = migrate_settings({"closer_look": 1.0} | stored)
    assert {name: settings[name] for name in expected} == expected
    assert settings.keys().isdisjoint(stored)


def test_resume_with_other_settings_or_data_is_rejected(run_settings):
    run_training(run_settings, stop_step=1)
    with pytest.raises(InputError, match=r"--lambda-dis 0.001 \(now 0.01\)"):
        run_training(run_settings, resume=True, lambda_dis=0.01)
    Path(run_settings["target"], "images/scene0.png").unlink()
    Path(run_settings["source"], "labels/scene0.txt").write_text("0 0.5 0.5 0.2 0.2")
    with pytest.raises(InputError, match="other labels, other unlabelled images"):
        run_training(run_settings, resume=True)


@pytest.mark.parametrize(
    ("content", "byte_count", "message"),
    [
        ({"mgdat_format": 1}, 200, "not an MGDAT"),
        ({"model": 1}, None, "not an MGDAT"),
        ({"mgdat_format": 99}, None, "newer"),
        (Path(), None, "not an MGDAT"),
    ],
)
def test_invalid_checkpoint_raises_input_error(tmp_path, content, byte_count, message):
    path = tmp_path / "checkpoint.pt"
    torch.save(content, path)
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(InputError, match=message):
        load_checkpoint(tmp_path)


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    """A finished run. Tests do not modify it."""
    root = tmp_path_factory.mktemp("private")
    source, target = write_dataset(root / "source"), write_dataset(root / "target", seed=1)
    datasets = {"source": source, "target": target, "data_root": root}
    run_training(TINY_SETTINGS | datasets, iterations=4, ema=0.5, out=root / "run")
    return root / "run"


@pytest.mark.parametrize("file_name", ["checkpoint.pt", "burn-up.pt", "model.pt"])
def test_file_holds_no_path_or_image_name(run_directory, file_name):
    content = (run_directory / file_name).read_bytes()
    assert b"storage-tank" in content  # Strings are stored uncompressed.
    assert run_directory.parent.name.encode() not in content
    assert b"scene0" not in content
    trained_model = load_trained_model(run_directory / file_name)
    assert trained_model.get_default_dataset() == str(run_directory.parent / "target")


def test_remove_paths_keeps_builtin_datasets_and_file_names():
    weights = "https://example.org/private/resnet.pth?token=secret"
    settings = Settings(
        source="nwpu", target="/private/a", weights=weights, start_from="/private/b"
    )
    stored = remove_paths(vars(settings))
    expected = {"source": ("nwpu",), "target": None, "weights": "resnet.pth", "start_from": "b"}
    assert {name: stored[name] for name in expected} == expected


def test_model_file_is_the_final_teacher_without_training_state(run_directory, tmp_path):
    shutil.copy(run_directory / "model.pt", tmp_path)
    actual, expected = load_trained_model(tmp_path), load_trained_model(run_directory)
    torch.testing.assert_close(
        actual.model.state_dict(), expected.model.state_dict(), rtol=0, atol=0
    )
    for name in ("title", "classes", "resize_policies", "labelled_images", "unlabelled_images"):
        assert getattr(actual, name) == getattr(expected, name)
    weight_bytes = sum(tensor.nbytes for tensor in actual.model.state_dict().values())
    assert (tmp_path / "model.pt").stat().st_size < 1.01 * weight_bytes
    with pytest.raises(InputError, match="has no student"):
        load_trained_model(tmp_path, role="student")


def test_checkpoint_outside_its_run_directory_needs_dataset_flags(run_directory, tmp_path):
    path = shutil.copy(run_directory / "checkpoint.pt", tmp_path)
    with pytest.raises(InputError, match="add --data"):
        load_trained_model(path).get_default_dataset()
    with pytest.raises(InputError, match="add --source"):
        resolve_settings({"start_from": path})
    with pytest.raises(InputError, match="add --target"):
        resolve_settings({"out": tmp_path, "source": "nwpu"}, resume=True)
    assert resolve_settings({"start_from": path, "source": "nwpu", "target": "dior"}).size == 64


def test_run_directory_alone_resumes_and_reads_tensors_once(run_directory, tmp_path, monkeypatch):
    copied_directory = shutil.copytree(run_directory, tmp_path / "run")
    torch_load, read_file_names = torch.load, []

    def record_load(path, *args, **kwargs):
        if not kwargs.get("mmap"):
            read_file_names.append(path.name)
        return torch_load(path, *args, **kwargs)

    monkeypatch.setattr(torch, "load", record_load)
    train.main(["--out", str(copied_directory), "--resume"])
    assert read_file_names.count("checkpoint.pt") == 1
