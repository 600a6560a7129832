"""The model from the end of burn-up, and runs that share one."""

import pytest
import torch

import data
from helpers import assert_same_state, make_tiny_settings, read_metrics, run_training
from mgdat_kit.checkpoint import load_checkpoint, load_trained_model
from mgdat_kit.training.burn_up import copy_burn_up_checkpoint
from mgdat_kit.utils.errors import InputError


def test_burn_up_model_is_the_student_at_the_end_of_burn_up(run_settings, tmp_path):
    student = run_training(run_settings, stop_step=3, out=str(tmp_path / "stopped"))["student"]
    run_training(run_settings, checkpoint_every=5)
    burn_up_model = load_trained_model(path := tmp_path / "run/burn-up.pt")
    torch.testing.assert_close(burn_up_model.model.state_dict(), student, rtol=0, atol=0)
    assert burn_up_model.step == 3
    assert not burn_up_model.unlabelled_images
    assert path.stat().st_size < 1.1 * sum(weight.nbytes for weight in student.values())


def test_shared_burn_up_is_bit_identical_to_an_independent_run(run_settings, tmp_path):
    run_training(run_settings, stop_step=3, method="source-only", out=str(tmp_path / "shared"))
    settings = make_tiny_settings(run_settings)
    copy_burn_up_checkpoint(tmp_path / "shared", settings, data.load_task(settings))
    assert_same_state(
        run_training(run_settings, resume=True),
        run_training(run_settings, out=str(tmp_path / "independent")),
    )
    assert read_metrics(tmp_path / "run") == read_metrics(tmp_path / "independent")
    assert_same_state(
        *(load_checkpoint(tmp_path / name / "burn-up.pt") for name in ("run", "independent"))
    )
    copy_burn_up_checkpoint(tmp_path / "shared", settings, data.load_task(settings))
    assert load_checkpoint(tmp_path / "run")["step"] == 6


def test_run_past_its_burn_up_cannot_be_shared(run_settings, tmp_path):
    run_training(run_settings, stop_step=4, method="source-only", out=str(tmp_path / "shared"))
    settings = make_tiny_settings(run_settings)
    with pytest.raises(InputError, match="did not stop at the end of a burn-up of 3"):
        copy_burn_up_checkpoint(tmp_path / "shared", settings, data.load_task(settings))
