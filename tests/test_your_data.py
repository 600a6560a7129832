"""The commands in docs/your-data.md, with a tiny model."""

import importlib
import json
import re
import subprocess
from pathlib import Path

from helpers import (
    ROOT,
    TINY_SETTINGS,
    format_flags,
    read_test_dataset,
    write_dataset,
    write_georeferenced_raster,
)

PAGE = (ROOT / "docs/your-data.md").read_text("utf-8")
COMMANDS = "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)).splitlines()
# At this learning rate all scores stay near 1/3, so the draft needs a lower threshold.
TRAINING_FLAGS = format_flags(TINY_SETTINGS | {"test_zoom": 1, "lr": 1e-6})
DRAFT_FLAGS = ["--threshold", "0.05"]


def test_commands_run_as_written(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_dataset(Path("big"))
    write_dataset(Path("checked"), "coco", seed=1)
    for index, name in enumerate(["scenes/a", "scenes/b", "new-scenes/east", "new-scenes/west"]):
        Path(name).parent.mkdir(exist_ok=True)
        easting = 500_000 + 1000 * index
        write_georeferenced_raster(Path(f"{name}.tif"), "EPSG:32633", easting, 4_000_000, 0.5)

    for command in COMMANDS:
        if not command.startswith("python"):
            subprocess.run(command, shell=True, check=True)
            continue
        command, _, stdout_file = command.partition(" > ")
        _, script, *arguments = command.split()
        if script == "train.py" and "--from" not in arguments:
            arguments += TRAINING_FLAGS
        if "draft" in arguments:
            arguments += DRAFT_FLAGS
        importlib.import_module(script.removesuffix(".py")).main(arguments)
        stdout = capsys.readouterr().out
        if stdout_file:
            Path(stdout_file).write_text(stdout)

    draft_features = json.loads(Path("draft/detections.geojson").read_text())["features"]
    corrected_samples = read_test_dataset("corrected").samples
    assert sum(len(sample.boxes) for sample in corrected_samples) == len(draft_features) > 0
    results = json.loads(Path("runs/third/results.json").read_text())
    assert results["training_images"]["labelled"] == 8
    assert len(Path("found/counts.csv").read_text("utf-8").splitlines()) == 3
