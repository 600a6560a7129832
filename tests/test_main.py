"""The installed package, its command and Python API, and the process setup of every command."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata

import pytest

import mgdat_kit
from helpers import (
    ROOT,
    TINY_SETTINGS,
    find_python_examples,
    write_dataset,
    write_georeferenced_raster,
)
from mgdat_kit.utils.scripts import COMMANDS


def run_command(*command, **options):
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stderr
    return process.stdout


def install_project(tmp_path, *pip_options):
    """Install a copy of the project into a new virtual environment. Return its bin directory."""
    pytest.importorskip("setuptools", "77")
    ignore_patterns = shutil.ignore_patterns(".*", "runs", "datasets", "build", "*.egg-info")
    project = shutil.copytree(ROOT, tmp_path / "project", ignore=ignore_patterns)
    venv.create(tmp_path / "venv", symlinks=True)
    [site_packages] = tmp_path.glob("venv/lib/*/site-packages")
    (site_packages / "parent.pth").write_text(sysconfig.get_path("purelib"))  # torch and pip
    offline_options = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    bin_directory = tmp_path / "venv/bin"
    pip = [bin_directory / "python", "-m", "pip"]
    run_command(*pip, "install", *offline_options, *pip_options, project)
    return bin_directory


def test_editable_install_runs_commands_and_exposes_no_script_name(tmp_path):
    bin_directory = install_project(tmp_path, "--editable")
    script = f"from importlib.util import find_spec; print(any(map(find_spec, {COMMANDS})))"
    assert run_command(bin_directory / "python", "-c", script, cwd=tmp_path) == "False\n"
    write_dataset(tmp_path / "dataset")
    assert "airplane" in run_command(bin_directory / "mgdat", "data", "dataset", cwd=tmp_path)


def test_wheel_runs_commands_and_the_python_examples(tmp_path):
    bin_directory = install_project(tmp_path)
    assert not list(tmp_path.glob("venv/lib/*/site-packages/train.py"))
    write_dataset(tmp_path / "labelled")
    write_dataset(tmp_path / "checked", count=2, seed=1)
    (tmp_path / "scenes").mkdir()
    write_georeferenced_raster(tmp_path / "scenes/east.tif", "EPSG:32633", 500000, 5000000, 1)
    for name in ("data", "evaluate"):
        (tmp_path / f"{name}.py").write_text("OWNER = 'user'")
    script = [
        "import data, mgdat_kit.settings",
        f"mgdat_kit.settings.PRESETS['cpu'] = {TINY_SETTINGS}",
        *find_python_examples("python.md"),
        "import evaluate, sys",
        "assert sys.modules['data'].OWNER == evaluate.OWNER == 'user'",
        "assert 'site-packages' in mgdat_kit.__file__",
    ]

    output = run_command(bin_directory / "python", "-c", "\n".join(script), cwd=tmp_path)

    assert output.endswith("--batch-size must be at least 1 and at most 1024, not 0\n")
    assert json.loads((tmp_path / "east.geojson").read_text())["type"] == "FeatureCollection"
    assert (tmp_path / "east.jpg").exists()
    version = {"mgdat": mgdat_kit.__version__, "commit": None, "torch": metadata.version("torch")}
    assert json.loads((tmp_path / "runs/first/results.json").read_text())["version"] == version
    mgdat = bin_directory / "mgdat"
    assert run_command(mgdat, "--version") == "mgdat {mgdat}, torch {torch}\n".format(**version)
    assert run_command(mgdat, "demo", "--help", cwd=tmp_path).startswith("usage: mgdat demo")


PRINT_SPIN_COUNT_SCRIPT = """
import os, sys
def print_at_torch_import(event, arguments):
    if event == "import" and arguments[0].split(".")[0] == "torch":
        print(os.environ.get("GOMP_SPINCOUNT"), flush=True)
        os._exit(0)
sys.addaudithook(print_at_torch_import)
import {}
"""


def get_spin_count(module, **variables):
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    script = PRINT_SPIN_COUNT_SCRIPT.format(module)
    return run_command(sys.executable, "-c", script, cwd=ROOT, env=environment | variables).strip()


@pytest.mark.parametrize("module", [*COMMANDS, "mgdat_kit.__main__, torch"])
def test_spin_count_is_set_before_torch_is_imported(module):
    assert get_spin_count(module) == "10000"


def test_openmp_variables_of_the_user_take_precedence():
    assert get_spin_count("train", GOMP_SPINCOUNT="7") == "7"
    assert get_spin_count("train", OMP_WAIT_POLICY="active") == "None"
