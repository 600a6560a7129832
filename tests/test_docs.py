"""The names, links and examples in README.md and docs/."""

import pkgutil
import re
import shutil
import subprocess
import sys

import pytest

from helpers import ROOT, find_python_examples, format_flags, read_metrics, run_training
from mgdat_kit import methods

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FILE_SUFFIXES = {
    "cff", "csv", "geojson", "jgw", "jpg", "json", "jsonl", "md", "names", "png", "prj", "pt", "py",
    "tif", "toml", "txt", "vrt", "wld", "xml", "yaml", "zip",
}  # fmt: skip


def find_python_names(page):
    """Return the dotted names in backticks, such as `mgdat.PFA`, except file names."""
    names = re.findall(r"`([A-Za-z_]\w*(?:\.\w+)+)`", page.read_text("utf-8"))
    return [name for name in names if name.rpartition(".")[2] not in FILE_SUFFIXES]


def is_resolvable(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def is_valid_link(page, link):
    file_name, _, anchor = link.partition("#")
    linked_path = page.parent / file_name if file_name else page
    if not anchor or not linked_path.exists():
        return linked_path.exists()
    headings = re.findall(r"^#+ (.+)", linked_path.read_text("utf-8"), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_every_python_name_exists():
    names = [(page.name, name) for page in PAGES for name in find_python_names(page)]
    assert len(names) > 60
    assert [(page_name, name) for page_name, name in names if not is_resolvable(name)] == []


def test_every_relative_link_resolves():
    pattern = re.compile(r"]\((?!http)(.+?)\)")
    links = [(page, link) for page in PAGES for link in pattern.findall(page.read_text("utf-8"))]
    assert links
    assert [(page.name, link) for page, link in links if not is_valid_link(page, link)] == []


@pytest.mark.parametrize(
    "row_arguments",
    ['defaults={"lambda_dis": 0.1}', '("lambda_dis",), {"lambda_dis": 0.1}'],
    ids=["current", "release 0027942"],
)
def test_method_example_trains_and_resumes(run_settings, monkeypatch, row_arguments):
    example = find_python_examples("paper.md")[0]
    assert 'defaults={"lambda_dis": 0.1}' in example
    namespace = vars(methods) | {"METHODS": {}}
    exec(example.replace('defaults={"lambda_dis": 0.1}', row_arguments), namespace)
    monkeypatch.setitem(methods.METHODS, "map-alignment", namespace["METHODS"]["map-alignment"])

    run_training(run_settings, stop_step=4, method="map-alignment")
    checkpoint = run_training(run_settings, resume=True, stop_step=5, method="map-alignment")

    assert "d_map.0.weight" in checkpoint["method"]
    assert checkpoint["settings"]["lambda_dis"] == 0.1
    assert read_metrics(run_settings["out"])[-1]["dis_map"] > 0


def test_discriminator_example_adds_a_weighted_loss(run_settings, tmp_path):
    _, field_definition, method_definition = find_python_examples("paper.md")
    project = tmp_path / "project"
    shutil.copytree(ROOT / "mgdat_kit", project / "mgdat_kit")
    for script in ROOT.glob("*.py"):
        shutil.copy(script, project)
    settings_path = project / "mgdat_kit/settings.py"
    source = settings_path.read_text("utf-8")
    settings_path.write_text(source.replace("# Method\n", field_definition), "utf-8")
    with (project / "mgdat_kit/methods.py").open("a") as file:
        file.write(method_definition)

    overrides = {"method": "mgdat-vec", "lambda_vec": 0.25, "lambda_dis": 0, "iterations": 4}
    command = [sys.executable, project / "train.py", *format_flags(run_settings | overrides)]
    subprocess.run(command, check=True, timeout=240)

    metrics = read_metrics(run_settings["out"])[-1]
    detection_loss = sum(value for name, value in metrics.items() if "sup_" in name)
    assert metrics["dis_vec"] > 1
    assert metrics["loss"] == pytest.approx(detection_loss + 0.25 * metrics["dis_vec"], rel=1e-4)
