"""The training loop: its optimizer, its stages and its determinism."""

import copy
import json
from pathlib import Path

import pytest
import torch

import mgdat
import train
from helpers import (
    assert_same_state,
    make_random_batch,
    make_tiny_models,
    read_metrics,
    run_training,
    write_dataset,
)
from mgdat_kit.methods import RECIPES
from mgdat_kit.utils.errors import InputError


def test_sgd_has_the_papers_momentum_and_weight_decay():
    models = make_tiny_models()
    optimizer, parameter = train.make_optimizer(models), models.student.head.fc2.bias
    optimizer.param_groups[0]["lr"] = 0.1
    parameter.data.fill_(100)
    for _ in range(2):
        parameter.grad = torch.ones_like(parameter)
        optimizer.step()
    first_velocity = 1 + 0.0001 * 100
    second_velocity = 0.9 * first_velocity + 1 + 0.0001 * (100 - 0.1 * first_velocity)
    expected = 100 - 0.1 * first_velocity - 0.1 * second_velocity
    assert parameter[0].item() == pytest.approx(expected, abs=2e-5)


def test_the_teacher_starts_as_the_student_and_then_follows_it(run_settings):
    run_settings |= {"ema": 0.75, "lr": 0.1}
    burn_up = run_training(run_settings, stop_step=3)
    torch.testing.assert_close(burn_up["teacher"], burn_up["student"], rtol=0, atol=0)

    next_step = run_training(run_settings, resume=True, stop_step=4)
    for key, weight in next_step["teacher"].items():
        expected = 0.75 * burn_up["teacher"][key] + 0.25 * next_step["student"][key]
        torch.testing.assert_close(weight, expected)
    rows = read_metrics(run_settings["out"])
    assert [row["step"] for row in rows if "pseudo_labels" in row] == [4]


def test_pretrained_weights_freeze_only_the_stem(run_settings, tmp_path):
    from torchvision.models import resnet18

    run_settings |= {"weights": str(tmp_path / "weights.pth")}
    weights = resnet18().state_dict()
    torch.save(weights, run_settings["weights"])
    student = run_training(run_settings, stop_step=2)["student"]
    assert torch.equal(student["backbone.stem.0.weight"], weights["conv1.weight"])
    trained_weight = student["backbone.layers.0.0.conv1.weight"]
    assert not torch.equal(trained_weight, weights["layer1.0.conv1.weight"])
    with pytest.raises(InputError, match="does not hold the weights of a resnet34"):
        run_training(run_settings, backbone="resnet34", out=str(tmp_path / "other"))


@pytest.mark.parametrize("recipe", RECIPES)
def test_target_labels_do_not_affect_the_weights(run_settings, tmp_path, recipe):
    run_settings |= {"recipe": recipe}
    expected = run_training(run_settings, stop_step=6)

    for label_file in Path(run_settings["target"]).glob("labels/*"):
        label_file.write_text("1 0.5 0.5 0.9 0.9\n" * 7)
    with_wrong_labels = run_training(run_settings, stop_step=6, out=str(tmp_path / "wrong"))
    assert_same_state(expected, with_wrong_labels)

    unlabelled_target = write_dataset(tmp_path / "bare", "bare", seed=1)
    run_settings |= {"target": str(unlabelled_target), "out": str(tmp_path / "none")}
    assert_same_state(expected, run_training(run_settings))
    assert json.loads((tmp_path / "none/results.json").read_text())["mAP"] is None
    assert len(list(tmp_path.glob("none/pictures/detections-*"))) == 6


def test_the_oracle_is_source_only_on_the_target(run_settings, tmp_path):
    oracle = run_training(run_settings, method="oracle")
    run_settings |= {"source": run_settings["target"], "out": str(tmp_path / "source-only")}
    assert_same_state(oracle, run_training(run_settings, method="source-only"))


@pytest.mark.parametrize("label_format", ["voc", "coco"])
def test_each_label_format_gives_the_same_loss_as_yolo(run_settings, tmp_path, label_format):
    run_training(run_settings, stop_step=1)
    source = write_dataset(tmp_path / label_format, label_format)
    run_training(run_settings, stop_step=1, source=str(source), out=str(tmp_path / "other"))
    [expected] = read_metrics(run_settings["out"])
    assert read_metrics(tmp_path / "other") == [pytest.approx(expected, rel=1e-2)]


def test_weights_depend_on_the_seed_but_not_on_workers_or_intervals(run_settings, tmp_path):
    expected = run_training(run_settings, stop_step=6, workers=0)
    changes = {"workers": 3, "eval_every": 2, "checkpoint_every": 1, "out": str(tmp_path / "b")}
    assert_same_state(expected, run_training(run_settings, stop_step=6, **changes))
    with_other_seed = run_training(run_settings, stop_step=6, seed=1, out=str(tmp_path / "c"))
    with pytest.raises(AssertionError):
        assert_same_state(expected, with_other_seed)


@pytest.mark.parametrize(
    ("image_loss", "non_finite_names"),
    [
        (lambda source, target: source.sum() * torch.nan, ["loss", "dis_img", "gradient_norm"]),
        (lambda source, target: torch.tensor(torch.inf), ["loss", "dis_img", "gradient_norm"]),
        (lambda source, target: (source.sum() * 0).sqrt(), ["gradient_norm"]),
    ],
    ids=["loss", "constant", "gradient"],
)
def test_a_non_finite_step_changes_no_state(image_loss, non_finite_names, monkeypatch):
    models = make_tiny_models()
    optimizer = train.make_optimizer(models)
    update = train.make_update(models, optimizer)
    batches = make_random_batch(), make_random_batch(box_count=0)

    def get_state():
        return [models.state_dict(), optimizer.state_dict()["state"]]

    update(4, *batches)
    expected = copy.deepcopy(get_state())
    with monkeypatch.context() as patch:
        patch.setattr(mgdat, "image_loss", image_loss)
        assert update(5, *batches) == {"skipped": non_finite_names}
    torch.testing.assert_close(get_state(), expected, rtol=0, atol=0)
    assert "skipped" not in update(6, *batches)


def test_corrupt_images_do_not_end_a_run_and_count_as_missed(run_settings, tmp_path, capsys):
    for domain in ("source", "target"):
        truncated = tmp_path / domain / "images/scene0.png"
        truncated.write_bytes(truncated.read_bytes()[:200])
        (tmp_path / domain / "images/scene1.png").write_bytes(b"")
    assert run_training(run_settings)["step"] == 6
    results = json.loads((tmp_path / "run/results.json").read_text())
    assert results["images_missed"] == ["scene0", "scene1"]
    assert results["boxes"]["airplane"] == 5
    assert "scene0.png is not a readable image" in capsys.readouterr().err
