"""Training under torchrun."""

import json
import signal
import socket
import subprocess
import sys

import pytest
import torch

import evaluate
from helpers import ROOT, format_flags, read_metrics, read_test_dataset
from mgdat_kit.checkpoint import load_trained_model

# Trains until rank 1 alone gets SIGUSR1, resumes, and saves what each rank saw. Rank 0's teacher
# gives every candidate a probability of 0, so it has no pseudo-labels and no score statistics.
WORKER_SCRIPT = """
import os, signal, sys, torch, train
from mgdat_kit import Detector
from mgdat_kit.plus import Plus
from mgdat_kit.training.run_directory import RunDirectory
from mgdat_kit.training.command_line import parse_settings
rank, report = os.environ["RANK"], {"image_count": 0}
log_metrics, start_job = RunDirectory.log_metrics, Detector.start_job
predict_candidates = Plus.predict_candidates
def log_and_signal(self, step, metrics):
    log_metrics(self, step, metrics)
    report["step"], report["state"] = step, self.state.models.state_dict()
    if (rank, step) == ("1", 4):
        signal.raise_signal(signal.SIGUSR1)
def count_and_start(self, sample):
    report["image_count"] += 1
    return start_job(self, sample)
def predict_nothing(*arguments):
    probabilities, boxes = predict_candidates(*arguments)
    return 0 * probabilities, boxes
RunDirectory.log_metrics, Detector.start_job = log_and_signal, count_and_start
if rank == "0":
    Plus.predict_candidates = predict_nothing
settings = train.resolve_settings(*parse_settings(sys.argv[2:]))
with train.distributed.join_process_group("cpu"):
    try:
        train.train(settings)
    except SystemExit as exit:
        report["stop"] = exit.code, report["step"]
    train.distributed.broadcast(None)  # waits until rank 0 has saved
    report["has_results"] = train.train(settings, resume=True) is not None
torch.save(report, f"{sys.argv[1]}/rank{rank}.pt")
"""


def run_two_processes(script, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command += ["--no-python", sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=240)


def test_two_ranks_stop_resume_and_evaluate_together(run_settings, tmp_path):
    flags = format_flags(run_settings | {"teacher": "plus", "threshold": 0.1})
    process = run_two_processes(WORKER_SCRIPT, tmp_path, *flags)
    assert process.returncode == 0, process.stderr
    reports = [torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2)]
    assert [report["stop"] for report in reports] == [(128 + signal.SIGUSR1, 4)] * 2
    assert [report["has_results"] for report in reports] == [True, False]
    assert [report["image_count"] for report in reports] == [6, 6]  # 2 models, 3 of 6 images each

    # Rank 1's statistics and pseudo-labels reach rank 0's checkpoint and log.
    torch.testing.assert_close(reports[0]["state"], reports[1]["state"], rtol=0, atol=0)
    assert reports[0]["state"]["method.scores"].all()
    rows = read_metrics(run_settings["out"])
    assert [row["step"] for row in rows] == [1, 2, 3, 4, 5, 6]
    assert rows[-1]["pseudo_labels"] > 0

    results = json.loads((tmp_path / "run/results.json").read_text())
    target = read_test_dataset(run_settings["target"])
    expected = evaluate.evaluate_model(load_trained_model(tmp_path / "run"), target)
    assert results["AP"] == pytest.approx(expected["AP"])
