"""A short run of the demo."""

import json

from PIL import Image

import demo
from helpers import read_metrics


def test_both_runs_share_a_burn_up_and_are_evaluated_and_drawn(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(demo, "SCENE_COUNTS", {"train": 6, "test": 4})
    demo.main(["--iterations", "8", "--out", str(tmp_path)])

    source_only, adapted = read_metrics(tmp_path / "source-only"), read_metrics(tmp_path / "mgdat")
    assert source_only[:6] == adapted[:6]
    assert len(source_only) == len(adapted) == 8
    assert [row["step"] for row in source_only + adapted if "dis_img" in row] == [7, 8]
    stdout = capsys.readouterr().out
    for method in ("source-only", "mgdat"):
        results = json.loads((tmp_path / method / "results.json").read_text())
        assert (results["data"], results["images"]) == ("hazy", 4)
        assert results["model"] in stdout
    with Image.open(tmp_path / "before-and-after.jpg") as image:
        assert image.width > 1.5 * image.height  # two rows of four images
