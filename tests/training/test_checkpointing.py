"""Stopping a run, and resuming it."""

import errno
import signal
import subprocess
import sys

import pytest
import torch

import mgdat
from helpers import ROOT, assert_same_state, format_flags, read_metrics, run_training
from mgdat_kit.checkpoint import load_checkpoint
from mgdat_kit.training.checkpointing import capture_stop_signals
from mgdat_kit.training.run_directory import RunDirectory
from mgdat_kit.utils.errors import InputError, exit_on_user_error

# Kills the process at a step, either before its metrics are logged or while it is being saved.
FAULT_INJECTION_SCRIPT = """
import os, signal, sys, torch, train
from mgdat_kit.training.run_directory import RunDirectory
fault = int(sys.argv[1]), sys.argv[2]
log_metrics, save = RunDirectory.log_metrics, torch.save
def kill_or_log(self, step, metrics):
    if (step, "log") == fault:
        os.kill(os.getpid(), signal.SIGKILL)
    log_metrics(self, step, metrics)
def save_and_kill(checkpoint, file):
    save(checkpoint, file)
    if (checkpoint["step"], "save") == fault:
        file.truncate(1000)
        os.kill(os.getpid(), signal.SIGKILL)
RunDirectory.log_metrics, torch.save = kill_or_log, save_and_kill
train.main(sys.argv[3:])
"""


def assert_resumes_exactly(run_settings, tmp_path):
    """Resume the run, and compare it with an uninterrupted one."""
    directories = tmp_path / "run", tmp_path / "uninterrupted"
    resumed = run_training(run_settings, resume=True, stop_step=6)
    assert_same_state(resumed, run_training(run_settings, stop_step=6, out=str(directories[1])))
    assert read_metrics(directories[0]) == read_metrics(directories[1])
    assert_same_state(*(load_checkpoint(directory / "burn-up.pt") for directory in directories))


@pytest.mark.parametrize(
    "changes", [{"method": "confmix"}, {"method": "rfa-net"}, {"recipe": "plus"}], ids=str
)
def test_methods_with_their_own_state_resume_exactly(run_settings, tmp_path, changes):
    run_training(run_settings | changes, stop_step=4)
    assert_resumes_exactly(run_settings | changes, tmp_path)


@pytest.mark.parametrize(("step", "operation"), [(1, "log"), (6, "log"), (6, "save")])
def test_a_killed_run_resumes_exactly(run_settings, tmp_path, step, operation):
    run_settings |= {"checkpoint_every": 3, "threshold": 0.1}
    command = [sys.executable, "-c", FAULT_INJECTION_SCRIPT, str(step), operation]
    command += [*format_flags(run_settings), "--resume"]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert process.returncode == -signal.SIGKILL, process.stderr
    with (tmp_path / "run/metrics.jsonl").open("a") as metrics_file:
        metrics_file.write('{"step": 9, "lo')
    assert_resumes_exactly(run_settings, tmp_path)


@pytest.fixture
def default_hangup_handler():
    """Restore SIGHUP's default handler, which nohup replaces."""
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, previous_handler)


@pytest.mark.usefixtures("default_hangup_handler")
@pytest.mark.parametrize(
    ("signal_name", "stop_step"), [("SIGINT", 2), ("SIGUSR1", 3), ("SIGHUP", 4), ("SIGTERM", 5)]
)
def test_a_stop_signal_saves_the_current_step(
    run_settings, tmp_path, monkeypatch, signal_name, stop_step
):
    log_metrics, number = RunDirectory.log_metrics, getattr(signal, signal_name)

    def signal_and_log(self, step, metrics):
        if step == stop_step:
            signal.raise_signal(number)
        log_metrics(self, step, metrics)

    with monkeypatch.context() as patch, pytest.raises(SystemExit) as raised, exit_on_user_error():
        patch.setattr(RunDirectory, "log_metrics", signal_and_log)
        run_training(run_settings)
    assert raised.value.code == 128 + number
    assert load_checkpoint(tmp_path / "run")["step"] == stop_step
    assert_resumes_exactly(run_settings, tmp_path)


@pytest.mark.usefixtures("default_hangup_handler")
def test_sighup_stays_ignored_under_nohup():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with capture_stop_signals() as received_signals:
        signal.raise_signal(signal.SIGHUP)
        signal.raise_signal(signal.SIGUSR1)
    assert received_signals == [signal.SIGUSR1]


def test_an_error_saves_the_last_finished_step(run_settings, tmp_path, monkeypatch, capsys):
    def fail_after_burn_up(*arguments):
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(mgdat, "pseudo_labels", fail_after_burn_up)
        run_training(run_settings)
    assert load_checkpoint(tmp_path / "run")["step"] == 3
    assert "Saved step 3." in capsys.readouterr().err
    assert_resumes_exactly(run_settings, tmp_path)


def test_the_loss_scale_is_restored(run_settings, monkeypatch):
    # The scaler is enabled as for float16, which is too slow on a CPU.
    def make_scaler(device, *arguments, **keywords):
        return scaler_type(device, 1024, growth_interval=1)

    scaler_type = torch.amp.GradScaler
    monkeypatch.setattr(torch.amp, "GradScaler", make_scaler)
    assert run_training(run_settings, stop_step=1)["scaler"]["scale"] == 2048
    assert run_training(run_settings, resume=True, stop_step=2)["scaler"]["scale"] == 4096


def test_a_full_disk_keeps_the_last_checkpoint(run_settings, tmp_path, monkeypatch):
    def save_to_full_disk(checkpoint, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    expected = run_training(run_settings, stop_step=2)
    monkeypatch.setattr(torch, "save", save_to_full_disk)
    with pytest.raises(InputError, match="No space left"):
        run_training(run_settings, resume=True)
    assert_same_state(expected, load_checkpoint(tmp_path / "run"))
    assert not list(tmp_path.glob("run/*.partial"))


def test_running_out_of_memory_gives_one_message(capsys):
    with pytest.raises(SystemExit, match=r"out of memory.*--crop"), exit_on_user_error():
        torch.empty(2**60, dtype=torch.uint8)
