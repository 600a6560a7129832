"""--from: a new run that starts from a parent run's model."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import train
from format_1 import PINNED, write_pinned_run
from helpers import (
    TINY_SETTINGS,
    assert_same_state,
    format_flags,
    read_metrics,
    run_training,
    write_dataset,
)
from mgdat_kit.checkpoint import FORMAT_VERSION, load_checkpoint, load_trained_model
from mgdat_kit.data.identity import compute_image_identity
from mgdat_kit.data.resize_policy import get_model_gsd
from mgdat_kit.training.resume import resolve_settings
from mgdat_kit.utils.errors import InputError


@pytest.fixture(scope="module")
def parent_directory(tmp_path_factory):
    """A finished run whose teacher differs from its student. Tests do not modify it."""
    root = tmp_path_factory.mktemp("parent")
    datasets = {"source": write_dataset(root / "source")}
    datasets["target"] = write_dataset(root / "target", seed=1)
    overrides = {"ema": 0.5, "lambda_unsup": 0.7, "lr": 0.01, "iterations": 7, "source_gsd": 0.5}
    run_training(TINY_SETTINGS | datasets | overrides, out=root / "run")
    return root / "run"


def fine_tune(parent_path, run_directory, *flags):
    arguments = ["--from", parent_path, "--out", run_directory, "--device=cpu", *flags]
    train.main(list(map(str, arguments)))
    return load_checkpoint(run_directory)


def assert_same_weights(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def test_inherits_teacher_classes_and_settings_without_burn_up(parent_directory, tmp_path):
    parent = load_checkpoint(parent_directory)
    parent_files = {path: path.read_bytes() for path in parent_directory.glob("*.*")}
    new_target = write_dataset(tmp_path / "new-target", "bare", count=4, seed=2)
    run_directory = tmp_path / "child"

    child = fine_tune(parent_directory, run_directory, "--target", new_target)

    initial_model = load_trained_model(run_directory / "burn-up.pt").model
    assert_same_weights(initial_model.state_dict(), parent["teacher"])
    assert not torch.equal(child["teacher"]["head.fc2.bias"], parent["teacher"]["head.fc2.bias"])
    assert child["classes"] == parent["classes"]
    assert len(child["unlabelled_images"]) == 4
    changed = {
        name for name, value in child["settings"].items() if value != parent["settings"][name]
    }
    assert changed == {"start_from", "target", "out", "iterations", "burn_up", "ema"}
    assert child["settings"]["ema"] == pytest.approx(0.3535534)  # 0.5 ** 1.5
    is_adaptation_step = ["pseudo_labels" in row for row in read_metrics(run_directory)]
    assert is_adaptation_step == [True] * 3  # ceil((7 - 3) / 1.5) steps
    assert json.loads((run_directory / "results.json").read_text())["counts"]["before"] is not None
    assert parent_files == {path: path.read_bytes() for path in parent_files}


def test_writes_to_a_new_run_directory(parent_directory, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="not empty"):
        fine_tune(parent_directory, parent_directory)
    monkeypatch.chdir(tmp_path)
    train.main(["--from", str(parent_directory), "--iterations=1", "--device=cpu"])
    assert load_checkpoint(tmp_path / "runs/source-target-mgdat-continued")["step"] == 1


def test_starts_from_a_burn_up_model(parent_directory, tmp_path):
    fine_tune(parent_directory / "burn-up.pt", tmp_path, "--iterations=1")
    expected = load_checkpoint(parent_directory / "burn-up.pt")["student"]
    assert_same_weights(load_checkpoint(tmp_path / "burn-up.pt")["teacher"], expected)


def test_new_class_gets_new_outputs_and_old_outputs_are_unchanged(parent_directory, tmp_path):
    new_source = write_dataset(tmp_path / "new-source", seed=2)
    (new_source / "classes.txt").write_text("vehicle\nairplane")  # vehicle would sort first
    child = fine_tune(
        parent_directory, tmp_path / "child", "--source", new_source, "--iterations=1"
    )
    assert child["classes"] == ["storage-tank", "airplane", "vehicle"]

    parent_head = load_trained_model(parent_directory).model.head
    initial_head = load_trained_model(tmp_path / "child/burn-up.pt").model.head
    roi_features = torch.randn(1, 5, 7, 7, 256)
    _, parent_logits, parent_deltas = parent_head(roi_features)
    _, logits, deltas = initial_head(roi_features)
    torch.testing.assert_close(logits[..., [0, 1, 3]], parent_logits)
    torch.testing.assert_close(deltas[:, :, :2], parent_deltas)
    assert deltas.shape[2] == 3
    assert logits.softmax(-1)[..., 2].max() < 0.01
    assert child["student"]["head.classifier.bias"][2] != initial_head.classifier.bias[2]


@pytest.mark.parametrize("recipe", PINNED)
def test_starts_from_format_1(recipe, tmp_path):
    pinned_directory = Path(write_pinned_run(recipe, tmp_path)["out"])
    child = fine_tune(pinned_directory, tmp_path / "child", "--iterations=1")
    parent = torch.load(pinned_directory / "checkpoint.pt", weights_only=True)
    initial_weights = load_checkpoint(tmp_path / "child/burn-up.pt")["teacher"]
    assert_same_weights(initial_weights, parent["teacher"])
    assert (child["mgdat_format"], child["settings"]["recipe"]) == (FORMAT_VERSION, recipe)


def test_resumed_fine_tuning_is_bit_identical(parent_directory, tmp_path):
    overrides = {"start_from": parent_directory, "device": "cpu", "out": tmp_path / "stopped"}
    run_training(overrides, stop_step=1)
    resumed = fine_tune(parent_directory, tmp_path / "stopped", "--resume")
    assert_same_state(resumed, fine_tune(parent_directory, tmp_path / "uninterrupted"))
    initial_weights = load_checkpoint(tmp_path / "stopped/burn-up.pt")["teacher"]
    assert_same_weights(initial_weights, load_checkpoint(parent_directory)["teacher"])


@pytest.mark.parametrize("overrides", [{"head_width": 32}, {"burn_up": 2}], ids=str)
def test_inapplicable_flag_is_rejected(parent_directory, tmp_path, overrides):
    flags = format_flags(overrides)
    with pytest.raises(InputError, match=f"{flags[0]} .* with --from"):
        fine_tune(parent_directory, tmp_path, *flags)


@pytest.fixture(scope="module")
def grandchild_directory(parent_directory, tmp_path_factory):
    """Two generations after the parent, on a new source of four times the parent's GSD."""
    root = tmp_path_factory.mktemp("descendants")
    source = write_dataset(root / "source", seed=3)
    overrides = {"device": "cpu", "iterations": 2, "source": source, "source_gsd": 2.0}
    run_training(
        overrides, start_from=parent_directory / "model.pt", out=root / "child", stop_step=1
    )
    overrides |= {"start_from": root / "child", "out": root / "grandchild"}
    run_training(overrides, stop_step=1)
    run_training(overrides, resume=True, stop_step=2)
    return root / "grandchild"


def test_training_images_of_ancestors_are_remembered(parent_directory, grandchild_directory):
    parent_images, own_images = (
        set(map(compute_image_identity, run_directory.parent.glob("source/images/*")))
        for run_directory in (parent_directory, grandchild_directory)
    )
    assert len(parent_images | own_images) == 12
    assert load_trained_model(grandchild_directory).labelled_images == parent_images | own_images


def test_new_source_is_resized_to_the_parents_gsd(grandchild_directory):
    policies = load_trained_model(grandchild_directory).resize_policies
    assert get_model_gsd(policies) == pytest.approx(0.5)
    assert policies[-1].factor == pytest.approx(2.0 / 0.5)


def test_source_only_parent_adapts_to_a_given_target(run_settings):
    run_training(run_settings, stop_step=1, method="source-only")
    overrides = {"start_from": run_settings["out"]}
    new_target = overrides | {"target": "dior"}
    assert resolve_settings(new_target).method == "mgdat"
    assert resolve_settings(new_target).out == str(Path("runs/source-dior-mgdat-continued"))
    assert resolve_settings(new_target | {"method": "source-only"}).method == "source-only"
    assert resolve_settings(overrides).method == "source-only"


def test_resume_accepts_a_moved_or_deleted_parent_and_rejects_another(
    parent_directory, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("first").mkdir()
    for name in ("model.pt", "settings.json"):
        shutil.copy(parent_directory / name, "first")
    overrides = {"start_from": "first", "device": "cpu"}
    run_training(overrides, stop_step=1)

    with pytest.raises(InputError, match=r"started from .*first, not from .*burn-up\.pt"):
        resolve_settings({"start_from": parent_directory / "burn-up.pt"}, resume=True)
    moved_settings = resolve_settings({"start_from": parent_directory}, resume=True)
    assert moved_settings.threshold == 0.1
    shutil.rmtree("first")
    assert run_training(overrides, resume=True, stop_step=2)["step"] == 2
    with pytest.raises(InputError, match="second does not exist"):
        resolve_settings({"start_from": "second"}, resume=True)


def test_resume_with_a_parent_rejects_a_run_that_had_none(parent_directory):
    overrides = {"start_from": parent_directory / "burn-up.pt", "out": parent_directory}
    with pytest.raises(InputError, match="started without --from"):
        resolve_settings(overrides, resume=True)


def test_config_of_a_fine_tuning_run_keeps_the_parents_architecture(grandchild_directory):
    overrides = {"config": grandchild_directory / "settings.json"}
    settings = resolve_settings(overrides | {"recipe": "plus"})
    assert (settings.optimizer, settings.stride, settings.burn_up) == ("adamw", 16, 0)
    with pytest.raises(InputError, match="--stride cannot change"):
        resolve_settings(overrides | {"stride": 8})
