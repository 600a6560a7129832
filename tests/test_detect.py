"""detect.py with a trained model."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

import data
import detect
import evaluate
from helpers import (
    CLASS_NAMES,
    ROOT,
    TINY_SETTINGS,
    generate_scenes,
    make_voc_xml,
    run_training,
    write_dataset,
    write_files,
)
from mgdat_kit.utils.errors import InputError


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    source = str(write_dataset(root / "dataset"))
    overrides = {"iterations": 80, "optimizer": "adamw", "lr": 3e-4, "strong": False}
    overrides |= {"zoom": (1, 1), "rotate90": False, "object_crops": False}  # Overfit quickly.
    overrides |= {"source": source, "method": "source-only", "out": str(root / "run")}
    run_training(TINY_SETTINGS, stop_step=80, **overrides)
    return root / "run"


def run_detect(run, images, out, *flags):
    """Run detect.py, and return the contents of detections.json."""
    detect.main([str(run), str(images), "--out", str(out), *flags])
    return json.loads((out / "detections.json").read_text())


def run_evaluate(capsys, *arguments):
    capsys.readouterr()
    evaluate.main([*map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("size", [(80, 64), (320, 192), (36, 34)], ids=["tile", "scene", "chip"])
def test_detections_file_has_the_same_ap_as_the_model(trained_run, tmp_path, capsys, size):
    """The images all have the same file name, and the labels have a class that the model lacks."""
    dataset = tmp_path / "dataset"
    for name, image, objects in generate_scenes():
        (dataset / name).mkdir(parents=True)
        image.crop((0, 0, *size)).save(dataset / name / "same.png")
        visible_objects = objects if size[0] > 36 else objects[:1]
        xml = make_voc_xml([*visible_objects, (2, 1, 1, 9, 9)], size, [*CLASS_NAMES, "ship"])
        (dataset / name / "same.xml").write_text(xml)
    flags = ["--scale", "1"] if size[0] == 36 else []  # By its size, this chip would be enlarged.
    run_detect(trained_run, dataset, tmp_path / "out", *flags)
    expected = run_evaluate(capsys, trained_run, "--data", dataset, *flags)
    actual = run_evaluate(
        capsys, "--detections", tmp_path / "out/detections.json", "--data", dataset
    )
    assert expected["mAP"] > 10
    assert actual["AP"] == pytest.approx(expected["AP"], abs=0.01)
    assert actual["left_out"] == expected["left_out"] == {"ship": 6}


def test_pycocotools_evaluates_the_detections_file(trained_run, tmp_path, capsys):
    coco = pytest.importorskip("pycocotools.coco")
    cocoeval = pytest.importorskip("pycocotools.cocoeval")
    label_path = write_dataset(tmp_path / "dataset", "coco")
    labels = json.loads(label_path.read_text())
    for annotation_id, annotation in enumerate(labels["annotations"], 1):
        annotation |= {"id": annotation_id, "area": 480, "iscrowd": 0}
    label_path.write_text(json.dumps(labels | {"info": {}}))
    run_detect(trained_run, tmp_path / "dataset", tmp_path / "out")

    ground_truth = coco.COCO(label_path)
    detections = coco.COCO(tmp_path / "out/detections.json")
    image_ids = {Path(row["file_name"]).name: row["id"] for row in ground_truth.imgs.values()}
    class_ids = {row["name"]: row["id"] for row in ground_truth.cats.values()}
    for row in detections.anns.values():
        row["image_id"] = image_ids[detections.imgs[row["image_id"]]["file_name"]]
        row["category_id"] = class_ids[detections.cats[row["category_id"]]["name"]]
    results = ground_truth.loadRes(list(detections.anns.values()))
    evaluator = cocoeval.COCOeval(ground_truth, results, "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    expected = run_evaluate(capsys, trained_run, "--data", label_path)["mAP"]
    assert expected > 10
    assert 100 * evaluator.stats[1] == pytest.approx(expected, abs=1)  # COCO samples 101 points.


def test_corrupt_image_is_reported_last_and_retried_by_resume(trained_run, tmp_path, capsys):
    for name in "ab":
        write_dataset(tmp_path / name, "bare", count=2)
    image_path, out = tmp_path / "a/images/scene0.png", tmp_path / "out"
    content = image_path.read_bytes()
    image_path.write_bytes(content[:200])
    with pytest.raises(InputError, match=r"1 of 4 images could not be read:\n.*a/images/scene0"):
        run_detect(trained_run, tmp_path, out)
    assert len(json.loads((out / "detections.json").read_text())["images"]) == 3
    assert len(list(out.glob("pictures/**/*.jpg"))) == 3

    image_path.write_bytes(content)
    Image.new("RGB", (70, 60)).save(tmp_path / "b/images/scene1.png")
    images = run_detect(trained_run, tmp_path, out, "--resume")["images"]
    assert [image["width"] for image in images] == [80, 80, 80, 70]
    assert "2 of 4 images are already done" in capsys.readouterr().err


def test_resume_rejects_another_model_input_or_scale(trained_run, tmp_path):
    images, out = trained_run.parent / "dataset", tmp_path / "out"
    run_detect(trained_run, images, out, "--resume")
    for flag in ("--scale", "--test-zoom", "--gsd"):
        with pytest.raises(InputError, match=f"different {flag}"):
            run_detect(trained_run, images, out, "--resume", flag, "2")
    with pytest.raises(InputError, match="different list of inputs"):
        run_detect(trained_run, images / "images/scene0.png", out, "--resume")
    checkpoint = torch.load(trained_run / "checkpoint.pt")
    checkpoint["teacher"]["head.fc1.bias"] += 1
    torch.save(checkpoint, tmp_path / "other.pt")
    with pytest.raises(InputError, match="different model"):
        run_detect(tmp_path / "other.pt", images, out, "--resume")


def test_builtin_dataset_input_is_its_test_split(trained_run, tmp_path):
    for index in range(1, 11):
        labels = {f"ground truth/{index:03}.txt": "(10,10),(50,50),1"}
        write_files(tmp_path / "NWPU VHR-10 dataset", f"positive image set/{index:03}.jpg", labels)
    coco = run_detect(trained_run, "nwpu", tmp_path / "out", "--data-root", str(tmp_path))
    expected = [sample.image.name for sample in data.load("nwpu", tmp_path).get_split("test")]
    assert [image["file_name"] for image in coco["images"]] == expected
    assert len(expected) == 2


def test_warns_only_if_the_model_is_unfinished(trained_run, pinned_run, tmp_path, capsys):
    image_path = trained_run.parent / "dataset/images/scene0.png"
    run_detect(trained_run, image_path, tmp_path / "a")
    assert "unfinished" not in capsys.readouterr().err
    run_detect(pinned_run, image_path, tmp_path / "b")
    assert f"warning: {pinned_run} is unfinished" in capsys.readouterr().err


def test_two_processes_give_the_counts_of_one(trained_run, tmp_path):
    images = sorted(map(str, trained_run.parent.glob("dataset/images/*")))[:3]
    arguments = [str(trained_run), *images, "--threshold", "0.2", "--out"]
    detect.main([*arguments, str(tmp_path / "one")])
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, ROOT / "detect.py", *arguments, tmp_path / "two"]
    stdout = subprocess.check_output(command, text=True, timeout=240)
    assert stdout.count("objects in 3 images") == 1 and "\n0 objects" not in stdout
    assert (tmp_path / "two/counts.csv").read_bytes() == (tmp_path / "one/counts.csv").read_bytes()
