"""Fixtures that several test modules share."""

import os
from pathlib import Path

import pytest
import torch

import format_1
from format_1 import PINNED
from helpers import ROOT, TINY_SETTINGS, write_dataset


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def skip_plots(monkeypatch):
    """Plots take a fifth of a tiny run's time. The tests that check them restore the function."""
    monkeypatch.setattr("mgdat_kit.training.summary.save_plots", lambda *arguments: None)


@pytest.fixture
def run_settings(tmp_path):
    """The overrides for a six-step run on synthetic datasets."""
    source, target = write_dataset(tmp_path / "source"), write_dataset(tmp_path / "target", seed=1)
    return TINY_SETTINGS | {
        "source": str(source),
        "target": str(target),
        "out": str(tmp_path / "run"),
    }


@pytest.fixture
def real_data_root():
    root = Path(os.environ.get("MGDAT_DATA", ROOT / "datasets"))
    if not all((root / name).exists() for name in ("NWPU VHR-10 dataset", "DIOR", "HRRSD")):
        pytest.skip(f"NWPU, DIOR and HRRSD are not in {root}")
    return root


@pytest.fixture
def deterministic_sampling(monkeypatch):
    """A function that makes anchor and RoI sampling identical in every image and forward pass."""

    def generate_fixed_keys(*shape, device=None):
        shape = torch.empty(*shape).shape
        return (torch.arange(shape[-1], device=device) * 0.6180339887 % 1).expand(shape)

    return lambda: monkeypatch.setattr(torch, "rand", generate_fixed_keys)


@pytest.fixture(scope="module")
def pinned_run(tmp_path_factory):
    """A format 1 run directory, for 80 x 64 px images at --size 64, with 10 test proposals."""
    run_directory = tmp_path_factory.mktemp("model")
    torch.save(
        format_1.build_checkpoint(PINNED["paper"], run_directory), run_directory / "checkpoint.pt"
    )
    return run_directory
