"""Runs that diverge, or whose teacher produces no pseudo-labels."""

import itertools

import pytest
import torch

import mgdat
import train
from helpers import (
    make_random_batch,
    make_tiny_models,
    make_tiny_settings,
    read_metrics,
    run_training,
)
from mgdat_kit.checkpoint import load_checkpoint
from mgdat_kit.methods import METHODS
from mgdat_kit.settings import make_settings
from mgdat_kit.training.divergence import SUPERVISED_LOSS_KEYS, DivergenceError, DivergenceMonitor
from mgdat_kit.training.run_directory import RunDirectory

SETTINGS = make_settings(source="nwpu", target="dior")


def inject_infinite_loss(monkeypatch, call_numbers):
    """Make the burn-up loss infinite in the calls `call_numbers`, counted from 1."""
    burn_up_loss, call_counter = mgdat.burn_up_loss, itertools.count(1)

    def compute_faulty_loss(*arguments):
        loss, log = burn_up_loss(*arguments)
        return loss + (torch.inf if next(call_counter) in call_numbers else 0), log

    monkeypatch.setattr(mgdat, "burn_up_loss", compute_faulty_loss)


def test_warns_after_100_steps_without_pseudo_labels(capsys):
    monitor = DivergenceMonitor()
    for step, count in enumerate([0] * 99 + [0.5] + [0] * 99):
        monitor.check_step(step, {"pseudo_labels": count}, SETTINGS)
    assert capsys.readouterr().err == ""
    monitor.check_step(200, {"pseudo_labels": 0}, SETTINGS)
    assert "lower --threshold" in capsys.readouterr().err


def test_a_diverging_run_fails_and_keeps_its_last_valid_checkpoint(run_settings, tmp_path):
    run_settings |= {"lr": 10, "iterations": 60, "warm_up": 60, "checkpoint_every": 2}
    with pytest.raises(DivergenceError, match=r"diverged.*lower --lr.*keeps step") as raised:
        run_training(run_settings)
    *valid_rows, last_row = read_metrics(run_settings["out"])
    assert last_row["loss"] > 300 > max(row["loss"] for row in valid_rows)
    saved_step = load_checkpoint(tmp_path / "run")["step"]
    assert saved_step == len(valid_rows) // 2 * 2
    assert f"keeps step {saved_step}," in str(raised.value)

    with pytest.raises(DivergenceError, match="diverged"):
        run_training(run_settings, resume=True)
    assert not (tmp_path / "run/results.json").exists()


@pytest.mark.parametrize(("iterations", "skipped_count"), [(6, 4), (40, 20)])
def test_consecutive_infinite_losses_end_the_run_without_saving(
    run_settings, tmp_path, monkeypatch, iterations, skipped_count
):
    run_settings |= {"method": "source-only", "iterations": iterations, "checkpoint_every": 1}
    run_training(run_settings, stop_step=2)
    inject_infinite_loss(monkeypatch, call_numbers=range(99))
    with pytest.raises(DivergenceError, match=rf"{skipped_count} consecutive steps.*keeps step 2,"):
        run_training(run_settings, resume=True)
    assert load_checkpoint(tmp_path / "run")["step"] == 2


def test_one_infinite_loss_postpones_the_checkpoint_by_one_step(run_settings, monkeypatch):
    inject_infinite_loss(monkeypatch, call_numbers=[3, 6])
    saved_steps = []
    monkeypatch.setattr(
        RunDirectory, "save_checkpoint", lambda self: saved_steps.append(self.state.step)
    )
    run_settings |= {"method": "source-only", "checkpoint_every": 3}
    results = train.train(make_tiny_settings(run_settings))
    assert saved_steps == [4, 6]
    assert results["skipped_steps"] == 2


def test_the_loss_limit_is_at_least_300_and_applies_to_the_supervised_terms():
    monitor = DivergenceMonitor()
    monitor.check_step(1, {"sup_roi_cls": 0.01}, SETTINGS)  # as under --from
    monitor.check_step(2, {"sup_roi_cls": 299, "sup_sigma": 1e4, "dis_img": 1e6}, SETTINGS)
    with pytest.raises(DivergenceError, match="301 at step 3"):
        monitor.check_step(3, {"sup_roi_cls": 300, "sup_rpn_reg": 1}, SETTINGS)


def test_the_loss_limit_is_100_times_a_large_first_loss():
    monitor = DivergenceMonitor()
    monitor.check_step(1, {"sup_roi_cls": 500}, SETTINGS)  # as with untrained --weights
    monitor.check_step(2, {"sup_roi_cls": 49_000}, SETTINGS)
    with pytest.raises(DivergenceError):
        monitor.check_step(3, {"sup_roi_cls": 51_000}, SETTINGS)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_logs_the_supervised_terms(method):
    models = make_tiny_models(method=method)
    update = train.make_update(models, train.make_optimizer(models))
    target = make_random_batch(box_count=0) if models.settings.is_adaptive else None
    metrics = update(4, make_random_batch(), target)
    assert 1 < sum(metrics[key] for key in SUPERVISED_LOSS_KEYS) < 10
